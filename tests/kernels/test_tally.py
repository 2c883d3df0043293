"""One-pass metrics against scikit-learn's, on the scores that summaries usually get wrong."""

import numpy as np
import pytest
from sklearn import metrics
from sklearn.calibration import calibration_curve

from gatewright.flows.solvers.blas import on_threads
from gatewright.flows.stages.prediction.evaluation import evaluation_of
from gatewright.kernels.logistic import ranking
from gatewright.kernels.logistic.reference import log_probabilities
from gatewright.kernels.logistic.scorer import HostScorer
from gatewright.kernels.logistic.tally import Tally, tally_shard

RANDOM = np.random.default_rng(0)
ROWS = 120_000
NORMAL = RANDOM.normal(size=ROWS)
LABELS = NORMAL + RANDOM.logistic(size=ROWS) > 0
FEW = np.arange(ROWS) % 50_000 == 7
BINARY = {
    "tiny": (np.array([0.0, 0, 1, -1, 1]), np.array([0, 1, 1, 0, 0])),
    "constant": (np.zeros(100), LABELS[:100]),
    "one large tie": (np.maximum(NORMAL, 0), LABELS),
    "rare positives": (NORMAL + 3 * FEW, FEW),
    "rare negatives": (NORMAL, ~FEW),
    "a crowd and a tail": (np.where(NORMAL < 1, 1e-11 * NORMAL, NORMAL), LABELS),
    "saturated": (300 * NORMAL, LABELS),
}


def tallied(scores, labels, link, parts=3, threshold=None):
    total = Tally()
    for own in np.array_split(np.arange(len(labels)), parts):
        total.add(Tally.of(scores[own], labels[own].astype(np.int32), link, threshold))
    return total


@pytest.mark.parametrize("name", BINARY)
def test_two_classes(name):
    scores, labels = BINARY[name][0][:, None], BINARY[name][1]
    ours = evaluation_of(tallied(scores, labels, "sigmoid"), [0, 1])
    second = np.exp(log_probabilities(scores, "sigmoid"))[:, 1]
    close = {"abs": 5e-5 if len(labels) == ROWS else 1e-12}
    assert ours.roc_auc == pytest.approx(metrics.roc_auc_score(labels, second), **close)
    precision = metrics.average_precision_score(labels, second)
    assert ours.average_precision == pytest.approx(precision, **close)
    false, true = np.transpose(ours.roc_curve)
    assert np.trapezoid(true, false) == pytest.approx(ours.roc_auc, abs=2e-3)
    found = [(row.observed, row.predicted) for row in ours.calibration]
    assert np.transpose(found) == pytest.approx(
        np.array(calibration_curve(labels, second, n_bins=10))
    )


def test_many_classes_share_a_bounded_summary(monkeypatch):
    classes, rows = 40, 20_000
    # Each class gets the resolution that it would have among 1,000.
    monkeypatch.setattr(ranking, "SHARED_RESOLUTION", ranking.SHARED_RESOLUTION * classes // 1000)
    random = np.random.default_rng(1)
    scores = random.normal(size=(rows, classes))
    labels = (scores + random.gumbel(size=scores.shape)).argmax(axis=1)
    total = tallied(scores, labels, "softmax", parts=5)
    assert max(len(each.negatives.merged().keys) for each in total.rankings.values()) < 5000
    ours = evaluation_of(total, list(range(classes)))
    probabilities = np.exp(log_probabilities(scores, "softmax"))
    auc = metrics.roc_auc_score(labels, probabilities, multi_class="ovr")
    precision = metrics.average_precision_score(labels, probabilities)
    assert (ours.roc_auc, ours.average_precision) == pytest.approx((auc, precision), abs=2e-5)
    assert ours.calibration is None


def test_only_classes_that_occur_are_ranked():
    scores = np.random.default_rng(2).normal(size=(50, 3))
    labels = np.arange(50) % 2 * 2
    probabilities = np.exp(log_probabilities(scores, "softmax"))
    each = [metrics.roc_auc_score(labels == index, probabilities[:, index]) for index in (0, 2)]
    ours = evaluation_of(tallied(scores, labels, "softmax"), [0, 1, 2])
    assert ours.roc_auc == pytest.approx(np.mean(each))
    alone = evaluation_of(tallied(scores, labels * 0, "softmax"), [0, 1, 2])
    assert (alone.roc_auc, alone.average_precision, alone.roc_curve) == (None, None, [])


@pytest.mark.parametrize("outputs", [1, 3, 10])
@pytest.mark.parametrize("features", [7, 101])
def test_equal_rows_tie_wherever_they_stand_in_a_shard(outputs, features):
    random = np.random.default_rng(3)
    rows = np.tile(random.normal(size=features), (2003, 1))
    labels = np.arange(len(rows), dtype=np.int32) % 2
    parameters = random.normal(size=(outputs, features + 1)) / features**0.5
    link = "sigmoid" if outputs == 1 else "softmax"
    rankings = tally_shard(
        HostScorer(parameters), link, None, (rows, labels, None)
    ).rankings.values()
    assert {len(each.negatives.merged().keys) for each in rankings} == {1}


def test_parts_that_threads_add_at_once_give_the_same_figures(monkeypatch):
    monkeypatch.setattr(ranking, "TOTAL_RESOLUTION", 100)
    monkeypatch.setattr(ranking, "LEAST_FOR_POSITIVES", 100)
    scores, labels = NORMAL[:9000].reshape(-1, 3), np.arange(3000, dtype=np.int32) % 3
    spans, total = np.split(np.arange(3000), 6), Tally()
    total.add(*(Tally.of(scores[own], labels[own], "softmax") for own in spans), each=on_threads)
    in_turn = tallied(scores, labels, "softmax", parts=6)
    assert evaluation_of(total, [0, 1, 2]) == evaluation_of(in_turn, [0, 1, 2])
