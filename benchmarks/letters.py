"""Synthetic data in the shape of handwritten letters, and timing of whole iterations on it."""

import os
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from numpy.typing import NDArray

from gatewright.accel.cluster.connection import Cluster
from gatewright.flows.options.training import TrainSettings
from gatewright.flows.progress import Monitor
from gatewright.flows.solvers import preconditioner
from gatewright.flows.stages.training import holders
from gatewright.flows.stages.training.fit import fit
from gatewright.flows.stages.training.plan import FitPlan
from gatewright.storage.tables.dataset import Dataset, is_dataset
from gatewright.storage.tables.writing.writer import write_batches

ROWS, FEATURES, CLASSES = 124_800, 784, 26
BATCH_ROWS = 7800
# These classes curve alike, so they share one preconditioning matrix. Real letters would not.
UNLIKE = "momentum, a matrix for each class"
SOLVERS = ("momentum", UNLIKE, "bgd")


def batches(rows: int) -> Iterator[tuple[NDArray[np.float32], NDArray[np.intp]]]:
    """Uniform features, with labels drawn from a softmax model of them."""
    random = np.random.default_rng(0)
    truth = random.normal(size=(FEATURES, CLASSES)).astype(np.float32) * 0.3
    for start in range(0, rows, BATCH_ROWS):
        values = random.random((min(BATCH_ROWS, rows - start), FEATURES), np.float32) - 0.5
        yield values, (values @ truth + random.gumbel(size=(len(values), CLASSES))).argmax(axis=1)


def letters(folder: Path, rows: int = ROWS, shard_rows: int | None = None) -> Dataset:
    """Kept for the next run if the variable LETTERS names a folder."""
    place = Path(os.environ.get("LETTERS", folder)) / f"letters-{rows}"
    if is_dataset(place):
        return Dataset.open(place)
    return write_batches(batches(rows), place, shard_rows=shard_rows)


class Timing(NamedTuple):
    """Milliseconds. `kernel` is the slowest worker's, measured within the same iterations."""

    iteration: float
    kernel: float
    overhead: float
    mean_overhead: float
    mean: float
    """Both means include the iterations that rebuild the preconditioner."""


def time_iterations(
    cluster: Cluster, dataset: Dataset, solver: str, iterations: int, *, keep: bool = False
) -> Timing:
    """Medians over whole iterations: send, compute, receive, add, step, report."""
    kernels: list[float] = []
    marks: list[tuple[float, float]] = []
    record = holders._record

    def spy(worker: Any, timing: Any) -> None:
        kernels.append(sum(timing))
        record(worker, timing)

    class Stopwatch(Monitor):
        def progress(self, done: int, total: int | None, note: str = "") -> None:
            if kernels:
                marks.append((time.perf_counter(), max(kernels)))
                kernels.clear()

    settings = TrainSettings(solver=solver.partition(",")[0], tol=0, iterations=iterations)
    alike = 0 if solver == UNLIKE else preconditioner.ALIKE
    with (
        mock.patch.object(holders, "_record", spy),
        mock.patch.object(preconditioner, "ALIKE", alike),
    ):
        fit(cluster, FitPlan.of(dataset, settings), Stopwatch(), keep=keep, measure=False)
    ends, kernel = np.transpose(marks) * 1e3
    whole, kernel = np.diff(ends), kernel[1:]
    median, beyond = statistics.median, whole - kernel
    return Timing(median(whole), median(kernel), median(beyond), beyond.mean(), whole.mean())
