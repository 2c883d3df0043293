"""Takes arrays to a device on a queue of its own, so that the device goes on computing."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from itertools import accumulate, repeat
from typing import Any, Protocol

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from gatewright.accel.backends.icd import require_success
from gatewright.kernels.target import Target
from gatewright.storage.host import CPU_COUNT

PIECE_BYTES = 4 << 20
MOST_THREADS = 12
Piece = tuple[int, NDArray[Any]]
"""With its offset in the buffer."""


class Opened(Protocol):
    """What an uploader needs of the `Runtime` that owns it."""

    context: cl.Context
    target: Target

    def explaining(self, action: str) -> AbstractContextManager[None]: ...

    def pinned_zeros(self, count: int, dtype: type[np.generic]) -> NDArray[Any]: ...


class Uploader:
    """A GPU's driver copies ordinary memory on one thread, at a fraction of the bus's speed. So
    several threads pass a large array through pinned memory, a piece at a time."""

    def __init__(self, runtime: Opened) -> None:
        self._runtime = runtime
        with runtime.explaining("open a second queue"):
            self._queue = cl.CommandQueue(runtime.context)
        self._threads = ThreadPoolExecutor(min(MOST_THREADS, CPU_COUNT), "upload")
        self._own = threading.local()

    def write(
        self, buffer: cl.Buffer, array: NDArray[Any], dtype: np.dtype[Any] | None = None
    ) -> None:
        """Returns once the device has the array, in C order and with this type or its own."""
        dtype = array.dtype if dtype is None else dtype
        is_slow = self._runtime.target.is_gpu and array.nbytes > PIECE_BYTES
        if is_slow or not is_laid_out(array, dtype):
            self._send_each(buffer, ([piece] for piece in _pieces(array, dtype, 0)), dtype)
            return
        with self._runtime.explaining(f"take {array.nbytes:,} bytes"):
            require_success([cl.enqueue_copy(self._queue, buffer, array)])

    def write_all(
        self, buffer: cl.Buffer, arrays: Sequence[NDArray[Any]], dtype: np.dtype[Any]
    ) -> None:
        """One after another in the buffer. Of so many, a thread takes a whole array at a time."""
        offsets = accumulate((array.size * dtype.itemsize for array in arrays), initial=0)
        self._send_each(buffer, map(_pieces, arrays, repeat(dtype), offsets), dtype)

    def _send_each(
        self, buffer: cl.Buffer, shares: Iterable[Iterable[Piece]], dtype: np.dtype[Any]
    ) -> None:
        sending = [self._threads.submit(self._send, buffer, share, dtype) for share in shares]
        wait(sending)  # Even after a failure, no thread goes on reading the caller's array.
        for sent in sending:
            sent.result()

    def _send(self, buffer: cl.Buffer, pieces: Iterable[Piece], dtype: np.dtype[Any]) -> None:
        if not hasattr(self._own, "pinned"):
            self._own.pinned = self._runtime.pinned_zeros(PIECE_BYTES, np.uint8)
        with self._runtime.explaining(f"take {buffer.size:,} bytes"):
            for offset, piece in pieces:
                pinned = self._own.pinned[: piece.size * dtype.itemsize]
                pinned.view(dtype).reshape(piece.shape)[...] = piece
                copy = cl.enqueue_copy(
                    self._queue, buffer, pinned, dst_offset=offset, is_blocking=False
                )
                require_success([copy])


def is_laid_out(array: NDArray[Any], dtype: np.dtype[Any]) -> bool:
    return array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned


def _pieces(array: NDArray[Any], dtype: np.dtype[Any], offset: int) -> Iterator[Piece]:
    row_bytes = array[0].size * dtype.itemsize
    if step := PIECE_BYTES // row_bytes:
        for start in range(0, len(array), step):
            yield offset + start * row_bytes, array[start : start + step]
    else:
        for index, row in enumerate(array):
            yield from _pieces(row, dtype, offset + index * row_bytes)
