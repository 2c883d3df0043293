"""An 8-bit convolution's constants, in the forms that the kernels read."""

import numpy as np
from numpy.typing import NDArray

from gatewright.kernels.network.graph import ByteConvolution, Integers, Requantization
from gatewright.kernels.network.opencl.layout import padded

Weights = NDArray[np.int8]


def filter_rows(layer: ByteConvolution, merged: int) -> Weights:
    """(groups, outputs, window height, window width x inputs).

    Every `merged` groups become one, with zeros between them, so that narrow groups fill a panel.
    """
    filters, inputs, height, width = layer.weights.shape
    groups, outputs = layer.groups // merged, filters // layer.groups
    apart = np.moveaxis(layer.weights.reshape(groups, merged, outputs, inputs, height, width), 3, 5)
    together = np.zeros((groups, merged, outputs, height, width, merged, inputs), np.int8)
    for group in range(merged):
        together[:, group, ..., group, :] = apart[:, group]
    return together.reshape(groups, merged * outputs, height, -1)


def cpu_panels(filters: Weights, width: int) -> NDArray[np.int32]:
    """From (groups, outputs, depth) to (groups, panels, depth / 4, width) quads of weights."""
    quads = padded(filters, width, 4).view(np.int32)
    return quads.reshape(len(filters), -1, width, quads.shape[2]).swapaxes(2, 3)


def winograd_panels(filters: Weights, span: int, width: int, chunk: int) -> NDArray[np.int32]:
    """From (outputs, inputs, 3, 3) to winograd_avx.cl's pairs of shorts.

    They are (spans, chunks, 36, panels, chunk / 2, width). Each axis is spread to 24 times the
    usual values, which are then whole numbers, but its last point to only 6 times.
    """
    by_spans = padded(filters, span, 1, 1, 1).reshape(-1, span // width, width, *filters.shape[1:])
    by_pairs = by_spans.reshape(*by_spans.shape[:3], -1, chunk // 2, 2, 3, 3)
    cells = by_pairs.transpose(0, 3, 6, 7, 1, 4, 2, 5).astype(np.int16, order="C")
    points = np.empty((*cells.shape[:2], 6, 6, *cells.shape[4:]), np.int16)
    # A chunk at a time, which stays in the cache.
    for at in np.ndindex(cells.shape[:2]):
        points[at] = _spread(_spread(cells[at]))
    return points.view(np.int32)


def _spread(cells: NDArray[np.int16]) -> NDArray[np.int16]:
    """The first axis, of 3 cells, becomes the second, of 6 points."""
    first, middle, last = cells
    near, far = -4 * (first + last), first + 4 * last
    ends = 6 * first, 6 * last
    inner = near - 4 * middle, near + 4 * middle, far + 2 * middle, far - 2 * middle
    return np.stack([ends[0], *inner, ends[1]], axis=1)


def scales(layer: ByteConvolution, bias: Integers, groups: int, width: int, lanes: int) -> Integers:
    """The `Scales` of requantize.cl, with each group's channels padded to a multiple of `width`."""
    fields = np.zeros((4, len(bias)), np.int32)
    fields[0], rule = bias, layer.rescaling
    if isinstance(rule, Requantization):
        fields[1], fields[2] = rule.shifts, rule.multipliers
        fields[3] = 0 if rule.wrapping_bias is None else rule.wrapping_bias
    else:
        fields[2] = rule.astype(np.float32).view(np.int32)
    return padded(fields.reshape(4, groups, -1), width).reshape(4, -1, lanes).swapaxes(0, 1)
