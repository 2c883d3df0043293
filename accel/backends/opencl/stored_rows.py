"""Work on rows as they are stored, so that the host need not go over them: statistics and scaling.

A CPU device reads the rows where they lie. A GPU reads a copy that it has kept, or else gets
them through a staging buffer.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple, cast

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from gatewright.accel.backends.opencl.runtime import Runtime
from gatewright.accel.backends.opencl.upload import is_laid_out
from gatewright.accel.checks import REMEDY, scaling_check
from gatewright.kernels.logistic.moments import (
    LANES,
    Columns,
    Measured,
    Moments,
    Weighted,
    measure_columns,
    tile_rows,
    tiles_of,
)
from gatewright.kernels.logistic.plan import round_up
from gatewright.kernels.logistic.problem import Floats
from gatewright.kernels.logistic.scaling import Scaling, UnscaledRows
from gatewright.kernels.sources import program_text
from gatewright.storage.errors import DeviceError

VALUE_TYPES = {"uint8": "uchar", "float32": "float", "float64": "double"}
GPU_GROUP_ITEMS = 32
CPU_BAND_ROWS, GPU_BAND_ROWS = 64, 8
# NVIDIA's cards count the work-groups of dimension 1 in 16 bits.
MOST_BANDS = 65_535
# No memory budget counts a GPU's staging buffer. The host does larger shards itself.
MOST_STAGED_BYTES = 64 << 20


class Place(NamedTuple):
    """Where a shard's values lie on the device."""

    buffer: cl.Buffer
    first_value: np.int64


class StoredRows:
    """For one thread at a time."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._is_gpu = runtime.target.is_gpu
        self._staging: cl.Buffer | None = None
        self._scaling: tuple[Scaling, list[cl.Buffer]] | None = None
        self._most_bytes = min(
            runtime.max_buffer_bytes, MOST_STAGED_BYTES if self._is_gpu else math.inf
        )
        self._proven: set[tuple[np.dtype[Any], np.dtype[Any]]] = set()

    def measure(
        self, shards: Sequence[Weighted], dtype: np.dtype[Any], room: int
    ) -> list[Measured]:
        """A `ColumnKernel`. No later shard is larger than the first."""
        rows = shards[0].rows
        size_bytes = rows.size * dtype.itemsize
        if rows.shape[1] < LANES or size_bytes > self._most_bytes:
            return [Measured(measure_columns(*shards[0]))]
        fitting = min(room, self._runtime.max_buffer_bytes) // size_bytes
        if not self._is_gpu or fitting < 1:
            (columns,) = self._columns(shards[:1], dtype, [self._on_device(rows, dtype)])
            return [Measured(columns)]
        places = self._copied([shard.rows for shard in shards[:fitting]], dtype)
        return [*map(Measured, self._columns(shards[:fitting], dtype, places), places)]

    def standardise(
        self, rows: UnscaledRows, pack: cl.Buffer, first_row: int, padded: tuple[int, int]
    ) -> None:
        """Fills a `padded` shape of the pack, from `first_row` on."""
        runtime, stored, scaling = self._runtime, rows.stored, rows.scaling
        line = np.zeros(padded[1], rows.dtype)
        if stored.nbytes > self._most_bytes:
            values = np.zeros(padded, rows.dtype)
            values[: len(stored), : stored.shape[1]] = scaling.rounded(stored)
            runtime.write(pack, values, first_row * line.nbytes)
        else:
            if (types := (stored.dtype, rows.dtype)) not in self._proven:
                scaling_check(self.scaled, *types).require(runtime.device)
                self._proven.add(types)
            self._scale(rows, pack, first_row, padded)
            if rows.copy is None or first_row == 0:
                self._check_last_row(rows, pack, (first_row + len(stored) - 1) * line.nbytes)
        for row in rows.cleared:
            runtime.write(pack, line, (first_row + row) * line.nbytes)

    def scaled(self, rows: UnscaledRows, padded: tuple[int, int]) -> NDArray[Any]:
        """What the kernel makes of rows, in a pack that held other values."""
        values = np.ones((1 + padded[0], padded[1]), rows.dtype)
        pack = self._runtime.upload(values)
        self._scale(rows, pack, 1, padded)
        self._runtime.read(pack, values)
        return values[1:]

    def _check_last_row(self, rows: UnscaledRows, pack: cl.Buffer, offset_bytes: int) -> None:
        """It also waits for the kernel, whose staging buffer the next shard overwrites."""
        (expected,) = rows.scaling.rounded(rows.stored[-1:])
        found = np.empty(len(expected), rows.dtype)
        self._runtime.read(pack, found, offset_bytes)
        # A device may flush what is too small for a normal float.
        if not np.abs(found - expected).max() <= np.finfo(np.float32).tiny:
            raise DeviceError(f"{self._runtime.device} scales rows wrongly. {REMEDY}")

    def _scale(
        self, rows: UnscaledRows, pack: cl.Buffer, first_row: int, padded: tuple[int, int]
    ) -> None:
        runtime, stored = self._runtime, rows.stored
        band_rows = GPU_BAND_ROWS if self._is_gpu else CPU_BAND_ROWS
        band_rows = max(band_rows, math.ceil(padded[0] / MOST_BANDS))
        if self._scaling is None or self._scaling[0] is not rows.scaling:
            self._scaling = rows.scaling, [runtime.upload(each) for each in rows.scaling]
        values = rows.copy or self._on_device(stored, stored.dtype)
        types = {"VALUE": VALUE_TYPES[stored.dtype.name], "PACKED": VALUE_TYPES[rows.dtype.name]}
        runtime.launch(
            self._kernel("standardise", "standardise", **types),
            *self._items(padded[1], math.ceil(padded[0] / band_rows)),
            *cast(Place, values),
            *map(np.int32, stored.shape),
            *self._scaling[1],
            pack,
            *map(np.int32, (first_row, *padded, band_rows)),
        )

    def _copied(self, shards: Sequence[NDArray[Any]], dtype: np.dtype[Any]) -> list[Place]:
        *starts, end = accumulate((rows.size for rows in shards), initial=0)
        buffer = self._runtime.allocate(end * dtype.itemsize)
        self._runtime.uploader.write_all(buffer, shards, dtype)
        return [Place(buffer, np.int64(start)) for start in starts]

    def _columns(
        self, shards: Sequence[Weighted], dtype: np.dtype[Any], places: Sequence[Place]
    ) -> list[Columns]:
        plain = self._moments([Weighted(rows, None) for rows, _ in shards], dtype, places)
        weighted = plain if shards[0].weights is None else self._moments(shards, dtype, places)
        return [
            Columns(own, heavy, minimum, maximum)
            for (own, minimum, maximum), (heavy, _, _) in zip(plain, weighted, strict=True)
        ]

    def _moments(
        self, shards: Sequence[Weighted], dtype: np.dtype[Any], places: Sequence[Place]
    ) -> list[tuple[Moments, Floats, Floats]]:
        runtime, width = self._runtime, shards[0].rows.shape[1]
        constants: dict[str, Any] = {
            "VALUE": VALUE_TYPES[dtype.name],
            "WEIGHTED": shards[0].weights is not None,
        }
        of_tiles, merge = (
            self._kernel("moments", name, **constants) for name in ("tile_moments", "merge_tiles")
        )
        totals, strips = [_tile_weights(shard) for shard in shards], math.ceil(width / LANES)
        tables = [
            own if weights is None else np.concatenate([weights, own])
            for (_, weights), own in zip(shards, totals, strict=True)
        ]
        found = np.empty((len(shards), strips, 4, LANES))
        weights, results = runtime.upload(np.concatenate(tables)), runtime.allocate(found.nbytes)
        tiles, end = runtime.allocate(len(totals[0]) * found[0].nbytes), 0
        for index, place in enumerate(places):
            count, first = len(totals[index]), np.int64(end)
            shape = map(np.int32, (*shards[index].rows.shape, tile_rows(width)))
            runtime.launch(
                of_tiles, *self._items(width, count), *place, *shape, weights, first, tiles
            )
            end += len(tables[index])
            given = np.int32(count), np.int32(strips), weights, np.int64(end - count)
            runtime.launch(merge, *self._items(width, 1), tiles, *given, results, np.int32(index))
        runtime.read(results, found)
        lanes = found.transpose(0, 2, 1, 3).reshape(len(shards), 4, -1)
        by_shard = np.concatenate([lanes[..., : width - LANES], found[:, -1]], axis=-1)
        return [
            (Moments(float(own.cumsum()[-1]), mean, squares), minimum, maximum)
            for own, (mean, squares, minimum, maximum) in zip(totals, by_shard, strict=True)
        ]

    def _items(self, width: int, bands: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """A core walks along whole rows, and a GPU has an item for each strip of them."""
        if not self._is_gpu:
            return (1, bands), (1, 1)
        group = min(GPU_GROUP_ITEMS, self._runtime.target.max_group_items or 1)
        return (round_up(math.ceil(width / LANES), group), bands), (group, 1)

    def _on_device(self, rows: NDArray[Any], dtype: np.dtype[Any]) -> Place:
        """Good until the next call."""
        if not self._is_gpu and is_laid_out(rows, dtype):
            return Place(self._runtime.share(rows, cl.mem_flags.READ_ONLY), np.int64(0))
        if self._staging is None or self._staging.size < rows.size * dtype.itemsize:
            self._staging = self._runtime.allocate(rows.size * dtype.itemsize)
        self._runtime.uploader.write(self._staging, rows, dtype)
        return Place(self._staging, np.int64(0))

    def _kernel(self, file: str, name: str, **constants: int | str) -> cl.Kernel:
        text = program_text(f"logistic/{file}.cl", constants=constants)
        return self._runtime.shared_kernel(text, name)


def _tile_weights(shard: Weighted) -> Floats:
    rows, weights = shard
    if weights is not None:
        return np.array([weights[tile].sum() for tile in tiles_of(rows)])
    step = tile_rows(rows.shape[1])
    return np.minimum(np.arange(len(rows), 0, -step), step, dtype=np.float64)
