"""Finding the cells that are missing, and the numbers that are too large to compute with."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gatewright.kernels.logistic.sparse_rows import Matrix, SparseRows
from gatewright.storage.tables.cells import CellReader
from gatewright.storage.tables.features import in_every_tile
from gatewright.storage.tables.limits import MAX_MAGNITUDE
from gatewright.storage.tables.problems import FULL_ENTRIES
from gatewright.storage.tables.table import Block, Roles
from gatewright.storage.wording import setting

Mask = NDArray[np.bool_]


def count_gaps(
    cells: CellReader, block: Block, numbers: Matrix, roles: Roles, levels: Sequence[NDArray[Any]]
) -> NDArray[np.int64]:
    """How many features each row is missing. Under `--missing error`, only empty rows may."""
    counts = np.zeros(len(block), dtype=np.int64)
    doubtful = [part for part in _parts(numbers) if not _is_within_limit(part.values)]
    for part in doubtful:
        too_large = np.abs(part.values) > np.float64(MAX_MAGNITUDE)
        for index, where, value in part.columns(too_large):
            fault = f"{value} is infinite or beyond the limit of {MAX_MAGNITUDE:g}"
            fix = "Correct or remove the value."
            cells.report(block, roles.numeric[index], where, "unreadable", fault, fix)
        counts += part.in_each_row(np.isnan(part.values))
    for codes in levels:
        counts += codes < 0
    refused = counts > 0 if block.empty is None else (counts > 0) & ~block.empty
    if cells.options.missing == "error" and refused.any():
        masks = {at: codes < 0 for at, codes in zip(roles.categorical, levels, strict=True)}
        for part in doubtful:
            found = part.columns(np.isnan(part.values))
            masks |= {roles.numeric[index]: where for index, where, _ in found}
        fault = "the value is missing (empty, NA or NaN)"
        fix = f"Fill it in, or pass {setting('missing', 'mean')} or {setting('missing', 'drop')}."
        for at in sorted(masks):
            cells.report(block, at, masks[at] & refused, "missing", fault, fix)
    return counts


def blank_columns(numbers: Matrix) -> NDArray[np.intp]:
    """Those that are NaN in every row."""
    return np.concatenate([part.in_every_row(np.isnan(part.values)) for part in _parts(numbers)])


def _is_within_limit(values: NDArray[Any]) -> bool:
    if values.dtype.kind != "f" or values.size == 0:
        return True
    return in_every_tile(
        lambda tile: float(tile.min()) >= -MAX_MAGNITUDE and float(tile.max()) <= MAX_MAGNITUDE,
        values,
    )


def _parts(numbers: Matrix) -> list["_Dense | _Sparse"]:
    if isinstance(numbers, SparseRows):
        return [_Dense(numbers.dense, numbers.dense_features), _Sparse(numbers)]
    return [_Dense(numbers, np.arange(numbers.shape[1]))]


class _Dense:
    """Its methods take a mask over `values`."""

    def __init__(self, values: NDArray[Any], indices: NDArray[np.intp]) -> None:
        self.values, self._indices = values, indices

    def in_each_row(self, mask: Mask) -> NDArray[np.intp]:
        return np.asarray(mask.sum(axis=1))

    def in_every_row(self, mask: Mask) -> NDArray[np.intp]:
        return self._indices[mask.all(axis=0)]

    def columns(self, mask: Mask) -> Iterator[tuple[int, Mask, float]]:
        """Each that has such a value: its index, the rows, and the first value."""
        for at in np.flatnonzero(mask.any(axis=0)):
            yield int(self._indices[at]), mask[:, at], self.values[mask[:, at].argmax(), at]


class _Sparse:
    def __init__(self, numbers: SparseRows) -> None:
        self.values, self._rows = numbers.sparse.data, len(numbers)
        self._indices, self._starts = numbers.sparse.indices, numbers.sparse.indptr

    def in_each_row(self, mask: Mask) -> NDArray[np.intp]:
        ends: NDArray[np.intp] = np.flatnonzero(mask).searchsorted(self._starts)
        return np.diff(ends)

    def in_every_row(self, mask: Mask) -> NDArray[np.intp]:
        indices, counts = np.unique(self._indices[mask], return_counts=True)
        return np.asarray(indices[counts == self._rows], dtype=np.intp)

    def columns(self, mask: Mask) -> Iterator[tuple[int, Mask, float]]:
        """Only the first few to have one, as there may be millions."""
        entries = np.flatnonzero(mask)
        indices = self._indices[entries]
        for first in np.sort(np.unique(indices, return_index=True)[1])[:FULL_ENTRIES]:
            own, where = entries[indices == indices[first]], np.zeros(self._rows, dtype=bool)
            where[self._starts.searchsorted(own, side="right") - 1] = True
            yield int(indices[first]), where, self.values[own[0]]
