"""From stored rows to the rows that a device holds, and to the few that the reducer keeps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from gatewright.kernels.logistic.basis import Basis
from gatewright.kernels.logistic.folds import classes_of
from gatewright.kernels.logistic.problem import Floats, Rows
from gatewright.kernels.logistic.scaling import VALUES_PER_STEP, Scaling, UnscaledRows
from gatewright.kernels.logistic.sparse_rows import SparseRows

# A tile of sparse rows takes longer to cut out, so it is larger.
NONZEROS_PER_STEP = 1 << 18


class Sample(NamedTuple):
    """The reducer's share of a shard, with its values as they are stored."""

    drawn: Rows
    """Rows that stand for the shard's curvature."""
    chances: Floats
    """The chance that each had of being drawn."""
    outliers: Rows
    """For float64: with a value of 1e9, float32 cannot tell two classes' logits apart. The device
    has zeros in place of their values, so it needs no row weights to leave them out."""


class Prepared(NamedTuple):
    rows: Rows
    outlier_positions: npt.NDArray[np.intp]
    stored: Any


@dataclass(frozen=True)
class Preparation:
    """Depends on the dataset and the settings alone, so any worker prepares a shard alike.

    Stored rows are arrays here, and `SparseRows` in a `SparsePreparation`.
    """

    centre: Floats
    scale: Floats
    basis: Basis
    class_factors: Floats
    """Multiplies a row's stored weight, by class, so that the mean weight is 1."""
    class_rates: Floats
    """A row's chance of being drawn is its weight times the rate of its class ..."""
    column_rates: Floats
    """... plus the largest of its squared standardised values times their column's rate."""
    outlier_limits: Floats
    """A standardised value beyond its column's limit, if that is finite, makes an outlier."""
    outliers_per_shard: int

    def prepare(
        self,
        stored: Any,
        labels: npt.NDArray[np.int32],
        weights: Floats | None,
        *,
        device_scales: bool = False,
        copy: object = None,
    ) -> Prepared:
        """`copy` is the device's own copy of the stored rows."""
        values: Any
        if not device_scales or self.basis:
            values = stored if self.keeps_bytes(stored) else self.rounded(stored)
        elif self.keeps_bytes(stored):
            values = UnscaledRows(stored, self._no_scaling, dtype=stored.dtype, copy=copy)
        else:
            values = UnscaledRows(stored, self._scaling, copy=copy)
        excess = self._excess(values)
        beyond = np.flatnonzero(excess > 1)
        positions = beyond[np.argsort(-excess[beyond], kind="stable")[: self.outliers_per_shard]]
        if len(positions):
            self._clear(values, positions)
        factors = None
        if weights is not None or np.any(self.class_factors != 1):
            factors = self.class_factors[labels] * (1 if weights is None else weights)
        rows = Rows(values, labels, None if factors is None else factors.astype(np.float32))
        return Prepared(rows, positions, stored)

    def keeps_bytes(self, stored: Any) -> bool:
        """Bytes stay bytes: the reducer folds their centre and scale into the parameters."""
        return isinstance(stored, np.ndarray) and stored.dtype == np.uint8 and not self.basis

    def sample(self, shard: Prepared, seed: int) -> Sample:
        values, labels, weights = shard.rows
        chances = self.class_rates.take(classes_of(labels))
        if weights is None:
            weights = np.broadcast_to(np.float32(1), len(labels))
        else:
            chances = _stretched(weights * chances, chances.min())
        if len(self._telling):
            chances += weights * self._leverage(values)
        outliers = shard.outlier_positions
        chances[outliers] = 0
        draws = 0.0 if chances.min() >= 1 else np.random.default_rng(seed).random(len(chances))
        drawn = np.flatnonzero(draws < chances)
        return Sample(
            Rows(_chosen(shard.stored, drawn), labels[drawn], weights[drawn]),
            np.minimum(1, chances[drawn]),
            Rows(_chosen(shard.stored, outliers), labels[outliers], weights[outliers]),
        )

    def exact(self, stored: Any) -> Floats:
        """The device's columns in float64, and a last one of ones."""
        rows = np.empty((len(stored), len(self.centre) + 1))
        rows[:, :-1], rows[:, -1] = stored, 1
        rows -= np.append(self.centre, 0)
        rows *= np.append(self._reciprocals, 1)
        rows = self.basis.of_rows(rows)
        for step in self.basis.steps:
            rows[:, step.columns[step.reach == 0]] = 0
        return rows

    def rounded(self, stored: Any) -> Any:
        """The device's columns in float32."""
        if not self.basis:
            return self._scaling.rounded(stored)
        result = np.empty(stored.shape, np.float32)
        for tile in tiles(stored):
            result[tile] = self.exact(stored[tile])[:, :-1]
        return result

    def magnitudes(self, stored: Any) -> Floats:
        """The size of the terms behind each of the `exact` values."""
        sizes = np.ones((len(stored), len(self.centre) + 1))
        sizes[:, :-1] = (np.abs(stored) + np.abs(self.centre)) / self.scale
        return self.basis.magnitudes(sizes)

    @property
    def reads_all_rows(self) -> bool:
        """Even where a device scales them."""
        return bool(self.basis or len(self._wild) or len(self._telling))

    @cached_property
    def _wild(self) -> npt.NDArray[np.intp]:
        return np.flatnonzero(np.isfinite(self.outlier_limits))

    @cached_property
    def _telling(self) -> npt.NDArray[np.intp]:
        return np.flatnonzero(self.column_rates)

    @cached_property
    def _scaling(self) -> Scaling:
        return Scaling(self.centre, self._reciprocals)

    @cached_property
    def _no_scaling(self) -> Scaling:
        return Scaling.none(len(self.centre))

    @cached_property
    def _reciprocals(self) -> Floats:
        return 1 / self.scale  # exact: scales are powers of two

    def _leverage(self, values: Any) -> Floats:
        telling = self._telling
        columns = values.take(telling, axis=1).astype(np.float32, copy=False)
        if values.dtype == np.uint8:
            columns -= self.centre[telling].astype(np.float32)
            columns /= self.scale[telling].astype(np.float32)
        columns *= np.sqrt(self.column_rates[telling]).astype(np.float32)
        leverage: Floats = np.abs(columns).max(axis=1, initial=0).astype(float) ** 2
        return leverage

    def _excess(self, values: Any) -> Floats:
        """For each row, the largest ratio of a value to its column's limit."""
        if not len(wild := self._wild):
            return np.zeros(values.shape[0])
        ratios: Floats = np.abs(values.take(wild, axis=1)) / self.outlier_limits[wild]
        return np.asarray(ratios.max(axis=1, initial=0))

    def _clear(self, values: Any, rows: npt.NDArray[np.intp]) -> None:
        if isinstance(values, UnscaledRows):
            values.cleared.extend(rows.tolist())
        else:
            values[rows] = 0


def _chosen(stored: Any, rows: npt.NDArray[np.intp]) -> Any:
    """In C order, whatever that of the caller's array: the order of later sums follows it."""
    return np.ascontiguousarray(stored[rows]) if isinstance(stored, np.ndarray) else stored[rows]


def _stretched(chances: Floats, usual: float) -> Floats:
    """A few heavy rows would take every chance, and can be drawn only once. The next heaviest get
    what they cannot use, until about as many rows are drawn as would be without weights."""
    wanted = min(1.0, usual) * np.count_nonzero(chances)
    while (expected := np.minimum(chances, 1).sum()) < 0.75 * wanted:
        chances = np.minimum(chances, 1) * (wanted / expected)
    return chances


def tiles(rows: npt.NDArray[Any] | SparseRows) -> Iterator[slice]:
    if isinstance(rows, SparseRows):
        before = rows.sparse.indptr[:-1] + np.arange(len(rows)) * (rows.dense.shape[1] + 1)
        starts = np.flatnonzero(np.diff(before // NONZEROS_PER_STEP, prepend=-1)).tolist()
        return map(slice, starts, [*starts[1:], len(rows)])
    step = max(1, VALUES_PER_STEP // max(1, rows.shape[1]))
    return (slice(start, start + step) for start in range(0, len(rows), step))


def joined(samples: Sequence[Sample]) -> Sample:
    def join(parts: Sequence[Rows]) -> Rows:
        values, labels, weights = zip(*parts, strict=True)
        stack: Any = SparseRows.joined if isinstance(values[0], SparseRows) else np.concatenate
        return Rows(stack(values), np.concatenate(labels), np.concatenate(weights))

    drawn, chances, outliers = zip(*samples, strict=True)
    return Sample(join(drawn), np.concatenate(chances), join(outliers))
