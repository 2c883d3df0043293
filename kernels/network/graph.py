"""The network description that importers write and every engine runs.

A tensor has a name and the shape it has for ONE image. Engines add a leading batch axis, which no
layer can refer to, so images never mix. Axes are in ONNX's order: a feature map is
(channels, height, width). That is its meaning; how an engine stores it is the engine's affair.
A shape has at least one axis and no zeros. Every value is float32.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]
Floats = NDArray[np.float32]

ActivationKind = Literal[
    "identity",
    "relu",  # max(x, 0)
    "clip",  # min(max(x, alpha), beta); either bound may be infinite
    "leaky_relu",  # x if x >= 0, else alpha * x
    "elu",  # beta * (x if x > 0, else alpha * (exp(x) - 1))
    "sigmoid",
    "silu",  # x * sigmoid(x)
    "hard_sigmoid",  # min(max(alpha * x + beta, 0), 1)
    "hard_swish",  # x * hard_sigmoid(x), with the same alpha and beta
    "tanh",
    "softplus",  # log(1 + exp(x))
    "erf",
    "exp",
    "log",
    "sqrt",
    "abs",
]
# prelu(a, b) is a if a >= 0, else a * b.
Operation = Literal["add", "subtract", "multiply", "divide", "power", "maximum", "minimum", "prelu"]


@dataclass(frozen=True)
class Activation:
    """A function of one value, applied to each."""

    kind: ActivationKind = "identity"
    alpha: float = 0.0
    beta: float = 0.0


IDENTITY = Activation()


@dataclass(frozen=True)
class Window:
    """How a window slides over a feature map. Pairs are (vertical, horizontal).

    Cell (i, j) of the window for output (y, x) is at input row
    y * strides[0] - pads[0] + i * dilations[0], and likewise for the column.
    """

    size: tuple[int, int] = (1, 1)
    strides: tuple[int, int] = (1, 1)
    pads: tuple[int, int, int, int] = (0, 0, 0, 0)
    """Top, left, bottom, right; never negative."""
    dilations: tuple[int, int] = (1, 1)

    def cells(self, axis: int, positions: int) -> NDArray[np.int64]:
        """The input row (axis 0) or column (axis 1) for each position and cell of the window."""
        starts = np.arange(positions) * self.strides[axis] - self.pads[axis]
        return np.add.outer(starts, np.arange(self.size[axis]) * self.dilations[axis])


@dataclass(frozen=True, eq=False, kw_only=True)
class _Step:
    inputs: tuple[str, ...]
    output: str
    """The tensor that the layer writes, which is also the layer's name."""
    shape: Shape
    """The output's shape."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Convolution(_Step):
    """activation(convolve(inputs[0]) + bias + inputs[1]), over a feature map padded with zeros.

    The second input, the residual, is optional; it has the output's shape and is never a constant.
    A fully connected layer is a 1 x 1 convolution of a (features, 1, 1) map.
    """

    weights: Floats
    """(output channels, input channels / groups, window height, window width)."""
    bias: Floats
    window: Window = Window()
    groups: int = 1
    activation: Activation = IDENTITY


@dataclass(frozen=True, eq=False, kw_only=True)
class Pooling(_Step):
    """The largest or mean value of each window of a feature map; global if the window is the map.

    Cells outside the map are ignored. In ceil mode the last window reaches beyond the padding too,
    so the output's size comes from `shape` and not from a formula.
    """

    kind: Literal["max", "mean"]
    window: Window
    count_padding: bool = False
    """Whether a mean's divisor counts the cells in the padding (never those beyond it)."""


@dataclass(frozen=True, eq=False, kw_only=True)
class LocalResponseNorm(_Step):
    """x / (bias + alpha / size * s) ** beta, for a feature map.

    For channel c, s is the sum of x squared over those of channels c - (size - 1) // 2 to
    c + size // 2 that exist.
    """

    size: int
    alpha: float
    beta: float
    bias: float


@dataclass(frozen=True, eq=False, kw_only=True)
class Elementwise(_Step):
    """activation(operation(inputs[0], inputs[1])).

    Both inputs have as many axes as the output, each of the output's length or of length 1.
    One of them, on either side, may be a constant.
    """

    operation: Operation
    activation: Activation = IDENTITY


@dataclass(frozen=True, eq=False, kw_only=True)
class Activate(_Step):
    """An activation that no other layer could absorb."""

    activation: Activation


@dataclass(frozen=True, eq=False, kw_only=True)
class Concat(_Step):
    """The inputs joined along an axis. One may appear twice; none is a constant."""

    axis: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Reshape(_Step):
    """The same values, in row-major order of the logical axes, under another shape."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Transpose(_Step):
    """Output axis i is input axis `order[i]`."""

    order: tuple[int, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class Gather(_Step):
    """Along one axis, output position i is input position `indices[i]`, or `fill` where that is -1.

    Slicing, splitting, padding of every mode and repetition are all this layer.
    """

    axis: int
    indices: tuple[int, ...]
    fill: float = 0.0


@dataclass(frozen=True, eq=False, kw_only=True)
class Reduce(_Step):
    """Reduces one axis to length 1."""

    kind: Literal["sum", "mean", "max"]
    axis: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Softmax(_Step):
    """Softmax along one axis, or its logarithm."""

    axis: int
    log: bool = False


Layer = (
    Convolution
    | Pooling
    | LocalResponseNorm
    | Elementwise
    | Activate
    | Concat
    | Reshape
    | Transpose
    | Gather
    | Reduce
    | Softmax
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Network:
    """At least one layer, in an order in which they can run. Each tensor is written once."""

    input: str
    input_shape: Shape
    layers: tuple[Layer, ...]
    output: str
    constants: Mapping[str, Floats] = field(default_factory=dict)
    """Operands of `Elementwise` layers that are the same for every image; they have no batch."""

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """The shape of the input, of every constant and of every layer's output."""
        shapes = {name: values.shape for name, values in self.constants.items()}
        shapes[self.input] = self.input_shape
        shapes.update((layer.output, layer.shape) for layer in self.layers)
        return shapes

    @property
    def output_shape(self) -> Shape:
        return self.shapes[self.output]
