"""Which checks a device gets."""

import itertools
import math
from collections.abc import Iterator

from dask.system import CPU_COUNT

from gatewright.accel.devices import INSTALL_EMULATOR, Device, matching_devices
from gatewright.accel.opencl import Runtime
from gatewright.accel.verify.check import Check, Outcome
from gatewright.accel.verify.logistic import fpga_checks, opencl_checks
from gatewright.accel.verify.networks import network_checks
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


def _checks(device: Device) -> Iterator[Check]:
    if device.is_fpga:
        return fpga_checks(device, CPU_COUNT)
    runtime = Runtime(device)
    return itertools.chain(
        opencl_checks(device, runtime, CPU_COUNT),
        network_checks(device, runtime),
        walsh_checks(runtime),
    )
