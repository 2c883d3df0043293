"""The objective, in the coordinates that solvers work in.

    sum(s * loss(W x + b, y)) / sum(s)  +  l2/2 * |V|^2  +  l1 * |V|_1

Solvers see parameters of shape (outputs, features + 1), the intercept last, that apply to
standardised rows z = (x - centre) / scale. The centre is the median: a mean that follows a huge
outlier would cost the ordinary values their digits. Devices and the curvature see those
rows in a `Basis`, which differs where columns are nearly collinear. None of this changes the
objective.
"""

import copy
import functools
import math
from dataclasses import replace
from typing import Self

import numpy as np
import numpy.typing as npt

from gatewright.flows.options.training import TrainSettings
from gatewright.kernels.logistic import reference
from gatewright.kernels.logistic.basis import Basis, Columns
from gatewright.kernels.logistic.preparation import Preparation
from gatewright.kernels.logistic.problem import (
    MAX_COEFFICIENTS,
    Floats,
    Problem,
    Rows,
    SparseShape,
    is_moderate,
    outputs_and_link,
)
from gatewright.storage.errors import InputError
from gatewright.storage.tables.manifest import Manifest
from gatewright.storage.wording import setting

# A column is wild if some value lies this many typical distances from its median.
WILD_REACH = 1000
# Beyond this, the ordinary values of a column would vanish from its fixed-point gradient.
MAX_SCALE_TO_SPREAD = 2.0**46
MAX_STANDARDISED_VALUE = 1e18
ROUNDING_OF_A_MEAN = 1e-13
# No combination of a device's columns is flatter than this share of the columns' own curvature.
# Bytes are left longer, because their residuals take four times the memory.
FLAT, FLAT_BYTES = 2.0**-16, 2.0**-20
SAMPLE_ROWS = 8192
SAMPLE_VALUES = 1 << 24
# Expected sample rows for each column that a few rows dominate.
ROWS_PER_COLUMN = 4
ROWS_PER_WILD_COLUMN = 32
# The reducer computes outliers itself in every iteration, so it takes only so many.
OUTLIER_ROWS = 4096
OUTLIER_OPERATIONS = 1 << 24


class Objective:
    used: Columns | None = None
    """The dataset's feature behind each column, if some have none."""

    def __init__(self, manifest: Manifest, settings: TrainSettings, basis: Basis) -> None:
        statistics, schema = manifest.statistics, manifest.schema
        self.rows, self.total_weight = manifest.rows, manifest.total_weight
        self.basis = basis
        self._shards = len(manifest.shards)
        self._divide_by = schema.divide_by
        # Without an intercept, nothing could absorb a shift.
        median, deviation = median_and_deviation(manifest)
        self._centre = median * settings.fit_intercept
        spread = np.hypot(statistics.spread, median - self._centre)
        distance = np.hypot(deviation, statistics.weighted_mean - self._centre)
        variation = deviation if settings.fit_intercept else distance
        self.varies: npt.NDArray[np.bool_] = np.append(variation > 0, settings.fit_intercept)
        """False for what stays 0: a constant column's coefficient, or an unwanted intercept."""
        self.fixed: Columns = np.flatnonzero(~self.varies)
        reach = np.maximum(statistics.maximum - self._centre, self._centre - statistics.minimum)
        # A power of two divides exactly; no less than the distance, it bounds the gradient.
        safe = np.where(self.varies[:-1], distance, np.maximum(reach, 1))
        self._scale: Floats = np.exp2(np.ceil(np.log2(safe)))
        self._reach: Floats = reach / self._scale
        self.mean_squares = np.append((safe / self._scale) ** 2, 1)
        self.spreads = np.where(self.varies, np.append(spread / self._scale, 1), 1)
        """The size of each column's ordinary standardised values."""
        self._refuse_extreme_columns(manifest)
        for step in basis.steps:
            self.mean_squares[step.columns] = step.mean_squares
            self.spreads[step.columns], self._reach[step.columns] = step.spreads, step.reach
        self.wild = self.varies & np.append(self._reach > WILD_REACH * self.spreads[:-1], False)

        largest_factor = self._weigh_classes(manifest, settings)
        is_bytes = manifest.dtype == "uint8" and not basis
        self.flat = FLAT_BYTES if is_bytes else FLAT
        problem = problem_of(manifest, settings, largest_factor, is_bytes)
        # The largest of the stored weights is not known.
        largest_weight = math.inf if manifest.weighted else largest_factor
        largest, least = (255, 1) if is_bytes else (self._reach.max(), self.spreads.min())
        self.problem = replace(
            problem,
            is_moderate=is_moderate(largest, least, largest_weight),
            column_exponents=tuple(np.frexp(self.spreads[:-1])[1].tolist()),
        )

        self.penalty_units = self._penalty_units(manifest, settings)
        """What is penalised of a parameter of 1."""
        self._replaced = basis.replaced
        moves = np.zeros((len(self._replaced), len(self.varies)))
        moves[np.arange(len(moves)), self._replaced] = 1
        self.valleys = basis.original_parameters(moves)
        """For each replaced column, the move of the parameters that changes its own alone."""
        self._penalise(*settings.fixed_penalty)

    def _weigh_classes(self, manifest: Manifest, settings: TrainSettings) -> float:
        """Returns the largest factor on a class's weight."""
        class_weights = np.array(manifest.class_weights)
        balance = np.ones(len(class_weights))
        if settings.class_weight == "balanced":
            present = class_weights > 0
            balance[present] = class_weights[present].mean() / class_weights[present]
        self.class_shares: Floats = class_weights * balance / manifest.total_weight
        self._class_factors = balance * (self.rows / manifest.total_weight)
        return float(balance.max())

    def _penalty_units(self, manifest: Manifest, settings: TrainSettings) -> Floats:
        is_raw = settings.penalize == "raw"
        penalised = self._divide_by if is_raw else manifest.statistics.weighted_std
        return np.append(np.minimum(penalised / self._scale, 1e100), 0)

    def with_penalty(self, l2: float, l1: float) -> Self:
        """Devices hold the same rows for it."""
        other = copy.copy(self)
        other._penalise(l2, l1)
        return other

    def _penalise(self, l2: float, l1: float) -> None:
        self.l2: Floats = l2 * self.penalty_units**2
        self.l1: Floats = l1 * self.penalty_units
        self.has_l1 = l1 > 0
        self.is_penalised = bool(l1 or l2)
        own = np.arange(len(self._replaced)), self._replaced
        self._cross_ridge = self.basis.of_rows(self.valleys * self.l2)
        self.ridge = self.l2.copy()
        """The diagonal of the L2 term's Hessian in the basis."""
        self.ridge[self._replaced] = self._cross_ridge[own]
        self._cross_ridge[own] = 0

    def add_cross_ridge(self, hessian: npt.NDArray[np.floating], columns: Columns) -> None:
        """What `ridge` leaves out, for a Hessian of these columns."""
        if not self.basis:
            return
        _, places, rows = np.intersect1d(columns, self._replaced, return_indices=True)
        cross = self._cross_ridge[np.ix_(rows, columns)]
        hessian[places] += cross
        cross[:, places] = 0
        hessian[:, places] += cross.T

    @functools.cached_property
    def preparation(self) -> Preparation:
        features = len(self._centre)
        size = max(256, min(max(SAMPLE_ROWS, 8 * features), SAMPLE_VALUES // features))
        column_rates = np.zeros(features)
        if self.rows > size:
            wild = self.wild[:-1]
            for_wild = min(ROWS_PER_WILD_COLUMN, size / max(1, wild.sum()))
            expected = np.where(wild, for_wild, min(ROWS_PER_COLUMN, size / features / 2))
            column_rates = expected / (self.rows * self.mean_squares[:-1])
            column_rates[column_rates * self._reach**2 < size / self.rows] = 0
        outliers = min(OUTLIER_ROWS, OUTLIER_OPERATIONS // (features * self.problem.outputs))
        return Preparation(
            self._centre,
            self._scale,
            self.basis,
            self._class_factors,
            self._class_rates(size),
            column_rates,
            outlier_limits=np.where(self.wild, WILD_REACH * self.spreads, np.inf)[:-1],
            outliers_per_shard=max(4, outliers // self._shards),
        )

    def _class_rates(self, sample_rows: int) -> Floats:
        classes = len(self.class_shares)
        if self.rows <= sample_rows:
            return np.full(classes, 1e30)
        # A quarter of the sample is shared equally among the classes, however rare.
        rarity = 1 / (classes * np.maximum(self.class_shares, 1e-30))
        return np.asarray(sample_rows / self.rows * (0.75 + 0.25 * rarity))

    def penalty(self, parameters: Floats, pull: Floats | None = None) -> float:
        """`pull` is the L2 term's gradient, if that is at hand."""
        ridge = 0.5 * np.vdot(self.l2 * parameters if pull is None else pull, parameters)
        return float(ridge + (np.sum(self.l1 * np.abs(parameters)) if self.has_l1 else 0))

    def slope(
        self, parameters: Floats, gradient: Floats, columns: slice | Columns = slice(None)
    ) -> Floats:
        """The gradient of the whole objective, L1 term included. The arrays have these columns."""
        if not self.has_l1:
            return gradient
        l1 = self.l1[columns]
        at_zero = np.sign(gradient) * np.maximum(np.abs(gradient) - l1, 0)
        return np.where(parameters == 0, at_zero, gradient + l1 * np.sign(parameters))

    def for_device(self, parameters: Floats) -> Floats:
        if self.problem.row_type == "float32":
            return self.basis.of_parameters(parameters)
        return self._for_stored_rows(parameters)

    def from_sums(
        self, parameters: Floats, loss: float, gradient: Floats, outliers: Rows | None = None
    ) -> tuple[float, Floats]:
        """The objective, and the gradient of all but its L1 term, from the devices' sums.

        It may write into `gradient`.
        """
        if outliers is not None and len(outliers.labels):
            in_basis, link = self.basis.of_parameters(parameters), self.problem.link
            own = reference.loss_and_gradient(outliers, in_basis, link)
            # The devices had zeros in their place, which meet only the intercepts.
            zeros = outliers._replace(values=np.empty((len(outliers.labels), 0)))
            stand_in = reference.loss_and_gradient(zeros, in_basis[:, -1:], link)
            loss, gradient = loss + own[0] - stand_in[0], gradient + own[1]
            gradient[:, -1:] -= stand_in[1]
        gradient *= 1 / self.rows
        gradient = self.basis.original_rows(gradient)
        if self.problem.row_type == "uint8":
            gradient[:, :-1] -= gradient[:, -1:] * self._centre
            gradient[:, :-1] /= self._scale
        if len(self.fixed):
            gradient[:, self.fixed] = 0
        pull = self.l2 * parameters
        gradient += pull
        return loss / self.rows + self.penalty(parameters, pull), gradient

    def to_given_units(self, parameters: Floats) -> Floats:
        """Parameters for the features as the user gave them, after `divide_by`."""
        given = self._for_stored_rows(parameters)
        given[:, :-1] *= self._divide_by
        return given

    def from_given_units(self, given: Floats) -> Floats:
        factors, offsets = self._given_columns
        parameters = given * factors
        parameters[:, -1] += np.einsum("kj,j->k", given, offsets)
        return parameters

    def gradient_in_given_units(self, gradient: Floats) -> Floats:
        factors, offsets = self._given_columns
        given = gradient * factors
        given += gradient[:, -1:] * (offsets * self.varies)
        return given

    @functools.cached_property
    def _given_columns(self) -> tuple[Floats, Floats]:
        """A given column is a standardised one times a factor, plus an offset."""
        factors = np.append(self._scale / self._divide_by, 1) * self.varies
        return factors, np.append(self._centre / self._divide_by, 0)

    def _for_stored_rows(self, parameters: Floats) -> Floats:
        stored: Floats = parameters / np.append(self._scale, 1)
        stored[:, -1] -= stored[:, :-1] @ self._centre
        return stored

    def _refuse_extreme_columns(self, manifest: Manifest) -> None:
        too_wide = self.spreads[:-1] < 1 / MAX_SCALE_TO_SPREAD
        for column in np.flatnonzero(too_wide | (self._reach > MAX_STANDARDISED_VALUE)):
            statistics = manifest.statistics
            feature = int(column if self.used is None else self.used[column])
            raise InputError(
                f"The column '{manifest.schema.feature_names[feature]}' runs from "
                f"{statistics.minimum[column]:g} to {statistics.maximum[column]:g}, but most "
                f"values differ by about {statistics.spread[column]:g}: too wide a range to fit. "
                "If the extremes stand for missing values, impute or drop them. "
                f"Name them in {setting('missing_markers')} for that."
            )


def median_and_deviation(manifest: Manifest) -> tuple[Floats, Floats]:
    """Of the rows that count. The stored median ignores weights, so rows of weight 0 can set it."""
    statistics = manifest.statistics
    if not manifest.weighted:
        return statistics.median, statistics.weighted_std
    mean, deviation = statistics.weighted_mean, statistics.weighted_std
    deviation = np.where(deviation > ROUNDING_OF_A_MEAN * np.abs(mean), deviation, 0)
    # A median lies within one standard deviation of its mean.
    return np.clip(statistics.median, mean - deviation, mean + deviation), deviation


def problem_of(
    manifest: Manifest,
    settings: TrainSettings,
    largest_factor: float,
    is_bytes: bool,
    sparse: SparseShape | None = None,
) -> Problem:
    outputs, link = outputs_and_link(len(manifest.schema.classes), settings.loss)
    features = manifest.used_count
    if features * outputs > MAX_COEFFICIENTS:
        raise InputError(
            f"{features:,} features x {outputs:,} classes is past the limit of "
            f"{MAX_COEFFICIENTS:,} coefficients. Check the label column, or use fewer features."
        )
    return Problem(
        features=features,
        outputs=outputs,
        link=link,
        row_type="uint8" if is_bytes else "float32",
        gradient_bound=manifest.rows * largest_factor * (255 if is_bytes else 1),
        weighted=manifest.weighted or settings.class_weight is not None,
        sparse=sparse,
    )
