"""Which devices this machine lists, and which of them a `--device` value means.

A listed device is not yet a working one: workers prove theirs with a known-answer test.
"""

import functools
import logging
import os
from collections import Counter
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

import psutil
import pyopencl as cl

from gatewright.storage.errors import InputError

logger = logging.getLogger(__name__)

INSTALL_EMULATOR = 'To add a CPU emulator, run pip install ".[cpu]" in the Gatewright folder'
KINDS_BEST_FIRST = ("gpu", "cpu", "reference")
POCL = "Portable Computing Language"


@dataclass(frozen=True)
class Device:
    """One device. Its id is the same in every process of a machine."""

    id: str
    kind: str
    name: str
    runtime: str
    compute_units: int
    memory_bytes: int
    handle: cl.Device | None = field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        return f"{self.id} ({self.name}, {self.runtime})"


@functools.cache
def list_devices() -> tuple[Device, ...]:
    """Every listed device, best first, ending with the NumPy reference."""
    numbers: Counter[str] = Counter()
    devices = []
    for handle in _opencl_devices():
        kind = _kind(handle)
        if kind is not None:
            devices.append(_describe(handle, kind, numbers[kind]))
            numbers[kind] += 1
    devices.append(
        Device("reference", "reference", "NumPy", "float64", 1, psutil.virtual_memory().total)
    )
    return tuple(sorted(devices, key=lambda device: KINDS_BEST_FIRST.index(device.kind)))


def matching_devices(choice: str) -> list[Device]:
    """The devices that `choice` (`auto`, a kind or an id) allows, best first."""
    listed = list_devices()
    matches = [device for device in listed if choice in ("auto", device.kind, device.id)]
    if not matches:
        ids = ", ".join(device.id for device in listed)
        remedy = f" {INSTALL_EMULATOR}." if choice == "cpu" else ""
        raise InputError(f"There is no device '{choice}' here. This machine has: {ids}.{remedy}")
    return matches


def limit_cpu_threads(threads: int) -> None:
    """Give this process a share of the cores. Runtimes read this once, when they are loaded."""
    for variable in ("POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT", "DPCPP_CPU_NUM_CUS"):
        os.environ[variable] = str(threads)


def _opencl_devices() -> list[cl.Device]:
    _register_intel_runtime()
    try:
        platforms = cl.get_platforms()
    except (cl.Error, RuntimeError) as error:
        logger.debug("No OpenCL platform: %s", error)
        return []
    # A runtime that is registered twice is listed twice. PoCL is the faster one on CPUs.
    distinct = {(platform.name, platform.version): platform for platform in platforms}
    handles: list[cl.Device] = []
    for _, platform in sorted(distinct.items(), key=lambda item: (item[0][0] != POCL, item[0])):
        try:
            handles += platform.get_devices()
        except (cl.Error, RuntimeError) as error:
            logger.debug("%s lists no device: %s", platform.name, error)
    return handles


def _register_intel_runtime() -> None:
    """The `[cpu]` extra installs outside the folders that the OpenCL loader searches."""
    try:
        installed = metadata.files("intel-opencl-rt") or []
    except metadata.PackageNotFoundError:
        return
    known = [name for name in os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep) if name]
    for file in installed:
        if file.name in ("libintelocl.so", "intelocl64.dll"):
            library = str(Path(str(file.locate())).resolve())
            os.environ["OCL_ICD_FILENAMES"] = os.pathsep.join(dict.fromkeys([*known, library]))


def _kind(handle: cl.Device) -> str | None:
    if handle.type & cl.device_type.GPU:
        return "gpu"
    return "cpu" if handle.type & cl.device_type.CPU else None


def _describe(handle: cl.Device, kind: str, number: int) -> Device:
    platform = "PoCL" if handle.platform.name == POCL else handle.platform.name
    return Device(
        id=f"{kind}:{number}",
        kind=kind,
        name=handle.name.strip(),
        runtime=f"{platform} {handle.driver_version}".strip(),
        compute_units=max(1, handle.max_compute_units),
        memory_bytes=handle.global_mem_size,
        handle=handle,
    )
