"""Cross-validation along a path of penalties, from the strongest to the weakest.

Every pass over the rows serves all folds of a few penalties. When a penalty's fits end, the next
takes their place, and starts from where its neighbours stand. Nothing here is timed, so the path
is the same for any workers.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

import numpy as np

from gatewright.flows.options.training import TrainSettings
from gatewright.flows.solvers.collinearity import find_replacement
from gatewright.flows.solvers.curvature import Curvature
from gatewright.flows.solvers.fold_fits import Attempt, Evaluation, FoldFits
from gatewright.flows.solvers.grid import MOST_DECADES, Grid, next_beyond
from gatewright.flows.solvers.minimise import MAX_REPLACEMENTS, STATES, AllRows
from gatewright.flows.solvers.objective import Objective
from gatewright.flows.solvers.sparse.curvature import SparseCurvature
from gatewright.flows.solvers.sparse.fold_fits import SparseFoldFits
from gatewright.flows.solvers.sparse.minimise import stored_state
from gatewright.flows.solvers.state import below, unset
from gatewright.kernels.logistic.basis import Basis
from gatewright.kernels.logistic.problem import Floats

# A device that is bound by memory computes about this many outputs in the time that it reads a row.
PASS_OUTPUTS = 16
# Held-out losses within this share of each other are equal, and the stronger penalty wins.
TIE = 1e-6
LONGEST_EXTRAPOLATION = 1.0


class FoldedRows(AllRows, Protocol):
    def evaluate_folds(
        self, penalties: Sequence[tuple[Objective, Sequence[Floats]]]
    ) -> list[list[Evaluation]]:
        """In one pass: for each penalty, its objective at the parameters of each fold."""

    @property
    def gives_held_out_losses(self) -> bool:
        """False if those of a pass are missing, or only estimates."""

    def held_out_losses(self, points: Floats) -> Floats:
        """Those of `Evaluation` for each fold's point, by a reading of the stored rows."""


@dataclass(frozen=True)
class Search:
    grid: Grid
    shares: Floats
    """Of the total weight, that each fold holds out."""
    criterion: Callable[[Floats], Floats] | None = None
    """From each fold's point to what is minimised in place of its held-out loss."""
    keeps_points: bool = False
    """Of all candidates, and not only of those that the search still needs."""

    def penalties_at_once(self, objective: Objective) -> int:
        if objective.problem.sparse:  # Its pass costs as much again for each output.
            return 1
        return max(1, PASS_OUTPUTS // (len(self.shares) * objective.problem.outputs))


@dataclass(frozen=True)
class Candidate:
    mix: int
    strength: float
    points: Floats
    """The solver's parameters for each fold. Empty once they are dropped."""
    losses: list[float]
    iterations: list[int]
    converged: bool

    @property
    def loss(self) -> float:
        return float(np.mean(self.losses))


@dataclass(frozen=True)
class PathState:
    strengths: list[float]
    """Strongest first."""
    done: tuple[Candidate, ...] = ()
    running: tuple[Attempt, ...] = ()
    passes: int = 0
    extensions: int = 0
    basis: Basis = field(default_factory=Basis)
    checked_strength: float = math.inf
    """The weakest for which the basis is known to do."""
    is_over: bool = False

    @property
    def begun(self) -> list[Candidate | Attempt]:
        return [*self.done, *self.running]

    @property
    def best(self) -> Candidate:
        return max(self._tied, key=lambda candidate: candidate.strength)

    @property
    def _tied(self) -> list[Candidate]:
        least = min((candidate.loss for candidate in self.done), default=0)
        return [own for own in self.done if own.loss <= least + TIE * abs(least)]

    def is_needed(self, candidate: Candidate) -> bool:
        """Whether it may yet be the best, or is one of the two that the next start comes from."""
        latest = [own for own in self.done if own.mix == candidate.mix][-2:]
        return any(own is candidate for own in (*self._tied, *latest))

    def thinned(self) -> Self:
        """The points of a whole path are dozens of copies of the model."""
        done = (own if self.is_needed(own) else replace(own, points=unset()) for own in self.done)
        return replace(self, done=tuple(done))

    def to_stored(self) -> tuple[dict[str, Any], dict[str, Floats]]:
        arrays = {f"basis.{name}": array for name, array in self.basis.to_stored().items()}
        arrays |= {f"done.{at}": candidate.points for at, candidate in enumerate(self.done)}
        running = []
        for at, attempt in enumerate(self.running):
            states = [state.to_stored() for state in attempt.states]
            for fold, (_, own) in enumerate(states):
                arrays |= {f"running.{at}.{fold}.{name}": array for name, array in own.items()}
            plain = [values for values, _ in states]
            running.append(vars(attempt) | {"states": plain, "losses": attempt.losses.tolist()})
        done = [vars(candidate) | {"points": None} for candidate in self.done]
        return vars(self) | {"basis": None, "done": done, "running": running}, arrays

    @classmethod
    def from_stored(cls, plain: dict[str, Any], arrays: dict[str, Floats], solver: str) -> Self:
        def attempt(at: int, own: dict[str, Any]) -> Attempt:
            states = (
                stored_state(solver, values, below(f"running.{at}.{fold}", arrays))
                for fold, values in enumerate(own["states"])
            )
            return Attempt(own["mix"], own["strength"], tuple(states), np.array(own["losses"]))

        done = (own | {"points": arrays[f"done.{at}"]} for at, own in enumerate(plain["done"]))
        parts: dict[str, Any] = {
            "basis": Basis.from_stored(below("basis", arrays)),
            "done": tuple(Candidate(**own) for own in done),
            "running": tuple(attempt(at, own) for at, own in enumerate(plain["running"])),
        }
        return cls(**plain | parts)


class Path:
    def __init__(
        self,
        rows: FoldedRows,
        curvature: Curvature | SparseCurvature,
        settings: TrainSettings,
        search: Search,
        start: Floats | None,
    ) -> None:
        self._rows, self._curvature, self._settings = rows, curvature, settings
        self._search, self._start = search, start
        self._fits: dict[tuple[int, float], FoldFits] = {}

    def follow(self, state: PathState, record: Callable[[PathState], None]) -> PathState:
        """The last state. One that is not over asks to go on with the rows in its new `basis`."""
        while not state.is_over:
            if state.strengths[-1] < state.checked_strength:
                if (basis := self._better_basis(state)) is not None:
                    return replace(state, basis=basis)
                state = replace(state, checked_strength=state.strengths[-1])
            state = self._filled(state)
            state = self._after_pass(state) if state.running else self._extended(state)
            record(state := state if self._search.keeps_points else state.thinned())
        return state

    def _better_basis(self, state: PathState) -> Basis | None:
        """The weakest penalty holds nearly collinear columns least."""
        if isinstance(self._curvature, SparseCurvature):
            return None
        grid = self._search.grid
        penalty = min(grid.penalty(mix, state.strengths[-1]) for mix in range(len(grid.mixes)))
        curvature = self._curvature.with_penalty(*penalty)
        point = STATES[self._settings.solver].first(curvature.objective, self._start).point
        step = find_replacement(curvature, point, self._rows.survey, is_recheck=False)
        if step is None or len(state.basis.steps) == MAX_REPLACEMENTS:
            return None
        return Basis((*state.basis.steps, step))

    def _filled(self, state: PathState) -> PathState:
        """With the next candidate, if the pass has room. One that began beside its neighbour
        would have no warmer start than that."""
        begun = {(own.mix, own.strength) for own in state.begun}
        mixes = range(len(self._search.grid.mixes))
        waiting = [(mix, s) for mix in mixes for s in state.strengths if (mix, s) not in begun]
        free = self._search.penalties_at_once(self._curvature.objective) - len(state.running)
        new = (
            self._fits_of(*key).start(*key, self._starts(state, *key))
            for key in waiting[: min(free, 1)]
        )
        return replace(state, running=(*state.running, *new))

    def _after_pass(self, state: PathState) -> PathState:
        fits = [self._fits_of(attempt.mix, attempt.strength) for attempt in state.running]
        trials = [
            [own.point if own.stop else own.trial for own in attempt.states]
            for attempt in state.running
        ]
        evaluations = self._rows.evaluate_folds(
            [(own.objective, points) for own, points in zip(fits, trials, strict=True)]
        )
        # Under another criterion, a poor held-out loss rules nothing out.
        best = state.best.loss if state.done and not self._search.criterion else math.inf
        done, running = list(state.done), []
        for own, before, evaluated in zip(fits, state.running, evaluations, strict=True):
            attempt = own.advance(before, evaluated)
            if own.is_over(attempt, best):
                done.append(self._candidate(attempt, own.is_converged(attempt)))
                del self._fits[attempt.mix, attempt.strength]
            else:
                running.append(attempt)
        return replace(state, done=tuple(done), running=tuple(running), passes=state.passes + 1)

    def _candidate(self, attempt: Attempt, converged: bool) -> Candidate:
        points, losses = attempt.points, attempt.losses
        if self._search.criterion:
            losses = self._search.criterion(points)
        elif np.isnan(losses).any() or not self._rows.gives_held_out_losses:
            losses = self._rows.held_out_losses(points) / self._search.shares
        iterations = [state.iteration for state in attempt.states]
        return Candidate(
            attempt.mix, attempt.strength, points, losses.tolist(), iterations, converged
        )

    def _extended(self, state: PathState) -> PathState:
        """A further strength if the best lies at an edge, and the loss was still falling there."""
        best, strengths = state.best, state.strengths
        rest = [own.loss for own in state.done if own.mix == best.mix and own is not best]
        if (
            self._search.grid.strengths is not None
            or best.strength not in (strengths[0], strengths[-1])
            or min(rest, default=-math.inf) <= best.loss + TIE * abs(best.loss)
            or state.extensions == MOST_DECADES
        ):
            return replace(state, is_over=True)
        strengths = sorted([*strengths, next_beyond(strengths, best.strength)], reverse=True)
        return replace(state, strengths=strengths, extensions=state.extensions + 1)

    def _fits_of(self, mix: int, strength: float) -> FoldFits:
        if (mix, strength) not in self._fits:
            curvature = self._curvature.with_penalty(*self._search.grid.penalty(mix, strength))
            given = self._settings, self._search.shares
            self._fits[mix, strength] = (
                SparseFoldFits(curvature, *given)
                if isinstance(curvature, SparseCurvature)
                else FoldFits(curvature, *given)
            )
        return self._fits[mix, strength]

    def _starts(self, state: PathState, mix: int, strength: float) -> Sequence[Floats | None]:
        usable: list[Candidate | Attempt] = [*filter(state.is_needed, state.done), *state.running]
        known = [own for own in usable if own.mix == mix]
        known.sort(key=lambda own: abs(math.log(own.strength / strength)))
        if not known:
            return [self._start] * len(self._search.shares)
        if len(known) == 1 or any(isinstance(own, Attempt) for own in known[:2]):
            return list(known[0].points)
        far, near, wanted = (
            self._curvature.objective.with_penalty(*self._search.grid.penalty(mix, own))
            for own in (known[1].strength, known[0].strength, strength)
        )
        return list(_extrapolated(known[1].points, far, known[0].points, near, wanted))


def _extrapolated(
    before: Floats, far: Objective, last: Floats, near: Objective, wanted: Objective
) -> Floats:
    """The minimum of `wanted` on the line through two minima. At each of those the loss's slope
    is the opposite of the penalty's, which gives its curvature along the line without a pass."""
    move, signs = last - before, np.sign(last)

    def slope(objective: Objective, point: Floats) -> float:
        return float(np.vdot(objective.l2 * point + objective.l1 * signs, move))

    bend = slope(far, before) - slope(near, last) + float(np.vdot(wanted.l2 * move, move))
    length = (slope(near, last) - slope(wanted, last)) / bend if bend > 0 else 0.0
    result = last + min(max(length, 0.0), LONGEST_EXTRAPOLATION) * move
    return np.where((wanted.l1 > 0) & (np.sign(result) != signs), 0.0, result)
