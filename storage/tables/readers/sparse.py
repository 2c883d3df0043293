"""Sparse matrices and pandas' sparse columns, as CSR rows. The caller's data is never changed."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from gatewright.storage.errors import InputError
from gatewright.storage.stretches import over_stretches
from gatewright.storage.tables.matrices import csr

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# Names a row, from its index in the matrix.
RowNamer = Callable[[int], str]
REBUILD = "Build the matrix again."
MOST_SPREAD_CELLS = 2**26
# A core checks so many at a time, since making a SciPy matrix is slow.
CHECKED_STRETCHES = 6


def is_sparse(data: Any) -> bool:
    """SciPy's, or of a package that converts to SciPy's."""
    return hasattr(type(data), "tocsr")


def canonical(matrix: Any, source: str, start: int = 0) -> "csr_array":
    """With ascending indices and no stored zeros; values at one index are added, as in SciPy.

    A matrix that is so already shares its memory. Messages count `start` rows before the first.
    """
    from scipy.sparse import csr_array

    def row_name(row: int) -> str:
        return f"{source}, row {start + row + 1}"

    matrix = _as_csr(matrix, source, row_name)
    rows, width = matrix.shape
    _check_pointers(matrix, rows, source, row_name)
    count = int(matrix.indptr[-1])
    values, indices, starts = matrix.data[:count], matrix.indices[:count], matrix.indptr
    if values.dtype.itemsize > 8:
        values = values.astype(np.float64)

    def is_canonical(part: slice) -> bool:
        ends = starts[part.start : part.stop + 1]
        own = slice(ends[0], ends[-1])
        # A new object, because the caller's may remember an order that it has lost since.
        tile = csr_array((len(ends) - 1, width))
        tile.indices, tile.indptr = indices[own], ends - ends[0]
        filled = np.flatnonzero(ends[1:] > ends[:-1])
        outermost = indices[np.append(ends[filled], ends[filled + 1] - 1)]
        is_inside = _first_outside(outermost, width) is None
        return bool(is_inside and tile.has_canonical_format and values[own].all())

    if all(over_stretches(is_canonical, rows, count / max(rows, 1) / CHECKED_STRETCHES)):
        return csr(values, indices, starts, width)
    _check_indices(indices, width, lambda entry: row_name(row_of(starts, entry)))
    result = csr_array((values, indices, starts), shape=(rows, width), copy=True)
    result.sum_duplicates()
    result.eliminate_zeros()
    return csr(result.data, result.indices, result.indptr, width)


def _as_csr(matrix: Any, source: str, row_name: RowNamer) -> Any:
    """SciPy converts without looking at the indices, and a wrong one can crash the process."""
    from scipy.sparse import issparse

    if matrix.ndim > 2:
        matrix = matrix.reshape((matrix.shape[0], -1))
    layout, (rows, width) = matrix.format if issparse(matrix) else None, matrix.shape

    def column_name(column: int) -> str:
        return f"{source}, column {column + 1}"

    if layout == "coo":
        if not len(matrix.row) == len(matrix.col) == len(matrix.data):
            raise InputError(f"{source} does not have one value for each index. {REBUILD}")
        _check_indices(matrix.row, rows, lambda entry: column_name(matrix.col[entry]), "row")
        _check_indices(matrix.col, width, lambda entry: row_name(matrix.row[entry]))
    elif layout == "csc":
        _check_pointers(matrix, width, source, column_name)
        indices = matrix.indices[: matrix.indptr[-1]]
        _check_indices(indices, rows, lambda at: column_name(row_of(matrix.indptr, at)), "row")
    elif layout == "bsr":
        height = matrix.blocksize[0]
        _check_pointers(matrix, rows // height, source, lambda block: row_name(block * height))
    elif layout == "lil":
        for row, (indices, values) in enumerate(zip(matrix.rows, matrix.data, strict=True)):
            if len(indices) != len(values):
                raise InputError(f"{row_name(row)}: not one value for each index. {REBUILD}")
    return matrix.tocsr()


def _check_pointers(matrix: Any, count: int, source: str, name: RowNamer) -> None:
    starts = matrix.indptr
    if starts.shape != (count + 1,):
        raise InputError(
            f"{source}: indptr has {starts.size:,} entries, and needs {count + 1:,}. {REBUILD}"
        )
    stored = min(len(matrix.indices), len(matrix.data))
    is_wrong = (starts[1:] < starts[:-1]) | (starts[1:] > stored)
    is_wrong[:1] |= starts[0] != 0
    if is_wrong.any():
        at = int(is_wrong.argmax())
        raise InputError(
            f"{name(at)}: indptr puts its values from {starts[at]:,} to {starts[at + 1]:,}, but "
            f"must rise from 0 to the {stored:,} that are stored. {REBUILD}"
        )


def _first_outside(indices: NDArray[Any], count: int) -> int | None:
    if indices.size == 0 or (indices.min() >= 0 and int(indices.max()) < count):
        return None
    return int(((indices < 0) | (indices >= count)).argmax())


def _check_indices(
    indices: NDArray[Any], count: int, name: Callable[[int], str], axis: str = "column"
) -> None:
    if (entry := _first_outside(indices, count)) is not None:
        raise InputError(
            f"{name(entry)}: the {axis} index {indices[entry]} is not from 0 to {count - 1}. "
            "Correct the index, or the matrix's shape."
        )


def row_of(starts: NDArray[Any], entry: int) -> int:
    """The row that holds a stored value."""
    return int(starts.searchsorted(entry, side="right")) - 1


def is_sparse_column(dtype: Any) -> bool:
    """Of pandas. One that leaves out anything but zeros is as good as dense."""
    is_numbers = hasattr(dtype, "fill_value") and dtype.subtype.kind in "buif"
    return (
        is_numbers
        and isinstance(dtype.fill_value, np.generic | float | int)
        and not dtype.fill_value
    )


def refuse_spreading(frame: Any, source: str) -> None:
    """pandas leaves out NaN unless told otherwise, where its user may have meant zeros."""
    if frame.size <= MOST_SPREAD_CELLS:
        return
    kinds = [k for k in frame.dtypes if hasattr(k, "fill_value") and not is_sparse_column(k)]
    if len(kinds) * len(frame) > MOST_SPREAD_CELLS:
        raise InputError(
            f"{source} has {len(kinds):,} sparse columns whose fill_value is not 0 but, for one, "
            f"{kinds[0].fill_value}. They are too large to be made dense. Give them a fill_value "
            "of 0, or pass a SciPy matrix."
        )


def sparse_columns(columns: dict[int, Any], shape: tuple[int, int]) -> "csr_array":
    """pandas' sparse arrays, by their ascending positions. Other columns are left empty."""
    from scipy.sparse import csc_array

    counts = np.zeros(shape[1] + 1, np.int64)
    counts[1:][list(columns)] = [column.npoints for column in columns.values()]
    values = np.concatenate([column.sp_values for column in columns.values()])
    rows = np.concatenate([column.sp_index.indices for column in columns.values()])
    matrix = csc_array((values, rows, counts.cumsum()), shape).tocsr()
    matrix.eliminate_zeros()
    return csr(matrix.data, matrix.indices, matrix.indptr, shape[1])
