"""What each layer computes, in NumPy. Arithmetic is float64, and each output is stored as float32.

Arrays here have the batch as their first axis, so a layer's axis i is their axis i + 1.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, assert_never

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from gatewright.kernels.network import graph
from gatewright.kernels.network.graph import Activation, Floats, Layer, Network

Array = NDArray[np.floating[Any]]

# The most float64 values that a convolution unfolds or converts at a time, beyond one image's.
_BLOCK_VALUES = 1 << 21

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


def trace_network(network: Network, images: NDArray[Any]) -> dict[str, Floats]:
    """The input and every layer's output for a batch, by name."""
    tensors = _starting_tensors(network, images)
    for layer in network.layers:
        tensors[layer.output] = run_layer(layer, [tensors[name] for name in layer.inputs])
    return {name: values for name, values in tensors.items() if name not in network.constants}


def run_layer(layer: Layer, inputs: Sequence[Floats]) -> Floats:
    """One layer's output. A constant operand is passed with a batch of one."""
    # Infinities and NaNs are answers here, as they are on a device.
    with np.errstate(all="ignore"):
        return np.ascontiguousarray(_compute(layer, inputs), np.float32)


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


def _starting_tensors(network: Network, images: NDArray[Any]) -> dict[str, Floats]:
    if images.shape[1:] != network.input_shape:
        raise ValueError(f"expected images of shape {network.input_shape}, not {images.shape[1:]}")
    tensors = {name: values[np.newaxis] for name, values in network.constants.items()}
    tensors[network.input] = images.astype(np.float32, copy=False)
    return tensors


def _compute(layer: Layer, inputs: Sequence[Floats]) -> Array:
    x = inputs[0]
    match layer:
        case graph.Convolution():
            sums = _convolve(layer, x)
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


def _windows(layer: graph.Convolution | graph.Pooling, x: Array, fill: float) -> Array:
    """A view of shape (images, channels, rows, columns, window height, window width)."""
    window = layer.window
    padding, spans = [(0, 0), (0, 0)], []
    for axis in (0, 1):
        cells = window.cells(axis, layer.shape[axis + 1])
        padding.append((window.pads[axis], max(0, cells[-1, -1] + 1 - x.shape[axis + 2])))
        spans.append(cells[0, -1] - cells[0, 0] + 1)
    if np.any(padding):
        x = np.pad(x, padding, constant_values=fill)
    views = sliding_window_view(x, spans, axis=(2, 3))
    down, across = window.strides
    views = views[:, :, ::down, ::across, :: window.dilations[0], :: window.dilations[1]]
    return views[:, :, : layer.shape[1], : layer.shape[2]]


def _blocks(count: int, values_each: int) -> Iterator[slice]:
    step = max(1, _BLOCK_VALUES // values_each)
    return (slice(start, start + step) for start in range(0, count, step))


def _convolve(layer: graph.Convolution, x: Floats) -> NDArray[np.float64]:
    filters, rows, columns = layer.shape
    weights = layer.weights.reshape(layer.groups, filters // layer.groups, -1)
    groups, group_filters, depth = weights.shape
    windows = _windows(layer, x, 0.0)
    sums = np.empty((groups, group_filters, len(x), rows * columns))
    for images in _blocks(len(x), groups * depth * rows * columns):
        unfolded = windows[images].transpose(1, 4, 5, 0, 2, 3).astype(np.float64, order="C")
        unfolded = unfolded.reshape(groups, depth, -1)
        for block in _blocks(group_filters, groups * depth):
            target = sums[:, block, images]
            target[...] = (weights[:, block].astype(np.float64) @ unfolded).reshape(target.shape)
    return sums.reshape(filters, len(x), rows, columns).swapaxes(0, 1)


def _pool(layer: graph.Pooling, x: Floats) -> Array:
    window = layer.window
    start, combine = (-np.inf, np.maximum) if layer.kind == "max" else (0.0, np.add)
    windows = _windows(layer, x, start)
    result = np.full(windows.shape[:4], start)
    for row, column in np.ndindex(*window.size):
        combine(result, windows[..., row, column], out=result)
    if layer.kind == "max":
        return result
    counts = []
    for axis in (0, 1):
        first, end = 0, x.shape[axis + 2]
        if layer.count_padding:
            first, end = -window.pads[axis], end + window.pads[axis + 2]
        cells = window.cells(axis, layer.shape[axis + 1])
        counts.append(((cells >= first) & (cells < end)).sum(axis=1))
    result /= np.outer(*counts)
    return result


def _normalize_locally(layer: graph.LocalResponseNorm, x: Array) -> Array:
    reach = ((layer.size - 1) // 2, layer.size // 2)
    squares = np.pad(x * x, [(0, 0), reach, (0, 0), (0, 0)])
    sums = sliding_window_view(squares, layer.size, axis=1).sum(axis=-1)
    return np.asarray(x / (layer.bias + layer.alpha / layer.size * sums) ** layer.beta)


def _softmax(layer: graph.Softmax, x: Array) -> Array:
    axis = layer.axis + 1
    shifted = x - x.max(axis=axis, keepdims=True)
    logs = shifted - np.log(np.exp(shifted).sum(axis=axis, keepdims=True))
    return np.asarray(logs if layer.log else np.exp(logs))
