"""Decodes JPEG files on an OpenCL device, on a queue of its own, and leaves the pictures there."""

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self, cast

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray
from pyopencl.tools import ImmediateAllocator, MemoryPool

from gatewright.accel.backends.opencl.runtime import Runtime
from gatewright.kernels.images.packed_jpeg import PackedJpegs, program
from gatewright.storage.images.device_pictures import DevicePictures, JpegDecoder

# Work-items for one scan, and in a work-group of the other kernels. More pieces would suit large
# photos, and fewer small ones.
PIECES, GROUP_ITEMS = 512, 256
# Enough work-groups to keep each compute unit busy, however few the images are.
GROUPS_PER_UNIT = 16
# In one launch.
MOST_IMAGES = 4096
# Files take one of so many shares of the memory, and their samples the others.
SHARES = 8
PIECE_WORDS = 2 << 20


@dataclass(frozen=True)
class OpenCLPictures(DevicePictures):
    shape: tuple[int, ...]
    runtime: Runtime
    program: str
    buffer: cl.Buffer
    first: int = 0

    def __getitem__(self, part: slice) -> Self:
        chosen = range(self.first, self.first + len(self))[part]
        return replace(self, shape=(len(chosen), *self.shape[1:]), first=chosen.start)

    def write(self, pixels: NDArray[np.uint8]) -> None:
        self.runtime.write(self.buffer, pixels, self._start_bytes)

    def pick(self, places: NDArray[np.intp]) -> NDArray[np.uint8]:
        runtime, picked = self.runtime, np.empty((len(self), len(places), 3), np.uint8)
        chosen, output = runtime.upload(places.astype(np.int32)), runtime.allocate(picked.nbytes)
        first, pixels, count = map(np.int32, (self.first, math.prod(self.shape[1:3]), len(places)))
        kernel, group = (
            runtime.shared_kernel(self.program, "pick_pixels"),
            _fitting(GROUP_ITEMS, runtime),
        )
        arguments = (self.buffer, first, pixels, chosen, count, output)
        runtime.launch(kernel, (group, len(self)), (group, 1), *arguments)
        runtime.read(output, picked)
        return picked

    def copy_to(self, buffer: cl.Buffer) -> None:
        queue, start, size = self.runtime.queue, self._start_bytes, math.prod(self.shape)
        with self.runtime.explaining("copy pictures"):
            copy = cl.enqueue_copy(queue, buffer, self.buffer, src_offset=start, byte_count=size)
            self.runtime.finish(copy)

    @property
    def _start_bytes(self) -> int:
        return self.first * math.prod(self.shape[1:])


class OpenCLJpegDecoder(JpegDecoder):
    def __init__(self, runtime: Runtime, memory_bytes: int) -> None:
        """`memory_bytes` are for files and their samples. The pictures come on top."""
        self._runtime, self._for_pictures = runtime.with_own_queue(), runtime.with_own_queue()
        self._pieces, self._group = _fitting(PIECES, runtime), _fitting(GROUP_ITEMS, runtime)
        self._program = program(self._pieces, self._group)
        names = ("find_blocks", "decode_blocks", "resize_rows", "resize_columns")
        self._kernels = {name: runtime.kernel(self._program, name) for name in names}
        share = min(memory_bytes, runtime.max_buffer_bytes) // (8 * SHARES) * 2
        self._room = share, (SHARES - 1) * share
        """In words: for files, and then for their workspaces."""
        self._memory = runtime.allocate(4 * SHARES * share)
        self._places, self._faults = (runtime.allocate(4 * n * MOST_IMAGES) for n in (3, 2))
        # While a driver copies ordinary memory, it makes the copies of other threads wait.
        self._pinned = self._runtime.pinned_zeros(PIECE_WORDS, np.uint32)
        self._pinned_places = self._runtime.pinned_zeros(3 * MOST_IMAGES, np.uint32)
        self._pinned_faults = self._runtime.pinned_zeros(2 * MOST_IMAGES, np.uint32)
        # Freeing a buffer makes a GPU's driver wait for every queue.
        self._pool = MemoryPool(ImmediateAllocator(self._for_pictures.queue))
        self._turn = threading.Lock()

    def pictures(self, shape: tuple[int, ...]) -> OpenCLPictures:
        size_bytes = 1 << (math.prod(shape) - 1).bit_length()  # so that the pool has few sizes
        with self._runtime.explaining(f"allocate {size_bytes:,} bytes"):
            buffer = cast(cl.Buffer, self._pool.allocate(size_bytes))
        return OpenCLPictures(shape, self._for_pictures, self._program, buffer)

    def decode(self, parts: Sequence[PackedJpegs], pictures: DevicePictures) -> list[int]:
        assert isinstance(pictures, OpenCLPictures)
        sizes = np.concatenate([part.sizes for part in parts])
        numbers = np.concatenate([part.pictures for part in parts])
        ends = sizes.cumsum(axis=0)
        starts = ends - sizes
        is_refused, start = np.ones(len(sizes), np.bool_), 0
        while start < len(sizes):
            fits = (ends[start : start + MOST_IMAGES] - starts[start] <= self._room).all(axis=1)
            some = slice(start, start + int(fits.sum()))
            if fits[0]:
                places = np.column_stack([starts[some] - starts[start], numbers[some]])
                with self._turn:
                    self._upload(parts, starts[start, 0], ends[some][-1, 0])
                    is_refused[some] = self._decode(places, pictures)
            start = max(some.stop, start + 1)
        return list(numbers[is_refused].tolist())

    def _upload(self, parts: Sequence[PackedJpegs], start: int, stop: int) -> None:
        """These of the words that the parts have together."""
        at = 0
        for part in parts:
            words = part.words[max(0, start - at) : max(0, stop - at)]
            for first in range(0, len(words), PIECE_WORDS):
                piece = self._pinned[: len(words) - first]
                piece[:] = words[first : first + PIECE_WORDS]
                self._runtime.write(self._memory, piece, 4 * int(max(0, at - start) + first))
            at += len(part.words)

    def _decode(self, table: NDArray[np.int64], pictures: OpenCLPictures) -> NDArray[np.bool_]:
        """Which of the uploaded files have a fault. `table` has a row for each one's `Place`."""
        runtime, count = self._runtime, len(table)
        places, faults = self._pinned_places[: 3 * count], self._pinned_faults[: 2 * count]
        places[:], faults[:] = np.add(table, (0, self._room[0], pictures.first)).ravel(), 0
        runtime.start_write(self._places, places)
        runtime.start_write(self._faults, faults)
        groups = -(-GROUPS_PER_UNIT * runtime.target.compute_units // count)

        def launch(name: str, groups: int, items: int, *outputs: cl.Buffer) -> None:
            sizes = (groups * items, count), (items, 1)
            runtime.launch(self._kernels[name], *sizes, self._memory, self._places, *outputs)

        launch("find_blocks", 1, self._pieces, self._faults)
        launch("decode_blocks", groups, self._group, self._faults)
        launch("resize_rows", groups, self._group)
        launch("resize_columns", groups, self._group, pictures.buffer)
        runtime.read(self._faults, faults)
        return np.asarray(faults.reshape(count, 2).any(axis=1))


def _fitting(items: int, runtime: Runtime) -> int:
    """The usual work-groups take nearly 40 KiB of local memory."""
    target = runtime.target
    items = items if target.usable_local_bytes >= 40 << 10 else items // 2
    return min(items, target.max_group_items or items)
