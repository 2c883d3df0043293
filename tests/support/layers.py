"""Builds small networks with random weights, layer by layer, for the engines' tests."""

import numpy as np

from gatewright.kernels.network import graph
from gatewright.kernels.network.graph import IDENTITY, Activation, Window

RELU = Activation("relu")


def relative_error(computed, expected):
    difference = computed.astype(np.float64) - expected
    return np.linalg.norm(difference) / max(np.linalg.norm(expected.astype(np.float64)), 1e-30)


def window(size, stride=1, pad=0, dilation=1):
    def repeated(value, count):
        return value if isinstance(value, tuple) else (value,) * count

    return Window(repeated(size, 2), repeated(stride, 2), repeated(pad, 4), repeated(dilation, 2))


class Builder:
    """Each method adds a layer and returns its name. The network's input is called "x"."""

    def __init__(self, *input_shape, seed=0):
        self.random = np.random.default_rng(seed)
        self.shapes = {"x": input_shape}
        self.layers = []
        self.constants = {}

    def values(self, *shape):
        return self.random.standard_normal(shape, np.float32)

    def images(self, count):
        return self.values(count, *self.shapes["x"])

    def network(self):
        return graph.Network(
            input="x",
            input_shape=self.shapes["x"],
            layers=tuple(self.layers),
            output=self.layers[-1].output,
            constants=self.constants,
        )

    def add(self, layer_type, inputs, shape=None, **fields):
        name = f"{layer_type.__name__}{len(self.layers)}"
        self.shapes[name] = tuple(shape or self.shapes[inputs[0]])
        self.layers.append(
            layer_type(inputs=tuple(inputs), output=name, shape=self.shapes[name], **fields)
        )
        return name

    def constant(self, values):
        name = f"constant{len(self.constants)}"
        self.constants[name], self.shapes[name] = values, values.shape
        return name

    def convolve(self, source, channels, over, groups=1, activation=IDENTITY, residual=None):
        weights = self.values(channels, self.shapes[source][0] // groups, *over.size)
        return self.add(
            graph.Convolution,
            [source, residual] if residual else [source],
            (channels, *self._slide(source, over)),
            weights=weights / np.float32(weights[0].size ** 0.5),
            bias=self.values(channels),
            window=over,
            groups=groups,
            activation=activation,
        )

    def pool(self, source, kind, over, ceil=False, count_padding=False):
        shape = (self.shapes[source][0], *self._slide(source, over, ceil))
        fields = {"kind": kind, "window": over, "count_padding": count_padding}
        return self.add(graph.Pooling, [source], shape, **fields)

    def combine(self, operation, left, right, activation=IDENTITY):
        shape = np.broadcast_shapes(self.shapes[left], self.shapes[right])
        fields = {"operation": operation, "activation": activation}
        return self.add(graph.Elementwise, [left, right], shape, **fields)

    def concat(self, axis, *sources):
        shape = self.resized(sources[0], axis, sum(self.shapes[name][axis] for name in sources))
        return self.add(graph.Concat, sources, shape, axis=axis)

    def transpose(self, source, *order):
        shape = [self.shapes[source][axis] for axis in order]
        return self.add(graph.Transpose, [source], shape, order=order)

    def resized(self, source, axis, length):
        shape = self.shapes[source]
        return (*shape[:axis], length, *shape[axis + 1 :])

    def _slide(self, source, over, ceil=False):
        for axis, length in enumerate(self.shapes[source][1:]):
            span = (over.size[axis] - 1) * over.dilations[axis] + 1
            room = length + over.pads[axis] + over.pads[axis + 2] - span
            yield (room + ceil * (over.strides[axis] - 1)) // over.strides[axis] + 1
