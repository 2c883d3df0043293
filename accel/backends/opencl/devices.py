"""The devices that the OpenCL loader lists, and what each can do."""

from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

import pyopencl as cl

from gatewright.accel.backend import (
    INSTALL_EMULATOR,
    SHARE_OF_CARD_MEMORY,
    Ability,
    Accelerator,
    Device,
)
from gatewright.accel.backends import icd
from gatewright.accel.backends.opencl.accelerator import OpenCLAccelerator
from gatewright.accel.backends.opencl.runtime import PROCESSORS, Runtime, nvidia_architecture
from gatewright.kernels.target import FIRST_WITH_TENSOR_CORES
from gatewright.storage.errors import DeviceError
from gatewright.storage.host import CPU_COUNT

INTEL_FPGA_EMULATOR = "Intel(R) FPGA Emulation Platform"
# For a GPU that reports no size.
ASSUMED_MEMORY_BYTES = 512 << 20


@dataclass(frozen=True)
class OpenCLDevice(Device):
    handle: cl.Device | Path = field(repr=False, compare=False)
    """Or the library of a spare runtime, which is loaded only when the device is opened."""

    def open(self, cores: int = 1) -> Accelerator:
        if not isinstance(self.handle, Path):
            return OpenCLAccelerator(Runtime(self, self.handle), cores)
        try:
            handle = icd.late_handle(self.handle)
        except (OSError, cl.Error) as error:
            raise DeviceError(f"{self} could not be opened: {error}") from error
        return _describe(handle, self.kind, self.id).open(cores)

    def memory_share(self, host_bytes: float, seats: int, sharers: int) -> float:
        if not self.has_own_memory:
            return super().memory_share(host_bytes, seats, sharers)
        return (self.memory_bytes or ASSUMED_MEMORY_BYTES) * SHARE_OF_CARD_MEMORY / sharers


def list_devices(kind: str) -> list[Device]:
    """Ids follow the order of the drivers, not that of merit, so `gpu:1` may come first."""
    handles = [handle for handle in icd.handles() if _kind(handle) == kind]
    devices = [_describe(handle, kind, f"{kind}:{n}") for n, handle in enumerate(handles)]
    if kind == "cpu" and (library := icd.spare_runtime()):
        devices.append(_spare(f"cpu:{len(devices)}", library))
    return sorted(devices, key=lambda device: device.is_integrated)


def how_to_get(kind: str) -> str | None:
    emulator = f"Set {icd.EMULATOR_VARIABLE} to the folder of Intel's emulator (docs/fpga.md)"
    return {"cpu": INSTALL_EMULATOR, "fpga-emu": emulator}.get(kind)


def _kind(handle: cl.Device) -> str | None:
    if handle.platform.name == icd.XRT:
        return None
    if handle.platform.name.startswith(INTEL_FPGA_EMULATOR):
        return "fpga-emu"
    if handle.type & cl.device_type.GPU:
        return "gpu"
    return "cpu" if handle.type & cl.device_type.CPU else None


def _spare(device_id: str, library: Path) -> Device:
    with PROCESSORS.open() as lines:
        name = next((line for line in lines if line.startswith("model name")), "")
    return OpenCLDevice(
        device_id,
        name.partition(":")[2].strip(),
        f"{icd.INTEL} {metadata.version(icd.INTEL_PACKAGE)}",
        frozenset(Ability) - {Ability.HALF_NETWORKS, Ability.JPEG},
        library,
        compute_units=CPU_COUNT,
    )


def _describe(handle: cl.Device, kind: str, device_id: str) -> Device:
    platform = "PoCL" if handle.platform.name == icd.POCL else handle.platform.name
    if kind == "fpga-emu":
        platform = "Intel's FPGA emulator"
    has_float64 = kind != "fpga-emu" and "cl_khr_fp64" in handle.extensions
    is_gpu = kind == "gpu"
    # Only a discrete GPU runs networks faster than the cores decode JPEG files for it.
    is_integrated = is_gpu and bool(handle.host_unified_memory)
    lacks = {
        Ability.SCORES: not has_float64,
        Ability.HALF_NETWORKS: nvidia_architecture(handle) < FIRST_WITH_TENSOR_CORES,
        Ability.JPEG: not is_gpu or is_integrated,
    }
    return OpenCLDevice(
        device_id,
        handle.name.strip(),
        f"{platform} {handle.driver_version}".strip(),
        frozenset(ability for ability in Ability if not lacks.get(ability)),
        handle,
        compute_units=max(1, handle.max_compute_units),
        memory_bytes=handle.global_mem_size,
        is_card=is_gpu,
        is_integrated=is_integrated,
        has_own_memory=is_gpu,
        is_worth_polling=is_gpu,
    )
