"""The statistics of rows that lie in the worker's own memory, on its device."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from gatewright.accel.worker.binding import BoundDevice
from gatewright.kernels.logistic.moments import Measured, Weighted, measure_columns

# They bound the time that a call takes, and the size of its answer.
VALUES_PER_CALL, COLUMNS_PER_CALL = 1 << 31, 1 << 20
# NumPy goes over fewer values than this in the time that another kernel takes to load.
LARGE_VALUES = 1 << 24


def is_large(rows: int, features: int) -> bool:
    """Whether a device should measure and scale these rows. The bits are the same either way."""
    return rows * features >= LARGE_VALUES


class ColumnsTask:
    """A GPU keeps the rows that it has measured, so that they cross the bus only once."""

    def __init__(self, device: BoundDevice, memory_limit: int | None) -> None:
        self._device = device
        self._open = cache(device.accelerator.open_columns)
        self._kept_bytes = 0
        # They displace nothing, and leave room for the scaled rows.
        budget = min(device.memory_bytes, memory_limit or device.memory_bytes)
        self._room = (budget - sum(device.held.values())) // 2

    def has_kernel(self) -> bool:
        return self._device.accelerator.column_kernel() is not None

    def measure(self, shards: Sequence[Weighted], dtype: np.dtype[Any]) -> list[Measured]:
        """One or more of the first shards."""
        rows, weights = shards[0]
        count = max(1, min(VALUES_PER_CALL // rows.size, COLUMNS_PER_CALL // rows.shape[1]))
        kernel = self._open(dtype, weights is not None)
        with np.errstate(all="ignore"):  # The rows' range is not checked yet.
            if kernel is None:
                return [Measured(measure_columns(rows, weights))]
            measured = kernel(shards[:count], dtype, self._room - self._kept_bytes)
        for shard, (_, copy) in zip(shards, measured, strict=False):
            self._kept_bytes += 0 if copy is None else shard.rows.size * dtype.itemsize
        self._device.hold(self, self._kept_bytes)
        return measured
