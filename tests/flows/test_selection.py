"""Held-out rows, and the choice of a penalty by cross-validation."""

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets, linear_model
from sklearn.metrics import log_loss

from gatewright.accel.cluster.compute import Compute
from gatewright.accel.worker.gradient_task import GradientTask
from gatewright.flows import InputError
from gatewright.flows.progress import Monitor
from gatewright.flows.requests import TrainRequest
from gatewright.flows.resources import Resources
from gatewright.flows.solvers import fold_fits
from gatewright.flows.train_flow import train_flow
from gatewright.storage.tables.folds import assign_folds, assign_validation
from gatewright.storage.tables.options import ShardOptions
from gatewright.storage.tables.readers.arrays import Arrays
from gatewright.storage.tables.writing.sharding import write_dataset
from support.fitting import drawn, newton_optimum, objective_of, train_here

X, Y = drawn(300, 8, 2)
SLOW = pytest.mark.slow


def folds_of(folder, X, y, assign, *arguments):
    dataset = write_dataset(Arrays(X, y), folder / "folds", ShardOptions())
    return assign(dataset, *arguments).of_shard(dataset, 0)


class At(Monitor):
    """Acts when the progress note first holds this text."""

    def __init__(self, text, action):
        super().__init__()
        self.text, self.action = text, action

    def progress(self, done, total, note=""):
        if self.text and self.text in note:
            self.text = None
            self.action()


def interrupt():
    raise KeyboardInterrupt


def assert_same(result, expected):
    assert result.penalty_path == expected.penalty_path
    assert np.array_equal(result.coef, expected.coef)


def test_the_losses_are_scikit_learns_and_the_refit_is_a_plain_fit(tmp_path):
    X, y = datasets.load_wine(return_X_y=True)
    result = train_here(data=X, labels=y, l2="auto", folds=3, seed=7)
    path, folds = result.penalty_path, folds_of(tmp_path, X, y, assign_folds, 3, 7)
    for l2, losses in list(zip(path.candidates, path.fold_losses, strict=True))[::3]:
        peer = linear_model.LogisticRegression(C=1 / (l2 * 178), solver="newton-cholesky", tol=1e-9)
        for fold, loss in enumerate(losses):
            held = folds == fold
            expected = log_loss(y[held], peer.fit(X[~held], y[~held]).predict_proba(X[held]))
            assert loss == pytest.approx(expected, abs=2e-4)
    assert path.chosen == path.candidates[np.argmin(path.mean_losses)]
    assert all(path.converged)
    assert not result.warnings
    plain = train_here(data=X, labels=y, l2=path.chosen)
    assert result.objective == pytest.approx(plain.objective, abs=1e-7)


@pytest.mark.parametrize(("penalty", "power"), [("l2", 2), pytest.param("l1", 1, marks=SLOW)])
def test_the_grid_follows_the_scale_of_the_data(penalty, power):
    options = {"labels": Y, "folds": 2, "l2": 0, penalty: "auto"}
    usual, large = (train_here(data=X * scale, **options) for scale in (1, 1e6))
    assert large.penalty_path.chosen == pytest.approx(usual.penalty_path.chosen * 1e6**power)
    assert large.coef * 1e6 == pytest.approx(usual.coef, abs=1e-3)
    assert not large.warnings


@pytest.mark.parametrize("edge", ["strongest", pytest.param("weakest", marks=SLOW)])
def test_the_grid_grows_past_an_edge_and_a_best_value_there_is_a_warning(tmp_path, edge):
    y = np.arange(60) % 2
    first = folds_of(tmp_path, X[:60], y, assign_folds, 2) == 0
    # What either fold learns is wrong in the other, or else a wide margin settles the class.
    x = y + X[:60, 0] / 100 if edge == "weakest" else (y == first) * 1.0
    result = train_here(data=x[:, None], labels=y, l2="auto", folds=2)
    path = result.penalty_path
    assert len(path.candidates) > 9
    assert path.chosen == path.candidates[0 if edge == "strongest" else -1]
    assert f"is the {edge} that was tried" in result.warnings[0]


@pytest.mark.slow
def test_outliers_and_nearly_collinear_columns_leave_the_losses_right(tmp_path):
    start = 1.7e9 + 3e7 * X[:, 0]
    wild = np.where(np.arange(300) == 5, 1e7 * (2 * Y - 1), X[:, 2])
    data = np.column_stack([start, start + 300 * X[:, 1], wild, X[:, 3:]])
    path = train_here(data=data, labels=Y, l2="auto", folds=2, device="cpu").penalty_path
    folds, at = folds_of(tmp_path, data, Y, assign_folds, 2), path.candidates.index(path.chosen)
    for fold, loss in enumerate(path.fold_losses[at]):
        held = folds == fold
        model = newton_optimum(data[~held], Y[~held], path.chosen * 300 / np.sum(~held))
        assert loss == pytest.approx(objective_of(*model, data[held], Y[held], 0), rel=1e-3)


@pytest.mark.parametrize("size", [pytest.param(300, marks=SLOW), 1e7])
def test_one_wild_row_counts_as_in_scikit_learns_log_loss(tmp_path, size):
    data = X.copy()
    data[5] = X[Y[5] != Y].mean(axis=0) * size
    path = train_here(data=data, labels=Y, l2="auto", folds=2).penalty_path
    folds = folds_of(tmp_path, data, Y, assign_folds, 2)
    held, l2 = folds == folds[5], path.candidates[-1]
    peer = linear_model.LogisticRegression(C=1 / (l2 * 300), tol=1e-9).fit(data[~held], Y[~held])
    expected = log_loss(Y[held], peer.predict_proba(data[held]))
    assert path.fold_losses[-1][folds[5]] == pytest.approx(expected, rel=1e-3)


def test_a_large_model_cuts_short_only_what_cannot_win(monkeypatch):
    options = dict(zip(("data", "labels"), drawn(400, 20, 3), strict=True), l2="auto", folds=3)
    exact = train_here(**options).penalty_path
    monkeypatch.setattr(fold_fits, "LARGE_MODEL_OPERATIONS", 0)
    monkeypatch.setattr(fold_fits, "COSTLY_PASS_OPERATIONS", 1)
    quick = train_here(**options).penalty_path
    assert quick.chosen == exact.chosen
    converged = np.array(quick.converged)
    assert converged[quick.candidates.index(quick.chosen)]
    assert not converged.all()
    np.testing.assert_allclose(
        np.array(quick.mean_losses)[converged], np.array(exact.mean_losses)[converged], atol=1e-3
    )


def test_each_shard_is_loaded_once_and_a_pass_serves_many_fits(monkeypatch):
    prepared, prepare = [], GradientTask._prepare
    monkeypatch.setattr(
        GradientTask,
        "_prepare",
        lambda task, at, **more: prepared.append(at) or prepare(task, at, **more),
    )
    path = train_here(data=X, labels=Y, l2="auto", shard_rows=100).penalty_path
    assert sorted(prepared) == [0, 1, 2]
    assert path.passes < 2.5 * len(path.candidates)


@pytest.mark.parametrize(
    ("options", "moment", "is_large"),
    [
        pytest.param({"l1": "auto", "solver": "lbfgs"}, "pass 7", False, marks=SLOW),
        ({"l2": "auto"}, "pass 5", True),
        pytest.param({"l2": "auto", "validation": 0.2}, "iteration 0", False, marks=SLOW),
    ],
    ids=str,
)
def test_a_resumed_choice_is_the_undisturbed_one(tmp_path, monkeypatch, options, moment, is_large):
    monkeypatch.setattr(fold_fits, "LARGE_MODEL_OPERATIONS", 0 if is_large else np.inf)
    options = {"data": X, "labels": Y, "folds": 3, **options}
    expected = train_here(**options)
    options["out"] = tmp_path / "run"
    with pytest.raises(KeyboardInterrupt):
        train_here(At(moment, interrupt), **options)
    with pytest.raises(InputError, match="--seed was 0 and is now 1"):
        train_here(**options, resume=True, seed=1)
    assert_same(train_here(At("pass 2", interrupt), **options, resume=True), expected)


@pytest.mark.slow
def test_neither_workers_nor_their_loss_nor_streaming_change_a_bit():
    X, y = drawn(3000, 30, 2)
    options = {"data": X, "labels": y, "l2": "auto", "shard_rows": 400, "class_weight": "balanced"}
    expected = train_here(device="cpu", **options)
    compute = Compute(device="cpu", workers=2, device_memory=170_000)
    with Resources(compute, None, is_lasting=False) as resources:
        monitor = At("pass 6", lambda: resources.cluster.local_workers[0].process.kill())
        result = train_flow(TrainRequest.of(options), resources, monitor)
    assert any(worker.lost for worker in result._workers)
    assert_same(result, expected)


def test_held_out_rows_have_no_part_in_the_fit_or_the_choice(tmp_path):
    held = folds_of(tmp_path, X, Y, assign_validation, 0.2) == 0
    options = {"l2": "auto", "folds": 2, "penalize": "standardized"}
    result = train_here(data=X, labels=Y, validation=0.2, **options)
    assert_same(result, train_here(data=X[~held], labels=Y[~held], **options))
    scores = X[held] @ result.coef[0] + result.intercept
    assert result.rows == 240
    assert result.validation_log_loss == pytest.approx(log_loss(Y[held], 1 / (1 + np.exp(-scores))))


@pytest.mark.slow
def test_groups_keep_copies_of_a_row_from_flattering_a_weak_penalty():
    X, y = drawn(40, 20, 2, strength=0.3)
    frame = pd.DataFrame(np.repeat(X, 5, axis=0)).add_prefix("x")
    frame = frame.assign(y=np.repeat(y, 5), patient=np.arange(200) // 5)
    options = {"data": frame, "label": "y", "l2": "auto", "folds": 3}
    leaky = train_here(**options, ignore=["patient"]).penalty_path
    assert train_here(**options, group="patient").penalty_path.chosen > 10 * leaky.chosen
    assert "No rows are held out" in train_here(data=frame, label="y", group="patient").warnings[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"l2": "auto", "l1": "auto"}, "each choose one penalty"),
        ({"l2": "best"}, "--l2 best: Give a finite number .* or auto"),
        ({"l1": -1}, "at least 0"),
        ({"l2": "inf"}, "finite"),
        ({"folds": 3}, "--folds goes with --l2 auto"),
        ({"l2": "auto", "solver": "bgd"}, "cannot choose a penalty"),
    ],
    ids=str,
)
def test_settings_that_choose_nothing_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        TrainRequest.of({"data": "table.csv", **options})
