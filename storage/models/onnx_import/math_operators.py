"""ONNX's arithmetic, activations, matrix products, reductions and softmax."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Literal

import numpy as np

from gatewright.kernels.network.graph import Activation, ActivationKind, Operation, Window
from gatewright.storage.models.onnx_import.node import Node, Operator
from gatewright.storage.models.onnx_import.tensors import (
    Constant,
    Tensor,
    TensorBuilder,
    Value,
    checked_axis,
)


def _activation(
    kind: ActivationKind, node: Node, build: TensorBuilder, **defaults: float
) -> Tensor:
    parameters = {name: node.attribute(name, default) for name, default in defaults.items()}
    return build.activate(node.tensor(), Activation(kind, **parameters))


def _clip(node: Node, build: TensorBuilder) -> Tensor:
    low, high = node.number("min", 1, -math.inf), node.number("max", 2, math.inf)
    return build.activate(node.tensor(), Activation("clip", low, high))


def _selu(node: Node, build: TensorBuilder) -> Tensor:
    alpha, gamma = node.attribute("alpha", 1.6732632), node.attribute("gamma", 1.050701)
    return build.activate(node.tensor(), Activation("elu", alpha, gamma))


def _gelu(node: Node, build: TensorBuilder) -> Tensor:
    x = node.tensor()
    if node.attribute("approximate") == "tanh":
        factor = build.combine("multiply", build.combine("multiply", x, x), 0.044715)
        cubic = build.combine("multiply", x, build.combine("add", factor, 1.0))
        scaled = build.combine("multiply", cubic, math.sqrt(2 / math.pi))
        curve = build.activate(scaled, Activation("tanh"))
    else:
        curve = build.activate(build.combine("multiply", x, math.sqrt(0.5)), Activation("erf"))
    half = build.combine("multiply", x, 0.5)
    return build.combine("multiply", half, build.combine("add", curve, 1.0))


def _mish(node: Node, build: TensorBuilder) -> Tensor:
    x = node.tensor()
    gate = build.activate(build.activate(x, Activation("softplus")), Activation("tanh"))
    return build.combine("multiply", x, gate)


def _swish(node: Node, build: TensorBuilder) -> Tensor:
    x = node.tensor()
    scaled = _scaled(x, node.attribute("alpha", 1.0), build)
    return build.combine("multiply", x, build.activate(scaled, Activation("sigmoid")))


def _scaled(x: Tensor, factor: float, build: TensorBuilder) -> Tensor:
    return x if factor == 1 else build.combine("multiply", x, factor)


def _binary(operation: Operation, node: Node, build: TensorBuilder) -> Tensor:
    return build.combine(operation, node.value(0), node.value(1))


def _variadic(operation: Operation, node: Node, build: TensorBuilder) -> Tensor:
    # Starting from a computed operand, no step joins two constants.
    first = [isinstance(value, Tensor) for value in node.inputs].index(True)
    result = node.tensor(first)
    for position in range(len(node.inputs)):
        if position != first:
            result = build.combine(operation, result, node.value(position))
    return result


def _mean(node: Node, build: TensorBuilder) -> Tensor:
    return _scaled(_variadic("add", node, build), 1 / len(node.inputs), build)


def _reshaped(x: Value, shape: Sequence[int], build: TensorBuilder) -> Value:
    return build.reshape(x, shape) if isinstance(x, Tensor) else x.reshape(shape)


def _fully_connected(x: Tensor, matrix: Constant, build: TensorBuilder) -> Tensor:
    """x @ matrix as a 1 x 1 convolution, in which each row of x is one position."""
    layers = build.layers
    features, outputs = matrix.shape
    rows = math.prod(x.shape[:-1]) // build.batch
    columns = layers.transpose(layers.reshape(x.name, (rows, features)), (1, 0))
    name = layers.convolve(
        layers.reshape(columns, (features, rows, 1)),
        matrix.T[:, :, np.newaxis, np.newaxis],
        np.zeros(outputs),
        Window(),
    )
    name = layers.transpose(layers.reshape(name, (outputs, rows)), (1, 0))
    return build.tensor(name, (*x.shape[:-1], outputs))


def _product(left: Value, right: Value, build: TensorBuilder) -> Tensor:
    """As `numpy.matmul`."""
    a = _reshaped(left, (1, *left.shape), build) if left.ndim == 1 else left
    b = _reshaped(right, (*right.shape, 1), build) if right.ndim == 1 else right
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"shapes {left.shape} and {right.shape} cannot be multiplied")
    if isinstance(a, Tensor) and not isinstance(b, Tensor) and b.ndim == 2:
        result = _fully_connected(a, b, build)
    else:
        rows = _reshaped(a, (*a.shape, 1), build)
        columns = _reshaped(b, (*b.shape[:-2], 1, *b.shape[-2:]), build)
        result = build.reduce(build.combine("multiply", rows, columns), "sum", [-2])
    shape = list(np.broadcast_shapes(a.shape[:-2], b.shape[:-2]))
    shape += left.shape[-2:-1]
    shape += right.shape[-1:] if right.ndim > 1 else ()
    return build.reshape(result, shape)


def _gemm(node: Node, build: TensorBuilder) -> Tensor:
    def matrix(position: int, flag: str) -> Value:
        x = node.value(position)
        if not node.attribute(flag, 0) or x.ndim < 2:
            return x
        order = (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)
        return build.transpose(x, order) if isinstance(x, Tensor) else x.transpose(order)

    alpha, beta = node.attribute("alpha", 1.0), node.attribute("beta", 1.0)
    a, b = matrix(0, "transA"), matrix(1, "transB")
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        product: Value = _scaled(_product(a, b, build), alpha, build)
    else:
        product = alpha * (a.astype(np.float64) @ b)
    if isinstance(product, Tensor) and not (beta and node.has_input(2)):
        return product
    c = node.value(2)
    term = _scaled(c, beta, build) if isinstance(c, Tensor) else beta * c.astype(np.float64)
    return build.combine("add", product, term)


def _reduce(kind: Literal["sum", "mean", "max"], node: Node, build: TensorBuilder) -> Tensor:
    x = node.tensor()
    keep, empty_is_none = node.attribute("keepdims", 1), node.attribute("noop_with_empty_axes", 0)
    axes = [checked_axis(axis, x.ndim) for axis in node.integers("axes", 1)]
    if not axes and not empty_is_none:
        axes = list(range(x.ndim))
    reduced = build.reduce(x, kind, axes)
    if keep:
        return reduced
    return build.reshape(reduced, [n for axis, n in enumerate(x.shape) if axis not in axes])


def _softmax(node: Node, build: TensorBuilder, *, log: bool) -> Tensor:
    x = node.tensor()
    if node.opset >= 13:
        return build.softmax(x, node.attribute("axis", -1), log=log)
    # Older opsets take all the axes from `axis` on as one.
    axis = checked_axis(node.attribute("axis", 1), x.ndim)
    flat = build.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))
    return build.reshape(build.softmax(flat, -1, log=log), x.shape)


MATH_OPERATORS: dict[str, Operator] = {
    "Abs": partial(_activation, "abs"),
    "Add": partial(_binary, "add"),
    "Clip": _clip,
    "Div": partial(_binary, "divide"),
    "Elu": partial(_activation, "elu", alpha=1.0, beta=1.0),
    "Erf": partial(_activation, "erf"),
    "Exp": partial(_activation, "exp"),
    "Gelu": _gelu,
    "Gemm": _gemm,
    "HardSigmoid": partial(_activation, "hard_sigmoid", alpha=0.2, beta=0.5),
    "HardSwish": partial(_activation, "hard_swish", alpha=1 / 6, beta=0.5),
    "LeakyRelu": partial(_activation, "leaky_relu", alpha=0.01),
    "Log": partial(_activation, "log"),
    "LogSoftmax": partial(_softmax, log=True),
    "MatMul": lambda node, build: _product(node.value(0), node.value(1), build),
    "Max": partial(_variadic, "maximum"),
    "Mean": _mean,
    "Min": partial(_variadic, "minimum"),
    "Mish": _mish,
    "Mul": partial(_binary, "multiply"),
    "Neg": lambda node, build: build.combine("multiply", node.tensor(), -1.0),
    "PRelu": partial(_binary, "prelu"),
    "Pow": partial(_binary, "power"),
    "Reciprocal": lambda node, build: build.combine("divide", 1.0, node.tensor()),
    "ReduceMax": partial(_reduce, "max"),
    "ReduceMean": partial(_reduce, "mean"),
    "ReduceSum": partial(_reduce, "sum"),
    "Relu": partial(_activation, "relu"),
    "Selu": _selu,
    "Sigmoid": partial(_activation, "sigmoid"),
    "Softmax": partial(_softmax, log=False),
    "Softplus": partial(_activation, "softplus"),
    "Sqrt": partial(_activation, "sqrt"),
    "Sub": partial(_binary, "subtract"),
    "Sum": partial(_variadic, "add"),
    "Swish": _swish,
    "Tanh": partial(_activation, "tanh"),
}
