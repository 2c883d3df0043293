"""The gradient and loss in plain float64 NumPy: what every kernel is checked against."""

from typing import Literal

import numpy as np
import numpy.typing as npt

from gatewright.kernels.logistic.problem import Floats, Link, Rows
from gatewright.kernels.logistic.sparse_rows import Matrix, SparseRows


def logits(values: Matrix, parameters: Floats) -> Floats:
    if isinstance(values, SparseRows):
        of_dense = logits(values.dense, parameters[:, np.append(values.dense_features, -1)])
        if values.sparse.nnz < values.shape[1]:  # the product copies the coefficients
            features, values = values.compacted()
            parameters = parameters[:, np.append(features, -1)]
        of_sparse: Floats = values.sparse @ parameters[:, :-1].T
        return of_dense + of_sparse
    result: Floats = values.astype(np.float64, copy=False) @ parameters[:, :-1].T
    return result + parameters[:, -1]


def sigmoid(scores: Floats) -> Floats:
    return _sigmoids(scores)[0]


def _sigmoids(scores: Floats) -> tuple[Floats, Floats]:
    """Of the scores and of their negatives. The odds are those of the less likely side."""
    odds = np.exp(-np.abs(scores))
    likely = 1 / (1 + odds)
    return np.maximum(odds, scores > 0) * likely, np.maximum(odds, scores <= 0) * likely


def softmax(scores: Floats) -> Floats:
    shifted = np.exp(scores - scores.max(axis=1, keepdims=True))
    result: Floats = shifted / shifted.sum(axis=1, keepdims=True)
    return result


def probabilities_and_complements(scores: Floats, link: Link) -> tuple[Floats, Floats]:
    """1 - p would round to 0 for a confident row, and an outlier's is multiplied by a lot."""
    if link == "sigmoid":
        return _sigmoids(scores)
    probabilities = softmax(scores)
    likely = probabilities > 0.5
    rest = np.where(likely, 0, probabilities).sum(axis=1, keepdims=True)
    return probabilities, np.where(likely, rest, 1 - probabilities)


def label_marks(
    labels: npt.NDArray[np.int32], outputs: int, order: Literal["C", "F"]
) -> npt.NDArray[np.bool_]:
    """True where an output scores a row's own class. A lone output scores the second class."""
    classes = np.arange(outputs) if outputs > 1 else np.ones(1, int)
    return np.equal(labels[:, None], classes, order=order)


def losses_and_residuals(
    scores: Floats, labels: npt.NDArray[np.int32], link: Link
) -> tuple[Floats, Floats]:
    """Each row's loss, and its derivative by each score.

    Both keep their relative precision when a probability is within rounding of 1.
    """
    is_label = label_marks(labels, scores.shape[1], "F" if np.isfortran(scores) else "C")
    if link == "sigmoid":
        signs = 1.0 - 2.0 * is_label  # A product is quicker than a choice at random.
        against = scores * signs
        odds = np.exp(-np.abs(against))
        losses = np.maximum(against, 0) + np.log1p(odds)
        return losses.sum(axis=1), np.maximum(odds, against > 0) * (1 / (1 + odds)) * signs
    shifted = scores - scores.max(axis=1, keepdims=True)
    of_label = shifted[np.arange(len(labels)), labels]
    others = np.where(is_label, 0.0, np.exp(shifted))
    rest = others.sum(axis=1)
    residuals = np.where(is_label, -rest[:, None], others) / (rest + np.exp(of_label))[:, None]
    return np.log1p(np.expm1(of_label) + rest) - of_label, residuals


def loss_and_gradient(rows: Rows, parameters: Floats, link: Link) -> tuple[float, Floats]:
    values = rows.values if isinstance(rows.values, SparseRows) else np.asarray(rows.values, float)
    losses, residuals = losses_and_residuals(logits(values, parameters), rows.labels, link)
    if rows.weights is not None:
        losses = losses * rows.weights
        residuals = residuals * rows.weights[:, None]
    return float(losses.sum()), _column_sums(values, residuals)


def curvature(rows: Rows, parameters: Floats, link: Link) -> Floats:
    """The diagonal of the Hessian for sparse rows, shaped like `parameters`."""
    values = rows.values
    assert isinstance(values, SparseRows)
    variances = np.multiply(*probabilities_and_complements(logits(values, parameters), link))
    sparse, dense = values.sparse.astype(np.float64), np.square(values.dense, dtype=np.float64)
    sparse.data **= 2
    weighted: Floats = variances if rows.weights is None else variances * rows.weights[:, None]
    return _column_sums(SparseRows(sparse, dense, values.dense_features), weighted)


def _column_sums(values: Matrix, factors: Floats) -> Floats:
    if isinstance(values, SparseRows):
        products = (values.sparse.T @ factors).T
        products[:, values.dense_features] = factors.T @ values.dense
    else:
        products = factors.T @ values
    return np.column_stack([products, factors.sum(axis=0)])


def log_probabilities(scores: Floats, link: Link) -> Floats:
    """A column for each class. One-vs-rest probabilities are normalised to sum to 1."""
    if scores.shape[1] == 1:
        scores = np.column_stack([np.zeros(len(scores)), scores])
    elif link == "sigmoid":
        scores = -np.logaddexp(0.0, -scores)
    shifted = scores - scores.max(axis=1, keepdims=True)
    result: Floats = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return result
