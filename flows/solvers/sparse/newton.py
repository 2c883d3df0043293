"""Newton's step on all rows in float64, by conjugate gradients, and what it shows.

If the step takes less than half of every probability, the probabilities that it predicts are a
feasible dual point: a minimum exists, and the step's size bounds the gap to it. Where a column
settles some rows for certain, or an outlier slides down its tail, the step takes all of theirs.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gatewright.flows.solvers.sparse.certificate import LARGEST_FALL
from gatewright.flows.solvers.sparse.curvature import SparseCurvature
from gatewright.flows.solvers.sparse.preconditioner import SparsePreconditioner
from gatewright.flows.solvers.state import dot
from gatewright.kernels.logistic import sparse_surveys
from gatewright.kernels.logistic.basis import Columns
from gatewright.kernels.logistic.problem import Floats

# Shares of the gradient that are left of it after a step that only descends, and one that proves.
ROUGH, FINE = 0.03, 1e-3
# A proof also leaves no more than the first. Below the second lies the gradient's own rounding.
LARGEST_RESIDUAL, LEAST_RESIDUAL = 1e-9, 2e-11
# A direction with less than this share of the preconditioner's curvature has none.
FLATTEST = 1e-15
MAX_PRODUCTS = 1000
NEGLIGIBLE_SHARE = 1e-6


class NewtonStep(NamedTuple):
    move: Floats
    size: float
    """To hold against the tolerance. Infinite if the step proves nothing."""


def newton_step(
    curvature: SparseCurvature,
    preconditioner: SparsePreconditioner,
    point: Floats,
    gradient: Floats,
    tol: float,
) -> NewtonStep:
    """With a `tol` of 0, the step only descends."""
    objective = curvature.objective

    def is_short(move: Floats) -> bool:
        question = functools.partial(sparse_surveys.largest_fall, objective.problem.link)
        return max(curvature.answers(question, point, move)) <= LARGEST_FALL

    steps = _conjugate_gradients(curvature, preconditioner, point, gradient)
    move, first = next(steps)
    enough = max(min(FINE * first, LARGEST_RESIDUAL), LEAST_RESIDUAL)
    may_prove = not objective.is_penalised  # Only a fine step can show that there is no minimum.
    residual = first
    for move, residual in steps:
        if residual <= enough:
            break
        if residual <= ROUGH * first:
            if -dot(gradient, move) > tol**2 or not (may_prove or is_short(move)):
                return NewtonStep(move, math.inf)
            may_prove = True
    size = math.sqrt(abs(dot(gradient, move)))
    return NewtonStep(move, size if residual <= enough and is_short(move) else math.inf)


def _conjugate_gradients(
    curvature: SparseCurvature, preconditioner: SparsePreconditioner, point: Floats, slope: Floats
) -> Iterator[tuple[Floats, float]]:
    """Ever better moves, from none, each with the size of the slope that it leaves."""
    move, direction, before = np.zeros(point.shape), np.zeros(point.shape), math.inf
    for _ in range(MAX_PRODUCTS):
        if curvature.objective.problem.link == "softmax":
            slope = slope - slope.mean(axis=0)
        scaled = preconditioner.solve([(1, slope)])
        energy = abs(dot(slope, scaled))
        yield move, math.sqrt(energy)
        direction = energy / before * direction - scaled
        product = curvature.hessian_product(point, direction)
        if not (bend := dot(direction, product)) > FLATTEST * energy:
            if not move.any():
                yield direction, math.sqrt(energy)
            return
        move, slope, before = (
            move + energy / bend * direction,
            slope + energy / bend * product,
            energy,
        )


def separating_alone(curvature: SparseCurvature) -> Columns:
    """Columns in which one class has values of one sign only, and the others none of that sign.
    Those with the most values come first."""
    objective = curvature.objective
    classes = len(objective.class_shares)
    sums = curvature.summed(functools.partial(sparse_surveys.sign_counts, classes), 2 * classes)[1]
    signs, counts = (own[objective.class_shares > 0, :-1] for own in np.split(sums, 2))
    has_positive, has_negative = counts + signs > 0, counts - signs > 0
    separates = np.zeros(counts.shape[1], bool)
    for up, down in ((has_positive, has_negative), (has_negative, has_positive)):
        separates |= np.any(~down & (up.sum(axis=0) == up), axis=0)
    columns = np.flatnonzero(separates & objective.varies[:-1])
    return columns[np.argsort(-counts.sum(axis=0)[columns], kind="stable")]


def separating_along(curvature: SparseCurvature, direction: Floats) -> Columns:
    """The direction's columns, the fastest first, if it lowers no row's lead and raises one."""
    link = curvature.objective.problem.link
    direction = direction * (np.abs(direction) > NEGLIGIBLE_SHARE * np.abs(direction).max())
    question = functools.partial(sparse_surveys.lead_range, link)
    falls, rises = zip(*curvature.answers(question, direction), strict=True)
    if any(falls) or max(rises) < LARGEST_FALL or not curvature.objective.class_shares.all():
        return np.arange(0)
    sizes = np.abs(direction[:, :-1]).max(axis=0)
    columns = np.flatnonzero(sizes > sparse_surveys.LEVEL * sizes.max())
    return columns[np.argsort(-sizes[columns], kind="stable")]
