"""From a table's numbers and levels to rows of features, in the narrowest type that holds them."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from gatewright.kernels.logistic.sparse_rows import Matrix, SparseRows
from gatewright.storage.errors import InputError
from gatewright.storage.stretches import over_stretches
from gatewright.storage.tables.matrices import (
    added,
    as_sparse_rows,
    csr,
    gathered,
    offsets,
    spread,
    with_dense,
    with_values,
    without_zeros,
)
from gatewright.storage.tables.means import Fill, Means
from gatewright.storage.tables.runs import Indices, Positions
from gatewright.storage.tables.schema import Schema, SourceColumns
from gatewright.storage.wording import setting

if TYPE_CHECKING:
    from scipy.sparse import csr_array

STORED_TYPES: list[np.dtype[Any]] = [np.dtype(np.uint8), np.dtype(np.float32), np.dtype(np.float64)]
GLANCED_VALUES = 1 << 16


def narrowest_type(matrix: Matrix, at_least: np.dtype[Any] = STORED_TYPES[0]) -> np.dtype[Any]:
    """The first of uint8, float32 and float64 that holds every value. Floats hold NaN."""
    if isinstance(matrix, SparseRows):
        return narrowest_type(matrix.sparse.data[:, None], narrowest_type(matrix.dense, at_least))
    for dtype in STORED_TYPES[STORED_TYPES.index(at_least) : -1]:
        holds = partial(_holds, dtype)
        if np.can_cast(matrix.dtype, dtype) or (holds(matrix[:1]) and in_every_tile(holds, matrix)):
            return dtype
    return STORED_TYPES[-1]


def in_every_tile(holds: Callable[[NDArray[Any]], bool], values: NDArray[Any]) -> bool:
    """Whether something holds of all values. A large array is read on several threads."""
    values = values.T if values.flags.fnc else values
    width = max(values[:1].size, 1)
    glanced = max(GLANCED_VALUES // width, 1)
    if len(values) and not holds(values[:glanced]):
        return False
    rest = values[glanced:]
    return not len(rest) or all(over_stretches(lambda part: holds(rest[part]), len(rest), width))


def _holds(dtype: np.dtype[Any], values: NDArray[Any]) -> bool:
    with np.errstate(invalid="ignore", over="ignore"):
        narrowed = values.astype(dtype)
    if dtype.kind == "u" and values.dtype.kind == "f" and np.signbit(values).any():
        return False  # A byte would turn -0.0 into 0.0 in some blocks and not in others.
    same = narrowed == values
    return bool(same.all() or (same | np.isnan(narrowed)).all())


class FeatureLayout:
    """Features stand in the order of their columns.

    A one-hot column gives one for each later level, and a hashed column one for each bucket.
    """

    def __init__(self, columns: SourceColumns, is_sparse: bool = False) -> None:
        self.is_sparse = is_sparse
        self.one_hot: list[slice] = []
        self.hashed: list[slice] = []
        self.width = 0
        numeric = []
        for each in columns.stretches():
            if isinstance(each, Positions):
                count = len(each)
                numeric.append(range(self.width, self.width + count))
            elif each in columns.hashed:
                count = columns.hashed[each].buckets
                self.hashed.append(slice(self.width, self.width + count))
            else:
                count = len(columns.levels[each]) - 1
                self.one_hot.append(slice(self.width, self.width + count))
            self.width += count
        self.numeric = Positions(numeric)
        self.buckets = Positions(range(span.start, span.stop) for span in self.hashed)
        # All that are not one-hot.
        self.plain = (self.numeric + self.buckets).sorted()

    @classmethod
    def of(cls, schema: Schema) -> Self:
        return cls(schema.columns, schema.is_sparse)

    def rows(
        self,
        numbers: Matrix,
        levels: NDArray[np.int32],
        dtype: np.dtype[Any],
        fill: Fill | None,
        hashed: "csr_array | None" = None,
    ) -> Matrix:
        """`fill` stands in for NaN and for the level -1. `dtype` is widened to hold the counts."""
        if hashed is not None:
            dtype = np.promote_types(dtype, narrowest_type(hashed.data[:, None]))
        if self.is_sparse:
            return self.completed(self.placed(numbers, hashed), levels, dtype, fill)
        values = numbers.toarray() if isinstance(numbers, SparseRows) else numbers
        if fill is not None:
            values = np.where(np.isnan(values), fill[np.asarray(self.numeric)], values)
        rows = self.with_levels(values, self.numeric, levels, dtype, fill)
        if hashed is not None:
            rows[:, np.asarray(self.buckets)] = hashed.toarray()
        return rows

    def with_levels(
        self,
        values: NDArray[Any],
        features: Positions,
        levels: NDArray[Any],
        dtype: np.dtype[Any],
        fill: Fill | None,
    ) -> NDArray[Any]:
        """Dense rows, from the values of these features."""
        if len(features) == self.width:
            return np.ascontiguousarray(values, dtype=dtype)
        rows, start = np.zeros((len(values), self.width), dtype=dtype), 0
        for run in features.runs:
            rows[:, run.start : run.stop] = values[:, start : start + len(run)]
            start += len(run)
        for span, level in zip(self.one_hot, levels.T, strict=True):
            later = np.flatnonzero(level > 0)
            rows[later, span.start + level[later].astype(np.intp) - 1] = 1
            if fill is not None and (level < 0).any():
                rows[level < 0, span] = fill[np.arange(span.start, span.stop)]
        return rows

    def stored_dense(self, dense_features: Indices) -> Indices:
        """The features that are stored whole: the dense ones, but for the one-hot."""
        if not self.is_sparse:
            return np.asarray(self.plain)
        return dense_features[self.plain.find(dense_features) >= 0]

    def placed(self, numbers: Matrix, hashed: "csr_array | None") -> SparseRows:
        """The numbers and counts at their features. Gaps stay NaN, and levels are left out."""
        numbers = as_sparse_rows(numbers)
        sparse = spread(numbers.sparse, self.numeric, self.width)
        if hashed is not None:
            sparse = added(sparse, spread(hashed, self.buckets, self.width))
        return SparseRows(sparse, numbers.dense, self.numeric.take(numbers.dense_features))

    def unplaced(self, rows: SparseRows) -> "tuple[SparseRows, csr_array | None]":
        """The numbers and counts that were `placed`."""
        is_number = self.numeric.find(rows.dense_features) >= 0
        rows = with_dense(rows, rows.dense_features[is_number])
        dense = rows.dense, self.numeric.find(rows.dense_features)
        hashed = gathered(rows.sparse, self.buckets) if self.hashed else None
        return SparseRows(gathered(rows.sparse, self.numeric), *dense), hashed

    def completed(
        self,
        placed: SparseRows,
        levels: NDArray[Any],
        dtype: np.dtype[Any] | None,
        fill: Fill | None,
    ) -> SparseRows:
        """With their levels, and with the gaps filled. With no `dtype`, any that holds them."""
        if fill is not None:
            placed = filled(placed, fill)
        sparse = placed.sparse
        if dtype is not None:
            sparse = with_values(sparse, sparse.data.astype(dtype, copy=False))
        if self.one_hot:
            own = self._one_hot(levels, STORED_TYPES[-1] if dtype is None else dtype, fill)
            sparse = added(sparse, own)
        return SparseRows(sparse, np.ascontiguousarray(placed.dense, dtype), placed.dense_features)

    def _one_hot(
        self, levels: NDArray[Any], dtype: np.dtype[Any], fill: Fill | None
    ) -> "csr_array":
        is_later = levels > 0
        features = (levels + np.array([span.start - 1 for span in self.one_hot]))[is_later]
        ends = offsets(is_later.sum(axis=1))
        sparse = csr(np.ones(len(features), dtype), features, ends, self.width)
        if fill is None:
            return sparse
        means = fill if isinstance(fill, Means) else Means.of(np.arange(len(fill)), fill)
        for at in np.flatnonzero((levels < 0).any(axis=0)):
            features, shares = means.within(self.one_hot[at])
            is_gap = levels[:, at] < 0
            repeated = (np.tile(each, is_gap.sum()) for each in (shares.astype(dtype), features))
            values, indices = repeated
            sparse = added(sparse, csr(values, indices, offsets(is_gap * len(shares)), self.width))
        return sparse


def gaps_by_row(numbers: Matrix, levels: NDArray[Any]) -> NDArray[np.int64]:
    dense = numbers.dense if isinstance(numbers, SparseRows) else numbers
    gaps: NDArray[np.int64] = np.isnan(dense).sum(axis=1) + (levels < 0).sum(axis=1)
    if isinstance(numbers, SparseRows):
        places = np.flatnonzero(np.isnan(numbers.sparse.data))
        gaps += np.diff(places.searchsorted(numbers.sparse.indptr))
    return gaps


def filled(rows: SparseRows, fill: Fill) -> SparseRows:
    sparse, dense = rows.sparse, rows.dense
    if (gaps := np.isnan(dense)).any():
        dense = dense.astype(np.float64)
        dense[gaps] = _known(fill[rows.dense_features[np.nonzero(gaps)[1]]])
    if (gaps := np.isnan(sparse.data)).any():
        sparse = with_values(sparse, sparse.data.astype(np.float64))
        sparse.data[gaps] = _known(fill[sparse.indices[gaps]])
        sparse = without_zeros(sparse)
    return SparseRows(sparse, dense, rows.dense_features)


def _known(means: NDArray[np.float64]) -> NDArray[np.float64]:
    if np.isnan(means).any():
        raise InputError(
            "A value is missing in a sparse column, whose mean the model did not keep. Fill it in, "
            f"pass {setting('missing', 'drop')}, or train with {setting('missing', 'mean')}."
        )
    return means
