"""Momentum on the preconditioned gradient, with nothing to tune:

    velocity = momentum * velocity - preconditioned gradient
    origin   = origin + step * velocity

The momentum is Polak and Ribiere's, which falls to 0, a restart, when successive gradients stop
being orthogonal. A pass evaluates a guess at the step. Where the objective was a parabola along
it, the origin moves to the parabola's minimum and its gradient is interpolated, not evaluated.
On a quadratic this is the conjugate gradient method, at one pass an iteration.

`kernels/logistic/speculation.cl` repeats the ordinary step. If the two differ, GPUs get slower.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from gatewright.flows.solvers.descent import VALUE_NOISE, Descent, DescentState, Line
from gatewright.flows.solvers.state import dot, unset
from gatewright.kernels.logistic.problem import Floats
from gatewright.kernels.logistic.speculation import MomentumStep

# Interpolating further than twice the step would amplify the error of earlier interpolations.
SHORTEST, LONGEST = 0.25, 2.0
LARGEST_STEP = 1e6


@dataclass
class MomentumState(DescentState):
    origin: Floats = field(default_factory=unset)
    origin_gradient: Floats = field(default_factory=unset)
    origin_scaled: Floats = field(default_factory=unset)
    origin_value: float = math.inf
    velocity: Floats = field(default_factory=unset)
    energy: float = 0.0
    """The slope times the preconditioned slope, at the origin."""


class Momentum(Descent[MomentumState]):
    def restart(self, state: MomentumState) -> None:
        trust = min(1.0, state.step / state.reach)
        state.reach = self.reach(state)
        state.step = trust * state.reach
        gradient, scaled = state.gradient, state.scaled
        self._aim(state, state.point, state.value, gradient, scaled, has_velocity=False)

    def step(self, state: MomentumState, value: float, gradient: Floats) -> None:
        origin, trial = state.origin, state.trial
        line = self.line(origin, state.origin_gradient, trial, gradient)
        # The objective is convex, so a step that still ends downhill has descended.
        descended = math.isfinite(line.end_slope) and (
            self.has_descended(state, value, line)
            or (line.end_slope <= 0 and np.array_equal(origin, state.point))
        )
        length = min(line.best_length, LONGEST)
        target = _between(origin, trial, length)
        interpolates = self._is_parabola(state, line, value) and (
            not self.objective.has_l1 or _passes_no_zero(origin, trial, target)
        )

        if not descended and not interpolates:
            state.step *= line.retry_length
            self.restart(state)
        elif descended and self.accept(state, value, gradient):
            state.step *= LONGEST
            self.restart(state)
        elif interpolates:
            state.step *= length
            bend = line.end_slope - line.start_slope
            there = state.origin_value + length * (line.start_slope + length * bend / 2)
            between = _between(state.origin_gradient, gradient, length)
            if descended and not self.objective.has_l1:
                scaled = _between(state.origin_scaled, state.scaled, length)
            else:
                scaled = self.preconditioner(state).scaled(target, between)
            self._aim(state, target, there, between, scaled)
        else:
            state.step *= max(length, 0.5)
            self._aim(state, trial, value, gradient, state.scaled)

    def ordinary_step(self, state: MomentumState) -> MomentumStep | None:
        """The coming step, if it is likely to be the kind that this process's device can guess."""
        objective = self.objective
        if state.is_fresh or state.corrections or state.iteration + 1 >= state.next_refresh:
            return None
        own = self.preconditioner(state)
        inverses = own.inverses and own.inverses.local
        if not inverses or objective.basis or objective.problem.row_type != "float32":
            return None
        vectors = state.trial, state.origin, state.origin_gradient, state.origin_scaled
        columns = objective.l2, objective.varies / objective.rows
        scalars = state.energy, state.step, LONGEST, LARGEST_STEP, own.averaging[0]
        return MomentumStep(*vectors, state.velocity, *columns, own.factors, *scalars, inverses)

    def _is_parabola(self, state: MomentumState, line: Line, value: float) -> bool:
        change = value - state.origin_value
        if line.start_slope >= 0 or line.best_length < SHORTEST or math.isinf(value):
            return False
        if math.isnan(change):
            return line.best_length > 2 / 3
        predicted = (line.start_slope + line.end_slope) / 2
        excess = abs(change - predicted) + 0.1 * line.start_slope - VALUE_NOISE * value
        return excess <= 0 or excess <= self.cancellation_noise(state)  # which is seldom needed

    def _aim(
        self,
        state: MomentumState,
        origin: Floats,
        value: float,
        gradient: Floats,
        scaled: Floats,
        has_velocity: bool = True,
    ) -> None:
        """Update the velocity at a new origin, and set the trial along it."""
        preconditioner = self.preconditioner(state)
        proximal = preconditioner.proximal
        slope = preconditioner.slope_along(origin, gradient, scaled)
        energy = dot(slope, scaled)
        velocity = None
        if has_velocity and state.energy > 0:
            momentum = (energy - dot(slope, state.origin_scaled)) / state.energy
            carried = max(0.0, momentum) * state.velocity
            if self.objective.has_l1 and not proximal:
                carried *= origin != 0
            if dot(slope, carried) < energy / 2:
                velocity = np.subtract(carried, scaled, out=carried)
        if velocity is None:
            velocity = -scaled
        step = min(state.step, LARGEST_STEP)
        if proximal:
            state.trial = self.moved_proximally(proximal, origin, gradient, step, velocity + scaled)
            velocity = (state.trial - origin) / step
        else:
            state.trial = self.moved(origin, slope, step * velocity)
        state.origin, state.origin_gradient, state.origin_scaled = origin, gradient, scaled
        state.origin_value, state.velocity, state.energy, state.step = value, velocity, energy, step


def _passes_no_zero(origin: Floats, trial: Floats, target: Floats) -> bool:
    """Whether the L1 term is linear along a line through these. The intercept is last."""
    keeps_sides = (np.sign(target) == np.sign(trial)) & (origin * trial >= 0)
    return bool(keeps_sides[:, :-1].all())


def _between(start: Floats, end: Floats, length: float) -> Floats:
    result = end - start
    result *= length
    result += start
    return result
