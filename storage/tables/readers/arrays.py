"""Data in memory: NumPy and sparse arrays, and pandas, Arrow and polars frames."""

import math
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from operator import methodcaller
from typing import Any, TypeGuard

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gatewright.storage.errors import InputError
from gatewright.storage.locations import Location
from gatewright.storage.tables.cells import as_utf8
from gatewright.storage.tables.limits import MAX_DENSE_FEATURES, MAX_FEATURES, check_feature_count
from gatewright.storage.tables.readers.sparse import (
    canonical,
    is_sparse,
    is_sparse_column,
    refuse_spreading,
    sparse_columns,
)
from gatewright.storage.tables.table import (
    SAMPLE_ROWS,
    Block,
    Table,
    numbered_columns,
    row_numbers,
    rows_per_block,
)
from gatewright.storage.wording import setting

NAME = "X"
NUMBER_KINDS = "buif"


@dataclass(frozen=True, eq=False)
class Arrays:
    """Rows `X`, with labels `y` and row weights. Images and other N-d rows are flattened."""

    X: Any
    y: Any = None
    weights: Any = None
    feature_names: Sequence[str] | None = None


Source = str | os.PathLike[str] | Location | Arrays


def open_arrays(arrays: Arrays, start: int = 0) -> Table:
    """`start` rows come before these, for the message about a broken sparse matrix."""
    data, names = eager(arrays.X), arrays.feature_names
    if is_sparse(data):
        return open_sparse(replace(arrays, X=data), NAME, start)
    is_pandas = hasattr(data, "iloc") and hasattr(data, "columns")
    if is_pandas and names is None and any(isinstance(name, str) for name in data.columns):
        names = list(data.columns)
    columns: dict[int, pa.ChunkedArray] = {}
    thin: dict[int, Any] = {}
    row_names: frozenset[int] = frozenset()
    if is_pandas and _is_one_matrix(data):
        data, is_pandas = data.to_numpy(), False
    if is_pandas:
        refuse_spreading(data, NAME)
        for at, (_, cells) in enumerate(data.items()):
            if is_sparse_column(cells.dtype):
                thin[at] = cells.array
            else:
                columns[at] = _arrow_column(cells)
    elif _is_arrow_frame(data):
        data = _arrow_table(data)
        names = names or data.column_names
        columns = dict(enumerate(map(_without_views, data.columns)))
        row_names = index_columns(data.schema)
    else:
        data = _as_array(data)

    mixed = not isinstance(data, np.ndarray) or data.dtype.kind in "OUST"
    dtype = np.dtype(float) if mixed else data.dtype
    rows, width = check_matrix(data.shape, dtype, NAME, is_sparse=bool(thin))
    labels = one_per_row(arrays.y, rows, NAME, "labels")
    weights = one_per_row(arrays.weights, rows, NAME, "weights")
    if mixed and isinstance(data, np.ndarray):
        columns = dict(enumerate(map(_arrow_column, data.reshape(rows, width).T)))
    sparse = sparse_columns(thin, (rows, width)) if thin else None

    def read(*_: Sequence[int]) -> Iterator[Block]:
        cells = columns if mixed else data.reshape(rows, width)
        whole = Block(cells, row_numbers(0, rows), labels, weights, sparse=sparse)
        if mixed:
            yield from whole.in_blocks_of(rows_per_block(len(columns)))
        elif rows:
            yield whole

    table = Table(
        name=NAME,
        columns=column_names(names, width, NAME),
        named=names is not None,
        read=read,
        sample={at: cells[:SAMPLE_ROWS] for at, cells in columns.items()},
        has_labels=labels is not None,
        rows=rows,
        resident=not mixed,
        is_sparse=bool(thin),
    )
    return without_index(table, row_names)


def open_sparse(arrays: Arrays, name: str, start: int = 0) -> Table:
    rows, width = check_matrix(arrays.X.shape, arrays.X.dtype, name, is_sparse=True)
    labels = one_per_row(arrays.y, rows, name, "labels")
    weights = one_per_row(arrays.weights, rows, name, "weights")
    sparse = canonical(arrays.X, name, start)
    blocks = [Block({}, row_numbers(0, rows), labels, weights, sparse=sparse)] if rows else []
    return Table(
        name=name,
        columns=column_names(arrays.feature_names, width, name),
        named=arrays.feature_names is not None,
        read=lambda *_: iter(blocks),
        has_labels=labels is not None,
        rows=rows,
        resident=True,
        is_sparse=True,
    )


def is_dask(data: Any) -> bool:
    """xarray's arrays have a graph too, but are read as NumPy's are."""
    return hasattr(type(data), "__dask_graph__") and hasattr(type(data), "visualize")


def is_partitioned(source: Source) -> TypeGuard[Arrays]:
    return isinstance(source, Arrays) and is_dask(source.X)


def is_matrix(source: Source) -> bool:
    """An array or a sparse matrix of numbers, which a dataset only has to view."""
    dtype = getattr(source.X, "dtype", None) if isinstance(source, Arrays) else None
    return getattr(dtype, "kind", "O") in NUMBER_KINDS


def eager(data: Any) -> Any:
    """A lazy polars frame or an Arrow stream, computed, since a job reads its data twice."""
    if isinstance(data, pa.RecordBatchReader):
        return data.read_all()
    return data.collect() if hasattr(type(data), "sink_parquet") else data


def with_named_index(arrays: Arrays, names: Collection[str]) -> Arrays:
    """The index of a pandas or Dask frame becomes a column if it has one of these names."""
    frame = arrays.X
    if not (names and hasattr(frame, "reset_index") and hasattr(frame, "columns")):
        return arrays
    like = frame
    if is_dask(frame):
        from dask.dataframe.dispatch import make_meta

        like = make_meta(frame)
    levels = like.index.names
    if not (named := [level for level in levels if level in names and level not in frame.columns]):
        return arrays
    if not is_dask(frame):
        return replace(arrays, X=frame.reset_index(named))
    return replace(arrays, X=frame.map_partitions(methodcaller("reset_index", named)))


def index_columns(schema: pa.Schema) -> frozenset[int]:
    """Where pandas stored a frame's index: it names the rows, and is no column of the frame."""
    index = (schema.pandas_metadata or {}).get("index_columns", [])
    return frozenset(
        position
        for position, name in enumerate(schema.names)
        if name in index or name.startswith("__index_level_")
    )


def without_index(table: Table, index: frozenset[int]) -> Table:
    # pandas gives this name to an index that went through a CSV file.
    index |= {0} if table.columns[:1] == ["Unnamed: 0"] else set()
    named = [table.columns[at] for at in sorted(index) if not table.columns[at].startswith("__")]
    notes = tuple(
        f"{name!r} is the index of a pandas frame, so it is a feature only if the option "
        "`categorical` or `numeric` names it."
        for name in named
    )
    return replace(table, unused=index, notes=notes)


def _is_one_matrix(frame: Any) -> bool:
    kinds = set(frame.dtypes)
    return len(kinds) < 2 and all(isinstance(k, np.dtype) and k.kind in "buifc" for k in kinds)


def _is_arrow_frame(data: Any) -> bool:
    """A lone column offers the Arrow stream interface too, but has no names."""
    return hasattr(data, "__arrow_c_stream__") and any(
        hasattr(type(data), names) for names in ("columns", "schema")
    )


def _arrow_table(frame: Any) -> pa.Table:
    try:
        return pa.table(frame)
    except pa.ArrowInvalid as error:
        raise InputError(
            f"{NAME} has a column of a type that Arrow lacks, such as a 128-bit integer ({error}). "
            "Convert it, or drop it from the frame."
        ) from error


def _without_views(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """polars gives text as views, for which Arrow lacks most of its functions."""
    if column.type == pa.string_view():
        return column.cast(pa.large_string())
    if pa.types.is_dictionary(column.type) and column.type.value_type == pa.string_view():
        return column.cast(pa.dictionary(column.type.index_type, pa.large_string()))
    return column


def check_matrix(
    shape: tuple[int, ...], dtype: np.dtype[Any], source: str, *, is_sparse: bool = False
) -> tuple[int, int]:
    """The rows and features of an array with this shape."""
    if len(shape) < 2:
        raise InputError(
            f"{source} has the shape {shape}, not rows by features. If these are labels, give the "
            "rows too; a single feature needs reshape(-1, 1)."
        )
    if dtype.kind not in NUMBER_KINDS:
        raise InputError(f"{source} has the type {dtype}. Convert it to real numbers.")
    check_feature_count(
        math.prod(shape[1:]), source, MAX_FEATURES if is_sparse else MAX_DENSE_FEATURES
    )
    return shape[0], math.prod(shape[1:])


def one_per_row(values: Any, rows: int, source: str, what: str) -> NDArray[Any] | None:
    if values is None:
        return None
    vector = as_vector(values)
    require_one_per_row(vector.shape, rows, source, what)
    return vector.reshape(rows)


def require_one_per_row(shape: tuple[int, ...], rows: int, source: str, what: str) -> None:
    if shape not in ((rows,), (rows, 1)):
        found = f"{shape[0]:,} {what}" if len(shape) == 1 else f"{what} of shape {shape}"
        raise InputError(f"{source} has {rows:,} rows but {found}. Give one for each row.")


def as_vector(values: Any) -> NDArray[Any]:
    """Labels or weights, with None or NaN for a missing one."""
    values = values.compute() if is_dask(values) else eager(values)
    if is_sparse(values) and values.shape[1:] in ((), (1,)):
        values = values.toarray()
    if isinstance(values, pa.Table | pa.RecordBatch) and values.num_columns == 1:
        values = values.column(0)
    if isinstance(values, pa.Array | pa.ChunkedArray) and pa.types.is_dictionary(values.type):
        values = values.to_pylist()
    if hasattr(values, "isna") and np.asarray(values.isna()).any():
        values = values.to_numpy(dtype=object, na_value=None)
    if isinstance(values, list | tuple) and any(isinstance(value, str) for value in values):
        # NumPy would turn a NaN among texts into the text "nan".
        values = np.array(values, dtype=object)
    return np.asarray(_unmasked(values))


def column_names(names: Any, width: int, source: str) -> Sequence[str]:
    if names is None:
        return numbered_columns(width)
    if len(names) != width:
        raise InputError(
            f"{source} has {width} features but {len(names)} feature names. Give one for each."
        )
    return [str(name) for name in names]


def _as_array(data: Any) -> Any:
    is_flat = isinstance(data, list | tuple) or len(getattr(data, "shape", ())) == 1
    if is_flat and any(isinstance(cell, str) for cell in islice(data, SAMPLE_ROWS)):
        raise InputError(
            f"{NAME} is a lone column of texts. Give it as a frame, such as "
            f"pandas.DataFrame({{'note': texts}}), and train with {setting('text', 'note')}."
        )
    try:
        return np.asarray(_unmasked(data))
    except ValueError as error:
        raise InputError(f"The rows of {NAME} differ in length. Give each the same.") from error


def _unmasked(data: Any) -> Any:
    if not isinstance(data, np.ma.MaskedArray):
        return data
    return np.where(np.ma.getmaskarray(data), np.nan, data.data)


def _arrow_column(values: Any) -> pa.ChunkedArray:
    if hasattr(values.dtype, "fill_value"):
        values = values.sparse.to_dense()
    if hasattr(getattr(values.dtype, "categories", None), "closed"):
        # The intervals of `pandas.cut`, under the names that a file would give them.
        values = values.cat.rename_categories(str)
    try:
        column = pa.array(values, from_pandas=True)
    except (pa.ArrowException, TypeError, OverflowError, UnicodeEncodeError):
        # Numbers and text together. As text, the stray cell is found and named as in a file.
        column = pa.array([None if _is_missing(value) else as_utf8(value) for value in values])
    return column if isinstance(column, pa.ChunkedArray) else pa.chunked_array([column])


def _is_missing(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))
