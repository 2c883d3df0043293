"""How the sparse kernels of a CPU and of a GPU are launched over a span."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from gatewright.accel.backends.opencl.launchers import SLOTS_BYTES
from gatewright.accel.backends.opencl.runtime import Runtime
from gatewright.accel.backends.opencl.sparse_spans import Span
from gatewright.kernels.logistic.plan import round_up
from gatewright.kernels.logistic.sparse_plan import SparsePlan
from gatewright.kernels.target import page_aligned

# As many work-groups of `piece_sums` as a multiprocessor holds at once.
GROUPS_PER_UNIT = 8
# Roughly, in the time that a CPU takes for one sparse value.
DENSE_VALUES_PER_VALUE, VALUES_PER_ROW = 8, 4


class Copies(NamedTuple):
    """Of the records, and of the other sums, that one pass adds to."""

    tables: int
    slots: int


class SparseLauncher(ABC):
    """Owns the model on the device, as sparse_table.cl describes it."""

    def __init__(self, runtime: Runtime, plan: SparsePlan, most: Copies) -> None:
        self._runtime, self._plan, self._most = runtime, plan, most
        self._kernel = functools.partial(runtime.shared_kernel, plan.program_text())
        self._scale = np.float32(plan.problem.fixed_point_scale)
        self._columns = plan.problem.features + 1
        self._table = self._allocate(most.tables * self._columns * plan.record_bytes)
        self._slot_sums = runtime.allocate(8 * most.slots * plan.slot_words)
        self._dense_parameters = runtime.upload(np.zeros(plan.parameter_floats, np.float32))
        self._working: dict[str, cl.Buffer] = {}

    def table_bytes(self, most: float) -> int:
        """From now on, passes use no more tables than fit `most`, or else one."""
        each = self._columns * self._plan.record_bytes
        self._most = self._most._replace(tables=int(max(1, min(self._most.tables, most / each))))
        return self._most.tables * each

    def renumber(self, columns: cl.Buffer, count: int, places: cl.Buffer) -> None:
        self._share_out("renumber", count, columns, np.int32(count), places)

    def add_up(
        self,
        spans: Sequence[Span],
        places: cl.Buffer,
        parameters: cl.Buffer,
        sums: cl.Buffer,
        is_curvature: bool,
    ) -> None:
        """Queue a whole pass."""
        copies = self._copies(spans)
        tables, slots = map(np.int32, copies)
        model = places, np.int32(self._columns), self._table, tables, self._slot_sums, slots
        self._share_out("lay_out", self._columns, *model, parameters, self._dense_parameters)
        for span in spans:
            self._add(span, copies, np.int32(is_curvature))
        self._share_out("collect", self._columns, *model, sums)

    def _copies(self, spans: Sequence[Span]) -> Copies:
        return self._most

    def _allocate(self, size_bytes: int) -> cl.Buffer:
        return self._runtime.allocate(size_bytes)

    def _room(self, name: str, floats: int) -> cl.Buffer:
        """Working memory, which grows with the spans."""
        if name not in self._working or self._working[name].size < 4 * floats:
            self._working[name] = self._runtime.allocate(4 * floats)
        return self._working[name]

    @abstractmethod
    def _share_out(self, name: str, count: int, *arguments: Any) -> None:
        """Launch a kernel of sparse_table.cl over `count` things."""

    @abstractmethod
    def _add(self, span: Span, copies: Copies, is_curvature: np.int32) -> None: ...


class CpuSparseLauncher(SparseLauncher):
    def __init__(self, runtime: Runtime, plan: SparsePlan, cores: int) -> None:
        table_bytes = 0 if plan.is_transposed else (plan.problem.features + 1) * plan.record_bytes
        slot_bytes = 8 * plan.slot_words + 4 * plan.scratch_floats + table_bytes
        slots = max(1, min(cores, min(SLOTS_BYTES, runtime.max_buffer_bytes) // slot_bytes))
        super().__init__(runtime, plan, Copies(1 if plan.is_transposed else slots, slots))
        self._cores = cores
        self._scratch = runtime.upload(np.zeros(slots * plan.scratch_floats, np.float32))
        self._blocks_taken = runtime.upload(np.zeros(1, np.int32))

    def _copies(self, spans: Sequence[Span]) -> Copies:
        """A further table shortens the pass, but must be laid out and collected. Tables that are
        never used take no memory."""
        if self._plan.is_transposed:
            return self._most
        per_row = VALUES_PER_ROW + self._plan.padded_features // DENSE_VALUES_PER_VALUE
        work = sum(span.nonzeros + per_row * span.rows for span in spans)
        best = math.ceil(math.sqrt(work * self._cores / self._columns))
        return Copies(*[min(best, self._most.tables)] * 2)

    def _allocate(self, size_bytes: int) -> cl.Buffer:
        return self._runtime.share(page_aligned((size_bytes,), np.uint8))

    def _share_out(self, name: str, count: int, *arguments: Any) -> None:
        run = np.int32(math.ceil(count / self._cores))
        self._runtime.launch(self._kernel(name), (self._cores,), (1,), run, *arguments)

    def _add(self, span: Span, copies: Copies, is_curvature: np.int32) -> None:
        plan, launch = self._plan, self._runtime.launch
        lines = self._room("lines", span.rows * plan.tiles["WIDTH"] * plan.is_transposed)
        items = min(copies.slots, math.ceil(span.rows / plan.block_rows))
        rows = span.starts, span.columns, *span.values, span.dense, span.labels, span.weights
        given = self._blocks_taken, self._dense_parameters, self._scale, is_curvature
        written = self._table, np.int32(self._columns), lines, self._scratch, self._slot_sums
        kernel = self._kernel("gradient")
        launch(kernel, (items,), (1,), *rows, np.int32(span.rows), *given, *written)
        if (copy := span.transposed) is not None:
            by_column = copy.columns, copy.rows, *copy.values, np.int32(span.nonzeros)
            terms = lines, self._scale, is_curvature, self._table
            launch(self._kernel("column_sums"), (self._cores,), (1,), *by_column, *terms)


class GpuSparseLauncher(SparseLauncher):
    def __init__(self, runtime: Runtime, plan: SparsePlan) -> None:
        super().__init__(runtime, plan, Copies(1, 1))
        self._group = plan.tiles["GROUP_ITEMS"]

    def _share_out(self, name: str, count: int, *arguments: Any) -> None:
        self._launch(name, count, 1, np.int32(1), *arguments)

    def _add(self, span: Span, copies: Copies, is_curvature: np.int32) -> None:
        assert span.pieces is not None
        plan, tiles, outputs = self._plan, self._plan.tiles, self._plan.problem.outputs
        rows, team, pieces = np.int32(span.rows), plan.choice.size, span.pieces.total
        lines = self._room("lines", span.rows * outputs)
        scores = self._room("scores", pieces * outputs)
        losses = self._room("losses", span.rows * plan.problem.losses)
        lane_sets = math.ceil(outputs / tiles["OUTPUT_LANES"])
        class_groups = math.ceil(outputs / tiles["CLASS_GROUP"])
        team_bits = np.int32(team.bit_length() - 1)
        by_piece = span.pieces.starts, np.int32(pieces), span.columns, *span.values, team_bits
        parameters, sums, terms = (
            self._dense_parameters,
            self._slot_sums,
            (self._scale, is_curvature),
        )

        self._launch("piece_scores", pieces * team, lane_sets, *by_piece, self._table, scores)
        if plan.padded_features:
            items = span.rows // tiles["DENSE_ROWS"] * tiles["DENSE_LANES"]
            self._launch("dense_logits", items, class_groups, span.dense, rows, parameters, lines)

        by_row = span.starts, scores, span.labels, span.weights, rows
        self._launch("residuals", span.rows, 1, *by_row, parameters, *terms, lines, losses, sums)

        if plan.padded_features:
            items = math.ceil(span.rows / plan.block_rows) * plan.padded_features // 4
            arguments = [span.dense, rows, lines, *terms, sums]
            self._launch("dense_gradient", items, class_groups, *arguments)
        resident = max(1, self._runtime.target.compute_units) * GROUPS_PER_UNIT * self._group
        arguments = [*by_piece, span.pieces.rows, lines, *terms, self._table]
        self._launch("piece_sums", min(pieces * team, resident), 1, *arguments)

    def _launch(self, name: str, items: int, sets: int, *arguments: Any) -> None:
        if items:
            size = round_up(items, self._group), sets
            self._runtime.launch(self._kernel(name), size, (self._group, 1), *arguments)
