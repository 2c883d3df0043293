"""Sliding windows over batches of feature maps, for the float32 and the 8-bit references."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from gatewright.kernels.network import graph
from gatewright.kernels.network.graph import Shape

AnyConvolution = graph.Convolution | graph.ByteConvolution
AnyPooling = graph.Pooling | graph.ByteMean

# The most float64 values that a convolution unfolds or converts at a time, beyond one image's.
_BLOCK_VALUES = 1 << 21


def convolve(layer: AnyConvolution, x: NDArray[Any], padding: int) -> NDArray[np.float64]:
    """The sums without their bias. Those of bytes are exact: they stay far below 2 ** 53."""
    filters, rows, columns = layer.shape
    weights = layer.weights.reshape(layer.groups, filters // layer.groups, -1)
    groups, group_filters, depth = weights.shape
    windows = _windows(layer, x, padding)
    sums = np.empty((groups, group_filters, len(x), rows * columns))
    for images in _blocks(len(x), groups * depth * rows * columns):
        unfolded = windows[images].transpose(1, 4, 5, 0, 2, 3).astype(np.float64, order="C")
        unfolded = unfolded.reshape(groups, depth, -1)
        for block in _blocks(group_filters, groups * depth):
            target = sums[:, block, images]
            target[...] = (weights[:, block].astype(np.float64) @ unfolded).reshape(target.shape)
    return sums.reshape(filters, len(x), rows, columns).swapaxes(0, 1)


def fold(layer: AnyPooling, x: NDArray[Any], combine: np.ufunc, start: float) -> NDArray[Any]:
    """Combines each window's cells, in the type of `start`, which also stands outside the map."""
    windows = _windows(layer, x, start)
    result = np.full(windows.shape[:4], start)
    for row, column in np.ndindex(*layer.window.size):
        combine(result, windows[..., row, column], out=result)
    return result


def divisors(layer: graph.Pooling, size: Shape) -> NDArray[np.int64]:
    """How many cells each of a mean's windows counts, on a map of `size`."""
    window, counts = layer.window, []
    for axis, end in enumerate(size):
        first = 0
        if layer.count_padding:
            first, end = -window.pads[axis], end + window.pads[axis + 2]
        cells = window.cells(axis, layer.shape[axis + 1])
        counts.append(((cells >= first) & (cells < end)).sum(axis=1))
    return np.asarray(np.outer(*counts))


def sum_over_channels(x: NDArray[Any], size: int) -> NDArray[Any]:
    """For channel c, the sum over those of c - (size - 1) // 2 to c + size // 2 that exist."""
    padded = np.pad(x, [(0, 0), ((size - 1) // 2, size // 2), (0, 0), (0, 0)])
    return np.asarray(sliding_window_view(padded, size, axis=1).sum(axis=-1))


def _windows(layer: AnyConvolution | AnyPooling, x: NDArray[Any], fill: float) -> NDArray[Any]:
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
