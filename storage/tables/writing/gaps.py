"""The means that fill a dataset's gaps, and which rows of its source it left out.

Scoring needs both: the answers keep the source's rows in their places, and a missing cell takes
the mean of the training data, not that of the data being scored.
"""

from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gatewright.kernels.logistic.sparse_rows import SparseRows
from gatewright.storage.tables.dataset import DROPPED, Dataset
from gatewright.storage.tables.features import FeatureLayout
from gatewright.storage.tables.matrices import as_csr, with_values, without_zeros
from gatewright.storage.tables.means import FILLED_LEVELS, Fill, Means
from gatewright.storage.tables.runs import Indices
from gatewright.storage.tables.table import rows_per_block
from gatewright.storage.tables.writing.encoding import Encoder
from gatewright.storage.tables.writing.form import Form
from gatewright.storage.tables.writing.sparse_sums import COUNT, SUM, SparseSums
from gatewright.storage.tables.writing.spool import Piece, Pieces, Recoding

Floats = NDArray[np.float64]


def gap_means(pieces: Pieces, layout: FeatureLayout, codes: Recoding, form: Form) -> Fill:
    """The mean of each feature over the rows that have it, or NaN if none has."""
    shares = _level_shares(pieces, layout, codes)
    if form.is_sparse:
        return _joined(
            _sparse_means(pieces, layout, form), *map(_commonest, layout.one_hot, shares)
        )
    totals = np.zeros((2, len(layout.numeric)))
    for part in pieces.map(_sums_and_counts, rows_per_block(layout.width)):
        totals += part
    means = np.zeros(layout.width)
    with np.errstate(invalid="ignore"):
        means[np.asarray(layout.numeric)] = totals[0] / totals[1]
    for span, own in zip(layout.one_hot, shares, strict=True):
        means[span] = own
    return means


def first_without_mean(fill: Fill) -> int | None:
    """A feature that is missing in every row."""
    features = (
        fill.features[np.isnan(fill.values)]
        if isinstance(fill, Means)
        else np.flatnonzero(np.isnan(fill))
    )
    return int(features[0]) if len(features) else None


def recorded_means(found: Means, encoder: Encoder, *, keeps_all: bool) -> Means:
    """What a sparse schema keeps of the means of the used features, and of those that fill gaps."""
    layout, fill = encoder.layout, encoder.fill
    numbers = found.features if keeps_all else encoder.dense_features
    numbers = numbers[layout.numeric.find(numbers) >= 0]
    parts = [Means.of(numbers, found[numbers])]
    if fill is None:
        parts += [
            _commonest(span, found[np.arange(span.start, span.stop)]) for span in layout.one_hot
        ]
    else:
        assert isinstance(fill, Means)
        parts.insert(0, fill)
    means = _joined(*parts)
    return means if keeps_all else means.model_copy(update={"unknown": layout.numeric})


def _joined(*parts: Means) -> Means:
    """The first that has a feature gives its mean."""
    features, at = np.unique(np.concatenate([each.features for each in parts]), return_index=True)
    return Means.of(features, np.concatenate([each.values for each in parts])[at])


def _commonest(span: slice, shares: Floats) -> Means:
    kept = np.sort(np.argsort(-shares, kind="stable")[:FILLED_LEVELS])
    return Means.of(span.start + kept, shares[kept])


def _level_shares(pieces: Pieces, layout: FeatureLayout, codes: Recoding) -> list[Floats]:
    counts = [np.zeros(span.stop - span.start + 1) for span in layout.one_hot]
    for found in pieces.each(_level_counts) if counts else ():
        for own, index, (seen, rows) in zip(counts, codes.levels, found, strict=True):
            np.add.at(own, index[seen], rows)
    with np.errstate(invalid="ignore"):
        return [own[1:] / own.sum() for own in counts]


def _level_counts(piece: Piece) -> list[tuple[NDArray[Any], Indices]]:
    return [np.unique(levels[levels >= 0], return_counts=True) for levels in piece.levels.T]


def _sums_and_counts(_: int, piece: Piece) -> Floats:
    numbers = piece.numbers.toarray() if isinstance(piece.numbers, SparseRows) else piece.numbers
    numbers = np.ascontiguousarray(numbers, dtype=np.float64)
    return np.array([np.nansum(numbers, axis=0), np.count_nonzero(~np.isnan(numbers), axis=0)])


def _sparse_means(pieces: Pieces, layout: FeatureLayout, form: Form) -> Means:
    """Of the numbers that have a gap."""
    found = pieces.map(_values_and_gaps, form.sparse_shard_rows(None))
    values, gaps = reduce(lambda one, two: (one[0].merged(two[0]), one[1].merged(two[1])), found)
    columns = gaps.features[has_gap := gaps.table[COUNT] > 0]
    sums = Means.of(values.features, values.whole[SUM])[columns]
    with np.errstate(invalid="ignore"):
        means = sums / (form.rows - gaps.table[COUNT][has_gap])
    return Means.of(layout.numeric.take(columns), means)


def _values_and_gaps(_: int, piece: Piece) -> tuple[SparseSums, SparseSums]:
    sparse = as_csr(piece.numbers)
    is_gap = np.isnan(sparse.data)
    values = with_values(sparse, np.where(is_gap, 0, sparse.data))
    return SparseSums.of(values, None), SparseSums.of(
        without_zeros(with_values(sparse, is_gap.view(np.uint8))), None
    )


def dropped_rows(dataset: Dataset) -> NDArray[np.int64]:
    """Their positions in the source, rising. Empty too if the dataset does not record them."""
    checksum = dataset.manifest.gaps.dropped
    if checksum is None:
        return np.empty(0, dtype=np.int64)
    return dataset.read_chunk(DROPPED, None, checksum)
