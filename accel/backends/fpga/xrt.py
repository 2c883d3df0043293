"""Compute units of a real card, through the OpenCL interface of XRT.

XRT calls itself OpenCL 1.0, so this keeps to plain buffers, copies and launches.
"""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy.typing as npt
import pyopencl as cl

from gatewright.accel.backend import Device
from gatewright.accel.backends.fpga.interfaces import Kernels
from gatewright.accel.backends.icd import EXAMINE, FailedCommandError, require_success
from gatewright.kernels.target import page_aligned
from gatewright.storage.errors import DeviceError, InputError
from gatewright.storage.xclbin import Unit, Xclbin

ONE_ITEM = (1,)


class XrtCard:
    """A card with a bitstream loaded."""

    def __init__(self, device: Device, handle: cl.Device, bitstream: Xclbin) -> None:
        require_target(bitstream)
        self.device = device
        self.bitstream = bitstream
        try:
            self.context = cl.Context([handle])
            self.program = cl.Program(self.context, [handle], [bitstream.image]).build()
        except cl.Error as error:
            raise DeviceError(
                f"{device} could not load {bitstream.source}, which was built for "
                f"{bitstream.platform} ({error}). Check that {EXAMINE} shows that platform, "
                "and that no other process holds the card."
            ) from error


class XrtUnit:
    def __init__(self, card: XrtCard, layout: Unit) -> None:
        self.layout = layout
        self._card = card
        # Kept until `finish`, also because pyopencl waits for a transfer when its event is dropped,
        # which would make the units take turns.
        self._events: list[cl.Event] = []
        with self._explaining("be opened"):
            self._queue = cl.CommandQueue(card.context)
            # Under the kernel's bare name, XRT would choose among its units.
            self._kernel = cl.Kernel(card.program, f"{layout.kernel}:{{{layout.name}}}")

    def allocate(self, argument: int, size_bytes: int) -> cl.Buffer:
        with self._explaining(f"allocate {size_bytes:,} bytes"):
            buffer = cl.Buffer(self._card.context, cl.mem_flags.READ_WRITE, size_bytes)
            # This picks the bank, and must come before the first write.
            self._kernel.set_arg(argument, buffer)
        return buffer

    def write(self, buffer: cl.Buffer, array: npt.NDArray[Any], offset_bytes: int = 0) -> None:
        aligned = page_aligned(array.shape, array.dtype)
        aligned[...] = array
        self.start_write(buffer, aligned, offset_bytes)
        self.finish()

    def start_write(
        self, buffer: cl.Buffer, array: npt.NDArray[Any], offset_bytes: int = 0
    ) -> None:
        with self._explaining(f"take {array.nbytes:,} bytes"):
            self._events.append(
                cl.enqueue_copy(
                    self._queue, buffer, array, dst_offset=offset_bytes, is_blocking=False
                )
            )

    def launch(self, *arguments: Any) -> None:
        with self._explaining("launch its kernel"):
            for number, argument in enumerate(arguments):
                self._kernel.set_arg(number, argument)
            self._events.append(
                cl.enqueue_nd_range_kernel(self._queue, self._kernel, ONE_ITEM, ONE_ITEM)
            )

    def read(self, buffer: cl.Buffer, into: npt.NDArray[Any], offset_bytes: int = 0) -> None:
        with self._explaining("return its result"):
            self._events.append(
                cl.enqueue_copy(
                    self._queue, into, buffer, src_offset=offset_bytes, is_blocking=False
                )
            )

    def finish(self) -> None:
        events, self._events = self._events, []
        with self._explaining("finish its work"):
            require_success(events)

    def error(self, fault: str) -> DeviceError:
        return DeviceError(
            f"Compute unit {self.layout.name} of {self._card.device} {fault}. "
            f"Check the card with {EXAMINE}."
        )

    @contextmanager
    def _explaining(self, action: str) -> Iterator[None]:
        try:
            yield
        except (cl.Error, FailedCommandError) as error:
            raise self.error(f"could not {action}: {error}") from error


_loaded: dict[str, XrtCard] = {}


def open_xrt_units(device: Device, handle: cl.Device, kernels: Kernels) -> list[XrtUnit]:
    """Loading takes seconds, so a card keeps its bitstream for as long as it is asked for."""
    if device.id in _loaded and _loaded[device.id].bitstream != kernels.bitstream:
        # XRT takes a new program only once the old one has been released.
        del _loaded[device.id]
        gc.collect()
    if device.id not in _loaded:
        _loaded[device.id] = XrtCard(device, handle, kernels.bitstream)
    return [XrtUnit(_loaded[device.id], layout) for layout in kernels.units]


def require_target(bitstream: Xclbin) -> None:
    mode = os.environ.get("XCL_EMULATION_MODE") or "hw"
    if mode not in (bitstream.target, "noop"):
        remedy = "Unset XCL_EMULATION_MODE"
        if bitstream.target != "hw":
            remedy = f"Set XCL_EMULATION_MODE={bitstream.target}"
        raise InputError(
            f"{bitstream.source} was built for the target {bitstream.target}, but XRT is set up "
            f"for {mode}. {remedy}, or build it again with `gatewright fpga build "
            f"--target {mode}`."
        )
