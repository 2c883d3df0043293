"""Which method computes a convolution, and its launches.

The method depends on the layer and the kind of device alone, never on the batch size, so that a
run gives the same bits with any amount of memory.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gatewright.kernels.network.graph import (
    Convolution,
    Layer,
    Network,
    Shape,
    Window,
    is_depthwise,
)
from gatewright.kernels.network.opencl.excitation import GatedConvolution, SqueezedDepthwise
from gatewright.kernels.network.opencl.expansion import ExpandedDepthwise, expansion_launch
from gatewright.kernels.network.opencl.half.products import half_launch
from gatewright.kernels.network.opencl.half.storage import HALF_BYTES
from gatewright.kernels.network.opencl.launches import (
    ALIGNMENT,
    FLOAT_BYTES,
    Launch,
    Rows,
    Scratch,
    Tensor,
    activating_program,
    activation_argument,
    by_value,
    window_argument,
)
from gatewright.kernels.network.opencl.products import (
    Map,
    Product,
    product_launches,
    tensor_core_launch,
)
from gatewright.kernels.network.opencl.tiles import DEPTHWISE_STRIP, ceil_div, lanes, round_up
from gatewright.kernels.network.opencl.warp_tiles import uses_tensor_cores
from gatewright.kernels.network.opencl.weights import (
    group_matrices,
    groups_to_merge,
    winograd_matrices,
)
from gatewright.kernels.target import Target

WINOGRAD_POINTS = 36
WINOGRAD_TILE = 4
# With fewer channels, the transforms cost more than the multiplications they save.
WINOGRAD_LEAST_CHANNELS = 32
# Floats between the matrices of two points, which would otherwise compete for the same cache sets.
POINT_GAP = 32
# The widths and strides that are worth a program of their own.
USUAL_DEPTHWISE_WINDOWS = ((1, 1), (3, 1), (3, 2), (5, 1), (5, 2), (7, 1))


def convolution_launches(
    layer: Convolution, network: Network, target: Target, batch_size: int
) -> Iterator[Launch]:
    input_shape, by_channel = network.shapes[layer.inputs[0]], None
    if isinstance(layer, SqueezedDepthwise | GatedConvolution):
        layer, by_channel = replace(layer, inputs=layer.inputs[:-1]), Tensor(layer.inputs[-1])
    if isinstance(layer, ExpandedDepthwise):
        yield expansion_launch(layer, input_shape, target)
    elif is_depthwise(layer):
        yield _depthwise(layer, input_shape, target, by_channel)
    elif multiplies_halves(layer, network):
        product = _direct_product(layer, input_shape, target)
        yield half_launch(product, network.halves, target, batch_size)
    elif uses_winograd(layer, target):
        yield from _winograd(layer, input_shape, target, batch_size)
    else:
        product = replace(_direct_product(layer, input_shape, target), gate=by_channel)
        if uses_tensor_cores(layer, target):
            yield tensor_core_launch(product, target, batch_size)
        else:
            yield from product_launches(product, target, batch_size)


def multiplies_halves(layer: Layer, network: Network) -> bool:
    is_product = isinstance(layer, Convolution) and not is_depthwise(layer)
    return is_product and network.precision == "float16"


def uses_winograd(layer: Convolution, target: Target) -> bool:
    window, channels = layer.window, layer.weights.shape[:2]
    multiplications = WINOGRAD_POINTS * _tile_count(layer)
    return (
        (window.size, window.strides, window.dilations, layer.groups) == ((3, 3), (1, 1), (1, 1), 1)
        and all(count >= WINOGRAD_LEAST_CHANNELS for count in channels)
        and all(count % lanes(target) == 0 for count in channels)
        and 2 * multiplications <= 9 * layer.shape[1] * layer.shape[2]
    )


def convolution_scratch_bytes(layer: Convolution, network: Network, target: Target) -> int:
    """For each image."""
    if multiplies_halves(layer, network) or not uses_winograd(layer, target):
        return 0
    return sum(scratch.size for scratch in _winograd_scratch(layer))


def convolution_weight_bytes(layer: Convolution, network: Network, target: Target) -> int:
    """What the device holds for the layer, but for padding."""
    if multiplies_halves(layer, network):
        return HALF_BYTES * layer.weights.size * groups_to_merge(layer, target)
    if isinstance(layer, ExpandedDepthwise):
        return layer.weights.nbytes + layer.expansion.weights.nbytes
    if uses_winograd(layer, target):
        return layer.weights.nbytes * WINOGRAD_POINTS // 9
    return layer.weights.nbytes * (1 if is_depthwise(layer) else groups_to_merge(layer, target))


def _direct_product(layer: Convolution, input_shape: Shape, target: Target) -> Product:
    matrices = group_matrices(layer.weights, layer.groups, groups_to_merge(layer, target))
    groups = len(matrices)
    return Product(
        Map(Tensor(layer.inputs[0]), input_shape, input_shape[0] // groups),
        Map(Tensor(layer.output), layer.shape, layer.shape[0] // groups),
        matrices,
        layer.bias.reshape(groups, -1),
        layer.window,
        layer.activation,
        Tensor(layer.inputs[1]) if len(layer.inputs) > 1 else None,
    )


def _depthwise(
    layer: Convolution, input_shape: Shape, target: Target, means: Tensor | None
) -> Launch:
    window, (channels, height, width) = layer.window, layer.shape
    strips = (channels, height, ceil_div(width, DEPTHWISE_STRIP))
    by_strips = replace(window, strides=(window.strides[0], window.strides[1] * DEPTHWISE_STRIP))
    across = (window.size[1], window.strides[1])
    is_usual = across in USUAL_DEPTHWISE_WINDOWS and window.dilations[1] == 1
    has_whole_vectors = channels % lanes(target) == 0 or (
        channels > lanes(target) and not target.is_gpu
    )
    size, stride = across if is_usual and has_whole_vectors else (0, 0)
    constants = {"STRIP": DEPTHWISE_STRIP, "SIZE_X": size, "STRIDE_X": stride}
    program = activating_program(target, layer.activation, "depthwise.cl", **constants)
    rows = Rows.of_pixels(target, strips)
    return rows.launch(
        program,
        "depthwise",
        Tensor(layer.inputs[0]),
        layer.weights[:, 0].transpose(1, 2, 0),
        layer.bias,
        Tensor(layer.inputs[-1]),
        Tensor(layer.output),
        means or Tensor(layer.output),
        rows.argument,
        window_argument(by_strips, input_shape, strips),
        by_value(width),
        by_value(strips[2] / width if means else 0.0),
        by_value(len(layer.inputs) > 1),
        activation_argument(layer.activation),
    )


def _winograd(
    layer: Convolution, input_shape: Shape, target: Target, batch_size: int
) -> Iterator[Launch]:
    program = activating_program(target, layer.activation, "winograd.cl")
    tiles, grid = _tile_count(layer), _tile_grid(layer)
    strides = (WINOGRAD_TILE, WINOGRAD_TILE)
    spread, products = (
        Map(scratch, (channels, *grid), batch_size * tiles * channels + POINT_GAP)
        for scratch, channels in zip(
            _winograd_scratch(layer), (input_shape[0], layer.shape[0]), strict=True
        )
    )

    rows = Rows.of_pixels(target, spread.shape)
    yield rows.launch(
        program,
        "spread_tiles",
        Tensor(layer.inputs[0]),
        spread.values,
        rows.argument,
        window_argument(Window((6, 6), strides, layer.window.pads), input_shape, spread.shape),
        by_value(spread.group_step),
    )

    no_bias = np.zeros((WINOGRAD_POINTS, layer.shape[0]), np.float32)
    product = Product(spread, products, winograd_matrices(layer.weights), no_bias)
    yield from product_launches(product, target, batch_size)

    rows = Rows.of_pixels(target, products.shape)
    yield rows.launch(
        program,
        "collect_tiles",
        products.values,
        layer.bias,
        Tensor(layer.inputs[-1]),
        Tensor(layer.output),
        rows.argument,
        window_argument(Window(strides, strides), layer.shape, products.shape),
        by_value(products.group_step),
        by_value(len(layer.inputs) > 1),
        activation_argument(layer.activation),
    )


def _winograd_scratch(layer: Convolution) -> tuple[Scratch, Scratch]:
    """For the spread input, and for the products."""
    products, spread = (
        round_up(
            WINOGRAD_POINTS * (_tile_count(layer) * channels + POINT_GAP) * FLOAT_BYTES, ALIGNMENT
        )
        for channels in layer.weights.shape[:2]
    )
    return Scratch(layer.output, 0, spread), Scratch(layer.output, spread, products)


def _tile_grid(layer: Convolution) -> tuple[int, int]:
    return ceil_div(layer.shape[1], WINOGRAD_TILE), ceil_div(layer.shape[2], WINOGRAD_TILE)


def _tile_count(layer: Convolution) -> int:
    down, across = _tile_grid(layer)
    return down * across
