"""From stored sparse rows to those that a device holds, in one pass over the non-zeros.

A device has a column for each used feature. The dense part is centred and scaled like any dense
rows. The sparse part is only scaled, because centring would fill it.
"""

from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import numpy.typing as npt
from scipy.sparse import csr_array

from gatewright.kernels.logistic.basis import Basis, Columns
from gatewright.kernels.logistic.preparation import NONZEROS_PER_STEP, Preparation
from gatewright.kernels.logistic.problem import Floats
from gatewright.kernels.logistic.scaling import Scaling
from gatewright.kernels.logistic.sparse_rows import SparseRows

# Searching for one index takes as long as clearing this many entries of a table.
ENTRIES_PER_SEARCH = 128


@dataclass(frozen=True)
class SparsePreparation(Preparation):
    """`column_rates` are those of the dense part. No row is an outlier."""

    used: Columns
    """The stored feature of each column, in ascending order."""
    dense_columns: Columns
    basis: Basis = field(init=False, default_factory=Basis)
    outlier_limits: Floats = field(init=False, default_factory=partial(np.zeros, 0))
    outliers_per_shard: int = field(init=False, default=0)

    def rounded(self, stored: SparseRows) -> SparseRows:
        sparse = self._scaled(stored.sparse, np.float32)
        return SparseRows(sparse, self._dense.rounded(stored.dense), self.dense_columns)

    def exact(self, stored: SparseRows) -> csr_array:
        rows, width = len(stored), len(self.dense_columns) + 1
        dense = np.column_stack([self._dense.exact(stored.dense), np.ones(rows)])
        columns = np.tile(np.append(self.dense_columns, len(self.used)).astype(np.int32), rows)
        starts = np.arange(rows + 1, dtype=np.int32) * width
        sparse = self._scaled(stored.sparse, np.float64)
        sparse.resize(rows, len(self.used) + 1)
        return sparse + csr_array((dense.ravel(), columns, starts), shape=sparse.shape)

    def __getstate__(self) -> dict[str, Any]:
        """Without the cached tables, which are neither sent to workers nor part of its digest."""
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    def _leverage(self, values: SparseRows) -> Floats:
        return super()._leverage(values.dense)

    def _excess(self, values: SparseRows) -> Floats:
        return np.zeros(len(values))

    def _scaled(self, stored: csr_array, dtype: type[np.floating]) -> csr_array:
        indices, values = np.empty(stored.nnz, np.int32), np.empty(stored.nnz, dtype)
        is_few = stored.nnz * ENTRIES_PER_SEARCH < stored.shape[1]
        for start in range(0, stored.nnz, NONZEROS_PER_STEP):
            tile = slice(start, start + NONZEROS_PER_STEP)
            features = stored.indices[tile]
            if is_few:
                indices[tile] = np.searchsorted(self.used, features)
            else:
                self._column_of.take(features, out=indices[tile], mode="clip")
            if self._is_scaled:
                factors = self._reciprocals.take(indices[tile])
                np.multiply(stored.data[tile], factors, out=values[tile])
            else:
                values[tile] = stored.data[tile]
        starts = stored.indptr.astype(np.int32, copy=False)
        return csr_array((values, indices, starts), shape=(stored.shape[0], len(self.used)))

    @cached_property
    def _column_of(self) -> npt.NDArray[np.int32]:
        """For each used feature. Pages that hold none are never touched."""
        table = np.empty(self.used[-1] + 1, np.int32)
        table[self.used] = np.arange(len(self.used), dtype=np.int32)
        return table

    @cached_property
    def _is_scaled(self) -> bool:
        """Codes of levels and hashed ids are ones, and stay so."""
        is_scaled = self.scale != 1
        is_scaled[self.dense_columns] = False
        return bool(is_scaled.any())

    @property
    def _dense(self) -> Scaling:
        return Scaling(self.centre[self.dense_columns], 1 / self.scale[self.dense_columns])
