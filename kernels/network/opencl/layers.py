"""The launches that compute each layer, and the memory they need beside the tensors."""

import math
from collections.abc import Iterator
from typing import get_args

import numpy as np

from gatewright.kernels.network.graph import (
    IDENTITY,
    Activate,
    Activation,
    Attention,
    BatchedProduct,
    ByteLayer,
    Concat,
    Convolution,
    Elementwise,
    Gather,
    GroupNorm,
    Layer,
    LayerNorm,
    LocalResponseNorm,
    Network,
    Operation,
    Pooling,
    Reduce,
    Resample,
    Reshape,
    Shape,
    Softmax,
    TopK,
    Transpose,
    Window,
)
from gatewright.kernels.network.opencl import layout, norms
from gatewright.kernels.network.opencl.attention import attention_launch, batched_product_launch
from gatewright.kernels.network.opencl.convolutions import (
    convolution_launches,
    convolution_scratch_bytes,
    convolution_weight_bytes,
)
from gatewright.kernels.network.opencl.excitation import StripMeans
from gatewright.kernels.network.opencl.half.repacking import Repacked, repacking_launch
from gatewright.kernels.network.opencl.integer import layers as byte_layers
from gatewright.kernels.network.opencl.launches import (
    ACTIVATION_NUMBERS,
    FLOAT_BYTES,
    Argument,
    Launch,
    Rows,
    Scratch,
    Tensor,
    activation_argument,
    by_value,
    operand_arguments,
    program,
    window_argument,
)
from gatewright.kernels.network.opencl.moves import rearrangement
from gatewright.kernels.target import Target

OPERATION_NUMBERS = {name.upper(): number for number, name in enumerate(get_args(Operation))}
# A larger global pool goes line by line first, which gives a device more to do at once.
MOST_CELLS_IN_ONE_PASS = 256


def layer_launches(
    layer: Layer, network: Network, target: Target, batch_size: int
) -> Iterator[Launch]:
    if byte_layers.is_on_bytes(layer, network):
        yield from byte_layers.layer_launches(layer, network, target, batch_size)
        return
    input_shape = network.shapes[layer.inputs[0]]
    match layer:
        case Convolution():
            yield from convolution_launches(layer, network, target, batch_size)
        case StripMeans():
            return
        case Pooling():
            yield from _pooling(layer, input_shape, target)
        case LocalResponseNorm():
            yield _response_norm(layer, target)
        case Elementwise():
            yield _elementwise(layer, network, target)
        case Repacked():
            yield repacking_launch(layer, network, target)
        case Activate():
            rows = Rows.of_pixels(target, layer.shape)
            yield _place_rows(layer.inputs[0], layer.output, rows, rows.length, 0, layer.activation)
        case Concat():
            yield from _concat(layer, network, target)
        case Reshape() | Transpose() | Gather():
            table = layout.sources(layer, input_shape)
            fill = layer.fill if isinstance(layer, Gather) else 0.0
            source, result = Tensor(layer.inputs[0]), Tensor(layer.output)
            yield rearrangement(target, source, result, table, math.prod(input_shape), fill)
        case Softmax() if norms.suits_teams(layer):
            yield norms.softmax_launch(layer, target)
        case Reduce() | Softmax() | TopK():
            yield _along_axis(layer, input_shape, target)
        case Resample():
            yield _resampling(layer, input_shape, target)
        case LayerNorm():
            yield norms.layer_norm_launch(layer, target)
        case GroupNorm():
            yield from norms.group_norm_launches(layer, target)
        case BatchedProduct():
            yield batched_product_launch(layer, network, target)
        case Attention():
            yield attention_launch(layer, network, target)
        case _:
            raise TypeError(f"{type(layer).__name__} has no float32 kernel")


def is_free(layer: Layer, network: Network) -> bool:
    """Whether the layer's output is, on the device, the very bytes of its input."""
    if not isinstance(layer, Reshape | Transpose):
        return False
    input_shape = network.shapes[layer.inputs[0]]
    return layout.moves_nothing(layout.sources(layer, input_shape), input_shape)


def scratch_bytes(layer: Layer, network: Network, target: Target) -> int:
    """For each image, while the layer runs."""
    if byte_layers.is_on_bytes(layer, network):
        return byte_layers.scratch_bytes(layer, network.shapes[layer.inputs[0]], target)
    if isinstance(layer, Convolution):
        return convolution_scratch_bytes(layer, network, target)
    if isinstance(layer, Pooling) and _pools_lines_first(layer, network.shapes[layer.inputs[0]]):
        return _pooled_lines(layer).size
    if isinstance(layer, GroupNorm):
        return sum(scratch.size for scratch in norms.group_norm_scratch(layer))
    return 0


def weight_bytes(layer: Layer, network: Network, target: Target) -> int:
    """About what the device holds for the layer, whatever the batch size."""
    if isinstance(layer, ByteLayer):
        return byte_layers.weight_bytes(layer, target)
    match layer:
        case Convolution():
            return convolution_weight_bytes(layer, network, target)
        case Reshape() | Transpose() | Gather():
            return FLOAT_BYTES * math.prod(layer.shape)
    constants = network.constants
    return sum(constants[name].nbytes for name in layer.inputs if name in constants)


def _pooling(layer: Pooling, input_shape: Shape, target: Target) -> Iterator[Launch]:
    def launch(
        source: Argument, before: Shape, window: Window, to: Argument, after: Shape
    ) -> Launch:
        rows = Rows.of_pixels(target, after)
        return rows.launch(
            program(target, "pooling.cl"),
            "pool",
            source,
            to,
            rows.argument,
            window_argument(window, before, after),
            by_value(layer.kind == "mean"),
            by_value(layer.count_padding),
        )

    source, result = Tensor(layer.inputs[0]), Tensor(layer.output)
    if _pools_lines_first(layer, input_shape):
        channels, height, width = input_shape
        lines, lines_shape = _pooled_lines(layer), (channels, height, 1)
        yield launch(source, input_shape, Window((1, width)), lines, lines_shape)
        yield launch(lines, lines_shape, Window((height, 1)), result, layer.shape)
    else:
        yield launch(source, input_shape, layer.window, result, layer.shape)


def _pools_lines_first(layer: Pooling, input_shape: Shape) -> bool:
    window = layer.window
    is_global = window.size == input_shape[1:] and not any(window.pads)
    is_large = math.prod(window.size) > MOST_CELLS_IN_ONE_PASS
    return is_global and is_large and window.dilations == (1, 1)


def _pooled_lines(layer: Pooling) -> Scratch:
    return Scratch(layer.output, 0, FLOAT_BYTES * layer.shape[0] * layer.window.size[0])


def _response_norm(layer: LocalResponseNorm, target: Target) -> Launch:
    rows = Rows.of_pixels(target, layer.shape)
    numbers = (layer.alpha / layer.size, layer.beta, layer.bias)
    return rows.launch(
        program(target, "response_norm.cl"),
        "response_norm",
        Tensor(layer.inputs[0]),
        Tensor(layer.output),
        rows.argument,
        by_value(layer.size),
        *(by_value(float(number)) for number in numbers),
    )


def _elementwise(layer: Elementwise, network: Network, target: Target) -> Launch:
    rows = Rows.of_pixels(target, layer.shape)
    values: list[Argument] = []
    operands, starts = [], []
    for name in layer.inputs:
        shape, constant = network.shapes[name], network.constants.get(name)
        values += operand_arguments(name, network)
        operands.append(by_value(math.prod(shape) if constant is None else 0, shape[0] == 1))
        starts.append(np.broadcast_to(layout.places(shape)[0], layer.shape[1:]).ravel())
    return rows.launch(
        _elementwise_program(target),
        "combine",
        *values,
        np.stack(starts, axis=1),
        Tensor(layer.output),
        rows.argument,
        *operands,
        by_value(OPERATION_NUMBERS[layer.operation.upper()]),
        activation_argument(layer.activation),
    )


def _concat(layer: Concat, network: Network, target: Target) -> Iterator[Launch]:
    before, joined, after = layout.around_axis(layer.shape, layer.axis)
    start = 0
    for name in layer.inputs:
        rows = Rows(target, before, network.shapes[name][layer.axis] * after)
        yield _place_rows(name, layer.output, rows, joined * after, start, IDENTITY)
        start += rows.length


def _place_rows(
    source: str, result: str, rows: Rows, length: int, start: int, activation: Activation
) -> Launch:
    return rows.launch(
        _elementwise_program(rows.target),
        "place_rows",
        Tensor(source),
        Tensor(result),
        rows.argument,
        by_value(length),
        by_value(start),
        activation_argument(activation),
    )


def _elementwise_program(target: Target) -> str:
    """One program for every operation and activation: these kernels wait on memory anyway."""
    constants = ACTIVATION_NUMBERS | OPERATION_NUMBERS
    return program(
        target, "activations.cl", "elementwise.cl", ACTIVATION="activation.kind", **constants
    )


def _along_axis(layer: Reduce | Softmax | TopK, input_shape: Shape, target: Target) -> Launch:
    before, length, after = layout.around_axis(input_shape, layer.axis)
    if isinstance(layer, Softmax):
        kernel, options = "softmax", [by_value(layer.log)]
    elif isinstance(layer, TopK):
        settings = (layer.shape[layer.axis], layer.largest, layer.positions, layer.last_wins)
        kernel, options = "top_k", [by_value(*settings)]
    else:
        divisor = float(length if layer.kind == "mean" else 1)
        kernel, options = "reduce", [by_value(layer.kind == "max"), by_value(divisor)]
    return Rows(target, before * after, 1).launch(
        program(target, "reductions.cl"),
        kernel,
        Tensor(layer.inputs[0]),
        Tensor(layer.output),
        by_value(before * after, length, after),
        *options,
    )


def _resampling(layer: Resample, input_shape: Shape, target: Target) -> Launch:
    before, length, after = layout.around_axis(input_shape, layer.axis)
    positions, taps = layer.indices.shape
    rows = Rows(target, before * positions, after)
    return rows.launch(
        program(target, "resample.cl"),
        "resample",
        Tensor(layer.inputs[0]),
        layer.indices,
        layer.weights,
        Tensor(layer.output),
        rows.argument,
        *map(by_value, (length, positions, taps)),
    )
