"""Proximal Newton steps: the minimum of the L1 term plus a quadratic model of all the rest.

Cutting a dense step off at 0 would ruin it on correlated columns, where one coefficient's move
makes up for another's. Here the others make up for the coefficient that stops.
"""

import numpy as np
import numpy.typing as npt

from gatewright.flows.solvers.lasso import Indices, Quadratic
from gatewright.flows.solvers.objective import Objective
from gatewright.kernels.logistic.problem import Floats


class Proximal:
    """The Hessian as diagonal blocks, each with its places among the flattened parameters.

    A parameter in no block stays where it is.
    """

    def __init__(self, objective: Objective, blocks: list[tuple[Indices, Quadratic]]) -> None:
        self._blocks = blocks
        self._l1 = np.broadcast_to(objective.l1, objective.problem.shape)

    def target(self, origin: Floats, gradient: Floats, step: float = 1.0) -> Floats:
        """The minimum, under a Hessian divided by `step`."""
        result = origin.copy()
        for places, block in self._blocks:
            result.flat[places] = block.minimum(
                origin.flat[places], step * gradient.flat[places], step * self._l1.flat[places]
            )
        return result

    def times(self, vector: Floats) -> Floats:
        result = np.zeros(vector.shape)
        for places, block in self._blocks:
            result.flat[places] = block.times(vector.flat[places])
        return result

    def solve(self, vector: Floats, free: npt.NDArray[np.bool_]) -> Floats:
        result = np.zeros(vector.shape)
        for places, block in self._blocks:
            result.flat[places] = block.solve(vector.flat[places], free.flat[places])
        return result
