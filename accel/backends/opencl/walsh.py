"""The host side of the Walsh kernels."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt
import pyopencl as cl

from gatewright.accel.backends.opencl.runtime import Runtime
from gatewright.kernels.target import page_aligned
from gatewright.kernels.walsh.passes import Pass, group_items, plan_passes
from gatewright.storage.errors import InputError

Floats32 = npt.NDArray[np.float32]
Work = Callable[[cl.Buffer, cl.Buffer, int], None]
"""Queues kernels that read so many floats from one buffer into another, or into the same."""

# A larger batch goes to the device in parts.
BATCH_BYTES = 256 << 20


class OpenCLWalsh:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def transform(self, values: Floats32) -> Floats32:
        length = values.shape[-1]
        return self._in_parts(values, length, functools.partial(self._transform, length=length))

    def convolve(self, values: Floats32, kernel: Floats32) -> Floats32:
        """XOR with j < K stays within a block of K values, so transforms of length K suffice."""
        length = len(kernel)
        self._require_room(length)
        spectrum = self._runtime.upload(kernel)
        self._transform(spectrum, spectrum, length, length)
        step = plan_passes(length, self._runtime.target)[0]
        scalars = (np.uint64(length // step.lanes), np.float32(1 / length))

        def convolve_blocks(source: cl.Buffer, data: cl.Buffer, size: int) -> None:
            self._transform(source, data, size, length)
            self._launch(step, "multiply_rows", data, size // step.lanes, spectrum, *scalars)
            self._transform(data, data, size, length)

        return self._in_parts(values, length, convolve_blocks)

    def _in_parts(self, values: Floats32, length: int, work: Work) -> Floats32:
        self._require_room(length)
        runtime = self._runtime
        flat = values.reshape(-1)
        result = page_aligned(flat.shape, np.float32)
        step = length * max(1, min(BATCH_BYTES, runtime.max_buffer_bytes) // (4 * length))
        run = self._through_device_memory if runtime.target.is_gpu else self._in_host_memory
        for start in range(0, flat.size, step):
            run(flat[start : start + step], result[start : start + step], work)
        return result.reshape(values.shape)

    def _through_device_memory(self, values: Floats32, result: Floats32, work: Work) -> None:
        data = self._runtime.upload(values)
        work(data, data, len(values))
        self._runtime.read(data, result)

    def _in_host_memory(self, values: Floats32, result: Floats32, work: Work) -> None:
        """A CPU works in the arrays themselves. Copying them would cost more than the sums."""
        runtime = self._runtime
        with runtime.explaining("work in the host's memory"):
            data = cl.Buffer(runtime.context, cl.mem_flags.USE_HOST_PTR, hostbuf=result)
            flags = cl.mem_flags.USE_HOST_PTR | cl.mem_flags.READ_ONLY
            source = cl.Buffer(runtime.context, flags, hostbuf=values)
            work(source, data, len(values))
            # Mapping is what makes the host's array current.
            mapped, mapping = cl.enqueue_map_buffer(
                runtime.queue, data, cl.map_flags.READ, 0, result.shape, result.dtype
            )
            runtime.finish(mapping, mapped.base.release())

    def _transform(self, source: cl.Buffer, data: cl.Buffer, size: int, length: int) -> None:
        for step in plan_passes(length, self._runtime.target):
            items = size // step.floats_per_item
            self._launch(step, "walsh_pass", data, items, source, np.int32(step.stride_bits))
            source = data

    def _launch(self, step: Pass, name: str, data: cl.Buffer, items: int, *others: Any) -> None:
        runtime = self._runtime
        kernel = runtime.kernel(step.program_text(), name)
        group = group_items(runtime.target)
        padded = items + -items % group
        runtime.launch(kernel, (padded,), (group,), data, np.uint64(items), *others)

    def _require_room(self, length: int) -> None:
        limit = self._runtime.max_buffer_bytes
        if 4 * length > limit:
            raise InputError(
                f"A transform of {length:,} points does not fit the largest buffer of "
                f"{self._runtime.device} ({limit:,} bytes). Choose another device."
            )
