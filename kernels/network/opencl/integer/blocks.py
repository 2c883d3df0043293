"""An 8-bit inverted residual block as one launch on a CPU (see block_cpu.cl).

This kind of layer exists only inside an OpenCL engine.
"""

from collections import Counter
from dataclasses import dataclass, replace
from typing import TypeGuard

from gatewright.kernels.network.graph import ByteConvolution, Layer, Network, Shape, Window
from gatewright.kernels.network.opencl.integer import tiles, weights
from gatewright.kernels.network.opencl.integer.convolutions import (
    depthwise_3x3_arguments,
    is_usual_depthwise,
)
from gatewright.kernels.network.opencl.integer.programs import product_program, rescaling_argument
from gatewright.kernels.network.opencl.launches import Argument, Launch, Tensor, by_value
from gatewright.kernels.network.opencl.tiles import ceil_div
from gatewright.kernels.network.rewriting import drop_dead_layers
from gatewright.kernels.target import Target

ROOM_BYTES = 512 << 10
# Each band reads all the weights again.
MOST_WEIGHT_BYTES = 512 << 10
# A band expands a line or two that its neighbours do too.
FEWEST_BAND_LINES = 7


@dataclass(frozen=True, eq=False, kw_only=True)
class ByteBlock(ByteConvolution):
    """The projection. Its first input is that of the first of the layers before it."""

    expansion: ByteConvolution | None
    depthwise: ByteConvolution

    @property
    def weight_bytes(self) -> int:
        return sum(part.weights.size for part in (self.expansion, self.depthwise, self) if part)


def fuse_blocks(network: Network, target: Target) -> Network:
    # The kernel counts on one address space, which only PoCL is known to have.
    if target.is_gpu or not target.assembly_lanes:
        return network
    readers = Counter(name for layer in network.layers for name in layer.inputs)
    read_once: dict[str, Layer] = {x.output: x for x in network.layers if readers[x.output] == 1}

    def is_pointwise(layer: Layer | None) -> TypeGuard[ByteConvolution]:
        return (
            isinstance(layer, ByteConvolution)
            and (layer.window, layer.groups) == (Window(), 1)
            and layer.weights.shape[1] % tiles.unit_bytes(target) == 0
        )

    def block_ending_in(layer: Layer) -> ByteBlock | None:
        if not is_pointwise(layer):
            return None
        middle = read_once.get(layer.inputs[0])
        if not isinstance(middle, ByteConvolution) or not is_usual_depthwise(middle, target):
            return None
        first = read_once.get(middle.inputs[0])
        expansion = first if is_pointwise(first) and len(first.inputs) == 1 else None
        block = ByteBlock(**vars(layer), expansion=expansion, depthwise=middle)
        fits = _band_lines(block, target) >= min(FEWEST_BAND_LINES, block.shape[1])
        if not fits or block.weight_bytes > MOST_WEIGHT_BYTES or middle.window.dilations[0] > 1:
            return None
        # Its projection cannot be the next block's expansion too.
        read_once.pop(layer.output, None)
        return replace(block, inputs=((expansion or middle).inputs[0], *layer.inputs[1:]))

    layers = tuple(block_ending_in(layer) or layer for layer in network.layers)
    is_same = layers == network.layers
    return network if is_same else drop_dead_layers(replace(network, layers=layers))


def _band_lines(block: ByteBlock, target: Target) -> int:
    """The most lines of the output whose maps fit the kernel's room, and half of the cache."""
    channels, _, width = block.depthwise.shape
    stride = block.depthwise.window.strides[0]
    wide_line = channels * block.expansion.shape[2] if block.expansion else 0
    room = min(ROOM_BYTES, 2 * target.block_bytes) - (3 - stride) * wide_line
    return room // (stride * wide_line + channels * width)


def block_launch(block: ByteBlock, input_shape: Shape, target: Target, batch_size: int) -> Launch:
    width, expansion = tiles.cpu_lanes(target), block.expansion
    # Projections are narrow, and one tile for all blocks makes one program.
    tile = tiles.cpu_tile(replace(target, tuned_tile=""), 2 * width)
    files = ("depthwise_3x3_cpu.cl", "pointwise_cpu.cl", "block_cpu.cl")

    def stage(layer: ByteConvolution, inputs: int, outputs: int) -> tuple[Argument, ...]:
        panel = tile.vectors * width
        return (
            weights.cpu_panels(layer.weights[None, :, :, 0, 0].copy(), panel),
            weights.scales(layer, layer.bias, 1, panel, width),
            by_value(inputs, outputs) + rescaling_argument(layer),
        )

    channels, height = block.depthwise.groups, block.shape[1]
    arguments = (
        *map(Tensor, (block.inputs[0], block.inputs[-1], block.output)),
        *stage(expansion or block, input_shape[0], channels if expansion else 0),
        *stage(block, channels, block.shape[0]),
        *depthwise_3x3_arguments(block.depthwise, (channels, *input_shape[1:]), target),
    )
    for_cores = min(ceil_div(target.compute_units, batch_size), height // FEWEST_BAND_LINES)
    bands = max(ceil_div(height, _band_lines(block, target)), for_cores)
    program = product_program(target, tile, *files, ROOM=ROOM_BYTES)
    return Launch(program, "byte_block", arguments, (1, 1), lambda images: (bands, images))
