"""Checks of the network kernels: one small network for each."""

import functools
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import numpy as np
import numpy.typing as npt

from gatewright.accel.devices import Device
from gatewright.accel.network.check import TOLERANCE
from gatewright.accel.network.engine import PixelScaling, open_network
from gatewright.accel.opencl import Runtime
from gatewright.accel.verify.check import Check, Measurement, measured_against
from gatewright.kernels.network.builder import NetworkBuilder
from gatewright.kernels.network.graph import Activation, Shape, Window
from gatewright.kernels.network.reference import run_network

IMAGES = 5
MEMORY_BYTES = 256 << 20
INPUT = "image"
FEATURE_MAP = (64, 23, 24)
PADDED_3X3 = Window((3, 3), (1, 1), (1, 1, 1, 1))
STRIDED_3X3 = Window((3, 3), (2, 2), (1, 1, 1, 1))
SCALING = PixelScaling((0.01, 0.02, 0.03), (-1.0, -2.0, -4.0), (2, 1, 0))

Recipe = Callable[[NetworkBuilder], str]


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
    ("concat, gather, transpose", FEATURE_MAP, _rearrangement),
    ("reduce", FEATURE_MAP, lambda net: net.reduce(INPUT, "sum", 1)),
    ("softmax", (1000,), lambda net: net.softmax(INPUT, 0)),
)


def network_checks(device: Device, runtime: Runtime) -> Iterator[Check]:
    def check(name: str, shape: Shape, recipe: Recipe, scaling: PixelScaling | None) -> Check:
        measure = functools.partial(_measure, device, runtime, shape, recipe, scaling)
        return Check(name, " x ".join(map(str, (IMAGES, *shape))), TOLERANCE, measure)

    for name, shape, recipe in RECIPES:
        yield check(name, shape, recipe, None)
    yield check("pixel scaling", (3, 45, 47), lambda net: INPUT, SCALING)


def _measure(
    device: Device, runtime: Runtime, shape: Shape, recipe: Recipe, scaling: PixelScaling | None
) -> Measurement:
    builder = NetworkBuilder(INPUT, shape)
    network = builder.finish(recipe(builder))
    random = np.random.default_rng(0)
    given: npt.NDArray[Any]
    if scaling is None:
        given = random.standard_t(3, (IMAGES, *shape)).astype(np.float32)
        expected = run_network(network, given)
    else:
        given = random.integers(0, 256, (IMAGES, *shape[1:], shape[0]), np.uint8)
        expected = run_network(network, scaling.apply(given))
    engine = open_network(network, device, runtime, memory_bytes=MEMORY_BYTES, batch_size=IMAGES)
    with closing(engine):
        return measured_against(expected, lambda: engine.run(given, scaling))
