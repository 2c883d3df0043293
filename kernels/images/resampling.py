"""The fixed-point weights with which Pillow resizes a picture of bytes along one axis."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

WEIGHT_BITS = 22
Reals = NDArray[np.float64]


def _triangle(x: Reals) -> Reals:
    return np.maximum(1 - x, 0)


def _cubic(x: Reals) -> Reals:
    """Keys's, with a = -1/2."""
    outer = np.where(x < 2, (((x - 5) * x + 8) * x - 4) * -0.5, 0)
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, outer)


# Each with its radius. Filters made of sines would depend on the last bit of a maths library.
FILTERS: dict[str, tuple[Callable[[Reals], Reals], int]] = {
    "bilinear": (_triangle, 1),
    "bicubic": (_cubic, 2),
}


class Taps(NamedTuple):
    table: bytes
    """Rows of int32 with a column for each output: its first input, their number, their weights."""
    inputs: range
    """All that are read."""
    outputs: int


@lru_cache(maxsize=1024)
def taps(size: int, resized: int, kept: range, interpolation: str) -> Taps:
    """For the `kept` outputs, when `size` samples become `resized`."""
    weight_at, radius = FILTERS[interpolation]
    scale = size / resized
    stretch = max(scale, 1.0)
    centres = (np.arange(kept.start, kept.stop) + 0.5) * scale
    firsts = np.maximum((centres - radius * stretch + 0.5).astype(np.int32), 0)
    stops = np.minimum((centres + radius * stretch + 0.5).astype(np.int32), size)
    inputs = firsts + np.arange((stops - firsts).max())[:, None]
    weights = weight_at(np.abs((inputs - centres + 0.5) * (1 / stretch))) * (inputs < stops)
    weights /= weights.cumsum(axis=0)[-1]  # `sum` may add in another order.
    fixed = (weights * (1 << WEIGHT_BITS) + np.copysign(0.5, weights)).astype(np.int32)
    table = np.vstack([firsts, stops - firsts, fixed]).tobytes()
    return Taps(table, range(firsts[0], stops[-1]), len(kept))
