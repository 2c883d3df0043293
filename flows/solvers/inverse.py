"""The inverse of a positive definite matrix, in the form that is quickest to apply."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
from scipy.linalg import get_lapack_funcs

from gatewright.kernels.logistic.problem import Floats

Matrix = npt.NDArray[Any]

# A panel stays in cache from its product to that of its transpose.
PANEL_ROWS = 160


class Inverse:
    """The inverse of a matrix plus a diagonal, kept as panels of a triangular root.

    Rounding cannot make a product of a root with its transpose indefinite, and the panels take
    about half of the memory, and so of the time, that a full inverse would.
    """

    def __init__(self, matrix: Matrix, diagonal: Floats | float = 0.0) -> None:
        self._units: Floats = 1 / np.sqrt(matrix.diagonal().astype(float) + diagonal)
        units = self._units.astype(matrix.dtype)
        matrix *= units
        matrix *= units[:, None]
        factorise = get_lapack_funcs("potrf", [matrix])
        ridge = 100 * float(np.finfo(matrix.dtype).eps)
        failed = True
        while failed and ridge < 1e3:
            np.fill_diagonal(matrix, 1 + ridge)
            factor, failed = factorise(matrix.T, lower=True)
            ridge *= 30
        self._panels = list(_inverted_panels(factor))

    def times(self, rows: Floats) -> Floats:
        """Apply the inverse to each row."""
        scaled = (rows * self._units).astype(self._panels[0].dtype)
        result = np.zeros_like(scaled)
        for panel in self._panels:
            width = panel.shape[1]
            result[:, :width] += scaled[:, :width] @ panel.T @ panel
        return np.asarray(result * self._units)


def _inverted_panels(factor: Matrix) -> Iterator[Matrix]:
    """Of a lower triangle. Unlike LAPACK's own routine, these products let other threads run."""
    invert = get_lapack_funcs("trtri", [factor])
    root = np.zeros(factor.shape, factor.dtype)
    for start, end in itertools.pairwise([*range(0, len(factor), PANEL_ROWS), len(factor)]):
        corner = root[start:end, start:end] = invert(factor[start:end, start:end], lower=True)[0]
        root[start:end, :start] = -corner @ (factor[start:end, :start] @ root[:start, :start])
        yield root[start:end, :end].copy()
