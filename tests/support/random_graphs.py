"""Seeded random ONNX graphs with branches, in which any tensor may be read several times."""

import numpy as np
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

from support.onnx_models import Graph, peer_session

UNARY = ("Relu", "Sigmoid", "Tanh", "LeakyRelu", "Elu", "HardSigmoid", "HardSwish", "Abs", "Neg")


def random_graph(seed, steps=10):
    """A model whose batch is fixed at 1, and the shape of one image."""
    maker = _Maker(seed)
    while len(maker.shapes) <= steps:
        maker.grow()
    return maker.finish(), maker.shapes["x"]


class _Maker:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        shape = (self.pick(1, 3, 4, 8), self.between(7, 16), self.between(7, 16))
        self.graph = Graph([1, *shape], opset=19, seed=seed)
        self.shapes = {"x": shape}

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def between(self, low, high):
        return int(self.random.integers(low, high + 1))

    def grow(self):
        """Adds a step if ONNX Runtime accepts it, and asks that for the step's shape."""
        graph = self.graph
        nodes, initializers = len(graph.nodes), len(graph.initializers)
        x = self.pick(*self.shapes) if self.random.random() < 0.25 else list(self.shapes)[-1]
        common = (self.convolution, self.affine, self.activation, self.join) * 3
        step = self.pick(*common, self.pooling, self.pooling, self.rearrange, self.normalize)
        y = step(x, self.shapes[x][0])
        try:
            zeros = np.zeros((1, *self.shapes["x"]), np.float32)
            shape = peer_session(graph.model(y)).run(None, {"x": zeros})[0].shape[1:]
        except (Fail, InvalidArgument, RuntimeException):
            shape = (0,)
        if 0 < np.prod(shape) <= 8000:
            self.shapes[y] = shape
        else:
            del graph.nodes[nodes:], graph.initializers[initializers:]

    def finish(self):
        """Every loose end goes into the output, so that every step counts."""
        graph = self.graph
        read = {name for node in graph.nodes for name in node.input}
        ends = [graph.Reshape(name, [1, -1]) for name in self.shapes if name not in read]
        return graph.model(graph.Concat(*ends, axis=1))

    def window(self, x, dilate):
        lengths = self.shapes[x][1:]
        sizes = [self.between(1, min(4, length)) for length in lengths]
        if self.random.random() < 0.5:
            sizes = [min(3, *lengths)] * 2
        attributes = {"kernel_shape": sizes}
        attributes["strides"] = [self.pick(1, 1, min(2, size), min(3, size)) for size in sizes]
        if self.random.random() < 0.3:
            attributes["auto_pad"] = self.pick("SAME_UPPER", "SAME_LOWER", "VALID")
        else:
            attributes["pads"] = [self.between(0, size // 2) for size in sizes * 2]
            if dilate and min(lengths) > 6:
                attributes["dilations"] = [self.pick(1, 1, 2), self.pick(1, 1, 2)]
        return attributes

    def convolution(self, x, channels):
        graph = self.graph
        groups = self.pick(1, 1, channels, *(n for n in (2, 3) if channels % n == 0))
        filters = groups * self.between(1, max(2, 18 // groups))
        if self.random.random() < 0.2:
            x = graph.Pad(x, [0, 0, self.between(0, 2), 1, 0, 0, 1, self.between(0, 2)])
        window = self.window(x, dilate=True) if x in self.shapes else {"kernel_shape": [3, 3]}
        weights = graph.weights(filters, channels // groups, *window["kernel_shape"])
        bias = self.pick([], [graph.weights(filters)])
        return graph.Conv(x, weights, *bias, group=groups, **window)

    def pooling(self, x, channels):
        window = self.window(x, dilate=True)
        if "pads" in window:
            window["ceil_mode"] = self.between(0, 1)
        if self.random.random() < 0.5:
            return self.graph.MaxPool(x, **window)
        return self.graph.AveragePool(x, count_include_pad=self.between(0, 1), **window)

    def affine(self, x, channels):
        if self.random.random() < 0.3:
            return self.graph.batch_norm(x, channels)
        full = self.shapes[x]
        shape = self.pick((), (channels, 1, 1), (1, channels, 1, 1), full[2:], full)
        constant = self.random.uniform(0.5, 2, shape) * self.pick(1, -1)
        operator = self.pick("Add", "Sub", "Mul", "Div", "Max", "Min", "PRelu")
        swap = operator not in ("Div", "PRelu") and self.random.random() < 0.4
        return getattr(self.graph, operator)(*((constant, x) if swap else (x, constant)))

    def activation(self, x, channels):
        graph = self.graph
        match self.between(0, 7):
            case 0:
                return graph.Mul(x, graph.Sigmoid(x))
            case 1:
                gate = graph.Clip(graph.Add(x, 3.0), 0.0, self.pick(6.0, 6.0, 4.0))
                return graph.Div(graph.Mul(gate, x), 6.0)
            case 2:
                return graph.Clip(x, -0.5, 1.5)
        return getattr(graph, self.pick(*UNARY))(x)

    def join(self, x, channels):
        graph = self.graph
        match self.between(0, 4):
            case 0:
                others = [
                    name for name in self.shapes if self.shapes[name][1:] == self.shapes[x][1:]
                ]
                return graph.Concat(x, self.pick(*others), axis=1)
            case 1:
                squeezed = graph.convolution(graph.GlobalAveragePool(x), channels, channels, 1)
                return graph.Mul(graph.Sigmoid(squeezed), x)
            case 2:
                return graph.Add(x, graph.convolution(x, channels, channels, self.pick(1, 3)))
        other = self.pick(*(name for name in self.shapes if self.shapes[name] == self.shapes[x]))
        return getattr(graph, self.pick("Add", "Add", "Sub", "Mul", "Max"))(x, other)

    def rearrange(self, x, channels):
        graph = self.graph
        _, height, width = self.shapes[x]
        match self.between(0, 4):
            case 0:
                return graph.Transpose(x, perm=[0, *(self.random.permutation(3) + 1).tolist()])
            case 1:
                return graph.Reshape(x, self.pick([1, width, -1, height], [0, -1, 1, channels]))
            case 2:
                axis, step = self.between(1, 3), self.pick(1, 2, -1)
                return graph.Slice(x, [step], [100 * step], [axis], [step])
            case 3:
                return graph.MatMul(x, graph.weights(self.between(1, 9), width).T)
        return graph.Pad(x, [0, 0, 1, 0, 0, 0, 0, 1], mode=self.pick("constant", "edge", "wrap"))

    def normalize(self, x, channels):
        graph = self.graph
        match self.between(0, 2):
            case 0:
                return graph.LRN(x, size=self.pick(3, 5), alpha=0.5, bias=2.0)
            case 1:
                return graph.Softmax(x, axis=self.between(1, 3))
        reduce = getattr(graph, self.pick("ReduceMean", "ReduceMax", "ReduceSum"))
        return graph.Add(x, reduce(x, self.pick([1], [2], [-1], [2, 3], [1, 3])))
