"""Takes batches to a device on a queue of its own, so that the device goes on computing."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from gatewright.accel.backends.icd import require_success
from gatewright.accel.backends.opencl.runtime import Runtime
from gatewright.storage.host import CPU_COUNT

PIECE_BYTES = 2 << 20
MOST_THREADS = 8


class Uploader:
    """A GPU's driver copies ordinary memory on one thread, more slowly than the GPU runs an 8-bit
    network. So several threads pass a large batch through pinned memory, a piece at a time."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        with runtime.explaining("open a second queue"):
            self._queue = cl.CommandQueue(runtime.context)
        self._thread_count = min(MOST_THREADS, CPU_COUNT)
        self._threads = ThreadPoolExecutor(self._thread_count, "upload")
        self._pinned: list[NDArray[np.uint8]] = []

    def write(self, buffer: cl.Buffer, batch: NDArray[Any]) -> None:
        """Returns once the device has the batch, which must be contiguous."""
        with self._runtime.explaining(f"take {batch.nbytes:,} bytes"):
            if self._runtime.target.is_gpu and batch.nbytes > PIECE_BYTES:
                while len(self._pinned) < self._thread_count:
                    self._pinned.append(self._runtime.pinned_zeros(PIECE_BYTES, np.uint8))
                share = functools.partial(self._write_share, buffer, batch.ravel().view(np.uint8))
                list(self._threads.map(share, range(self._thread_count)))
            else:
                require_success([cl.enqueue_copy(self._queue, buffer, batch)])

    def close(self) -> None:
        self._threads.shutdown()
        self._pinned.clear()

    def _write_share(self, buffer: cl.Buffer, data: NDArray[np.uint8], thread: int) -> None:
        for start in range(thread * PIECE_BYTES, len(data), self._thread_count * PIECE_BYTES):
            piece = data[start : start + PIECE_BYTES]
            pinned = self._pinned[thread][: len(piece)]
            pinned[...] = piece
            copy = cl.enqueue_copy(self._queue, buffer, pinned, dst_offset=start, is_blocking=False)
            require_success([copy])
