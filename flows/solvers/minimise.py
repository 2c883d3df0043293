"""The loop around a solver: evaluate, step, and check what the solver cannot see for itself."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

from gatewright.flows.options.training import TrainSettings
from gatewright.flows.solvers.bgd import Bgd, BgdState
from gatewright.flows.solvers.collinearity import find_replacement
from gatewright.flows.solvers.curvature import Curvature
from gatewright.flows.solvers.lbfgs import Lbfgs, LbfgsState
from gatewright.flows.solvers.momentum import Momentum, MomentumState
from gatewright.flows.solvers.refinement import RoundedRows, corrected, refined
from gatewright.flows.solvers.separation import separating_columns
from gatewright.flows.solvers.state import State
from gatewright.kernels.logistic.basis import Basis
from gatewright.kernels.logistic.surveys import Answer, StoredShard

SOLVERS: dict[str, Callable[..., Any]] = {
    "momentum": Momentum,
    "lbfgs": Lbfgs,
    "bgd": Bgd.of,
}
STATES: dict[str, type[State]] = {"momentum": MomentumState, "lbfgs": LbfgsState, "bgd": BgdState}
# Each costs another loading of the shards. Nested dependencies need two or three.
MAX_REPLACEMENTS = 6
RECHECKS = (64, 256)


class AllRows(RoundedRows, Protocol):
    """The data, wherever it lies."""

    def survey(self, question: Callable[[StoredShard], Answer]) -> list[Answer]: ...


def minimise(
    rows: AllRows,
    curvature: Curvature,
    settings: TrainSettings,
    state: State,
    record: Callable[[State], None],
) -> State:
    """The last state. One without a `stop` asks to go on with the rows in its new `basis`."""
    assert settings.iterations is not None
    solver = SOLVERS[settings.solver](curvature, settings)
    while True:
        is_over = bool(state.stop) or state.iteration >= settings.iterations
        must_have_minimum = is_over and settings.tol > 0 and not curvature.objective.is_penalised
        if must_have_minimum and (found := separating_columns(curvature, state.point, rows.survey)):
            return replace(state, stop="separation", separating_columns=found)
        # Rows that the model settles stop curving the objective, which can bare a new valley.
        is_slow = settings.tol > 0 and state.iteration in RECHECKS and not is_over
        if state.is_fresh or state.stop or is_slow:
            step = find_replacement(curvature, state.point, rows.survey, not state.is_fresh)
            if step and len(state.basis.steps) < MAX_REPLACEMENTS:
                return replace(state.reopened(), basis=Basis((*state.basis.steps, step)))
            if step and state.stop:
                return replace(state, stop="stalled")
        if state.stop and not (state := refined(rows, curvature, settings.tol, state)).stop:
            continue
        if is_over:
            return replace(state, stop=state.stop or "iterations")
        ahead = solver.ordinary_step(state) if isinstance(state, MomentumState) else None
        state = solver.advance(state, *corrected(rows, state, state.trial, ahead))
        state.is_rounded = rows.is_rounded
        record(state)
