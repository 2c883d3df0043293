"""The fit loop: evaluate, step, report, checkpoint."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import numpy.typing as npt

from gatewright.accel.cluster.connection import Cluster
from gatewright.flows.options.training import TrainSettings
from gatewright.flows.progress import Monitor
from gatewright.flows.solvers.blas import one_blas_thread
from gatewright.flows.solvers.curvature import Curvature
from gatewright.flows.solvers.minimise import minimise
from gatewright.flows.solvers.objective import Objective
from gatewright.flows.solvers.path import Path, PathState
from gatewright.flows.solvers.sparse.curvature import SparseCurvature
from gatewright.flows.solvers.sparse.minimise import minimise_sparse, state_kind
from gatewright.flows.solvers.sparse.objective import SparseObjective
from gatewright.flows.solvers.state import State
from gatewright.flows.stages.training.checkpointing import Progress
from gatewright.flows.stages.training.plan import FitPlan
from gatewright.flows.stages.training.reducer import Reducer, open_reducer
from gatewright.flows.stages.training.sample_holder import open_sample_holder
from gatewright.flows.stages.training.selection import Selection, path_warnings
from gatewright.flows.stages.training.verdict import Verdict, judge
from gatewright.kernels.logistic.problem import Floats
from gatewright.storage.errors import GatewrightError
from gatewright.storage.linear_model import LinearModel
from gatewright.storage.runs import WorkerRecord
from gatewright.storage.tables.manifest import ColumnStatistics


@dataclass(frozen=True)
class Fit:
    verdict: Verdict
    state: State
    history: Floats
    """Objective, gradient size and seconds, for each iteration from 0."""
    workers: list[WorkerRecord]
    duplicate_columns: list[tuple[int, int]]
    settings: TrainSettings
    """With the penalty that was chosen, if one was."""
    path: PathState | None

    @property
    def model(self) -> LinearModel:
        return self.verdict.model


def fit(
    cluster: Cluster,
    plan: FitPlan,
    monitor: Monitor,
    progress: Progress | None = None,
    selection: Selection | None = None,
    *,
    keep: bool = False,
    measure: bool = True,
) -> Fit:
    """Minimise the objective from the plan's start, or from where `progress` stands.

    With a `selection`, first choose the penalty, on the same rows on the same devices. With `keep`,
    the shards stay on the workers for the next fit. Without `measure`, there are no metrics and no
    standard errors.
    """
    dataset, settings = plan.dataset, plan.settings
    progress = progress or Progress()
    kind, state, path = state_kind(plan.objective, settings.solver), progress.state, progress.path
    if selection is None:
        state = state or kind.first(plan.objective, plan.start)
    else:
        path = path or PathState(selection.grid.first_strengths(plan.objective))
    folding = selection.folding(plan) if selection else None

    def record(new: State) -> None:
        nonlocal state  # or the starting point would stay in memory
        progress.record(state := new)
        monitor.progress(state.iteration, settings.iterations, _note(state))

    def record_path(path: PathState) -> None:
        assert selection is not None
        progress.record_path(path)
        candidates = len(path.strengths) * len(selection.grid.mixes)
        monitor.progress(len(path.done), candidates, f"choosing the penalty, pass {path.passes}")

    with one_blas_thread(), _saving_on_failure(progress), np.errstate(all="ignore"):
        while True:
            objective = plan.objective
            if basis := state.basis if state else path and path.basis:
                objective = Objective(dataset.manifest, plan.settings, basis)
            monitor.progress(0, None, "loading shards")
            given = cluster, dataset, objective, folding, progress.tilings, monitor, keep
            with open_reducer(*given) as rows, _open_curvature(cluster, rows) as opened:
                curvature = opened
                if selection and path:
                    follower = Path(rows, curvature, settings, selection.search(plan), plan.start)
                    if not (path := follower.follow(path, record_path)).is_over:
                        continue
                    penalty = selection.grid.penalty(path.best.mix, path.best.strength)
                    settings = settings.model_copy(update=penalty._asdict())
                    curvature = curvature.with_penalty(*penalty)
                    rows.objective = objective = curvature.objective
                    start = kind.first(objective, path.best.points.mean(axis=0))
                    state = state or replace(start, basis=path.basis)
                assert state is not None
                if isinstance(curvature, SparseCurvature):
                    state = minimise_sparse(curvature, settings, state, record)
                else:
                    state = minimise(rows, curvature, settings, state, record)
                if state.stop:
                    verdict = judge(rows, plan, objective, state, measure=measure)
                    break
    for warning in path_warnings(path, selection.grid, settings) if selection and path else ():
        monitor.warn(warning)
    duplicates = []
    if isinstance(curvature, Curvature):  # Rare words of one sparse row all repeat each other.
        duplicates = _duplicate_columns(curvature.stored, dataset.manifest.statistics)
    return Fit(verdict, state, progress.history(), rows.workers(), duplicates, settings, path)


@contextmanager
def _open_curvature(cluster: Cluster, rows: Reducer) -> Iterator[Curvature | SparseCurvature]:
    """It loads the shards, which give the sample."""
    if isinstance(rows.objective, SparseObjective):
        yield SparseCurvature(rows.objective, rows.load(), rows)
        return
    curvature = Curvature(rows.objective, rows.load())
    if rows.takes_sample and curvature.suits_a_device:
        with open_sample_holder(cluster, curvature.values) as curvature.products:
            curvature.is_on_device = True
            yield curvature
    else:
        yield curvature


def _duplicate_columns(
    sample: npt.NDArray[Any], statistics: ColumnStatistics
) -> list[tuple[int, int]]:
    """Pairs of features whose statistics and sampled values are all the same."""
    signatures = np.column_stack([statistics.mean, statistics.std, statistics.maximum]).tolist()
    seen: dict[tuple[float, ...], list[int]] = {}
    for column in np.flatnonzero(statistics.std).tolist():
        seen.setdefault(tuple(signatures[column]), []).append(column)
    pairs = []
    for alike in (columns for columns in seen.values() if len(columns) > 1):
        first: dict[bytes, int] = {}
        for column, values in zip(alike, sample.T[alike], strict=True):
            twin = first.setdefault(values.tobytes(), column)
            if twin != column and np.ptp(values) > 0:
                pairs.append((twin, column))
    return sorted(pairs, key=lambda pair: pair[1])


def _note(state: State) -> str:
    loss = "" if math.isnan(state.value) else f", loss {state.value:.6f}"
    return f"iteration {state.iteration}{loss}, gradient {state.gradient_size:.1e}"


@contextmanager
def _saving_on_failure(progress: Progress) -> Iterator[None]:
    try:
        yield
    except BaseException:  # Ctrl-C and Prefect's cancellation too
        # If this fails as well, the last checkpoint stands and the first error is the news.
        with suppress(GatewrightError):
            progress.save()
        raise
