"""ROC AUC and average precision in one pass, from summaries that merge.

Both follow from how many positive and negative rows score at least as high as each positive one.
So a summary keeps distinct scores with their counts. While those are few it is exact. Beyond that
it is thinned: rows of neighbouring ranks all take the score of the middle one. Ranks decide, never
values, so it does not matter how closely the scores crowd, and a tie stays a tie.

Thinning n rows at `resolution` r changes the count k of rows above any score by at most
min(4 k, n) / r. That moves either figure by at most 1 / r.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import numpy.typing as npt

from gatewright.kernels.logistic.problem import Floats

Counts = npt.NDArray[np.int64]

PART_RESOLUTION = 20_000
# The total is thinned again and again, so it is finer.
TOTAL_RESOLUTION = 160_000
# Many classes share this much, and their errors cancel in the mean over the classes.
SHARED_RESOLUTION = 1 << 21
# A row is a positive of one class only, so those take little room.
LEAST_FOR_POSITIVES, LEAST_FOR_NEGATIVES = 8192, 256
CURVE_POINTS = 120


class Points(NamedTuple):
    keys: Floats
    """Distinct negated scores, ascending: the highest score comes first."""
    ranks: Counts
    """How many rows score at least as high."""

    @classmethod
    def of_sorted(cls, keys: Floats, ranks: Counts) -> Self:
        is_last = np.append(keys[1:] != keys[:-1], True)[: len(keys)]
        return cls(keys[is_last], ranks[is_last])

    @property
    def counts(self) -> Counts:
        return np.diff(self.ranks, prepend=0)

    def rows_above(self, keys: Floats, *, or_equal: bool) -> Counts:
        places = np.searchsorted(self.keys, keys, "right" if or_equal else "left")
        return np.append(0, self.ranks)[places]

    def thinned(self, resolution: int) -> "Points":
        if len(self.keys) <= resolution // 2:
            return self
        edges = _group_edges(int(self.ranks[-1]), resolution)
        if len(self.keys) < len(edges):
            return self
        middles = (edges[:-1] + edges[1:]) // 2
        return Points.of_sorted(self.keys[np.searchsorted(self.ranks, middles, "right")], edges[1:])


def _group_edges(rows: int, resolution: int) -> Counts:
    """Groups grow with the rank. Their sizes are odd, so that the middle row leans neither way."""
    edges, rank = [np.zeros(1, np.int64)], 0
    while rank < rows:
        size = 2 * (min(4 * rank, rows) // resolution) + 1
        end = min(rows, rank + max(resolution // 4, rank // 2))
        edges.append(np.arange(rank + size, end + size, size))
        rank = int(edges[-1][-1])
    return np.minimum(np.concatenate(edges), rows)


@dataclass
class Sketch:
    """The scores of some rows. Parts wait until they are worth a merge."""

    resolution: int
    parts: list[Points]

    @classmethod
    def of(cls, points: Points, resolution: int) -> Self:
        return cls(resolution, [points.thinned(min(resolution, PART_RESOLUTION))])

    def add(self, other: Self) -> None:
        self.parts += [part for part in other.parts if len(part.keys)]
        if sum(len(part.keys) for part in self.parts[1:]) > self.resolution:
            self.parts = [self.merged().thinned(self.resolution)]

    def merged(self) -> Points:
        keys = np.concatenate([part.keys for part in self.parts])
        ranks = np.concatenate([part.ranks for part in self.parts])
        counts = np.diff(ranks, prepend=0)
        firsts = np.cumsum([0, *(len(part.keys) for part in self.parts)])
        firsts = firsts[firsts < len(keys)]
        counts[firsts] = ranks[firsts]
        order = np.argsort(keys, kind="stable")  # which merges the sorted runs that it finds
        return Points.of_sorted(keys[order], counts[order].cumsum())


def usual_bytes(rows: int, classes: int) -> int:
    """About the most that the rankings of this many rows take."""
    return 16 * min(classes * min(rows, 2 * TOTAL_RESOLUTION), 2 * SHARED_RESOLUTION + rows)


class Figures(NamedTuple):
    roc_auc: float
    average_precision: float
    curve: Floats
    """False and true positive rates, a row for each of some points of the ROC curve."""


@dataclass
class Ranking:
    """One class against the rest."""

    positives: Sketch
    negatives: Sketch

    @classmethod
    def of_each(
        cls, scores: Floats, labels: npt.NDArray[np.integer], classes: int
    ) -> list["Ranking"]:
        """For each row of `scores`. A column's label is the row that it is a positive of, if any.

        Calls cover all classes at once, or threads that tally would mostly wait for the GIL.
        """
        share = min(TOTAL_RESOLUTION, SHARED_RESOLUTION // classes)
        keys, ranks = np.negative(scores, order="C"), np.arange(1, len(labels) + 1)
        columns = np.flatnonzero(labels >= 0)
        columns = columns[np.argsort(labels[columns], kind="stable")]
        places = labels[columns], columns
        ends = np.bincount(places[0], minlength=len(keys)).cumsum()
        positives = np.split(keys[places], ends[:-1])
        keys[places] = np.nan  # which sorts last
        keys.sort(axis=1)
        tied = (keys[:, 1:] == keys[:, :-1]).any(axis=1)

        def ranking(own: Floats, others: Floats, has_ties: bool) -> "Ranking":
            count = len(others) - len(own)
            negatives = (Points.of_sorted if has_ties else Points)(others[:count], ranks[:count])
            return cls(
                Sketch.of(
                    Points.of_sorted(np.sort(own), ranks[: len(own)]),
                    max(share, LEAST_FOR_POSITIVES),
                ),
                Sketch.of(negatives, max(share, LEAST_FOR_NEGATIVES)),
            )

        return [*map(ranking, positives, keys, tied)]

    def add(self, other: Self) -> None:
        self.positives.add(other.positives)
        self.negatives.add(other.negatives)

    def figures(self) -> Figures | None:
        """None unless there are rows on both sides. A tied pair counts as half right."""
        positives, negatives = self.positives.merged(), self.negatives.merged()
        if not (len(positives.keys) and len(negatives.keys)):
            return None
        above = negatives.rows_above(positives.keys, or_equal=False)
        reached = negatives.rows_above(positives.keys, or_equal=True)
        counts = positives.counts
        roc_auc = 1 - np.average((above + reached) / (2 * negatives.ranks[-1]), weights=counts)
        precision = np.average(positives.ranks / (positives.ranks + reached), weights=counts)
        # The curve runs level up to each positive score, and then climbs.
        false = np.column_stack([above, reached]).ravel() / negatives.ranks[-1]
        true = np.column_stack([positives.ranks - counts, positives.ranks]).ravel()
        corners = np.vstack([(0, 0), np.column_stack([false, true / true[-1]]), (1, 1)])
        return Figures(float(roc_auc), float(precision), _few(corners))


def _few(corners: Floats) -> Floats:
    """The corners on both sides of evenly spaced places along the curve."""
    after = np.searchsorted(corners.sum(axis=1), np.linspace(0, 2, CURVE_POINTS // 2)[1:])
    return corners.take(np.unique([0, *(after - 1), *after]), axis=0)


def macro_average(each: Sequence[Figures]) -> Figures:
    """Every class counts the same. Curves are averaged at equal false positive rates."""
    if len(each) == 1:
        return each[0]
    false = np.linspace(0, 1, CURVE_POINTS // 2) ** 2
    true = np.mean([np.interp(false, *figures.curve.T) for figures in each], axis=0)
    return Figures(
        float(np.mean([figures.roc_auc for figures in each])),
        float(np.mean([figures.average_precision for figures in each])),
        np.vstack([(0, 0), np.column_stack([false, true])]),
    )
