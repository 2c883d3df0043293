"""A model's scores on the host, in float64. For sparse rows the time follows the non-zeros."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import numpy.typing as npt

from gatewright.kernels.logistic import reference
from gatewright.kernels.logistic.basis import Columns
from gatewright.kernels.logistic.problem import Floats
from gatewright.kernels.logistic.sparse_rows import Matrix, SparseRows

# Float64 copies of this many values stay in cache, and still make a product worth its call.
VALUES_PER_TILE = 1 << 17
# BLAS rounds the rows at a matrix's ragged edge differently, which would break ties between equal
# rows. So all tiles have the same rows, a multiple of every block size that it uses.
TILE_MULTIPLE = 192
# With shorter calls, threads that score shards would mostly wait for the GIL.
VALUES_PER_CALL = 3 << 18
# One binary search takes about as long as clearing this many entries of a table.
ENTRIES_PER_SEARCH = 64


def places_among(features: Columns, wanted: npt.NDArray[np.integer]) -> npt.NDArray[np.int32]:
    """Where each wanted feature is among the ascending `features`, or `len(features)` if absent."""
    count = len(features)
    if not count:
        return np.zeros(len(wanted), np.int32)
    if ENTRIES_PER_SEARCH * len(wanted) > features[-1] + count:
        table = np.full(features[-1] + 2, count, np.int32)
        table[features] = np.arange(count, dtype=np.int32)
        return table.take(wanted, mode="clip")
    places = features.searchsorted(wanted).astype(np.int32)
    places[features.take(places, mode="clip") != wanted] = count
    return places


@dataclass(frozen=True, eq=False)
class HostScorer:
    parameters: Floats
    """(outputs, features + 1) for rows as they are stored, with the intercept last."""
    features: Columns | None = None
    """Those that the parameters are for, in ascending order. None for all."""

    def __reduce__(self) -> tuple[Any, ...]:
        return HostScorer, (self.parameters, self.features)

    def __call__(self, rows: Matrix, *, keep_ties: bool = False) -> Floats:
        """With `keep_ties`, equal rows get equal bits wherever they stand, as ranking needs."""
        product = _in_equal_tiles if keep_ties else reference.logits
        if not isinstance(rows, SparseRows):
            own = rows if self.features is None else rows[:, self.features]
            return product(own, self.parameters)
        from scipy.sparse import csr_array

        given, table = rows.sparse, self._by_feature
        placed = (given.data, self._places(given.indices), given.indptr)
        of_dense = np.vstack([table[self._places(rows.dense_features)], self.parameters[:, -1]])
        scores: Floats = csr_array(placed, (len(rows), len(table))) @ table
        return scores + product(rows.dense, of_dense.T)

    def _places(self, wanted: npt.NDArray[np.integer]) -> npt.NDArray[np.integer]:
        return wanted if self.features is None else places_among(self.features, wanted)

    @cached_property
    def _by_feature(self) -> Floats:
        """With a last row of zeros, for the features that have no coefficient."""
        table = self.parameters.T.copy()
        table[-1] = 0
        return table


def _in_equal_tiles(rows: npt.NDArray[Any], parameters: Floats) -> Floats:
    step = TILE_MULTIPLE * max(1, VALUES_PER_TILE // (TILE_MULTIPLE * sum(parameters.shape)))
    tiles, width = -(-len(rows) // step), rows.shape[1]
    per_call = max(1, min(tiles, VALUES_PER_CALL // max(1, step * width)))
    batch = np.zeros((per_call, step, width))
    scores = np.empty((tiles, step, len(parameters)))
    for first in range(0, tiles, per_call):
        own = rows[first * step : (first + per_call) * step]
        batch.reshape(len(batch) * step, width)[: len(own)] = own
        out = scores[first : first + per_call]
        np.matmul(batch[: len(out)], parameters[:, :-1].T, out=out)
    scores += parameters[:, -1]
    return scores.reshape(-1, len(parameters))[: len(rows)]
