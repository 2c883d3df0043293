"""An approximate inverse Hessian, as exact as the model's size allows.

*Coupled* columns get the true Hessian across all outputs: every column of a small model, and the
wild ones of a large model. A large model also has a dense matrix for each output, or one shared by
all outputs, or a diagonal, as memory permits. The steps of the two parts are added.

With an L1 term the dense matrices are kept for proximal steps, not inverted. While few
coefficients are free, a *working set* around them gets the true Hessian, and the others wait.
Without one, a working set is whole columns: the wild ones, once all others are done.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from gatewright.flows.solvers.blas import Matrix, on_threads, shared_gram, weighted_gram
from gatewright.flows.solvers.curvature import UNSEEN_SHARE, Curvature, RowCurvature
from gatewright.flows.solvers.inverse import Inverse, Inverses
from gatewright.flows.solvers.lasso import Proximal, Quadratic, RootQuadratic
from gatewright.flows.solvers.objective import Objective
from gatewright.kernels.logistic.basis import Basis, Columns
from gatewright.kernels.logistic.problem import Floats
from gatewright.kernels.logistic.sample_products import GramInverses, Matrices

Solve = Callable[[Floats], Floats]

MAX_COUPLED_PARAMETERS = 1024
MAX_DENSE_COLUMNS = 2049
MAX_DENSE_VALUES = 1 << 26
# These are float64, and each matrix has a factor beside it.
MAX_LASSO_VALUES = 1 << 24
# Added to the diagonal, so that collinear columns do not amplify the kernels' float32 noise.
RIDGE = {"float64": 1e-7, "float32": 1e-5}
LEAST_CURVATURE = 1e-14
# Rows flatter than this share of the mean are left out of a class's matrix.
FLAT_ROW = 0.1
# Classes share one matrix if their diagonals differ by less than this: the rms of the log ratios.
ALIKE = 0.1
# Fewer sampled rows than this for each coefficient of a working set misjudge its curvature.
ROWS_PER_COEFFICIENT = 4
SPARE_PLACES = 32
# A working set with more non-zero coefficients than this share has no room to grow.
CROWDED = 0.9


def choose_working_set(curvature: Curvature, parameters: Floats, gradient: Floats) -> Floats | None:
    """1 for the non-zero coefficients and those most pulled from 0, if a set is of use."""
    objective, capacity = curvature.objective, MAX_COUPLED_PARAMETERS
    if not objective.has_l1 or parameters.size <= capacity:
        return None
    if curvature.unseen.any():
        capacity = min(capacity, len(curvature.values) // ROWS_PER_COEFFICIENT)
    in_use = (parameters != 0) | ((objective.l1 == 0) & objective.varies)
    in_use |= objective.valleys.any(axis=0)
    free = int(np.sum(in_use | (np.abs(gradient) > objective.l1)))
    # Letting coefficients in by turns is slower than a matrix for each class, but not a diagonal.
    if free > capacity and (_has_room_for_lasso(objective) or in_use.sum() > CROWDED * capacity):
        return None
    pull = np.where(in_use, np.inf, np.abs(gradient) / np.maximum(objective.l1, 1e-300))
    size = min(free + free // 2 + SPARE_PLACES, capacity)
    chosen = np.zeros(parameters.shape)
    chosen.flat[np.argsort(-pull, axis=None, kind="stable")[:size]] = 1
    return chosen


def has_matrices(objective: Objective) -> bool:
    """Whether every column is sure of a dense matrix, and none has a diagonal or has to wait."""
    if objective.has_l1:
        return _has_room_for_lasso(objective)
    return objective.problem.shape[1] <= MAX_DENSE_COLUMNS


def _has_room_for_lasso(objective: Objective) -> bool:
    outputs, width = objective.problem.shape
    return width <= MAX_DENSE_COLUMNS and outputs * width**2 <= MAX_LASSO_VALUES


class Preconditioner:
    def __init__(
        self, curvature: Curvature, parameters: Floats, working_set: Floats | None = None
    ) -> None:
        self._curvature = curvature
        self.objective = objective = curvature.objective
        self.rows: RowCurvature = curvature.at(parameters)
        self._class_means: Floats = self.rows.variances.sum(axis=0) + LEAST_CURVATURE
        self._centres_classes = objective.problem.link == "softmax" and not objective.has_l1
        outputs, width = objective.problem.shape
        self.averaging = np.full(outputs, self._centres_classes / outputs)
        """Gives the mean over the classes that `solve` takes off."""
        sample_rows = len(curvature.values)

        coupled = self._coupled_columns()
        rest = np.flatnonzero(np.bincount(coupled, minlength=width) == 0)
        is_separable = objective.problem.link == "sigmoid" and len(coupled) == 0
        self._parts: list[tuple[Columns, Solve]] = []
        self._solve_all: Solve | None = None
        self.inverses: GramInverses | None = None
        """A device's, if it has them. `solve` multiplies their results by `factors`."""
        self.factors = np.ones(outputs)
        self.operations = sample_rows * (len(coupled) * outputs) ** 2
        """Roughly what building another would cost."""
        self.is_whole = len(rest) == 0 or working_set is not None
        """Whether it knows the curvature between any two parameters that it moves."""
        # A diagonal under an L1 term must keep to the coefficients whose zeros matter.
        self._basis = Basis() if objective.has_l1 else objective.basis
        self.proximal: Proximal | None = None
        """Takes the place of `solve` where there is one."""
        if working_set is not None and not objective.has_l1:
            columns = np.flatnonzero(working_set[0])
            self.operations = sample_rows * (len(columns) * outputs) ** 2
            self._parts.append((columns, self._coupled(columns)))
            return
        if working_set is not None:
            places = np.flatnonzero(working_set)
            self.operations = sample_rows * (len(places) ** 2 + 8 * outputs * width)
            self.proximal = Proximal(
                objective, [(places, self._quadratic(places, self._whole_quadratic))]
            )
            return
        if objective.has_l1 and _has_room_for_lasso(objective):
            self.operations += outputs * len(rest) ** 2 * sample_rows // 2
            self.proximal = self._proximal(coupled, rest)
            self.is_whole |= is_separable
            return
        if len(coupled):
            self._parts.append((coupled, self._coupled(coupled)))
        if len(rest) == 0:
            return
        if objective.has_l1 or width > MAX_DENSE_COLUMNS:
            self.operations += 8 * sample_rows * len(rest) * outputs
            solve = self._diagonal(rest)
        else:
            # The wild columns too, or nothing would tell how they correlate with the others.
            rest = np.arange(width)
            has_room = outputs * width**2 <= MAX_DENSE_VALUES
            matrices = outputs if has_room else 1
            self.operations += matrices * width**2 * (sample_rows // 2 + width)
            # Before the first step, every class has the same curvature but for a factor.
            differ = has_room and parameters[:, :-1].any() and self._classes_differ(rest)
            solve = self._dense_by_class(rest) if differ else self._dense_shared(rest)
            self.is_whole = is_separable and (bool(differ) or outputs == 1)
        self._parts.append((rest, solve))
        self._solve_all = None if len(coupled) else solve

    def solve(self, gradient: Floats) -> Floats:
        # A softmax is flat along a shift of all its classes, and the ridge optimum has none.
        if self._centres_classes:
            gradient = gradient - self.averaging @ gradient
        gradient = self._basis.of_rows(gradient)
        if self._solve_all is not None:
            result = self._solve_all(gradient)
        else:
            result = np.zeros_like(gradient)
            for columns, solve in self._parts:
                result[:, columns] += solve(gradient[:, columns])
        if self._centres_classes:
            result -= self.averaging @ result
        return self._basis.original_parameters(result)

    def scaled(self, parameters: Floats, gradient: Floats) -> Floats:
        """The preconditioned slope: a full step downhill subtracts it."""
        if self.proximal:
            return parameters - self.proximal.target(parameters, gradient)
        return self.solve(self.objective.slope(parameters, gradient))

    def slope_along(self, parameters: Floats, gradient: Floats, scaled: Floats) -> Floats:
        """The slope, with each coefficient on the side of 0 where a full step takes it."""
        if not self.proximal:
            return self.objective.slope(parameters, gradient)
        sides = np.sign(np.where(parameters == scaled, parameters, parameters - scaled))
        return np.asarray((gradient + self.objective.l1 * sides) * (sides != 0))

    def gradient_size(self, parameters: Floats, gradient: Floats, scaled: Floats) -> float:
        slope = self.slope_along(parameters, gradient, scaled)
        return math.sqrt(max(0.0, float(np.vdot(slope, scaled))))

    @functools.cached_property
    def column_means(self) -> Floats:
        """For each output, where its curvature is centred."""
        shares = (self.rows.variances / self._class_means).astype(np.float32)
        means = self._curvature.products.column_sums(shares.T, False)
        return self.objective.basis.original_rows(means.astype(float))

    def _proximal(self, coupled: Columns, rest: Columns) -> Proximal:
        outputs, width = self.objective.problem.shape
        places = np.arange(outputs * width).reshape(outputs, width)
        blocks = []
        if len(coupled):
            together = places[:, coupled].ravel()
            blocks.append((together, self._quadratic(together, self._whole_quadratic)))
        if len(rest):
            gram = shared_gram if outputs == 1 else weighted_gram

            def of_class(own: Floats) -> Quadratic:
                return self._quadratic(
                    rest, lambda columns: Quadratic(*self._class_hessian(columns, own, gram))
                )

            blocks += zip(places[:, rest], on_threads(of_class, self.rows.variances.T), strict=True)
        return Proximal(self.objective, blocks)

    def _quadratic(self, places: Columns, in_basis: Callable[[Columns], Quadratic]) -> Quadratic:
        """The L1 term needs the solver's own coefficients, and the curvature is in the basis."""
        basis, width = self.objective.basis, len(self.objective.varies)
        outputs, columns = np.divmod(places, width)
        if not np.isin(columns, basis.replaced).any():
            return in_basis(places)
        moves = np.zeros((len(places), width))
        moves[np.arange(len(places)), columns] = 1
        moves = basis.of_parameters(moves)
        moved, reached = np.nonzero(moves)
        touched, positions = np.unique(outputs[moved] * width + reached, return_inverse=True)
        change = np.zeros((len(touched), len(places)))
        change[positions, moved] = moves[moved, reached]
        return RootQuadratic(in_basis(touched).root() @ change)

    def _whole_quadratic(self, places: Columns) -> Quadratic:
        """The true Hessian of these places among the flattened parameters, which ascend."""
        curvature, means = self._curvature, self._class_means
        outputs, columns = np.divmod(places, curvature.values.shape[1])
        values = curvature.values[:, columns]
        hessian = np.zeros((len(places), len(places)))
        is_softmax = self.objective.problem.link == "softmax"
        if is_softmax:
            spread_out = self.rows.probabilities[:, outputs] * values
            hessian -= shared_gram(spread_out, curvature.weights, np.float64)
        for output, weights in enumerate(self._row_weights().T):
            own = slice(*np.searchsorted(outputs, [output, output + 1]))
            floor = self._floor(columns[own], means[output], RIDGE["float64"])
            hessian[own, own] = shared_gram(values[:, own], weights, np.float64) + np.diag(floor)
            self.objective.add_cross_ridge(hessian[own, own], columns[own])
        if is_softmax and curvature.unseen.any():
            # Unseen rows are level along a shift of all classes too, where the L1 term is not.
            distinct, which = np.unique(columns, return_inverse=True)
            unseen = shared_gram(curvature.values[:, distinct], curvature.unseen, np.float64)
            shares = np.outer(means[outputs], means[outputs]) / means.sum()
            hessian -= shares * unseen[np.ix_(which, which)]
        return Quadratic(hessian)

    def _coupled_columns(self) -> Columns:
        outputs, width = self.objective.problem.shape
        if self.objective.has_l1 and not _has_room_for_lasso(self.objective):
            return np.arange(0)
        if outputs * width <= MAX_COUPLED_PARAMETERS:
            return np.arange(width)
        wild = np.flatnonzero(self.objective.wild)
        wildest_first = wild[np.argsort(self.objective.spreads[wild], kind="stable")]
        return np.sort(wildest_first[: MAX_COUPLED_PARAMETERS // outputs])

    def _classes_differ(self, columns: Columns) -> bool:
        """Applying a matrix for each class costs more than a GPU's whole pass over the rows."""
        if len(self._class_means) == 1:
            return True
        weights = (self._row_weights() / self._class_means).astype(np.float32)
        squares = self._curvature.products.column_sums(weights.T, True)[:, columns]
        diagonals = squares + self._floor(columns, 1, RIDGE["float32"])
        return bool(np.mean(np.log(diagonals / diagonals.mean(axis=0)) ** 2) > ALIKE**2)

    def _row_weights(self) -> Floats:
        return self.rows.variances + self._curvature.unseen[:, None] * self._class_means

    def _floor(self, columns: Columns, class_mean: float, ridge: float) -> Floats:
        """The penalty's curvature, and a little in proportion to a column's ordinary values."""
        objective = self.objective
        ordinary = np.where(objective.wild, objective.spreads**2, objective.mean_squares)
        return np.asarray((objective.ridge + ridge * class_mean * ordinary)[columns])

    def _coupled(self, columns: Columns) -> Solve:
        values: Matrix = self._curvature.values
        values = values if len(columns) == values.shape[1] else values[:, columns]
        outputs, size = len(self._class_means), len(columns)
        hessian = np.zeros((outputs * size, outputs * size))
        if self.objective.problem.link == "softmax":
            shares = self.rows.probabilities[:, :, None]
            spread_out = np.multiply(shares, values[:, None, :], order="C").reshape(len(values), -1)
            hessian -= shared_gram(spread_out, self._curvature.weights, np.float64)
        for output, weights in enumerate(self._row_weights().T):
            own = slice(output * size, (output + 1) * size)
            floor = self._floor(columns, self._class_means[output], RIDGE["float64"])
            hessian[own, own] = shared_gram(values, weights, np.float64) + np.diag(floor)
            self.objective.add_cross_ridge(hessian[own, own], columns)
        inverse = Inverse(hessian)
        return lambda gradient: inverse.times(gradient.reshape(1, -1)).reshape(gradient.shape)

    def _dense(self, columns: Columns, variances: Floats, gram: Callable[..., Matrix]) -> Inverse:
        return Inverse(*self._class_hessian(columns, variances, gram))

    def _class_hessian(
        self, columns: Columns, variances: Floats, gram: Callable[..., Matrix]
    ) -> tuple[Matrix, Floats]:
        """A matrix, and what to add to its diagonal."""
        curvature = self._curvature
        mean = variances.sum() + LEAST_CURVATURE
        hessian = gram(curvature.values, self._without_flat_rows(variances, mean), np.float32)
        hessian += np.float32(mean) * curvature.unseen_gram
        if len(columns) < len(hessian):
            hessian = hessian[np.ix_(columns, columns)]
        self.objective.add_cross_ridge(hessian, columns)
        return hessian, self._floor(columns, mean, RIDGE["float32"])

    def _without_flat_rows(self, variances: Floats, means: Floats | float) -> Floats:
        curvature = self._curvature
        is_flat = (variances < FLAT_ROW * means * curvature.weights) & (curvature.unseen > 0)
        return np.where(is_flat, 0, variances)

    def _on_device(self, variances: Floats) -> Solve:
        """The inverse of `_class_hessian` for each row of `variances`."""
        curvature, shape = self._curvature, self.objective.problem.shape
        means = variances.sum(axis=1, keepdims=True) + LEAST_CURVATURE
        weights = self._without_flat_rows(variances, means) + means * curvature.unseen
        columns = np.arange(shape[1])
        floors = np.array([self._floor(columns, mean, RIDGE["float32"]) for mean in means[:, 0]])
        cross = None
        if self.objective.basis:
            cross = np.zeros((shape[1], shape[1]), np.float32)
            self.objective.add_cross_ridge(cross, columns)
        matrices = Matrices(shape[0], weights.astype(np.float32), floors, cross)
        inverses = self.inverses = curvature.products.inverses(matrices)
        return lambda gradient: inverses.times(gradient.astype(np.float32)).astype(float)

    def _dense_by_class(self, columns: Columns) -> Solve:
        if self._curvature.is_on_device:
            return self._on_device(self.rows.variances.T)
        gram = shared_gram if len(self._class_means) == 1 else weighted_gram
        inverses = on_threads(lambda own: self._dense(columns, own, gram), self.rows.variances.T)
        return Inverses(inverses).times

    def _dense_shared(self, columns: Columns) -> Solve:
        variances = self.rows.variances.mean(axis=1)
        if self._curvature.is_on_device:
            solve = self._on_device(variances[None])
        else:
            solve = self._dense(columns, variances, shared_gram).times
        factors = self.factors = np.minimum(self._class_means.mean() / self._class_means, 100)
        return lambda gradient: factors[:, None] * solve(gradient)

    def _diagonal(self, columns: Columns) -> Solve:
        """Diagonal once the columns are centred where the curvature is. The intercept is last."""
        values: Matrix = self._curvature.values
        if self.objective.has_l1:
            values = self.objective.basis.original_rows(values)
        values = values[:, columns[:-1]].astype(float)
        weights = self._row_weights()
        totals = weights.sum(axis=0)[:, None] + LEAST_CURVATURE
        means = weights.T @ values / totals * self.objective.varies[-1]
        squares = weights.T @ values**2
        ridge = UNSEEN_SHARE if self._curvature.unseen.any() else RIDGE["float32"]
        floors = np.array([self._floor(columns[:-1], mean, ridge) for mean in self._class_means])
        diagonal = np.maximum(squares - totals * means**2, RIDGE["float32"] * squares) + floors

        def solve(gradient: Floats) -> Floats:
            # An entry of exactly 0 belongs to a coefficient that the L1 term holds at 0.
            free = gradient[:, :-1] != 0
            steps = free * (gradient[:, :-1] - means * gradient[:, -1:]) / diagonal
            intercepts = gradient[:, -1] / totals[:, 0] - (means * steps).sum(axis=1)
            return np.column_stack([steps, intercepts])

        return solve
