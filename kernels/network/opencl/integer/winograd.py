"""Which 8-bit convolutions winograd_avx.cl takes, and its launch."""

import math
from dataclasses import replace

import numpy as np

from gatewright.kernels.network.graph import ByteConvolution, Shape, Window
from gatewright.kernels.network.opencl.integer import tiles, weights
from gatewright.kernels.network.opencl.integer.programs import rescaling_argument, tile_program
from gatewright.kernels.network.opencl.launches import Launch, Tensor, by_value, window_argument
from gatewright.kernels.network.opencl.tiles import ceil_div, round_up
from gatewright.kernels.target import Target

POINTS = 36
SIDE = 4
SPAN = 64
BLOCK_SQUARES = 24
SMALLEST_CHUNK, LARGEST_CHUNK = 32, 128
SUM_LIMIT = 2**25
# With fewer in an image, VNNI would wait for the weights, which take 8 times the memory.
FEWEST_VNNI_SQUARES = 9


def uses_winograd(layer: ByteConvolution, target: Target) -> bool:
    window, (outputs, inputs, *_) = layer.window, layer.weights.shape
    squares = math.prod(_grid(layer)[1:])
    # What a product of shorts takes beside one of bytes, with its share of the transforms.
    cost = 2.5 if target.has_vnni else 1.7
    return (
        not target.is_gpu
        and target.assembly_lanes > 0
        and (window.size, window.strides, window.dilations) == ((3, 3), (1, 1), (1, 1))
        and layer.groups == 1
        and inputs % SMALLEST_CHUNK == outputs % tiles.cpu_lanes(target) == 0
        and cost * POINTS * squares <= 9 * math.prod(layer.shape[1:])
        and (squares >= FEWEST_VNNI_SQUARES or not target.has_vnni)
        and _largest_sum(layer) < SUM_LIMIT
    )


def _largest_sum(layer: ByteConvolution) -> int:
    """In size, without the bias: the inputs are 255 under the weights of one sign, and else 0."""
    filters = layer.weights.reshape(len(layer.weights), -1)
    positive = filters.clip(min=0).sum(axis=1)
    return 255 * int(np.maximum(positive, positive - filters.sum(axis=1)).max())


def winograd_weight_bytes(layer: ByteConvolution) -> int:
    return layer.weights.size // 9 * POINTS * np.dtype(np.int16).itemsize


def winograd_launch(layer: ByteConvolution, input_shape: Shape, target: Target) -> Launch:
    outputs, inputs = layer.weights.shape[:2]
    # Only the usual tiles divide a span.
    tile = tiles.cpu_tile(replace(target, tuned_tile=""), outputs)
    width, grid = tiles.cpu_lanes(target), _grid(layer)
    block, chunk = round_up(BLOCK_SQUARES, tile.pixels), math.gcd(inputs, LARGEST_CHUNK)
    sizes = {"SPAN": SPAN, "BLOCK": block, "LARGEST_CHUNK": LARGEST_CHUNK}
    program = tile_program(target, tile, "winograd_avx.cl", **sizes)
    panels = weights.winograd_panels(layer.weights, SPAN, tile.vectors * width, chunk)
    arguments = (
        Tensor(layer.inputs[0]),
        panels,
        weights.scales(layer, layer.bias, 1, SPAN, width),
        Tensor(layer.inputs[-1]),
        Tensor(layer.output),
        window_argument(Window((6, 6), (SIDE, SIDE), layer.window.pads), input_shape, grid),
        window_argument(Window((SIDE, SIDE), (SIDE, SIDE)), layer.shape, grid),
        by_value(inputs),
        by_value(outputs),
        by_value(chunk),
        rescaling_argument(layer),
        np.full(chunk, layer.padding, np.uint8),
    )
    count, per_image = len(panels), math.prod(grid[1:])

    def items(images: int) -> tuple[int, ...]:
        return ceil_div(images * per_image, block), count

    return Launch(program, "byte_winograd", arguments, (1, 1), items)


def _grid(layer: ByteConvolution) -> Shape:
    """The output's shape, in squares."""
    channels, height, width = layer.shape
    return channels, ceil_div(height, SIDE), ceil_div(width, SIDE)
