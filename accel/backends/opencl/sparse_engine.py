"""The host side of the OpenCL kernels for sparse rows."""

import itertools
import math
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyopencl as cl

from gatewright.accel.backends.opencl.runtime import Runtime
from gatewright.accel.backends.opencl.sparse_launchers import CpuSparseLauncher, GpuSparseLauncher
from gatewright.accel.backends.opencl.sparse_spans import (
    Span,
    column_places,
    joined_parts,
    load_span,
    parts_of,
    span_bytes,
)
from gatewright.accel.checks import Check, sparse_checks
from gatewright.accel.engines import FoldEngine, Tiling
from gatewright.kernels.logistic.exact_sums import Sums, sum_words, zero_sums
from gatewright.kernels.logistic.known_answer import narrow_twin
from gatewright.kernels.logistic.problem import Floats, Problem, Rows
from gatewright.kernels.logistic.sparse_plan import SparsePlan
from gatewright.kernels.logistic.sparse_rows import SparseRows
from gatewright.kernels.target import page_aligned
from gatewright.storage.stretches import on_cores, over_stretches


class OpenCLSparse(FoldEngine):
    """With folds, a program for the models that share a pass and one for a single model take the
    same spans."""

    gives_loss = caps_losses = True

    def __init__(
        self, runtime: Runtime, plan: SparsePlan, cores: int, tiling: Tiling | None = None
    ) -> None:
        self.problem, self.tiling = plan.problem, tiling
        self.configuration = f"{plan.tiling} on a {runtime.target.family}"
        self._runtime, self._plan, self._cores = runtime, plan, cores
        self._shared = self._single = _Pass(runtime, plan, cores)
        if plan.problem.folds:
            self._single = _Pass(runtime, plan.for_problem(plan.problem.single), cores)
        self._lock = threading.Lock()
        self._places: cl.Buffer | None = None
        """The first shard to arrive decides them."""

    def resident_bytes(self, rows: int, nonzeros: int = 0) -> int:
        return span_bytes(self._plan, rows, nonzeros)

    def model_bytes(self, budget: float) -> int:
        passes = {self._shared, self._single}
        places = 4 * (self.problem.features + 1)
        return places + sum(own.model_bytes(budget / 2 / len(passes)) for own in passes)

    def load(self, row_counts: Sequence[int], shards: Iterable[Rows]) -> list[Span]:
        runtime, plan = self._runtime, self._plan
        parts = (part for shard in shards for part in parts_of(runtime, plan, self._placed(shard)))
        joined, at_once = (
            joined_parts(runtime, plan, parts),
            1 if plan.target.is_gpu else self._cores,
        )
        spans: list[Span] = []
        while some := list(itertools.islice(joined, at_once)):
            spans += on_cores(lambda own: load_span(runtime, plan, own), some)
        renumber = self._shared.launcher.renumber
        with self._queueing():
            for span in spans:
                assert self._places is not None
                renumber(span.columns, span.nonzeros, self._places)
                if span.transposed is not None:
                    renumber(span.transposed.columns, span.nonzeros, self._places)
        return spans

    def sums(self, handles: Sequence[Span], parameters: Floats) -> Sums:
        return self._run(self._shared, handles, parameters)

    def single_sums(self, handles: Sequence[Span], parameters: Floats) -> Sums:
        return self._run(self._single, handles, parameters)

    def curvature_sums(self, handles: Sequence[Span], parameters: Floats) -> Sums:
        return self._run(self._single, handles, parameters, is_curvature=True)

    def _placed(self, shard: Rows) -> Rows:
        assert isinstance(shard.values, SparseRows)
        with self._lock:
            if self._places is None:
                self._places = self._runtime.upload(column_places(self._plan, shard.values))
        return shard

    def _run(
        self, own: "_Pass", spans: Sequence[Span], parameters: Floats, is_curvature: bool = False
    ) -> Sums:
        if self._places is None or not spans:
            return zero_sums(own.problem)
        with self._queueing():
            return own.run(spans, self._places, parameters, is_curvature)

    @contextmanager
    def _queueing(self) -> Iterator[None]:
        """Even after an interrupt, no kernel may be left at work in arrays that can be freed."""
        with self._lock, self._runtime.explaining("finish its work"):
            try:
                yield
                self._runtime.finish()
            finally:
                self._runtime.queue.finish()


def program_checks(runtime: Runtime, plan: SparsePlan, cores: int) -> Iterator[Check]:
    """Of a plan's very programs, in a time that does not grow with the problem's width."""

    def open_twin(twin: Problem) -> OpenCLSparse:
        return OpenCLSparse(runtime, plan.for_problem(twin), cores)

    return sparse_checks(open_twin, narrow_twin(plan.problem))


class _Mirror(NamedTuple):
    """On a CPU the two are the same memory, and a copy from one to the other costs nothing."""

    array: npt.NDArray[Any]
    buffer: cl.Buffer


class _Pass:
    """Moves one program's parameters in and its sums out."""

    def __init__(self, runtime: Runtime, plan: SparsePlan, cores: int) -> None:
        self.problem, self._runtime = plan.problem, runtime
        self.launcher = (
            GpuSparseLauncher(runtime, plan)
            if plan.target.is_gpu
            else CpuSparseLauncher(runtime, plan, cores)
        )
        self._parameters = self._mirror(math.prod(self.problem.shape), np.float32)
        self._spare_sums: list[_Mirror] = []

    def model_bytes(self, spare: float) -> int:
        moved = self._parameters.array.nbytes + 8 * sum_words(self.problem)
        return moved + self.launcher.table_bytes(spare - moved)

    def run(
        self, spans: Sequence[Span], places: cl.Buffer, parameters: Floats, is_curvature: bool
    ) -> Sums:
        """The caller gets the array that the device wrote. It is used again once it is dropped."""
        given, spare = self._parameters, self._spare_sums
        with np.errstate(over="ignore"):  # the kernel reports an infinite loss
            floats, flat = given.array, parameters.ravel()
            over_stretches(lambda part: np.copyto(floats[part], flat[part]), len(floats))
        sums = spare.pop() if spare else self._mirror(sum_words(self.problem), np.int64)
        # Unlike a view, this is the base of all its own views, so they keep it alive.
        lent = np.frombuffer(sums.array.data, np.int64)
        weakref.finalize(lent, spare.append, sums)
        self._runtime.start_write(given.buffer, given.array)
        self.launcher.add_up(spans, places, given.buffer, sums.buffer, is_curvature)
        self._runtime.read(sums.buffer, lent)
        return lent

    def _mirror(self, count: int, dtype: type[np.generic]) -> _Mirror:
        runtime = self._runtime
        if runtime.target.is_gpu:
            array = runtime.pinned_zeros(count, dtype)
            return _Mirror(array, runtime.allocate(array.nbytes))
        array = page_aligned((count,), dtype)
        return _Mirror(array, runtime.share(array))
