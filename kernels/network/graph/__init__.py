"""The network description that importers write and every engine runs.

A tensor has a name and the shape it has for ONE image. Engines add a leading batch axis, which no
layer can refer to, so images never mix. Axes are in ONNX's order: a feature map is
(channels, height, width). That is its meaning; how an engine stores it is the engine's affair.
A sequence of tokens is a map of (channels, tokens, 1), and a linear layer on it a convolution.
A shape has at least one axis and no zeros.

A tensor is float32 or, if the network has an `Encoding` for it, unsigned bytes. The network's
input, output and constants are always float32. `Concat`, `Reshape`, `Transpose`, `Gather` and
max `Pooling` work on either type and keep it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import ClassVar, Literal

from gatewright.kernels.network.graph.byte_layers import (
    ByteConvolution,
    ByteElementwise,
    ByteLayer,
    ByteLookup,
    ByteMean,
    ByteResponseNorm,
    Bytes,
    Dequantize,
    Encoding,
    Equalization,
    Narrowing,
    Quantize,
    Requantization,
    is_depthwise,
)
from gatewright.kernels.network.graph.float_layers import (
    IDENTITY,
    WIDEST_HEAD,
    Activate,
    Activation,
    ActivationKind,
    Attention,
    BatchedProduct,
    Concat,
    Convolution,
    Elementwise,
    FloatLayer,
    Floats,
    Gather,
    GroupNorm,
    Integers,
    LayerNorm,
    LocalResponseNorm,
    Normalization,
    Operation,
    Pooling,
    Reduce,
    Resample,
    Reshape,
    Shape,
    Softmax,
    TopK,
    Transpose,
    Window,
)

__all__ = [
    "IDENTITY",
    "LARGEST_HALF",
    "WIDEST_HEAD",
    "Activate",
    "Activation",
    "ActivationKind",
    "Attention",
    "BatchedProduct",
    "ByteConvolution",
    "ByteElementwise",
    "ByteLayer",
    "ByteLookup",
    "ByteMean",
    "ByteResponseNorm",
    "Bytes",
    "Concat",
    "Convolution",
    "Dequantize",
    "Elementwise",
    "Encoding",
    "Equalization",
    "FloatLayer",
    "Floats",
    "Gather",
    "GroupNorm",
    "HalfNetwork",
    "Integers",
    "Layer",
    "LayerNorm",
    "LocalResponseNorm",
    "Narrowing",
    "Network",
    "Normalization",
    "Operation",
    "Pooling",
    "Precision",
    "Quantize",
    "Reduce",
    "Requantization",
    "Resample",
    "Reshape",
    "Shape",
    "Softmax",
    "TopK",
    "Transpose",
    "Window",
    "is_depthwise",
]

Layer = FloatLayer | ByteLayer
Precision = Literal["float32", "float16"]
LARGEST_HALF = 65504.0


@dataclass(frozen=True, eq=False, kw_only=True)
class Network:
    """At least one layer, in an order in which they can run. Each tensor is written once."""

    input: str
    input_shape: Shape
    layers: tuple[Layer, ...]
    output: str
    constants: Mapping[str, Floats] = field(default_factory=dict)
    """Operands that are the same for every image; they have no batch."""
    encodings: Mapping[str, Encoding] = field(default_factory=dict)
    """One for each tensor of bytes. Layers carry their own constants: engines need only keys."""
    precision: ClassVar[Precision] = "float32"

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

    @property
    def halves(self) -> frozenset[str]:
        """The tensors that are stored as float16."""
        return frozenset()

    def in_precision(self, precision: Precision) -> "Network":
        parts = {part.name: getattr(self, part.name) for part in fields(Network)}
        return HalfNetwork(**parts) if precision == "float16" else Network(**parts)


@dataclass(frozen=True, eq=False, kw_only=True)
class HalfNetwork(Network):
    """A float network that an engine may round: its weights, and the `halves` that it chooses."""

    precision: ClassVar[Precision] = "float16"
    halves: frozenset[str] = frozenset()
