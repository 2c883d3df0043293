"""Solvers reach the optimum that an independent float64 method finds."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy.special import expit
from sklearn import datasets, linear_model
from threadpoolctl import threadpool_info, threadpool_limits

from gatewright.flows.solvers import preconditioner
from gatewright.flows.solvers.curvature import Curvature
from gatewright.flows.solvers.descent import Descent
from gatewright.flows.stages.training import reducer
from gatewright.storage.errors import InputError, RunError
from support.fitting import drawn, fit_here, newton_optimum, objective_of


def assert_optimal(fit, X, y, l2=None, steps=30):
    l2 = 1 / len(y) if l2 is None else l2
    coef, intercept = newton_optimum(X, y, l2, start=fit.model, steps=steps)
    reached = objective_of(fit.model.coef, fit.model.intercept, X, y, l2)
    assert fit.state.converged
    assert reached - objective_of(coef, intercept, X, y, l2) < 1e-7
    assert fit.state.value == pytest.approx(reached, abs=1e-6)
    errors = fit.model.coef - coef
    errors -= errors.mean(axis=0) * (len(coef) > 1)
    spreads = np.median(np.abs(X - np.median(X, axis=0)), axis=0)
    assert np.abs(errors * spreads).max() < 5e-3


@pytest.mark.parametrize("name", ["breast_cancer", "wine", "digits"])
def test_unscaled_tables_need_no_tuning(solver, name):
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    fit = fit_here(X, y, solver=solver)
    assert_optimal(fit, X, y, steps=4)
    assert fit.state.iteration < 60


@pytest.mark.parametrize("solver", ["momentum", "lbfgs"])
def test_a_small_fit_takes_newtons_few_steps(solver):
    X, y = drawn(1000, 20, 2)
    fit = fit_here(X, y, solver=solver, device="reference")
    assert_optimal(fit, X, y)
    assert fit.state.iteration <= 6


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("size", [1e6, 1e12])
@pytest.mark.parametrize("labels", [[0, 0, 0], [1, 1, 1], [0, 1, 0]], ids=str)
def test_unix_times_and_huge_outliers(solver, classes, size, labels):
    X, y = drawn(3000, 5, classes)
    X[:, 0] = 1.7e9 + 3e7 * X[:, 0]
    X[:3, 1], y[:3] = size * np.arange(1, 4), labels
    assert_optimal(fit_here(X, y, solver=solver), X, y)


@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(8), marks=pytest.mark.slow)])
def test_a_devices_rounding_does_not_hide_an_outliers_tail(solver, seeds, monkeypatch):
    exact, random = reducer.decode, np.random.default_rng(0)

    def rounded(sums, problem):
        loss, gradient = exact(sums, problem)
        noise = 2e-6 * random.normal(size=gradient.shape)
        noise[:, 1] = 0  # Rounding is in proportion to a column's ordinary values.
        return loss, gradient + noise

    monkeypatch.setattr(reducer, "decode", rounded)
    for seed in seeds:
        X, y = drawn(200, 5, 2, seed)
        X[:, 0] = 1.7e9 + 3e7 * X[:, 0]
        X[:, 2] = X[:, 0] + 1e5 + 1e4 * X[:, 2]
        X[:3, 1], y[:3] = 1e11 * np.arange(1, 4), 0
        fit = fit_here(X, y, solver=solver, device="reference")
        reached = objective_of(fit.model.coef, fit.model.intercept, X, y, 1 / 200)
        assert fit.state.converged
        assert (
            reached - objective_of(*newton_optimum(X, y, 1 / 200, fit.model), X, y, 1 / 200) < 1e-6
        )


def test_the_curvature_is_rarely_looked_at_however_large_the_data(monkeypatch):
    at, looks = Curvature.at, []
    monkeypatch.setattr(Curvature, "at", lambda *given: looks.append(1) or at(*given))
    interval = Descent._refresh_interval

    def as_if_on_a_billion_rows(self, state):
        with monkeypatch.context() as patch:
            patch.setattr(self.objective, "rows", 10**9)
            return interval(self, state)

    monkeypatch.setattr(Descent, "_refresh_interval", as_if_on_a_billion_rows)
    fit_here(*drawn(3000, 784, 10), tol=0, iterations=40)
    assert 2 < len(looks) < 16


def test_outliers_that_fit_the_model_do_not_shrink_its_coefficient(solver):
    X, y = drawn(5000, 3, 2)
    clean = fit_here(X[3:], y[3:], l2=0).model.coef
    X[:3, 1], y[:3] = 1e9, clean[0, 1] > 0
    assert fit_here(X, y, solver=solver, l2=0).model.coef == pytest.approx(clean, abs=1e-3)


@pytest.mark.parametrize(
    "limits",
    [{}, {"MAX_DENSE_VALUES": 0}, {"MAX_DENSE_COLUMNS": 0}],
    ids=["dense for each class", "shared", "diagonal"],
)
def test_every_preconditioner_on_more_rows_than_the_sample(solver, limits, monkeypatch):
    for name, value in {"MAX_COUPLED_PARAMETERS": 8, **limits}.items():
        monkeypatch.setattr(preconditioner, name, value)
    X, y = drawn(20_000, 10, 4)
    X[:, 2] += 3 * X[:, 3] + 50
    X[:3, 1], y[:3] = [1e8, 2e8, 3e8], 1
    assert_optimal(fit_here(X, y, solver=solver), X, y, steps=5)


@pytest.mark.parametrize("dtype", [np.float64, np.uint8])
def test_a_constant_column_gets_nothing_and_moves_nothing(solver, dtype):
    X, y = drawn(500, 3, 3)
    X = (100 + 20 * X).astype(dtype)
    wider = fit_here(np.insert(X, 1, 7, axis=1), y, solver=solver, l2=0, tol=1e-6).model
    plain = fit_here(X, y, solver=solver, l2=0, tol=1e-6).model
    assert not wider.coef[:, 1].any()
    assert np.delete(wider.coef, 1, axis=1) == pytest.approx(plain.coef, abs=1e-6)
    assert wider.intercept == pytest.approx(plain.intercept, abs=1e-3)


def test_shifting_a_feature_moves_only_the_intercept(solver):
    X, y = drawn(500, 3, 2)
    plain = fit_here(X, y, solver=solver).model
    shifted = fit_here(X + np.array([0, 10_000, 0]), y, solver=solver).model
    assert shifted.coef == pytest.approx(plain.coef, abs=1e-7)
    assert shifted.intercept == pytest.approx(plain.intercept - 1e4 * plain.coef[0, 1], abs=1e-3)


def test_duplicate_columns_and_separable_classes_end_finitely(solver):
    X, y = drawn(500, 3, 2)
    single = fit_here(X, y, solver=solver, l2=0).model.coef[0]
    double = fit_here(X[:, [0, 1, 2, 1]], y, solver=solver, l2=0)
    assert double.duplicate_columns == [(1, 3)]
    assert double.model.coef[0] == pytest.approx(single[[0, 1, 2, 1]] * [1, 0.5, 1, 0.5], abs=1e-3)
    separable = fit_here(X, X[:, 0] > 0, solver=solver, l2=0)
    assert separable.state.value < 1e-6
    assert np.isfinite(separable.model.coef).all()
    assert separable.state.iteration < 100


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("ridge", [0, 0.01])
def test_lasso_and_elastic_net_have_scikit_learns_zeros(solver, classes, ridge):
    X, y = drawn(400, 12, classes)
    X[:, 1] += X[:, 0] + 2
    total = ridge + 0.03
    peer = linear_model.LogisticRegression(
        C=1 / (400 * total), l1_ratio=0.03 / total, solver="saga", tol=1e-10, max_iter=10**5
    ).fit(X, y)
    fit = fit_here(X, y, solver=solver, l1=0.03, l2=ridge, tol=1e-7)
    assert fit.state.converged
    assert 0 < np.count_nonzero(fit.model.coef) < fit.model.coef.size
    assert np.array_equal(fit.model.coef == 0, peer.coef_ == 0)
    assert fit.model.coef == pytest.approx(peer.coef_, abs=1e-4)


@pytest.mark.parametrize("difference", [1e-2, 1e-4])
def test_a_lasso_on_nearly_equal_columns_converges_at_the_optimum(solver, difference):
    X, y = drawn(1000, 4, 2)
    X[:, 1] = X[:, 0] + difference * X[:, 1]
    X *= 1e6  # beside such values, the L1 term is negligible
    best = objective_of(*newton_optimum(X, y, 1e-3), X, y, 1e-3, l1=1e-3)
    fit = fit_here(X, y, solver=solver, l1=1e-3)
    assert fit.state.converged
    assert objective_of(fit.model.coef, fit.model.intercept, X, y, 1e-3, l1=1e-3) < best + 1e-6


def test_one_vs_rest_is_a_binary_model_for_each_class(solver):
    X, y = drawn(600, 4, 3)
    model = fit_here(X, y, solver=solver, loss="ovr", tol=1e-6).model
    for label in range(3):
        coef, intercept = newton_optimum(X, (y == label).astype(int), 1 / 600)
        assert model.coef[label] == pytest.approx(coef[0], abs=1e-4)
        assert model.intercept[label] == pytest.approx(intercept[0], abs=1e-4)


def test_standardised_penalty_is_the_raw_one_on_standardised_features():
    X, y = drawn(300, 3, 3)
    X *= [1e-3, 1, 1e4]
    deviations = X.std(axis=0, ddof=1)
    model = fit_here(X, y, l2=0.1, penalize="standardized", tol=1e-6).model
    assert model.coef * deviations == pytest.approx(
        newton_optimum(X / deviations, y, 0.1)[0], abs=1e-4
    )


def test_row_weights_count_as_repeats():
    X, y = drawn(300, 3, 3)
    counts = np.random.default_rng(0).integers(0, 4, 300)
    weighted = fit_here(X, y, counts, tol=1e-7).model
    repeated = fit_here(X.repeat(counts, axis=0), y.repeat(counts), tol=1e-7).model
    assert weighted.coef == pytest.approx(repeated.coef, abs=1e-5)


@pytest.mark.parametrize("ignored", [3, 700])
def test_rows_of_weight_zero_may_hold_anything(ignored):
    X, y = drawn(1000, 4, 3)
    weights = np.random.default_rng(0).uniform(size=1000)
    X[:, 2] = 0.1
    X[:ignored, 1:3], weights[:ignored] = -999_999, 0
    model = fit_here(X, y, weights, tol=1e-6).model
    without = fit_here(X[ignored:], y[ignored:], weights[ignored:], tol=1e-6).model
    assert model.coef == pytest.approx(without.coef, abs=1e-4)
    assert not model.coef[:, 2].any()


@pytest.mark.parametrize("options", [{"class_weight": "balanced"}, {"fit_intercept": False}])
@pytest.mark.parametrize("dtype", [np.float64, np.uint8])
def test_options_that_scikit_learn_shares(options, dtype):
    X, y = drawn(800, 3, 3)
    X, y = (60 + 12 * X).astype(dtype), np.where(np.arange(800) % 3 == 0, y, 0)
    peer = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-10, **options).fit(X, y)
    model = fit_here(X, y, tol=1e-6, **options).model
    assert model.coef == pytest.approx(peer.coef_, abs=1e-5)
    assert model.intercept == pytest.approx(peer.intercept_, abs=1e-3)


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_bgd_is_the_plain_recipe(dtype):
    X, y = datasets.load_digits(return_X_y=True)
    X = X.astype(dtype) + dtype(0.5)
    X = X[:, X.std(axis=0) > 0]
    rows = np.column_stack([X / 16, np.ones(len(X))])
    weights = velocity = np.zeros((10, rows.shape[1]))
    for _ in range(30):
        gradient = (expit(rows @ weights.T) - np.eye(10)[y]).T @ rows
        velocity = 0.95 * velocity + 0.3 / len(X) * gradient
        weights = weights - velocity
    fit = fit_here(
        X, y, reading={"divide_by": 16}, loss="ovr", solver="bgd", l2=0, iterations=30, tol=0
    )
    assert (fit.state.iteration, fit.state.converged, len(fit.history)) == (30, False, 31)
    assert np.column_stack([fit.model.coef, fit.model.intercept]) == pytest.approx(
        weights, abs=1e-4
    )


def test_bgd_converges_on_easy_data_and_gives_advice_when_it_blows_up():
    X, y = drawn(500, 3, 2)
    assert_optimal(fit_here(X, y, solver="bgd", momentum=0.5, iterations=1000), X, y)
    with pytest.raises(RunError, match=r"diverged at iteration \d+\. Use the default"):
        fit_here(X * 1e25, y, solver="bgd")


def test_no_tolerance_runs_every_iteration_and_stays_at_the_optimum(solver):
    X, y = drawn(200, 2, 2)
    fit = fit_here(X, y, solver=solver, tol=0, iterations=300)
    assert (fit.state.iteration, fit.state.stop) == (300, "iterations")
    assert fit.model.coef == pytest.approx(newton_optimum(X, y, 1 / 200)[0], abs=1e-5)


@pytest.mark.parametrize(("rows", "features", "classes"), [(3000, 4, 1000), (60, 20_000, 3)])
def test_shapes_past_other_tools_limits(rows, features, classes):
    X, _ = drawn(rows, features, 2)
    y = np.arange(rows) % classes
    model = (fit := fit_here(X.astype(np.float32), y, l2=0.05)).model
    probabilities = np.exp(model.log_probabilities(X @ model.coef.T + model.intercept))
    gradient = (probabilities - np.eye(classes)[y]).T @ X / rows + 0.05 * model.coef
    assert fit.state.converged
    assert np.abs(gradient).max() < 1e-4


def test_the_bits_do_not_depend_on_the_calling_thread_or_its_blas_limit():
    X, y = drawn(3000, 20, 3)
    with threadpool_limits(1):
        expected = fit_here(X, y).model.coef
    with threadpool_limits(2), ThreadPoolExecutor(2) as threads:
        before = threadpool_info()
        fits = list(threads.map(lambda _: fit_here(X, y), range(3)))
        assert threadpool_info() == before
    assert all(np.array_equal(fit.model.coef, expected) for fit in fits)


def test_inputs_past_the_limits_are_refused():
    with pytest.raises(InputError, match="past the limit of 33,554,432 coefficients"):
        fit_here(np.eye(900, 40_000, dtype=np.uint8), np.arange(900))
    X, y = drawn(100, 2, 2)
    X[0, 1] = 9.97e36
    with pytest.raises(InputError, match=r"'x2' runs from .* to 9.97e\+36.*--missing-markers"):
        fit_here(X, y)


def test_the_published_ucla_coefficients(solver, public_data):
    reading = {"label": "admit", "categorical": "rank"}
    file = public_data / "tables/ucla_admissions.csv"
    fit = fit_here(file, reading=reading, solver=solver, l2=0, tol=1e-12)
    published = [0.002264, 0.804038, -0.675443, -1.340204, -1.551464]
    assert fit.state.stop == "precision"
    assert fit.model.coef[0] == pytest.approx(published, abs=1e-5)
    assert fit.model.intercept[0] == pytest.approx(-3.989979, abs=1e-5)
    assert fit.state.value == pytest.approx(0.573147, abs=1e-6)


def test_sparks_lasso_result(solver, public_data):
    file = public_data / "tables/sample_multiclass_classification_data.txt"
    fit = fit_here(file, solver=solver, penalize="standardized", l1=0.1, l2=0, tol=1e-12)
    published = np.zeros((3, 4))
    published[0, 3], published[1, 2], published[2, 1] = 1.875722, -2.752801, -0.503642
    assert fit.state.converged
    assert np.array_equal(fit.model.coef == 0, published == 0)
    assert fit.model.coef == pytest.approx(published, abs=1e-4)
    assert fit.model.intercept == pytest.approx([0.047495, -0.422989, 0.375494], abs=1e-4)


def test_a_long_tailed_column_that_follows_others_costs_few_iterations(monkeypatch):
    monkeypatch.setattr(preconditioner, "MAX_COUPLED_PARAMETERS", 32)
    X, y = drawn(6000, 12, 4)
    X[:, 4:8] = 1e-4 * X[:, 4:8] + (X[:, :4] > 0.8) * X[:, :4]
    X[:, :4] = X[:, 4:8] + 0.02 * X[:, 8:]
    fit = fit_here(X, y)
    assert_optimal(fit, X, y, steps=5)
    assert fit.state.iteration < 15
