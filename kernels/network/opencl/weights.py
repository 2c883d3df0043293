"""A convolution's weights, in the forms that the kernels read."""

import numpy as np

from gatewright.kernels.network.graph import Convolution, Floats
from gatewright.kernels.network.opencl.tiles import ceil_div, round_up
from gatewright.kernels.target import Target, page_aligned

NARROWEST_GROUP = {"cpu": 16, "gpu": 32}
# A window of three as a polynomial, evaluated at winograd.cl's six points and scaled to suit it.
WINOGRAD_POINTS = np.array(
    [
        [1 / 4, 0, 0],
        [-1 / 6, -1 / 6, -1 / 6],
        [-1 / 6, 1 / 6, -1 / 6],
        [1 / 24, 1 / 12, 1 / 6],
        [1 / 24, -1 / 12, 1 / 6],
        [0, 0, 1],
    ]
)


def groups_to_merge(layer: Convolution, target: Target) -> int:
    most = NARROWEST_GROUP["gpu" if target.is_gpu else "cpu"] // (layer.shape[0] // layer.groups)
    return max(count for count in range(1, max(1, most) + 1) if layer.groups % count == 0)


def group_matrices(weights: Floats, groups: int, merged: int) -> Floats:
    """The right matrix of each product in product.cl: (groups, depth, outputs).

    Every `merged` groups become one, with zeros between them, so that narrow groups fill a vector.
    """
    channels, inputs, *window = weights.shape
    outputs = channels // groups
    apart = weights.reshape(groups // merged, merged, outputs, inputs, -1).transpose(0, 4, 1, 3, 2)
    if merged > 1:
        together = np.zeros((*apart.shape[:4], merged, outputs), np.float32)
        for group in range(merged):
            together[:, :, group, :, group] = apart[:, :, group]
        apart = together
    return apart.reshape(groups // merged, window[0] * window[1] * merged * inputs, -1)


def winograd_matrices(weights: Floats) -> Floats:
    """One matrix for each of the 36 points: (36, inputs, outputs)."""
    outputs, inputs, _, _ = weights.shape
    cells = np.ascontiguousarray(weights.reshape(outputs, inputs, 9).T).reshape(9, -1)
    both_axes = np.kron(WINOGRAD_POINTS, WINOGRAD_POINTS).astype(np.float32)
    points: Floats = both_axes @ cells
    return points.reshape(36, inputs, outputs)


def in_panels(matrices: Floats, width: int, depth_multiple: int = 1) -> Floats:
    """Matrices cut into `width` columns, padded with zeros: (groups, panels, depth, width)."""
    groups, depth, outputs = matrices.shape
    shape = (groups, ceil_div(outputs, width), round_up(depth, depth_multiple), width)
    panels = page_aligned(shape, np.float32)
    for panel in range(shape[1]):
        columns = matrices[:, :, panel * width : (panel + 1) * width]
        panels[:, panel, :depth, : columns.shape[2]] = columns
    return panels


def in_steps(panels: Floats, terms: int) -> Floats:
    """`in_panels`' result in product_tensor_cores.cl's order, and still under its own shape."""
    steps = panels.reshape(-1, terms, panels.shape[3] // 16, 4, 2, 2)
    return steps.transpose(0, 2, 4, 3, 5, 1).reshape(panels.shape)
