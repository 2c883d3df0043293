"""The driver's side of an iteration: the objective and its gradient, from the workers' sums."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from gatewright.accel.cluster.connection import Cluster
from gatewright.accel.engines import FLOAT32_BITS
from gatewright.accel.worker.gradient_task import FoldRule, GradientTask
from gatewright.flows.progress import Monitor
from gatewright.flows.solvers.blas import on_one_thread
from gatewright.flows.solvers.fold_fits import Evaluation
from gatewright.flows.solvers.objective import Objective
from gatewright.flows.stages.training.holders import Holders
from gatewright.kernels.logistic.exact_sums import decode, decode_folds, split_sums
from gatewright.kernels.logistic.folds import (
    chosen_rows,
    classes_of,
    folds_of,
    held_out_loss,
    held_out_losses,
)
from gatewright.kernels.logistic.preparation import Sample, joined
from gatewright.kernels.logistic.problem import Floats, Problem, Rows
from gatewright.kernels.logistic.speculation import MomentumStep
from gatewright.kernels.logistic.surveys import Answer, StoredShard
from gatewright.storage.runs import WorkerRecord
from gatewright.storage.tables.dataset import Dataset
from gatewright.storage.tables.in_memory import MemoryDataset
from gatewright.storage.tables.writing.cache import digest

# The driver holds about this much of the shards' answers at a time.
BYTES_PER_TURN = 1 << 28


class Folding(NamedTuple):
    """For a job whose passes serve several models."""

    folds: int
    penalties: int
    rule: FoldRule


@contextmanager
def open_reducer(
    cluster: Cluster,
    dataset: Dataset,
    objective: Objective,
    folding: Folding | None,
    tilings: dict[str, str],
    monitor: Monitor,
    keep: bool,
) -> Iterator["Reducer"]:
    """With `keep`, the rows stay on the devices for any later fit that prepares them alike."""
    problem, folds = objective.problem, None
    if folding is not None:
        problem, folds = problem.side_by_side(*folding[:2]), folding.rule
    form = (dataset.fingerprint, problem, objective.preparation, tilings)
    key = digest(*form, folds) if keep else None
    location = dataset if isinstance(dataset, MemoryDataset) else str(dataset.location)
    arguments = (location, *form, cluster.request.memory_bytes, keep, folds)
    with cluster.pool(GradientTask, *arguments, listener=monitor, key=key) as pool:
        holders = Holders(pool, dataset, location, problem, tilings, monitor)
        yield Reducer(holders, objective, problem)


class Reducer:
    def __init__(self, holders: Holders, objective: Objective, problem: Problem) -> None:
        self._holders, self._problem = holders, problem
        self.objective = objective
        """What `evaluate` gives. Its penalty may change while the rows are loaded."""

    def load(self) -> Sample:
        """Put the shards on the devices, and return their samples as one."""
        sample = joined(self._holders.load())
        values, labels, weights = sample.outliers
        exact = self.objective.preparation.exact(values)[:, :-1] if len(labels) else values
        self._outliers = Rows(exact, classes_of(labels), weights)
        self._outlier_folds = folds_of(labels)
        return sample

    def evaluate(
        self, parameters: Floats, step: MomentumStep | None = None
    ) -> tuple[float, Floats]:
        """The objective (NaN if a device gives no loss) and its smooth gradient."""
        objective = self.objective
        # A device's sums lack the outliers, so it could not guess the step.
        told = () if step is None or len(self._outliers.labels) else (step,)
        total, gives_loss = self._holders.total(
            GradientTask.sums, objective.for_device(parameters), *told
        )
        read = split_sums if objective.problem.sparse else decode
        loss, gradient = read(total, objective.problem)
        loss, gradient = _as_known(loss, gradient, gives_loss)
        return objective.from_sums(parameters, loss, gradient, self._outliers)

    def curvatures(self, parameters: Floats) -> Floats:
        """The diagonal of the summed loss's Hessian, for one model on sparse rows."""
        objective = self.objective
        total, _ = self._holders.total(
            GradientTask.curvature_sums, objective.for_device(parameters)
        )
        return decode(total, objective.problem)[1]

    @property
    def is_rounded(self) -> bool:
        return any(offer.row_bits < FLOAT32_BITS for offer in self._holders.offers)

    @property
    def takes_sample(self) -> bool:
        """Whether some device is quicker than the driver at a large preconditioner."""
        return self._holders.takes_sample

    def evaluate_folds(
        self, penalties: Sequence[tuple[Objective, Sequence[Floats]]]
    ) -> list[list[Evaluation]]:
        problem = self._problem
        points = [self.objective.for_device(point) for _, own in penalties for point in own]
        idle = np.zeros((problem.outputs - sum(map(len, points)), problem.features + 1))
        parameters = np.concatenate([*points, idle])
        total, gives_loss = self._holders.total(GradientTask.fold_sums, parameters)
        sums = zip(*decode_folds(total, problem), strict=True)

        def evaluation(objective: Objective, fold: int, point: Floats) -> Evaluation:
            loss, held_out_loss, gradient = next(sums)
            known = _as_known(float(loss), gradient, gives_loss)
            taken = chosen_rows(self._outliers, self._outlier_folds != fold)
            value, gradient = objective.from_sums(point, *known, taken)
            held_out_loss = self._held_out(fold, point, held_out_loss) if gives_loss else math.nan
            return Evaluation(value, gradient, held_out_loss)

        return [[evaluation(own, *each) for each in enumerate(points)] for own, points in penalties]

    @property
    def gives_held_out_losses(self) -> bool:
        return all(offer.caps_losses for offer in self._holders.offers)

    def held_out_losses(self, points: Floats) -> Floats:
        parameters = np.concatenate([self.objective.for_device(point) for point in points])
        of_rows = functools.partial(held_out_losses, parameters, self._problem)
        question = functools.partial(on_one_thread, of_rows)
        losses = np.sum(self._holders.ask(GradientTask.survey_prepared, question), axis=0)
        return np.array(
            [self._held_out(fold, own, losses[fold]) for fold, own in enumerate(points)]
        )

    def survey(
        self, question: Callable[[StoredShard], Answer], shards: Sequence[int] | None = None
    ) -> list[Answer]:
        """Ask the workers about each stored shard, or about these."""
        return self._holders.ask(GradientTask.survey, question, shards)

    def survey_in_turns(
        self, question: Callable[[StoredShard], Answer], answer_bytes: int
    ) -> Iterator[Answer]:
        for shards in self._turns(answer_bytes):
            yield from self.survey(functools.partial(on_one_thread, question), shards)

    def survey_exactly(
        self, question: Callable[..., Answer], models: Sequence[Floats], answer_bytes: int
    ) -> Iterator[Answer]:
        """`question` takes the models, and then a sparse shard's rows in float64."""
        stacked = np.reshape(models, (-1, self._problem.features + 1))
        question = functools.partial(on_one_thread, question)
        for shards in self._turns(answer_bytes):
            yield from self._holders.ask_exactly(question, stacked, shards)

    def _turns(self, answer_bytes: int) -> list[range]:
        """In an order that the dataset alone decides. Neighbouring shards share a worker, so each
        turn takes shards that lie far apart."""
        shards = self._holders.shards
        turns = math.ceil(len(shards) / max(2, BYTES_PER_TURN // answer_bytes))
        return [shards[turn::turns] for turn in range(turns)]

    def _held_out(self, fold: int, point: Floats, summed: float) -> float:
        """The devices have zeros in place of the outliers' values."""
        objective = self.objective
        outliers = chosen_rows(self._outliers, self._outlier_folds == fold)
        if len(outliers.labels):
            given = objective.basis.of_parameters(point), objective.problem.link
            stand_ins = outliers._replace(values=np.zeros_like(outliers.values))
            summed += held_out_loss(outliers, *given) - held_out_loss(stand_ins, *given)
        return summed / objective.rows

    def workers(self) -> list[WorkerRecord]:
        return self._holders.records()


def _as_known(loss: float, gradient: Floats, gives_loss: bool) -> tuple[float, Floats]:
    if math.isinf(loss):
        return loss, gradient + math.nan
    return loss if gives_loss else math.nan, gradient
