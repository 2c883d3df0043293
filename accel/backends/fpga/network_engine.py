"""The host side of the convolution core, and of the HLS pipeline, which takes like arguments."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gatewright.accel.backends.fpga.unit import UNFINISHED, ComputeUnit
from gatewright.accel.engines import HostFedEngine
from gatewright.kernels.hls import convolution_layout as layout
from gatewright.kernels.hls.convolution_design import ConvolutionDesign
from gatewright.kernels.hls.convolution_program import Program
from gatewright.kernels.hls.convolution_stages import Stage
from gatewright.kernels.hls.design import ceil_div
from gatewright.kernels.network.byte_reference import scaled_sums
from gatewright.kernels.network.graph import Network, Requantization
from gatewright.kernels.network.reference import run_layer
from gatewright.kernels.rtl.convolution.design import ConvolutionCircuit
from gatewright.kernels.rtl.convolution.program import CircuitProgram
from gatewright.kernels.target import page_aligned

ORDERS, CONSTANTS, INPUT = range(3)
AnyProgram = CircuitProgram | Program


def program_for(
    network: Network, design: ConvolutionCircuit | ConvolutionDesign, keep_all: bool = False
) -> AnyProgram:
    if isinstance(design, ConvolutionCircuit):
        return CircuitProgram(network, design, keep_all)
    return Program(network, design, keep_all)


class LoadedUnit:
    """A compute unit with a program's constants in its bank, and room for its share of a batch."""

    def __init__(self, unit: ComputeUnit, program: AnyProgram, most_images: int) -> None:
        self.unit = unit
        self.constants = unit.allocate(CONSTANTS, program.constant_bytes)
        self._program = program
        before_maps = program.fixed_bytes - program.constant_bytes
        self._maps = unit.allocate(INPUT, before_maps + most_images * program.map_bytes)
        self._images = 0
        self._orders: Any = None
        self._launches: dict[Stage, tuple[np.int32, np.int32]] = {}

    def prepare(self, images: int) -> None:
        """Addresses depend on the number of images, which seldom changes."""
        if images == self._images:
            return
        stages = self._program.stages
        orders = [self._program.launch_orders(stage, images) for stage in stages]
        firsts = itertools.accumulate(map(len, orders), initial=0)
        self._images = 0
        self._launches = {
            stage: (np.int32(first), np.int32(len(own)))
            for stage, first, own in zip(stages, firsts, orders, strict=False)
        }
        table = np.concatenate(orders)
        self._orders = self.unit.allocate(ORDERS, table.nbytes)
        self.unit.write(self._orders, table)
        self._images = images

    def put(self, name: str, values: NDArray[Any]) -> None:
        packed = self._program.pack(name, values)
        self.unit.write(self._maps, packed, self._program.map_offset(name, self._images))

    def launch(self, stage: Stage) -> None:
        maps = self._maps
        self.unit.launch(self._orders, self.constants, maps, maps, maps, *self._launches[stage])

    def start_fetching(self, stage: Stage) -> NDArray[Any]:
        shape = layout.packed_shape(self._images, stage.shape, self._program.design.lanes)
        packed = page_aligned(shape, np.int32 if stage.keeps_sums else np.uint8)
        self.unit.read(self._maps, packed, self._program.map_offset(stage.output, self._images))
        return packed

    def finish_fetching(self) -> None:
        self.unit.finish()


class CountedUnit(LoadedUnit):
    """The HLS pipeline has no shell to vouch for a launch, so its orders count them."""

    def __init__(self, unit: ComputeUnit, program: AnyProgram, most_images: int) -> None:
        super().__init__(unit, program, most_images)
        # Counters wrap, but none moves on twice between two checks.
        self._launch_counts = np.zeros(len(program.stages), np.uint8)
        self._counters = page_aligned((len(program.stages), program.design.lanes), np.uint8)
        unit.write(self._maps, self._counters)

    def launch(self, stage: Stage) -> None:
        super().launch(stage)
        self._launch_counts[[self._program.stages.index(stage)]] += 1

    def start_fetching(self, stage: Stage) -> NDArray[Any]:
        packed = super().start_fetching(stage)
        self.unit.read(self._maps, self._counters, 0)
        return packed

    def finish_fetching(self) -> None:
        """An aborted launch leaves an earlier batch's maps, for the later layers to build on."""
        super().finish_fetching()
        if len(missed := np.flatnonzero(self._counters[:, 0] != self._launch_counts)):
            layer = self._program.stages[missed[0]].output
            raise self.unit.error(f"{UNFINISHED}, for the layer '{layer}'")


class FpgaNetworkEngine(HostFedEngine):
    """Each compute unit takes whole images. Maps leave the card only for the host's steps."""

    def __init__(
        self,
        program: AnyProgram,
        units: Sequence[ComputeUnit],
        batch_size: int,
        keep_activations: bool = False,
    ) -> None:
        super().__init__(program.network, batch_size, keep_activations)
        self._program = program
        load = CountedUnit if isinstance(program, Program) else LoadedUnit
        self._units = [load(unit, program, ceil_div(batch_size, len(units))) for unit in units]
        for stage, offset in program.constant_offsets.items():
            constants = program.constants(stage)
            for loaded in self._units:
                loaded.unit.write(loaded.constants, constants, offset)
        self._read_by_card = {name for stage in program.stages for name in stage.inputs}
        self._last_host_reader = {
            name: step
            for step in program.steps
            if not isinstance(step, Stage)
            for name in step.inputs
        }

    def _run(self, images: NDArray[Any]) -> dict[str, NDArray[Any]]:
        network, busy = self.network, self._units[: len(images)]
        for loaded, share in zip(busy, np.array_split(images, len(busy)), strict=True):
            loaded.prepare(len(share))
        tensors: dict[str, NDArray[Any]] = {network.input: images.astype(np.float32, copy=False)}
        tensors |= {name: values[np.newaxis] for name, values in network.constants.items()}
        for step in self._program.steps:
            name = step.output
            if isinstance(step, Stage):
                for loaded in busy:
                    loaded.launch(step)
                if name in self._last_host_reader or self._is_kept(name):
                    tensors[name] = _fetch(step, busy)
                continue
            tensors[name] = run_layer(step, [tensors[source] for source in step.inputs])
            if name in self._read_by_card:
                shares = np.array_split(tensors[name], len(busy))
                for loaded, share in zip(busy, shares, strict=True):
                    loaded.put(name, share)
            for source in set(step.inputs):
                if self._last_host_reader[source] is step and not self._is_kept(source):
                    del tensors[source]
        return tensors

    def _is_kept(self, name: str) -> bool:
        return self._keeps_activations or name == self.network.output

    def _release(self) -> None:
        self._units, self._activations = [], {}


def _fetch(stage: Stage, units: Sequence[LoadedUnit]) -> NDArray[Any]:
    shares = [loaded.start_fetching(stage) for loaded in units]
    for loaded in units:
        loaded.finish_fetching()
    values = np.concatenate([layout.unpack_map(share, stage.shape[0]) for share in shares])
    rescaling = stage.convolution.rescaling
    return values if isinstance(rescaling, Requantization) else scaled_sums(values, rescaling)
