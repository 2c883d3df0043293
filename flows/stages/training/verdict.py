"""What is asked of the training rows after a fit, while the workers still hold them."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, Protocol

import numpy as np

from gatewright.flows.solvers.blas import on_threads
from gatewright.flows.solvers.objective import Objective
from gatewright.flows.solvers.state import State
from gatewright.flows.stages.prediction.evaluation import Evaluation, evaluation_of
from gatewright.flows.stages.training.plan import FitPlan
from gatewright.kernels.logistic.information import (
    Information,
    free_outputs,
    inverse_of,
    shard_information,
)
from gatewright.kernels.logistic.problem import Floats
from gatewright.kernels.logistic.ranking import usual_bytes
from gatewright.kernels.logistic.surveys import Answer, StoredShard
from gatewright.kernels.logistic.tally import Tally, shard_loss, tally_shard
from gatewright.storage.linear_model import LinearModel
from gatewright.storage.standard_errors import MAX_UNKNOWNS, NoStandardErrors, StandardErrors

# From a converged fit, Newton's method takes two. Where no optimum exists, its steps do not shrink.
MOST_NEWTON_STEPS = 8
NEGLIGIBLE_STEP = 1e-6
# Threads merge the rankings of so many scores, a class each, in batches of this size.
SCORES_FOR_THREADS, GATHERED_BYTES = 1 << 22, 1 << 27


class LoadedRows(Protocol):
    def survey_in_turns(
        self, question: Callable[[StoredShard], Answer], answer_bytes: int
    ) -> Iterator[Answer]: ...


@dataclass(frozen=True)
class Verdict:
    model: LinearModel
    objective: float
    evaluation: Evaluation | None
    """On the training rows, if it was asked for."""
    standard_errors: StandardErrors | NoStandardErrors


class _Estimate(NamedTuple):
    point: Floats
    value: float
    errors: StandardErrors | NoStandardErrors


def judge(
    rows: LoadedRows, plan: FitPlan, objective: Objective, state: State, *, measure: bool
) -> Verdict:
    """Without `measure`, there are no metrics or standard errors, and usually no pass."""
    estimate = (
        _estimate(rows, plan, objective, state) if measure else NoStandardErrors("not recorded")
    )
    if isinstance(estimate, NoStandardErrors):
        estimate = _Estimate(state.point, state.value, estimate)
    (point, value, errors), evaluation = estimate, None
    model = plan.model(point)
    if math.isnan(value):  # some device gave no loss
        of_shard = functools.partial(shard_loss, model.scorer, model.link)
        loss = sum(rows.survey_in_turns(of_shard, 8))
        value = loss / objective.rows + objective.penalty(point)
    if measure:
        tally = Tally()
        question = functools.partial(tally_shard, model.scorer, model.link, model.threshold)
        size = usual_bytes(plan.dataset.manifest.shards[0].rows, model.outputs)
        parts = rows.survey_in_turns(question, size)
        each: Any = on_threads if objective.rows * model.outputs >= SCORES_FOR_THREADS else map
        while some := list(islice(parts, max(1, GATHERED_BYTES // size))):
            tally.add(*some, each=each)
        evaluation = evaluation_of(tally, model.schema.classes, each)
    return Verdict(model, value, evaluation, errors)


def _estimate(
    rows: LoadedRows, plan: FitPlan, objective: Objective, state: State
) -> _Estimate | NoStandardErrors:
    """The parameters and their standard errors.

    The tolerance is on the mean loss, so with a million rows it can leave a coefficient a tenth of
    a standard error out. Newton's method costs nothing more than the information, and ends that.
    """
    if obstacle := _obstacle(plan, objective, state):
        return obstacle
    link, columns = objective.problem.link, np.flatnonzero(objective.varies)
    parameters = objective.basis.of_parameters(state.point).copy()
    if link == "softmax":
        parameters -= parameters[0].copy()
    free = parameters[free_outputs(link)]
    for taken in range(MOST_NEWTON_STEPS):
        question = functools.partial(
            shard_information, objective.preparation, parameters, link, columns
        )
        parts = rows.survey_in_turns(question, 8 * free[:, columns].size ** 2)
        matrix, gradient, loss = functools.reduce(Information.plus, parts)
        if not np.isfinite(matrix).all():
            break
        root, undetermined = inverse_of(matrix)
        if len(undetermined) and taken:
            break
        if len(undetermined):
            blamed = np.unique(columns[undetermined % len(columns)])
            return NoStandardErrors(
                "collinear", _names(plan, blamed[blamed < objective.problem.features])
            )
        step = (root.T @ (root @ gradient)).reshape(len(free), -1)
        free[:, columns] -= step
        if np.all(np.abs(step) <= NEGLIGIBLE_STEP * (1 + np.abs(free[:, columns]))):
            if link == "softmax":
                parameters -= parameters.mean(axis=0)
            errors = _standard_errors(objective, root, plan.dataset.manifest.weighted)
            point = objective.basis.original_parameters(parameters)
            return _Estimate(point, loss / objective.total_weight, errors)
    return NoStandardErrors("not converged")


def _obstacle(plan: FitPlan, objective: Objective, state: State) -> NoStandardErrors | None:
    problem = objective.problem
    outputs = len(range(problem.outputs)[free_outputs(problem.link)])
    # First what no setting can mend, so that no advice leads to another refusal.
    if outputs * np.count_nonzero(objective.varies) > MAX_UNKNOWNS:
        return NoStandardErrors("size")
    if objective.is_penalised:
        return NoStandardErrors("penalty")
    if plan.settings.class_weight is not None:
        return NoStandardErrors("balanced")
    if state.stop == "separation" or not objective.class_shares.all():
        names = plan.dataset.schema.feature_names
        return NoStandardErrors("separation", [names[at] for at in state.separating_columns])
    if not objective.varies.any():
        return NoStandardErrors("collinear", _names(plan, range(problem.features)))
    return None if state.converged else NoStandardErrors("not converged")


def _names(plan: FitPlan, columns: Iterable[int]) -> list[str]:
    names, used = plan.dataset.schema.feature_names, plan.dataset.manifest.used_features
    return [names[int(used[column])] for column in columns]


def _standard_errors(objective: Objective, root: Floats, weighted: bool) -> StandardErrors:
    """Each row of the root changes units as parameters do."""
    (outputs, width), varies = objective.problem.shape, objective.varies
    columns, link = np.flatnonzero(varies), objective.problem.link
    moves = np.zeros((len(columns), width))
    moves[np.arange(len(columns)), columns] = 1
    in_given_units = objective.to_given_units(objective.basis.original_parameters(moves))
    given = np.zeros((len(root), outputs, len(columns)))
    changed = root.reshape(-1, len(columns)) @ in_given_units[:, columns]
    given[:, free_outputs(link)] = changed.reshape(len(root), -1, len(columns))

    def lengths(roots: Floats) -> list[list[float | None]]:
        errors = np.full((roots.shape[1], width), None)
        errors[:, columns] = np.hypot.reduce(roots, axis=0, initial=0)
        return list(errors.tolist())

    if link != "softmax":
        return StandardErrors(lengths(given), None, weighted)
    centred = given - given.mean(axis=1, keepdims=True)
    return StandardErrors(lengths(centred), lengths(given[:, 1:]), weighted)
