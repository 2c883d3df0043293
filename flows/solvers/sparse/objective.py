"""The objective on the used features of a sparse dataset.

The dense part is standardised as dense rows are. A sparse column is only divided by a power of two
that bounds it, which leaves ones as they are. Its mean is the preconditioner's affair.
"""

import functools
from typing import TYPE_CHECKING

import numpy as np

from gatewright.flows.options.training import TrainSettings
from gatewright.flows.solvers.objective import (
    SAMPLE_ROWS,
    WILD_REACH,
    Objective,
    median_and_deviation,
    problem_of,
)
from gatewright.flows.solvers.sparse.vectors import inner, over_columns
from gatewright.kernels.logistic.basis import Basis, Columns
from gatewright.kernels.logistic.problem import Floats, Rows, SparseShape
from gatewright.storage.stretches import over_stretches
from gatewright.storage.tables.manifest import Manifest

if TYPE_CHECKING:
    from gatewright.kernels.logistic.sparse_preparation import SparsePreparation

SAMPLE_NONZEROS = 1 << 21
FEWEST_SAMPLE_ROWS = 256


def objective_of(manifest: Manifest, settings: TrainSettings) -> Objective:
    if manifest.is_sparse:
        return SparseObjective(manifest, settings)
    return Objective(manifest, settings, Basis())


class SparseObjective(Objective):
    used: Columns

    def __init__(self, manifest: Manifest, settings: TrainSettings) -> None:
        self.rows, self.total_weight, self.basis = manifest.rows, manifest.total_weight, Basis()
        self.used, self._divide_by = manifest.used_features, manifest.schema.divide_by
        self.dense_columns = dense = np.searchsorted(self.used, manifest.dense_features)
        self.nonzeros = manifest.nonzeros + self.rows * len(dense)
        self.sample_rows = int(
            np.clip(
                SAMPLE_NONZEROS * self.rows // max(self.nonzeros, 1),
                FEWEST_SAMPLE_ROWS,
                SAMPLE_ROWS,
            )
        )

        self._measure_columns(manifest, settings)
        self._refuse_extreme_columns(manifest)

        self.largest_class_factor = self._weigh_classes(manifest, settings)
        shape = SparseShape(len(dense), manifest.nonzeros / self.rows)
        self.problem = problem_of(manifest, settings, self.largest_class_factor, False, shape)
        self._penalise(*settings.fixed_penalty)

    def _measure_columns(self, manifest: Manifest, settings: TrainSettings) -> None:
        statistics, has_intercept = manifest.statistics, settings.fit_intercept
        dense, width, counts = self.dense_columns, len(self.used), statistics.nonzeros
        assert counts is not None
        median, deviation = median_and_deviation(manifest)
        self._centre, self._scale, self._reach = (np.zeros(width) for _ in range(3))
        self.varies = np.full(width + 1, has_intercept)
        self.means, self.penalty_units, self.mean_squares, self.spreads, self.fills = (
            np.zeros(width + 1) for _ in range(5)
        )
        """`fills` is about what share of the weight has a value in each column."""

        def measure(at: slice | Columns) -> None:
            """As a sparse column, unless these are the dense ones."""
            high, low = statistics.maximum[at], statistics.minimum[at]
            mean, std = statistics.weighted_mean[at], deviation[at]
            if at is dense:
                self._centre[at] = centre = median[at] * has_intercept
                high, low, mean = high - centre, low - centre, mean - centre
            self.varies[at] = varies = std > 0 if has_intercept else (std > 0) | (mean != 0)
            size = reach = np.maximum(high, -low)
            if at is dense:
                size = np.where(varies, np.hypot(std, mean), np.maximum(reach, 1))
            self._scale[at] = scale = np.exp2(np.ceil(np.log2(np.where(size == 0, 1, size))))
            self._reach[at], self.means[at] = reach / scale, mean / scale
            self.mean_squares[at] = squares = (std / scale) ** 2 + self.means[at] ** 2
            is_raw = settings.penalize == "raw"
            penalised = self._divide_by if is_raw else statistics.weighted_std[at]
            self.penalty_units[at] = np.minimum(penalised / scale, 1e100)
            if at is dense:
                self.spreads[at] = np.hypot(statistics.spread[at], median[at] - centre) / scale
                return
            plain = squares
            if manifest.weighted:
                plain = (statistics.mean[at] / scale) ** 2 + (statistics.std[at] / scale) ** 2
            of_values = plain * self.rows / np.maximum(counts[at], 1)
            np.sqrt(of_values, out=self.spreads[at])
            np.minimum(squares / of_values, 1, out=self.fills[at])

        with np.errstate(invalid="ignore", divide="ignore"):  # of columns that stay fixed
            over_stretches(measure, width)
        measure(dense)
        self.fixed = np.flatnonzero(~self.varies)
        plain = np.append(self.fixed, width)
        self.means[plain], self.mean_squares[plain], self.spreads[plain] = 0, 1, 1
        self.fills[plain] = self.fills[dense] = 1
        is_wild = self.varies[dense] & (self._reach[dense] > WILD_REACH * self.spreads[dense])
        self.wild_columns: Columns = dense[is_wild]

    def _penalise(self, l2: float, l1: float) -> None:
        self.l2, self.l1 = np.zeros(len(self.varies)), np.zeros(len(self.varies))
        self.has_l1, self.has_l2, self.is_penalised = l1 > 0, l2 > 0, bool(l1 or l2)

        def fill(part: slice) -> None:
            if l2:
                np.multiply(l2, self.penalty_units[part] ** 2, out=self.l2[part])
            if l1:
                np.multiply(l1, self.penalty_units[part], out=self.l1[part])

        over_stretches(fill, len(self.varies))

    @functools.cached_property
    def preparation(self) -> "SparsePreparation":
        from gatewright.kernels.logistic.sparse_preparation import SparsePreparation

        # The few rows with huge values make most of a wild column's curvature.
        wild, rates = self.wild_columns, np.zeros(len(self.dense_columns))
        expected = self.sample_rows / max(len(wild), 1) / self.rows
        rates[self.dense_columns.searchsorted(wild)] = expected / self.mean_squares[wild]
        return SparsePreparation(
            self._centre,
            self._scale,
            self._class_factors,
            self._class_rates(self.sample_rows),
            column_rates=rates,
            used=self.used,
            dense_columns=self.dense_columns,
        )

    def for_device(self, parameters: Floats) -> Floats:
        """One class's huge coefficient on a wild column makes all the others huge, since they sum
        to 0. A shift of all classes changes no probability, and gives float32 its digits back."""
        if not len(shifted := self._shifted_columns):
            return parameters
        own, parameters = parameters[:, shifted], parameters.copy()
        parameters[:, shifted] -= np.quantile(
            own, 0.5, axis=0, weights=self.class_shares, method="inverted_cdf"
        )
        return parameters

    @property
    def _shifted_columns(self) -> Columns:
        if self.problem.link != "softmax" or not len(self.wild_columns):
            return np.arange(0)
        return np.append(self.wild_columns, len(self.used))

    def from_sums(
        self, parameters: Floats, loss: float, gradient: Floats, outliers: Rows | None = None
    ) -> tuple[float, Floats]:
        """`gradient` may be a device's fixed-point sums. Sparse rows have no outliers."""
        is_fixed_point = gradient.dtype == np.int64
        factor = 1 / self.rows / (self.problem.fixed_point_scale if is_fixed_point else 1)
        # The loss is level along that shift, and a long one would magnify the rounding.
        shifted = self._shifted_columns
        rounding = np.outer(self.class_shares, gradient[:, shifted].sum(axis=0) * factor)
        result = np.empty(gradient.shape) if is_fixed_point else gradient

        def penalty(part: slice) -> float:
            own, value = parameters[:, part], 0.0
            slopes = np.multiply(gradient[:, part], factor, out=result[:, part])
            if self.has_l2:
                pull = self.l2[part] * own
                slopes += pull
                value += inner(pull, own) / 2
            if self.has_l1:
                value += float(np.einsum("kj,j->", np.abs(own), self.l1[part]))
            return value

        value = loss / self.rows + sum(over_columns(penalty, parameters))
        if len(shifted):
            result[:, shifted] -= rounding
        result[:, self.fixed] = 0
        return value, result
