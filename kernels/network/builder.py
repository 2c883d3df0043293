"""Builds a network layer by layer, working out and checking each shape."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from gatewright.kernels.network import graph
from gatewright.kernels.network.graph import Activation, Floats, Layer, Network, Shape, Window


class Names:
    """Hands out tensor names that are not yet taken: `x#1`, `x#2` and so on for a stem `x`."""

    def __init__(self, taken: Sequence[str]) -> None:
        self._taken = set(taken)

    def fresh(self, stem: str) -> str:
        number = 1
        while (name := f"{stem}#{number}") in self._taken:
            number += 1
        self._taken.add(name)
        return name


def window_positions(window: Window, size: Shape, *, ceil: bool = False) -> tuple[int, int]:
    """The height and width of the output for a map of `size`."""
    if min(*window.size, *window.strides, *window.dilations) < 1 or min(window.pads) < 0:
        raise ValueError("sizes, strides and dilations must be positive, and padding not negative")
    counts = []
    for axis, length in enumerate(size):
        stride, before = window.strides[axis], window.pads[axis]
        span = (window.size[axis] - 1) * window.dilations[axis] + 1
        room = before + length + window.pads[axis + 2] - span
        count = (math.ceil(room / stride) if ceil else room // stride) + 1
        if ceil and (count - 1) * stride >= before + length:
            count -= 1  # A window may not start after the map's end.
        if count < 1:
            raise ValueError(f"a window that spans {span} does not fit in a map of length {length}")
        counts.append(count)
    return counts[0], counts[1]


class NetworkBuilder:
    """Each method adds a layer and returns its output's name, or raises ValueError.

    Outputs are named after `stem` until `name` gives one a name of the caller's.
    """

    def __init__(self, input_name: str, shape: Shape, reserved: Sequence[str] = ()) -> None:
        self.stem = "layer"
        self.shapes = {input_name: shape}
        self._input = input_name
        self._names = Names([input_name, *reserved])
        self._layers: list[Layer] = []
        self._constants: dict[str, Floats] = {}
        self._renamed: dict[str, str] = {}

    def finish(self, output: str) -> Network:
        if output == self._input:
            output = self.activate(output, graph.IDENTITY)
        network = Network(
            input=self._input,
            input_shape=self.shapes[self._input],
            layers=tuple(self._layers),
            output=output,
            constants=self._constants,
        )
        return renamed(network, self._renamed)

    def name(self, tensor: str, name: str) -> None:
        """Gives a layer's output its name in the finished network, unless it has one already."""
        if tensor != self._input:
            self._renamed.setdefault(tensor, name)

    def constant(self, values: ArrayLike) -> str:
        name = self._new_name()
        self._constants[name] = np.ascontiguousarray(values, np.float32)
        self.shapes[name] = self._constants[name].shape
        return name

    def convolve(
        self, source: str, weights: ArrayLike, bias: ArrayLike, window: Window, groups: int = 1
    ) -> str:
        weights = np.ascontiguousarray(weights, np.float32)
        bias = np.ascontiguousarray(bias, np.float32)
        channels, *size = self.shapes[source]
        filters = len(weights)
        if groups < 1 or filters % groups or weights.shape[1] * groups != channels:
            raise ValueError(
                f"weights of shape {weights.shape} in {groups} group(s) "
                f"do not fit an input of {channels} channels"
            )
        if weights.shape[2:] != window.size or bias.shape != (filters,):
            raise ValueError(
                f"weights of shape {weights.shape} do not fit "
                f"a window of {window.size} and a bias of shape {bias.shape}"
            )
        return self._add(
            graph.Convolution(
                inputs=(source,),
                output=self._new_name(),
                shape=(filters, *window_positions(window, tuple(size))),
                weights=weights,
                bias=bias,
                window=window,
                groups=groups,
            )
        )

    def pool(
        self,
        source: str,
        kind: Literal["max", "mean"],
        window: Window,
        *,
        ceil: bool = False,
        count_padding: bool = False,
    ) -> str:
        channels, *size = self.shapes[source]
        positions = window_positions(window, tuple(size), ceil=ceil)
        for axis, length in enumerate(size):
            cells = window.cells(axis, positions[axis])
            if not (count_padding or ((cells >= 0) & (cells < length)).any(axis=1).all()):
                raise ValueError("a window lies wholly in the padding")
        return self._add(
            graph.Pooling(
                inputs=(source,),
                output=self._new_name(),
                shape=(channels, *positions),
                kind=kind,
                window=window,
                count_padding=count_padding,
            )
        )

    def pool_globally(self, source: str, kind: Literal["max", "mean"]) -> str:
        _, height, width = self.shapes[source]
        return self.pool(source, kind, Window(size=(height, width)))

    def normalize_locally(
        self, source: str, size: int, alpha: float, beta: float, bias: float
    ) -> str:
        if size < 1:
            raise ValueError("the size must be positive")
        return self._add(
            graph.LocalResponseNorm(
                inputs=(source,),
                output=self._new_name(),
                shape=self.shapes[source],
                size=size,
                alpha=alpha,
                beta=beta,
                bias=bias,
            )
        )

    def combine(self, operation: graph.Operation, left: str, right: str) -> str:
        """Both operands must have the same number of axes."""
        shape = np.broadcast_shapes(self.shapes[left], self.shapes[right])
        return self._add(
            graph.Elementwise(
                inputs=(left, right), output=self._new_name(), shape=shape, operation=operation
            )
        )

    def activate(self, source: str, activation: Activation) -> str:
        shape = self.shapes[source]
        return self._add(
            graph.Activate(
                inputs=(source,), output=self._new_name(), shape=shape, activation=activation
            )
        )

    def concat(self, sources: Sequence[str], axis: int) -> str:
        shapes = [self.shapes[source] for source in sources]
        if len({with_length(shape, axis, 1) for shape in shapes}) > 1:
            raise ValueError(f"shapes {shapes} cannot be joined")
        if len(sources) == 1:
            return sources[0]
        shape = with_length(shapes[0], axis, sum(shape[axis] for shape in shapes))
        return self._add(
            graph.Concat(inputs=tuple(sources), output=self._new_name(), shape=shape, axis=axis)
        )

    def reshape(self, source: str, shape: Shape) -> str:
        if math.prod(shape) != math.prod(self.shapes[source]):
            raise ValueError(f"shape {self.shapes[source]} cannot become {shape}")
        if shape == self.shapes[source]:
            return source
        return self._add(graph.Reshape(inputs=(source,), output=self._new_name(), shape=shape))

    def transpose(self, source: str, order: Sequence[int]) -> str:
        if sorted(order) != list(range(len(self.shapes[source]))):
            raise ValueError("the new order must name each axis once")
        shape = tuple(self.shapes[source][axis] for axis in order)
        return self._add(
            graph.Transpose(
                inputs=(source,), output=self._new_name(), shape=shape, order=tuple(order)
            )
        )

    def gather(self, source: str, axis: int, indices: Sequence[int], fill: float = 0.0) -> str:
        shape = self.shapes[source]
        if not all(-1 <= index < shape[axis] for index in indices):
            raise ValueError(f"an index lies outside an axis of length {shape[axis]}")
        if list(indices) == list(range(shape[axis])):
            return source
        return self._add(
            graph.Gather(
                inputs=(source,),
                output=self._new_name(),
                shape=with_length(shape, axis, len(indices)),
                axis=axis,
                indices=tuple(indices),
                fill=fill,
            )
        )

    def reduce(self, source: str, kind: Literal["sum", "mean", "max"], axis: int) -> str:
        shape = with_length(self.shapes[source], axis, 1)
        if shape == self.shapes[source]:
            return source
        return self._add(
            graph.Reduce(
                inputs=(source,), output=self._new_name(), shape=shape, kind=kind, axis=axis
            )
        )

    def softmax(self, source: str, axis: int, *, log: bool = False) -> str:
        shape = self.shapes[source]
        return self._add(
            graph.Softmax(
                inputs=(source,), output=self._new_name(), shape=shape, axis=axis, log=log
            )
        )

    def _new_name(self) -> str:
        return self._names.fresh(self.stem)

    def _add(self, layer: Layer) -> str:
        if 0 in layer.shape:
            raise ValueError("the result is empty")
        self._layers.append(layer)
        self.shapes[layer.output] = layer.shape
        return layer.output


def with_length(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def renamed(network: Network, names: Mapping[str, str]) -> Network:
    layers = tuple(
        replace(
            layer,
            inputs=tuple(names.get(name, name) for name in layer.inputs),
            output=names.get(layer.output, layer.output),
        )
        for layer in network.layers
    )
    encodings = {names.get(name, name): meaning for name, meaning in network.encodings.items()}
    output = names.get(network.output, network.output)
    return replace(network, layers=layers, output=output, encodings=encodings)
