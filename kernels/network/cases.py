"""One small network for each kernel, for qualifying a device."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gatewright.kernels.network.builder import NetworkBuilder
from gatewright.kernels.network.composites import attend, multiply_matrices
from gatewright.kernels.network.graph import (
    IDENTITY,
    Activate,
    Activation,
    ByteConvolution,
    Layer,
    Network,
    Requantization,
    Shape,
    Window,
)
from gatewright.kernels.network.known_answer import SCALING, byte_case, float_case
from gatewright.kernels.network.opencl.half.storage import half_tensors
from gatewright.kernels.network.opencl.moves import PixelScaling
from gatewright.kernels.network.quantization.in_numpy import quantize_in_numpy

IMAGES = 5
INPUT = "image"
FEATURE_MAP = (64, 23, 24)
PADDED_3X3 = Window((3, 3), (1, 1), (1, 1, 1, 1))
STRIDED_3X3 = Window((3, 3), (2, 2), (1, 1, 1, 1))

Recipe = Callable[[NetworkBuilder], str]


class Case(NamedTuple):
    name: str
    network: Network
    images: NDArray[Any]
    scaling: PixelScaling | None = None
    batch_size: int | None = None


def float_cases() -> Iterator[Case]:
    random = np.random.default_rng(0)
    for name, shape, recipe in FLOAT_RECIPES:
        images = random.standard_t(3, (IMAGES, *shape)).astype(np.float32)
        yield Case(name, _built(shape, recipe), images, None, IMAGES)
    pixels = random.integers(0, 256, (IMAGES, 45, 47, 3), np.uint8)
    yield Case("pixel scaling", _built((3, 45, 47), lambda net: INPUT), pixels, SCALING, IMAGES)
    network, last = _built((45, 47, 3), lambda net: INPUT), replace(SCALING, channels_last=True)
    yield Case("pixel scaling, channels last", network, pixels, last, IMAGES)


def half_cases() -> Iterator[Case]:
    """Each kernel that takes halves, between a layer that writes them and one that reads them."""
    random = np.random.default_rng(0)
    for name, shape, recipe in FLOAT_RECIPES:
        net = NetworkBuilder("given", shape)
        net.shapes[INPUT] = shape
        middle = recipe(net)
        channels, *positions = net.shapes[middle]
        column = net.reshape(middle, (channels, math.prod(positions), 1))
        weights = random.normal(size=(24, channels, 1, 1))
        network = net.finish(net.convolve(column, weights, np.zeros(24), Window()))
        copy = Activate(inputs=("given",), output=INPUT, shape=shape, activation=IDENTITY)
        network = replace(network, layers=(copy, *network.layers)).in_precision("float16")
        if middle in half_tensors(network):
            yield Case(name, network, random.standard_normal((IMAGES, *shape), np.float32))
    network, pixels, scaling = float_case()
    yield Case("residual network", network.in_precision("float16"), pixels, scaling)


def byte_cases() -> Iterator[Case]:
    for name, shape, recipe in BYTE_RECIPES:
        images = np.random.default_rng(0).standard_normal((IMAGES, *shape), np.float32)
        yield Case(f"8-bit {name}", quantize_in_numpy(_built(shape, recipe), images), images)
    pixels = np.random.default_rng(0).integers(0, 256, (IMAGES, 45, 47, 3), np.uint8)
    stem = _built((3, 45, 47), _convolution(32, STRIDED_3X3))
    yield Case("8-bit pixels", quantize_in_numpy(stem, SCALING.apply(pixels)), pixels, SCALING)
    network, images = byte_case()
    yield Case("8-bit residual network", network, images)
    wrapping = replace(network, layers=tuple(map(_with_wrapping_bias, network.layers)))
    yield Case("8-bit residual network with PipeCNN's wrapping bias", wrapping, images)


def _built(shape: Shape, recipe: Recipe) -> Network:
    builder = NetworkBuilder(INPUT, shape)
    return builder.finish(recipe(builder))


def _with_wrapping_bias(layer: Layer) -> Layer:
    if isinstance(layer, ByteConvolution) and isinstance(layer.rescaling, Requantization):
        bias = np.linspace(-128, 127, len(layer.bias), dtype=np.int32)
        return replace(layer, rescaling=replace(layer.rescaling, wrapping_bias=bias))
    return layer


def _convolution(filters: int, window: Window, groups: int = 1) -> Recipe:
    def add(net: NetworkBuilder) -> str:
        random = np.random.default_rng(filters)
        weights = random.normal(size=(filters, net.shapes[INPUT][0] // groups, *window.size))
        return net.convolve(INPUT, weights, random.normal(size=filters), window, groups)

    return add


def _elementwise(net: NetworkBuilder) -> str:
    gate = net.activate(INPUT, Activation("sigmoid"))
    shift = net.constant(np.linspace(-1, 1, FEATURE_MAP[0]).reshape(-1, 1, 1))
    return net.combine("add", net.combine("multiply", INPUT, gate), shift)


def _rearrangement(net: NetworkBuilder) -> str:
    joined = net.concat([INPUT, net.gather(INPUT, 0, [5, -1, 2], fill=0.5)], 0)
    return net.reshape(net.transpose(joined, (2, 0, 1)), (24, 67 * 23))


def _moves(net: NetworkBuilder) -> str:
    total = net.combine("add", net.pool(INPUT, "max", PADDED_3X3), INPUT)
    joined = net.concat([total, net.gather(total, 0, [5, -1, 2], fill=0.5)], 0)
    return net.pool(net.transpose(joined, (2, 0, 1)), "max", PADDED_3X3)


def _chain(groups: int) -> Recipe:
    """A last layer gives floats, so only those before it reach a CPU's own ways to bytes."""

    def add(net: NetworkBuilder) -> str:
        random, channels, last = np.random.default_rng(0), FEATURE_MAP[0], INPUT
        for window in (STRIDED_3X3, PADDED_3X3, PADDED_3X3):
            weights = random.normal(size=(channels, channels // groups, *window.size))
            last = net.convolve(last, weights, random.normal(size=channels), window, groups)
        return last

    return add


def _after_relu(net: NetworkBuilder) -> str:
    """Most of its bytes are small, and a CPU without VNNI multiplies those another way."""
    random, channels = np.random.default_rng(0), FEATURE_MAP[0]
    weights, bias = random.normal(size=(channels, channels, 1, 1)), random.normal(size=channels)
    return net.convolve(net.activate(INPUT, Activation("relu")), weights, bias, Window(), 1)


def _norm(groups: int | None) -> Recipe:
    def add(net: NetworkBuilder) -> str:
        scale, shift = np.random.default_rng(0).normal(size=(2, FEATURE_MAP[0]))
        if groups is None:
            return net.layer_norm(INPUT, scale, shift, 1e-5)
        return net.group_norm(INPUT, groups, scale, shift, 1e-5)

    return add


def _gelus(net: NetworkBuilder) -> str:
    return net.concat([net.activate(INPUT, Activation(kind)) for kind in ("gelu", "gelu_tanh")], 0)


def _attention(net: NetworkBuilder) -> str:
    queries, keys, values = (net.gather(INPUT, 0, range(at, at + 128)) for at in (0, 128, 256))
    return attend(net, queries, keys, values, heads=2, scale=0.125)


def _excitation(net: NetworkBuilder) -> str:
    wide = _convolution(64, Window((5, 5), pads=(2, 2, 2, 2)), groups=64)(net)
    gated = net.combine("multiply", wide, net.pool_globally(wide, "mean"))
    return net.convolve(
        gated, np.random.default_rng(0).normal(size=(72, 64, 1, 1)), [0] * 72, Window()
    )


def _expansion(net: NetworkBuilder) -> str:
    random = np.random.default_rng(0)
    weights, bias = random.normal(size=(144, 1, 3, 3)), random.normal(size=144)
    return net.convolve(_convolution(144, Window())(net), weights, bias, PADDED_3X3, 144)


def _inverted_residual(net: NetworkBuilder) -> str:
    weights = np.random.default_rng(0).normal(size=(FEATURE_MAP[0], 144, 1, 1))
    projection = net.convolve(_expansion(net), weights, [0] * len(weights), Window())
    return net.pool(net.combine("add", projection, INPUT), "max", STRIDED_3X3)


def _resampling(net: NetworkBuilder) -> str:
    random = np.random.default_rng(0)
    return net.resample(INPUT, 2, random.integers(0, 24, (50, 4)), random.normal(size=(50, 4)))


def _ranking(net: NetworkBuilder) -> str:
    return net.concat([net.top_k(INPUT, 0, 5, positions=flag) for flag in (False, True)], 0)


RECIPES: tuple[tuple[str, Shape, Recipe], ...] = (
    ("convolution 7x7, stride 2", (3, 45, 47), _convolution(40, Window((7, 7), (2, 2), (3,) * 4))),
    ("convolution 3x3", FEATURE_MAP, _convolution(64, PADDED_3X3)),
    ("convolution 1x1", FEATURE_MAP, _convolution(100, Window())),
    ("grouped convolution", FEATURE_MAP, _convolution(48, STRIDED_3X3, groups=2)),
    ("depthwise convolution", FEATURE_MAP, _convolution(64, PADDED_3X3, groups=64)),
    ("fully connected", (1000, 1, 1), _convolution(100, Window())),
    ("max pooling", FEATURE_MAP, lambda net: net.pool(INPUT, "max", STRIDED_3X3)),
    ("mean pooling", FEATURE_MAP, lambda net: net.pool_globally(INPUT, "mean")),
    ("response norm", FEATURE_MAP, lambda net: net.normalize_locally(INPUT, 5, 0.1, 0.75, 1.0)),
    ("elementwise", FEATURE_MAP, _elementwise),
    ("reduce", FEATURE_MAP, lambda net: net.reduce(INPUT, "sum", 1)),
)
FLOAT_RECIPES: tuple[tuple[str, Shape, Recipe], ...] = (
    *RECIPES,
    ("concat, gather, transpose", FEATURE_MAP, _rearrangement),
    ("softmax", (1000,), lambda net: net.softmax(INPUT, 0)),
    ("softmax over channels", FEATURE_MAP, lambda net: net.softmax(INPUT, 0)),
    ("deep linear layer", (2100, 50, 1), _convolution(100, Window())),
    ("depthwise 7x7", FEATURE_MAP, _convolution(64, Window((7, 7), pads=(3, 3, 3, 3)), groups=64)),
    ("expansion and depthwise", FEATURE_MAP, _expansion),
    ("squeeze and excite", FEATURE_MAP, _excitation),
    ("layer norm", FEATURE_MAP, _norm(None)),
    ("group norm", FEATURE_MAP, _norm(8)),
    ("GELU", FEATURE_MAP, _gelus),
    ("attention", (384, 197, 1), _attention),
    ("batched product", (3, 50, 50), lambda net: multiply_matrices(net, INPUT, INPUT)),
    ("resampling", FEATURE_MAP, _resampling),
    ("top k", FEATURE_MAP, _ranking),
)
BYTE_RECIPES: tuple[tuple[str, Shape, Recipe], ...] = (
    *RECIPES,
    ("add, concat, gather, transpose", FEATURE_MAP, _moves),
    ("3x3 chain", FEATURE_MAP, _chain(groups=1)),
    ("depthwise chain", FEATURE_MAP, _chain(groups=FEATURE_MAP[0])),
    ("inverted residual block", FEATURE_MAP, _inverted_residual),
    ("convolution after ReLU", FEATURE_MAP, _after_relu),
    ("dilated convolution", (3, 45, 47), _convolution(40, Window((3, 3), dilations=(2, 2)))),
)
