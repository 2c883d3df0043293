"""Momentum and L-BFGS on sparse rows. They differ in how many past steps they carry.

A fit runs on the devices until their gradient proves it done. If float32 cannot prove that, or can
get no further, the fit goes on *exactly*: on the stored rows, in float64.
"""

import math
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from gatewright.flows.options.training import DEFAULT_TOL, TrainSettings
from gatewright.flows.solvers.blas import Matrix
from gatewright.flows.solvers.descent import (
    MISLED_STEP,
    PATIENCE,
    PRECISION_LIMIT,
    VALUE_NOISE,
    DescentState,
    Line,
    refuse_infinite_start,
)
from gatewright.flows.solvers.sparse.certificate import (
    DEVICE_NOISE,
    EXACT_NOISE,
    Bound,
    certify,
    provable_share,
)
from gatewright.flows.solvers.sparse.curvature import SparseCurvature
from gatewright.flows.solvers.sparse.newton import newton_step, separating_alone, separating_along
from gatewright.flows.solvers.sparse.preconditioner import (
    Metric,
    SparsePreconditioner,
    measure_metric,
)
from gatewright.flows.solvers.sparse.steps import LassoSteps, Pair, SmoothSteps
from gatewright.flows.solvers.sparse.vectors import inners, over_columns
from gatewright.flows.solvers.state import State, Stop, dot, unset
from gatewright.flows.solvers.stopping import unit_of_size
from gatewright.kernels.logistic.basis import Columns
from gatewright.kernels.logistic.problem import Floats

HISTORY = {"momentum": 3, "lbfgs": 12}
# Large models carry fewer steps than take more memory than this, but as many as momentum.
HISTORY_BYTES = 1 << 26
# New curvatures cost a pass, and gain less than that once the rows' probabilities have settled.
REFRESH_GAP = 32
# But along a wild column they fall by powers of ten. They are renewed once off by this factor.
DRIFT = 2
# On a parabola, a step descends if its best length is over a half.
DESCENDING_LENGTH = 0.55
# The slopes of a huge step are rounding. A rise of this share of the objective is not.
PLAIN_RISE = 0.01
# The devices are given up if a proof needs a gradient this much smaller than the tolerance.
HOPELESS = 1000
# After so many iterations, a slow fit asks whether float32 is to blame.
REVIEWS = (40, 160)
EXACT_VALUE_NOISE = 1e-13
NAMED_COLUMNS = 100


@dataclass
class SparseState(DescentState):
    is_exact: bool = False
    has_no_bound: bool = False
    """Whether the penalty is too weak for a duality gap even in float64."""
    metric: tuple[Matrix, ...] = ()
    move: Matrix = field(default_factory=unset)
    """From the point to the trial, with the objective's `slope` along it."""
    slope: float = 0.0
    moves: tuple[Matrix, ...] = ()
    """The newest first. With `changes` and `bends` they make the `Pair`s."""
    changes: tuple[Matrix, ...] = ()
    bends: tuple[Floats, ...] = ()
    wild_curvatures: Floats = field(default_factory=unset)
    """Those of the point at which the metric was measured."""
    next_test: float = math.inf
    """The gradient's size at which a proof is worth another try."""

    def forget_steps(self) -> None:
        self.moves = self.changes = self.bends = ()

    def ended(self, stop: Stop) -> Self:
        """Without what only further steps need, which is most of a checkpoint."""
        kept = unset(), self.point, self.value, self.gradient_size, self.iteration
        return type(self)(*kept, stop=stop, is_fresh=False, is_exact=self.is_exact)


def name_separating(state: State, curvature: SparseCurvature, columns: Columns) -> None:
    state.stop = "separation"
    state.separating_columns = curvature.objective.used[columns[:NAMED_COLUMNS]].tolist()
    state.unnamed_columns = max(len(columns) - NAMED_COLUMNS, 0)


class SparseDescent:
    def __init__(
        self, curvature: SparseCurvature, settings: TrainSettings, is_fold: bool = False
    ) -> None:
        """A fold's solver is handed its curvatures, stays on the devices and seeks no proof."""
        self.objective, self._curvature = curvature.objective, curvature
        self._tol, self._is_fold = settings.tol, is_fold
        room = HISTORY_BYTES // (8 * math.prod(self.objective.problem.shape))
        self._history = max(HISTORY["momentum"], min(HISTORY[settings.solver], room))
        self._built: tuple[tuple[Matrix, ...], SparsePreconditioner] | None = None

    def iterate(self, state: SparseState) -> SparseState:
        if state.is_exact:
            return self.advance(state, *self._curvature.evaluate_exactly(state.trial))
        return self.advance(state, *self._curvature.data.evaluate(state.trial))

    def advance(
        self, state: SparseState, value: float, gradient: Floats, curvatures: Floats | None = None
    ) -> SparseState:
        new = state.successor()
        if state.is_fresh:
            refuse_infinite_start(value)
        if state.is_fresh or self._has_descended(new, value, gradient):
            new.point, new.value, new.gradient = state.trial, value, gradient
            new.step = min(1.0, 4 * new.step)
        elif state.is_exact:
            curvatures = None  # They are the trial's.
        has_moved, wild = new.point is state.trial, self._curvature.along_wild(new.point)
        if new.metric and np.any(np.abs(np.log(wild / new.wild_curvatures)) > math.log(DRIFT)):
            new.next_refresh = 0
        if curvatures is None and self._is_due(new):
            curvatures = self._curvature.diagonal(new.point)
        if curvatures is not None:
            self._built = None  # Its memory is free for the next.
            metric = measure_metric(
                self._curvature, new.point, new.gradient, curvatures, new.is_exact
            )
            new.metric, new.wild_curvatures = tuple(metric), wild
            new.next_refresh = new.iteration + min(max(3 * new.iteration, 4), REFRESH_GAP)
        del curvatures, gradient
        steps = self._steps(new)
        new.gradient_size = steps.gradient_size()
        if self._tol > 0 and (verdict := self._verdict(new, has_moved)):
            return verdict
        if new.is_exact and not self.objective.has_l1:
            return self._aim_by_newton(new) if has_moved else self._shortened(new, state.step)
        step = steps.step(new.step)
        if not step.slope < 0 and new.moves:
            new.forget_steps()
            step = steps.step(new.step, remembers=False)
        new.trial, new.move, new.slope = step
        return new

    def _has_descended(self, state: SparseState, value: float, gradient: Floats) -> bool:
        """Keeps the step if so, and shortens the next if not."""
        change, moves = np.empty_like(state.move), (state.move, *state.moves)[: self._history]

        def fill(part: slice) -> list[float]:
            np.subtract(gradient[:, part], state.gradient[:, part], out=change[:, part])
            return inners(moves, change, part)

        bends = np.sum(over_columns(fill, change), axis=0)
        line = Line(state.slope, state.slope + float(bends[0]))
        rise, noise = value - state.value, VALUE_NOISE * state.value
        # Where the loss cannot tell, slopes do. A convex function that still falls has descended.
        if math.isfinite(line.end_slope) and (
            rise < -noise
            or (line.end_slope <= 0 and not rise > PLAIN_RISE * state.value)
            or (not rise > noise and line.best_length > DESCENDING_LENGTH)
        ):
            state.moves, state.changes = moves, (change, *state.changes)[: len(moves)]
            state.bends = (bends, *state.bends)[: len(moves)]
            return True
        state.step *= line.retry_length
        if state.step < MISLED_STEP and state.moves:
            state.forget_steps()
            state.next_refresh = 0
        return False

    def _is_due(self, state: SparseState) -> bool:
        return not (self._is_fold or state.is_exact) and state.iteration >= state.next_refresh

    def _preconditioner(self, state: SparseState) -> SparsePreconditioner:
        if self._built is None or self._built[0] is not state.metric:
            self._built = state.metric, SparsePreconditioner(self._curvature, Metric(*state.metric))
        return self._built[1]

    def _steps(self, state: SparseState) -> SmoothSteps | LassoSteps:
        pairs = list(map(Pair, state.moves, state.changes, state.bends))
        given = self._preconditioner(state), state.point, state.gradient, pairs
        return LassoSteps(self.objective, *given) if self.objective.has_l1 else SmoothSteps(*given)

    def _verdict(self, state: SparseState, has_moved: bool) -> SparseState | None:
        """The state to end with, or to go on from exactly."""
        unit = unit_of_size(state.value)
        size, tol = state.gradient_size, self._tol * unit
        idle = state.note_progress(EXACT_VALUE_NOISE if state.is_exact else VALUE_NOISE)
        is_stalled = idle > max(PATIENCE, state.iteration / 4)
        if self._is_fold:
            if size <= tol:
                return state.ended("tolerance")
            stop: Stop = "precision" if size <= PRECISION_LIMIT * unit else "stalled"
            return state.ended(stop) if is_stalled else None
        if state.iteration in REVIEWS and not state.is_exact and self._is_hopeless(state, tol):
            return self._exactly(state)
        worth_a_test = min(tol * provable_share(self.objective), state.next_test)
        if not is_stalled and not (has_moved and size <= worth_a_test):
            return None
        limit = max(tol, DEFAULT_TOL * unit) if is_stalled else tol
        bound = self._bound(state, limit)
        if bound.size <= limit:
            return state.ended("tolerance" if max(size, bound.size) <= tol else "precision")
        if state.is_exact:
            state.has_no_bound = 2 * bound.least > limit
            return self._stalled(state, limit) if is_stalled else None
        if is_stalled or 2 * bound.least > tol or HOPELESS * size < tol:
            return self._exactly(state)
        share = 1.2 * tol / bound.size if math.isfinite(bound.size) else 0.5
        state.next_test = size * min(max(share, 0.1), 0.9)
        return None

    def _is_hopeless(self, state: SparseState, tol: float) -> bool:
        """Whether float32 could prove nothing even of a slope of 0."""
        level = -self.objective.l1 * np.sign(state.point)
        limit = max(tol, DEFAULT_TOL * unit_of_size(state.value))
        return certify(self._curvature, state.point, level, 0, limit, DEVICE_NOISE).least > limit

    def _bound(self, state: SparseState, tol: float) -> Bound:
        if self._curvature.data.is_rounded and not state.is_exact:
            return Bound(math.inf, math.inf)
        noise = EXACT_NOISE if state.is_exact else DEVICE_NOISE
        return certify(
            self._curvature, state.point, state.gradient, state.gradient_size, tol, noise
        )

    def _exactly(self, state: SparseState) -> SparseState:
        if not self.objective.is_penalised and len(columns := separating_alone(self._curvature)):
            return self._separated(state, columns)
        state = state.reopened()
        state.is_exact = True
        return state

    def _stalled(self, state: SparseState, limit: float) -> SparseState:
        if state.has_no_bound and not self.objective.has_l1:
            given = self._preconditioner(state), state.point, state.gradient, limit
            if newton_step(self._curvature, *given).size <= limit:
                return state.ended("precision")
        return state.ended("stalled")

    def _separated(self, state: SparseState, columns: Columns) -> SparseState:
        state = state.ended("separation")
        name_separating(state, self._curvature, columns)
        return state

    def _aim_by_newton(self, state: SparseState) -> SparseState:
        tol = self._tol * unit_of_size(state.value) * state.has_no_bound
        given = self._preconditioner(state), state.point, state.gradient, tol
        move, size = newton_step(self._curvature, *given)
        if state.has_no_bound and size <= tol:
            return state.ended("tolerance")
        for direction in () if self.objective.is_penalised else (state.point, move):
            if len(columns := separating_along(self._curvature, direction)):
                return self._separated(state, columns)
        state.forget_steps()
        return self._aimed(state, state.step * move)

    def _shortened(self, state: SparseState, earlier: float) -> SparseState:
        return self._aimed(state, state.step / earlier * state.move)

    def _aimed(self, state: SparseState, move: Floats) -> SparseState:
        state.trial, state.move, state.slope = state.point + move, move, dot(state.gradient, move)
        return state
