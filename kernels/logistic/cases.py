"""Seeded problems with heavy tails, for qualifying a kernel: uniform noise is too forgiving."""

from typing import Literal

import numpy as np

from gatewright.kernels.logistic.problem import Floats, Link, Problem, Rows


def hard_case(
    rows: int,
    features: int,
    outputs: int,
    link: Link,
    row_type: Literal["float32", "uint8"],
    *,
    weighted: bool = True,
) -> tuple[Problem, Rows, Floats]:
    """A problem, its rows, and parameters that give scores of a few units."""
    random = np.random.default_rng(rows + features + outputs)
    size = (rows, features)
    drawn = random.integers(0, 256, size) if row_type == "uint8" else random.standard_t(3, size)
    drawn = drawn.clip(-2000, 2000)  # so that the rows are moderate
    labels = random.integers(0, max(2, outputs), rows, np.int32)
    weights = random.uniform(0, 2, rows).astype(np.float32) if weighted else None
    parameters = random.normal(size=(outputs, features + 1))
    parameters[:, :-1] *= 2 / np.sqrt(features * max(1.0, float(np.mean(np.square(drawn)))))
    bound = 2.0 * max(rows, float(np.abs(drawn).sum(axis=0).max()))
    problem = Problem(features, outputs, link, row_type, bound, weighted, is_moderate=not weighted)
    return problem, Rows(drawn.astype(row_type), labels, weights), parameters
