"""What the host code asks of a compute unit, on XRT or simulated, whatever its kernel."""

from typing import Any, Protocol

import numpy as np
import numpy.typing as npt

from gatewright.kernels.target import page_aligned
from gatewright.storage.errors import DeviceError
from gatewright.storage.xclbin import Unit

POISON = 0x7FDEAD01
UNFINISHED = "did not finish a launch of its kernel"


class CircuitError(DeviceError):
    """A simulated kernel failed. `fault` follows "The compute unit"."""

    def __init__(self, fault: str) -> None:
        super().__init__(fault)
        self.fault = fault

    @property
    def message(self) -> str:
        return f"The simulated compute unit {self.fault}."


class ComputeUnit(Protocol):
    """A unit's own in-order queue. Units work side by side until each is asked to finish.

    XRT reports an aborted kernel as complete. So an engine must find proof of each launch in the
    kernel's output: a launch counter, or poison that has been overwritten. For a circuit in the
    shared shell, `receipts.ShellUnit` does that.
    """

    layout: Unit

    def allocate(self, argument: int, size_bytes: int) -> Any:
        """A buffer in the bank of this argument. It is freed when it is dropped."""

    def write(self, buffer: Any, array: npt.NDArray[Any], offset_bytes: int = 0) -> None:
        """Copy now."""

    def start_write(self, buffer: Any, array: npt.NDArray[Any], offset_bytes: int = 0) -> None:
        """Queue a copy of a `page_aligned` array. Leave it alone until `finish` has returned."""

    def launch(self, *arguments: Any) -> None:
        """Queue a run of the kernel on buffers and NumPy scalars."""

    def read(self, buffer: Any, into: npt.NDArray[Any], offset_bytes: int = 0) -> None:
        """Queue a copy. `into` is filled once `finish` has returned."""

    def finish(self) -> None:
        """Wait for what is queued, and raise `DeviceError` if any of it is known to have failed."""

    def error(self, fault: str) -> DeviceError:
        """One that names the unit and its card."""


def poison(shape: tuple[int, ...]) -> npt.NDArray[np.uint32]:
    """Words to put in a kernel's output before a launch. No arithmetic gives this float32 NaN."""
    words = page_aligned(shape, np.uint32)
    words.fill(POISON)
    return words
