"""For each output: a matrix for the head, and the Hessian's diagonal for all other columns.

Both are of centred columns. Centring would fill the rows, so it happens here: a coefficient's move
takes its column's mean from the intercept.
"""

import functools
import operator
from typing import Any, NamedTuple

import numpy as np

from gatewright.flows.solvers.blas import Matrix, on_threads
from gatewright.flows.solvers.curvature import UNSEEN_SHARE
from gatewright.flows.solvers.lasso import Quadratic, RootQuadratic
from gatewright.flows.solvers.sparse.curvature import SparseCurvature
from gatewright.flows.solvers.sparse.vectors import Terms, add_terms, inner, over_columns
from gatewright.kernels.logistic.basis import Columns
from gatewright.kernels.logistic.problem import Floats
from gatewright.storage.stretches import on_cores

# Shares of the head's diagonal, so that collinear columns do not amplify the gradient's rounding.
# An L1 term ends a move along them by itself.
RIDGE, EXACT_RIDGE, EXACT_LASSO_RIDGE = 1e-5, 1e-12, 1e-20
# Badly fitted rows have a slope and no curvature. This keeps a step for them to some ten logits.
SLOPE_SHARE = 0.1
# Rows that are settled have no curvature until a step unsettles them. So that none is endless,
# a column's rows count as at least this share of the mean row.
SETTLED_SHARE = 0.1
# The means are estimates, so centring may take only so much of a column's curvature.
LEAST_CENTRED_SHARE = 0.05
# A sample that shows less than a column's curvature over this has missed rows that matter.
MISSED, MISSED_CONTINUOUS = 1.5, 30.0
# The rare columns of a row move together, and so curve more than their diagonal shows. A step adds
# the lesser of these multiples of a column's L2 term and of its rows' curvature.
DAMPING_OF_PENALTY, DAMPING_OF_ROWS = 3, 8


class Metric(NamedTuple):
    """A row for each output. Its type is that of the solver's vectors."""

    reciprocals: Matrix
    """Of the diagonal. They are 0 in the head."""
    means: Matrix
    blocks: Floats
    """The head's matrices, or in float64 their triangular roots, which keep twice the digits."""


def measure_metric(
    curvature: SparseCurvature, point: Floats, gradient: Floats, curvatures: Floats, is_exact: bool
) -> Metric:
    """`curvatures` are summed over all rows."""
    objective, head = curvature.objective, curvature.head
    dtype: Any = np.float64 if is_exact else np.float32
    least = np.finfo(dtype).tiny ** 0.75
    totals = np.maximum(curvatures[:, -1:] / objective.rows, least).astype(dtype)
    reciprocals, means = np.empty((2, *point.shape), dtype)

    def squares_and_floor(columns: slice | Columns) -> tuple[Matrix, Matrix]:
        floor = np.abs(gradient[:, columns], dtype=dtype)
        if objective.has_l1:
            np.maximum(floor, objective.l1[columns], out=floor, dtype=dtype)
        floor *= floor
        share = SLOPE_SHARE / objective.largest_class_factor
        floor *= np.divide(share, objective.fills[columns], dtype=dtype)
        floor += least
        return np.divide(curvatures[:, columns], objective.rows, dtype=dtype), floor

    def fill_diagonal(part: slice) -> None:
        own, mean, mean_squares = reciprocals[:, part], means[:, part], objective.mean_squares[part]
        squares, floor = squares_and_floor(part)
        # Exact for a column of zeros and ones.
        ratios = np.divide(objective.means[part], mean_squares, dtype=dtype)
        ratios *= objective.varies[-1]
        np.divide(squares, totals, out=mean)
        mean *= ratios
        np.subtract(1, np.multiply(mean, ratios, out=own), out=own)
        np.maximum(own, LEAST_CENTRED_SHARE, out=own)
        own *= squares
        np.maximum(own, floor, out=own)
        if not is_exact:
            np.multiply(mean_squares, SETTLED_SHARE * totals, out=floor, dtype=dtype)
            np.maximum(own, floor, out=own)
        np.reciprocal(np.add(own, objective.l2[part], out=own, dtype=dtype), out=own)

    def heads() -> list[tuple[Floats, Floats]]:
        variances = curvature.variances(curvature.scores(point)) / curvature.chances[:, None]
        weights = variances.T * (totals / np.maximum(variances.sum(axis=0), least)[:, None])
        squares, floor = squares_and_floor(head)
        return on_threads(
            lambda k: _head_block(curvature, weights[k], squares[k], floor[k], is_exact),
            range(len(point)),
        )

    jobs: list[Any] = [heads, functools.partial(over_columns, fill_diagonal, point)]
    means[:, head], blocks = zip(*on_cores(operator.call, jobs)[0], strict=True)
    reciprocals[:, head] = 0
    return Metric(reciprocals, means, np.array(blocks))


def _head_block(
    curvature: SparseCurvature, weights: Floats, squares: Matrix, floor: Matrix, is_exact: bool
) -> tuple[Floats, Floats]:
    objective, head = curvature.objective, curvature.head
    total = max(weights.sum(), 1e-300)
    means = weights @ curvature.head_values / total * objective.varies[-1]
    if is_exact:
        rows = (curvature.head_values - means) * np.sqrt(weights)[:, None]
        matrix, spread = np.linalg.qr(rows, mode="r"), np.einsum("ij,ij->j", rows, rows)
        ridge = EXACT_LASSO_RIDGE if objective.has_l1 else EXACT_RIDGE
    else:
        rows = np.subtract(curvature.head_values, means, dtype=np.float32)
        rows *= np.sqrt(weights).astype(np.float32)[:, None]
        matrix = rows.T @ rows
        spread, ridge = matrix.diagonal().astype(float), RIDGE
    sampled = spread + total * means**2
    diagonal = objective.l2[head] + ridge * sampled + np.maximum(floor - spread, 0)
    if not curvature.is_complete:
        # A larger diagonal would hide the difference between close times.
        is_trusted = curvature.is_continuous if is_exact else objective.fills[head] == 1
        missed = np.where(is_trusted & is_exact, MISSED_CONTINUOUS, MISSED)
        diagonal += np.maximum(squares - missed * sampled, 0) + UNSEEN_SHARE * spread * ~is_trusted
    if is_exact:
        stacked = np.vstack([matrix, np.diag(np.sqrt(diagonal))])
        return means, np.asarray(np.linalg.qr(stacked, mode="r"))
    return means, matrix + np.diag(diagonal)


class SparsePreconditioner:
    def __init__(self, curvature: SparseCurvature, metric: Metric) -> None:
        self._objective = objective = curvature.objective
        self.reciprocals, self.means, self.head = metric.reciprocals, metric.means, curvature.head
        kind = RootQuadratic if self.means.dtype == np.float64 else Quadratic
        self.blocks: list[Quadratic] = [kind(block) for block in metric.blocks]
        # A softmax is flat along a shift of all its classes, and the ridge optimum has none.
        self._centres_classes = objective.problem.link == "softmax" and not objective.has_l1
        self._damped = self.reciprocals if objective.has_l1 else self._with_damping()

    def _with_damping(self) -> Matrix:
        damped = np.empty_like(self.reciprocals)

        def fill(part: slice) -> None:
            reciprocals = self.reciprocals[:, part]
            share = np.multiply(reciprocals, self._objective.l2[part], dtype=damped.dtype)
            most = DAMPING_OF_ROWS * np.maximum(1 - share, 0)
            added = np.minimum(DAMPING_OF_PENALTY * share, most)
            np.divide(reciprocals, 1 + added, out=damped[:, part])

        over_columns(fill, damped)
        return damped

    def tail_energy(
        self, slope: Matrix, intercepts: Matrix, part: slice, is_damped: bool = False
    ) -> float:
        """A stretch's part in a slope times its solution. `intercepts` are its last column."""
        centred = np.multiply(self.means[:, part], -intercepts, dtype=self.means.dtype)
        centred += slope[:, part]
        diagonal = self._damped if is_damped else self.reciprocals
        return inner(centred * diagonal[:, part], centred)

    def head_energy(self, slope: Matrix) -> float:
        return inner(*self._of_head([(1, slope)]))

    def solve(self, terms: Terms, is_damped: bool = False) -> Matrix:
        """For the slope that is their sum. Damping is for steps: it makes a gradient look small."""
        result = np.empty_like(self.means)
        diagonal = self._damped if is_damped else self.reciprocals
        intercepts = sum(float(factor) * slope[:, -1:] for factor, slope in terms)

        def fill(part: slice) -> Matrix:
            """Returns what the stretch adds to each output's mean score."""
            own = np.multiply(self.means[:, part], -intercepts, out=result[:, part])
            add_terms(own, terms, part)
            own *= diagonal[:, part]
            return np.asarray(np.einsum("kj,kj->k", self.means[:, part], own))

        def centre_classes(part: slice) -> None:
            result[:, part] -= result[:, part].mean(axis=0)

        shifts = np.sum(over_columns(fill, result), axis=0, dtype=float)
        result[:, self.head] = self._of_head(terms)[1]
        result[:, -1] -= shifts + (self.means[:, self.head] * result[:, self.head]).sum(axis=1)
        if self._centres_classes:
            over_columns(centre_classes, result)
        return result

    def _of_head(self, terms: Terms) -> tuple[Floats, Floats]:
        """The centred slope there, and its solution."""
        head, free = self.head, np.ones(len(self.head), bool)
        centred = np.zeros((len(self.blocks), len(head)))
        for factor, slope in terms:
            centred += factor * (slope[:, head] - self.means[:, head] * slope[:, -1:].astype(float))
        solved = [block.solve(own, free) for block, own in zip(self.blocks, centred, strict=True)]
        return centred, np.array(solved)
