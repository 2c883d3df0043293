"""Arithmetic on arrays of a wide model's shape, by stretches of columns on all cores.

It leaves BLAS out: NumPy's and SciPy's calls of it keep the interpreter's lock, or copy a stretch.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from gatewright.flows.solvers.blas import Matrix
from gatewright.storage.stretches import over_stretches

Result = TypeVar("Result")
Terms = Sequence[tuple[float, Matrix]]
"""Arrays, each with its factor."""


def over_columns(work: Callable[[slice], Result], like: Matrix) -> list[Result]:
    return over_stretches(work, like.shape[1], len(like))


def inner(first: Matrix, second: Matrix) -> float:
    return float(np.einsum("kj,kj->k", first, second).sum(dtype=float))


def inners(vectors: Sequence[Matrix], other: Matrix, part: slice) -> list[float]:
    return [inner(vector[:, part], other[:, part]) for vector in vectors]


def add_terms(total: Matrix, terms: Terms, part: slice) -> None:
    """`total` has only the stretch's columns."""
    scaled = np.empty_like(total)
    for factor, vector in terms:
        total += np.multiply(vector[:, part], float(factor), out=scaled)
