"""A known-answer test, because some runtimes compute wrong numbers without any error."""

from contextlib import closing

import numpy as np

from gatewright.accel.devices import Device
from gatewright.accel.network.engine import PixelScaling, open_network
from gatewright.accel.opencl import Runtime
from gatewright.kernels.network.graph import (
    Activation,
    Convolution,
    Floats,
    Network,
    Pooling,
    Window,
)
from gatewright.kernels.network.quantization.in_numpy import quantize_in_numpy
from gatewright.kernels.network.reference import run_network
from gatewright.storage.errors import DeviceError

TOLERANCE = 1e-4
MEMORY_BYTES = 128 << 20
CHANNELS = 64
# Enough to fill the largest tile and to start another.
IMAGES = 33
BYTE_IMAGES = 5


def check_network_device(device: Device, runtime: Runtime | None) -> None:
    """Run a small residual network through the kernels that real ones use, against NumPy."""
    if device.kind == "reference":
        return
    random = np.random.default_rng(0)
    network = _small_network(random, CHANNELS)
    pixels = random.integers(0, 256, (IMAGES, 15, 13, 3), np.uint8)
    scaling = PixelScaling((0.01, 0.02, 0.03), (-1.0, -2.0, -4.0), (2, 1, 0))
    expected = run_network(network, scaling.apply(pixels))
    engine = open_network(network, device, runtime, memory_bytes=MEMORY_BYTES)
    try:
        computed = engine.run(pixels, scaling)
    finally:
        engine.close()
    error = np.linalg.norm(computed.astype(np.float64) - expected) / np.linalg.norm(expected)
    if not error <= TOLERANCE:
        raise DeviceError(
            f"{device} computes convolutions wrongly (relative error {error:.1e}). "
            "Update its OpenCL runtime, or choose another device with --device."
        )


def check_byte_device(device: Device, runtime: Runtime | None) -> None:
    """Run `byte_case`, whose output must be exactly NumPy's."""
    if device.kind == "reference":
        return
    network, images = byte_case()
    with closing(open_network(network, device, runtime, memory_bytes=MEMORY_BYTES)) as engine:
        computed = engine.run(images)
    if wrong := np.count_nonzero(computed != run_network(network, images)):
        raise DeviceError(
            f"{device} computes 8-bit convolutions wrongly ({wrong:,} of {computed.size:,} "
            "values). Update its OpenCL runtime, or choose another device with --device."
        )


def check_device_for(network: Network, device: Device, runtime: Runtime | None) -> None:
    """Check the kinds of convolution that `network` has. A card is checked as it is opened."""
    if device.is_fpga:
        return
    if network.encodings:
        check_byte_device(device, runtime)
    if not network.encodings or any(isinstance(layer, Convolution) for layer in network.layers):
        check_network_device(device, runtime)


def byte_case() -> tuple[Network, Floats]:
    """The small network in 8 bits, wide enough for the largest tile, and images for it."""
    random = np.random.default_rng(0)
    network = _small_network(random, 2 * CHANNELS)
    images = random.standard_normal((BYTE_IMAGES, *network.input_shape), np.float32)
    return quantize_in_numpy(network, images[:1]), images


def _small_network(random: np.random.Generator, channels: int) -> Network:
    def convolution(
        inputs: tuple[str, ...], output: str, depth: int, size: int = 3, stride: int = 1
    ) -> Convolution:
        weights = random.standard_normal((channels, depth, size, size), np.float32)
        return Convolution(
            inputs=inputs,
            output=output,
            shape=(channels, 8, 7),
            weights=weights / np.float32(size * depth**0.5),
            bias=random.standard_normal(channels, np.float32),
            window=Window((size, size), (stride, stride), (size // 2,) * 4),
            activation=Activation("relu"),
        )

    layers = (
        convolution(("image",), "stem", depth=3, stride=2),
        convolution(("stem",), "mixed", depth=channels, size=1),
        convolution(("mixed", "stem"), "block", depth=channels),
        Pooling(
            inputs=("block",),
            output="pooled",
            shape=(channels, 4, 6),
            kind="mean",
            window=Window((2, 2), (2, 1)),
        ),
    )
    return Network(input="image", input_shape=(3, 15, 13), layers=layers, output="pooled")
