"""Sparse fits reach the optimum that a dense fit, or Newton's method in float64, finds."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from gatewright.flows.progress import Monitor
from gatewright.flows.solvers.path import Path
from gatewright.flows.solvers.sparse import objective, preconditioner
from gatewright.flows.solvers.sparse.curvature import SparseCurvature
from gatewright.flows.stages.training.reducer import Reducer
from gatewright.flows.stages.training.remarks import convergence_warning
from gatewright.storage import stretches
from support.fitting import fit_here, train_here
from support.hard_problems import Hard
from support.sparse_problems import (
    SparseHard,
    bundled_words,
    easy_problem,
    hard_sparse_problem,
    is_separable,
    narrowed,
    widened,
    words,
)

GAP = 50 * 1e-4**2
SLOW = pytest.mark.slow


@pytest.fixture(autouse=True)
def a_sample_that_misses_rows(monkeypatch):
    monkeypatch.setattr(objective, "SAMPLE_ROWS", 300)


def fit_sparse(X, y, weights=None, **settings):
    fit = fit_here(widened(X), y, weights, device="reference", **settings)
    assert fit.model.is_sparse
    return fit


def gap_of(fit, X, y, l2=0.0):
    return SparseHard(Hard(X, y, None, l2, []), 0.0).gap(fit.model)


@pytest.mark.parametrize(
    ("classes", "has_dense_part", "settings"),
    [
        (2, True, {"solver": "lbfgs", "l1": 3e-3, "l2": 0}),
        (3, True, {"l1": 3e-3, "l2": 3e-3, "class_weight": "balanced"}),
        (3, True, {"loss": "ovr", "penalize": "standardized", "l2": 0.01}),
        (3, True, {"fit_intercept": False}),
        (2, False, {"solver": "lbfgs", "class_weight": "balanced"}),
        (3, False, {"loss": "ovr", "l1": 3e-3, "l2": 0, "fit_intercept": False}),
    ],
    ids=str,
)
def test_a_sparse_fit_is_the_dense_one(classes, has_dense_part, settings):
    X, y = easy_problem(classes=classes)
    X = np.delete(X, np.s_[14:17], axis=1)  # With the regions, an L1 term has many minima.
    X = X if has_dense_part else X[:, np.count_nonzero(X, axis=0) < len(X) / 5]
    weights = np.random.default_rng(0).integers(0, 4, len(y)).astype(float)
    sparse = fit_sparse(X, y, weights, tol=1e-5, **settings)
    dense = fit_here(X, y, weights, device="reference", tol=1e-6, **settings)
    assert sparse.state.converged
    assert not sparse.state.is_exact
    assert sparse.state.value == pytest.approx(dense.state.value, abs=1e-7)
    coef = narrowed(sparse.model, X.shape[1]).coef
    assert coef == pytest.approx(dense.model.coef, abs=2e-3)
    assert np.array_equal(coef == 0, dense.model.coef == 0)


@pytest.mark.parametrize(
    ("classes", "settings"), [(2, {"l1": 3e-3, "l2": 0}), (3, {"solver": "lbfgs"})], ids=str
)
def test_stretches_give_the_same_bits_on_any_cores(monkeypatch, classes, settings):
    X, y = easy_problem(classes=classes)
    given = X, y, 1.0 + np.arange(len(y)) % 3
    whole = fit_sparse(*given, iterations=6, **settings)
    monkeypatch.setattr(stretches, "STRETCH_VALUES", 25)
    fits = []
    for cores in (1, 2):
        monkeypatch.setattr(stretches, "CPU_COUNT", cores)
        fits.append(fit_sparse(*given, iterations=6, **settings))
    assert np.array_equal(fits[0].model.coef, fits[1].model.coef)
    assert fits[0].history[:, :2] == pytest.approx(whole.history[:, :2], rel=1e-3)


def test_sizes_beside_words_converge_in_float32():
    """They span seven powers of ten, and one class has only small ones."""
    random = np.random.default_rng(0)
    y = random.integers(5, size=3000)
    typical, range_ = np.array([[8, 9, 10, 11, 13], [0.3, 2, 2, 3, 2]])[:, y]
    X = np.column_stack([np.exp(random.normal(typical, range_)), words(y, 40, random)])
    fit = fit_sparse(X, y)
    assert fit.state.converged
    assert not fit.state.is_exact
    assert fit.state.iteration < 40
    assert gap_of(fit, X, y, l2=1 / len(y)) < GAP


def test_rare_words_are_penalised_as_scikit_learn_does_by_default():
    X, y = bundled_words()
    X = np.hstack([X, np.eye(len(y))])  # Each row has a word of its own.
    theirs = LogisticRegression(tol=1e-8).fit(widened(X), y)
    assert fit_sparse(X, y).model.coef == pytest.approx(theirs.coef_, abs=2e-3)


def test_damping_saves_passes_on_rare_words_and_shrinks_no_gradient(monkeypatch):
    random = np.random.default_rng(0)
    X = (random.random((600, 1300)) < 8 / np.arange(20, 1320)).astype(float)
    y = (X @ random.normal(0, 0.5, 1300) + random.logistic(size=600) > 0).astype(int)
    damped = fit_sparse(X, y, l2=3e-4)
    monkeypatch.setattr(preconditioner, "DAMPING_OF_PENALTY", 0)
    plain = fit_sparse(X, y, l2=3e-4)
    assert damped.state.iteration < plain.state.iteration
    assert damped.state.value == pytest.approx(plain.state.value, abs=1e-7)
    assert damped.history[0, 1] == plain.history[0, 1]


def test_the_lasso_is_not_slowed_by_words_that_stand_in_for_each_other():
    X, y = bundled_words()
    l1 = 0.5 / len(y)
    fit = fit_sparse(X, y, l2=0, l1=l1)
    assert fit.state.converged
    assert fit.state.iteration < 300
    model = narrowed(fit.model, X.shape[1])
    coef = model.coef[0]
    slopes = X.T @ (expit(X @ coef + model.intercept) - y) / len(y) / l1
    assert np.abs(slopes[coef == 0]).max() < 1.01
    assert slopes[coef != 0] == pytest.approx(-np.sign(coef[coef != 0]), abs=0.01)


@pytest.mark.parametrize("settings", [{}, {"class_weight": "balanced"}, {"loss": "ovr"}], ids=str)
def test_the_first_curvature_is_what_a_pass_would_give(monkeypatch, settings):
    diagonal, pairs = SparseCurvature.diagonal, []

    def both(self, parameters):
        pairs.append((diagonal(self, parameters), self.data.curvatures(parameters)))
        return pairs[-1][0]

    monkeypatch.setattr(SparseCurvature, "diagonal", both)
    X, y = easy_problem(classes=3)
    fit_sparse(X, y, np.arange(len(y)) % 3.0, iterations=1, tol=0, **settings)
    assert pairs[0][0] == pytest.approx(pairs[0][1], rel=0.01)


def test_plain_descent_takes_the_dense_steps_and_knows_when_it_is_done():
    X, y = easy_problem()
    X, settings = X[:, 2:], {"solver": "bgd", "l2": 0.1, "momentum": 0.7, "iterations": 300}
    sparse, dense = fit_sparse(X, y, **settings), fit_here(X, y, device="reference", **settings)
    assert sparse.history[:20, 0] == pytest.approx(dense.history[:20, 0], abs=1e-7)
    assert sparse.state.converged
    assert gap_of(sparse, X, y, l2=0.1) < GAP


@pytest.mark.parametrize(
    "seed", [2, 8, 16, *(pytest.param(seed, marks=SLOW) for seed in (0, 1, 3, 6, 7, 9, 12, 17, 25))]
)
def test_converged_means_that_newton_agrees(seed):
    hard = hard_sparse_problem(seed)
    X, y, weights, l2, traits = hard.problem
    fit = fit_sparse(X, y, weights, l2=l2, l1=hard.l1, solver=["momentum", "lbfgs"][seed % 2])
    assert fit.state.converged, traits
    assert hard.gap(fit.model) < GAP, traits


def test_rounded_rows_are_judged_in_float64(monkeypatch):
    evaluate = Reducer.evaluate

    def tilted(self, parameters):
        value, gradient = evaluate(self, parameters)
        return value + 1e-3 * parameters[0, 5], gradient + 1e-3 * (np.arange(gradient.size) == 5)

    monkeypatch.setattr(Reducer, "evaluate", tilted)
    monkeypatch.setattr(Reducer, "is_rounded", True)
    X, y = easy_problem()
    fit = fit_sparse(X, y)
    assert fit.state.converged
    assert gap_of(fit, X, y, l2=1 / len(y)) < GAP


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("culprit", ["none", "a level", "a region but for one city"])
def test_without_a_penalty_a_missing_minimum_is_named(classes, culprit):
    X, y = easy_problem(600, classes)
    X = np.delete(X[:, :20], 2, axis=1)  # The first city is the rest of its region.
    if culprit != "none":
        in_first_city = (X[:, 13] == 1) & ~X[:, 2:5].any(axis=1)
        y[X[:, 7] == 1 if culprit == "a level" else in_first_city] = 0
    fit = fit_sparse(X, y, l2=0)
    assert is_separable(X, y) == (culprit != "none")
    if culprit == "none":
        assert fit.state.converged
        assert gap_of(fit, X, y) < GAP
    else:
        feature = 3 * (7 if culprit == "a level" else 13) + 1
        assert fit.state.stop == "separation"
        assert feature in fit.state.separating_columns
        name = fit.model.schema.feature_names[fit.state.separating_columns[0]]
        assert f"'{name}'" in convergence_warning(fit, fit.settings)


def test_a_step_that_plainly_rises_is_refused_whatever_its_slopes(monkeypatch):
    evaluate, gradients = Reducer.evaluate, []

    def garbled_once(self, parameters):
        value, gradient = evaluate(self, parameters)
        gradients.append(gradient)
        return (1e6, gradients[0]) if len(gradients) == 2 else (value, gradient)

    monkeypatch.setattr(Reducer, "evaluate", garbled_once)
    fit = fit_sparse(*easy_problem())
    assert fit.state.converged
    assert np.diff(fit.history[:, 0]).max() < 1e-6


@SLOW
def test_without_a_penalty_rare_words_still_give_a_usable_model():
    random = np.random.default_rng(0)
    y = random.integers(8, size=500)
    X = np.hstack([words(y, 100, random), random.random((500, 700)) < 2 / np.arange(40, 740)])
    fit = fit_sparse(X, y, l2=0)
    assert fit.state.stop == "separation"
    assert np.diff(fit.history[:, 0]).max() < 1e-6
    assert np.abs(fit.model.coef).max() < 1e4


@pytest.mark.parametrize(
    "settings",
    [{"l2": "auto"}, pytest.param({"l1": "auto", "class_weight": "balanced"}, marks=SLOW)],
    ids=str,
)
def test_cross_validation_gives_the_dense_losses(settings):
    X, y = easy_problem()
    options = {"labels": y, "sample_weight": 1.0 + np.arange(len(y)) % 3, "folds": 3, **settings}
    sparse, dense = (train_here(data=own, **options).penalty_path for own in (widened(X), X))
    assert sparse.chosen == dense.chosen
    losses = [path.fold_losses[path.candidates.index(path.chosen)] for path in (sparse, dense)]
    assert losses[0] == pytest.approx(losses[1], abs=2e-4)


def test_a_path_keeps_only_the_points_that_it_needs(monkeypatch):
    follow, ends = Path.follow, []
    monkeypatch.setattr(Path, "follow", lambda *given: ends.append(follow(*given)) or ends[-1])
    X, y = easy_problem(100)
    train_here(data=widened(X[:, 2:]), labels=y, l2="auto", folds=2, tol=0.01)
    kept = [own.strength for own in ends[0].done if own.points.size]
    assert len(ends[0].done) > 5
    assert set(kept) == {own.strength for own in (ends[0].best, *ends[0].done[-2:])}


class Interrupt(Monitor):
    def __init__(self, text):
        super().__init__()
        self.text = text

    def progress(self, done, total, note=""):
        if self.text in note:
            raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("options", "moment"),
    [
        ({"l1": 1e-3}, "iteration 5,"),
        pytest.param({"l2": 0, "tol": 1e-8}, "iteration 12,", marks=SLOW),
        pytest.param({"l1": "auto", "folds": 2}, "pass 9", marks=SLOW),
    ],
    ids=str,
)
def test_a_resumed_fit_is_the_undisturbed_one(tmp_path, options, moment):
    X, y = easy_problem()
    options = {"data": widened(X[:, :20]), "labels": y, **options}
    expected = train_here(**options)
    with pytest.raises(KeyboardInterrupt):
        train_here(Interrupt(moment), out=tmp_path / "run", **options)
    result = train_here(out=tmp_path / "run", resume=True, **options)
    assert result.converged
    assert np.array_equal(result.coef, expected.coef)


def test_a_warm_start_at_the_optimum_is_done_at_once(tmp_path):
    X, y = easy_problem(classes=3)
    first = train_here(data=widened(X), labels=y, tol=1e-5, out=tmp_path / "run")
    again = train_here(data=widened(X), labels=y, warm_start=tmp_path / "run")
    assert again.converged
    assert again.iterations == 0 < first.iterations
