"""Networks that fill a design's buffers and use every part of its pipeline, with images."""

import math
from typing import Literal, NamedTuple

import numpy as np

from gatewright.kernels.hls.convolution_design import ConvolutionDesign
from gatewright.kernels.network import graph
from gatewright.kernels.network.builder import window_positions
from gatewright.kernels.network.graph import Encoding, Floats, Layer, Narrowing, Network, Window

PADDED_3X3 = Window((3, 3), (1, 1), (1, 1, 1, 1))
STRIDED_3X3 = Window((3, 3), (2, 2), (1, 1, 1, 1))
ZERO = 128
# About the standard deviation of a random weight times a random byte.
PRODUCT_SPREAD = 74 * 74


class Case(NamedTuple):
    network: Network
    images: Floats


def tiled_case(design: ConvolutionDesign, images: int = 3) -> Case:
    """The first layer overflows a tile and a patch. Later ones share a tile between images."""
    side = 2 * math.isqrt(design.tile_pixels) + 3
    channels = design.lanes + 6
    chain = _Chain((3, side, side + 2))
    chain.convolve(channels, STRIDED_3X3, "pipecnn")
    chain.look_up()
    chain.pool(STRIDED_3X3)
    chain.convolve(channels, PADDED_3X3, "residual", groups=2)
    chain.convolve(design.lanes + 1, Window(), "sums")
    return chain.finish(images)


def wide_window_case(design: ConvolutionDesign, images: int = 2) -> Case:
    """One window overflows a patch."""
    reach = math.isqrt(design.patch_pixels) // 2 + 1
    chain = _Chain((design.vector + 1, 2 * reach + 3, 2 * reach + 4))
    chain.convolve(5, Window((3, 3), dilations=(reach, reach)), "sums")
    return chain.finish(images)


class _Chain:
    """Layers with random constants, each reading the one before it."""

    def __init__(self, shape: graph.Shape) -> None:
        self._random = np.random.default_rng(0)
        first = graph.Quantize(inputs=("image",), output="bytes", shape=shape, factor=1, zero=ZERO)
        self._layers: list[Layer] = [first]

    def convolve(
        self,
        filters: int,
        window: Window,
        mode: Literal["pipecnn", "residual", "sums"],
        groups: int = 1,
    ) -> None:
        last = self._layers[-1]
        shape = (filters, last.shape[0] // groups, *window.size)
        weights = self._random.integers(-128, 128, shape, np.int8)
        shift = round(math.log2(PRODUCT_SPREAD * math.sqrt(weights[0].size)))
        self._layers.append(
            graph.ByteConvolution(
                inputs=(last.output,) * (2 if mode == "residual" else 1),
                output=mode,
                shape=(filters, *window_positions(window, last.shape[1:])),
                weights=weights,
                bias=-ZERO * weights.sum(axis=(1, 2, 3), dtype=np.int32),
                padding=ZERO - 9,
                rescaling=self._rescaling(mode, filters, shift),
                window=window,
                groups=groups,
            )
        )

    def look_up(self) -> None:
        last = self._layers[-1]
        tables = self._random.integers(0, 256, (last.shape[0], 256), np.uint8)
        self._layers.append(
            graph.ByteLookup(inputs=(last.output,), output="table", shape=last.shape, tables=tables)
        )

    def pool(self, window: Window) -> None:
        last = self._layers[-1]
        shape = (last.shape[0], *window_positions(window, last.shape[1:]))
        self._layers.append(
            graph.Pooling(
                inputs=(last.output,), output="pool", shape=shape, kind="max", window=window
            )
        )

    def finish(self, images: int) -> Case:
        *encoded, last = self._layers
        network = Network(
            input="image",
            input_shape=encoded[0].shape,
            layers=tuple(self._layers),
            output=last.output,
            encodings={layer.output: Encoding(1.0, ZERO) for layer in encoded},
        )
        values = self._random.integers(-ZERO, ZERO, (images, *network.input_shape))
        return Case(network, values.astype(np.float32))

    def _rescaling(self, mode: str, filters: int, shift: int) -> graph.Requantization | Floats:
        """Sums are about 2 ** shift. Most results fall inside a byte, and some beyond each end."""
        if mode == "sums":
            return np.ones(filters, np.float32)
        if mode == "pipecnn":
            return graph.Requantization(
                shifts=np.full(filters, shift - 6, np.int32),
                multipliers=np.ones(filters, np.int32),
                narrowing=Narrowing(ZERO, 0),
                wrapping_bias=self._random.integers(-64, 64, filters, np.int32),
            )
        return graph.Requantization(
            shifts=self._random.integers(shift - 12, shift - 10, filters, np.int32),
            multipliers=self._random.integers(2**14, 2**15, filters, np.int32),
            narrowing=Narrowing(12_345_678, 20, low=3, high=250),
            residual_multiplier=500_001,
        )
