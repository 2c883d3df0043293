"""Sparse shards in a device's buffers."""

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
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
from gatewright.storage.stretches import on_cores
from gatewright.storage.wording import setting

Array = npt.NDArray[Any]
# Kernels count a span's values in 32 bits.
MOST_VALUES = 1 << 30
# A launch takes a GPU as long as a million values do, so it gets shards joined, up to this size.
JOINED_BYTES = 1 << 28
# How many values are counted to find the frequent columns, and how many of those go first.
CPU_COUNTED_VALUES, GPU_COUNTED_VALUES, FREQUENT_COLUMNS = 1 << 20, 1 << 17, 1 << 17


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
    """The rows of one launch. Each part of a shard is padded with empty rows of weight 0."""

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


class Part(NamedTuple):
    """Consecutive rows of one shard, as views of it."""

    starts: Array
    columns: Array
    data: Array
    dense: Array
    labels: Array
    weights: Array


def span_bytes(plan: SparsePlan, rows: int, nonzeros: int) -> int:
    spans = math.ceil(rows / plan.span_rows)
    values = nonzeros + spans * SPARE_VALUES
    pieces = (rows + spans + nonzeros // PIECE_VALUES) * plan.target.is_gpu
    row_bytes = 4 * plan.padded_features + 12
    padded_rows = round_up(rows, plan.row_multiple) + spans
    spare = 3 * 4 * SPARE_VALUES * spans
    return padded_rows * row_bytes + spare + values * (20 if plan.is_transposed else 8) + 8 * pieces


def column_places(plan: SparsePlan, rows: SparseRows) -> npt.NDArray[np.int32]:
    """See sparse_table.cl. The columns that are frequent in these rows come first, where they
    share cache lines, in exchange for those that were there. Any places give the same sums."""
    features = rows.shape[1]
    counted = GPU_COUNTED_VALUES if plan.target.is_gpu else CPU_COUNTED_VALUES
    seen, counts = np.unique(rows.sparse.indices[:counted], return_counts=True)
    counts[(seen < 0) | (seen >= features)] = 0  # They are refused later.
    # NumPy sorts 16 bits in linear time.
    ranks = -np.minimum(counts[counts > 1], np.iinfo(np.int16).max).astype(np.int16)
    frequent = seen[counts > 1][np.argsort(ranks, kind="stable")[:FREQUENT_COLUMNS]]
    is_displaced, is_early = np.ones(len(frequent), bool), frequent < len(frequent)
    is_displaced[frequent[is_early]] = False
    places = np.arange(features + 1, dtype=np.int32)
    places[np.flatnonzero(is_displaced)] = frequent[~is_early]
    places[frequent] = np.arange(len(frequent))
    places[rows.dense_features] = -1 - np.arange(len(rows.dense_features))
    places[features] = -1 - plan.padded_features
    return places


def parts_of(runtime: Runtime, plan: SparsePlan, shard: Rows) -> Iterator[Part]:
    assert isinstance(shard.values, SparseRows)
    sparse, dense, labels = shard.values.sparse, shard.values.dense, shard.labels
    weights = np.ones(len(labels), np.float32) if shard.weights is None else shard.weights
    for first in range(0, len(labels), plan.span_rows):
        rows = slice(first, first + plan.span_rows)
        edges = sparse.indptr[first : rows.stop + 1]
        columns, data = (each[edges[0] : edges[-1]] for each in (sparse.indices, sparse.data))
        if len(columns) > min(MOST_VALUES, runtime.max_buffer_bytes // 4 - SPARE_VALUES):
            raise DeviceError(
                f"A shard of {len(columns):,} non-zero values does not fit a buffer of "
                f"{runtime.device}. Shard the data again with fewer {setting('shard_rows')}."
            )
        yield Part(edges - edges[0], columns, data, dense[rows], labels[rows], weights[rows])


def joined_parts(runtime: Runtime, plan: SparsePlan, parts: Iterable[Part]) -> Iterator[list[Part]]:
    """Those of each span. A CPU has one in each, whose bits depend on where its values lie."""
    most = min(JOINED_BYTES, runtime.max_buffer_bytes) * plan.target.is_gpu
    joined: list[Part] = []
    rows = values = 0
    for part in parts:
        own = round_up(len(part.labels), plan.row_multiple)
        rows, values = rows + own, values + len(part.columns)
        if joined and (rows > plan.span_rows or span_bytes(plan, rows, values) > most):
            yield joined
            joined, rows, values = [], own, len(part.columns)
        joined.append(part)
    if joined:
        yield joined


def load_span(runtime: Runtime, plan: SparsePlan, parts: Sequence[Part]) -> Span:
    """Its columns are still the problem's, and not yet their places."""
    first_rows = np.cumsum([0, *(round_up(len(part.labels), plan.row_multiple) for part in parts)])
    rows, count = int(first_rows[-1]), sum(len(part.columns) for part in parts)
    each = Part._make(zip(*parts, strict=True))

    def upload(arrays: Any, offsets: Any, dtype: type[np.generic], *shape: int) -> cl.Buffer:
        """Each at its offset, and zeros elsewhere."""
        if not math.prod(shape):
            return runtime.allocate(0)
        whole = page_aligned(shape, dtype)

        def put(at: int) -> None:
            whole[offsets[at] :][tuple(map(slice, arrays[at].shape))] = arrays[at]

        on_cores(put, range(len(arrays)))
        return runtime.upload(whole) if runtime.target.is_gpu else runtime.share(whole)

    def alone(array: Array, dtype: type[np.generic] = np.int32) -> cl.Buffer:
        return upload([array], [0], dtype, len(array) + SPARE_VALUES)

    def end_to_end(arrays: Any, dtype: type[np.generic]) -> cl.Buffer:
        if not plan.target.is_gpu:
            return alone(arrays[0], dtype)
        buffer = runtime.allocate(4 * (count + SPARE_VALUES))
        runtime.uploader.write_all(buffer, [own for own in arrays if len(own)], np.dtype(dtype))
        return buffer

    def values() -> Values:
        if all(on_cores(partial(_checked_as_ones, plan), parts)):
            return Values(alone(np.ones(8), np.float32), np.int32(0))
        return Values(end_to_end(each.data, np.float32), np.int32(-1))

    def by_row() -> tuple[cl.Buffer, ...]:
        return (
            upload(each.dense, first_rows, np.float32, rows, plan.padded_features),
            upload([np.concatenate([*padded(each.labels)])], [0], np.int32, rows),
            upload([np.concatenate([*padded(each.weights)])], [0], np.float32, rows),
        )

    def padded(arrays: Iterable[Array]) -> Iterator[Array]:
        for array in arrays:
            yield from (array, np.zeros(-len(array) % plan.row_multiple, array.dtype))

    lengths = np.concatenate([*padded(map(np.diff, each.starts))])

    def layout() -> tuple[cl.Buffer, Pieces | None]:
        starts = np.append(0, np.cumsum(lengths))
        if not plan.target.is_gpu:
            return alone(starts), None
        starts, piece_starts, piece_rows = _pieces(starts)
        return alone(starts), Pieces(alone(piece_starts), len(piece_rows), alone(piece_rows))

    jobs: list[Any] = [layout, partial(end_to_end, each.columns, np.int32), values, by_row]
    (starts, pieces), indices, stored, (dense, labels, weights) = on_cores(operator.call, jobs)
    transposed = None
    if plan.is_transposed:
        (part,) = parts
        order = _column_order(part.columns)
        owners = np.repeat(np.arange(rows, dtype=np.int32), lengths)
        own = Values(alone(part.data[order], np.float32), stored.mask) if stored.mask else stored
        transposed = Transposed(alone(part.columns[order]), alone(owners[order]), own)
    return Span(rows, count, starts, indices, stored, dense, labels, weights, pieces, transposed)


def _checked_as_ones(plan: SparsePlan, part: Part) -> bool:
    # A kernel would write wherever an index told it to.
    if part.columns.view(f"u{part.columns.itemsize}").max(initial=0) >= plan.problem.features:
        raise ValueError(f"A row has an index outside its {plan.problem.features:,} features.")
    return bool(np.all(part.data[:SPARE_VALUES] == 1) and np.all(part.data == 1))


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
