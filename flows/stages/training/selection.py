"""Choosing a penalty: the folds and the grid beforehand, the record and the remarks afterwards."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np
import numpy.typing as npt

from gatewright.accel.worker.gradient_task import FoldRule
from gatewright.flows.options.training import TrainSettings
from gatewright.flows.solvers.grid import Grid, Penalty
from gatewright.flows.solvers.path import PathState, Search
from gatewright.flows.stages.training.plan import FitPlan
from gatewright.flows.stages.training.reducer import Folding
from gatewright.kernels.logistic.problem import MAX_COEFFICIENTS, Floats
from gatewright.storage.errors import InputError
from gatewright.storage.linear_model import LinearModel
from gatewright.storage.penalty_path import PenaltyPath
from gatewright.storage.tables.dataset import Dataset
from gatewright.storage.tables.folds import assign_folds
from gatewright.storage.wording import setting

# Of all folds together. A GPU stores a tile's logits for each.
MAX_OUTPUTS = 1 << 17


class Folds(FoldRule, Protocol):
    @property
    def class_weights(self) -> Floats:
        """Folds by classes: the weight that each fold holds out."""


@dataclass(frozen=True)
class ListedFolds:
    """Given row by row."""

    of_rows: npt.NDArray[np.int8]
    class_weights: Floats

    def of_shard(self, dataset: Dataset, index: int) -> npt.NDArray[np.int8]:
        shard_rows = dataset.manifest.shard_rows
        return self.of_rows[index * shard_rows : (index + 1) * shard_rows]


@dataclass(frozen=True)
class Selection:
    folds: Folds
    grid: Grid
    criterion: Callable[[int, LinearModel], float] | None = None
    """What is minimised for a fold's model, if not its held-out loss."""
    keeps_points: bool = False

    @classmethod
    def of(cls, plan: FitPlan) -> Self | None:
        settings = plan.settings
        if settings.chosen_penalty is None:
            return None
        mix = Penalty(**{settings.chosen_penalty: 1.0})
        folds = assign_folds(plan.dataset, settings.folds, settings.seed)
        return cls(folds, Grid((mix,), Penalty(*settings.fixed_penalty)))

    def search(self, plan: FitPlan) -> Search:
        objective, criterion = plan.objective, self.criterion
        held_out = self.folds.class_weights @ objective.preparation.class_factors
        search = Search(self.grid, held_out / objective.rows, keeps_points=self.keeps_points)
        if criterion is None:
            return search

        def of_points(points: Floats) -> Floats:
            return np.array([criterion(fold, plan.model(own)) for fold, own in enumerate(points)])

        return replace(search, criterion=of_points)

    def folding(self, plan: FitPlan) -> Folding:
        single, folds = plan.objective.problem, len(self.folds.class_weights)
        most = min(MAX_COEFFICIENTS // single.features, MAX_OUTPUTS) // single.outputs
        if folds > most:
            advice = f"Give {setting('folds', most)}, or" if most > 1 else "Give"
            raise InputError(
                f"{folds} folds of {single.features:,} features x {single.outputs:,} classes are "
                f"too many coefficients to fit at once. {advice} the penalty as a number."
            )
        return Folding(folds, self.search(plan).penalties_at_once(plan.objective), self.folds)


def path_record(path: PathState, settings: TrainSettings) -> PenaltyPath:
    assert settings.chosen_penalty is not None
    candidates = sorted(path.done, key=lambda candidate: -candidate.strength)
    return PenaltyPath(
        penalty=settings.chosen_penalty,
        candidates=[candidate.strength for candidate in candidates],
        fold_losses=[candidate.losses for candidate in candidates],
        chosen=path.best.strength,
        converged=[candidate.converged for candidate in candidates],
        passes=path.passes,
    )


def path_warnings(path: PathState, grid: Grid, settings: TrainSettings) -> list[str]:
    best, strengths, warnings = path.best, path.strengths, []
    if len(strengths) > 1 and best.strength in (strengths[0], strengths[-1]):
        is_strongest = best.strength == strengths[0]
        if grid.strengths is not None:
            meaning = f"A better one may lie beyond it. Widen {setting('grid')}."
        elif is_strongest:
            meaning = "The features say nothing about the label that holds on held-out rows."
        else:
            meaning = "The features settle the class all but for certain; check for a leak."
        edge = "strongest" if is_strongest else "weakest"
        warnings.append(f"The best penalty is the {edge} that was tried, at the edge. {meaning}")
    at_limit = [own for own in path.done if max(own.iterations) == settings.iterations]
    if settings.tol > 0 and not all(own.converged for own in (best, *at_limit)):
        warnings.append(
            "Some fits of the cross-validation did not converge, so another penalty may be better. "
            f"Raise {setting('iterations')}."
        )
    return warnings
