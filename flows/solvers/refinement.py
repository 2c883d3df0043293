"""Iterative refinement, for devices that hold rows in less than float32's precision.

Their minimum is that of the rounded rows. So wherever a solver stops, the workers compute the
gradient once in float64, and it must pass the same test. If it does not, the solver goes on with
the difference added to the devices' gradient, which moves their minimum to the true one.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Protocol

import numpy as np

from gatewright.flows.solvers.curvature import Curvature
from gatewright.flows.solvers.descent import NOISY_PRECISION_LIMIT
from gatewright.flows.solvers.objective import Objective
from gatewright.flows.solvers.preconditioner import Preconditioner, choose_working_set
from gatewright.flows.solvers.state import State, dot
from gatewright.flows.solvers.stopping import distance
from gatewright.kernels.logistic.problem import Floats
from gatewright.kernels.logistic.speculation import MomentumStep
from gatewright.kernels.logistic.surveys import Answer, StoredShard, loss_and_gradient

MOST_CORRECTIONS = 4
# A fit that ended above the tolerance stands if float64 finds it hardly further out.
SLACK = 1.1


class RoundedRows(Protocol):
    @property
    def is_rounded(self) -> bool:
        """Whether some device declares less precision than float32's."""

    def evaluate(
        self, parameters: Floats, step: MomentumStep | None = None
    ) -> tuple[float, Floats]:
        """The objective, or NaN if that is not known, and its smooth gradient."""

    def survey_in_turns(
        self, question: Callable[[StoredShard], Answer], answer_bytes: int
    ) -> Iterator[Answer]: ...


def corrected(
    rows: RoundedRows, state: State, parameters: Floats, step: MomentumStep | None = None
) -> tuple[float, Floats]:
    value, gradient = rows.evaluate(parameters, step)
    for correction in state.corrections:
        value, gradient = value + dot(correction, parameters), gradient + correction
    return value + state.value_correction, gradient


def refined(rows: RoundedRows, curvature: Curvature, tol: float, state: State) -> State:
    """A state that has stopped, as float64 judges it. Without a `stop`, it is to go on."""
    if not rows.is_rounded:
        if state.is_rounded or state.corrections:  # it was resumed on finer devices
            return replace(state.reopened(), is_rounded=False, corrections=(), value_correction=0.0)
        return state
    point = state.point
    seen_value, seen = corrected(rows, state, point)
    value, gradient = _in_float64(rows, curvature.objective, point)
    fresh = Preconditioner(curvature, point, choose_working_set(curvature, point, gradient))
    seen_size, size = (distance(curvature, fresh, state, own) for own in (seen, gradient))
    claimed = {"tolerance": tol, "precision": NOISY_PRECISION_LIMIT}.get(state.stop, math.inf)
    if size <= max(tol, SLACK * min(seen_size, claimed)):
        return replace(state, value=value, stop=state.stop if state.converged else "rounding")
    correction = gradient - seen
    if len(state.corrections) == MOST_CORRECTIONS or not np.isfinite(correction).all():
        return replace(state, value=value, gradient_size=size, stop="rounding")
    return replace(
        state.reopened(),
        value=value,
        corrections=(*state.corrections, correction),
        value_correction=state.value_correction + value - seen_value - dot(correction, point),
    )


def _in_float64(rows: RoundedRows, objective: Objective, point: Floats) -> tuple[float, Floats]:
    given = objective.preparation, objective.for_device(point), objective.problem.link
    loss, gradient = 0.0, np.zeros(point.shape)
    for part in rows.survey_in_turns(functools.partial(loss_and_gradient, *given), point.nbytes):
        loss, gradient = loss + part[0], gradient + part[1]
    return objective.from_sums(point, loss, gradient)
