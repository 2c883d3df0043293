"""Finds columns that nearly follow from others, on the rows where the objective is curved.

Along such a combination the objective is so flat that float32 rows and a preconditioner's ridge
both hide its slope, however far off the minimum lies. Only columns that the ridge penalty hardly
holds can take part, so most fits have nothing to look at.
"""

import functools
from collections.abc import Iterator

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.linalg.lapack import dpstrf

from gatewright.flows.solvers.blas import Matrix, on_rows, shared_gram
from gatewright.flows.solvers.curvature import Curvature
from gatewright.flows.solvers.objective import Objective
from gatewright.kernels.logistic import surveys
from gatewright.kernels.logistic.basis import Columns, Regression, Replacement
from gatewright.kernels.logistic.problem import Floats

# A residual this small beside the penalty's curvature cannot lower the objective by more.
NEGLIGIBLE_GAIN = 1e-8
# With more columns than this share of the rows, some would follow from the others by chance.
COLUMNS_PER_ROW = 0.75
# A regressor that explains less than this share of a residual is left out.
LEAST_CONTRIBUTION = 0.1
# The flattest rows, up to this share of the curvature, count as settled.
SETTLED_SHARE = 1e-4
FEW_COLUMNS = 256
LEAST_SPREAD = 2.0**-40
# Each class's curvature is looked at on its own while that takes fewer operations than this.
BY_CLASS_OPERATIONS = 1 << 28
# Bounds replaced columns x all columns: the reducer holds the penalty's Hessian for them.
MAX_REPLACED_VALUES = 1 << 23


def find_replacement(
    curvature: Curvature, parameters: Floats, survey: surveys.Survey, is_recheck: bool
) -> Replacement | None:
    """Residuals that should take their columns' place, as seen from `parameters`.

    A recheck passes over what holds exactly in the sample, which the first check surveyed.
    """
    objective = curvature.objective
    outputs, width = objective.problem.shape
    is_held = objective.ridge >= objective.flat * objective.mean_squares / 4
    if np.all((is_held | ~objective.varies)[:-1]):
        return None
    variances = curvature.at(parameters).variances
    views = [slice(None)]
    if is_recheck and outputs > 1 and variances.size * width**2 <= BY_CLASS_OPERATIONS:
        views += [slice(output, output + 1) for output in range(outputs)]
    for view, weights, squares in _weightings(curvature, variances, views):
        regression = _flat_combinations(curvature, weights, squares)
        if regression is None:
            continue
        sampled = surveys.significant_residuals(objective.preparation, regression, curvature.stored)
        penalties = _penalty_curvatures(objective, regression)
        sampled_squares = curvature.weights @ sampled**2
        is_sampled = sampled_squares > NEGLIGIBLE_GAIN * penalties
        if is_recheck and not is_sampled.any():
            continue
        point = objective.basis.of_parameters(parameters)
        given = objective.preparation, regression, point, objective.problem.link, view
        by_shard = np.array(survey(functools.partial(surveys.residual_sizes, *given)))
        mean_squares = by_shard[:, 0].sum(axis=0) / objective.total_weight
        curved_squares = by_shard[:, 1].sum(axis=0) / objective.rows
        # A few sampled rows of a rare column can agree with another's by chance.
        expected = objective.flat * squares[regression.columns]
        expected += variances[:, view].mean(axis=1) @ sampled**2
        is_flat = curved_squares <= 4 * expected
        usual_squares = objective.mean_squares[regression.columns]
        is_flat |= is_sampled & (sampled_squares <= objective.flat * usual_squares)
        matters = mean_squares > NEGLIGIBLE_GAIN * penalties
        if not np.any(is_flat & matters):
            continue
        # Exact copies of these columns must share their huge coefficients, or pay more penalty.
        chosen = np.flatnonzero(is_flat & matters)
        if objective.is_penalised:
            copies = np.flatnonzero(~matters & _shares_regressors(regression, chosen, width))
            chosen = np.concatenate([chosen, copies])
        chosen = chosen[: MAX_REPLACED_VALUES // width]
        reach = by_shard[:, 2].max(axis=0)
        return _replacement(regression, chosen, sampled, mean_squares, reach, penalties)
    return None


def _weightings(
    curvature: Curvature, variances: Floats, views: list[slice]
) -> Iterator[tuple[slice, Floats, Floats]]:
    """Weights for the rows, with the columns' sums of squares under them.

    A settled row with extreme values, such as an end time in the year 9999, still curves its
    columns enough to mask a valley, although moving along that would only settle it further.
    """
    for view in views:
        weights = variances[:, view].mean(axis=1)
        order = np.argsort(weights, kind="stable")
        settled = order[np.cumsum(weights[order]) < SETTLED_SHARE * weights.sum()]
        unsettled, values = weights.copy(), curvature.values
        unsettled[settled] = 0
        squares = _squares(values, unsettled)
        yield view, unsettled, squares
        masks = _squares(values[settled], weights[settled])
        if np.any((masks > squares) & curvature.objective.wild):
            yield view, weights, squares + masks


def _squares(values: Matrix, weights: Floats) -> Floats:
    parts = on_rows(lambda rows: weights[rows] @ np.square(values[rows], dtype=float), values)
    return sum(parts, np.zeros(values.shape[1]))


def _flat_combinations(curvature: Curvature, weights: Floats, squares: Floats) -> Regression | None:
    objective = curvature.objective
    width = len(squares)
    present = np.flatnonzero(squares[:-1])
    holds = objective.ridge[present] / squares[present]
    order = present[np.argsort(holds, kind="stable")]
    count = int(np.count_nonzero(holds < objective.flat))
    intercept = np.flatnonzero(objective.varies[-1:]) + width - 1
    if count == 0:
        return None
    rows = curvature.exact_values
    found: list[Regression] = []
    is_replaced, is_regressor = np.zeros((2, width), bool)
    for block in _blocks(rows, order, count, weights):
        columns = np.concatenate([intercept, block[~is_replaced[block]]])
        own = _regress(rows, columns, weights, objective.flat, has_intercept=len(intercept) > 0)
        if own is None:
            continue
        is_weak = _penalty_curvatures(objective, own) < objective.flat * squares[own.columns]
        if (free := is_weak & ~is_regressor[own.columns]).any():
            found.append(Regression(own.columns[free], own.regressors, own.coefficients[:, free]))
            is_replaced[found[-1].columns] = is_regressor[own.regressors] = True
        if is_replaced.sum() * width > MAX_REPLACED_VALUES:
            break
    if not found:
        return None
    columns, regressors = np.flatnonzero(is_replaced), np.flatnonzero(is_regressor)
    coefficients = np.zeros((len(regressors), len(columns)))
    for own in found:
        places = np.searchsorted(regressors, own.regressors), np.searchsorted(columns, own.columns)
        coefficients[np.ix_(*places)] = own.coefficients
    return Regression(columns, regressors, coefficients)


def _blocks(rows: Floats, order: Columns, count: int, weights: Floats) -> Iterator[Columns]:
    """The first `count` columns of `order` at once, or if the rows are too few for that, the very
    first and then look-alikes together."""
    weak = order[:count]
    size = max(2, int(COLUMNS_PER_ROW * np.count_nonzero(weights)))
    yield np.sort(weak[:size])
    if count < min(size, len(order), FEW_COLUMNS):
        # Columns that are held more firmly can still play a small part.
        yield np.sort(order[: min(size, FEW_COLUMNS)])
    if count <= size:
        return
    values = rows[:, weak]
    values -= weights @ values / weights.sum()
    values *= np.sqrt(weights)[:, None]
    projections = np.random.default_rng(0).normal(size=len(rows)) @ values
    alike = weak[np.argsort(np.abs(projections) / np.linalg.norm(values, axis=0), kind="stable")]
    # They overlap, so that neighbours meet in one of them.
    for start in range(0, len(weak) - size // 2, size // 2):
        yield np.sort(alike[start : start + size])


def _regress(
    rows: Floats, columns: Columns, weights: Floats, flat: float, *, has_intercept: bool
) -> Regression | None:
    """Those of `columns` that a Cholesky factorisation with pivoting leaves over."""
    if len(columns) < 2:
        return None
    values, weights = np.empty((len(rows), len(columns))), weights / weights.sum()
    on_rows(lambda own: rows[own].take(columns, 1, values[own], "clip"), values)
    gram = shared_gram(values, weights, np.float64)
    units = 1 / np.sqrt(gram.diagonal())
    units[0] *= 1 + has_intercept  # makes it the first pivot
    gram *= units
    gram *= units[:, None]
    _, order, rank, _ = dpstrf(gram, tol=flat, lower=True)
    if rank == len(columns):
        return None
    kept, left = np.sort(order[:rank] - 1), np.sort(order[rank:] - 1)
    values *= units
    targets = values[:, left]
    coefficients, residuals = _least_squares(values[:, kept], targets, weights)
    least = np.maximum(LEAST_CONTRIBUTION * _usual_sizes(residuals, weights), surveys.ROUNDING / 16)
    kept = kept[(np.abs(coefficients) > least).any(axis=1)]
    coefficients, _ = _least_squares(values[:, kept], targets, weights)
    return Regression(columns[left], columns[kept], coefficients * units[kept, None] / units[left])


def _usual_sizes(residuals: Floats, weights: Floats) -> Floats:
    sizes = np.abs(residuals)
    return np.asarray(np.quantile(sizes, 0.5, axis=0, weights=weights, method="inverted_cdf"))


def _least_squares(given: Floats, targets: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """Coefficients and residuals."""
    gram = shared_gram(given, weights, np.float64)
    factor = cho_factor(gram + 1e-13 * np.eye(len(gram)))
    coefficients, residuals = np.zeros((len(gram), targets.shape[1])), targets
    for _ in range(3):  # the normal equations lose half of the digits, and this regains them
        coefficients += cho_solve(factor, given.T @ (weights[:, None] * residuals))
        residuals = targets - given @ coefficients
    return coefficients, residuals


def _penalty_curvatures(objective: Objective, regression: Regression) -> Floats:
    """The ridge's, along each residual."""
    moves = np.zeros((len(regression.columns), len(objective.ridge)))
    moves[np.arange(len(moves)), regression.columns] = 1
    moves[:, regression.regressors] = -regression.coefficients.T
    return np.asarray(objective.basis.original_parameters(moves) ** 2 @ objective.l2)


def _shares_regressors(regression: Regression, chosen: Columns, width: int) -> Floats:
    is_feature = regression.regressors < width - 1
    uses = np.abs(regression.coefficients[is_feature]) > 1e-6
    return np.asarray(uses[uses[:, chosen].any(axis=1)].any(axis=0))


def _replacement(
    regression: Regression,
    chosen: Columns,
    sampled: Floats,
    mean_squares: Floats,
    reach: Floats,
    penalties: Floats,
) -> Replacement:
    mean_squares, reach = mean_squares[chosen], reach[chosen]
    # No less than the root mean square, a scale bounds the gradient as the others do.
    sizes = np.sqrt(mean_squares + penalties[chosen])
    sizes[reach == 0] = np.maximum(sizes, sizes[reach > 0].min())[reach == 0]
    scales = np.exp2(np.ceil(np.log2(sizes)))
    spreads = [
        np.median(own[own > 0]) if own.any() else largest
        for own, largest in zip(np.abs(sampled.T[chosen]), reach, strict=True)
    ]
    return Replacement(
        regression.columns[chosen],
        regression.regressors,
        regression.coefficients[:, chosen],
        scales,
        mean_squares=np.where(reach > 0, mean_squares / scales**2, 1),
        spreads=np.where(reach > 0, np.maximum(spreads / scales, LEAST_SPREAD), 1),
        reach=reach / scales,
    )
