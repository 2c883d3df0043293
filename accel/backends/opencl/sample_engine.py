"""The host side of the preconditioner's kernels. The sample and the matrices stay on the device."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pyopencl as cl

from gatewright.accel.backends.opencl.runtime import Runtime
from gatewright.kernels.logistic.plan import round_up
from gatewright.kernels.logistic.sample_products import (
    FIRST_RIDGE,
    LARGEST_RIDGE,
    RIDGE_GROWTH,
    GramInverses,
    Matrices,
    SampleProducts,
    Singles,
)
from gatewright.kernels.sources import program_text
from gatewright.kernels.target import Target

ITEMS, LANES, TILE = 256, 32, 64
PROGRAM = program_text(
    "logistic/sample_products.cl", constants={"ITEMS": ITEMS, "LANES": LANES, "TILE": TILE}
)


def has_room(target: Target) -> bool:
    return target.max_group_items >= ITEMS and target.usable_local_bytes > 4 * TILE**2


class OpenCLSample(SampleProducts):
    def __init__(self, runtime: Runtime, values: Singles) -> None:
        super().__init__(values)
        self._runtime = runtime
        self._rows, self._width = values.shape
        self._on_device = runtime.upload(values)
        self._sample = self._on_device, 0, self._width, self._rows, self._width, False

    def scores(self, parameters: Singles) -> Singles:
        groups = math.ceil(self._rows / (ITEMS // LANES))
        return self._product("times_rows", groups, self._rows, parameters)

    def column_sums(self, weights: Singles, is_squared: bool) -> Singles:
        groups = math.ceil(self._width / LANES)
        return self._product("times_columns", groups, self._width, weights, is_squared)

    def inverses(self, matrices: Matrices) -> GramInverses:
        outputs, weights, _, cross = matrices
        runtime, count, width = self._runtime, len(weights), self._width
        size = round_up(width, TILE)
        units, diagonals = self.unit_diagonals(matrices)
        padding = (0, 0), (0, size - width)
        given = (
            runtime.upload(weights),
            None if cross is None else runtime.upload(np.pad(cross, (0, size - width))),
            runtime.upload(np.pad(units, padding).astype(np.float32)),
        )
        diagonals = np.pad(diagonals, padding, constant_values=1)
        roots, tiles = runtime.allocate(4 * count * size**2), size // TILE
        ridges, failed = np.full((count, 1), FIRST_RIDGE), np.ones(count, bool)
        while failed.any() and ridges.max() < LARGEST_RIDGE:
            added = runtime.upload((diagonals + ridges).astype(np.float32))
            sample = self._on_device, self._rows, width
            self._launch("gram", (tiles, tiles, count), *sample, *given, added, roots, size)
            failed = self._take_roots(roots, size, count)
            ridges[failed] *= RIDGE_GROWTH
        self._launch("scale_columns", (tiles, tiles, count), roots, size, given[-1])
        return OpenCLInverses(runtime, roots, size**2 * (count > 1), size, (outputs, width))

    def _take_roots(self, matrices: cl.Buffer, size: int, count: int) -> Any:
        """In place. Returns which of the matrices were not positive definite."""
        failed, tiles = np.zeros(count, np.int32), size // TILE
        flags = self._runtime.upload(failed)
        for panel in range(tiles):
            given = matrices, size, panel
            self._launch("root_of_corner", (1, 1, count), *given, flags)
            if tiles > 1:
                self._launch("scale_panel", (tiles - 1, 1, count), *given)
            if below := tiles - 1 - panel:
                self._launch("eliminate", (tiles, below, count), *given)
        self._runtime.read(flags, failed)
        return failed != 0

    def _product(
        self, kernel: str, groups: int, length: int, vectors: Singles, *options: bool
    ) -> Singles:
        runtime, results = self._runtime, np.empty((len(vectors), length), np.float32)
        buffers = runtime.upload(vectors), runtime.allocate(results.nbytes)
        self._launch(kernel, (groups, len(vectors), 1), *self._sample, *options, *buffers)
        runtime.read(buffers[1], results)
        return results

    def _launch(self, name: str, groups: tuple[int, int, int], *given: Any) -> None:
        _launcher(self._runtime, name, groups, *given)()


class OpenCLInverses(GramInverses):
    """It remembers its last product, which a speculative pass may have asked for."""

    def __init__(
        self, runtime: Runtime, roots: cl.Buffer, step: int, size: int, shape: tuple[int, int]
    ) -> None:
        """`step` is from one output's root to the next's, and `size` from row to row."""
        self._runtime, (outputs, width) = runtime, shape
        self._given, self._solved = runtime.pinned_zeros(2 * outputs * width, np.float32).reshape(
            2, *shape
        )
        self._is_known = False
        self.given, halfway, self.solved = (runtime.allocate(self._given.nbytes) for _ in range(3))
        lower = roots, step, size, width, width, True
        down, across = math.ceil(width / (ITEMS // LANES)), math.ceil(width / LANES)
        self._launches = (
            _launcher(runtime, "times_rows", (down, outputs, 1), *lower, self.given, halfway),
            _launcher(
                runtime, "times_columns", (across, outputs, 1), *lower, False, halfway, self.solved
            ),
        )

    def times(self, rows: Singles) -> Singles:
        with self.remembering():
            self._given[...] = rows
            self._runtime.start_write(self.given, self._given)
            self.queue_product(reads_given=False)
            self._runtime.wait(self._runtime.take_events())
        return np.array(self._solved)

    def recalled(self, rows: Singles) -> Singles | None:
        is_known = self._is_known and rows.tobytes() == self._given.tobytes()
        return np.array(self._solved) if is_known else None

    @contextmanager
    def remembering(self) -> Iterator[None]:
        """Around `queue_product` and the wait for it."""
        self._is_known = False
        yield
        self._is_known = True

    def queue_product(self, *, reads_given: bool) -> None:
        """From `given` to `solved`."""
        for launch in self._launches:
            launch()
        if reads_given:
            self._runtime.start_read(self.given, self._given)
        self._runtime.start_read(self.solved, self._solved)


def _launcher(
    runtime: Runtime, name: str, groups: tuple[int, int, int], *given: Any
) -> Callable[[], None]:
    kernel, items = runtime.shared_kernel(PROGRAM, name), (groups[0] * ITEMS, *groups[1:])
    typed = [np.int32(each) if isinstance(each, int) else each for each in given]
    return partial(runtime.launch, kernel, items, (ITEMS, 1, 1), *typed)
