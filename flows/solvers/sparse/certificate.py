"""What a gradient proves about the distance to the minimum, with no matrix for most columns.

An L2 term curves the objective by `l2` at least, so a slope g leaves at most g² / (2 l2) to gain.
That says nothing of the intercept, and too little of columns with large values. Their slopes are
first moved onto the sampled rows, as a Newton step on those rows alone would. Rows that were not
sampled can only add curvature, so the result is still a duality gap.

An L1 term has no curvature. Beside it, the gradient under the preconditioner stands in for the
gap, once every slope is a small share of its column's L1 term.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from gatewright.flows.solvers.blas import weighted_gram
from gatewright.flows.solvers.sparse.curvature import SparseCurvature
from gatewright.flows.solvers.sparse.objective import SparseObjective
from gatewright.flows.solvers.sparse.vectors import over_columns
from gatewright.flows.solvers.stopping import BOUND_SLACK
from gatewright.kernels.logistic import reference, sparse_surveys
from gatewright.kernels.logistic.basis import Columns
from gatewright.kernels.logistic.problem import Floats, Link

# Of a gradient, as shares of its column's root mean square. Rounding the rows can hide this much.
DEVICE_NOISE, EXACT_NOISE = 2.0**-25, 2.0**-52
# At the default tolerance, this holds a slope to a hundredth of its L1 term.
LASSO_HOLD = 100
# Between columns that the L1 term holds, no curvature is taken to be below this share of their own.
FLAT = 2.0**-12
# A column is moved onto the sample if its slope alone takes this share of the limit.
LARGE_SHARE = 0.25
MAX_MOVED_COLUMNS, MAX_MOVED_PARAMETERS, MAX_OUTPUTS = 256, 1024, 2048
# A quadratic model holds while no probability loses more than this share of itself.
LARGEST_FALL = 0.5
TAIL_LOGITS, VANISHING_LOGITS = 18, 1000


class Bound(NamedTuple):
    """Sizes to hold against the tolerance."""

    size: float
    least: float
    """What rounding would leave of `size` at the very minimum."""


def provable_share(objective: SparseObjective) -> float:
    """Of the tolerance. A gradient above it is not worth a try."""
    return math.sqrt(FLAT) * BOUND_SLACK if objective.has_l1 and not objective.has_l2 else 1.0


def certify(
    curvature: SparseCurvature,
    point: Floats,
    gradient: Floats,
    measured: float,
    tol: float,
    noise: float,
) -> Bound:
    """`measured` is the gradient's size under the preconditioner."""
    objective, sample, link = (
        curvature.objective,
        curvature.sample,
        curvature.objective.problem.link,
    )
    if not objective.is_penalised or len(point) > MAX_OUTPUTS:
        return Bound(math.inf, math.inf)
    weakness, alone = np.empty((2, point.shape[1]))

    def holds(at: slice | Columns) -> Floats:
        lasso = LASSO_HOLD * objective.l1[at] ** 2 if objective.has_l1 else 1e-300
        return np.asarray(objective.l2[at] + lasso)

    def slope(at: slice | Columns, smooth: Floats) -> Floats:
        return objective.slope(point[:, at], smooth, at)

    def noises(at: slice | Columns) -> Floats:
        return np.asarray(noise * np.sqrt(objective.mean_squares[at]))

    def weigh(part: slice) -> Columns:
        """Returns the columns whose slope alone is large."""
        np.divide(objective.varies[part], np.sqrt(np.maximum(holds(part), 1e-300)), weakness[part])
        largest = np.abs(slope(part, gradient[:, part])).max(axis=0)
        np.multiply(largest + noises(part), weakness[part], out=alone[part])
        return np.asarray(
            part.start + np.flatnonzero(alone[part] > LARGE_SHARE * BOUND_SLACK * tol)
        )

    moved = np.concatenate(over_columns(weigh, point))
    most = max(1, min(MAX_MOVED_COLUMNS, MAX_MOVED_PARAMETERS // len(point)))
    moved = np.sort(moved[np.argsort(-alone[moved], kind="stable")[:most]])

    gain, hidden, left = 0.0, 0.0, None
    if len(moved):
        own_noises = noise * _term_sizes(curvature, curvature.scores(point), moved)
        given = moved, holds(moved), slope(moved, gradient[:, moved]), own_noises
        for scores in _with_and_without_tails(curvature.scores(point), link):
            changes, gain, hidden = _newton_on_sample(curvature, scores, *given)
            if sparse_surveys.fall(scores, changes, link) <= LARGEST_FALL:
                break
            gain = math.inf
        changes = sparse_surveys.probability_changes(scores, changes, link)
        left = (sample.values.T @ (changes * (sample.weights / objective.rows)[:, None])).T
        weakness[moved] = 0

    def remains(part: slice) -> tuple[float, float, float]:
        """The noise, the gap under the L2 term, and the largest slope beside its L1 term."""
        own = gradient[:, part]
        own = slope(part, own if left is None else np.add(left[:, part], own, out=left[:, part]))
        gap, worst = math.inf, 0.0
        if objective.has_l2:
            reciprocals = (weakness[part] > 0) / np.maximum(objective.l2[part], 1e-300)
            gap = np.einsum("kj,kj,j->", own, own, reciprocals)
        if objective.has_l1:
            worst = np.max(np.abs(own) * weakness[part])
        return np.max(noises(part) * weakness[part]), gap, worst

    others, gaps, worst = np.transpose(over_columns(remains, point))
    hidden, rest = max(hidden, float(others.max())), float(gaps.sum())
    if objective.has_l1:
        rest = max(float(worst.max()) ** 2, min(rest, measured**2 / FLAT))
    size = math.sqrt(gain + rest) + hidden
    return Bound(size / BOUND_SLACK if size >= 0 else math.inf, hidden / BOUND_SLACK)


def _with_and_without_tails(scores: Floats, link: Link) -> Iterator[Floats]:
    """The least step takes all of a vanishing probability. So a second try leaves those as they
    are, and does without their curvature."""
    yield scores
    leads = scores - scores.max(axis=1, keepdims=True) if link == "softmax" else scores
    if (is_tail := np.abs(leads) > TAIL_LOGITS).any():
        yield scores + VANISHING_LOGITS * np.sign(leads) * is_tail


def _term_sizes(curvature: SparseCurvature, scores: Floats, columns: Columns) -> Floats:
    """Of the terms of each output's slopes, by which their rounding goes. A column's root mean
    square bounds them. But a class that has none of a wild column's huge values is far below it."""
    objective, (_, labels, weights) = curvature.objective, curvature.sample
    sizes = np.tile(np.sqrt(objective.mean_squares[columns]), (scores.shape[1], 1))
    if len(objective.wild_columns):
        is_known = np.isin(columns, np.append(objective.wild_columns, objective.problem.features))
        residuals = reference.losses_and_residuals(scores, labels, objective.problem.link)[1]
        residuals = np.abs(residuals) * (weights / curvature.chances / objective.rows)[:, None]
        sizes[:, is_known] = residuals.T @ np.abs(curvature.columns(columns[is_known]))
    return sizes


def _newton_on_sample(
    curvature: SparseCurvature,
    scores: Floats,
    columns: Columns,
    holds: Floats,
    slope: Floats,
    noises: Floats,
) -> tuple[Floats, float, float]:
    """The step's changes of the scores, its squared size, and the size that noise could have."""
    objective, (outputs, size) = curvature.objective, slope.shape
    variances = curvature.variances(scores)
    values = curvature.columns(columns)
    # Nearly collinear columns would lose their difference in a Gram matrix, unless whitened first.
    penalty = np.diag(np.sqrt(holds + 1e-200))
    root = np.linalg.qr(np.vstack([values * np.sqrt(variances.sum(axis=1))[:, None], penalty]), "r")
    whitening = solve_triangular(root, np.eye(size), check_finite=False)
    values, penalty, slope = values @ whitening, penalty @ whitening, slope @ whitening

    hessian = np.zeros((outputs, size, outputs, size))
    if objective.problem.link == "softmax":
        spread_out = reference.softmax(scores)[:, :, None] * values[:, None, :]
        weights = curvature.sample.weights / objective.rows
        between = weighted_gram(spread_out.reshape(len(values), -1), weights, np.float64)
        hessian -= between.reshape(hessian.shape)
    for output, weights in enumerate(variances.T):
        hessian[output, :, output] = (
            weighted_gram(values, weights, np.float64) + penalty.T @ penalty
        )
    if objective.problem.link == "softmax":
        # The loss is level along a shift of all classes, and every step takes the cheapest.
        hessian += np.eye(size)[None, :, None, :] / outputs
    inverse = np.linalg.inv(hessian.reshape(slope.size, -1) + 1e-14 * np.eye(slope.size))
    step = -(inverse @ slope.ravel()).reshape(slope.shape)
    inverse = inverse.reshape(hessian.shape)
    if objective.problem.link == "softmax" and len(objective.wild_columns):
        # `from_sums` makes up for one class's rounding in all classes, by their shares.
        inverse = inverse - np.tensordot(objective.class_shares, inverse, (0, 0))
        inverse -= np.tensordot(objective.class_shares, inverse, (0, 2))[:, :, None]
    own = np.einsum("kikj->kij", inverse)
    softness = np.abs(np.sum(whitening @ own * whitening, axis=2))
    hidden = float(np.max(noises * np.sqrt(softness)))
    return values @ step.T, abs(float(np.vdot(step, slope))), hidden
