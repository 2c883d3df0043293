"""Checks of the 8-bit kernels, on the float32 checks' networks. No error is allowed."""

import functools
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace

import numpy as np

from gatewright.accel.devices import Device
from gatewright.accel.network.check import byte_case
from gatewright.accel.network.engine import open_network
from gatewright.accel.opencl import Runtime
from gatewright.accel.verify.check import Check, Measurement, measured_against
from gatewright.accel.verify.networks import (
    FEATURE_MAP,
    IMAGES,
    INPUT,
    MEMORY_BYTES,
    PADDED_3X3,
    RECIPES,
    STRIDED_3X3,
    Recipe,
)
from gatewright.kernels.network.builder import NetworkBuilder
from gatewright.kernels.network.graph import (
    Activation,
    ByteConvolution,
    Floats,
    Layer,
    Network,
    Requantization,
    Shape,
    Window,
)
from gatewright.kernels.network.quantization.in_numpy import quantize_in_numpy
from gatewright.kernels.network.reference import run_network

# Alone in a network, these are left in float32.
FLOAT_ONLY = ("concat, gather, transpose", "softmax")


def _moves(net: NetworkBuilder) -> str:
    total = net.combine("add", net.pool(INPUT, "max", PADDED_3X3), INPUT)
    joined = net.concat([total, net.gather(total, 0, [5, -1, 2], fill=0.5)], 0)
    return net.pool(net.transpose(joined, (2, 0, 1)), "max", PADDED_3X3)


def _depthwise_chain(net: NetworkBuilder) -> str:
    """A last layer gives floats, so only those before it reach a CPU's own 3 x 3 kernel."""
    random, channels, last = np.random.default_rng(0), FEATURE_MAP[0], INPUT
    for window in (STRIDED_3X3, PADDED_3X3, PADDED_3X3):
        weights = random.normal(size=(channels, 1, *window.size))
        last = net.convolve(last, weights, random.normal(size=channels), window, channels)
    return last


def _after_relu(net: NetworkBuilder) -> str:
    """Most of its bytes are small, and a CPU without VNNI multiplies those another way."""
    random, channels = np.random.default_rng(0), FEATURE_MAP[0]
    weights, bias = random.normal(size=(channels, channels, 1, 1)), random.normal(size=channels)
    return net.convolve(net.activate(INPUT, Activation("relu")), weights, bias, Window(), 1)


BYTE_RECIPES: tuple[tuple[str, Shape, Recipe], ...] = (
    *(recipe for recipe in RECIPES if recipe[0] not in FLOAT_ONLY),
    ("add, concat, gather, transpose", FEATURE_MAP, _moves),
    ("depthwise chain", FEATURE_MAP, _depthwise_chain),
    ("convolution after ReLU", FEATURE_MAP, _after_relu),
)


def byte_checks(device: Device, runtime: Runtime | None) -> Iterator[Check]:
    def check(name: str, case: str, make: Callable[[], tuple[Network, Floats]]) -> Check:
        return Check(f"8-bit {name}", case, 0.0, lambda: _measure(device, runtime, *make()))

    for name, shape, recipe in BYTE_RECIPES:
        case = " x ".join(map(str, (IMAGES, *shape)))
        yield check(name, case, functools.partial(_quantized_case, shape, recipe))
    yield check("residual network", "quantised", byte_case)
    yield check("residual network", "PipeCNN's wrapping bias", _wrapping_case)


def _quantized_case(shape: Shape, recipe: Recipe) -> tuple[Network, Floats]:
    builder = NetworkBuilder(INPUT, shape)
    network = builder.finish(recipe(builder))
    images = np.random.default_rng(0).standard_normal((IMAGES, *shape), np.float32)
    return quantize_in_numpy(network, images), images


def _wrapping_case() -> tuple[Network, Floats]:
    def wrapping(layer: Layer) -> Layer:
        if isinstance(layer, ByteConvolution) and isinstance(layer.rescaling, Requantization):
            bias = np.linspace(-128, 127, len(layer.bias), dtype=np.int32)
            return replace(layer, rescaling=replace(layer.rescaling, wrapping_bias=bias))
        return layer

    network, images = byte_case()
    return replace(network, layers=tuple(map(wrapping, network.layers))), images


def _measure(
    device: Device, runtime: Runtime | None, network: Network, images: Floats
) -> Measurement:
    with closing(open_network(network, device, runtime, memory_bytes=MEMORY_BYTES)) as engine:
        return measured_against(run_network(network, images), lambda: engine.run(images))
