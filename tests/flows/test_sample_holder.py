"""Fits whose preconditioner is a worker's job. Any device here takes it, however small it is."""

import numpy as np
import pytest

from gatewright.accel.backends.opencl import accelerator, speculation
from gatewright.accel.backends.opencl.speculation import SpeculativeGradient
from gatewright.accel.cluster.compute import Compute
from gatewright.accel.cluster.connection import open_cluster
from gatewright.accel.worker import sample_task
from gatewright.flows.options.training import TrainSettings
from gatewright.flows.progress import Monitor
from gatewright.flows.solvers import curvature, descent, preconditioner
from gatewright.flows.solvers.momentum import Momentum
from gatewright.flows.stages.training.checkpointing import Progress
from gatewright.flows.stages.training.fit import fit
from gatewright.flows.stages.training.holders import Holders
from gatewright.flows.stages.training.plan import FitPlan
from gatewright.flows.stages.training.sample_holder import SampleHolder
from gatewright.storage.tables.writing.writer import write_batches
from support.fitting import drawn, fit_here, train_here
from support.hard_problems import hard_problem, objective_and_minimum


@pytest.fixture(autouse=True)
def builders(monkeypatch):
    """The holder of each set of inverses that is asked for."""
    holders, inverses = [], SampleHolder.inverses
    monkeypatch.setattr(SampleHolder, "inverses", lambda *a: holders.append(a[0]) or inverses(*a))
    monkeypatch.setattr(Holders, "takes_sample", True)
    monkeypatch.setattr(curvature, "DEVICE_PRODUCTS", 0)
    monkeypatch.setattr(preconditioner, "MAX_COUPLED_PARAMETERS", 6)
    return holders


def awkward(rows):
    X, y = drawn(rows, 10, 4)
    X[:, 2] += 3 * X[:, 3] + 50
    X[0, 1], y[0] = 1e8, 1
    X[:, 4:6] = 1e6 * X[:, 4:5] + [0, 1] * X[:, 5:6]
    return X, y


@pytest.mark.parametrize(("name", "value"), [("ALIKE", 0), ("MAX_DENSE_VALUES", 0)])
def test_it_takes_the_hosts_steps(name, value, builders, monkeypatch):
    monkeypatch.setattr(preconditioner, name, value)
    X, y = awkward(9000)
    on_worker = fit_here(X, y, device="reference", iterations=8)
    assert len(builders) > 1
    assert on_worker.state.basis
    monkeypatch.setattr(Holders, "takes_sample", False)
    on_host = fit_here(X, y, device="reference", iterations=8)
    assert on_worker.history[:, :2] == pytest.approx(on_host.history[:, :2], rel=1e-3)


def test_folds_whose_matrices_push_each_other_out_get_them_back(builders, monkeypatch):
    X, y = awkward(300)
    options = {"data": X, "labels": y, "l2": "auto", "folds": 2, "iterations": 3}
    roomy = train_here(**options)
    assert builders
    monkeypatch.setattr(sample_task, "KEPT_VALUES", 0)
    assert np.array_equal(train_here(**options).coef, roomy.coef)


@pytest.mark.slow
def test_newtons_method_agrees_with_every_claim_of_convergence(builders):
    converged = 0
    for seed in range(24, 36):
        X, y, weights, l2, traits = problem = hard_problem(seed)
        settings = {"l2": l2, "solver": ["momentum", "lbfgs"][seed % 2], "iterations": 300}
        fitted = fit_here(X, y, weights, **settings)
        if fitted.state.converged:
            reached, least = objective_and_minimum(problem, fitted.model, 0.0)
            assert reached - least < 1e-5 * min(1, 100 * least), (seed, traits)
            converged += 1
    assert converged >= 9
    assert len(set(builders)) >= 10


@pytest.mark.slow
def test_the_same_bits_in_this_process_after_a_resume_and_on_workers_that_lose_the_holder(
    builders, tmp_path
):
    dataset = write_batches([drawn(3000, 70, 4)], tmp_path / "data", shard_rows=512)
    plan, short = (FitPlan.of(dataset, TrainSettings(tol=0, iterations=n)) for n in (12, 8))
    with open_cluster(Compute()) as cluster:
        expected = fit(cluster, plan, Monitor()).state.point
        fit(cluster, short, Monitor(), progress := Progress())
        assert np.array_equal(fit(cluster, plan, Monitor(), progress).state.point, expected)

    class Killer(Monitor):
        def progress(self, done, total, note=""):
            if done == 8:
                name = builders[-1]._member.name
                next(own for own in cluster.local_workers if own.name == name).process.kill()

    with open_cluster(Compute(workers=2)) as cluster:
        assert np.array_equal(fit(cluster, plan, killer := Killer()).state.point, expected)
    assert sum("out of the job" in warning for warning in killer.warnings) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "alike"),
    [({}, 9), ({"loss": "ovr", "fit_intercept": False}, 0)],
    ids=["softmax with one matrix", "sigmoids with one each"],
)
def test_guesses_are_mostly_right_and_change_nothing(runtime, settings, alike, monkeypatch):
    X, y = drawn(4000, 70, 4)
    X[:, 3] = 7
    y[X[:, 0] > 1] = 0
    settings = {"device": runtime.device.id, "tol": 1e-5, **settings}
    monkeypatch.setattr(preconditioner, "ALIKE", alike)
    monkeypatch.setattr(descent.Descent, "_refresh_interval", lambda *_: 6)
    monkeypatch.setattr(accelerator, "OpenCLGradient", SpeculativeGradient)
    monkeypatch.setattr(speculation, "LONGEST_PASS_SECONDS", 0)
    expected = fit_here(X, y, **settings)

    verdicts, is_right = [], SpeculativeGradient._is_right
    monkeypatch.setattr(
        SpeculativeGradient, "_is_right", lambda *a: verdicts.append(is_right(*a)) or verdicts[-1]
    )
    monkeypatch.setattr(speculation, "SHORTEST_PASS_SECONDS", 0)
    monkeypatch.setattr(speculation, "LONGEST_PASS_SECONDS", np.inf)
    assert np.array_equal(fit_here(X, y, **settings).history[:, :2], expected.history[:, :2])
    assert sum(verdicts) >= max(3, len(verdicts) / 2)

    guesses = len(verdicts)
    verdicts.clear()
    step = Momentum.ordinary_step

    def misleading(solver, state):
        return (own := step(solver, state)) and own._replace(l2=own.l2 + 1e-3)

    monkeypatch.setattr(Momentum, "ordinary_step", misleading)
    assert np.array_equal(fit_here(X, y, **settings).history[:, :2], expected.history[:, :2])
    assert 0 < len(verdicts) < guesses
    assert not any(verdicts)
