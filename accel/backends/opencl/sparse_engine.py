"""The host side of the OpenCL kernels for sparse rows."""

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
from gatewright.accel.backends.opencl.sparse_spans import Span, column_places, load_span, span_bytes
from gatewright.accel.checks import Check, sparse_checks
from gatewright.accel.engines import FoldEngine, Tiling
from gatewright.kernels.logistic.exact_sums import Sums, sum_words, zero_sums
from gatewright.kernels.logistic.known_answer import narrow_twin
from gatewright.kernels.logistic.problem import Floats, Problem, Rows
from gatewright.kernels.logistic.sparse_plan import SparsePlan
from gatewright.kernels.logistic.sparse_rows import SparseRows
from gatewright.kernels.target import page_aligned


class OpenCLSparse(FoldEngine):
    """With folds, a program for the models that share a pass and one for a single model take the
    same spans."""

    gives_loss = caps_losses = True

    def __init__(
        self, runtime: Runtime, plan: SparsePlan, cores: int, tiling: Tiling | None = None
    ) -> None:
        self.problem, self.tiling = plan.problem, tiling
        self.configuration = f"{plan.tiling} on a {runtime.target.family}"
        self._runtime, self._plan = runtime, plan
        self._shared = self._single = _Pass(runtime, plan, cores)
        if plan.problem.folds:
            self._single = _Pass(runtime, plan.for_problem(plan.problem.single), cores)
        self._lock = threading.Lock()
        self._places: cl.Buffer | None = None
        """The first shard to arrive decides them."""

    def resident_bytes(self, rows: int, nonzeros: int = 0) -> int:
        return span_bytes(self._plan, rows, nonzeros)

    def load(self, row_counts: Sequence[int], shards: Iterable[Rows]) -> list[Span]:
        return [span for shard in shards for span in self._load(shard)]

    def sums(self, handles: Sequence[Span], parameters: Floats) -> Sums:
        return self._run(self._shared, handles, parameters)

    def single_sums(self, handles: Sequence[Span], parameters: Floats) -> Sums:
        return self._run(self._single, handles, parameters)

    def curvature_sums(self, handles: Sequence[Span], parameters: Floats) -> Sums:
        return self._run(self._single, handles, parameters, is_curvature=True)

    def _load(self, shard: Rows) -> list[Span]:
        runtime, plan, values = self._runtime, self._plan, shard.values
        assert isinstance(values, SparseRows)
        # A kernel would write wherever an index told it to.
        indices = values.sparse.indices
        if indices.view(f"u{indices.itemsize}").max(initial=0) >= self.problem.features:
            raise ValueError(f"A row has an index outside its {self.problem.features:,} features.")
        firsts = range(0, len(values), plan.span_rows)
        spans = [load_span(runtime, plan, shard, first) for first in firsts]
        renumber = self._shared.launcher.renumber
        with self._queueing():
            if self._places is None:
                self._places = runtime.upload(column_places(plan, values))
            for span in spans:
                renumber(span.columns, span.nonzeros, self._places)
                if span.transposed is not None:
                    renumber(span.transposed.columns, span.nonzeros, self._places)
        return spans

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

    def run(
        self, spans: Sequence[Span], places: cl.Buffer, parameters: Floats, is_curvature: bool
    ) -> Sums:
        """The caller gets the array that the device wrote. It is used again once it is dropped."""
        given, spare = self._parameters, self._spare_sums
        with np.errstate(over="ignore"):  # the kernel reports an infinite loss
            given.array.reshape(self.problem.shape)[...] = parameters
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
