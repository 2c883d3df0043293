"""The host side of InAccel's Gradients.xclbin."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gatewright.accel.backends.fpga.unit import POISON, UNFINISHED, ComputeUnit, poison
from gatewright.accel.engines import GradientEngine
from gatewright.kernels.hls import gradient_layout as layout
from gatewright.kernels.hls.design import ceil_div
from gatewright.kernels.hls.inaccel import ROWS_AT_ONCE
from gatewright.kernels.logistic.exact_sums import Sums, add_block, zero_sums
from gatewright.kernels.logistic.problem import Floats, Problem, Rows
from gatewright.kernels.target import page_aligned

LABELS, DATA, WEIGHTS, GRADIENTS = range(4)
BLOCK_ROWS = 2048


@dataclass(frozen=True)
class Block:
    """Rows of one shard in the bank of one compute unit: the work of one launch."""

    unit: int
    labels: Any
    data: Any
    rows: int


class InAccelEngine(GradientEngine):
    """That kernel sums all the rows of a launch in float32. So a launch covers one fixed block of
    a shard, and the host adds the blocks as integers. It has no launch counter, so its output is
    poisoned before each launch."""

    gives_loss = False
    configuration = f"InAccel Gradients BLOCK_ROWS={BLOCK_ROWS}"

    def __init__(self, problem: Problem, units: Sequence[ComputeUnit]) -> None:
        self.problem = problem
        self._units = units
        self._rows_given = [0] * len(units)
        # Output k of the kernel scores class k, so a binary model is the second of two.
        classes = problem.first_class + problem.outputs
        self._shape = (classes, layout.vectors_for(problem.features) * layout.WIDTH)
        size_bytes = 4 * classes * self._shape[1]
        self._weights = [unit.allocate(WEIGHTS, size_bytes) for unit in units]
        self._gradients = [unit.allocate(GRADIENTS, size_bytes) for unit in units]
        self._poison = poison(self._shape)

    def resident_bytes(self, rows: int, nonzeros: int = 0) -> int:
        return _whole_groups(rows) * 4 * (self._shape[1] + 1)

    def load(self, row_counts: Sequence[int], shards: Iterable[Rows]) -> list[Block]:
        return [
            self._load_block(shard, slice(start, start + BLOCK_ROWS))
            for shard in shards
            for start in range(0, len(shard.labels), BLOCK_ROWS)
        ]

    def sums(self, handles: Sequence[Block], parameters: Floats) -> Sums:
        problem = self.problem
        weights = np.zeros(self._shape, np.float32)
        weights[problem.first_class :] = layout.padded_parameters(parameters, np.float32)
        busy = sorted({block.unit for block in handles})
        for number in busy:
            self._units[number].write(self._weights[number], weights)
        results = [page_aligned(self._shape, np.float32) for _ in handles]
        for block, result in zip(handles, results, strict=True):
            unit, gradients = self._units[block.unit], self._gradients[block.unit]
            sizes = map(np.int32, (len(weights), problem.features, block.rows))
            unit.start_write(gradients, self._poison)
            unit.launch(block.labels, block.data, self._weights[block.unit], gradients, *sizes)
            unit.read(gradients, result)
        for number in busy:
            self._units[number].finish()
        sums = zero_sums(problem)
        for block, result in zip(handles, results, strict=True):
            gradient = result[problem.first_class :, : problem.features + 1]
            if (gradient.view(np.uint32) == POISON).any():
                raise self._units[block.unit].error(UNFINISHED)
            add_block(sums, problem, 0.0, gradient.astype(np.float64))
        return sums

    def _load_block(self, shard: Rows, part: slice) -> Block:
        """Rows of zeros, their constant included, add nothing and fill the last group."""
        count = len(shard.labels[part])
        rows = _whole_groups(count)
        labels = np.pad(shard.labels[part].astype(np.int32), (0, rows - count))
        data = layout.with_constant(np.asarray(shard.values[part]), rows, np.float32)
        number = int(np.argmin(self._rows_given))
        self._rows_given[number] += rows
        unit = self._units[number]
        block = Block(
            number, unit.allocate(LABELS, labels.nbytes), unit.allocate(DATA, data.nbytes), rows
        )
        unit.write(block.labels, labels)
        unit.write(block.data, data)
        return block


def _whole_groups(rows: int) -> int:
    return ceil_div(rows, ROWS_AT_ONCE) * ROWS_AT_ONCE
