"""The host side of Gatewright's HLS gradient kernel."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from gatewright.accel.fpga.unit import ComputeUnit, page_aligned
from gatewright.kernels.hls import gradient_layout as layout
from gatewright.kernels.hls.gradient_design import INTERFACE_VERSION
from gatewright.kernels.logistic.exact_sums import Sums
from gatewright.kernels.logistic.problem import Floats, Problem, Rows

ROWS, COEFFICIENTS, SUMS = range(3)
# Well under XRT's limit of 4 GiB for a buffer, and long enough to hide the cost of a launch.
MAX_BUFFER_BYTES = 1 << 30


@dataclass(frozen=True)
class TileRun:
    """Whole tiles in the bank of one compute unit: the work of one launch."""

    unit: int
    buffer: Any
    tiles: int


class HlsGradientEngine:
    """A tile never spans two shards, and the kernel adds tiles as integers, so the sums do not
    depend on how tiles are dealt out."""

    gives_loss = True
    configuration = f"gradient.cpp v{INTERFACE_VERSION} TILE_ROWS={layout.TILE_ROWS}"

    def __init__(self, problem: Problem, units: Sequence[ComputeUnit]) -> None:
        self.problem = problem
        self._units = units
        self._tile_bytes = layout.tile_bytes(problem.features, problem.row_type)
        self._next_unit = 0
        coefficient_bytes = layout.pack_parameters(np.zeros(problem.shape)).nbytes
        self._coefficients = [unit.allocate(COEFFICIENTS, coefficient_bytes) for unit in units]
        self._sums = [unit.allocate(SUMS, 8 * layout.sum_count(problem)) for unit in units]

    def resident_bytes(self, rows: int) -> int:
        return layout.tiles_for(rows) * self._tile_bytes

    def load(self, row_counts: Sequence[int], shards: Iterable[Rows]) -> list[TileRun]:
        runs = list(self._allocate(sum(map(layout.tiles_for, row_counts))))
        packed = (layout.pack_tiles(self.problem, shard) for shard in shards if len(shard.labels))
        waiting: npt.NDArray[np.uint8] = np.empty((0, self._tile_bytes), np.uint8)
        for run in runs:
            filled = 0
            while filled < run.tiles:
                if not len(waiting):
                    waiting = next(packed)
                tiles, waiting = np.split(waiting, [run.tiles - filled])
                self._units[run.unit].write(run.buffer, tiles, filled * self._tile_bytes)
                filled += len(tiles)
        return runs

    def sums(self, handles: Sequence[TileRun], parameters: Floats) -> Sums:
        coefficients = layout.pack_parameters(parameters)
        busy = sorted({run.unit for run in handles})
        for number in busy:
            self._units[number].write(self._coefficients[number], coefficients)
        shape = (layout.sum_count(self.problem),)
        results = [page_aligned(shape, np.int64) for _ in handles]
        for run, result in zip(handles, results, strict=True):
            unit, sums = self._units[run.unit], self._sums[run.unit]
            scalars = layout.scalar_arguments(self.problem, run.tiles)
            unit.launch(run.buffer, self._coefficients[run.unit], sums, *scalars)
            unit.read(sums, result)
        for number in busy:
            self._units[number].finish()
        return layout.unpack_sums(self.problem, sum(results, np.zeros(shape, np.int64)))

    def _allocate(self, tiles: int) -> Iterator[TileRun]:
        """Even shares. Odd tiles go round from load to load, so that no bank fills first."""
        count = len(self._units)
        share, odd = divmod(tiles, count)
        most = max(1, MAX_BUFFER_BYTES // self._tile_bytes)
        first, self._next_unit = self._next_unit, (self._next_unit + odd) % count
        for turn in range(count):
            number = (first + turn) % count
            own = share + (turn < odd)
            for start in range(0, own, most):
                length = min(most, own - start)
                buffer = self._units[number].allocate(ROWS, length * self._tile_bytes)
                yield TileRun(number, buffer, length)
