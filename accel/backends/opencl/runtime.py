"""One opened OpenCL device: build, allocate, copy, launch."""

import copy
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import pyopencl as cl

from gatewright.accel.backend import Device
from gatewright.accel.backends.icd import (
    BUILD_OPTIONS,
    INTEL,
    POCL,
    FailedCommandError,
    open_context,
    require_success,
    signal_handlers_kept,
)
from gatewright.accel.backends.opencl.upload import Uploader
from gatewright.kernels.sources import program_text
from gatewright.kernels.target import PAGE_BYTES, Target, page_aligned
from gatewright.storage.errors import DeviceError

# The least that OpenCL promises, for devices that report 0.
SMALLEST_BUFFER_LIMIT = 128 << 20
POCL_RETRIES = 3
# NumPy asks Linux for huge pages from this size on.
HUGE_ARRAY_BYTES = 4 << 20
PROCESSORS = Path("/proc/cpuinfo")
LEVEL_2_CACHE = Path("/sys/devices/system/cpu/cpu0/cache/index2/size")


class _Unchecked(threading.local):
    """Each thread answers for the commands that it queued."""

    def __init__(self) -> None:
        self.events: list[cl.Event] = []


class _SharedBuffer(cl.Buffer):
    """In an array's memory, which must outlast the kernels that are queued on it."""

    queue: cl.CommandQueue | None = None
    process = 0

    def __del__(self) -> None:
        if self.queue is not None and self.process == os.getpid():
            with suppress(cl.Error):
                self.queue.finish()


class Runtime:
    """A context and an in-order queue. It neither survives `fork` nor can be pickled."""

    def __init__(self, device: Device, handle: cl.Device) -> None:
        self.device = device
        with signal_handlers_kept(), self.explaining("be opened"):
            self.context = open_context(handle)
            self.queue = cl.CommandQueue(self.context)
        self.is_pocl = device.kind == "cpu" and handle.platform.name == POCL
        self.target = _target(device, handle, self.is_pocl)
        self.max_buffer_bytes: int = handle.max_mem_alloc_size or SMALLEST_BUFFER_LIMIT
        self._programs: dict[str, cl.Program] = {}
        self._building: dict[str, threading.Lock] = {}
        self._kernels: dict[tuple[str, str], cl.Kernel] = {}
        self._launching = threading.Lock()
        self._unchecked = _Unchecked()
        self.uploader = Uploader(self)
        """Shared by all jobs, since pinning its memory takes longer than a small one."""
        if self.target.is_gpu and self.target.local_bytes:
            self.target = self.with_proven_local_memory(self.target)

    def with_own_queue(self) -> "Runtime":
        """The same context and programs, for work that goes on beside this queue's."""
        other = copy.copy(self)
        with self.explaining("open a second queue"):
            other.queue, other._unchecked = cl.CommandQueue(self.context), _Unchecked()
        return other

    def with_proven_local_memory(self, target: Target) -> Target:
        """What a GPU reports can be wrong either way, so a kernel tries each likely size."""
        for size in target.likely_local_bytes:
            try:
                self._use_local_memory(size)
                return replace(target, proven_local_bytes=size)
            except DeviceError as error:
                refusal = error
        raise DeviceError(f"{refusal} (a kernel with {size:,} bytes of local memory)") from refusal

    def _use_local_memory(self, size_bytes: int) -> None:
        text = program_text("local_memory.cl", constants={"LOCAL_BYTES": size_bytes})
        last, result = np.int32(size_bytes // 4 - 1), np.zeros(1, np.int32)
        buffer = self.upload(result)
        self.launch(self.kernel(text, "pass_through"), (1,), (1,), buffer, last, last)
        self.read(buffer, result)

    def kernel(self, text: str, name: str) -> cl.Kernel:
        """A new handle on a kernel. Compiled programs are cached here and on disk."""
        if self.device.kind == "fpga-emu":  # `channel` is a keyword of Intel's FPGA dialect
            text = f"#define channel channel_\n{text}"
        with self._building.setdefault(text, threading.Lock()):
            if text not in self._programs:
                # The filter stays: undoing it safely would hold threads up for a whole build.
                warnings.filterwarnings("ignore", "Non-empty compiler output", cl.CompilerWarning)
                with self.explaining(f"build the kernel '{name}'"):
                    self._programs[text] = self._built(text)
        return cl.Kernel(self._programs[text], name)

    def shared_kernel(self, text: str, name: str) -> cl.Kernel:
        """For `launch` alone. A new handle takes longer to set up than a small fit's passes."""
        if (text, name) not in self._kernels:
            self._kernels[text, name] = self.kernel(text, name)
        return self._kernels[text, name]

    def _built(self, text: str) -> Any:
        # PoCL can fail a build while another process writes the same entry of its cache.
        for _ in range(POCL_RETRIES if self.is_pocl else 0):
            with suppress(cl.RuntimeError):
                return cl.Program(self.context, text).build(BUILD_OPTIONS)
        return cl.Program(self.context, text).build(BUILD_OPTIONS)

    def allocate(self, size_bytes: int) -> cl.Buffer:
        with self.explaining(f"allocate {size_bytes:,} bytes"):
            return cl.Buffer(self.context, cl.mem_flags.READ_WRITE, max(1, size_bytes))

    def allocate_lasting(self, size_bytes: int) -> cl.Buffer:
        """A buffer that is freed when it is dropped, and not by `release`.

        A CPU runtime's own buffers have small pages, whose faults cost more than filling them.
        """
        if self.device.kind == "cpu" and not self.target.is_gpu and size_bytes >= HUGE_ARRAY_BYTES:
            return self.share(page_aligned((size_bytes,), np.uint8))
        return self.allocate(size_bytes)

    def keep(self, array: npt.NDArray[Any]) -> cl.Buffer:
        """A lasting buffer of what no one changes. A CPU needs no copy of a page-aligned array."""
        is_aligned = array.size and array.flags.c_contiguous and array.ctypes.data % PAGE_BYTES == 0
        if is_aligned and self.device.kind == "cpu" and not self.target.is_gpu:
            return self.share(array, cl.mem_flags.READ_ONLY)
        buffer = self.allocate_lasting(array.nbytes)
        self.write(buffer, array)
        return buffer

    def share(self, array: npt.NDArray[Any], access: int = cl.mem_flags.READ_WRITE) -> cl.Buffer:
        """A CPU device works in a contiguous array's own memory."""
        with self.explaining(f"take {array.nbytes:,} bytes"):
            buffer = _SharedBuffer(self.context, access | cl.mem_flags.USE_HOST_PTR, hostbuf=array)
        buffer.queue, buffer.process = self.queue, os.getpid()
        return buffer

    def pinned_zeros(self, count: int, dtype: type[np.generic]) -> npt.NDArray[Any]:
        """A host array that a GPU copies to and from directly, several times faster."""
        if self.device.kind == "cpu":
            return np.zeros(count, dtype)
        size_bytes = count * np.dtype(dtype).itemsize
        access = cl.map_flags.READ | cl.map_flags.WRITE
        with self.explaining(f"allocate {size_bytes:,} bytes on the host"):
            buffer = cl.Buffer(self.context, cl.mem_flags.ALLOC_HOST_PTR, size_bytes)
            # pyopencl's annotations leave out combined flags, and the event that it returns too.
            map_buffer: Any = cl.enqueue_map_buffer
            mapped, event = map_buffer(self.queue, buffer, access, 0, (count,), dtype)
            self.finish(event)
        array: npt.NDArray[Any] = mapped
        array.fill(0)
        return array

    def upload(self, array: npt.NDArray[Any]) -> cl.Buffer:
        if self.device.kind == "cpu" and array.nbytes:  # It saves waking the runtime's threads.
            flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
            with self.explaining(f"take {array.nbytes:,} bytes"):
                return cl.Buffer(self.context, flags, hostbuf=np.ascontiguousarray(array))
        buffer = self.allocate(array.nbytes)
        self.write(buffer, array)
        return buffer

    def write(self, buffer: cl.Buffer, array: npt.NDArray[Any], offset_bytes: int = 0) -> None:
        with self.explaining(f"take {array.nbytes:,} bytes"):
            whole = np.ascontiguousarray(array)
            self.finish(cl.enqueue_copy(self.queue, buffer, whole, dst_offset=offset_bytes))

    def start_write(self, buffer: cl.Buffer, array: npt.NDArray[Any]) -> None:
        """Queue a copy. Leave `array` alone until the next `read` has returned."""
        with self.explaining(f"take {array.nbytes:,} bytes"):
            event = cl.enqueue_copy(self.queue, buffer, array, is_blocking=False)
        self._unchecked.events.append(event)

    def start_read(self, buffer: cl.Buffer, into: npt.NDArray[Any]) -> None:
        """Queue a copy, whose event `take_events` gives."""
        with self.explaining("finish its work"):
            event = cl.enqueue_copy(self.queue, into, buffer, is_blocking=False)
        self._unchecked.events.append(event)

    def refilled(self, buffer: cl.Buffer, array: npt.NDArray[Any]) -> cl.Buffer:
        """As `start_write`. A CPU runtime makes a small buffer anew in less time than a command."""
        if self.device.kind == "cpu" and array.nbytes <= PAGE_BYTES:
            return self.upload(array)
        self.start_write(buffer, array)
        return buffer

    def read(self, buffer: cl.Buffer, into: npt.NDArray[Any], offset_bytes: int = 0) -> None:
        """Wait for the queued work, then fill `into`."""
        with self.explaining("finish its work"):
            self.finish(cl.enqueue_copy(self.queue, into, buffer, src_offset=offset_bytes))

    def launch(
        self, kernel: cl.Kernel, items: tuple[int, ...], group: tuple[int, ...], *arguments: Any
    ) -> None:
        """Queue a kernel over `items` work-items in work-groups of `group`."""
        with self.explaining("launch a kernel"), self._launching:
            # Until pyopencl is told the types, each number costs it more than a launch does.
            if not vars(kernel).get("has_types"):
                kernel.set_scalar_arg_dtypes([getattr(each, "dtype", None) for each in arguments])
                vars(kernel)["has_types"] = True
            kernel.set_args(*arguments)
            event = cl.enqueue_nd_range_kernel(self.queue, kernel, items, group)
        self._unchecked.events.append(event)

    def finish(self, *last: cl.Event) -> None:
        """Check what this thread has queued here, then `last`. Call it within `explaining`."""
        require_success([*self.take_events(), *last])

    def take_events(self) -> list[cl.Event]:
        """Of what this thread has queued. The caller answers for giving them to `wait`."""
        events, self._unchecked.events = self._unchecked.events, []
        return events

    def wait(self, events: list[cl.Event]) -> None:
        with self.explaining("finish its work"):
            require_success(events)

    @contextmanager
    def explaining(self, action: str) -> Iterator[None]:
        """Turn an OpenCL failure into one that names the device."""
        try:
            yield
        except (cl.Error, FailedCommandError) as error:
            raise DeviceError(f"{self.device} could not {action}: {_cause(error)}") from error


def _cause(error: Exception) -> str:
    """One line: the compiler's first errors if there is a log, else OpenCL's own words."""
    lines = str(error).strip().splitlines()
    return "; ".join([line.strip() for line in lines if "error" in line][:3]) or lines[0]


def nvidia_architecture(handle: cl.Device) -> int:
    if "cl_nv_device_attribute_query" not in handle.extensions:
        return 0
    return int(10 * handle.compute_capability_major_nv + handle.compute_capability_minor_nv)


def _target(device: Device, handle: cl.Device, is_pocl: bool) -> Target:
    assembly_lanes, has_vnni = _x86_assembly(handle) if is_pocl else (0, False)
    return Target(
        is_gpu=device.kind == "gpu",
        compute_units=device.compute_units,
        vector_floats=handle.native_vector_width_float,
        local_bytes=handle.local_mem_size,
        max_group_items=handle.max_work_group_size,
        nvidia_architecture=nvidia_architecture(handle),
        clang_builtins=device.kind == "cpu" and handle.platform.name in (POCL, INTEL),
        assembly_lanes=assembly_lanes,
        has_vnni=has_vnni,
        cache_bytes=_core_cache_bytes() if device.kind == "cpu" else 0,
    )


def _core_cache_bytes() -> int:
    """Runtimes disagree on which cache they report, so Linux is asked."""
    return int(LEVEL_2_CACHE.read_text().strip("K\n")) << 10 if LEVEL_2_CACHE.exists() else 0


def _x86_assembly(handle: cl.Device) -> tuple[int, bool]:
    """OpenCL does not tell, so Linux is asked. Of the CPU runtimes, only PoCL takes assembly."""
    if PROCESSORS.exists():
        flags = PROCESSORS.read_text().split()
        for lanes, integers, vnni in ((16, "avx512bw", "avx512_vnni"), (8, "avx2", "avx_vnni")):
            if integers in flags and handle.native_vector_width_float >= lanes:
                return lanes, vnni in flags
    return 0, False
