"""The interface that every gradient engine offers, and the NumPy engine."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from gatewright.kernels.logistic import reference
from gatewright.kernels.logistic.exact_sums import Sums, add_block, zero_sums
from gatewright.kernels.logistic.problem import Floats, Problem, Rows


class GradientEngine(Protocol):
    """Holds rows on one device. The sums of a shard never depend on what else is loaded."""

    problem: Problem
    gives_loss: bool
    """False if the sums hold the gradient alone."""

    @property
    def configuration(self) -> str:
        """Names the kernel and its tiles. Equal configurations give equal bits."""

    def resident_bytes(self, rows: int) -> int:
        """The device memory that a shard of this many rows takes."""

    def load(self, row_counts: Sequence[int], shards: Iterable[Rows]) -> list[Any]:
        """Copy shards to the device, one at a time. They stay until the handles are dropped."""

    def sums(self, handles: Sequence[Any], parameters: Floats) -> Sums:
        """The exact sums of loss and gradient over the rows behind `handles`."""


class ReferenceEngine:
    """Float64 NumPy on the host."""

    BLOCK_ROWS = 512
    gives_loss = True
    configuration = f"reference BLOCK_ROWS={BLOCK_ROWS}"

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    def resident_bytes(self, rows: int) -> int:
        return rows * (self.problem.features * np.dtype(self.problem.row_type).itemsize + 8)

    def load(self, row_counts: Sequence[int], shards: Iterable[Rows]) -> list[Rows]:
        return list(shards)

    def sums(self, handles: Sequence[Rows], parameters: Floats) -> Sums:
        sums = zero_sums(self.problem)
        for values, labels, weights in handles:
            for start in range(0, len(labels), self.BLOCK_ROWS):
                part = slice(start, start + self.BLOCK_ROWS)
                block = Rows(values[part], labels[part], None if weights is None else weights[part])
                with np.errstate(all="ignore"):  # add_block counts what is not finite
                    result = reference.loss_and_gradient(block, parameters, self.problem.link)
                add_block(sums, self.problem, *result)
        return sums
