"""A dataset for a job whose one worker is this process. It has a stored one's shards and manifest,
but they are arrays in memory, and where they can be, views of the caller's own."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gatewright.kernels.logistic.moments import Columns, Measured, Weighted
from gatewright.storage.errors import InputError
from gatewright.storage.locations import Location
from gatewright.storage.tables.dataset import ROWS, WEIGHTS, Dataset, Shard
from gatewright.storage.tables.limits import MAX_MAGNITUDE
from gatewright.storage.tables.manifest import Manifest

NOWHERE = Location("memory://dataset")
UNKNOWN_CONTENT = hashlib.sha256().hexdigest()


MeasureOnDevice = Callable[[Sequence[Weighted], np.dtype[Any]], list[Measured]]
"""Measures one or more of the first shards, as values of this type."""


@dataclass(frozen=True)
class InMemory:
    """In place of the folder to write a dataset to."""

    is_identified: bool
    """Whether it gets checksums, and so the fingerprint that a stored copy would have. Only a job
    that may be resumed, or may reuse what devices hold, has a use for them."""
    on_device: MeasureOnDevice | None = None


Target = Location | InMemory


class MemoryShards:
    """Takes what `ZarrShards` takes, and copies nothing."""

    def __init__(self) -> None:
        self.chunks: dict[tuple[str, int | None], NDArray[Any]] = {}
        self.device_copies: dict[int, object] = {}

    def measured(
        self, count: int, dtype: np.dtype[Any], on_device: MeasureOnDevice
    ) -> Iterator[tuple[Weighted, Columns]]:
        """Each of the `count` shards that are written. Their range need not have been checked."""
        chunks, index = self.chunks, 0
        shards = [Weighted(chunks[ROWS, at], chunks.get((WEIGHTS, at))) for at in range(count)]
        while index < count:
            for columns, copy in on_device(shards[index:], dtype):
                # The device's extremes may pass over a NaN, and its mean cannot.
                largest = max(-columns.minimum.min(), columns.maximum.max())
                if not largest <= MAX_MAGNITUDE or np.isnan(columns.plain.mean).any():
                    raise InputError("A value is missing, infinite or too large.")
                if copy is not None:
                    self.device_copies[index] = copy
                yield shards[index], columns
                index += 1

    def write(self, index: int, chunks: Mapping[str, NDArray[Any]]) -> None:
        for name, values in chunks.items():
            # Whatever reads them must leave the caller's values alone.
            self.chunks[name, index] = view = values.view()
            view.flags.writeable = False

    def write_whole(self, name: str, values: NDArray[Any]) -> None:
        self.chunks[name, None] = values


class MemoryDataset(Dataset):
    def __init__(self, shards: MemoryShards, manifest: Manifest, *, is_identified: bool) -> None:
        super().__init__(NOWHERE, manifest)
        self._shards, self._is_identified, self._is_copy = shards, is_identified, False

    @cached_property
    def fingerprint(self) -> str:
        return super().fingerprint if self._is_identified else UNKNOWN_CONTENT

    @property
    def size_bytes(self) -> int:
        return sum(values.nbytes for values in self._shards.chunks.values())

    def view(self, index: int) -> Shard | None:
        """A shard in the caller's own order, if its rows need no other conversion."""
        rows = self._shards.chunks.get((ROWS, index))
        if rows is None or rows.dtype != self.manifest.dtype:
            return None
        return Shard(rows, *self.read_labels(index))

    def read_chunk(self, name: str, index: int | None, expected: str) -> NDArray[Any]:
        values = self._shards.chunks[name, index]
        # Rows of another type or order are converted a shard at a time, and never all at once.
        return np.ascontiguousarray(values, self.manifest.dtype) if name == ROWS else values

    def copy(self) -> "MemoryDataset":
        """One that may outlive the job, since the caller cannot change it."""
        shards = MemoryShards()
        for name, index in self._shards.chunks:
            shards.chunks[name, index] = values = self.read_chunk(name, index, "").copy()
            values.flags.writeable = False
        other = MemoryDataset(shards, self.manifest, is_identified=self._is_identified)
        other._is_copy = True
        return other

    def take_device_copies(self) -> dict[int, object]:
        """By shard. They serve the first loading, and their memory is freed as they are dropped."""
        copies, self._shards.device_copies = self._shards.device_copies, {}
        return copies

    def release(self) -> None:
        self.take_device_copies()
        if not self._is_copy:
            self._shards.chunks.clear()
