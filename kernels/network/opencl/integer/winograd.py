"""Which 8-bit convolutions winograd_avx.cl takes, and its launch."""

import math

import numpy as np

from gatewright.kernels.network.graph import ByteConvolution, Shape, Window
from gatewright.kernels.network.opencl.integer import tiles, weights
from gatewright.kernels.network.opencl.integer.programs import rescaling_argument, tile_program
from gatewright.kernels.network.opencl.launches import Launch, Tensor, by_value, window_argument
from gatewright.kernels.network.opencl.tiles import ceil_div, round_up
from gatewright.kernels.target import Target

POINTS = 16
BLOCK_SQUARES = 32
SMALLEST_CHUNK, LARGEST_CHUNK = 32, 64
# Four times a sum over this many channels fits in 32 bits, whatever the weights and inputs.
MOST_INPUTS = 2**31 // (4 * 9 * 128 * 255)


def uses_winograd(layer: ByteConvolution, target: Target) -> bool:
    window, (outputs, inputs, *_) = layer.window, layer.weights.shape
    # A product of shorts takes a third longer than one of bytes, and the transforms add to that.
    saves_time = 3 * POINTS * math.prod(_grid(layer)[1:]) <= 2 * 9 * math.prod(layer.shape[1:])
    return (
        tiles.is_plain_avx(target)
        and (window.size, window.strides, window.dilations) == ((3, 3), (1, 1), (1, 1))
        and layer.groups == 1
        and inputs % SMALLEST_CHUNK == outputs % tiles.cpu_lanes(target) == 0
        and inputs <= MOST_INPUTS
        and saves_time
    )


def winograd_weight_bytes(layer: ByteConvolution) -> int:
    return layer.weights.size // 9 * POINTS * np.dtype(np.int16).itemsize


def winograd_launch(layer: ByteConvolution, input_shape: Shape, target: Target) -> Launch:
    outputs, inputs = layer.weights.shape[:2]
    tile, width, grid = tiles.cpu_tile(target, outputs), tiles.cpu_lanes(target), _grid(layer)
    block, chunk = round_up(BLOCK_SQUARES, tile.pixels), math.gcd(inputs, LARGEST_CHUNK)
    program = tile_program(target, tile, "winograd_avx.cl", BLOCK=block, CHUNK=chunk)
    panels = weights.winograd_panels(layer.weights, tile.vectors * width, chunk)
    arguments = (
        Tensor(layer.inputs[0]),
        panels,
        weights.scales(layer, layer.bias, 1, tile.vectors * width, width),
        Tensor(layer.inputs[-1]),
        Tensor(layer.output),
        window_argument(Window((4, 4), (2, 2), layer.window.pads), input_shape, grid),
        window_argument(Window((2, 2), (2, 2)), layer.shape, grid),
        by_value(inputs),
        by_value(outputs),
        rescaling_argument(layer),
        np.full(chunk, layer.padding, np.uint8),
    )
    count, per_image = len(panels), math.prod(grid[1:])

    def items(images: int) -> tuple[int, ...]:
        return count, ceil_div(images * per_image, block)

    return Launch(program, "byte_winograd", arguments, (1, 1), items)


def _grid(layer: ByteConvolution) -> Shape:
    """The output's shape, in squares."""
    channels, height, width = layer.shape
    return channels, ceil_div(height, 2), ceil_div(width, 2)
