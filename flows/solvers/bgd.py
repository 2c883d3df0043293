"""Batch gradient descent with a fixed step and momentum, on the features as they were given:

velocity   = momentum * velocity + learning_rate * mean gradient
parameters = parameters - velocity
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from gatewright.flows.options.training import TrainSettings
from gatewright.flows.solvers.curvature import Curvature
from gatewright.flows.solvers.objective import Objective
from gatewright.flows.solvers.preconditioner import Preconditioner
from gatewright.flows.solvers.state import State
from gatewright.flows.solvers.stopping import distance
from gatewright.kernels.logistic.problem import Floats
from gatewright.storage.errors import RunError
from gatewright.storage.wording import setting

ADVICE = (
    f"Use the default {setting('solver', 'momentum')}, which needs no tuning, or scale the "
    f"features. A lower {setting('learning_rate')} may help too."
)


class DivergedError(RunError):
    """The loss is no longer finite, so resuming is pointless."""


@dataclass
class BgdState(State):
    velocity: Floats | float = 0.0
    next_test: float = 0


class Bgd:
    def __init__(
        self,
        objective: Objective,
        settings: TrainSettings,
        is_done: Callable[[State, Floats], bool],
    ) -> None:
        """`is_done` is the full stopping test, given a state and the gradient at its point."""
        assert settings.learning_rate is not None
        assert settings.momentum is not None
        self._objective, self._is_done = objective, is_done
        self._tol = settings.tol
        self._learning_rate, self._momentum = settings.learning_rate, settings.momentum

    @classmethod
    def of(cls, curvature: Curvature, settings: TrainSettings) -> Self:
        def is_done(state: State, gradient: Floats) -> bool:
            fresh = Preconditioner(curvature, state.point)
            return distance(curvature, fresh, state, gradient) <= settings.tol

        return cls(curvature.objective, settings, is_done)

    def advance(self, state: BgdState, value: float, gradient: Floats) -> BgdState:
        objective = self._objective
        new = state.successor()
        slopes = np.abs(objective.basis.of_rows(gradient)).max(axis=0)
        new.gradient_size = float((slopes / objective.spreads).max())
        if math.isinf(value) or not np.isfinite(slopes).all():
            raise DivergedError(f"Training diverged at iteration {new.iteration}. {ADVICE}")
        new.point, new.value = state.trial, value
        # The full test is costly, so it waits until this plain one passes.
        may_be_done = self._tol > 0 and new.gradient_size <= self._tol
        if may_be_done and new.iteration >= new.next_test:
            new.next_test = 1.1 * new.iteration
            if self._is_done(new, gradient):
                new.stop = "tolerance"
        new.velocity = velocity = objective.gradient_in_given_units(gradient)
        velocity *= self._learning_rate
        velocity += self._momentum * state.velocity
        move = objective.from_given_units(velocity)
        new.trial = np.subtract(new.point, move, out=move)
        return new
