"""Summaries from which every classification metric follows. Tallies of parts add up.

Every row counts once. The figures depend on where the parts were cut and on the order in which
they are added, but not on who tallied them.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from gatewright.kernels.logistic import reference
from gatewright.kernels.logistic.decision import decide
from gatewright.kernels.logistic.problem import Floats, Link
from gatewright.kernels.logistic.ranking import Ranking
from gatewright.kernels.logistic.scorer import HostScorer
from gatewright.kernels.logistic.surveys import Labels, StoredShard

CALIBRATION_EDGES = np.linspace(0, 1, 11)
SCORES_PER_PART = 1 << 22


@dataclass
class Tally:
    confusion: Counter[tuple[int, int]] = field(default_factory=Counter)
    """Rows by (true class, predicted class). A class that the model never saw is negative."""
    unseen: Counter[tuple[Any, int]] = field(default_factory=Counter)
    """The rows of classes that the model never saw, by (label, predicted class)."""
    log_loss: float = 0.0
    """A sum. Like what follows, it is of the rows of known classes."""
    rankings: dict[int, Ranking] = field(default_factory=dict)
    """By class. Of two classes, only the second is ranked."""
    calibration: Floats = field(default_factory=lambda: np.zeros((len(CALIBRATION_EDGES) - 1, 3)))
    """For two classes. In each bin of the second's probability: the rows, the sum of that
    probability, and the rows of that class."""

    @classmethod
    def of(
        cls,
        scores: Floats,
        labels: Labels,
        link: Link,
        threshold: float | None = None,
        unseen: Sequence[Any] = (),
    ) -> Self:
        """`unseen` names the class of each row whose label is negative."""
        logs = reference.log_probabilities(scores, link)
        probabilities, classes = np.exp(logs), logs.shape[1]
        known, guesses = labels >= 0, decide(probabilities, threshold)
        pairs, counts = np.unique(labels.astype(np.int64) * classes + guesses, return_counts=True)
        counted = zip(pairs.tolist(), counts.tolist(), strict=True)
        tally = cls(
            Counter({divmod(pair, classes): rows for pair, rows in counted}),
            Counter(zip(unseen, guesses[~known].tolist(), strict=True)),
            -float(logs[known, labels[known]].sum()),
        )
        by_class, labels = probabilities.T.compress(known, axis=1), labels[known]
        first = int(classes == 2)
        rankings = Ranking.of_each(by_class[first:], labels - first, classes)
        tally.rankings = dict(enumerate(rankings, first))
        if classes == 2:
            bins = np.searchsorted(CALIBRATION_EDGES[1:-1], by_class[1])
            for column, terms in enumerate((None, by_class[1], labels)):
                tally.calibration[:, column] = np.bincount(bins, terms, len(tally.calibration))
        return tally

    def add(self, *others: Self, each: Callable[..., Iterable[None]] = map) -> None:
        """Uses the others up. `each` may rank the classes on several threads."""
        parts: defaultdict[int, list[Ranking]] = defaultdict(list)
        for other in others:
            self.confusion.update(other.confusion)
            self.unseen.update(other.unseen)
            self.log_loss += other.log_loss
            self.calibration += other.calibration
            for index, ranking in other.rankings.items():
                if self.rankings.setdefault(index, ranking) is not ranking:
                    parts[index].append(ranking)

        def rank(index: int) -> None:
            for ranking in parts[index]:
                self.rankings[index].add(ranking)

        list(each(rank, parts))


def tally_shard(
    scorer: HostScorer, link: Link, threshold: float | None, shard: StoredShard
) -> Tally:
    """In float64 on the host, where the stored rows are: a device has only rounded ones."""
    total = Tally()
    for scores, labels in _scored_parts(scorer, shard):
        total.add(Tally.of(scores, labels, link, threshold))
    return total


def shard_loss(scorer: HostScorer, link: Link, shard: StoredShard) -> float:
    """The sum of the loss that training minimises, unweighted."""
    parts = _scored_parts(scorer, shard)
    return sum(float(reference.losses_and_residuals(*part, link)[0].sum()) for part in parts)


def _scored_parts(scorer: HostScorer, shard: StoredShard) -> Iterator[tuple[Floats, Labels]]:
    rows, labels, _ = shard
    step = max(1, SCORES_PER_PART // len(scorer.parameters))
    for start in range(0, len(rows), step):
        own = slice(start, start + step)
        yield scorer(rows if step >= len(rows) else rows[own], keep_ties=True), labels[own]
