"""What a preconditioner computes from the sample of rows. `sample_products.cl` is a GPU's form.

Weights have a row for each output, and a column for each row of the sample.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gatewright.kernels.logistic.problem import Floats

Singles = NDArray[np.float32]

# Added to a diagonal of ones, in roundings. It grows for as long as a factorisation fails.
RIDGE_ROUNDINGS, RIDGE_GROWTH, LARGEST_RIDGE = 100, 30, 1e3
FIRST_RIDGE = RIDGE_ROUNDINGS * float(np.finfo(np.float32).eps)


class Matrices(NamedTuple):
    """values' diag(weights[k]) values + diag(floors[k]) + cross, for each output k or for all."""

    outputs: int
    weights: Singles
    floors: Floats
    cross: Singles | None = None
    """Symmetric, with a diagonal of zeros."""


class GramInverses(ABC):
    @abstractmethod
    def times(self, rows: Singles) -> Singles:
        """Apply each output's inverse to its row."""

    def recalled(self, rows: Singles) -> Singles | None:
        """What `times` would give, if that is known without any call on a device."""
        return None

    @property
    def local(self) -> "GramInverses | None":
        """The same inverses as this process's own device has them, if it does."""
        return self


class _WholeInverses(GramInverses):
    def __init__(self, stack: Floats) -> None:
        self._stack = stack

    def times(self, rows: Singles) -> Singles:
        return (self._stack @ rows[..., None])[..., 0].astype(np.float32)


class SampleProducts:
    """In NumPy. A device overrides each method."""

    def __init__(self, values: Singles) -> None:
        self.values = values

    def scores(self, parameters: Singles) -> Singles:
        """A row for each output."""
        return (self.values @ parameters.T).T

    def column_sums(self, weights: Singles, is_squared: bool) -> Singles:
        """Of the values, or of their squares."""
        return weights @ (np.square(self.values) if is_squared else self.values)

    def inverses(self, matrices: Matrices) -> GramInverses:
        units, diagonals = self.unit_diagonals(matrices)
        inverses = []
        for weights, unit, diagonal in zip(matrices.weights, units, diagonals, strict=True):
            scaled = self.values * unit
            matrix = scaled.T * weights @ scaled + np.diag(diagonal + FIRST_RIDGE)
            if matrices.cross is not None:
                matrix += matrices.cross * unit * unit[:, None]
            inverses.append(np.linalg.inv(matrix) * unit * unit[:, None])
        return _WholeInverses(np.array(inverses))

    def unit_diagonals(self, matrices: Matrices) -> tuple[Floats, Floats]:
        """Factors on the columns that make each diagonal 1, and the floors' share of it."""
        squares, floors = self.column_sums(matrices.weights, True).astype(float), matrices.floors
        return 1 / np.sqrt(squares + floors), 1 / (1 + squares / floors)
