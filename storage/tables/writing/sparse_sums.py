"""Sums over the non-zeros of each feature, in an order that is fixed by the rows alone.

Squares are summed about zero. That costs no digits in a feature that is zero in half of the rows
and half of the weight, and every other is moved to the dense part.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from gatewright.kernels.logistic.moments import TILE_VALUES
from gatewright.storage.tables.matrices import csr
from gatewright.storage.tables.runs import Indices

if TYPE_CHECKING:
    from scipy.sparse import csr_array

Floats = NDArray[np.float64]

# The rows of a table of sums. The first two are maxima, and the last three need weights.
HIGHEST, DEEPEST, COUNT, SUM, SQUARES, WEIGHT, WEIGHTED_SUM, WEIGHTED_SQUARES = range(8)


@dataclass(frozen=True)
class SparseSums:
    features: Indices
    table: Floats
    rows: int
    weight: float

    @classmethod
    def of(cls, sparse: "csr_array", weights: Floats | None) -> Self:
        features, (places,) = _numbered([sparse.indices], sparse.shape[1])
        table = np.zeros((WEIGHT if weights is None else WEIGHTED_SQUARES + 1, len(features)))
        data, rows = sparse.data, sparse.shape[0]
        # SciPy's products add in the order of the rows, and let other threads run.
        columns = csr(np.ones(len(data), np.int32), places, sparse.indptr, len(features)).T
        table[COUNT] = columns @ np.ones(rows, np.int32)
        if weights is not None:
            table[WEIGHT] = columns @ weights
        lowest = data.min(initial=1)
        if lowest == data.max(initial=1):  # Only ones, as of ids and levels.
            table[HIGHEST], table[SUM:WEIGHT] = table[COUNT] > 0, table[COUNT]
            table[WEIGHTED_SUM:] = table[WEIGHT:WEIGHTED_SUM]
        else:
            table[HIGHEST] = _largest(data, places, len(features))
            if lowest < 0:
                table[DEEPEST] = _largest(-data.astype(np.float64), places, len(features))
            for power in (1, 2):
                columns.data = data.astype(np.float64, copy=False) ** power
                table[COUNT + power] = columns @ np.ones(rows)
                if weights is not None:
                    table[WEIGHT + power] = columns @ weights
        return cls(features, table, rows, rows if weights is None else float(weights.sum()))

    def merged(self, other: "SparseSums") -> "SparseSums":
        """This one's table is used up."""
        features, table = self.features, self.table
        at: Any = slice(None)
        if not np.array_equal(features, other.features):
            parts = [features, other.features]
            features, (before, at) = _numbered(parts, max(int(p.max(initial=0)) for p in parts) + 1)
            table = np.zeros((len(table), len(features)))
            for new, old in zip(table, self.table, strict=True):
                new[before] = old
        for kind, (sums, more) in enumerate(zip(table, other.table, strict=True)):
            own = sums[at]
            sums[at] = (np.maximum if kind < COUNT else np.add)(own, more, out=own)
        return SparseSums(features, table, self.rows + other.rows, self.weight + other.weight)

    def of_used(self, also: Indices) -> "SparseSums":
        """Of the features that have a non-zero, and `also` of these."""
        whole = self
        if not np.isin(also, self.features[self.features <= also.max(initial=-1)]).all():
            whole = self.merged(SparseSums(also, np.zeros((len(self.table), len(also))), 0, 0))
        is_used = whole.table[COUNT] > 0
        is_used[whole.features.searchsorted(also)] = True
        used = np.flatnonzero(is_used)
        return SparseSums(whole.features[used], whole.table.take(used, 1), self.rows, self.weight)

    def mostly_set(self) -> Indices:
        is_set: NDArray[np.bool_] = self.table[COUNT] > self.rows / 2
        if len(self.table) > WEIGHT:
            is_set |= self.table[WEIGHT] > self.weight / 2
        return self.features[is_set]

    def statistics(self, squared_weights: float) -> Floats:
        """The manifest's `SPARSE_STATISTICS`, which hold for features not `mostly_set`."""
        table = self.table
        rows = [0 - table[DEEPEST], table[HIGHEST], *_moments(table[SUM:WEIGHT], self.rows, 1.0)]
        if len(table) > WEIGHT:
            weight = self.weight or 1.0
            rows += _moments(table[WEIGHTED_SUM:], weight, squared_weights / weight)
        return np.array(rows)


def _moments(table: Floats, weight: float, correction: float) -> list[Floats]:
    sums, squares = table
    mean = sums / weight
    if weight <= correction:
        return [mean, np.zeros_like(mean)]
    return [mean, np.sqrt(np.maximum(squares - sums * mean, 0) / (weight - correction))]


def _numbered(parts: Sequence[NDArray[Any]], width: int) -> tuple[Indices, Sequence[NDArray[Any]]]:
    """Ascending features that include all of these, and the place among them of each of these."""
    count = sum(map(len, parts))
    if width <= count:
        return np.arange(width), parts
    ordered = np.concatenate(parts)
    ordered.sort()
    features = ordered[np.append(True, ordered[1:] != ordered[:-1])[:count]].astype(np.intp)
    if width > 64 * count:
        return features, [features.searchsorted(part) for part in parts]
    places = np.empty(width, dtype=np.int32)
    places[features] = np.arange(len(features))
    return features, [places[part] for part in parts]


def _largest(values: NDArray[Any], places: NDArray[Any], count: int) -> NDArray[Any]:
    """At each place, and no less than 0."""
    largest = np.zeros(count, values.dtype)
    for start in range(0, len(values), TILE_VALUES):
        tile = slice(start, start + TILE_VALUES)
        np.maximum.at(largest, places[tile].astype(np.intp), values[tile])
    return largest
