"""The OpenCL loader, which lists the devices of OpenCL's runtimes and of XRT alike."""

import ctypes
import functools
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

import pyopencl as cl

from gatewright.storage.errors import InputError
from gatewright.storage.host import CPU_COUNT, has_the_first_cores

logger = logging.getLogger(__name__)

POCL = "Portable Computing Language"
POCL_THREADS, POCL_PINNING = "POCL_MAX_PTHREAD_COUNT", "POCL_AFFINITY"
INTEL, INTEL_PACKAGE = "Intel(R) OpenCL", "intel-opencl-rt"
XRT = "Xilinx"
EMULATOR_VARIABLE = "GATEWRIGHT_INTEL_FPGA_EMULATOR"
EMULATOR_LIBRARY = "lib/libintelocl_emu.so"
XRT_LIBRARY = "libxilinxopencl"
SET_UP = "Run `source /opt/xilinx/xrt/setup.sh` first"
EXAMINE = "`xrt-smi examine` (`xbutil examine` in older releases of XRT)"
# Clang counts its warnings on standard error, past the build log.
BUILD_OPTIONS = ["-w"]
TRIAL_SECONDS = 60
TRIAL = """
import sys, pyopencl
try:
    pyopencl.get_platforms()[0].get_devices()[0]
except (pyopencl.Error, IndexError):
    sys.exit("it finds no card")
"""
# PoCL needs its handler of SIGFPE: in a kernel, a division by zero is no fault.
KEPT_SIGNALS = set(signal.Signals) - {signal.SIGFPE, signal.SIGKILL, signal.SIGSTOP}
# More than a `struct sigaction` takes on any system.
SIGACTION_BYTES = 256

# A GPU's driver takes a quarter of a second to start, and pyopencl would hold the GIL meanwhile.
_LOADER = ctypes.CDLL(cl._cl.__file__)
_LOADER.clCreateContext.restype = ctypes.c_void_p
_loading = threading.Lock()


class FailedCommandError(Exception):
    """Whoever knows the device turns this into a `DeviceError`."""


def require_success(events: Sequence[cl.Event]) -> None:
    """Wait for some commands, and raise if any of them failed.

    A failure shows only in the command's own event: the queue goes on, and finishes.
    """
    for event in events:
        if (status := event.command_execution_status) > 0:
            event.wait()
            status = event.command_execution_status
        if status < 0:
            is_launch = event.command_type == cl.command_type.NDRANGE_KERNEL
            command = "a launch" if is_launch else "a transfer"
            raise FailedCommandError(f"{command} ended with status {status}")


@contextmanager
def signal_handlers_kept() -> Iterator[None]:
    """Wrap whatever may load a runtime, whose LLVM installs handlers for good.

    They swallow SIGUSR1, with which Slurm warns a job, and any signal has them put back handlers
    that are long out of date. Python sets a handler only on the main thread, so C is asked.
    """
    sigaction = ctypes.CDLL(None).sigaction
    with _loading:
        kept = []
        for number in KEPT_SIGNALS:
            handler, action = signal.getsignal(number), ctypes.create_string_buffer(SIGACTION_BYTES)
            sigaction(number, None, action)
            kept.append((number, handler, action))
        try:
            yield
        finally:
            for number, handler, action in kept:
                if signal.getsignal(number) is handler:  # The main thread may have set another.
                    sigaction(number, action, None)


@functools.cache
def handles() -> list[cl.Device]:
    with signal_handlers_kept(), _environment(_limiting_pocl() | _pinning_pocl()):
        return _listed_devices()


def open_context(handle: cl.Device) -> cl.Context:
    device, status = ctypes.c_void_p(handle.int_ptr), ctypes.c_int()
    context = _LOADER.clCreateContext(
        None, 1, ctypes.byref(device), None, None, ctypes.byref(status)
    )
    if status.value:
        name: Any = cl.status_code.to_string
        raise FailedCommandError(f"clCreateContext failed: {name(status.value, 'status %d')}")
    return cl.Context.from_int_ptr(context, retain=False)


@functools.cache  # For the thread that has waited for another.
def _listed_devices() -> list[cl.Device]:
    # Intel's two runtimes share libraries and settings, so a process gets one of them.
    emulator = os.environ.get(EMULATOR_VARIABLE)
    own = [_intel_fpga_emulator(Path(emulator))] if emulator else _intel_runtimes()
    own = [library for library in own if library != spare_runtime()]
    try:
        with _environment(_adding(own)), _environment(_hiding_broken_xrt()):
            _LOADER.clGetPlatformIDs(0, None, ctypes.byref(ctypes.c_uint()))
            platforms = cl.get_platforms()
    except (cl.Error, RuntimeError) as error:
        logger.debug("No OpenCL platform: %s", error)
        return []
    # A runtime that is registered twice is listed twice. PoCL is the faster one on CPUs.
    distinct = {(platform.name, platform.version): platform for platform in platforms}
    found: list[cl.Device] = []
    for _, platform in sorted(distinct.items(), key=lambda item: (item[0][0] != POCL, item[0])):
        try:
            found += platform.get_devices()
        except (cl.Error, RuntimeError) as error:
            logger.debug("%s lists no device: %s", platform.name, error)
    return found


@functools.cache
def spare_runtime() -> Path | None:
    """The `[cpu]` extra, if PoCL comes before it. Unused, it would still take 90 MB."""
    registered = " ".join(Path(name).name for name in _registered_libraries())
    if "pocl" not in registered or "intelocl" in registered or os.environ.get(EMULATOR_VARIABLE):
        return None
    return next(iter(_intel_runtimes()), None)


@functools.cache
def late_handle(library: Path) -> cl.Device:
    """The loader looks for runtimes only once. So this one is asked as the loader would ask it."""
    with signal_handlers_kept():
        find = ctypes.CDLL(str(library.resolve())).clGetExtensionFunctionAddress
        find.restype = ctypes.c_void_p
        kinds = ctypes.c_int, ctypes.c_uint, ctypes.c_void_p, ctypes.c_void_p
        list_platforms = ctypes.CFUNCTYPE(*kinds)(find(b"clIcdGetPlatformIDsKHR"))
        platform = ctypes.c_void_p()
        if list_platforms(1, ctypes.byref(platform), None) or platform.value is None:
            raise OSError(f"{library.name} offers no platform")
        return cl.Platform.from_int_ptr(platform.value).get_devices(cl.device_type.CPU)[0]


def _intel_runtimes() -> list[Path]:
    """The `[cpu]` extra installs outside the folders that the OpenCL loader searches."""
    try:
        installed = metadata.files(INTEL_PACKAGE) or []
    except metadata.PackageNotFoundError:
        return []
    names = ("libintelocl.so", "intelocl64.dll")
    return [Path(str(file.locate())) for file in installed if file.name in names]


def _intel_fpga_emulator(folder: Path) -> Path:
    if not (folder / EMULATOR_LIBRARY).is_file():
        raise InputError(
            f"{EMULATOR_VARIABLE} names {folder}, which has no {EMULATOR_LIBRARY}. "
            "Install the emulator there as docs/fpga.md describes, or unset the variable."
        )
    # Left to itself, it generates wrong code for processors newer than it is.
    os.environ.setdefault("CL_CONFIG_CPU_TARGET_ARCH", "core-avx2")
    return folder / EMULATOR_LIBRARY


def _limiting_pocl() -> dict[str, str]:
    """It would start a thread for each of the machine's cores, however few this process may use."""
    is_limited = os.sysconf("SC_NPROCESSORS_ONLN") > CPU_COUNT
    return {POCL_THREADS: str(CPU_COUNT)} if is_limited and POCL_THREADS not in os.environ else {}


def _pinning_pocl() -> dict[str, str]:
    """Linux often wakes two of its threads on one core, and is slow to part them.

    It can only pin thread n to core n, so it needs a thread for each core, and all of those.
    """
    is_chosen = POCL_THREADS in os.environ or os.environ.get(POCL_PINNING)
    return {POCL_PINNING: "1"} if has_the_first_cores() and not is_chosen else {}


def _adding(libraries: list[Path]) -> dict[str, str]:
    known = [name for name in os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep) if name]
    names = dict.fromkeys([*known, *(str(library.resolve()) for library in libraries)])
    return {"OCL_ICD_FILENAMES": os.pathsep.join(names)} if libraries else {}


@functools.cache
def xrt_trouble() -> str | None:
    """Why XRT offers no card, with the remedy; None if it offers one.

    When XRT fails to start it throws through the loader, and then no platform at all is listed.
    So it is tried in a process of its own first.
    """
    library = next((name for name in _registered_libraries() if XRT_LIBRARY in name), None)
    if library is None:
        return "XRT is not registered with OpenCL. Install XRT and the card's platform package"
    try:
        trial = subprocess.run(
            [sys.executable, "-P", "-c", TRIAL],
            env=os.environ | _only([library]),
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TRIAL_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"XRT did not start in {TRIAL_SECONDS} s. Check the card with {EXAMINE}"
    if trial.returncode == 0:
        return None
    last_line = (trial.stderr.strip().splitlines() or ["it crashed"])[-1]
    reason = last_line.removeprefix("RuntimeError: ").rstrip(".")
    remedy = f"Check the card with {EXAMINE}" if "no card" in reason else SET_UP
    return f"XRT cannot start: {reason}. {remedy}"


def _hiding_broken_xrt() -> dict[str, str]:
    libraries = _registered_libraries()
    others = [name for name in libraries if XRT_LIBRARY not in name]
    return {} if others == libraries or xrt_trouble() is None else _only(others)


@contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    """Wrap the first listing of platforms: the loader reads its environment only then."""
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def _only(libraries: list[str]) -> dict[str, str]:
    """Settings that show the loader just these. An empty list would corrupt its heap."""
    names = os.pathsep.join(libraries) or os.devnull
    return {"OCL_ICD_VENDORS": os.devnull, "OCL_ICD_FILENAMES": names}


def _registered_libraries() -> list[str]:
    """The runtimes that the loader would open."""
    folder = Path(os.environ.get("OPENCL_VENDOR_PATH") or "/etc/OpenCL/vendors")
    vendors = os.environ.get("OCL_ICD_VENDORS") or str(folder)
    names = os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep)
    if Path(vendors).is_dir():
        entries = sorted(Path(vendors).glob("*.icd"))
    elif vendors.endswith(".icd"):
        entries = [folder / vendors]
    else:
        entries = []
        names.append(vendors)
    readable = [entry for entry in entries if os.access(entry, os.R_OK)]
    names += [entry.read_text(errors="replace").strip() for entry in readable]
    return [name for name in names if name]
