"""What the two preconditioned solvers share: judging a step, refreshing the preconditioner, and
deciding when to stop. Each iteration is one pass over the data; there is no separate line search.

An L1 term is handled by proximal steps where the preconditioner is dense. Under a diagonal it is
handled orthant-wise: a step never carries a coefficient across 0, and the slope at 0 is that of
the steepest way down, or 0 if there is none.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, Self, TypeVar

import numpy as np

from gatewright.flows.options.training import TrainSettings
from gatewright.flows.solvers.curvature import Curvature
from gatewright.flows.solvers.lasso import Proximal, least_penalised
from gatewright.flows.solvers.objective import Objective
from gatewright.flows.solvers.preconditioner import (
    MAX_COUPLED_PARAMETERS,
    Preconditioner,
    choose_working_set,
)
from gatewright.flows.solvers.state import State, dot, unset
from gatewright.flows.solvers.stopping import distance, proven_size
from gatewright.kernels.logistic.problem import Floats
from gatewright.storage.errors import InputError
from gatewright.storage.wording import setting

# Relative noise of an objective from float32 kernels.
VALUE_NOISE = 3e-7
# Relative noise of one term of a logit, on the coarsest device: a GPU's tensor cores.
TERM_NOISE = 2.0**-21
# A solver that can get no further has converged if its gradient is below this, or below the
# logits' noise as long as that is within the second limit.
PRECISION_LIMIT, NOISY_PRECISION_LIMIT = 1e-3, 5e-3
# Below this gradient, rounding in ordinary columns can drown the slope of an outlier's tail.
TAIL_GRADIENT = 1e-4
PATIENCE = 20
# A round trip to the workers takes about as long as this many operations.
ROUND_TRIP_OPERATIONS = 3e8
# A GPU or a cluster does a larger pass in the time that the reducer takes for this many.
MOST_PASS_OPERATIONS = 2e9
# Even a pass within the process takes as long as this many.
NEWTON_OPERATIONS = 4e6
FIRST_REFRESH = 6
# Steps that had to shrink below this show that a whole Hessian is out of date.
MISLED_STEP = 0.05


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


@dataclass
class DescentState(State):
    gradient: Floats = field(default_factory=unset)
    """At `point`, without the L1 term."""
    scaled: Floats = field(default_factory=unset)
    """The preconditioned slope there."""
    built_at: Floats | None = None
    """The preconditioner follows from this and the working set, so no checkpoint holds it."""
    working_set: Floats | None = None
    step: float = 1.0
    reach: float = 1.0
    """What the sample allowed of a full step, when it was last asked."""
    next_refresh: float = 0
    last_progress: int = 0
    least_size: float = math.inf
    least_value: float = math.inf

    @classmethod
    def first(cls, objective: Objective, parameters: Floats | None) -> Self:
        problem = objective.problem
        if parameters is None:
            shares = np.clip(objective.class_shares[problem.first_class :], 1e-9, 1 - 1e-9)
            parameters = np.zeros(problem.shape)
            parameters[:, -1] = np.log(shares / (1 - shares if problem.link == "sigmoid" else 1))
            parameters *= objective.varies
        if problem.link == "softmax" and not objective.has_l1:
            parameters = parameters - parameters.mean(axis=0)
        return cls(parameters, parameters)

    def reopened(self) -> Self:
        kept = self.point, self.point, self.value, self.gradient_size, self.iteration
        return type(self)(*kept, basis=self.basis, last_progress=max(0, self.iteration))

    def note_progress(self, noise: float = VALUE_NOISE) -> int:
        """Returns the number of iterations since there was any."""
        if self.gradient_size < 0.9 * self.least_size:
            self.least_size, self.last_progress = self.gradient_size, self.iteration
        if self.value < self.least_value * (1 - noise):
            self.least_value, self.last_progress = self.value, self.iteration
        return self.iteration - self.last_progress


def refuse_infinite_start(value: float) -> None:
    if math.isinf(value):
        raise InputError(
            f"The loss of {setting('warm_start')} on this data is not finite. Leave it out."
        )


Own = TypeVar("Own", bound=DescentState)


class Descent(ABC, Generic[Own]):
    def __init__(
        self,
        curvature: Curvature,
        settings: TrainSettings,
        shared: Callable[[Floats], Preconditioner] | None = None,
    ) -> None:
        """With `shared`, the solver builds no preconditioner. It is told where to take one."""
        self._shared = shared
        self.objective = curvature.objective
        self._curvature = curvature
        self._tol = settings.tol
        self._shifts_classes = self.objective.has_l1 and self.objective.problem.link == "softmax"
        self._built: tuple[Floats, Floats | None, Preconditioner] | None = None

    def advance(
        self, state: Own, value: float, gradient: Floats, built_at: Floats | None = None
    ) -> Own:
        """`built_at` names a new shared preconditioner."""
        new = state.successor()
        if built_at is not None:
            new.built_at = built_at
        if self._shifts_classes:
            # The loss is level along a shift of all classes. Rounding would outweigh the L1 term.
            gradient = gradient - (gradient - self.objective.l2 * state.trial).mean(axis=0)
        if state.is_fresh:
            refuse_infinite_start(value)
            self.accept(new, value, gradient)
            self.restart(new)
        elif built_at is not None:
            line = self.line(state.point, state.gradient, state.trial, gradient)
            if self.has_descended(state, value, line):
                self.accept(new, value, gradient)
            else:
                self._measure(new)
            self.restart(new)
        else:
            self.step(new, value, gradient)
        self._stop_if_stalled(new)
        return new

    @abstractmethod
    def restart(self, state: Own) -> None:
        """Forget past steps, and set a trial straight downhill from `state.point`."""

    @abstractmethod
    def step(self, state: Own, value: float, gradient: Floats) -> None:
        """Accept the trial or not, and set the next."""

    def moved(self, origin: Floats, slope: Floats, displacement: Floats) -> Floats:
        """It writes into `displacement`."""
        result = np.add(origin, displacement, out=displacement)
        if self.objective.has_l1:
            side = np.where(origin == 0, -np.sign(slope), np.sign(origin))
            result[:, :-1] *= (np.sign(result) == side)[:, :-1]
        return result

    def moved_proximally(
        self, proximal: Proximal, origin: Floats, gradient: Floats, step: float, carried: Floats
    ) -> Floats:
        """`origin + step * (carried - scaled)`, as far as the L1 term's corners allow."""
        result = proximal.target(origin, gradient - proximal.times(carried), step)
        if carried.any() and self.line(origin, gradient, result, gradient).start_slope >= 0:
            result = proximal.target(origin, gradient, step)
        if self._shifts_classes:
            return least_penalised(result, self.objective.l1, self.objective.l2)
        return result

    def line(self, origin: Floats, before: Floats, trial: Floats, after: Floats) -> Line:
        """The line from `origin` to `trial`, given the smooth gradients at both."""
        displacement = trial - origin
        lasso = 0.0
        if self.objective.has_l1:
            lasso = float(np.sum(self.objective.l1 * (np.abs(trial) - np.abs(origin))))
        return Line(dot(before, displacement) + lasso, dot(after, displacement) + lasso)

    def reach(self, state: Own) -> float:
        """The share of a full step from the point that the sample allows."""
        # Asking the sample for each fold costs more than a step that fails.
        if self._shared or state.stop:
            return 1.0
        return self._curvature.reach(state.point, -state.scaled, -(state.gradient_size**2))

    def has_descended(self, state: Own, value: float, line: Line) -> bool:
        """Whether the trial is no worse than the point. Where the loss cannot tell, slopes do."""
        rise = value - state.value * (1 + VALUE_NOISE)
        if math.isnan(rise) or 0 < rise <= self.cancellation_noise(state):
            return line.best_length > 2 / 3
        return rise <= 0

    def cancellation_noise(self, state: Own) -> float:
        """What the logits' noise adds to the objective's."""
        return self._logit_noise(state) / math.sqrt(self.objective.rows)

    def _logit_noise(self, state: Own) -> float:
        """It matters where large coefficients offset each other."""
        point = self.objective.basis.of_parameters(state.point)
        return TERM_NOISE * float(np.linalg.norm(point * self.objective.spreads))

    def accept(self, state: Own, value: float, gradient: Floats) -> bool:
        """Make the trial the answer and test it. True if the preconditioner has changed."""
        state.point, state.value, state.gradient = state.trial, value, gradient
        is_new = state.built_at is None or self._takes_newton_steps(state)
        if is_new:
            self._rebuild(state)
        self._measure(state)
        old, looks_done = self.preconditioner(state), self._looks_done(state)
        if self._shared:
            state.stop = "tolerance" if looks_done else ""
            return False
        if not looks_done and state.iteration < state.next_refresh:
            return is_new
        # A small gradient is believed only under the curvature of this very point.
        rows = self._curvature.at(state.point)
        is_stale = state.built_at is not state.point and (
            self._curvature.has_changed(old.rows, rows)
            or (old.is_whole and state.step < MISLED_STEP)
            or (looks_done and old.operations <= ROUND_TRIP_OPERATIONS)
        )
        hidden = self._curvature.hidden_slope(state.point, gradient, rows)
        tails = self._unfinished_tails(state, hidden)
        is_stale = is_stale or self._needs_another_working_set(state, tails)
        del old  # its matrices make room for the new ones
        if is_stale:
            self._rebuild(state, tails)
            self._measure(state)
        state.next_refresh = state.iteration + self._refresh_interval(state)
        if hidden <= self._tol and self._looks_done(state) and not self._awaits_zeros(state):
            state.stop = "tolerance"
        return is_new or is_stale

    def _takes_newton_steps(self, state: Own) -> bool:
        """Whether the true Hessian of all rows costs less than the passes that it saves."""
        if self._shared or state.working_set is not None:
            return False
        own = self.preconditioner(state)
        is_cheap = own.is_whole and own.operations <= NEWTON_OPERATIONS
        return is_cheap and not self._curvature.unseen.any()

    def _looks_done(self, state: Own) -> bool:
        if self._tol == 0 or state.gradient_size > self._tol:
            return False
        return self.proven_size(state) <= self._tol

    def proven_size(self, state: Own) -> float:
        return proven_size(self.preconditioner(state), state, state.gradient, state.gradient_size)

    def _measure(self, state: Own) -> None:
        own, given = self.preconditioner(state), (state.point, state.gradient)
        state.scaled = own.scaled(*given)
        state.gradient_size = own.gradient_size(*given, state.scaled)

    def _awaits_zeros(self, state: Own) -> bool:
        """Whether another step would set a coefficient to exactly 0."""
        ends_at_zero = (state.point != 0) & (state.point == state.scaled)
        return self.preconditioner(state).proximal is not None and bool(ends_at_zero.any())

    def preconditioner(self, state: Own) -> Preconditioner:
        built_at, chosen = state.built_at, state.working_set
        assert built_at is not None
        if self._shared:
            return self._shared(built_at)
        if self._built is None or self._built[0] is not built_at or self._built[1] is not chosen:
            self._built = None  # frees the old matrices first
            self._built = built_at, chosen, Preconditioner(self._curvature, built_at, chosen)
        return self._built[2]

    def _rebuild(self, state: Own, tails: Floats | None = None) -> None:
        state.built_at = state.point
        state.working_set = self._working_set(state) if tails is None else tails

    def _working_set(self, state: Own) -> Floats | None:
        return choose_working_set(self._curvature, state.point, state.gradient)

    def _unfinished_tails(self, state: Own, hidden: float) -> Floats | None:
        """The columns that hide slopes as a working set, if no other can gain. At rest, the
        others add no noise."""
        hiding = self.objective.wild
        if self.objective.has_l1:
            hiding = hiding | self.objective.valleys.any(axis=0)
        limit = max(self._tol, TAIL_GRADIENT)
        is_idle = state.iteration - state.last_progress > PATIENCE / 2
        is_all_that_is_left = hidden > limit and (state.gradient_size <= limit or is_idle)
        has_room = hiding.sum() * len(state.point) <= MAX_COUPLED_PARAMETERS
        if is_all_that_is_left and has_room:
            return np.broadcast_to(hiding, state.point.shape).astype(float, order="C")
        return None

    def _needs_another_working_set(self, state: Own, tails: Floats | None) -> bool:
        if state.working_set is None:
            return tails is not None or self._working_set(state) is not None
        if tails is not None:
            return not np.array_equal(tails, state.working_set)
        is_free = (state.point != 0) | (np.abs(state.gradient) > self.objective.l1)
        return not state.working_set[is_free].all()

    def _refresh_interval(self, state: Own) -> float:
        """Keeps refreshes to about the cost of the passes. Counted, not timed: runs repeat."""
        passing = min(4 * self.objective.rows * state.point.size, MOST_PASS_OPERATIONS)
        balanced = self.preconditioner(state).operations / (passing + ROUND_TRIP_OPERATIONS)
        return min(max(1, balanced), max(FIRST_REFRESH, 2 * state.iteration))

    def _stop_if_stalled(self, state: Own) -> None:
        idle = state.note_progress()
        if state.stop or self._tol == 0 or idle <= max(PATIENCE, state.iteration / 4):
            return
        if not self._shared:
            self._rebuild(state)
        size = distance(self._curvature, self.preconditioner(state), state, state.gradient)
        limit = np.clip(self._logit_noise(state), PRECISION_LIMIT, NOISY_PRECISION_LIMIT)
        state.stop = "precision" if size <= limit else "stalled"
