"""Quasi-Newton steps from a point, in few passes over memory."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from gatewright.flows.solvers.blas import Matrix
from gatewright.flows.solvers.lasso import least_penalised
from gatewright.flows.solvers.sparse.objective import SparseObjective
from gatewright.flows.solvers.sparse.preconditioner import SparsePreconditioner
from gatewright.flows.solvers.sparse.vectors import add_terms, inner, inners, over_columns
from gatewright.flows.solvers.state import dot
from gatewright.kernels.logistic.problem import Floats

# The search for the model's minimum ends when the round before had this share of the fall.
LASSO_ROUNDS, ENOUGH, SHORTEST_TILT = 6, 0.9, 0.1


class Pair(NamedTuple):
    move: Matrix
    change: Matrix
    """Of the gradient, by that move."""
    bends: Floats
    """The change times this move, and times each earlier one."""


class _Guess(NamedTuple):
    value: float
    target: Floats
    tilts: Floats
    residual: Floats
    """0 at the model's minimum."""


class Step(NamedTuple):
    trial: Floats
    move: Matrix
    slope: float
    """The objective's along the move, at its start."""


class SmoothSteps:
    """L-BFGS's two loops, run on the products of its vectors. So each vector is read but twice."""

    def __init__(
        self,
        preconditioner: SparsePreconditioner,
        point: Floats,
        gradient: Floats,
        pairs: Sequence[Pair],
    ) -> None:
        self._preconditioner, self._point, self._pairs = preconditioner, point, pairs
        self._slope = slope = np.empty_like(preconditioner.means)
        newest = [pair for pair in pairs if pair.bends[0] > 0][:1]

        def measure(part: slice) -> list[float]:
            slope[:, part] = gradient[:, part]
            energy = preconditioner.tail_energy
            stiffness = sum(energy(own.change, own.change[:, -1:], part, True) for own in newest)
            along = inners([pair.move for pair in pairs], slope, part)
            return [energy(slope, gradient[:, -1:], part), stiffness, *along]

        energy, stiffness, *self._slopes = np.sum(over_columns(measure, slope), axis=0)
        self._energy = energy + preconditioner.head_energy(slope)
        stiffness += sum(preconditioner.head_energy(own.change) for own in newest)
        self._gain = newest[0].bends[0] / stiffness if stiffness > 0 else 1.0

    def gradient_size(self) -> float:
        return math.sqrt(abs(self._energy))

    def step(self, length: float, *, remembers: bool = True) -> Step:
        pairs, gain = (self._pairs, self._gain) if remembers else ((), 1.0)
        kept = [at for at, pair in enumerate(pairs) if pair.bends[0] > 0]
        changes = [pairs[at].change for at in kept]
        # [i, j] is move i times change j, where that is no older.
        bends = np.array([[pairs[j].bends[i - j] if i >= j else 0 for j in kept] for i in kept])
        shares, factors = np.zeros((2, len(kept)))
        for at, row in enumerate(bends):
            shares[at] = -(length * self._slopes[kept[at]] + row @ shares) / row[at]
        terms = [(-gain * length, self._slope), *zip(-gain * shares, changes, strict=True)]
        move = self._preconditioner.solve(terms, is_damped=True)
        along = np.sum(over_columns(lambda part: inners(changes, move, part), move), axis=0)
        for at in reversed(range(len(kept))):
            factors[at] = shares[at] - (along[at] + factors @ bends[:, at]) / bends[at, at]
        earlier = [(factor, pairs[at].move) for factor, at in zip(factors, kept, strict=True)]
        trial = np.empty_like(self._point)

        def finish(part: slice) -> float:
            add_terms(move[:, part], earlier, part)
            np.add(self._point[:, part], move[:, part], out=trial[:, part])
            return inner(self._slope[:, part], move[:, part])

        return Step(trial, move, sum(over_columns(finish, move)))


class LassoSteps:
    """Steps to the minimum of the L1 term plus BFGS's model of the rest. Cutting a smooth step off
    at 0 would ruin it on correlated columns, where one coefficient makes up for another.

    The model is the preconditioner, under which the minimum is easy, plus a few terms of rank one.
    Those only tilt the gradient, by amounts that Newton's method finds.

    Vectors are flat and centred. They hold the heads, the intercepts, and then the coefficients
    that are not 0, would leave it, or have lately moved.
    """

    def __init__(
        self,
        objective: SparseObjective,
        preconditioner: SparsePreconditioner,
        point: Floats,
        gradient: Floats,
        pairs: Sequence[Pair],
    ) -> None:
        self._pairs = pairs
        self._objective, self._blocks, self._whole = objective, preconditioner.blocks, point
        self._whole_gradient, self._dtype = gradient, preconditioner.means.dtype
        (outputs, width), head = point.shape, preconditioner.head
        is_active = np.empty(point.shape, bool)

        def mark(part: slice) -> None:
            active = np.greater(np.abs(gradient[:, part]), objective.l1[part], is_active[:, part])
            for own in (point, *(pair.move for pair in pairs)):
                np.logical_or(active, own[:, part], out=active)

        over_columns(mark, point)
        is_active[:, head] = is_active[:, -1] = False
        firsts = width * np.arange(outputs)[:, None]
        parts = firsts + head, firsts + width - 1, np.flatnonzero(is_active)
        self._places = places = np.concatenate(parts, axis=None)
        self._outputs, self._columns = np.divmod(places, width)
        self._heads = [slice(at * len(head), (at + 1) * len(head)) for at in range(outputs)]
        self._intercepts = slice(parts[0].size, parts[0].size + outputs)
        self._means = preconditioner.means.take(places).astype(float)
        self._reciprocals = preconditioner.reciprocals.take(places).astype(float)
        self._reciprocals[: parts[0].size] = 1
        self._point, self._l1 = point.take(places), objective.l1[self._columns]
        self._gradient = self._centred_slope(gradient)

    def gradient_size(self) -> float:
        point, target = self._point, self._minimum(self._gradient, 1.0)
        slope = self._gradient + self._l1 * np.sign(np.where(target == 0, point, target))
        rest = slice(self._intercepts.start, None)
        slope[rest] *= (point != 0)[rest] | (target != 0)[rest]
        tail = dot(slope[rest], (slope * self._reciprocals)[rest])
        return math.sqrt(tail + abs(dot(slope[: rest.start], (point - target)[: rest.start])))

    def step(self, length: float, *, remembers: bool = True) -> Step:
        objective, start = self._objective, self._whole
        target = self._model_minimum(*self._model(self._pairs if remembers else ()), length)
        target[self._intercepts] -= self._shifts(target - self._point)
        trial = np.zeros(start.shape)
        trial.put(self._places, target)
        places = self._places
        if objective.problem.link == "softmax":
            # A shift of all classes can be cheaper only where many of them have a coefficient.
            full = np.flatnonzero(2 * np.bincount(self._columns[target != 0]) >= len(trial))
            trial[:, full] = least_penalised(trial[:, full], objective.l1[full], objective.l2[full])
            places = np.union1d(places, start.shape[1] * np.arange(len(trial))[:, None] + full)
        after, before, move = (
            trial.take(places),
            start.take(places),
            np.zeros(trial.shape, self._dtype),
        )
        move.put(places, after - before)
        lasso = dot(objective.l1[places % start.shape[1]], np.abs(after) - np.abs(before))
        return Step(trial, move, dot(self._whole_gradient.take(places), after - before) + lasso)

    def _model(self, pairs: Sequence[Pair]) -> tuple[float, Floats, Floats]:
        """The Hessian is the preconditioner's over `gain`, plus terms' diag(signs) terms."""
        centred = [
            (self._centred_move(move), self._centred_slope(change)) for move, change, _ in pairs
        ]
        curved = [
            (move, change, bend) for move, change in centred if (bend := dot(move, change)) > 0
        ]
        gain, count = 1.0, 0
        if curved:
            move, change, bend = curved[0]
            gain = bend / dot(change, self._solve(change, move != 0))
        terms, signs = (
            np.empty((2 * len(curved), len(self._point))),
            np.tile([-1.0, 1], len(curved)),
        )
        for move, change, bend in curved[::-1]:
            known = terms[:count]
            expected = self._times(move) / gain + (signs[:count] * (known @ move)) @ known
            if (stiffness := dot(move, expected)) > 0:
                terms[count] = expected / math.sqrt(stiffness)
                terms[count + 1] = change / math.sqrt(bend)
                count += 2
        return gain, terms[:count], signs[:count]

    def _model_minimum(self, gain: float, terms: Floats, signs: Floats, length: float) -> Floats:
        """Under that Hessian over `length`."""
        step, terms = gain * length, terms / math.sqrt(length)

        def tilted(tilts: Floats) -> _Guess:
            target = self._minimum(self._gradient + tilts @ terms, step)
            move = target - self._point
            along = terms @ move
            bend = dot(move, self._times(move)) / step + dot(signs * along, along)
            fall = dot(self._gradient, move) + dot(self._l1, np.abs(target) - np.abs(self._point))
            return _Guess(fall + bend / 2, target, tilts, signs * tilts - along)

        best = latest = tilted(np.zeros(len(terms)))
        for _ in range(LASSO_ROUNDS if len(terms) else 0):
            free = (latest.target != 0) | (self._l1 == 0)
            solved = np.array([self._solve(term, free) for term in terms])
            jacobian = np.diag(signs) + step * (solved @ terms.T)
            if not np.isfinite(jacobian).all():
                break
            change = -np.linalg.lstsq(jacobian, latest.residual)[0]
            guess, share = tilted(latest.tilts + change), 1.0
            if np.array_equal(np.sign(guess.target), np.sign(latest.target)):
                return guess.target if guess.value < best.value else best.target
            while not guess.value < latest.value and share > SHORTEST_TILT:
                share /= 4
                guess = tilted(latest.tilts + share * change)
            if guess.value < best.value:
                best, earlier = guess, best
                if share == 1 and earlier.value < ENOUGH * best.value:
                    break
            latest = guess
        return best.target

    def _minimum(self, gradient: Floats, step: float) -> Floats:
        """Under the preconditioner over `step`."""
        steps = step * self._reciprocals
        target: Floats = self._point - steps * gradient
        steps *= self._l1
        target -= np.clip(target, -steps, steps)
        for block, own in zip(self._blocks, self._heads, strict=True):
            target[own] = block.minimum(
                self._point[own], step * gradient[own], step * self._l1[own]
            )
        return target

    def _times(self, move: Floats) -> Floats:
        result: Floats = move / self._reciprocals
        for block, own in zip(self._blocks, self._heads, strict=True):
            result[own] = block.times(move[own])
        return result

    def _solve(self, slope: Floats, free: npt.NDArray[np.bool_]) -> Floats:
        result: Floats = slope * self._reciprocals * free
        for block, own in zip(self._blocks, self._heads, strict=True):
            result[own] = block.solve(slope[own], free[own])
        return result

    def _centred_slope(self, whole: Matrix) -> Floats:
        return np.asarray(whole.take(self._places) - self._means * whole[:, -1][self._outputs])

    def _centred_move(self, whole: Matrix) -> Floats:
        move = whole.take(self._places).astype(float)
        move[self._intercepts] += self._shifts(move)
        return move

    def _shifts(self, move: Floats) -> Floats:
        """Of each output's mean score, by its coefficients."""
        return np.bincount(self._outputs, self._means * move).astype(float)
