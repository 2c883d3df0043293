"""Runs a network on an OpenCL device: weights go there once, and activations share one pool.

PoCL's threads go to sleep at the end of every launch, unless another queue has work for them. So
there a batch goes through two streams, each with a queue, half of the images and half of the pool.
"""

import itertools
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from gatewright.accel.backends.icd import require_success
from gatewright.accel.backends.opencl.budget import INPUT_BUFFERS, plan_budget
from gatewright.accel.backends.opencl.compiler_process import Rehearsal
from gatewright.accel.backends.opencl.compilers import Compilers
from gatewright.accel.backends.opencl.jpeg_decoder import OpenCLPictures
from gatewright.accel.backends.opencl.runtime import Runtime
from gatewright.accel.backends.opencl.tile_store import NETWORKS, read_winners
from gatewright.accel.engines import Batch, Limits, NetworkEngine
from gatewright.kernels.network.graph import LARGEST_HALF, Floats, Layer, Network
from gatewright.kernels.network.opencl import layout, moves
from gatewright.kernels.network.opencl.choices import layer_shape
from gatewright.kernels.network.opencl.excitation import fuse_excitations
from gatewright.kernels.network.opencl.expansion import fuse_expansions
from gatewright.kernels.network.opencl.half.repacking import repacked_pixels_in, with_halves
from gatewright.kernels.network.opencl.half.storage import typed
from gatewright.kernels.network.opencl.launches import (
    FLOAT_BYTES,
    Launch,
    Scratch,
    Tensor,
    by_value,
)
from gatewright.kernels.network.opencl.layers import layer_launches
from gatewright.kernels.network.opencl.moves import PixelScaling
from gatewright.kernels.network.passes.pruning import prune_positions
from gatewright.storage.errors import InputError
from gatewright.storage.wording import setting

MOST_LAYOUT_THREADS = 8
_POCL_TURN = threading.Lock()


class _Placed(NamedTuple):
    """A launch whose arguments are on the device."""

    layer: str
    launch: Launch
    arguments: Sequence[cl.Buffer | bytes]
    stream: int

    def rehearsal(self) -> Rehearsal:
        launch = self.launch
        given = [each if isinstance(each, bytes) else each.size for each in self.arguments]
        return launch.program, launch.kernel, launch.items(1), launch.group, [by_value(1), *given]


class Step:
    """A launch with its arguments set. Setting them for every batch would cost more than a GPU
    takes to run the kernel."""

    def __init__(self, runtime: Runtime, placed: _Placed) -> None:
        layer, launch, arguments, self.stream = placed
        self.layer = layer
        self.compiled = launch.program, launch.kernel
        self.kernel = runtime.kernel(launch.program, launch.kernel)
        self._group, self._items_for = launch.group, launch.items
        self._images, self._items = 0, launch.group
        # A kernel does not keep its buffers alive.
        self._arguments = arguments
        with runtime.explaining(f"prepare the layer '{layer}'"):
            self.kernel.set_args(by_value(0), *arguments)

    def enqueue(self, queue: cl.CommandQueue, images: int) -> cl.Event:
        if images != self._images:
            self.kernel.set_arg(0, by_value(images))
            self._images, self._items = images, self._items_for(images)
        return cl.enqueue_nd_range_kernel(queue, self.kernel, self._items, self._group)

    def width(self, images: int) -> int:
        return max(self._items_for(images))

    def enqueue_idle(self, queue: cl.CommandQueue, images: int) -> cl.Event:
        """The work-items for so many images, which are told that there are none."""
        self.kernel.set_arg(0, by_value(0))
        self._images = 0
        return cl.enqueue_nd_range_kernel(queue, self.kernel, self._items_for(images), self._group)


class OpenCLNetwork(NetworkEngine):
    def __init__(
        self,
        network: Network,
        runtime: Runtime,
        limits: Limits,
        tiles: Mapping[str, str] | None = None,
        compilers: Compilers | None = None,
        cores: int = 1,
    ) -> None:
        """`tiles`, by `layer_shape`, take the place of those that tuning has stored."""
        if not limits.keep_activations:
            network = fuse_expansions(prune_positions(network), runtime.target)
        network = fuse_excitations(network, keep_all=limits.keep_activations)
        network = with_halves(network, runtime.target)
        self._budget = plan_budget(network, runtime, limits)
        super().__init__(network, self._budget.batch_size, limits.keep_activations)
        self._runtime = runtime
        self._entrances: dict[PixelScaling | None, list[list[Step]]] = {}
        self._pool = runtime.allocate_lasting(self.batch_size * self._budget.plan.pool_bytes)
        self._queues = [runtime.queue]
        has_cores = not runtime.target.is_gpu and runtime.target.compute_units > 1
        if runtime.is_pocl and has_cores and self.batch_size % 2 == 0:
            with runtime.explaining("open a second queue"):
                self._queues.append(cl.CommandQueue(runtime.context))
        self._share = self.batch_size // len(self._queues)
        input_bytes = self._share * self._budget.sizes[network.input]
        self._inputs = [
            [runtime.allocate(input_bytes) for _ in self._queues] for _ in range(INPUT_BUFFERS)
        ]
        tiles = read_winners(runtime.device, NETWORKS) if tiles is None else tiles

        def launches_of(layer: Layer) -> list[Launch]:
            tile = tiles.get(layer_shape(layer, network, self.batch_size), "")
            target = replace(runtime.target, tuned_tile=tile)
            launches = layer_launches(layer, network, target, self._share)
            return [typed(launch, network.halves) for launch in launches]

        layers = [layer for layer in network.layers if layer.output not in self._budget.aliases]
        placed: list[_Placed] = []
        with ThreadPoolExecutor(min(cores, MOST_LAYOUT_THREADS)) as threads:
            laid_out = (threads.map if cores > 1 else map)(launches_of, layers)
            for layer, launches in zip(layers, laid_out, strict=True):
                for launch in launches:
                    placed += self._place(layer.output, launch)
        if compilers is not None:
            compilers.rehearse(each.rehearsal() for each in placed)
        self.steps = [Step(runtime, each) for each in placed]

    def layer_seconds(self) -> dict[str, float]:
        """Run the last whole batch again, waiting for each layer in turn."""
        queue, seconds = self._runtime.queue, {}
        entrance = next(iter(self._entrances.values()))[0]
        with self._runtime.explaining("run the network"):
            for layer, steps in itertools.groupby(self._route(entrance), lambda step: step.layer):
                started = time.perf_counter()
                require_success([step.enqueue(queue, self._share) for step in steps])
                seconds[layer] = time.perf_counter() - started
        return seconds

    def _run_batches(
        self,
        batches: Sequence[Batch],
        scaling: PixelScaling | None,
        outputs: Sequence[Floats],
    ) -> None:
        entrances = self._entrances_for(scaling)
        dtype = np.float32 if scaling is None else np.uint8
        self._upload(0, batches[0], dtype)
        unchecked: list[cl.Event] = []
        with self._turn(self._route(entrances[0]), len(batches[0]) > self._share):
            for number, output in enumerate(outputs):
                steps = self._route(entrances[number % INPUT_BUFFERS])
                with self._runtime.explaining("run the network"):
                    launches = self._enqueue(steps, [len(part) for part in self._split(output)])
                    # Those of the batch before, so that the device does not wait meanwhile.
                    require_success(unchecked)
                    unchecked = launches
                if number + 1 < len(batches):
                    self._upload(number + 1, batches[number + 1], dtype)
                with self._runtime.explaining("run the network"):
                    # A read that waits in the driver would hold up the copies of other threads.
                    require_success(launches[-1:])
                output[...] = self._read_activation(self.network.output, len(output))
                if self.network.precision == "float16" and np.isnan(output).any():
                    self._refuse_overflow(steps, _by_image(np.isnan(output)))
        with self._runtime.explaining("run the network"):
            require_success(unchecked)

    def _refuse_overflow(self, steps: Sequence[Step], is_broken: NDArray[np.bool_]) -> None:
        """What float16 cannot hold becomes a NaN. The batch runs again, to see where each began."""
        network, counts = self.network, [len(part) for part in self._split(is_broken)]
        for name, own in itertools.groupby(steps, lambda step: step.layer):
            with self._runtime.explaining("run the network"):
                require_success(self._enqueue(list(own), counts))
            values = self._read_activation(name, len(is_broken))
            is_bad = ~np.isfinite(values) if name == network.input else np.isnan(values)
            begins = is_broken & _by_image(is_bad)
            if begins.any() and name in network.halves:
                raise InputError(
                    f"The layer {name!r} meets a value that float16 cannot hold, as its range "
                    f"ends at {LARGEST_HALF:,.0f}. Pass {setting('precision', 'float32')}."
                )
            if not (is_broken := is_broken & ~begins).any():
                return

    @contextmanager
    def _turn(self, steps: Sequence[Step], uses_both_streams: bool) -> Iterator[None]:
        """PoCL aborts if a kernel is launched while it runs, and more widely than ever before.

        So networks take turns, and each kernel is first launched alone, at its widest.
        """
        if not self._runtime.is_pocl:
            yield
            return
        with _POCL_TURN, self._runtime.explaining("run the network"):
            try:
                if uses_both_streams:
                    by_width = sorted(steps, key=lambda step: step.width(self._share))
                    widest = {step.compiled: step for step in by_width}.values()
                    queue = self._runtime.queue
                    require_success([step.enqueue_idle(queue, self._share) for step in widest])
                yield
            finally:
                for queue in self._queues:
                    queue.finish()

    def _enqueue(self, steps: Sequence[Step], counts: Sequence[int]) -> list[cl.Event]:
        """`counts` are the images in each stream that has any."""
        launches = [
            step.enqueue(self._queues[step.stream], counts[step.stream])
            for step in steps
            if step.stream < len(counts)
        ]
        for queue in self._queues:
            queue.flush()
        return launches

    def _split(self, batch: Any) -> list[Any]:
        return [batch[at : at + self._share] for at in range(0, len(batch), self._share)]

    def _read_activation(self, name: str, count: int) -> NDArray[Any]:
        shape = self.network.shapes[name]
        is_half = name in self.network.halves
        floats = np.float16 if is_half else np.float32
        dtype = np.uint8 if name in self.network.encodings else floats
        values: NDArray[Any] = np.empty((count, *shape), dtype)
        for queue in self._queues[1:]:
            queue.finish()
        for stream, part in enumerate(self._split(values)):
            buffer, start_bytes = self._locate(Tensor(name), stream)
            self._runtime.read(buffer, part, start_bytes)
        return layout.logical_batch(values.astype(np.float32) if is_half else values, shape)

    def _release(self) -> None:
        # Nothing else refers to the weights, so each buffer is freed with its step.
        self.steps.clear()
        self._entrances.clear()
        for buffer in (self._pool, *itertools.chain(*self._inputs)):
            buffer.release()
        del self._pool

    def _upload(self, number: int, batch: Batch, dtype: type[np.generic]) -> None:
        buffers = self._inputs[number % INPUT_BUFFERS]
        for buffer, part in zip(buffers, self._split(batch), strict=False):
            if isinstance(part, OpenCLPictures):
                part.copy_to(buffer)
            else:
                self._runtime.uploader.write(buffer, np.ascontiguousarray(part, dtype))

    def _entrances_for(self, scaling: PixelScaling | None) -> list[list[Step]]:
        """For each of the input buffers, the steps from it to the network's input."""
        if scaling not in self._entrances:
            target, name, shape = self._runtime.target, self.network.input, self.network.input_shape
            if scaling is None:
                launch = moves.floats_in(target, Tensor(name), shape)
            elif not self._keeps_activations and (
                fused := moves.quantized_pixels_in(target, self.network, scaling)
                or repacked_pixels_in(target, self.network, scaling)
            ):
                launch, name = fused, self.network.layers[0].output
            else:
                launch = moves.pixels_in(target, Tensor(name), shape, scaling)
            self._entrances[scaling] = [
                [Step(self._runtime, each) for each in self._place(name, launch, buffers)]
                for buffers in self._inputs
            ]
        return self._entrances[scaling]

    def _route(self, entrance: Sequence[Step]) -> list[Step]:
        """All of a batch's steps. An entrance may do the first layer's work."""
        return [*entrance, *(step for step in self.steps if step.layer != entrance[0].layer)]

    def _place(self, layer: str, launch: Launch, inputs: Sequence[cl.Buffer] = ()) -> list[_Placed]:
        """For each stream. They share the weights, and each may have an input to start with."""
        streams: list[list[cl.Buffer | bytes]] = [
            [*inputs[stream : stream + 1]] for stream in range(len(self._queues))
        ]
        for argument in launch.arguments:
            if isinstance(argument, Tensor | Scratch):
                for stream, arguments in enumerate(streams):
                    buffer, start_bytes = self._locate(argument, stream)
                    arguments += [buffer, by_value(start_bytes // FLOAT_BYTES)]
            else:
                shared = argument if isinstance(argument, bytes) else self._runtime.keep(argument)
                for arguments in streams:
                    arguments.append(shared)
        bare = replace(launch, arguments=())
        return [_Placed(layer, bare, each, stream) for stream, each in enumerate(streams)]

    def _locate(self, part: Tensor | Scratch, stream: int) -> tuple[cl.Buffer, int]:
        plan = self._budget.plan
        if isinstance(part, Tensor):
            offset = plan.offsets[part.name]
        else:
            offset = plan.scratch_offsets[part.layer] + part.start
        return self._pool, self._share * (stream * plan.pool_bytes + offset)


def _by_image(flags: NDArray[np.bool_]) -> NDArray[np.bool_]:
    return np.asarray(flags.reshape(len(flags), -1).any(axis=1))
