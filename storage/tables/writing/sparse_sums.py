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
from gatewright.storage.stretches import over_stretches
from gatewright.storage.tables.matrices import csr
from gatewright.storage.tables.runs import Indices

if TYPE_CHECKING:
    from scipy.sparse import csr_array

Floats = NDArray[np.float64]

# The rows of a table of sums. The last three need weights.
COUNT, SUM, SQUARES, HIGHEST, DEEPEST, WEIGHT, WEIGHTED_SUM, WEIGHTED_SQUARES = range(8)


@dataclass(frozen=True)
class SparseSums:
    listed: Indices | None
    """The table's features. None if it has all of them."""
    table: NDArray[Any]
    """Where all values are 1, as of ids and levels, it has only the counts and any weights."""
    rows: int
    weight: float

    @classmethod
    def of(cls, sparse: "csr_array", weights: Floats | None) -> Self:
        listed, (places,) = _numbered([sparse.indices], sparse.shape[1])
        data, rows = sparse.data, sparse.shape[0]
        width = sparse.shape[1] if listed is None else len(listed)
        weight = rows if weights is None else float(weights.sum())
        # SciPy's products add in the order of the rows, and let other threads run.
        columns = csr(np.ones(len(data), np.int32), places, sparse.indptr, width).T
        table = (columns @ np.ones(rows, np.int32))[None]
        if weights is not None:
            table = np.vstack([table, columns @ weights])
        if (data != 1).any():
            table = _widened(table)
            table[HIGHEST] = _largest(data, places, width)
            if data.min() < 0:
                table[DEEPEST] = _largest(-data.astype(np.float64), places, width)
            for power in (1, 2):
                columns.data = data.astype(np.float64, copy=False) ** power
                table[COUNT + power] = columns @ np.ones(rows)
                if weights is not None:
                    table[WEIGHT + power] = columns @ weights
        return cls(listed, table, rows, weight)

    @property
    def features(self) -> Indices:
        return np.arange(self.table.shape[1]) if self.listed is None else self.listed

    @property
    def whole(self) -> Floats:
        """The table with all its rows."""
        return _widened(self.table)

    def merged(self, other: "SparseSums") -> "SparseSums":
        """This one's table is used up."""
        listed, table, at, more = self.listed, self.table, other.listed, other.table
        if len(table) != len(more):
            table, more = self.whole, other.whole
        table = table.astype(np.float64, copy=False)
        if listed is not None:
            parts = [listed, other.features]
            width = max(int(part.max(initial=0)) for part in parts) + 1
            listed, (before, at) = _numbered(parts, width)
            earlier, table = table, np.zeros((len(table), width if listed is None else len(listed)))
            table[:, before] = earlier
            if listed is None and other.listed is not None:
                listed = np.arange(width)

        def add(part: slice) -> None:
            places = part if at is None else at[part]
            for kind, (sums, added) in enumerate(zip(table, more, strict=True)):
                own = sums[places]
                (np.maximum if kind in (HIGHEST, DEEPEST) else np.add)(own, added[part], out=own)
                sums[places] = own

        over_stretches(add, more.shape[1])
        return SparseSums(listed, table, self.rows + other.rows, self.weight + other.weight)

    def of_used(self, also: Indices) -> "SparseSums":
        """Of the features that have a non-zero, and `also` of these."""
        every = self
        if (listed := self.listed) is not None:
            if not np.isin(also, listed[listed <= also.max(initial=-1)]).all():
                every = self.merged(SparseSums(also, np.zeros((len(self.table), len(also))), 0, 0))
            also = every.features.searchsorted(also)
        is_used = every.table[COUNT] > 0
        is_used[also] = True
        used = np.flatnonzero(is_used)
        table = np.empty((len(every.table), len(used)))
        over_stretches(lambda at: np.copyto(table[:, at], every.table.take(used[at], 1)), len(used))
        listed = used if every.listed is None else every.listed[used]
        return SparseSums(listed, table, self.rows, self.weight)

    def mostly_set(self) -> Indices:
        is_set: NDArray[np.bool_] = self.table[COUNT] > self.rows / 2
        if self._is_weighted:
            is_set |= self.table[min(WEIGHT, len(self.table) - 1)] > self.weight / 2
        return self.features[is_set]

    def statistics(self, squared_weights: float) -> Floats:
        """The manifest's `SPARSE_STATISTICS`, which hold for features not `mostly_set`."""
        statistics = np.empty((6 if self._is_weighted else 4, self.table.shape[1]))

        def fill(part: slice) -> None:
            table = _widened(self.table[:, part])
            rows = [0 - table[DEEPEST], table[HIGHEST], *_moments(table[SUM:HIGHEST], self.rows, 1)]
            if self._is_weighted:
                weight = self.weight or 1.0
                rows += _moments(table[WEIGHTED_SUM:], weight, squared_weights / weight)
            np.stack(rows, out=statistics[:, part])

        over_stretches(fill, self.table.shape[1])
        return statistics

    @property
    def _is_weighted(self) -> bool:
        return len(self.table) not in (1, WEIGHT)


def _widened(table: NDArray[Any]) -> Floats:
    """With all the rows, if it has only those for ones."""
    if len(table) >= WEIGHT:
        return table
    whole = np.zeros((WEIGHT if len(table) == 1 else WEIGHTED_SQUARES + 1, table.shape[1]))
    whole[:HIGHEST], whole[HIGHEST], whole[WEIGHT:] = table[COUNT], table[COUNT] > 0, table[-1]
    return whole


def _moments(table: Floats, weight: float, correction: float) -> list[Floats]:
    sums, squares = table
    mean = sums / weight
    if weight <= correction:
        return [mean, np.zeros_like(mean)]
    return [mean, np.sqrt(np.maximum(squares - sums * mean, 0) / (weight - correction))]


def _numbered(
    parts: Sequence[NDArray[Any]], width: int
) -> tuple[Indices | None, Sequence[NDArray[Any]]]:
    """Ascending features that include all of these, or None for all that there are, and the place
    among them of each of these."""
    count = sum(map(len, parts))
    if width <= 2 * count:
        return None, parts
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
