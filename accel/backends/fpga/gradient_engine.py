"""The host side of Gatewright's HLS gradient kernel."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from gatewright.accel.backends.fpga.tile_runs import COEFFICIENTS, SUMS, Dealer, TileRun
from gatewright.accel.backends.fpga.unit import UNFINISHED, ComputeUnit, poison
from gatewright.accel.engines import GradientEngine
from gatewright.kernels.hls import gradient_layout as layout
from gatewright.kernels.logistic.exact_sums import Sums
from gatewright.kernels.logistic.problem import Floats, Problem, Rows
from gatewright.kernels.target import page_aligned


class Proof(NamedTuple):
    """A word of the sums that only a finished launch leaves."""

    place: int
    value: int


class CountedSums:
    """A unit's buffer of sums, in which the kernel counts its launches."""

    def __init__(self, unit: ComputeUnit, count: int) -> None:
        self.buffer = unit.allocate(SUMS, 8 * count)
        unit.write(self.buffer, np.zeros(count, np.int64))
        self._launches = 0

    def expect_launch(self) -> Proof:
        self._launches += 1
        return Proof(layout.LAUNCH_COUNTER, self._launches)


class PoisonedSums:
    """Version 1 of the kernel has no counter, but it ends by writing zeros."""

    def __init__(self, unit: ComputeUnit, count: int) -> None:
        self.buffer = unit.allocate(SUMS, 8 * count)
        self._unit = unit
        self._poison = poison((layout.WORD_BYTES // 4,))
        self._last_word = 8 * count - layout.WORD_BYTES

    def expect_launch(self) -> Proof:
        self._unit.start_write(self.buffer, self._poison, self._last_word)
        return Proof(layout.LAST_ZERO, 0)


class HlsGradientEngine(GradientEngine):
    gives_loss = True

    def __init__(self, problem: Problem, units: Sequence[ComputeUnit], version: int) -> None:
        self.problem = problem
        self.configuration = f"gradient.cpp v{version} TILE_ROWS={layout.TILE_ROWS}"
        self._units = units
        self._tile_bytes = layout.tile_bytes(problem.features, problem.row_type)
        self._dealer = Dealer(units, self._tile_bytes)
        coefficient_bytes = layout.pack_parameters(np.zeros(problem.shape)).nbytes
        self._coefficients = [unit.allocate(COEFFICIENTS, coefficient_bytes) for unit in units]
        output = PoisonedSums if version == 1 else CountedSums
        self._sums = [output(unit, layout.sum_count(problem)) for unit in units]

    def resident_bytes(self, rows: int, nonzeros: int = 0) -> int:
        return layout.tiles_for(rows) * self._tile_bytes

    def load(self, row_counts: Sequence[int], shards: Iterable[Rows]) -> list[TileRun]:
        packed = (layout.pack_tiles(self.problem, shard) for shard in shards if len(shard.labels))
        return self._dealer.load(sum(map(layout.tiles_for, row_counts)), packed)

    def sums(self, handles: Sequence[TileRun], parameters: Floats) -> Sums:
        coefficients = layout.pack_parameters(parameters)
        busy = sorted({run.unit for run in handles})
        for number in busy:
            self._units[number].write(self._coefficients[number], coefficients)
        shape = (layout.sum_count(self.problem),)
        results = [page_aligned(shape, np.int64) for _ in handles]
        proofs = []
        for run, result in zip(handles, results, strict=True):
            unit, sums = self._units[run.unit], self._sums[run.unit]
            scalars = layout.scalar_arguments(self.problem, run.tiles)
            proofs.append(sums.expect_launch())
            unit.launch(run.buffer, self._coefficients[run.unit], sums.buffer, *scalars)
            unit.read(sums.buffer, result)
        for number in busy:
            self._units[number].finish()
        for run, result, (place, value) in zip(handles, results, proofs, strict=True):
            if result[place] != value:
                raise self._units[run.unit].error(UNFINISHED)
        return layout.unpack_sums(self.problem, sum(results, np.zeros(shape, np.int64)))
