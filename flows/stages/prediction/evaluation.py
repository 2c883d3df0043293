"""From a tally to the figures that users read."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from gatewright.kernels.logistic.ranking import Ranking, macro_average
from gatewright.kernels.logistic.tally import CALIBRATION_EDGES, Tally
from gatewright.storage.metrics import CalibrationBin, Metrics
from gatewright.storage.metrics import ClassMetrics as ClassMetrics
from gatewright.storage.tables.schema import Label


@dataclass(frozen=True)
class Evaluation(Metrics):
    """How well predictions match labels. Every labelled row counts once, whatever its weight."""

    confusion: dict[tuple[Label, Label], int] = field(default_factory=dict)
    """Rows by (true class, predicted class); pairs that never occur are left out."""


def evaluation_of(
    tally: Tally, classes: list[Label], each: Callable[..., Iterable[Any]] = map
) -> Evaluation | None:
    """None if no row had a label. `each` may rank the classes on several threads."""
    if not tally.confusion:
        return None
    actual: Counter[int] = Counter()
    predicted: Counter[int] = Counter()
    for (truth, guess), rows in tally.confusion.items():
        actual[truth] += rows
        predicted[guess] += rows
    right = [tally.confusion[index, index] for index in range(len(classes))]
    per_class = [
        ClassMetrics(
            label,
            actual[index],
            precision=_ratio(right[index], predicted[index]),
            recall=_ratio(right[index], actual[index]),
            f1=_ratio(2 * right[index], actual[index] + predicted[index]),
        )
        for index, label in enumerate(classes)
    ]
    confusion = {
        (classes[truth], classes[guess]): rows
        for (truth, guess), rows in sorted(tally.confusion.items())
        if truth >= 0
    }
    log_loss = _ratio(tally.log_loss, sum(confusion.values()))
    unseen: Counter[Label] = Counter()
    for (label, guess), rows in tally.unseen.items():
        unseen[label] += rows
        confusion[label, classes[guess]] = rows
    per_class += [
        ClassMetrics(label, rows, precision=None, recall=0.0, f1=0.0, seen=False)
        for label, rows in unseen.most_common()
    ]
    ranked = [figures for figures in each(Ranking.figures, tally.rankings.values()) if figures]
    mean = macro_average(ranked) if ranked else None
    return Evaluation(
        rows=actual.total(),
        accuracy=sum(right) / actual.total(),
        log_loss=log_loss,
        per_class=per_class,
        roc_auc=None if mean is None else mean.roc_auc,
        average_precision=None if mean is None else mean.average_precision,
        roc_curve=[] if mean is None else [(x, y) for x, y in mean.curve.round(5).tolist()],
        calibration=_calibration(tally) if len(classes) == 2 else None,
        confusion=confusion,
    )


def _calibration(tally: Tally) -> list[CalibrationBin]:
    edges = CALIBRATION_EDGES.round(9).tolist()
    return [
        CalibrationBin(edges[at], edges[at + 1], int(rows), predicted / rows, observed / rows)
        for at, (rows, predicted, observed) in enumerate(tally.calibration.tolist())
        if rows
    ]


def _ratio(part: float, whole: int) -> float | None:
    return part / whole if whole else None
