"""Cutting and joining sparse rows, and moving their columns. All costs follow the non-zeros."""

import copy
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from gatewright.kernels.logistic.sparse_rows import Matrix, SparseRows
from gatewright.storage.tables.runs import Indices, Positions

if TYPE_CHECKING:
    from scipy.sparse import csr_array

REMEMBERED_SHAPES = 64
MOVED_TILE_VALUES = 2**18


def csr(data: NDArray[Any], indices: NDArray[Any], indptr: NDArray[Any], width: int) -> "csr_array":
    """Of arrays that are canonical already. SciPy's constructor would copy a slice."""
    sparse = copy.copy(_without_arrays(len(indptr) - 1, width))
    index = np.int32 if len(data) < 2**31 else np.int64
    sparse.data = data
    sparse.indices, sparse.indptr = (each.astype(index, copy=False) for each in (indices, indptr))
    sparse.has_canonical_format = True
    return sparse


@lru_cache(REMEMBERED_SHAPES)
def _without_arrays(rows: int, width: int) -> "csr_array":
    """The constructor's checks cost more than all else that is done to a single row."""
    from scipy.sparse import csr_array

    sparse = csr_array((rows, width), dtype=np.float32)
    del sparse.data, sparse.indices, sparse.indptr
    return sparse


def offsets(lengths: NDArray[Any]) -> NDArray[np.int64]:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def with_values(sparse: "csr_array", data: NDArray[Any]) -> "csr_array":
    return csr(data, sparse.indices, sparse.indptr, sparse.shape[1])


def without_zeros(sparse: "csr_array") -> "csr_array":
    kept = np.flatnonzero(sparse.data)
    ends = kept.searchsorted(sparse.indptr)
    return csr(sparse.data[kept], sparse.indices[kept], ends, sparse.shape[1])


def added(one: "csr_array", other: "csr_array") -> "csr_array":
    """No place has a value in both."""
    if not (one.nnz and other.nnz):
        return one if one.nnz else other
    total = one + other
    return csr(total.data, total.indices, total.indptr, total.shape[1])


def rows_of(matrix: Any, chosen: slice | NDArray[Any]) -> Any:
    """Of an array, a CSR matrix, `SparseRows` or None. A slice copies no values."""
    if matrix is None:
        return None
    if isinstance(matrix, SparseRows):
        sparse = rows_of(matrix.sparse, chosen)
        return SparseRows(sparse, matrix.dense[chosen], matrix.dense_features)
    if isinstance(matrix, np.ndarray) or not isinstance(chosen, slice):
        return matrix[chosen]
    start, stop, _ = chosen.indices(matrix.shape[0])
    ends = matrix.indptr[start : stop + 1]
    own = slice(ends[0], ends[-1])
    return csr(matrix.data[own], matrix.indices[own], ends - ends[0], matrix.shape[1])


def stacked(parts: Sequence[Any]) -> Any:
    """Of what `rows_of` takes. If any part is `SparseRows`, the first such sets the dense part."""
    if parts[0] is None:
        return None
    if all(isinstance(part, np.ndarray) for part in parts):
        return np.concatenate(parts)
    if (first := next((part for part in parts if isinstance(part, SparseRows)), None)) is not None:
        alike = [with_dense(part, first.dense_features) for part in parts]
        sparse, dense = stacked([each.sparse for each in alike]), [each.dense for each in alike]
        return SparseRows(sparse, np.concatenate(dense), first.dense_features)
    return csr(
        np.concatenate([part.data for part in parts]),
        np.concatenate([part.indices for part in parts]),
        offsets(np.concatenate([np.diff(part.indptr) for part in parts])),
        parts[0].shape[1],
    )


def spread(sparse: "csr_array", features: Positions, width: int) -> "csr_array":
    """Column j becomes `features[j]`, which ascend."""
    stays = features == range(sparse.shape[1])
    indices = sparse.indices if stays else features.take(sparse.indices)
    return csr(sparse.data, indices, sparse.indptr, width)


def gathered(sparse: "csr_array", features: Positions) -> "csr_array":
    """Those columns alone, in that order."""
    if features == range(sparse.shape[1]):
        return sparse
    places = features.find(sparse.indices)
    kept = np.flatnonzero(places >= 0)
    own = csr(sparse.data[kept], places[kept], kept.searchsorted(sparse.indptr), len(features))
    if features != features.sorted():
        own.has_sorted_indices = False
        own.sort_indices()
    return own


def columns_of(rows: Matrix, columns: Positions) -> Matrix:
    """Those columns alone, in that order. Any beyond the last are zeros."""
    if columns == range(rows.shape[1]):
        return rows
    if not isinstance(rows, SparseRows) and all(run.stop <= rows.shape[1] for run in columns.runs):
        return rows.take(np.asarray(columns), axis=1)
    rows = as_sparse_rows(rows)
    places = columns.find(rows.dense_features)
    kept = np.argsort(places)[np.count_nonzero(places < 0) :]
    return SparseRows(gathered(rows.sparse, columns), rows.dense.take(kept, axis=1), places[kept])


def as_sparse_rows(rows: Matrix) -> SparseRows:
    """An array becomes the dense part."""
    if isinstance(rows, SparseRows):
        return rows
    nothing = np.zeros(0, np.uint8), np.zeros(0, np.int32), np.zeros(len(rows) + 1, np.int32)
    return SparseRows(csr(*nothing, rows.shape[1]), rows, np.arange(rows.shape[1]))


def as_csr(rows: Matrix) -> "csr_array":
    return with_dense(rows, np.zeros(0, np.intp)).sparse


def with_dense(rows: Matrix, features: Indices) -> SparseRows:
    """The same matrix, with these features, which ascend, as its dense part."""
    rows = as_sparse_rows(rows)
    if np.array_equal(rows.dense_features, features):
        return rows
    sparse, width = rows.sparse, rows.shape[1]
    dtype = np.result_type(sparse.dtype, rows.dense.dtype) if rows.dense.size else sparse.dtype
    dense = np.zeros((len(rows), len(features)), dtype)
    stays = np.isin(rows.dense_features, features)
    dense[:, features.searchsorted(rows.dense_features[stays])] = rows.dense[:, stays]
    if stays.sum() < len(features):
        sparse = _moved_out(sparse, features, dense)
    if not stays.all():
        leaving = rows.dense[:, ~stays] if stays.any() else rows.dense
        is_set = leaving != 0
        indices = np.broadcast_to(rows.dense_features[~stays], is_set.shape)[is_set]
        ends = offsets(np.count_nonzero(is_set, axis=1))
        sparse = added(sparse, csr(leaving[is_set].astype(dtype), indices, ends, width))
    return SparseRows(sparse, dense, features)


def _moved_out(sparse: "csr_array", features: Indices, dense: NDArray[Any]) -> "csr_array":
    """What is left once these features have gone to the columns of `dense`."""
    indices, tiles = sparse.indices, range(0, sparse.nnz, MOVED_TILE_VALUES)
    table = None
    if features[-1] <= 16 * sparse.nnz:
        table = np.zeros(features[-1] + 2, dtype=bool)
        table[features] = True

    def found(own: NDArray[Any]) -> NDArray[np.intp]:
        if table is None:
            return np.flatnonzero(features.take(features.searchsorted(own), mode="clip") == own)
        return np.flatnonzero(table.take(own, mode="clip"))

    parts = [start + found(indices[start : start + MOVED_TILE_VALUES]) for start in tiles]
    moved = np.concatenate([np.zeros(0, np.intp), *parts])
    places = np.repeat(
        np.arange(0, dense.size, len(features)), np.diff(moved.searchsorted(sparse.indptr))
    )
    dense.ravel()[places + features.searchsorted(indices.take(moved))] = sparse.data[moved]
    left = csr(sparse.data.copy(), indices.copy(), sparse.indptr.copy(), sparse.shape[1])
    left.data[moved] = 0
    left.eliminate_zeros()
    return left
