"""The inverse of a positive definite matrix, in the form that is quickest to apply."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from scipy.linalg import get_lapack_funcs

from gatewright.flows.solvers.blas import on_threads
from gatewright.kernels.logistic.problem import Floats
from gatewright.kernels.logistic.sample_products import (
    LARGEST_RIDGE,
    RIDGE_GROWTH,
    RIDGE_ROUNDINGS,
)

Matrix = npt.NDArray[Any]

# A panel stays in cache from its product to that of its transpose.
PANEL_ROWS = 160
# More threads than this queue for the interpreter, and fewer values are done before they wake.
STACKS = 4
THREADED_VALUES = 1 << 21


class Inverse:
    """The inverse of a matrix plus a diagonal, kept as panels of a triangular root.

    Rounding cannot make a product of a root with its transpose indefinite, and the panels take
    about half of the memory, and so of the time, that a full inverse would.
    """

    def __init__(self, matrix: Matrix, diagonal: Floats | float = 0.0) -> None:
        self.units: Floats = 1 / np.sqrt(matrix.diagonal().astype(float) + diagonal)
        units = self.units.astype(matrix.dtype)
        matrix *= units
        matrix *= units[:, None]
        factorise = get_lapack_funcs("potrf", [matrix])
        ridge = RIDGE_ROUNDINGS * float(np.finfo(matrix.dtype).eps)
        failed = True
        while failed and ridge < LARGEST_RIDGE:
            np.fill_diagonal(matrix, 1 + ridge)
            factor, failed = factorise(matrix.T, lower=True)
            ridge *= RIDGE_GROWTH
        self.panels = list(_inverted_panels(factor))

    def times(self, rows: Floats) -> Floats:
        """Apply the inverse to each row."""
        return _applied(rows, self.units, self.panels)


class Inverses:
    """Several of one size, in stacks: a thread applies a whole stack in a few calls."""

    def __init__(self, inverses: Sequence[Inverse]) -> None:
        values = len(inverses) * sum(panel.size for panel in inverses[0].panels)
        count = min(STACKS, len(inverses)) if values >= THREADED_VALUES else 1
        self._units, self._panels = [], []
        for members in np.array_split(np.array(inverses), count):
            self._units.append(np.stack([member.units[None] for member in members]))
            levels = zip(*(member.panels for member in members), strict=True)
            self._panels.append([np.stack(level) for level in levels])

    def times(self, rows: Floats) -> Floats:
        """Apply each inverse to its own row."""
        stacks = np.array_split(rows[:, None], len(self._units))
        given = zip(stacks, self._units, self._panels, strict=True)
        return np.concatenate(on_threads(lambda own: _applied(*own), given))[:, 0]


def _applied(rows: Floats, units: Floats, panels: list[Matrix]) -> Floats:
    scaled = (rows * units).astype(panels[0].dtype)
    result = np.zeros_like(scaled)
    for panel in panels:
        width = panel.shape[-1]
        result[..., :width] += scaled[..., :width] @ panel.mT @ panel
    return np.asarray(result * units)


def _inverted_panels(factor: Matrix) -> Iterator[Matrix]:
    """Of a lower triangle. Unlike LAPACK's own routine, these products let other threads run."""
    invert = get_lapack_funcs("trtri", [factor])
    root = np.zeros(factor.shape, factor.dtype)
    for start, end in itertools.pairwise([*range(0, len(factor), PANEL_ROWS), len(factor)]):
        corner = root[start:end, start:end] = invert(factor[start:end, start:end], lower=True)[0]
        root[start:end, :start] = -corner @ (factor[start:end, :start] @ root[:start, :start])
        yield root[start:end, :end].copy()
