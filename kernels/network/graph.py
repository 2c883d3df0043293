"""The network description that importers write and every engine runs.

A tensor has a name and the shape it has for ONE image. Engines add a leading batch axis, which no
layer can refer to, so images never mix. Axes are in ONNX's order: a feature map is
(channels, height, width). That is its meaning; how an engine stores it is the engine's affair.
A shape has at least one axis and no zeros.

A tensor is float32 or, if the network has an `Encoding` for it, unsigned bytes. The network's
input, output and constants are always float32. `Concat`, `Reshape`, `Transpose`, `Gather` and
max `Pooling` work on either type and keep it. The layers from `Quantize` on define every bit of
their result: their integers are signed and 32 bits wide, `>>` rounds toward minus infinity, and
each float32 operation is rounded on its own, to nearest with ties to even.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]
Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]
Integers = NDArray[np.int32]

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


@dataclass(frozen=True)
class Encoding:
    """What a tensor's bytes stand for: (byte - zero) * scale. Signed bytes have 128 as zero."""

    scale: float
    zero: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Quantize(_Step):
    """Floats to bytes: clamp(rint(x * float32(factor)) + zero, 0, 255). NaN gives 0."""

    factor: float
    zero: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Dequantize(_Step):
    """Bytes to floats: float32(x - zero) * float32(scale)."""

    scale: float
    zero: int


@dataclass(frozen=True)
class Narrowing:
    """A 32-bit value to a byte: clamp((value + offset) >> shift, low, high).

    The offset holds the output's zero and the half that rounds; the bounds hold a ReLU or a clip.
    A layer's constants are such that value + offset never overflows.
    """

    offset: int
    shift: int
    low: int = 0
    high: int = 255


@dataclass(frozen=True, eq=False, kw_only=True)
class Requantization:
    """A convolution's sums to bytes, with one 16-bit by 16-bit product. For output channel c:

        term  = clamp(sum >> shifts[c], -32768, 32767)
        value = term * multipliers[c] + residual * residual_multiplier
        byte  = narrowing(value)

    With `wrapping_bias`, which is PipeCNN's arithmetic, there is one more step just before the
    narrowing's clamp: a result from 0 to 255 becomes (result + wrapping_bias[c]) & 255.
    """

    shifts: Integers
    """From 0 to 31."""
    multipliers: Integers
    """From 0 to 32767."""
    narrowing: Narrowing
    residual_multiplier: int = 0
    wrapping_bias: Integers | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class ByteConvolution(_Step):
    """sum = convolve(inputs[0]) + bias: unsigned bytes times signed weights, modulo 2 ** 32.

    The bytes count as they are stored, because the bias already allows for the input's zero.
    The second input, the residual, is optional: bytes of the output's shape.
    """

    weights: NDArray[np.int8]
    """Shaped as `Convolution.weights`; -128 occurs."""
    bias: Integers
    padding: int
    """The byte that surrounds the map."""
    rescaling: Requantization | Floats
    """Given one float for each channel, the output is floats: float32(sum) * rescaling[c].

    That keeps a classifier's scores apart. Such a layer has no residual.
    """
    window: Window = Window()
    groups: int = 1


def is_depthwise(layer: Convolution | ByteConvolution) -> bool:
    return layer.groups > 1 and layer.weights.shape[:2] == (layer.groups, 1)


@dataclass(frozen=True, eq=False, kw_only=True)
class ByteElementwise(_Step):
    """narrowing(a * multipliers[0] + b * multipliers[1] + a * b * multipliers[2]).

    a is inputs[0] - zeros[0] and b is inputs[1] - zeros[1]. They broadcast as in `Elementwise`,
    but neither is a constant.
    """

    zeros: tuple[int, int]
    multipliers: tuple[int, int, int]
    narrowing: Narrowing


@dataclass(frozen=True, eq=False, kw_only=True)
class ByteMean(_Step):
    """narrowing(s * multipliers[row, column]), where s sums x - zero over a window of a map.

    Cells outside the map are ignored, as in `Pooling`. The multipliers hold each window's divisor.
    """

    window: Window
    zero: int
    multipliers: Integers
    """(output height, output width)."""
    narrowing: Narrowing


@dataclass(frozen=True, eq=False, kw_only=True)
class ByteLookup(_Step):
    """tables[c, x] at position c of axis 0, or tables[0, x] everywhere if there is one table."""

    tables: Bytes
    """(1 or the length of axis 0, 256)."""


@dataclass(frozen=True, eq=False, kw_only=True)
class ByteResponseNorm(_Step):
    """clamp(rint(float32(x - zero) * factors[s >> shift]) + output_zero, 0, 255), for a map.

    s sums (x - zero) squared over the channels that `LocalResponseNorm` takes. `factors` has an
    entry for every s that can occur.
    """

    size: int
    zero: int
    shift: int
    factors: Floats
    output_zero: int


ByteLayer = (
    Quantize
    | Dequantize
    | ByteConvolution
    | ByteElementwise
    | ByteMean
    | ByteLookup
    | ByteResponseNorm
)
FloatLayer = (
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
Layer = FloatLayer | ByteLayer


@dataclass(frozen=True, eq=False, kw_only=True)
class Network:
    """At least one layer, in an order in which they can run. Each tensor is written once."""

    input: str
    input_shape: Shape
    layers: tuple[Layer, ...]
    output: str
    constants: Mapping[str, Floats] = field(default_factory=dict)
    """Operands of `Elementwise` layers that are the same for every image; they have no batch."""
    encodings: Mapping[str, Encoding] = field(default_factory=dict)
    """One for each tensor of bytes. Layers carry their own constants: engines need only keys."""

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
