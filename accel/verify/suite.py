"""Which checks a device gets."""

import itertools
import math
from collections.abc import Iterator

from dask.system import CPU_COUNT

from gatewright.accel.devices import INSTALL_EMULATOR, Device, matching_devices
from gatewright.accel.fpga.interfaces import holds_gradient, holds_pipeline
from gatewright.accel.opencl import Runtime
from gatewright.accel.verify.byte_networks import byte_checks
from gatewright.accel.verify.check import Check, Outcome
from gatewright.accel.verify.logistic import fpga_checks, opencl_checks
from gatewright.accel.verify.networks import network_checks
from gatewright.accel.verify.pipelines import pipeline_checks
from gatewright.accel.verify.walsh import walsh_checks
from gatewright.storage.errors import DeviceError, InputError


def devices_to_verify(choice: str, bitstream: str | None) -> list[Device]:
    """Every device that `choice` names; for `auto`, the one that would be tried first."""
    if choice == "auto" and bitstream is not None:
        choice = "fpga"
    devices = matching_devices(choice, bitstream)[: 1 if choice == "auto" else None]
    if any(device.kind == "reference" for device in devices):
        remedy = INSTALL_EMULATOR if choice == "auto" else "Name another --device"
        raise InputError(f"NumPy is the reference, so it has no kernels to verify. {remedy}.")
    return list(dict.fromkeys(devices))


def verify_device(device: Device) -> Iterator[Outcome]:
    try:
        for check in _checks(device):
            yield check.run()
    except DeviceError as error:
        yield Outcome("opening the device", "", math.nan, fault=str(error))


def _card_checks(device: Device) -> Iterator[Check]:
    """Of each kernel in the bitstream. Without one, the simulator offers both."""
    bitstream = device.bitstream
    if bitstream is None or holds_gradient(bitstream) or not holds_pipeline(bitstream):
        yield from fpga_checks(device, CPU_COUNT)
    if bitstream is None or holds_pipeline(bitstream):
        yield from pipeline_checks(device, CPU_COUNT)


def _checks(device: Device) -> Iterator[Check]:
    if device.is_fpga:
        return _card_checks(device)
    runtime = Runtime(device)
    return itertools.chain(
        opencl_checks(device, runtime, CPU_COUNT),
        network_checks(device, runtime),
        byte_checks(device, runtime),
        walsh_checks(runtime),
    )
