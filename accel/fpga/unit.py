"""What the host code asks of a compute unit, on XRT or simulated, whatever its kernel."""

import math
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt

from gatewright.storage.xclbin import Unit

PAGE_BYTES = 4096


class ComputeUnit(Protocol):
    """A unit's own in-order queue. Units work side by side until each is asked to finish."""

    layout: Unit

    def allocate(self, argument: int, size_bytes: int) -> Any:
        """A buffer in the bank of this argument. It is freed when it is dropped."""

    def write(self, buffer: Any, array: npt.NDArray[Any], offset_bytes: int = 0) -> None:
        """Copy now."""

    def launch(self, *arguments: Any) -> None:
        """Queue a run of the kernel on buffers and NumPy scalars."""

    def read(self, buffer: Any, into: npt.NDArray[Any], offset_bytes: int = 0) -> None:
        """Queue a copy. `into` is filled once `finish` has returned."""

    def finish(self) -> None: ...


def page_aligned(shape: tuple[int, ...], dtype: npt.DTypeLike) -> npt.NDArray[Any]:
    """Zeros that XRT can transfer without a copy of its own."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + PAGE_BYTES, np.uint8)
    start = -memory.ctypes.data % PAGE_BYTES
    return memory[start : start + size].view(dtype).reshape(shape)
