"""What an estimator is given, checked as scikit-learn would check it.

Its checks take longer than a small fit and copy or read all of a large array. So they see only
what needs converting or refusing, and the values are left to whatever reads them next.
"""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from sklearn.utils import _safe_indexing, assert_all_finite
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    check_array,
    check_consistent_length,
    column_or_1d,
    validate_data,
)

from gatewright.kernels.logistic.problem import Floats
from gatewright.kernels.logistic.sparse_rows import SparseRows
from gatewright.storage.errors import InputError
from gatewright.storage.tables.cells import unique_inverse
from gatewright.storage.tables.matrices import as_csr
from gatewright.storage.tables.readers.arrays import NAME, NUMBER_KINDS, Arrays, eager, is_dask
from gatewright.storage.tables.readers.sparse import canonical, is_sparse, row_of
from gatewright.storage.tables.schema import Schema
from gatewright.storage.tables.scoring.batches import read_batches

# With any of these parameters, `X` is a table, whose cells are read as `train` reads them.
COLUMN_KINDS = ("text", "hash", "categorical")
KEPT_TYPES = [np.float64, np.float32, np.uint8]
LEFT_TO_READERS = {"accept_sparse": "csr", "dtype": KEPT_TYPES, "ensure_all_finite": False}


class Examples(NamedTuple):
    """What `fit` was given, checked."""

    X: Any
    y: npt.NDArray[Any]
    classes: npt.NDArray[Any]
    indices: npt.NDArray[np.intp]
    sample_weight: Floats | None
    weights: Floats | None
    """With the factors of a `class_weight` that lists them."""
    reading: dict[str, Any]
    """The options for a table's columns. Empty for a matrix of numbers."""

    @property
    def values(self) -> int:
        return int(self.X.nnz if is_sparse(self.X) else len(self.y) * self.X.shape[1])

    @property
    def total_weight(self) -> float:
        # The flow refuses weights that are negative, or all zero.
        return len(self.y) if self.weights is None else float(np.abs(self.weights).sum()) or 1

    def indexable(self) -> "Examples":
        """A Dask frame cannot give rows by their position, so it is computed."""
        return self._replace(X=self.X.compute()) if hasattr(self.X, "to_dask_array") else self

    def rows(self, positions: npt.NDArray[np.intp]) -> Any:
        return _safe_indexing(self.X, positions) if self.reading else self.X[positions]


def examples_for(estimator: Any, X: Any, y: Any, sample_weight: Any) -> Examples:
    """The estimator keeps the width and the column names of `X`."""
    X, y, sample_weight = map(eager, (X, y, sample_weight))
    if is_dask(X):
        y = column_or_1d(np.asarray(y), warn=True)
    is_plain = type(y) is np.ndarray and y.ndim == 1 and y.dtype.kind in "biu"
    y = y if is_plain else validate_data(estimator, y=y)
    if reading := _reading(estimator):
        _keep_columns(estimator, X, next(iter(reading)))
    else:
        X = (_as_dask_array if is_dask(X) else _matrix)(estimator, X, reset=True)
    if not reading and X.shape[0] != len(y):  # A table's reader counts its rows.
        check_consistent_length(X, y)
    if not is_plain:
        check_classification_targets(y)
    classes, indices = unique_inverse(y)
    if is_plain and 2 * len(classes) > len(y):  # It warns that they may be no classes at all.
        check_classification_targets(y)
    if len(classes) < 2:
        raise ValueError(f"Fitting needs two or more classes, and y has one class: {classes[0]}")
    weights = sample_weight = _checked_weights(sample_weight, y)
    if estimator.class_weight is not None and estimator.class_weight != "balanced":
        factors = compute_sample_weight(estimator.class_weight, y)
        weights = factors if weights is None else factors * weights
    return Examples(X, y, classes, indices, sample_weight, weights, reading)


def rows_to_score(estimator: Any, X: Any, table: Schema | None) -> Iterator[Any]:
    """Arrays or CSR matrices of the estimator's features. `table` is that of a fit on one."""
    X = eager(X)
    if table is not None:
        yield from _table_rows(X, table)
    elif not is_dask(X):
        yield _finite(_matrix(estimator, X, reset=False))
    else:
        for lazy in _as_dask_array(estimator, X, reset=False).rechunk({1: -1}).blocks.ravel():
            if not _is_plain(block := lazy.compute()):
                block = check_array(block, ensure_min_samples=0, **LEFT_TO_READERS)
            yield _finite(block)


def _table_rows(X: Any, table: Schema) -> Iterator[Any]:
    unseen: set[str] = set()
    for batch in read_batches(Arrays(X), table):
        unseen |= batch.unseen_levels.keys()
        yield as_csr(batch.rows) if isinstance(batch.rows, SparseRows) else batch.rows
    for column in sorted(unseen):
        note = f"The column {column!r} has a level that training did not see. It adds nothing."
        warnings.warn(note, RuntimeWarning, stacklevel=2)


def _reading(estimator: Any) -> dict[str, Any]:
    named = {kind: getattr(estimator, kind) for kind in COLUMN_KINDS}
    given = {kind: np.ravel(names).tolist() for kind, names in named.items() if names is not None}
    given = {kind: names for kind, names in given.items() if names}
    return given and given | {"buckets": estimator.buckets}


def _keep_columns(estimator: Any, X: Any, parameter: str) -> None:
    """Names are required, since `train` counts positions from 1 and scikit-learn from 0."""
    names = getattr(X, "column_names" if hasattr(type(X), "column_names") else "columns", [None])
    if not all(isinstance(name, str) for name in names):
        raise InputError(
            f"{parameter} names columns, so {NAME} must be a data frame whose column names are "
            "strings. In a Pipeline, keep them with set_output(transform='pandas')."
        )
    estimator.feature_names_in_ = np.array(list(names), dtype=object)
    estimator.n_features_in_ = len(names)


def _finite(rows: Any) -> Any:
    if not is_sparse(rows):
        assert_all_finite(rows, input_name=NAME)
        return rows
    rows = canonical(rows, NAME)
    if not (is_finite := np.isfinite(rows.data)).all():
        row = row_of(rows.indptr, int(is_finite.argmin())) + 1
        raise InputError(f"{NAME}, row {row}: a value is NaN or infinite. Correct it.")
    return rows


def _as_dask_array(estimator: Any, X: Any, *, reset: bool) -> Any:
    """With a known shape. Its column names and width are first kept, or else checked."""
    if hasattr(X, "to_dask_array"):
        no_rows, X = X.head(0), X.to_dask_array(lengths=True)
    else:
        X = X.compute_chunk_sizes() if np.isnan(X.shape).any() else X
        no_rows = np.empty((0, *X.shape[1:]))
    validate_data(estimator, no_rows, reset=reset, ensure_min_samples=0)
    return X


def _matrix(estimator: Any, X: Any, *, reset: bool) -> Any:
    if not _is_plain(X):
        return validate_data(estimator, X, reset=reset, **LEFT_TO_READERS)
    if reset:
        estimator.n_features_in_ = X.shape[1]
    known = vars(estimator)
    if "feature_names_in_" in known or known.get("n_features_in_") != X.shape[1]:
        validate_data(estimator, X, reset=reset, skip_check_array=True)
    return X


def _is_plain(X: Any) -> bool:
    """A matrix of numbers as it stands. SciPy's conversions would trust a sparse one's indices."""
    if type(X) is not np.ndarray and not is_sparse(X):
        return False
    is_numbers = X.dtype.kind in NUMBER_KINDS and X.dtype.itemsize <= 8
    return is_numbers and X.ndim == 2 and 0 not in X.shape


def _checked_weights(given: Any, y: npt.NDArray[Any]) -> Floats | None:
    if given is None:
        return None
    given = np.full(len(y), given) if np.isscalar(given) else given
    weights: Floats = check_array(given, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weights.shape != y.shape:
        raise ValueError(f"sample_weight has the shape {weights.shape}, not {y.shape}.")
    return weights
