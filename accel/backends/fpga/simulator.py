"""A simulated card, with a thread for each unit, and HLS kernels compiled for the host.

It keeps the rules of a card that the host code could break: a buffer lies in one bank, a unit
reaches only its own banks, banks have a size, and new memory is not zero.
"""

import ctypes
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import numpy.typing as npt

from gatewright.accel.backend import Device
from gatewright.accel.backends.fpga.compiler import compiled_library
from gatewright.accel.backends.fpga.interfaces import Kernels
from gatewright.accel.backends.fpga.unit import CircuitError
from gatewright.kernels.hls.cards import CardPreset, Site
from gatewright.kernels.hls.design import KernelSource
from gatewright.kernels.rtl.kernel import Kernel
from gatewright.kernels.target import page_aligned
from gatewright.storage.errors import DeviceError
from gatewright.storage.xclbin import Bank, Port, Unit, Xclbin

C_TYPES: dict[str, Any] = {
    "buffer": ctypes.c_void_p,
    "int32": ctypes.c_int32,
    "float32": ctypes.c_float,
}
UNWRITTEN_BYTE = 0xFF  # as floats, not a number


@dataclass(eq=False)
class SimulatedBuffer:
    memory: npt.NDArray[np.uint8]
    banks: tuple[Bank, ...]


class SimulatedCard:
    def __init__(self, name: str, cores: int) -> None:
        self.name = name
        self.cores = threading.Semaphore(cores)
        self.used_bytes: Counter[tuple[Bank, ...]] = Counter()


class SimulatedUnit:
    """`kernel` does one launch, on arrays of bytes and NumPy scalars."""

    def __init__(
        self, card: SimulatedCard, layout: Unit, kernel: Callable[[Sequence[Any]], object]
    ) -> None:
        self.layout = layout
        self._card = card
        self._kernel = kernel
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=layout.name)
        self._queued: list[Future[None]] = []

    def allocate(self, argument: int, size_bytes: int) -> SimulatedBuffer:
        banks = self.layout.ports[argument].banks
        used = self._card.used_bytes
        if used[banks] + size_bytes > sum(bank.size_bytes for bank in banks):
            raise self.error(f"could not allocate {size_bytes:,} bytes: {banks[0].name} is full")
        buffer = SimulatedBuffer(page_aligned((size_bytes,), np.uint8), banks)
        buffer.memory.fill(UNWRITTEN_BYTE)
        used[banks] += size_bytes
        weakref.finalize(buffer, used.subtract, {banks: size_bytes})
        return buffer

    def write(
        self, buffer: SimulatedBuffer, array: npt.NDArray[Any], offset_bytes: int = 0
    ) -> None:
        self.finish()
        _copy_in(buffer, array, offset_bytes)

    def start_write(
        self, buffer: SimulatedBuffer, array: npt.NDArray[Any], offset_bytes: int = 0
    ) -> None:
        self._queue(_copy_in, buffer, array, offset_bytes)

    def launch(self, *arguments: Any) -> None:
        for port, argument in zip(self.layout.ports, arguments, strict=True):
            if port.is_buffer and argument.banks != port.banks:
                raise self.error(f"is not wired to {argument.banks[0].name} for '{port.name}'")
            if not port.is_buffer and argument.nbytes != port.size_bytes:
                raise self.error(f"takes {port.size_bytes} bytes for '{port.name}'")
        self._queue(self._run, arguments)

    def read(self, buffer: SimulatedBuffer, into: npt.NDArray[Any], offset_bytes: int = 0) -> None:
        part = buffer.memory[offset_bytes : offset_bytes + into.nbytes]
        self._queue(np.copyto, into, part.view(into.dtype).reshape(into.shape))

    def finish(self) -> None:
        queued, self._queued = self._queued, []
        for work in queued:
            work.result()

    def _queue(self, work: Callable[..., None], *arguments: Any) -> None:
        self._queued.append(self._thread.submit(work, *arguments))

    def _run(self, arguments: Sequence[Any]) -> None:
        values = [
            argument.memory if port.is_buffer else argument
            for port, argument in zip(self.layout.ports, arguments, strict=True)
        ]
        with self._card.cores:
            try:
                self._kernel(values)
            except CircuitError as error:
                raise self.error(error.fault) from None

    def error(self, fault: str) -> DeviceError:
        return DeviceError(f"Compute unit {self.layout.name} of {self._card.name} {fault}.")


def _copy_in(buffer: SimulatedBuffer, array: npt.NDArray[Any], offset_bytes: int) -> None:
    buffer.memory[offset_bytes : offset_bytes + array.nbytes] = array.ravel().view(np.uint8)


def open_simulated_units(device: Device, kernels: Kernels, cores: int) -> list[SimulatedUnit]:
    source = kernels.simulation_source()
    if files := kernels.bitstream.files:
        source = replace(source, function=kernels.units[0].kernel, files=files)
    try:
        function = ctypes.CDLL(str(compiled_library(source)))[source.function]
    except OSError as error:
        raise DeviceError(
            f"{device} could not load its kernel: {error}. Delete that file, and run again."
        ) from error
    except AttributeError as error:
        raise DeviceError(
            f"The sources in {kernels.bitstream.source} do not define {source.function}. "
            "Generate the design again."
        ) from error
    function.argtypes = [C_TYPES[argument.kind] for argument in source.arguments]
    function.restype = None

    def run(values: Sequence[Any]) -> None:
        function(*(each.ctypes.data if each.ndim else each.item() for each in values))

    card = SimulatedCard(str(device), cores)
    return [SimulatedUnit(card, layout, run) for layout in kernels.units]


def planned_bitstream(
    source: KernelSource | Kernel, card: CardPreset, sites: Sequence[Site]
) -> Xclbin:
    """The metadata that building `source` for these sites would give."""
    if isinstance(source, Kernel):
        kernel = source.name
        is_buffer = {argument.name: argument.is_buffer for argument in source.all_arguments}
    else:
        kernel = source.function
        is_buffer = {name: kind == "buffer" for name, kind in source.arguments}
    units = []
    for number, site in enumerate(sites, 1):
        banks = (Bank(site.bank, site.bank_bytes),)
        ports = tuple(
            Port(name, True, 8, banks) if is_buffer[name] else Port(name, False, 4)
            for name in is_buffer
        )
        units.append(Unit(kernel, f"{kernel}_{number}", ports))
    return Xclbin(f"the simulated {card.title}", card.platform, "hw", kernel, tuple(units))
