"""From a piece of a source to a shard, and to the chunks that it is stored as."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gatewright.kernels.logistic.sparse_rows import Matrix, SparseRows
from gatewright.storage.tables.dataset import (
    CODES,
    DATA,
    FILLED,
    GROUPS,
    INDICES,
    INDPTR,
    LABELS,
    NUMBERS,
    ROWS,
    WEIGHTS,
)
from gatewright.storage.tables.features import FeatureLayout
from gatewright.storage.tables.matrices import with_dense, with_values
from gatewright.storage.tables.means import Fill
from gatewright.storage.tables.runs import Indices
from gatewright.storage.tables.schema import Schema
from gatewright.storage.tables.writing.sparse_sums import SparseSums
from gatewright.storage.tables.writing.spool import Piece, Recoding

Chunks = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Encoding:
    """How pieces become shards, once all rows have been seen."""

    schema: Schema
    codes: Recoding
    # The narrowest that holds the dense numbers.
    dtype: np.dtype[Any]
    fill: Fill | None
    """What stands in for each feature. None if no cell is missing."""
    weighted: bool
    group: str | None


class Encoder(NamedTuple):
    """What a worker needs of an encoding, without the names of features and levels."""

    layout: FeatureLayout
    codes: Recoding
    dtype: np.dtype[Any]
    fill: Fill | None
    weighted: bool
    grouped: bool
    # Of sparse rows.
    dense_features: Indices
    shard_rows: int

    @property
    def stored_dense(self) -> Indices:
        """The features of the array `dense_name`."""
        return self.layout.stored_dense(self.dense_features)

    @property
    def dense_name(self) -> str:
        return NUMBERS if self.layout.is_sparse or self.layout.one_hot else ROWS

    @property
    def has_csr(self) -> bool:
        return len(self.layout.plain) > len(self.stored_dense)

    @property
    def code_type(self) -> np.dtype[Any]:
        return np.min_scalar_type(-1 - max(span.stop - span.start for span in self.layout.one_hot))

    @property
    def only_converts(self) -> bool:
        """Whether the rows are a piece's numbers, but for their type and order."""
        is_whole = len(self.layout.numeric) == self.layout.width and not self.layout.is_sparse
        return is_whole and self.fill is None

    def sums(self, _: int, piece: Piece) -> SparseSums:
        piece = piece.recoded(self.codes)
        placed = with_dense(self.layout.placed(piece.numbers, piece.hashed), self.stored_dense)
        rows = self.layout.completed(placed, piece.levels, None, self.fill)
        return SparseSums.of(rows.sparse, piece.weights if self.weighted else None)

    def encoded(self, piece: Piece, *, converts: bool = True) -> tuple[Matrix, Chunks]:
        """The rows as they will be read, and what is stored."""
        piece = piece.recoded(self.codes)
        if converts:
            rows, chunks = (self._sparse if self.layout.is_sparse else self._dense)(piece)
        else:
            assert isinstance(piece.numbers, np.ndarray)
            rows, chunks = piece.numbers, {ROWS: piece.numbers}
        if not chunks[self.dense_name].shape[1]:
            del chunks[self.dense_name]
            chunks.pop(FILLED, None)
        if self.layout.one_hot:
            chunks[CODES] = piece.levels.astype(self.code_type)
        chunks[LABELS] = piece.labels
        chunks |= {WEIGHTS: piece.weights} if self.weighted else {}
        chunks |= {GROUPS: piece.groups} if self.grouped else {}
        return rows, chunks

    def _dense(self, piece: Piece) -> tuple[Matrix, Chunks]:
        layout, numbers = self.layout, piece.numbers
        numbers = numbers.toarray() if isinstance(numbers, SparseRows) else numbers
        rows = layout.rows(numbers, piece.levels, self.dtype, self.fill, piece.hashed)
        assert isinstance(rows, np.ndarray)
        stored = rows.take(np.asarray(layout.plain), axis=1) if layout.one_hot else rows
        chunks = {self.dense_name: stored}
        if self.fill is not None:
            chunks[FILLED] = np.zeros(stored.shape, dtype=bool)
            chunks[FILLED][:, layout.plain.find(np.asarray(layout.numeric))] = np.isnan(numbers)
        return rows, chunks

    def _sparse(self, piece: Piece) -> tuple[Matrix, Chunks]:
        placed = self.layout.placed(piece.numbers, piece.hashed)
        # Narrowed first, there are fewer bytes to move.
        narrow = with_values(placed.sparse, placed.sparse.data.astype(self.dtype, copy=False))
        placed = with_dense(replace(placed, sparse=narrow), self.stored_dense)
        rows = self.layout.completed(placed, piece.levels, self.dtype, self.fill)
        chunks = {NUMBERS: rows.dense}
        if self.fill is not None:
            chunks[FILLED] = np.isnan(placed.dense)
        if self.has_csr:
            sparse = placed.sparse
            chunks[DATA] = sparse.data.astype(self.dtype, copy=False)
            chunks[INDICES] = sparse.indices
            chunks[INDPTR] = np.pad(sparse.indptr, (0, self.shard_rows - len(rows)), mode="edge")
        return with_dense(rows, self.dense_features), chunks
