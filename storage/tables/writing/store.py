"""Writing shards, and summing up what they hold."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce
from itertools import starmap
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from gatewright.kernels.logistic.moments import Weighted, measure_columns
from gatewright.kernels.logistic.sparse_rows import SparseRows
from gatewright.storage.tables.dataset import (
    CODES,
    DATA,
    DROPPED,
    FILLED,
    GROUPS,
    INDICES,
    INDPTR,
    LABELS,
    NUMBERS,
    ROWS,
    WEIGHTS,
    Dataset,
    checksum,
)
from gatewright.storage.tables.features import FeatureLayout, narrowest_type
from gatewright.storage.tables.in_memory import (
    InMemory,
    MeasureOnDevice,
    MemoryDataset,
    MemoryShards,
    Target,
)
from gatewright.storage.tables.limits import check_model_size
from gatewright.storage.tables.manifest import (
    COUNTS,
    SPARSE_STATISTICS,
    STATISTICS,
    USED,
    ColumnStatistics,
    GapChecksums,
    Manifest,
    ShardRecord,
    SparsePart,
    StoredGroups,
)
from gatewright.storage.tables.means import Means
from gatewright.storage.tables.writing.encoding import Chunks, Encoder, Encoding
from gatewright.storage.tables.writing.form import Form, choose_shard_rows
from gatewright.storage.tables.writing.gaps import recorded_means
from gatewright.storage.tables.writing.sparse_sums import COUNT, SparseSums
from gatewright.storage.tables.writing.spool import Piece, Pieces, Spool
from gatewright.storage.tables.writing.statistics import (
    Summary,
    median_and_spread,
    sample_positions,
)
from gatewright.storage.tables.writing.zarr_shards import ArrayPlan, ZarrShards

# Compression costs more time than it saves, unless most values of the first rows are zeros.
COMPRESSED_SHARE = 0.25
FIRST_ROWS = 256
# A shard's last chunk of non-zeros is padded, so a usual shard has several.
CHUNKS_PER_SHARD = 4
# Summing takes a table over the features, whose cost so many shards may share.
MOST_SUMMED_SHARDS = 4
Checksum = Callable[[NDArray[Any]], str]


class _Written(NamedTuple):
    """All that the manifest needs to know of a shard. The statistics are of its dense part."""

    record: ShardRecord
    checksums: dict[str, str]
    summary: Summary | None
    sample: NDArray[Any]
    nonzeros: NDArray[np.intp] | int
    class_totals: NDArray[np.float64]
    filled_cells: int


class _Sink(NamedTuple):
    """Where shards go, and what is computed of them on the way."""

    arrays: ZarrShards | MemoryShards
    checksum: Checksum
    on_device: MeasureOnDevice | None = None
    """Measures the shards once all are written."""


def store_shards(
    target: Target,
    pieces: Pieces,
    encoding: Encoding,
    form: Form,
    *,
    requested_rows: int | None,
    dropped: Sequence[NDArray[np.int64]] = (),
    trained_as: str | None = None,
) -> Dataset:
    """Write the arrays. The manifest, which has no notes yet, is the caller's to write.

    Rows that are to be trained on have a name, `trained_as`, and their model must be within limits.
    A schema that has means keeps them.
    """
    schema, rows, classes = encoding.schema, form.rows, len(encoding.schema.classes)
    encoder, sums = _encoder(encoding, form), None
    width = encoder.layout.width
    if form.is_sparse:
        encoder, sums = _with_dense_part(encoder, pieces, form, trained_as is not None)
        shard_rows = form.sparse_shard_rows(requested_rows, len(encoder.dense_features))
    else:
        shard_rows = choose_shard_rows(rows, width * encoder.dtype.itemsize, requested_rows)
    encoder = encoder._replace(shard_rows=min(shard_rows, rows))
    if trained_as is not None:
        check_model_size(width if sums is None else len(sums.features), classes, trained_as)

    left_out = np.concatenate(dropped).astype(np.int64) if dropped else None
    plans = {} if isinstance(target, InMemory) else _row_plans(encoder, pieces, rows)
    if left_out is not None:
        plans[DROPPED] = ArrayPlan(left_out.shape, (2**16,), left_out.dtype, is_compressed=True)
    if sums is not None:
        plans |= _sparse_plans(encoder, form, sums)
    if isinstance(target, InMemory):
        on_device = target.on_device if encoder.dense_name == ROWS else None
        sink = _Sink(MemoryShards(), checksum if target.is_identified else _unsummed, on_device)
    else:
        sink = _Sink(ZarrShards(target, plans, width), checksum)
    arrays = sink.arrays
    if left_out is not None:
        arrays.write_whole(DROPPED, left_out)

    sampled = sample_positions(rows, max(width if sums is None else len(encoder.dense_features), 1))
    records, checksums, sample = [], [], []
    total, class_totals, filled_cells, nonzeros = None, np.zeros((2, classes)), 0, np.zeros(1, int)
    write = partial(_write, encoder, sink, sampled, classes)
    for written in _for_shards(encoder, sink, pieces)(write, shard_rows):
        records.append(written.record)
        checksums.append(written.checksums)
        sample.append(written.sample)
        if written.summary is not None:
            total = written.summary if total is None else total.merged(written.summary)
        nonzeros = nonzeros + written.nonzeros
        class_totals += written.class_totals
        filled_cells += written.filled_cells
    if total is None:
        total, statistics = _from_device(sink, len(records), encoder.dtype, np.concatenate(sample))
    else:
        statistics = total.statistics(*median_and_spread(np.concatenate(sample)))
    filled, keys = ([each[name] for each in checksums if name in each] for name in (FILLED, GROUPS))
    means: list[float] | Means
    sparse, tables = None, {}
    if sums is None:
        assert not isinstance(encoding.fill, Means)
        means = (statistics.mean if encoding.fill is None else encoding.fill).tolist()
    else:
        tables = _feature_tables(encoder, sums, total.squared_weights, statistics, nonzeros)
        for name, values in tables.items():
            arrays.write_whole(name, values)
        sparse = SparsePart(
            used=len(sums.features),
            nonzeros=int(tables[COUNTS].sum()),
            dense_features=encoder.dense_features.tolist(),
            chunk_values=plans[DATA].chunks[1] if DATA in plans else 0,
            requested_shard_rows=requested_rows,
            checksums={name: sink.checksum(values) for name, values in tables.items()},
        )
        found = Means.of(sums.features, tables[STATISTICS][SPARSE_STATISTICS.index("mean")])
        means = recorded_means(found, encoder, keeps_all=schema.options.missing == "mean")
    manifest = Manifest(
        rows=rows,
        total_weight=total.weighted.weight,
        dtype=encoder.dtype.name,  # type: ignore[arg-type]
        weighted=encoding.weighted,
        shard_rows=shard_rows,
        dropped_rows=sum(map(len, dropped)),
        filled_cells=filled_cells,
        notes=[],
        provenance={},
        class_counts=class_totals[0].astype(int).tolist(),
        class_weights=class_totals[1].tolist(),
        schema=schema.model_copy(update={"means": schema.means or means}),
        statistics=statistics,
        shards=records,
        gaps=GapChecksums(
            dropped=None if left_out is None else sink.checksum(left_out), filled=filled
        ),
        groups=StoredGroups(column=encoding.group, checksums=keys) if encoding.group else None,
        sparse=sparse,
    )
    manifest.read_tables_with(tables.__getitem__)
    if isinstance(target, InMemory):
        assert isinstance(arrays, MemoryShards)
        return MemoryDataset(arrays, manifest, is_identified=target.is_identified)
    return Dataset(target, manifest)


def _for_shards(encoder: Encoder, sink: _Sink, pieces: Pieces) -> Callable[..., Iterator[_Written]]:
    """Threads that only handle labels would spend longer handing over the GIL."""
    is_light = sink.on_device and sink.checksum is _unsummed and encoder.only_converts
    if is_light and isinstance(pieces, Spool) and not pieces.has_sparse_parts:
        return pieces.in_turn
    return pieces.map


def _from_device(
    sink: _Sink, shards: int, dtype: np.dtype[Any], sample: NDArray[Any]
) -> tuple[Summary, ColumnStatistics]:
    """The host sorts the sample meanwhile."""
    assert isinstance(sink.arrays, MemoryShards)
    assert sink.on_device is not None
    with ThreadPoolExecutor(1) as thread:
        robust = thread.submit(median_and_spread, sample)
        measured = sink.arrays.measured(shards, dtype, sink.on_device)
        total = reduce(Summary.merged, starmap(Summary.of, measured))
    return total, total.statistics(*robust.result())


def _unsummed(_: NDArray[Any]) -> str:
    return ""


def _encoder(encoding: Encoding, form: Form) -> Encoder:
    layout, fill = FeatureLayout.of(encoding.schema), encoding.fill
    dtype = np.promote_types(encoding.dtype, form.dtype)
    if fill is not None:
        dtype = narrowest_type((fill.values if isinstance(fill, Means) else fill)[:, None], dtype)
    grouped, dense = encoding.group is not None, layout.numeric.take(form.dense_columns)
    return Encoder(
        layout, encoding.codes, dtype, fill, encoding.weighted, grouped, dense, form.rows
    )


def _with_dense_part(
    encoder: Encoder, pieces: Pieces, form: Form, is_trained_on: bool
) -> tuple[Encoder, SparseSums]:
    """A pass over sparse rows, which shows the features that are used and those mostly set."""
    assert form.sizes is not None
    rows = form.sparse_shard_rows(None)
    wanted = encoder.layout.width * form.rows // (rows * form.sizes.total + 1) + 1
    parts = pieces.map(encoder.sums, min(wanted, MOST_SUMMED_SHARDS) * rows)
    sums = reduce(SparseSums.merged, parts).of_used(also=encoder.dense_features)
    dense = np.union1d(encoder.dense_features, sums.mostly_set())
    if is_trained_on and not len(sums.features):  # A model needs a column, even one of zeros.
        sums = sums.of_used(also=(dense := np.arange(1)))
    return encoder._replace(dense_features=dense), sums


def _row_plans(encoder: Encoder, pieces: Pieces, rows: int) -> dict[str, ArrayPlan]:
    """The arrays that have an entry for each row."""

    def plan(dtype: Any, *columns: int, is_compressed: bool = False) -> ArrayPlan:
        chunks = (encoder.shard_rows, *columns)
        return ArrayPlan((rows, *columns), chunks, np.dtype(dtype), is_compressed)

    plans = {LABELS: plan(np.int32)}
    if dense := len(encoder.stored_dense):
        first = min(FIRST_ROWS, encoder.shard_rows)
        (is_empty,) = pieces.map(partial(_is_mostly_zeros, encoder), first, 1)
        plans[encoder.dense_name] = plan(encoder.dtype, dense, is_compressed=is_empty)
        if encoder.fill is not None:
            plans[FILLED] = plan(np.bool_, dense, is_compressed=True)
    if encoder.layout.one_hot:
        plans[CODES] = plan(encoder.code_type, len(encoder.layout.one_hot))
    plans |= {WEIGHTS: plan(np.float64)} if encoder.weighted else {}
    return plans | ({GROUPS: plan(np.uint64)} if encoder.grouped else {})


def _is_mostly_zeros(encoder: Encoder, _: int, piece: Piece) -> bool:
    values = encoder.encoded(piece)[1][encoder.dense_name]
    return bool(np.count_nonzero(values) < COMPRESSED_SHARE * values.size)


def _sparse_plans(encoder: Encoder, form: Form, sums: SparseSums) -> dict[str, ArrayPlan]:
    assert form.sizes is not None
    used, kinds = len(sums.features), len(SPARSE_STATISTICS) - (0 if encoder.weighted else 2)
    plans = {
        USED: ArrayPlan((used,), (max(used, 1),), np.dtype(np.int32)),
        COUNTS: ArrayPlan((used,), (max(used, 1),), np.dtype(np.int64)),
        STATISTICS: ArrayPlan((kinds, used), (1, max(used, 1)), np.dtype(np.float64)),
    }
    if not encoder.has_csr:
        return plans
    shards, counts = -(-form.rows // encoder.shard_rows), sums.table[COUNT]
    elsewhere = counts[sums.features.searchsorted(encoder.stored_dense)].sum() + sum(
        counts[slice(*sums.features.searchsorted([span.start, span.stop]))].sum()
        for span in encoder.layout.one_hot
    )
    # A little over, so that shards of about the usual size need no further chunk.
    chunk = int(1.02 * (counts.sum() - elsewhere) / (shards * CHUNKS_PER_SHARD)) + 256
    shape = shards, max(form.sizes.heaviest(encoder.shard_rows)[1], 1)
    ends = encoder.shard_rows + 1
    return plans | {
        DATA: ArrayPlan(shape, (1, chunk), encoder.dtype),
        INDICES: ArrayPlan(shape, (1, chunk), np.dtype(np.int32)),
        INDPTR: ArrayPlan((shards, ends), (1, ends), np.dtype(np.int32)),
    }


def _feature_tables(
    encoder: Encoder,
    sums: SparseSums,
    squared_weights: float,
    dense: ColumnStatistics,
    dense_counts: NDArray[Any],
) -> Chunks:
    statistics, counts = sums.statistics(squared_weights), sums.table[COUNT].astype(np.int64)
    at = sums.features.searchsorted(encoder.dense_features)
    counts[at] = dense_counts
    for name, values in zip(SPARSE_STATISTICS, statistics, strict=False):
        values[at] = getattr(dense, name)
    return {USED: sums.features.astype(np.int32), COUNTS: counts, STATISTICS: statistics}


def _write(
    encoder: Encoder,
    sink: _Sink,
    sampled: NDArray[np.int64],
    classes: int,
    index: int,
    piece: Piece,
) -> _Written:
    # In memory, a converted copy of the caller's rows would be held for the whole job.
    is_view = isinstance(sink.arrays, MemoryShards) and encoder.only_converts
    is_view = is_view and isinstance(piece.numbers, np.ndarray)
    rows, chunks = encoder.encoded(piece, converts=not is_view or sink.checksum is not _unsummed)
    sink.arrays.write(index, chunks | ({ROWS: cast(Any, piece.numbers)} if is_view else {}))
    checksums = {name: sink.checksum(values) for name, values in chunks.items()}
    dense = rows.dense if isinstance(rows, SparseRows) else rows
    shard = Weighted(dense, chunks.get(WEIGHTS))
    start = index * encoder.shard_rows
    labels = chunks[LABELS] if classes else chunks[LABELS][:0]
    weights = shard.weights if classes else None
    counts = np.bincount(labels, None, classes)
    class_weights = counts if weights is None else np.bincount(labels, weights, classes)
    return _Written(
        _record(rows, chunks, checksums, sink.checksum),
        checksums,
        None if sink.on_device else Summary.of(shard, measure_columns(*shard)),
        dense[sampled[slice(*sampled.searchsorted([start, start + len(rows)]))] - start],
        np.count_nonzero(dense, axis=0) if isinstance(rows, SparseRows) else 0,
        np.array([counts, class_weights], np.float64),
        0 if encoder.fill is None else piece.gap_count(),
    )


def _record(
    rows: Any, chunks: Chunks, checksums: dict[str, str], checksum: Checksum
) -> ShardRecord:
    """The checksum of dense rows is that of their features, however these are stored."""
    names = (NUMBERS, CODES, DATA, INDICES, INDPTR)
    parts = {name: checksums[name] for name in names if name in chunks}
    if isinstance(rows, SparseRows):
        of_rows = checksum(np.frombuffer("".join(parts.values()).encode(), np.uint8))
    elif CODES in parts:
        of_rows = checksum(rows)
    else:
        of_rows = checksums[ROWS]
    others = [checksums[name] for name in (LABELS, WEIGHTS) if name in chunks]
    return ShardRecord(
        rows=len(rows),
        checksum="-".join([of_rows, *others]),
        parts=parts,
        nonzeros=rows.sparse.nnz if isinstance(rows, SparseRows) else 0,
        stored_values=len(chunks.get(DATA, ())),
    )
