"""The choice between dense and sparse rows, and the size of a shard. Both follow from the data."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gatewright.kernels.logistic.sparse_rows import SparseRows
from gatewright.storage.errors import InputError
from gatewright.storage.tables.features import STORED_TYPES, FeatureLayout, narrowest_type
from gatewright.storage.tables.limits import MAX_DENSE_FEATURES, MAX_SHARD_BYTES, MAX_SHARDS
from gatewright.storage.tables.matrices import as_csr, as_sparse_rows, with_values
from gatewright.storage.tables.means import FILLED_LEVELS
from gatewright.storage.tables.runs import Indices
from gatewright.storage.tables.table import rows_per_block
from gatewright.storage.tables.writing.spool import Piece, Pieces
from gatewright.storage.wording import setting

# Rows are dense if this share of their values is not zero, or if they are narrow or few.
FILLED_SHARE = 0.1
NARROW = 512
SMALL_WIDTH, SMALL_VALUES = 2048, 2**24
GLANCED_ROWS = 64

ROW_MULTIPLE = 512
TARGET_SHARD_BYTES = 32 * 2**20
TARGET_SHARDS = 16
# A sparse value with its index, and room for a device's transposed copy.
VALUE_BYTES = 16
# Where long rows crowd together, all shards are made smaller until none has more values.
MOST_SHARD_VALUES = 4 * TARGET_SHARD_BYTES // VALUE_BYTES
MARKS = 2**20


class RowSizes:
    """How many values come before every `step`-th row, which takes bounded memory."""

    def __init__(self, rows: int) -> None:
        self.rows, self.step = rows, 1 << (rows // MARKS).bit_length()
        self.total = self._seen = 0
        self._before = np.zeros(-(-rows // self.step) + 1, dtype=np.int64)

    def add(self, lengths: NDArray[Any]) -> None:
        ends = self.total + np.cumsum(lengths, dtype=np.int64)
        marked, first = (
            ends[(-self._seen - 1) % self.step :: self.step],
            self._seen // self.step + 1,
        )
        self._before[first : first + len(marked)] = marked
        self._seen += len(lengths)
        self._before[-1] = self.total = self.total + int(lengths.sum())

    def heaviest(self, shard_rows: int) -> tuple[int, int]:
        """The first row of the shard with the most values, and a bound on those."""
        starts = np.arange(0, self.rows, shard_rows)
        stops = -(-np.minimum(starts + shard_rows, self.rows) // self.step)
        values = self._before[stops] - self._before[starts // self.step]
        return int(starts[values.argmax()]), int(values.max())


@dataclass(frozen=True)
class Form:
    rows: int
    # The narrowest that holds the sparse values.
    dtype: np.dtype[Any]
    # None for dense rows.
    sizes: RowSizes | None
    # The numeric columns that came dense, and stay so.
    dense_columns: Indices

    @property
    def is_sparse(self) -> bool:
        return self.sizes is not None

    def sparse_shard_rows(self, requested: int | None, dense_features: int = 0) -> int:
        sizes, dense = self.sizes, max(len(self.dense_columns), dense_features)
        assert sizes is not None
        row_bytes = VALUE_BYTES * (sizes.total // self.rows + dense + 1)
        rows = choose_shard_rows(self.rows, row_bytes, requested)
        fewest = requested or max(-(-self.rows // MAX_SHARDS), sizes.step)
        while sizes.heaviest(rows)[1] > MOST_SHARD_VALUES and rows // 2 >= fewest:
            rows //= 2
        first, values = sizes.heaviest(rows)
        if values * VALUE_BYTES > MAX_SHARD_BYTES:
            fix = (
                f"Give a smaller {setting('shard_rows')}, or none" if requested else "Shuffle them"
            )
            raise InputError(
                f"Rows {first + 1:,} to {min(first + rows, self.rows):,} have {values:,} non-zero "
                f"values, and a shard's limit is {MAX_SHARD_BYTES // VALUE_BYTES:,}. {fix}."
            )
        return rows


def choose_shard_rows(rows: int, row_bytes: int, requested: int | None) -> int:
    """The default depends on the data alone, so that the model does not depend on the cluster."""
    if requested is None:
        fitting = max(TARGET_SHARD_BYTES // row_bytes, 1)
        if fitting < ROW_MULTIPLE:
            return 1 << (fitting.bit_length() - 1)
        return max(min(fitting, rows // TARGET_SHARDS) // ROW_MULTIPLE, 1) * ROW_MULTIPLE
    fewest, most = -(-rows // MAX_SHARDS), MAX_SHARD_BYTES // row_bytes
    if not fewest <= min(requested, rows) <= most:
        raise InputError(
            f"{setting('shard_rows', requested)} is past the limits of {MAX_SHARDS:,} shards and "
            f"{MAX_SHARD_BYTES // 2**30} GiB a shard. Give {fewest:,} to {most:,}, or leave it out."
        )
    return requested


def looks_full(numbers: NDArray[Any]) -> bool:
    """Whether a glance shows that an array will stay dense."""
    if numbers.shape[1] <= NARROW:
        return True
    glanced = numbers[:: len(numbers) // GLANCED_ROWS + 1]
    return bool(np.count_nonzero(glanced) >= FILLED_SHARE * glanced.size)


def thinned(piece: Piece) -> Piece:
    """With its numbers sparse, if they are a wide array of mostly zeros."""
    numbers = piece.numbers
    if isinstance(numbers, SparseRows) or looks_full(numbers):
        return piece
    if np.count_nonzero(numbers) >= FILLED_SHARE * numbers.size:
        return piece
    sparse = as_csr(numbers)
    values = sparse.data.astype(narrowest_type(sparse.data[:, None]))
    return piece._replace(numbers=SparseRows.of(with_values(sparse, values)))


def choose_form(
    pieces: Pieces, layout: FeatureLayout, rows: int, is_sparse: bool | None = None
) -> Form:
    """`is_sparse` is given where the user or another dataset has decided it."""
    width, dtype = layout.width, STORED_TYPES[0]

    def stays_dense(values: int) -> bool:
        if is_sparse is not None:
            return not is_sparse
        is_small = width <= NARROW or (width <= SMALL_WIDTH and rows * width <= SMALL_VALUES)
        return is_small or (values >= FILLED_SHARE * rows * width and width <= MAX_DENSE_FEATURES)

    if not pieces.has_sparse_parts and stays_dense(rows * len(layout.numeric)):
        return Form(rows, dtype, None, np.zeros(0, np.intp))
    gap_sizes = np.array([min(span.stop - span.start, FILLED_LEVELS) for span in layout.one_hot])
    sizes, dense = RowSizes(rows), None
    for found in pieces.each(partial(_measured, gap_sizes)):
        sizes.add(found.lengths)
        dtype = np.promote_types(dtype, found.dtype)
        dense = found.dense if dense is None else np.intersect1d(dense, found.dense)
    assert dense is not None
    is_dense = stays_dense(max(sizes.total, rows * len(dense)))
    return Form(rows, dtype, None if is_dense else sizes, dense)


class _Measured(NamedTuple):
    lengths: NDArray[np.int64]
    dtype: np.dtype[Any]
    dense: Indices


def _measured(gap_sizes: NDArray[Any], piece: Piece) -> _Measured:
    numbers, dtype = as_sparse_rows(piece.numbers), STORED_TYPES[0]
    lengths = np.where(piece.levels < 0, gap_sizes, 1).sum(axis=1, dtype=np.int64)
    step = rows_per_block(numbers.dense.shape[1])
    for start in range(0, len(lengths), step):
        lengths[start : start + step] += np.count_nonzero(numbers.dense[start : start + step], 1)
    for sparse in (numbers.sparse, piece.hashed):
        if sparse is not None:
            lengths += np.diff(sparse.indptr)
            dtype = narrowest_type(sparse.data[:, None], dtype)
    return _Measured(lengths, dtype, numbers.dense_features)
