"""Small 8-bit networks with random constants, which between them cover every byte layer.

    for name, network in byte_cases().items():
        expected = run_network(network, byte_images(network, 3))

Outputs are the last layer's bytes as floats, so they compare exactly.
"""

import math
from dataclasses import replace

import numpy as np

from gatewright.kernels.network import graph
from gatewright.kernels.network.builder import window_positions, with_length
from gatewright.kernels.network.graph import Encoding, Narrowing, Window
from gatewright.kernels.network.quantization.conversion import convert
from gatewright.kernels.network.quantization.preparation import prepare
from gatewright.kernels.network.quantization.statistics import measure
from gatewright.kernels.network.reference import trace_network

SAME_3X3 = Window(size=(3, 3), pads=(1, 1, 1, 1))


def byte_images(network, count, seed=0):
    """Floats that reach every byte, both ends and many ties."""
    halves = np.random.default_rng(seed).integers(-270, 270, (count, *network.input_shape))
    return (halves / 2).astype(np.float32)


class RandomBytes:
    """Each method adds a layer whose bytes spread over the range, and returns its name."""

    def __init__(self, shape, seed=0):
        self.random = np.random.default_rng(seed)
        self.shapes = {"images": shape}
        self.layers = []
        self.encodings = {}
        self.input = self.add(graph.Quantize, ["images"], shape, factor=1.0, zero=128)

    def add(self, layer_type, inputs, shape, *, floats=False, **settings):
        name = f"{layer_type.__name__}{len(self.layers)}"
        self.layers.append(layer_type(inputs=tuple(inputs), output=name, shape=shape, **settings))
        self.shapes[name] = shape
        if not floats:
            self.encodings[name] = Encoding(1.0, 0)
        return name

    def finish(self, output):
        if output in self.encodings:
            shape = self.shapes[output]
            output = self.add(graph.Dequantize, [output], shape, floats=True, scale=1.0, zero=0)
        return graph.Network(
            input="images",
            input_shape=self.shapes["images"],
            layers=tuple(self.layers),
            output=output,
            encodings=self.encodings,
        )

    def convolve(self, source, filters, window=SAME_3X3, *, groups=1, residual=None, mode="bytes"):
        """`mode` is "bytes", "pipecnn" or "floats"."""
        channels, *size = self.shapes[source]
        shape = (filters, channels // groups, *window.size)
        weights = self.random.integers(-128, 128, shape, np.int8)
        spread = 74 * 60 * math.sqrt(weights[0].size)
        bias = self.random.normal(0, spread / 3, filters) - 128 * weights.sum(axis=(1, 2, 3))
        if mode == "floats":
            rescaling = self.random.uniform(0.5, 2, filters).astype(np.float32) / np.float32(spread)
        elif mode == "pipecnn":
            rescaling = self._pipecnn_rule(filters, spread)
        else:
            rescaling = self._rule(filters, spread, residual is not None)
        return self.add(
            graph.ByteConvolution,
            [source] if residual is None else [source, residual],
            (filters, *window_positions(window, tuple(size))),
            floats=mode == "floats",
            weights=weights,
            bias=bias.astype(np.int32),
            padding=128 if mode == "pipecnn" else self._between(90, 160),
            rescaling=rescaling,
            window=window,
            groups=groups,
        )

    def combine(self, left, right, *, multiply=False):
        factors = (0, 0, 900) if multiply else (self._between(30000, 60000), -41234, 0)
        return self.add(
            graph.ByteElementwise,
            [left, right],
            np.broadcast_shapes(self.shapes[left], self.shapes[right]),
            zeros=(self._between(100, 150), self._between(100, 150)),
            multipliers=factors,
            narrowing=self._narrowing(16),
        )

    def max_pool(self, source, window, *, ceil=False):
        shape = self._pooled(source, window, ceil)
        return self.add(graph.Pooling, [source], shape, kind="max", window=window)

    def mean(self, source, window=None, *, ceil=False):
        window = window or Window(size=self.shapes[source][1:])
        shape = self._pooled(source, window, ceil)
        multipliers = self.random.uniform(1, 2, shape[1:]) * 2**20 / math.prod(window.size)
        return self.add(
            graph.ByteMean,
            [source],
            shape,
            window=window,
            zero=self._between(110, 140),
            multipliers=multipliers.astype(np.int32),
            narrowing=self._narrowing(20),
        )

    def lookup(self, source, *, per_channel=False):
        shape = self.shapes[source]
        tables = self.random.integers(0, 256, (shape[0] if per_channel else 1, 256), np.uint8)
        return self.add(graph.ByteLookup, [source], shape, tables=tables)

    def normalize(self, source, size=5, shift=0):
        factors = self.random.integers(8, 80, (size * 128**2 >> shift) + 1) / 56
        return self.add(
            graph.ByteResponseNorm,
            [source],
            self.shapes[source],
            size=size,
            zero=128,
            shift=shift,
            factors=factors.astype(np.float32),
            output_zero=self._between(110, 140),
        )

    def concat(self, sources, axis=0):
        length = sum(self.shapes[source][axis] for source in sources)
        shape = with_length(self.shapes[sources[0]], axis, length)
        return self.add(graph.Concat, sources, shape, axis=axis)

    def gather(self, source, axis, indices):
        shape = with_length(self.shapes[source], axis, len(indices))
        return self.add(graph.Gather, [source], shape, axis=axis, indices=tuple(indices), fill=77.0)

    def transpose(self, source, order):
        shape = tuple(self.shapes[source][axis] for axis in order)
        return self.add(graph.Transpose, [source], shape, order=order)

    def flatten(self, source):
        return self.add(graph.Reshape, [source], (math.prod(self.shapes[source]), 1, 1))

    def through_floats(self, source):
        shape = self.shapes[source]
        floats = self.add(graph.Dequantize, [source], shape, floats=True, scale=0.0371, zero=101)
        absolute = graph.Activation("abs")
        floats = self.add(graph.Activate, [floats], shape, floats=True, activation=absolute)
        return self.add(graph.Quantize, [floats], shape, factor=47.3, zero=3)

    def _between(self, low, high):
        return int(self.random.integers(low, high))

    def _pooled(self, source, window, ceil):
        channels, *size = self.shapes[source]
        return (channels, *window_positions(window, tuple(size), ceil=ceil))

    def _narrowing(self, shift, centre=128):
        offset = (centre << shift) + self._between(0, 1 << shift)
        return Narrowing(offset, shift, self._between(0, 20), self._between(235, 256))

    def _rule(self, filters, spread, has_residual):
        shifts = round(math.log2(spread / 2000)) + self.random.integers(0, 2, filters)
        multipliers = self.random.integers(2**14, 2**15, filters)
        # One channel overflows its 16-bit term, and shows it.
        shifts[-1], multipliers[-1] = max(0, shifts[-1] - 5), 3000
        narrowing = self._narrowing(20, 64 if has_residual else 128)
        if narrowing.offset % 3:  # As the quantiser's are, which a CPU applies in 16 bits.
            narrowing = replace(narrowing, offset=narrowing.offset >> 16 << 16)
        return graph.Requantization(
            shifts=shifts.astype(np.int32),
            multipliers=multipliers.astype(np.int32),
            narrowing=narrowing,
            residual_multiplier=self._between(400_000, 600_000) if has_residual else 0,
        )

    def _pipecnn_rule(self, filters, spread):
        return graph.Requantization(
            shifts=np.full(filters, round(math.log2(spread / 70)), np.int32),
            multipliers=np.ones(filters, np.int32),
            narrowing=Narrowing(128, 0, low=128 * self._between(0, 2)),
            wrapping_bias=self.random.integers(-64, 65, filters, np.int32),
        )


def one_layer(shape, method, *arguments, seed=0, **settings):
    """For example `one_layer((3, 9, 9), "convolve", 16, mode="pipecnn")`."""
    net = RandomBytes(shape, seed)
    return net.finish(getattr(net, method)(net.input, *arguments, **settings))


def residual_network(seed=0):
    net = RandomBytes((3, 23, 19), seed)
    x = net.convolve(net.input, 16, Window((7, 7), (2, 2), (3, 3, 3, 3)))
    x = net.max_pool(x, Window((3, 3), (2, 2), (1, 1, 1, 1)))
    x = net.convolve(net.convolve(x, 16), 16, residual=x)
    shortcut = net.convolve(x, 40, Window(strides=(2, 2)))
    x = net.convolve(x, 24, Window((3, 3), (2, 2), (1, 1, 1, 1)))
    x = net.convolve(x, 40, Window(), residual=shortcut)
    return net.finish(net.convolve(net.mean(x), 10, Window(), mode="floats"))


def pipecnn_network(seed=0):
    net = RandomBytes((3, 35, 35), seed)
    x = net.convolve(net.input, 16, Window((11, 11), (4, 4)), mode="pipecnn")
    x = net.normalize(net.max_pool(x, Window((3, 3), (2, 2))))
    x = net.convolve(x, 24, Window((5, 5), pads=(2, 2, 2, 2)), groups=2, mode="pipecnn")
    x = net.combine(net.lookup(x, per_channel=True), x)
    return net.finish(net.convolve(x, 18, Window((3, 3)), mode="pipecnn"))


def mobile_network(seed=0):
    net = RandomBytes((3, 9, 11), seed)
    x = net.lookup(net.convolve(net.input, 20))
    x = net.convolve(x, 20, groups=20)
    gate = net.lookup(net.convolve(net.mean(x), 20, Window()))
    x = net.combine(x, gate, multiply=True)
    x = net.concat([x, net.through_floats(net.convolve(x, 7, Window()))])
    x = net.gather(x, 0, net.random.permutation(27).tolist())
    x = net.transpose(net.gather(x, 2, [-1, 0, 2, 4, -1]), (2, 0, 1))
    return net.finish(net.convolve(net.flatten(x), 33, Window()))


def byte_cases():
    uneven = Window((3, 2), (2, 1), (2, 0, 1, 1), (1, 2))
    overhanging = Window((3, 3), (2, 2), (1, 1, 0, 0))
    return {
        "residual": residual_network(),
        "pipecnn": pipecnn_network(),
        "mobile": mobile_network(),
        "uneven groups": one_layer((15, 8, 9), "convolve", 21, uneven, groups=3),
        "depth multiplier": one_layer((5, 8, 9), "convolve", 10, uneven, groups=5),
        "float map": one_layer((6, 5, 4), "convolve", 19, mode="floats"),
        "ceil mean": one_layer((19, 7, 9), "mean", overhanging, ceil=True),
        "ceil max": one_layer((19, 7, 9), "max_pool", overhanging, ceil=True),
        "even norm": one_layer((7, 3, 5), "normalize", 4, 3),
        "flat lookup": one_layer((37,), "lookup", per_channel=True),
    }


def quantized(network, images, keep_float=()):
    """A float32 network in 8 bits, calibrated in NumPy. Has `.network` and `.float_layers`."""
    network = prepare(network)
    return convert(network, measure(network, trace_network(network, images).get), keep_float)
