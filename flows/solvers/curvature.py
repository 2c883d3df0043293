"""The objective's curvature, estimated on a fixed sample of rows that the reducer keeps.

The sample is the whole dataset when that is small. It never depends on the workers, and it
works with devices that return nothing but gradients.
"""

import functools
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from gatewright.flows.solvers.blas import shared_gram
from gatewright.flows.solvers.objective import Objective
from gatewright.kernels.logistic import reference
from gatewright.kernels.logistic.preparation import Sample
from gatewright.kernels.logistic.problem import Floats

# Rows that were not drawn may be curved where the drawn ones are flat. Each drawn row therefore
# counts this share of its class's mean curvature besides its own.
UNSEEN_SHARE = 0.02
STALE_CHANGE = 0.25


class RowCurvature(NamedTuple):
    """Each of shape (sample rows, outputs)."""

    probabilities: Floats
    variances: Floats
    """p (1 - p), times the share of the data that the row stands for."""
    residual_sizes: Floats
    """|p - y|, weighted likewise."""


class Curvature:
    def __init__(self, objective: Objective, sample: Sample) -> None:
        self.objective = objective
        drawn, outliers = sample.drawn, sample.outliers
        assert drawn.weights is not None
        assert outliers.weights is not None
        self._outliers = np.pad(outliers.values, ((0, 0), (0, 1)), constant_values=1)
        self._outliers *= objective.varies
        self._labels = np.concatenate([outliers.labels, drawn.labels])
        self.values = np.ones((len(self._labels), len(objective.varies)), np.float32)
        """The outliers and then the drawn rows, with a last column of ones."""
        np.concatenate(
            [outliers.values, drawn.values], out=self.values[:, :-1], casting="same_kind"
        )
        self.values[:, ~objective.varies] = 0
        chances = np.concatenate([np.ones(len(outliers.labels)), sample.chances])
        weights = np.concatenate([outliers.weights, drawn.weights])
        self.weights: Floats = weights / chances / objective.rows
        """The share of the data that each row stands for."""
        self.unseen: Floats = UNSEEN_SHARE * self.weights * (1 - chances)
        self._wild_values = self.values[:, objective.wild].astype(float)

    @functools.cached_property
    def unseen_gram(self) -> npt.NDArray[np.float32]:
        return shared_gram(self.values, self.unseen, np.float32)

    def at(self, parameters: Floats) -> RowCurvature:
        problem = self.objective.problem
        scores = (self.values @ parameters.T.astype(np.float32)).astype(float)
        scores[: len(self._outliers)] = self._outliers @ parameters.T
        if problem.link == "sigmoid":
            probabilities, complements = reference.sigmoid(scores), reference.sigmoid(-scores)
        else:
            probabilities = reference.softmax(scores)
            # 1 - p would round to 0 for a confident row, and an outlier's is multiplied by a lot.
            likely = probabilities > 0.5
            rest = np.where(likely, 0, probabilities).sum(axis=1, keepdims=True)
            complements = np.where(likely, rest, 1 - probabilities)
        is_label = self._labels[:, None] == np.arange(problem.outputs) + problem.first_class
        weights = self.weights[:, None]
        return RowCurvature(
            probabilities,
            weights * probabilities * complements,
            weights * np.where(is_label, complements, probabilities),
        )

    def has_changed(self, old: RowCurvature, new: RowCurvature) -> bool:
        """Whether a preconditioner built on `old` misleads at `new`."""
        if np.abs(new.variances - old.variances).sum() > STALE_CHANGE * new.variances.sum():
            return True
        before, after = (rows.variances.T @ self._wild_values**2 for rows in (old, new))
        return bool(np.any(np.abs(after - before) > STALE_CHANGE * after))

    def wild_gradient(self, gradient: Floats, rows: RowCurvature) -> float:
        """The largest gradient of a wild column, relative to the terms that it sums.

        An outlier that is being pushed into a flat tail curves the objective so strongly that
        any gradient looks small beside the curvature, long before the optimum. This does not.
        """
        wild = self.objective.wild
        sizes = rows.residual_sizes.T @ np.abs(self._wild_values) + self.objective.spreads[wild]
        return float(np.max(np.abs(gradient[:, wild]) / sizes, initial=0))

    def duplicate_columns(self) -> list[tuple[int, int]]:
        """Pairs of features whose statistics and sampled values are all the same."""
        objective = self.objective
        signatures = np.random.default_rng(0).random(len(self.values), np.float32)
        sums = np.einsum("i,ij->j", signatures, self.values)
        first: dict[tuple[float, float], int] = {}
        pairs = []
        for column in np.flatnonzero(objective.varies[:-1]).tolist():
            twin = first.setdefault((sums[column], objective.mean_squares[column]), column)
            values = self.values[:, column]
            if twin != column and values.any() and np.array_equal(values, self.values[:, twin]):
                pairs.append((twin, column))
        return pairs
