"""What calibration remembers of a tensor, and the encoding that suits it best."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from gatewright.kernels.network.graph import Encoding, Floats

# A float's sign, exponent and five more bits name its bin. Bins are then 3% wide at any magnitude,
# so one pass is enough, and what different workers counted can be added.
_DROPPED_BITS = 18
_SHARES_TRIED = np.geomspace(1, 1 / 8, 49)
# Leaves the reciprocal of a scale, and the product of two, within float32.
SMALLEST_SCALE = 1e-18


@dataclass(frozen=True)
class Statistics:
    images: int
    lowest: float
    highest: float
    channel_sums: NDArray[np.float64]
    """Over the images, of each one's mean at each position of axis 0."""
    bins: NDArray[np.intp]
    counts: NDArray[np.intp]

    @classmethod
    def of(cls, batch: Floats) -> Self:
        counts = np.bincount(batch.ravel(order="K").view(np.uint32) >> _DROPPED_BITS)
        bins = np.flatnonzero(counts)
        with np.errstate(all="ignore"):
            sums = batch.mean(axis=tuple(range(2, batch.ndim))).sum(axis=0, dtype=np.float64)
        return cls(len(batch), float(batch.min()), float(batch.max()), sums, bins, counts[bins])

    def __add__(self, other: Self) -> Self:
        bins = np.union1d(self.bins, other.bins)
        counts = np.zeros_like(bins)
        for part in (self, other):
            counts[np.searchsorted(bins, part.bins)] += part.counts
        return type(self)(
            self.images + other.images,
            float(np.minimum(self.lowest, other.lowest)),
            float(np.maximum(self.highest, other.highest)),
            self.channel_sums + other.channel_sums,
            bins,
            counts,
        )

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite([self.lowest, self.highest]).all())

    @property
    def channel_means(self) -> NDArray[np.float64]:
        return self.channel_sums / self.images

    def best_encoding(self, low: float = -np.inf, high: float = np.inf) -> Encoding:
        """The range with the least squared error from rounding and clipping together.

        Values beyond `low` and `high` may be clipped at no cost.
        """
        middles = (self.bins.astype(np.uint32) << _DROPPED_BITS) | (1 << (_DROPPED_BITS - 1))
        low, high = min(max(low, self.lowest), 0), max(min(high, self.highest), 0)
        if low == high:
            return spanning(low, high)
        values = np.clip(middles.view(np.float32).astype(np.float64), low, high)
        lows, highs = low * _SHARES_TRIED[:, np.newaxis], high * _SHARES_TRIED[:, np.newaxis]
        below = np.maximum(lows - values, 0) ** 2 @ self.counts
        above = np.maximum(values - highs, 0) ** 2 @ self.counts
        steps = (highs.T - lows) / 255
        # Zero is always exact, and what lies close to it loses no more than itself.
        rounded = self.counts[np.abs(values) > steps.min() / 4].sum()
        errors = below[:, np.newaxis] + above + rounded * steps**2 / 12
        best_low, best_high = np.unravel_index(errors.argmin(), errors.shape)
        return spanning(lows.item(best_low), highs.item(best_high))


def spanning(low: float, high: float) -> Encoding:
    """The encoding of a range, widened to hold an exact zero."""
    low, high = min(low, 0), max(high, 0)
    scale = float(np.float32(max((high - low) / 255 or 1 / 255, SMALLEST_SCALE)))
    return Encoding(scale, round(-low / scale))
