"""The objective's curvature, estimated on a fixed sample of rows that the reducer keeps.

The sample is the whole dataset when that is small. It never depends on the workers, and it
works with devices that return nothing but gradients.
"""

import copy
import functools
from typing import Any, NamedTuple, Self

import numpy as np
import numpy.typing as npt

from gatewright.flows.solvers.blas import Matrix, on_rows, shared_gram
from gatewright.flows.solvers.objective import Objective
from gatewright.kernels.logistic import reference
from gatewright.kernels.logistic.folds import classes_of, folds_of
from gatewright.kernels.logistic.preparation import Sample
from gatewright.kernels.logistic.problem import Floats
from gatewright.kernels.logistic.sample_products import SampleProducts

# Rows that were not drawn may be curved where the drawn ones are flat. Each drawn row therefore
# counts this share of its class's mean curvature besides its own.
UNSEEN_SHARE = 0.02
STALE_CHANGE = 0.25
LOSS_ROUNDING = 1e-14
SHORTEST_REACH_BITS, BISECTIONS = 60.0, 16
# A secant has found the minimum if it leaves less than this share of the slope.
SECANTS, LEVEL_SHARE = 6, 1e-3
# With fewer products than this in a matrix or in the scores, the calls outweigh a device's speed.
DEVICE_PRODUCTS = 1 << 30
# No memory budget counts a device's copy of the sample, or its scores.
MOST_DEVICE_SIDE = 2049


class RowCurvature(NamedTuple):
    """Each of shape (sample rows, outputs), in Fortran order for quick sums over the outputs."""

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
        labels = np.concatenate([outliers.labels, drawn.labels])
        self.labels, self._folds = classes_of(labels), folds_of(labels)
        self.stored: Any = drawn.values
        """The outliers and then the drawn rows."""
        if len(outliers.labels):
            self.stored = np.concatenate([outliers.values, drawn.values])
        self._outliers = objective.preparation.exact(outliers.values) * objective.varies
        self.values = np.empty((len(self.labels), len(objective.varies)), np.float32)
        """As the devices have them, with a last column of ones."""
        self._standardise(self.values)
        self.products, self.is_on_device = SampleProducts(self.values), False
        chances = np.concatenate([np.ones(len(outliers.labels)), sample.chances])
        weights = np.concatenate([outliers.weights, drawn.weights])
        self.weights: Floats = weights / chances / objective.rows
        """The share of the data that each row stands for."""
        self.unseen: Floats = UNSEEN_SHARE * self.weights * (1 - chances)
        self._wild_values = self.values[:, objective.wild].astype(float)
        self._is_label = reference.label_marks(self.labels, objective.problem.outputs, order="F")
        self._latest: tuple[bytes, RowCurvature] | None = None
        self._unseen_gram = functools.cache(
            functools.partial(shared_gram, self.values, self.unseen, np.float32)
        )

    def _standardise(self, into: Matrix) -> None:
        def fill(rows: slice) -> None:
            into[rows] = self.objective.preparation.exact(self.stored[rows])
            into[rows, self.objective.fixed] = 0

        on_rows(fill, into)

    def with_penalty(self, l2: float, l1: float) -> Self:
        other = copy.copy(self)
        other.objective = self.objective.with_penalty(l2, l1)
        return other

    def without_fold(self, fold: int) -> Self:
        other = copy.copy(self)
        other.weights = np.where(self._folds == fold, 0, self.weights)
        other._latest = None
        return other

    @property
    def suits_a_device(self) -> bool:
        side = max(self.objective.problem.shape)
        return side <= MOST_DEVICE_SIDE and self.values.size * side >= DEVICE_PRODUCTS

    @property
    def exact_values(self) -> Floats:
        self._standardise(exact := np.empty(self.values.shape))
        return exact

    @property
    def unseen_gram(self) -> npt.NDArray[np.float32]:
        return self._unseen_gram()

    def at(self, parameters: Floats) -> RowCurvature:
        """A point is usually asked about twice: to judge a preconditioner, and to build one."""
        point, latest = parameters.tobytes(), self._latest
        if latest is not None and latest[0] == point:
            return latest[1]
        scores, link = self._scores(parameters), self.objective.problem.link
        probabilities, complements = reference.probabilities_and_complements(scores, link)
        weights = self.weights[:, None]
        rows = RowCurvature(
            probabilities,
            weights * probabilities * complements,
            weights * np.where(self._is_label, complements, probabilities),
        )
        self._latest = point, rows
        return rows

    def reach(self, parameters: Floats, move: Floats, slope: float) -> float:
        """How much of a move to make, given the objective's `slope` along it. Usually all.

        A heavy row or an outlier that is fitted well has no curvature, so a Newton step can run
        into its loss as into a wall. Such rows are always in the sample.
        """
        start, change = self._scores(parameters), self._scores(move)
        link = self.objective.problem.link

        def sampled(length: float) -> tuple[float, float]:
            """The sample's loss and its slope."""
            scores = start + length * change
            losses, residuals = reference.losses_and_residuals(scores, self.labels, link)
            return float(self.weights @ losses), float(self.weights @ (residuals * change).sum(1))

        # The sample's loss is tilted until it starts with the true slope.
        first_loss, first_slope = sampled(0)
        level = first_slope - slope
        last_loss, last_slope = sampled(1)
        if not slope < 0 or last_loss <= first_loss + level + LOSS_ROUNDING * first_loss:
            return 1.0
        # Without a wall, a few secants find the minimum.
        before, length, rise, excess = 0.0, 1.0, last_slope - first_slope, last_slope - level
        for _ in range(SECANTS):
            if not (rise and 0 < (ahead := length - excess * (length - before) / rise) < 1):
                break
            there = sampled(ahead)[1] - level
            if abs(there) <= -LEVEL_SHARE * slope:
                return ahead
            before, length, rise, excess = length, ahead, there - excess, there
        low, high = -SHORTEST_REACH_BITS, 0.0
        for _ in range(BISECTIONS):
            middle = (low + high) / 2
            low, high = (middle, high) if sampled(2**middle)[1] < level else (low, middle)
        return float(2**low)

    def _scores(self, parameters: Floats) -> Floats:
        parameters = self.objective.basis.of_parameters(parameters)
        scores = self.products.scores(parameters.astype(np.float32)).T.astype(float, order="F")
        if len(self._outliers):
            scores[: len(self._outliers)] = self._outliers @ parameters.T
        return scores

    def has_changed(self, old: RowCurvature, new: RowCurvature) -> bool:
        """Whether a preconditioner built on `old` misleads at `new`."""
        changes, totals = (
            np.abs(new.variances - old.variances).sum(axis=1),
            new.variances.sum(axis=1),
        )
        # A few heavy rows curve only a few directions, and the light ones all the others.
        if changes.sum() > STALE_CHANGE * totals.sum():
            return True
        evenly = 1 / np.where(self.weights, self.weights, np.inf)
        if evenly @ changes > STALE_CHANGE * (evenly @ totals):
            return True
        before, after = (rows.variances.T @ self._wild_values**2 for rows in (old, new))
        return bool(np.any(np.abs(after - before) > STALE_CHANGE * after))

    def hidden_slope(self, parameters: Floats, gradient: Floats, rows: RowCurvature) -> float:
        """The largest slope of those that a preconditioner can hide. `gradient` is the smooth one.

        An outlier that is being pushed into a flat tail curves the objective so strongly that any
        gradient looks small beside the curvature, long before the optimum. So a wild column's is
        measured against the terms that it sums. And under an L1 term, no single coefficient's
        slope shows that of a valley between nearly collinear columns.
        """
        objective = self.objective
        if not (self._wild_values.size or objective.basis):
            return 0.0
        sizes = np.tile(objective.spreads, (len(parameters), 1))
        sizes[:, objective.wild] += rows.residual_sizes.T @ np.abs(self._wild_values)
        if objective.has_l1:
            slopes, valleys = objective.slope(parameters, gradient), objective.valleys
            along = (gradient + objective.l1 * np.sign(parameters)) @ valleys.T
            holds = (objective.l1 * (parameters == 0)) @ np.abs(valleys.T)
            slopes[:, objective.basis.replaced] = np.maximum(np.abs(along) - holds, 0)
            hiding = np.union1d(np.flatnonzero(objective.wild), objective.basis.replaced)
        else:
            slopes, hiding = objective.basis.of_rows(gradient), np.flatnonzero(objective.wild)
        return float(np.max(np.abs(slopes[:, hiding]) / sizes[:, hiding], initial=0))
