"""The launches of each layer that reads or writes bytes, and the memory that they need."""

import math
from collections.abc import Iterator
from typing import TypeGuard, assert_never

import numpy as np

from gatewright.kernels.network import graph
from gatewright.kernels.network.graph import Layer, Network, Shape
from gatewright.kernels.network.opencl import layout
from gatewright.kernels.network.opencl.integer import blocks, convolutions
from gatewright.kernels.network.opencl.integer.programs import (
    lines_program,
    narrowing_argument,
    simple_program,
)
from gatewright.kernels.network.opencl.launches import (
    Argument,
    Launch,
    Rows,
    Tensor,
    by_value,
    window_argument,
)
from gatewright.kernels.target import Target

Move = graph.Reshape | graph.Transpose | graph.Gather
OnBytes = graph.ByteLayer | Move | graph.Concat | graph.Pooling


def is_on_bytes(layer: Layer, network: Network) -> TypeGuard[OnBytes]:
    return isinstance(layer, graph.ByteLayer) or layer.output in network.encodings


def layer_launches(
    layer: OnBytes, network: Network, target: Target, batch_size: int
) -> Iterator[Launch]:
    input_shape = network.shapes[layer.inputs[0]]
    pixels, images = Rows.of_pixels(target, layer.shape), Rows(target, 1, math.prod(layer.shape))

    def launch(rows: Rows, kernel: str, *arguments: Argument) -> Launch:
        ends = (Tensor(layer.inputs[0]), Tensor(layer.output))
        return rows.launch(simple_program(target), kernel, *ends, rows.argument, *arguments)

    match layer:
        case blocks.ByteBlock():
            yield blocks.block_launch(layer, input_shape, target, batch_size)
        case graph.ByteConvolution():
            yield from convolutions.convolution_launches(layer, input_shape, target, batch_size)
        case graph.Quantize():
            yield launch(images, "quantize", by_value(float(layer.factor)), by_value(layer.zero))
        case graph.Dequantize():
            yield launch(images, "dequantize", by_value(float(layer.scale)), by_value(layer.zero))
        case graph.Pooling() if not target.is_gpu:
            yield _max_on_cpu(layer, input_shape, target)
        case graph.Pooling():
            window = window_argument(layer.window, input_shape, layer.shape)
            yield launch(pixels, "byte_max", window)
        case graph.ByteMean():
            window = window_argument(layer.window, input_shape, layer.shape)
            rule = (by_value(layer.zero), narrowing_argument(layer.narrowing))
            yield launch(pixels, "byte_mean", window, layer.multipliers, *rule)
        case graph.ByteResponseNorm():
            numbers = map(by_value, (layer.size, layer.zero, layer.shift, layer.output_zero))
            yield launch(pixels, "byte_response_norm", layer.factors, *numbers)
        case graph.ByteLookup():
            rows, step = (pixels, layer.tables.shape[1]) if len(layer.tables) > 1 else (images, 0)
            yield launch(rows, "byte_lookup", layer.tables, by_value(step))
        case graph.ByteElementwise():
            yield _combine(layer, network, pixels)
        case graph.Concat():
            yield from _concat(layer, network, target)
        case graph.Reshape() | graph.Transpose() | graph.Gather():
            fill = int(layer.fill) if isinstance(layer, graph.Gather) else 0
            numbers = map(by_value, (math.prod(input_shape), fill))
            yield launch(images, "byte_rearrange", layout.sources(layer, input_shape), *numbers)
        case _:
            assert_never(layer)


def scratch_bytes(layer: OnBytes, input_shape: Shape, target: Target) -> int:
    """For each image, while the layer runs."""
    if isinstance(layer, graph.ByteConvolution):
        return convolutions.convolution_scratch_bytes(layer, input_shape, target)
    return 0


def weight_bytes(layer: graph.ByteLayer, target: Target) -> int:
    """About what the device holds for the layer, whatever the batch size."""
    match layer:
        case blocks.ByteBlock():
            return layer.weight_bytes
        case graph.ByteConvolution():
            return convolutions.convolution_weight_bytes(layer, target)
        case graph.ByteLookup():
            return layer.tables.nbytes
        case graph.ByteResponseNorm():
            return layer.factors.nbytes
    return 0


def _max_on_cpu(layer: graph.Pooling, input_shape: Shape, target: Target) -> Launch:
    channels, lines, _ = layer.shape
    ends = (Tensor(layer.inputs[0]), Tensor(layer.output))
    sizes = (window_argument(layer.window, input_shape, layer.shape), by_value(channels))
    return Rows(target, lines, channels).launch(lines_program(target), "byte_max", *ends, *sizes)


def _combine(layer: graph.ByteElementwise, network: Network, rows: Rows) -> Launch:
    shapes = [network.shapes[name] for name in layer.inputs]
    starts = [np.broadcast_to(layout.places(shape)[0], layer.shape[1:]).ravel() for shape in shapes]
    *multipliers, product_multiplier = layer.multipliers
    return rows.launch(
        simple_program(rows.target),
        "byte_combine",
        *map(Tensor, layer.inputs),
        np.stack(starts, axis=1),
        Tensor(layer.output),
        rows.argument,
        *(
            by_value(math.prod(shape), shape[0] == 1, zero, multiplier)
            for shape, zero, multiplier in zip(shapes, layer.zeros, multipliers, strict=True)
        ),
        by_value(product_multiplier),
        narrowing_argument(layer.narrowing),
    )


def _concat(layer: graph.Concat, network: Network, target: Target) -> Iterator[Launch]:
    before, joined, after = layout.around_axis(layer.shape, layer.axis)
    start = 0
    for name in layer.inputs:
        rows = Rows(target, before, network.shapes[name][layer.axis] * after)
        ends, stretch = (Tensor(name), Tensor(layer.output)), map(by_value, (joined * after, start))
        yield rows.launch(simple_program(target), "byte_place_rows", *ends, rows.argument, *stretch)
        start += rows.length
