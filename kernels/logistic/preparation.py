"""From stored rows to the rows that a device holds, and to the reducer's sample of them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from gatewright.kernels.logistic.problem import Floats, Rows

# Float64 temporaries of this many values stay in cache.
VALUES_PER_STEP = 1 << 17


class Sample(NamedTuple):
    """Standardised rows, each drawn with a known chance."""

    values: npt.NDArray[np.float32]
    labels: npt.NDArray[np.int32]
    weights: Floats
    chances: Floats


@dataclass(frozen=True)
class Preparation:
    """Depends on the dataset and the settings alone, so any worker prepares a shard alike."""

    centre: Floats
    scale: Floats
    class_factors: Floats
    """Multiplies a row's stored weight, by class, so that the mean weight is 1."""
    class_rates: Floats
    """A row's chance of being sampled is its weight times the rate of its class ..."""
    column_rates: Floats
    """... plus the largest of its squared standardised values times their column's rate."""

    def standardise(self, stored: npt.NDArray[Any]) -> npt.NDArray[np.float32]:
        """Centre in float64 before casting, or Unix times lose their digits."""
        result = np.empty(stored.shape, np.float32)
        step = max(1, VALUES_PER_STEP // stored.shape[1])
        for start in range(0, len(stored), step):
            part = slice(start, start + step)
            np.divide(stored[part] - self.centre, self.scale, out=result[part], casting="same_kind")
        return result

    def device_rows(
        self, stored: npt.NDArray[Any], labels: npt.NDArray[np.int32], weights: Floats | None
    ) -> Rows:
        """Bytes stay bytes: the reducer folds their centre and scale into the parameters."""
        values = stored if stored.dtype == np.uint8 else self.standardise(stored)
        if weights is None and np.all(self.class_factors == 1):
            return Rows(values, labels)
        factors = self.class_factors[labels] * (1 if weights is None else weights)
        return Rows(values, labels, factors.astype(np.float32))

    def sample(self, rows: Rows, seed: int) -> Sample:
        """Rows that stand for a shard's curvature. Extreme rows are always among them."""
        is_bytes = rows.values.dtype == np.uint8
        weights = np.ones(len(rows.labels)) if rows.weights is None else rows.weights.astype(float)
        telling = np.flatnonzero(self.column_rates)
        columns = rows.values.take(telling, axis=1).astype(np.float32, copy=False)
        if is_bytes:
            columns -= self.centre[telling].astype(np.float32)
            columns /= self.scale[telling].astype(np.float32)
        columns *= np.sqrt(self.column_rates[telling]).astype(np.float32)
        leverage = np.abs(columns).max(axis=1, initial=0).astype(float) ** 2
        chances = np.minimum(1, weights * (self.class_rates[rows.labels] + leverage))
        drawn = np.random.default_rng(seed).random(len(chances)) < chances
        values = self.standardise(rows.values[drawn]) if is_bytes else rows.values[drawn]
        return Sample(values, rows.labels[drawn], weights[drawn], chances[drawn])
