"""What each layer computes, in NumPy. Arithmetic is float64, and floats are stored as float32.

Arrays here have the batch as their first axis, so a layer's axis i is their axis i + 1.
"""

from collections.abc import Callable, Sequence
from typing import Any, assert_never

import numpy as np
from numpy.typing import NDArray

from gatewright.kernels.network import graph, windows
from gatewright.kernels.network.byte_reference import run_byte_layer
from gatewright.kernels.network.graph import Activation, Floats, Layer, Network

Array = NDArray[np.floating[Any]]
Tensor = NDArray[Any]
"""Float32 or bytes."""

_OPERATIONS: dict[graph.Operation, Callable[[Array, Array], Array]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "power": np.power,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "prelu": lambda x, slope: np.where(x >= 0, x, x * slope),
}


def run_network(network: Network, images: NDArray[Any]) -> Floats:
    """The output for a batch. A tensor is let go as soon as nothing more reads it."""
    last_reader = {name: layer for layer in network.layers for name in layer.inputs}
    tensors = _starting_tensors(network, images)
    for layer in network.layers:
        tensors[layer.output] = run_layer(layer, [tensors[name] for name in layer.inputs])
        for name in set(layer.inputs) - {network.output}:
            if last_reader[name] is layer:
                del tensors[name]
    return tensors[network.output]


def trace_network(network: Network, images: NDArray[Any]) -> dict[str, Tensor]:
    """The input and every layer's output for a batch, by name."""
    tensors = _starting_tensors(network, images)
    for layer in network.layers:
        tensors[layer.output] = run_layer(layer, [tensors[name] for name in layer.inputs])
    return {name: values for name, values in tensors.items() if name not in network.constants}


def run_layer(layer: Layer, inputs: Sequence[Tensor]) -> Tensor:
    """One layer's output. A constant operand is passed with a batch of one."""
    # Infinities and NaNs are answers here, as they are on a device.
    with np.errstate(all="ignore"):
        if isinstance(layer, graph.ByteLayer):
            return np.ascontiguousarray(run_byte_layer(layer, inputs))
        stored = np.uint8 if inputs[0].dtype == np.uint8 else np.float32
        return np.ascontiguousarray(_compute(layer, inputs), stored)


def activate(activation: Activation, x: Array) -> Array:
    alpha, beta = activation.alpha, activation.beta
    formulas: dict[graph.ActivationKind, Callable[[], Array]] = {
        "identity": lambda: x,
        "relu": lambda: np.maximum(x, 0),
        "clip": lambda: np.minimum(np.maximum(x, alpha), beta),
        "leaky_relu": lambda: np.where(x >= 0, x, alpha * x),
        "elu": lambda: beta * np.where(x > 0, x, alpha * np.expm1(x)),
        "sigmoid": lambda: 1 / (1 + np.exp(-x)),
        "silu": lambda: x / (1 + np.exp(-x)),
        "hard_sigmoid": lambda: np.clip(alpha * x + beta, 0, 1),
        "hard_swish": lambda: x * np.clip(alpha * x + beta, 0, 1),
        "tanh": lambda: np.tanh(x),
        "softplus": lambda: np.logaddexp(x, 0),
        "erf": lambda: _erf(x),
        "exp": lambda: np.exp(x),
        "log": lambda: np.log(x),
        "sqrt": lambda: np.sqrt(x),
        "abs": lambda: np.abs(x),
    }
    return formulas[activation.kind]()


def _erf(x: Array) -> Array:
    from scipy.special import erf  # Slow to import, and few networks need it.

    return np.asarray(erf(x))


def _starting_tensors(network: Network, images: NDArray[Any]) -> dict[str, Tensor]:
    if images.shape[1:] != network.input_shape:
        raise ValueError(f"expected images of shape {network.input_shape}, not {images.shape[1:]}")
    tensors = {name: values[np.newaxis] for name, values in network.constants.items()}
    tensors[network.input] = images.astype(np.float32, copy=False)
    return tensors


def _compute(layer: graph.FloatLayer, inputs: Sequence[Tensor]) -> Array:
    x = inputs[0]
    match layer:
        case graph.Convolution():
            sums = windows.convolve(layer, x, 0)
            sums += layer.bias[:, np.newaxis, np.newaxis]
            for residual in inputs[1:]:
                sums += residual
            return activate(layer.activation, sums)
        case graph.Pooling():
            return _pool(layer, x)
        case graph.LocalResponseNorm():
            return _normalize_locally(layer, x.astype(np.float64))
        case graph.Elementwise():
            combined = _OPERATIONS[layer.operation](x.astype(np.float64), inputs[1])
            return activate(layer.activation, combined)
        case graph.Activate():
            return activate(layer.activation, x.astype(np.float64))
        case graph.Concat():
            return np.concatenate(inputs, axis=layer.axis + 1)
        case graph.Reshape():
            return x.reshape(len(x), *layer.shape)
        case graph.Transpose():
            return x.transpose(0, *(axis + 1 for axis in layer.order))
        case graph.Gather():
            indices = np.array(layer.indices)
            taken = x.take(indices, axis=layer.axis + 1)
            np.moveaxis(taken, layer.axis + 1, 0)[indices < 0] = layer.fill
            return taken
        case graph.Reduce():
            reduce = getattr(np, layer.kind)
            return np.asarray(reduce(x.astype(np.float64), axis=layer.axis + 1, keepdims=True))
        case graph.Softmax():
            return _softmax(layer, x.astype(np.float64))
        case _:
            assert_never(layer)


def _pool(layer: graph.Pooling, x: Tensor) -> Array:
    if layer.kind == "max":
        lowest = 0 if x.dtype == np.uint8 else -np.inf
        return windows.fold(layer, x, np.maximum, lowest)
    return np.asarray(windows.fold(layer, x, np.add, 0.0) / windows.divisors(layer, x.shape[2:]))


def _normalize_locally(layer: graph.LocalResponseNorm, x: Array) -> Array:
    sums = windows.sum_over_channels(x * x, layer.size)
    return np.asarray(x / (layer.bias + layer.alpha / layer.size * sums) ** layer.beta)


def _softmax(layer: graph.Softmax, x: Array) -> Array:
    axis = layer.axis + 1
    shifted = x - x.max(axis=axis, keepdims=True)
    logs = shifted - np.log(np.exp(shifted).sum(axis=axis, keepdims=True))
    return np.asarray(logs if layer.log else np.exp(logs))
