"""L-BFGS that starts from the preconditioner. With an L1 term it is OWL-QN."""

import math

import numpy as np

from gatewright.flows.solvers.descent import Descent
from gatewright.flows.solvers.state import State, dot
from gatewright.kernels.logistic.problem import Floats

HISTORY = 12
# Very large models keep a shorter history than take more memory than this.
HISTORY_BYTES = 1 << 30


class Lbfgs(Descent):
    """Keeps its pairs as `move_0`, `change_0` and so on, the newest first."""

    def restart(self, state: State) -> None:
        state.numbers["pairs"] = 0
        state.numbers["gain"] = 1.0
        self._aim(state)

    def step(self, state: State, value: float, gradient: Floats) -> None:
        point, before, scaled = state.point, state.arrays["gradient"], state.arrays["scaled"]
        line = self.line(point, before, state.trial, gradient)
        # The objective is convex, so a step that still ends downhill has descended.
        if not math.isfinite(line.end_slope) or not (
            line.end_slope <= 0 or self.has_descended(state, value, line)
        ):
            state.numbers["step"] *= line.retry_length
            if line.start_slope >= 0:
                state.numbers["pairs"] = 0
            self._aim(state)
            return
        refreshed = self.accept(state, value, gradient)
        move, change = state.point - point, gradient - before
        if refreshed:
            # The pairs describe curvature that the new preconditioner knows better.
            state.numbers.update(pairs=0, gain=min(1.0, 2 * state.numbers["gain"]))
        elif dot(move, change) > 0:
            self._remember(state, move, change)
            if self.objective.is_sparse:
                change = change * (move != 0)
                stiffness = dot(change, self.precondition(state, change))
            else:
                stiffness = dot(change, state.arrays["scaled"] - scaled)
            if stiffness > 0:
                state.numbers["gain"] = dot(move, change) / stiffness
        state.numbers["step"] = min(1.0, 4 * state.numbers["step"])
        self._aim(state)

    @staticmethod
    def _remember(state: State, move: Floats, change: Floats) -> None:
        most = min(max(HISTORY_BYTES // (2 * move.nbytes), 2), HISTORY)
        count = min(int(state.numbers["pairs"]) + 1, most)
        for name, newest in (("move", move), ("change", change)):
            kept = [newest, *(state.arrays[f"{name}_{age}"] for age in range(count - 1))]
            state.arrays.update({f"{name}_{age}": array for age, array in enumerate(kept)})
        state.numbers["pairs"] = count

    def _aim(self, state: State) -> None:
        slope = self.slope(state.point, state.arrays["gradient"])
        direction = self._inverse_hessian_times(state, slope)
        state.trial = self.moved(state.point, slope, -state.numbers["step"] * direction)

    def _inverse_hessian_times(self, state: State, slope: Floats) -> Floats:
        """The two-loop recursion, over the coefficients that the L1 term leaves free."""
        pairs = []
        free = (state.point != 0) | (slope != 0) if self.objective.is_sparse else None
        for age in range(int(state.numbers["pairs"])):
            move, change = state.arrays[f"move_{age}"], state.arrays[f"change_{age}"]
            if free is not None:
                move, change = move * free, change * free
            if (bend := dot(move, change)) > 0:
                pairs.append((move, change, bend))
        if not pairs:
            return state.numbers["gain"] * state.arrays["scaled"]
        remainder = slope.copy()
        shares = []
        for move, change, bend in pairs:
            shares.append(dot(move, remainder) / bend)
            remainder -= shares[-1] * change
        result = state.numbers["gain"] * self.precondition(state, remainder)
        for (move, change, bend), share in zip(pairs[::-1], shares[::-1], strict=True):
            result += (share - dot(change, result) / bend) * move
        return np.asarray(result)
