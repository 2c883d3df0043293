"""From stored rows to the rows that a device holds, and to the few that the reducer keeps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from gatewright.kernels.logistic.problem import Floats, Rows

# Float64 temporaries of this many values stay in cache.
VALUES_PER_STEP = 1 << 15


class Sample(NamedTuple):
    """The reducer's share of a shard, standardised."""

    drawn: Rows
    """Rows that stand for the shard's curvature."""
    chances: Floats
    """The chance that each had of being drawn."""
    outliers: Rows
    """In float64: with a value of 1e9, float32 cannot tell two classes' logits apart. The device
    has zeros in place of their values, so it needs no row weights to leave them out."""


class Prepared(NamedTuple):
    rows: Rows
    outlier_positions: npt.NDArray[np.intp]
    outlier_values: Floats


@dataclass(frozen=True)
class Preparation:
    """Depends on the dataset and the settings alone, so any worker prepares a shard alike."""

    centre: Floats
    scale: Floats
    class_factors: Floats
    """Multiplies a row's stored weight, by class, so that the mean weight is 1."""
    class_rates: Floats
    """A row's chance of being drawn is its weight times the rate of its class ..."""
    column_rates: Floats
    """... plus the largest of its squared standardised values times their column's rate."""
    outlier_limits: Floats
    """A standardised value beyond its column's limit, if that is finite, makes an outlier."""
    outliers_per_shard: int

    def prepare(
        self, stored: npt.NDArray[Any], labels: npt.NDArray[np.int32], weights: Floats | None
    ) -> Prepared:
        """Bytes stay bytes: the reducer folds their centre and scale into the parameters."""
        values = stored if stored.dtype == np.uint8 else self._standardise(stored)
        positions = self._outlier_positions(values)
        if len(positions):
            values[positions] = 0
        factors = None
        if weights is not None or np.any(self.class_factors != 1):
            factors = self.class_factors[labels] * (1 if weights is None else weights)
        rows = Rows(values, labels, None if factors is None else factors.astype(np.float32))
        return Prepared(rows, positions, (stored[positions] - self.centre) / self.scale)

    def sample(self, shard: Prepared, seed: int) -> Sample:
        values, labels, weights = shard.rows
        weights = np.ones(len(labels), np.float32) if weights is None else weights
        is_bytes = values.dtype == np.uint8
        telling = np.flatnonzero(self.column_rates)
        columns = values.take(telling, axis=1).astype(np.float32, copy=False)
        if is_bytes:
            columns -= self.centre[telling].astype(np.float32)
            columns /= self.scale[telling].astype(np.float32)
        columns *= np.sqrt(self.column_rates[telling]).astype(np.float32)
        leverage = np.abs(columns).max(axis=1, initial=0).astype(float) ** 2
        chances = np.minimum(1, weights * (self.class_rates[labels] + leverage))
        outliers = shard.outlier_positions
        chances[outliers] = 0
        drawn = np.random.default_rng(seed).random(len(chances)) < chances
        standardised = self._standardise(values[drawn]) if is_bytes else values[drawn]
        return Sample(
            Rows(standardised, labels[drawn], weights[drawn]),
            chances[drawn],
            Rows(shard.outlier_values, labels[outliers], weights[outliers]),
        )

    def _standardise(self, stored: npt.NDArray[Any]) -> npt.NDArray[np.float32]:
        """Centre in float64 before casting, or Unix times lose their digits."""
        result = np.empty(stored.shape, np.float32)
        reciprocals = 1 / self.scale  # exact: scales are powers of two
        step = max(1, VALUES_PER_STEP // stored.shape[1])
        for start in range(0, len(stored), step):
            part = slice(start, start + step)
            centred = stored[part].astype(np.float64)
            centred -= self.centre
            centred *= reciprocals
            result[part] = centred
        return result

    def _outlier_positions(self, values: npt.NDArray[Any]) -> npt.NDArray[np.intp]:
        wild = np.flatnonzero(np.isfinite(self.outlier_limits))
        excess = (np.abs(values[:, wild]) / self.outlier_limits[wild]).max(axis=1, initial=0)
        beyond = np.flatnonzero(excess > 1)
        return beyond[np.argsort(-excess[beyond], kind="stable")[: self.outliers_per_shard]]


def joined(samples: Sequence[Sample]) -> Sample:
    def join(parts: Sequence[Rows]) -> Rows:
        return Rows(*map(np.concatenate, zip(*parts, strict=True)))

    drawn, chances, outliers = zip(*samples, strict=True)
    return Sample(join(drawn), np.concatenate(chances), join(outliers))
