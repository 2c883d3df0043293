"""The curvature of a sparse objective: from a sample, from the devices, or in float64."""

import copy
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol, Self

import numpy as np
import numpy.typing as npt

from gatewright.flows.solvers.sparse.objective import SparseObjective
from gatewright.flows.solvers.sparse.vectors import over_columns
from gatewright.kernels.logistic import reference, sparse_surveys
from gatewright.kernels.logistic.basis import Columns
from gatewright.kernels.logistic.folds import classes_of, folds_of
from gatewright.kernels.logistic.preparation import Sample
from gatewright.kernels.logistic.problem import Floats
from gatewright.kernels.logistic.sparse_rows import SparseRows
from gatewright.kernels.logistic.sparse_surveys import ColumnSums, ExactRows
from gatewright.kernels.logistic.surveys import Answer
from gatewright.storage.stretches import on_cores, over_stretches
from gatewright.storage.tables.matrices import rows_of, stacked

# Sparse columns in the head: as many as make its matrix cost about a pass, within these limits.
FEWEST_FREQUENT, MOST_FREQUENT = 64, 256
PRODUCTS_PER_NONZERO = 8
MAX_HEAD, MAX_HEAD_VALUES = 1024, 1 << 22
# The sample says little of a column that has fewer values in it.
LEAST_SAMPLED = 8


class SparseData(Protocol):
    """All rows, wherever they lie."""

    @property
    def is_rounded(self) -> bool:
        """Whether some device declares less precision than float32's."""

    def evaluate(self, parameters: Floats) -> tuple[float, Floats]:
        """The objective, or NaN if that is not known, and its smooth gradient."""

    def curvatures(self, parameters: Floats) -> Floats:
        """The diagonal of the summed loss's Hessian."""

    def survey_exactly(
        self, question: Callable[..., Answer], models: Sequence[Floats], answer_bytes: int
    ) -> Iterator[Answer]: ...


class SparseCurvature:
    def __init__(self, objective: SparseObjective, sample: Sample, data: SparseData) -> None:
        self.objective, self.data = objective, data
        stored, labels, weights = sample.drawn
        assert weights is not None
        assert isinstance(stored, SparseRows)
        self._folds, self.chances = folds_of(labels), sample.chances
        size = stored.sparse.nnz / max(len(stored), 1)
        parts = over_stretches(
            lambda at: objective.preparation.exact(rows_of(stored, at)), len(stored), size
        )
        self.sample = ExactRows(stacked(parts), classes_of(labels), weights.astype(float))
        self.is_complete = objective.rows <= objective.sample_rows
        self.head = self._head()
        """The columns that share a matrix: the dense ones, then those that curve the most."""
        self.head_values: Floats = np.concatenate(
            on_cores(lambda own: own[:, self.head].toarray(), parts)
        )
        self._scored: tuple[weakref.ref[Floats], Floats] | None = None

    @functools.cached_property
    def is_continuous(self) -> npt.NDArray[np.bool_]:
        """For the head: whether a column has too many values to follow from others by chance."""
        steps = np.diff(np.sort(self.head_values, axis=0), axis=0)
        return np.asarray(np.count_nonzero(steps, axis=0) >= LEAST_SAMPLED)

    def with_penalty(self, l2: float, l1: float) -> Self:
        other = copy.copy(self)
        other.objective = self.objective.with_penalty(l2, l1)
        return other

    def without_fold(self, fold: int) -> Self:
        other = copy.copy(self)
        weights = np.where(self._folds == fold, 0, self.sample.weights)
        other.sample = self.sample._replace(weights=weights)
        return other

    def scores(self, parameters: Floats) -> Floats:
        """The latest are kept: a point's are wanted several times."""
        if self._scored is None or self._scored[0]() is not parameters:
            self._scored = weakref.ref(parameters), np.asarray(self.sample.values @ parameters.T)
        return self._scored[1]

    def columns(self, chosen: Columns) -> Floats:
        """The sample's values. `chosen` ascend."""
        values = np.ones((len(self.chances), len(chosen)))
        in_head = np.isin(chosen, self.head)
        values[:, in_head] = self.head_values[:, self.head.searchsorted(chosen[in_head])]
        if (others := ~in_head & (chosen < self.objective.problem.features)).any():
            values[:, others] = self.sample.values[:, chosen[others]].toarray()
        return values

    def along_wild(self, parameters: Floats) -> Floats:
        """The curvature of each output along each wild column, by the sample."""
        wild = self.objective.wild_columns
        if not len(wild):
            return np.zeros((len(parameters), 0))
        variances = self.variances(self.scores(parameters)) / self.chances[:, None]
        return np.asarray(variances.T @ self.columns(wild) ** 2 + self.objective.l2[wild])

    def variances(self, scores: Floats) -> Floats:
        """p (1 - p) for each sampled row and output, times the row's own share of the data."""
        both = reference.probabilities_and_complements(scores, self.objective.problem.link)
        return np.multiply(*both) * (self.sample.weights / self.objective.rows)[:, None]

    def diagonal(self, parameters: Floats) -> Floats:
        """Of the summed loss's Hessian. A cold start's needs no pass: all rows curve alike."""
        objective = self.objective
        if objective.largest_class_factor != 1 or parameters[:, :-1].any():
            return self.data.curvatures(parameters)
        both = reference.probabilities_and_complements(parameters[:, -1:].T, objective.problem.link)
        totals, diagonal = objective.rows * np.multiply(*both).T, np.empty_like(parameters)
        squares = objective.mean_squares
        over_columns(lambda at: np.multiply(totals, squares[at], out=diagonal[:, at]), diagonal)
        return diagonal

    def evaluate_exactly(self, parameters: Floats) -> tuple[float, Floats, Floats]:
        """What `evaluate` and `curvatures` give, in float64."""
        question = functools.partial(sparse_surveys.derivatives, self.objective.problem.link)
        loss, sums = self.summed(question, 2 * len(parameters), parameters)
        gradient, curvatures = np.split(sums, 2)
        return *self.objective.from_sums(parameters, loss, gradient.copy()), curvatures

    def hessian_product(self, parameters: Floats, direction: Floats) -> Floats:
        question = functools.partial(sparse_surveys.hessian_product, self.objective.problem.link)
        sums = self.summed(question, len(direction), parameters, direction)
        return self.objective.from_sums(direction, *sums)[1]

    def summed(
        self, question: Callable[..., ColumnSums], height: int, *models: Floats
    ) -> tuple[float, Floats]:
        loss, total = 0.0, np.zeros((height, len(self.objective.varies)))
        for part in self.answers(question, *models, size=total.nbytes):
            loss += part.loss
            total[:, part.columns] += part.sums
        return loss, total

    def answers(
        self, question: Callable[..., Answer], *models: Floats, size: int = 8
    ) -> Iterable[Answer]:
        if self.is_complete:
            return [question(*models, self.sample)]
        return self.data.survey_exactly(question, models, size)

    def _head(self) -> Columns:
        objective, rows = self.objective, max(len(self.chances), 1)
        outputs, width = objective.problem.shape
        counts = np.bincount(self.sample.values.indices, minlength=width)
        counts[objective.dense_columns] = rows + LEAST_SAMPLED
        counts[objective.fixed] = counts[-1] = 0
        seen = np.flatnonzero(counts >= (2 if self.is_complete else LEAST_SAMPLED))
        is_dense = counts[seen] > rows
        squares = objective.mean_squares[seen] * objective.preparation.scale[seen] ** 2
        affordable = np.sqrt(PRODUCTS_PER_NONZERO * (objective.nonzeros + width) / rows)
        size = is_dense.sum() + np.clip(affordable, FEWEST_FREQUENT, MOST_FREQUENT)
        size = min(size, MAX_HEAD, np.sqrt(MAX_HEAD_VALUES / outputs))
        return np.sort(seen[np.lexsort((-squares, ~is_dense))[: int(size)]])
