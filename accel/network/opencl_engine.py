"""Runs a network on an OpenCL device: weights go there once, and activations share one pool."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from gatewright.accel.network.budget import INPUT_BUFFERS, plan_budget
from gatewright.accel.network.interface import NetworkEngine
from gatewright.accel.opencl import Runtime
from gatewright.kernels.network.graph import Floats, Network
from gatewright.kernels.network.opencl import layout, moves
from gatewright.kernels.network.opencl.launches import Argument, Launch, Scratch, Tensor, by_value
from gatewright.kernels.network.opencl.layers import layer_launches
from gatewright.kernels.network.opencl.moves import PixelScaling


@dataclass(frozen=True)
class Step:
    """A launch whose kernel is compiled and whose arguments are on the device."""

    layer: str
    kernel: cl.Kernel
    arguments: tuple[cl.Buffer | bytes, ...]
    group: tuple[int, ...]
    items: Callable[[int], tuple[int, ...]]


class OpenCLEngine(NetworkEngine):
    def __init__(
        self,
        network: Network,
        runtime: Runtime,
        memory_bytes: int,
        batch_size: int | None,
        keep_activations: bool,
    ) -> None:
        self._budget = plan_budget(network, runtime, memory_bytes, batch_size, keep_activations)
        super().__init__(network, self._budget.batch_size, keep_activations)
        self._runtime = runtime
        self._kernels: dict[tuple[str, str], cl.Kernel] = {}
        self._regions: dict[Tensor | Scratch, cl.Buffer] = {}
        self._entrances: dict[PixelScaling | None, Step] = {}
        self._pool = runtime.allocate(self.batch_size * self._budget.plan.pool_bytes)
        input_bytes = self.batch_size * self._budget.sizes[network.input]
        self._inputs = [runtime.allocate(input_bytes) for _ in range(INPUT_BUFFERS)]
        with runtime.explaining("open a second queue"):
            self._upload_queue = cl.CommandQueue(runtime.context)
        self.steps = [
            self._prepare(layer.output, launch)
            for layer in network.layers
            if layer.output not in self._budget.aliases
            for launch in layer_launches(layer, network, runtime.target, self.batch_size)
        ]

    def _run_batches(
        self,
        batches: Sequence[NDArray[Any]],
        scaling: PixelScaling | None,
        outputs: Sequence[Floats],
    ) -> None:
        entrance = self._entrance(scaling)
        dtype = np.float32 if scaling is None else np.uint8
        arrived = self._upload(0, np.ascontiguousarray(batches[0], dtype))
        for number, output in enumerate(outputs):
            self._launch(entrance, len(output), arrived)
            for step in self.steps:
                self._launch(step, len(output))
            if number + 1 < len(batches):
                arrived = self._upload(number + 1, np.ascontiguousarray(batches[number + 1], dtype))
            output[...] = self._read_activation(self.network.output, len(output))

    def _read_activation(self, name: str, count: int) -> Floats:
        shape = self.network.shapes[name]
        values = np.empty((count, *shape), np.float32)
        self._runtime.read(self._region(Tensor(name)), values)
        return layout.logical_batch(values, shape)

    def _release(self) -> None:
        # Nothing else refers to the buffers, so each is freed as its last reference goes.
        self.steps.clear()
        self._entrances.clear()
        self._regions.clear()
        self._inputs.clear()
        self._pool.release()

    def _upload(self, number: int, batch: NDArray[Any]) -> cl.Buffer:
        """On a queue of its own, so that the device goes on computing meanwhile."""
        buffer = self._inputs[number % INPUT_BUFFERS]
        with self._runtime.explaining("take a batch of images"):
            self._runtime.queue.flush()
            cl.enqueue_copy(self._upload_queue, buffer, batch)
            self._upload_queue.finish()
        return buffer

    def _launch(self, step: Step, images: int, *leading: cl.Buffer) -> None:
        arguments = (by_value(images), *leading, *step.arguments)
        self._runtime.launch(step.kernel, step.items(images), step.group, *arguments)

    def _entrance(self, scaling: PixelScaling | None) -> Step:
        """The step from an uploaded batch, its first argument, to the network's input."""
        if scaling not in self._entrances:
            target, name, shape = self._runtime.target, self.network.input, self.network.input_shape
            if scaling is None:
                launch = moves.floats_in(target, Tensor(name), shape)
            else:
                launch = moves.pixels_in(target, Tensor(name), shape, scaling)
            self._entrances[scaling] = self._prepare(name, launch)
        return self._entrances[scaling]

    def _prepare(self, layer: str, launch: Launch) -> Step:
        key = (launch.program, launch.kernel)
        if key not in self._kernels:
            self._kernels[key] = self._runtime.kernel(*key)
        arguments = tuple(self._place(argument) for argument in launch.arguments)
        return Step(layer, self._kernels[key], arguments, launch.group, launch.items)

    def _place(self, argument: Argument) -> cl.Buffer | bytes:
        if isinstance(argument, Tensor | Scratch):
            return self._region(argument)
        return argument if isinstance(argument, bytes) else self._runtime.upload(argument)

    def _region(self, part: Tensor | Scratch) -> cl.Buffer:
        if part not in self._regions:
            plan = self._budget.plan
            if isinstance(part, Tensor):
                start, size = plan.offsets[part.name], self._budget.sizes[part.name]
            else:
                start, size = plan.scratch_offsets[part.layer] + part.start, part.size
            with self._runtime.explaining("divide its memory"):
                self._regions[part] = self._pool.get_sub_region(
                    self.batch_size * start, self.batch_size * size
                )
        return self._regions[part]
