"""Sparse shards in a device's buffers."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyopencl as cl

from gatewright.accel.backends.opencl.runtime import Runtime
from gatewright.kernels.logistic.plan import round_up
from gatewright.kernels.logistic.problem import Rows
from gatewright.kernels.logistic.sparse_plan import PIECE_VALUES, SPARE_VALUES, SparsePlan
from gatewright.kernels.logistic.sparse_rows import SparseRows
from gatewright.kernels.target import page_aligned
from gatewright.storage.errors import DeviceError
from gatewright.storage.wording import setting

Array = npt.NDArray[Any]
# Kernels count a span's values in 32 bits.
MOST_VALUES = 1 << 30
# How many values are counted to find the frequent columns, and how many of those go first.
COUNTED_VALUES, FREQUENT_COLUMNS = 1 << 20, 1 << 17


class Values(NamedTuple):
    """Read as `buffer[at & mask]`, so that values that are all 1 need not be stored."""

    buffer: cl.Buffer
    mask: np.int32


class Pieces(NamedTuple):
    """A GPU's rows are cut into pieces of at most `PIECE_VALUES`. An empty row has none."""

    starts: cl.Buffer
    total: int
    rows: cl.Buffer


class Transposed(NamedTuple):
    """The same values, sorted by column and then by row."""

    columns: cl.Buffer
    rows: cl.Buffer
    values: Values


@dataclass(frozen=True)
class Span:
    """Consecutive rows of one shard, padded with empty rows of weight 0."""

    rows: int
    nonzeros: int
    starts: cl.Buffer
    """Each row's first value or, if there are pieces, its first piece; then the end."""
    columns: cl.Buffer
    values: Values
    dense: cl.Buffer
    """[rows][padded features]"""
    labels: cl.Buffer
    weights: cl.Buffer
    pieces: Pieces | None
    transposed: Transposed | None


def span_bytes(plan: SparsePlan, rows: int, nonzeros: int) -> int:
    spans = math.ceil(rows / plan.span_rows)
    values = nonzeros + spans * SPARE_VALUES
    pieces = (rows + spans + nonzeros // PIECE_VALUES) * plan.target.is_gpu
    row_bytes = 4 * plan.padded_features + 12
    padded_rows = round_up(rows, plan.row_multiple) + spans
    return padded_rows * row_bytes + values * (20 if plan.is_transposed else 8) + 8 * pieces


def column_places(plan: SparsePlan, rows: SparseRows) -> npt.NDArray[np.int32]:
    """See sparse_table.cl. The columns that are frequent in these rows come first, where they
    share cache lines, and the others keep their order. Any places give the same sums."""
    features = rows.shape[1]
    counts = np.bincount(rows.sparse.indices[:COUNTED_VALUES], minlength=features + 1)
    repeated = np.flatnonzero(counts > 1)
    # NumPy sorts 16 bits in linear time.
    ranks = -np.minimum(counts[repeated], np.iinfo(np.int16).max).astype(np.int16)
    frequent = repeated[np.argsort(ranks, kind="stable")[:FREQUENT_COLUMNS]]
    is_other = np.ones(features + 1, bool)
    is_other[frequent] = False
    places = np.cumsum(is_other, dtype=np.int32)
    places += len(frequent) - 1
    places[frequent] = np.arange(len(frequent))
    places[rows.dense_features] = -1 - np.arange(len(rows.dense_features))
    places[features] = -1 - plan.padded_features
    return places


def load_span(runtime: Runtime, plan: SparsePlan, shard: Rows, first_row: int) -> Span:
    """Its columns are still the problem's, and not yet their places."""
    assert isinstance(shard.values, SparseRows)
    sparse, part = shard.values.sparse, slice(first_row, first_row + plan.span_rows)
    count = len(shard.labels[part])
    rows, edges = round_up(count, plan.row_multiple), sparse.indptr[first_row:][: count + 1]
    columns, data = (each[edges[0] : edges[-1]] for each in (sparse.indices, sparse.data))
    starts = np.pad(edges - edges[0], (0, rows - count), "edge")
    if len(columns) > min(MOST_VALUES, runtime.max_buffer_bytes // 4 - SPARE_VALUES):
        raise DeviceError(
            f"A shard of {len(columns):,} non-zero values does not fit a buffer of "
            f"{runtime.device}. Shard the data again with fewer {setting('shard_rows')}."
        )

    def upload(array: Array, dtype: type[np.generic], *shape: int) -> cl.Buffer:
        """Padded with zeros to `shape`, or else by some spare values."""
        shape = shape or (len(array) + SPARE_VALUES,)
        if not math.prod(shape):
            return runtime.allocate(0)
        padded = page_aligned(shape, dtype)
        padded[tuple(map(slice, array.shape))] = array
        return runtime.upload(padded) if runtime.target.is_gpu else runtime.share(padded)

    are_ones = bool(np.all(data[:SPARE_VALUES] == 1) and np.all(data == 1))
    mask = np.int32(0 if are_ones else -1)
    values = Values(upload(np.ones(8) if are_ones else data, np.float32), mask)
    pieces = transposed = None
    if plan.is_transposed:
        order = _column_order(columns)
        owners = np.repeat(np.arange(rows, dtype=np.int32), np.diff(starts))
        transposed = Transposed(
            upload(columns[order], np.int32),
            upload(owners[order], np.int32),
            values if are_ones else Values(upload(data[order], np.float32), mask),
        )
    if plan.target.is_gpu:
        starts, piece_starts, piece_rows = _pieces(starts)
        total = len(piece_rows)
        pieces = Pieces(upload(piece_starts, np.int32), total, upload(piece_rows, np.int32))
    weights = np.ones(count) if shard.weights is None else shard.weights[part]
    return Span(
        rows,
        len(columns),
        upload(starts, np.int32, rows + 1),
        upload(columns, np.int32),
        values,
        upload(shard.values.dense[part], np.float32, rows, plan.padded_features),
        upload(shard.labels[part], np.int32, rows),
        upload(weights, np.float32, rows),
        pieces,
        transposed,
    )


def _column_order(columns: Array) -> npt.NDArray[np.int64]:
    """A stable argsort, several times faster than NumPy's, and with no work for each feature."""
    keys = columns.astype(np.int64)
    keys <<= 32
    keys |= np.arange(len(keys))
    keys.sort()
    keys &= 0xFFFFFFFF
    return keys


def _pieces(starts: Array) -> tuple[Array, Array, Array]:
    """Each row's first piece, each piece's first value, and each piece's row."""
    counts = -(-np.diff(starts) // PIECE_VALUES)
    firsts = np.append(0, np.cumsum(counts))
    rows = np.repeat(np.arange(len(counts)), counts)
    within = np.arange(len(rows)) - firsts[rows]
    return firsts, np.append(starts[rows] + PIECE_VALUES * within, starts[-1]), rows
