"""Each column's mean, squares and range in float64. The rows alone fix the order of every sum.

A tile's rows are added one after another, and then the tiles are merged one after another.
`moments.cl` takes the same steps, so a device gives these very bits.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# A tile of this many float64 values stays in the cache while it is read several times.
TILE_VALUES = 2**16
# The kernel takes so many columns at a time, and no narrower rows.
LANES = 8


@dataclass(frozen=True)
class Moments:
    """Squares are summed about the mean, so that offsets such as Unix times cost no digits."""

    weight: float
    mean: Floats
    squares: Floats

    @classmethod
    def of(cls, rows: NDArray[Any], weights: Floats | None) -> Self:
        values = rows.astype(np.float64, order="C")
        total = len(values) if weights is None else float(weights.sum())
        mean = _column_sums(values, weights) / (total or 1.0)
        values -= mean
        return cls(total, mean, _column_sums(np.square(values, out=values), weights))

    def merged(self, other: "Moments") -> "Moments":
        if other.weight == 0:
            return self
        weight = self.weight + other.weight
        share = other.weight / weight
        step = other.mean - self.mean
        squares = self.squares + other.squares + step * step * (self.weight * share)
        return Moments(weight, self.mean + step * share, squares)


class Columns(NamedTuple):
    plain: Moments
    weighted: Moments
    minimum: Floats
    maximum: Floats


class Weighted(NamedTuple):
    rows: NDArray[Any]
    weights: Floats | None


class Measured(NamedTuple):
    columns: Columns
    copy: object = None
    """The device's own copy of the rows, if it has kept one."""


ColumnKernel = Callable[[Sequence[Weighted], np.dtype[Any], int], list[Measured]]
"""Measures one or more of the first shards, as values of this type. It may keep so many bytes."""


def tile_rows(width: int) -> int:
    return max(TILE_VALUES // max(width, 1), 32)


def tiles_of(rows: NDArray[Any]) -> list[slice]:
    step = tile_rows(rows.shape[1])
    return [slice(start, start + step) for start in range(0, len(rows), step)]


def measure_columns(rows: NDArray[Any], weights: Floats | None) -> Columns:
    def of_tile(tile: slice) -> Columns:
        own = rows[tile]
        plain = Moments.of(own, None)
        weighted = plain if weights is None else Moments.of(own, weights[tile])
        return Columns(plain, weighted, own.min(axis=0), own.max(axis=0))

    def merged(first: Columns, second: Columns) -> Columns:
        plain = first.plain.merged(second.plain)
        return Columns(
            plain,
            plain if weights is None else first.weighted.merged(second.weighted),
            np.minimum(first.minimum, second.minimum),
            np.maximum(first.maximum, second.maximum),
        )

    plain, weighted, minimum, maximum = reduce(merged, map(of_tile, tiles_of(rows)))
    return Columns(plain, weighted, minimum.astype(np.float64), maximum.astype(np.float64))


def _column_sums(values: Floats, weights: Floats | None) -> Floats:
    # BLAS orders a sum by its threads, and einsum fuses products on some processors only.
    sums: Floats = np.einsum("ij->j", values if weights is None else values * weights[:, None])
    return sums
