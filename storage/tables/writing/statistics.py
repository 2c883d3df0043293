"""Column statistics in float64. The order of every sum is fixed by the rows alone."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from gatewright.kernels.logistic.moments import Columns, Moments, Weighted
from gatewright.storage.tables.manifest import ColumnStatistics

Floats = NDArray[np.float64]

SAMPLE_VALUES = 2**20
GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Summary:
    """What the statistics need to know of some consecutive rows."""

    plain: Moments
    weighted: Moments
    minimum: Floats
    maximum: Floats
    squared_weights: float

    @classmethod
    def of(cls, shard: Weighted, columns: Columns) -> Self:
        rows, weights = shard
        squared_weights = len(rows) if weights is None else float(np.square(weights).sum())
        return cls(*columns, squared_weights)

    def merged(self, other: "Summary") -> "Summary":
        plain, is_plain = self.plain.merged(other.plain), self.weighted is self.plain
        return Summary(
            plain,
            plain if is_plain else self.weighted.merged(other.weighted),
            np.minimum(self.minimum, other.minimum),
            np.maximum(self.maximum, other.maximum),
            self.squared_weights + other.squared_weights,
        )

    def statistics(self, median: Floats, spread: Floats) -> ColumnStatistics:
        largest_deviation = np.maximum(self.maximum - median, median - self.minimum)
        # Weights are relative, as in Spark: their scale does not matter.
        correction = self.squared_weights / (self.weighted.weight or 1.0)
        return ColumnStatistics(
            mean=np.clip(self.plain.mean, self.minimum, self.maximum),
            std=self._std(self.plain, 1.0),
            minimum=self.minimum,
            maximum=self.maximum,
            median=median,
            spread=np.where(spread > 0, spread, largest_deviation),
            weighted_mean=np.clip(self.weighted.mean, self.minimum, self.maximum),
            weighted_std=self._std(self.weighted, correction),
        )

    def _std(self, moments: Moments, correction: float) -> Floats:
        freedom = moments.weight - correction
        if freedom <= 0:
            return np.zeros_like(moments.mean)
        return np.where(self.minimum == self.maximum, 0.0, np.sqrt(moments.squares / freedom))


def sample_positions(rows: int, features: int) -> NDArray[np.int64]:
    """Sorted row numbers, spread evenly but with no period that the data could share."""
    count = min(max(SAMPLE_VALUES // features, 64), 8192)
    if rows <= count:
        return np.arange(rows)
    return np.unique((np.arange(count) * GOLDEN_RATIO % 1 * rows).astype(np.int64))


@np.errstate(all="ignore")  # The range may not be checked yet.
def median_and_spread(sample: NDArray[Any]) -> tuple[Floats, Floats]:
    columns = np.array(sample.T, dtype=np.float64, order="C")
    columns.sort(axis=1)
    median = _median_from(columns, np.zeros(len(columns), dtype=np.int64))
    columns -= median[:, None]
    np.abs(columns, out=columns).sort(axis=1)
    zeros = np.count_nonzero(columns == 0, axis=1)
    return median, _median_from(columns, np.minimum(zeros, len(sample) - 1))


def _median_from(ordered: Floats, first: NDArray[np.int64]) -> Floats:
    """The median of each sorted row, from its entry `first` on."""
    each, ends = np.arange(len(ordered)), first + ordered.shape[1]
    median: Floats = (ordered[each, (ends - 1) // 2] + ordered[each, ends // 2]) / 2
    return median
