"""What the two preconditioned solvers share: judging a step, refreshing the preconditioner, and
deciding when to stop. Each iteration is one pass over the data; there is no separate line search.

An L1 term is handled orthant-wise: a step never carries a coefficient across 0, and the slope
at 0 is that of the steepest way down, or 0 if there is none.
"""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from gatewright.flows.solvers.curvature import Curvature
from gatewright.flows.solvers.preconditioner import Preconditioner
from gatewright.flows.solvers.state import State, dot
from gatewright.kernels.logistic.problem import Floats
from gatewright.storage.errors import InputError

# Relative noise of an objective from float32 kernels.
VALUE_NOISE = 3e-7
# A solver that can get no further has converged if its gradient is below this.
PRECISION_LIMIT = 1e-3
PATIENCE = 20
# A round trip to the workers takes about as long as this many operations.
ROUND_TRIP_OPERATIONS = 3e8
FIRST_REFRESH = 6


class Line(NamedTuple):
    """The objective's slopes at both ends of a step, for a step of length 1."""

    start_slope: float
    end_slope: float

    @property
    def best_length(self) -> float:
        """Where a parabola with these slopes has its minimum."""
        if not math.isfinite(self.end_slope):
            return 0.0
        bend = self.end_slope - self.start_slope
        return -self.start_slope / bend if bend > 0 else math.inf

    @property
    def retry_length(self) -> float:
        return min(max(self.best_length, 0.1), 0.5)


class Descent(ABC):
    """Keeps, at `state.point`: `gradient`, and `scaled`, the preconditioned slope."""

    def __init__(self, curvature: Curvature, tol: float) -> None:
        self.objective = curvature.objective
        self._curvature = curvature
        self._tol = tol
        self._built: tuple[Floats, Preconditioner] | None = None

    def start(self, parameters: Floats | None) -> State:
        problem = self.objective.problem
        if parameters is None:
            shares = np.clip(self.objective.class_shares[problem.first_class :], 1e-9, 1 - 1e-9)
            parameters = np.zeros(problem.shape)
            parameters[:, -1] = np.log(shares / (1 - shares if problem.link == "sigmoid" else 1))
            parameters *= self.objective.varies
        if problem.link == "softmax" and not self.objective.is_sparse:
            parameters = parameters - parameters.mean(axis=0)
        numbers = {"step": 1.0, "next_refresh": 0, "last_progress": 0}
        numbers |= {"least_size": math.inf, "least_value": math.inf}
        return State(parameters, parameters, arrays={"built_at": parameters}, numbers=numbers)

    def advance(self, state: State, value: float, gradient: Floats) -> State:
        new = state.successor()
        if new.iteration == 0:
            if math.isinf(value):
                raise InputError("The warm start's loss on this data is not finite. Leave it out.")
            self.accept(new, value, gradient)
            self.restart(new)
        else:
            self.step(new, value, gradient)
        self._stop_if_stalled(new)
        return new

    @abstractmethod
    def restart(self, state: State) -> None:
        """Forget past steps, and set a trial straight downhill from `state.point`."""

    @abstractmethod
    def step(self, state: State, value: float, gradient: Floats) -> None:
        """Accept the trial or not, and set the next."""

    def precondition(self, state: State, vector: Floats) -> Floats:
        return self._preconditioner(state).solve(vector)

    def slope(self, parameters: Floats, gradient: Floats) -> Floats:
        """The gradient of the whole objective, L1 term included."""
        if not self.objective.is_sparse:
            return gradient
        l1 = self.objective.l1
        at_zero = np.sign(gradient) * np.maximum(np.abs(gradient) - l1, 0)
        return np.where(parameters == 0, at_zero, gradient + l1 * np.sign(parameters))

    def moved(self, origin: Floats, slope: Floats, displacement: Floats) -> Floats:
        result = origin + displacement
        if self.objective.is_sparse:
            side = np.where(origin == 0, -np.sign(slope), np.sign(origin))
            result[:, :-1] *= (np.sign(result) == side)[:, :-1]
        return result

    def line(self, origin: Floats, before: Floats, trial: Floats, after: Floats) -> Line:
        """The line from `origin` to `trial`, given the smooth gradients at both."""
        displacement = trial - origin
        lasso = 0.0
        if self.objective.is_sparse:
            lasso = float(np.sum(self.objective.l1 * (np.abs(trial) - np.abs(origin))))
        return Line(dot(before, displacement) + lasso, dot(after, displacement) + lasso)

    def has_descended(self, state: State, value: float, line: Line) -> bool:
        """Whether the trial is no worse than the point. Without a loss, slopes must tell."""
        if math.isnan(value) or math.isnan(state.value):
            return line.best_length > 2 / 3
        return value <= state.value * (1 + VALUE_NOISE)

    def accept(self, state: State, value: float, gradient: Floats) -> bool:
        """Make the trial the answer and test it. True if the preconditioner has changed."""
        state.point, state.value, state.arrays["gradient"] = state.trial, value, gradient
        slope = self.slope(state.point, gradient)
        self._measure(state, slope)
        understated = state.numbers.get("understated", 1.0)
        looks_done = state.gradient_size * understated <= self._tol and self._tol > 0
        if not looks_done and state.iteration < state.numbers["next_refresh"]:
            return False
        # A small gradient is believed only under the curvature of this very point.
        rows = self._curvature.at(state.point)
        is_stale = self._curvature.has_changed(self._preconditioner(state).rows, rows)
        if is_stale:
            state.arrays["built_at"] = state.point
            self._measure(state, slope)
        state.numbers["next_refresh"] = state.iteration + self._refresh_interval(state)
        size = max(state.gradient_size * understated, self._curvature.wild_gradient(slope, rows))
        if size > self._tol or self._tol == 0:
            return is_stale
        lasso_size = self._preconditioner(state).free_gradient_size(state.point, slope)
        if lasso_size <= self._tol:
            state.stop = "tolerance"
        else:  # That test is costly, so it waits until the gradient has shrunk as much.
            state.numbers["understated"] = lasso_size / max(state.gradient_size, math.ulp(1))
        return is_stale

    def _measure(self, state: State, slope: Floats) -> None:
        state.arrays["scaled"] = self.precondition(state, slope)
        state.gradient_size = math.sqrt(max(0.0, dot(slope, state.arrays["scaled"])))

    def _preconditioner(self, state: State) -> Preconditioner:
        # It follows from `built_at` alone, so a checkpoint need not hold it.
        built_at = state.arrays["built_at"]
        if self._built is None or self._built[0] is not built_at:
            self._built = None  # frees the old matrices first
            self._built = built_at, Preconditioner(self._curvature, built_at)
        return self._built[1]

    def _refresh_interval(self, state: State) -> float:
        """Keeps refreshes to about the cost of the passes. Counted, not timed: runs repeat."""
        passing = 4 * self.objective.rows * state.point.size + ROUND_TRIP_OPERATIONS
        balanced = self._preconditioner(state).operations / passing
        return min(max(1, balanced), max(FIRST_REFRESH, 2 * state.iteration))

    def _stop_if_stalled(self, state: State) -> None:
        numbers = state.numbers
        if state.gradient_size < 0.9 * numbers["least_size"]:
            numbers.update(least_size=state.gradient_size, last_progress=state.iteration)
        if state.value < numbers["least_value"] * (1 - VALUE_NOISE):
            numbers.update(least_value=state.value, last_progress=state.iteration)
        idle = state.iteration - numbers["last_progress"]
        if state.stop or self._tol == 0 or idle <= max(PATIENCE, state.iteration / 4):
            return
        slope = self.slope(state.point, state.arrays["gradient"])
        size = true_gradient_size(self._curvature, state.point, slope)
        state.stop = "precision" if size <= PRECISION_LIMIT else "stalled"


def true_gradient_size(curvature: Curvature, parameters: Floats, slope: Floats) -> float:
    """The stopping test's measure, under a preconditioner built for these very parameters."""
    preconditioner = Preconditioner(curvature, parameters)
    whitened = math.sqrt(max(0.0, dot(slope, preconditioner.solve(slope))))
    lasso_size = preconditioner.free_gradient_size(parameters, slope)
    return max(whitened, lasso_size, curvature.wild_gradient(slope, preconditioner.rows))
