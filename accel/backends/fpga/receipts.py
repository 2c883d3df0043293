"""The host's half of the shell's proof of a launch, on a card and in simulation alike."""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from gatewright.accel.backends.fpga.unit import UNFINISHED, ComputeUnit
from gatewright.kernels.rtl.kernel import RECEIPT, RECEIPT_SLOTS, Kernel
from gatewright.kernels.target import page_aligned
from gatewright.storage.errors import DeviceError

WORD = 1 << 32
KEPT_RUNS = 4096


class Run(NamedTuple):
    """What the shell counted in one launch, from its start to its last write's response."""

    cycles: int
    busy_cycles: int


def fault_in(receipt: Any, kernel: Kernel, ticket: int) -> str | None:
    """Why this launch's results cannot be used, to follow "The compute unit"."""
    if receipt["ticket"] != ticket:
        return UNFINISHED
    ports = [port.interface for port in kernel.all_ports]
    for field, meanings in (
        ("error_responses", [f"had an error response from memory, on {name}" for name in ports]),
        ("misaligned", [f"asked for part of a word, on {name}" for name in ports]),
        ("core_faults", kernel.faults),
    ):
        if bits := int(receipt[field]):
            named = [meaning for bit, meaning in enumerate(meanings) if bits >> bit & 1]
            return ", and ".join(named) or "wrote a damaged receipt"
    return None


class ShellUnit:
    """A `ComputeUnit` that supplies the shell's own arguments, and checks every launch."""

    def __init__(self, unit: ComputeUnit, kernel: Kernel) -> None:
        self.layout = unit.layout
        self.runs: list[Run] = []
        """The latest finished launches, in order."""
        self._unit, self._kernel = unit, kernel
        self._receipts = page_aligned((RECEIPT_SLOTS * RECEIPT.itemsize,), np.uint8)
        self._receipts.fill(0)
        self._buffer = unit.allocate(len(kernel.arguments), self._receipts.nbytes)
        unit.write(self._buffer, self._receipts)
        self._ticket = 0
        self._unchecked: list[int] = []
        self._launches: int | None = None

    def allocate(self, argument: int, size_bytes: int) -> Any:
        return self._unit.allocate(argument, size_bytes)

    def write(self, buffer: Any, array: npt.NDArray[Any], offset_bytes: int = 0) -> None:
        self._unit.write(buffer, array, offset_bytes)

    def start_write(self, buffer: Any, array: npt.NDArray[Any], offset_bytes: int = 0) -> None:
        self._unit.start_write(buffer, array, offset_bytes)

    def read(self, buffer: Any, into: npt.NDArray[Any], offset_bytes: int = 0) -> None:
        self._unit.read(buffer, into, offset_bytes)

    def launch(self, *arguments: Any) -> None:
        if len(self._unchecked) == RECEIPT_SLOTS:
            self.finish()
        self._ticket = (self._ticket + 1) % WORD
        self._unit.launch(*arguments, self._buffer, np.uint32(self._ticket))
        self._unchecked.append(self._ticket)

    def finish(self) -> None:
        tickets, self._unchecked = self._unchecked, []
        if tickets:
            self._unit.read(self._buffer, self._receipts)
        self._unit.finish()
        del self.runs[:-KEPT_RUNS]
        for ticket in tickets:
            receipt = self._receipts.view(RECEIPT)[ticket % RECEIPT_SLOTS]
            if fault := fault_in(receipt, self._kernel, ticket):
                raise self.error(fault)
            # Others may launch in between, but only a reset sets the counter back.
            before, self._launches = self._launches, int(receipt["launches"])
            if before is not None and not 0 < (self._launches - before) % WORD < WORD // 2:
                raise self.error("was reset between two launches")
            self.runs.append(Run(int(receipt["cycles"]), int(receipt["busy_cycles"])))

    def error(self, fault: str) -> DeviceError:
        return self._unit.error(fault)
