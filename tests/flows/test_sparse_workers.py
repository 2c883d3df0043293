"""A sparse fit gives the same bits however its shards are spread, and sends little."""

import os
import signal
import weakref
from functools import partial

import numpy as np
import pytest
from scipy.sparse import csr_array

from gatewright.accel.backends.reference.engines import NumPySparse
from gatewright.accel.worker.channel import Channel
from gatewright.flows import InputError, Session
from gatewright.flows.options.training import TrainSettings
from gatewright.flows.progress import Monitor
from gatewright.flows.requests import TrainRequest
from gatewright.flows.solvers.sparse.curvature import SparseCurvature
from gatewright.flows.stages.training import exchange
from gatewright.flows.stages.training.plan import FitPlan
from gatewright.flows.stages.training.reducer import open_reducer
from gatewright.kernels.logistic.sparse_surveys import hessian_product, of_shard
from gatewright.kernels.logistic.touched import Touched
from gatewright.storage.tables.dataset import Dataset
from gatewright.storage.tables.options import ShardOptions
from gatewright.storage.tables.readers.arrays import Arrays
from gatewright.storage.tables.writing.sharding import write_dataset
from support.cluster import Interfering
from support.fitting import train_here

SHARDS, SHARD_ROWS, USED, CLASSES = 12, 128, 3000, 3
SETTINGS = {"l2": 0.001, "tol": 0, "iterations": 12}
MODEL_BYTES = 8 * CLASSES * USED


def written(folder, *, is_banded):
    """Later rows are fuller. In a banded dataset, each shard has features of its own."""
    random, count = np.random.default_rng(0), SHARDS * SHARD_ROWS
    rows = np.repeat(np.arange(count), 20 + np.arange(count) // 100)
    band = USED // SHARDS
    own = rows // SHARD_ROWS * band + random.integers(band, size=len(rows))
    features = 1 + 2 * (own if is_banded else random.integers(USED, size=len(rows)))
    values = np.append(random.normal(size=len(rows)), 1.7e9 + random.normal(size=count))
    places = np.append(rows, np.arange(count)), np.append(features, np.zeros(count, int))
    X = csr_array((values, places), shape=(count, 1 + 2 * USED))
    source = Arrays(X, random.integers(CLASSES, size=count), None)
    dataset = write_dataset(source, folder / "data", ShardOptions(shard_rows=SHARD_ROWS))
    assert dataset.manifest.dense_features.tolist() == [0]
    return str(dataset.location)


def bits(result):
    return result.sparse_coef.data.tobytes(), result.intercept.tobytes(), result.objective


@pytest.fixture(scope="module")
def scattered(tmp_path_factory):
    return written(tmp_path_factory.mktemp("scattered"), is_banded=False)


@pytest.fixture(scope="module")
def expected(scattered):
    return bits(train_here(data=scattered, device="cpu", **SETTINGS))


def test_narrow_sums_add_up_to_the_wide_ones():
    random = np.random.default_rng(0)
    masks = np.append(random.random((3, 20)) < 0.3, np.ones((3, 1), bool), axis=1)
    first, second, third = map(Touched.of, masks)
    wide = random.integers(99, size=(3, 2, 21)) * masks[:, None]
    sums = [np.append(own, [1, 2]) for own in wide]
    both = first | second
    branch = second.within(both).added(
        both.narrowed_sums(sums[0], 2), second.narrowed_sums(sums[1], 2), 2
    )
    total = third.added(both.added(None, branch, 2), third.narrowed_sums(sums[2], 2), 2)
    assert total.tolist() == sum(sums).tolist()
    narrow = second.within(both).narrowed(both.narrowed(wide[1]))
    assert narrow.shape == (2, masks[1].sum())
    assert np.array_equal(second.widened(narrow), wide[1])


def test_a_small_budget_streams_the_shards_and_is_kept(scattered, monkeypatch):
    alive, peaks, load = weakref.WeakSet(), [], NumPySparse.load

    def counted(engine, counts, shards):
        handles = load(engine, counts, shards)
        alive.update(rows.values for _, rows in handles)
        peaks.append(sum(engine.resident_bytes(len(own), own.sparse.nnz) for own in alive))
        return handles

    monkeypatch.setattr(NumPySparse, "load", counted)
    settings = {**SETTINGS, "data": scattered, "iterations": 3}
    resident = bits(train_here(**settings))
    assert len(peaks) == 1
    budget = max(peaks) // 3
    alive.clear()
    peaks.clear()
    assert bits(train_here(device_memory=budget, **settings)) == resident
    assert len(peaks) > 2 * SHARDS
    assert budget / 2 < max(peaks) <= budget
    with pytest.raises(InputError, match=r"One shard takes .* --device-memory"):
        train_here(device_memory=budget // 4, **settings)


def test_the_model_counts_in_the_budget(scattered):
    with pytest.raises(InputError, match=r"beside the model's .* Raise --device-memory\.$"):
        train_here(data=scattered, device="cpu", device_memory=2 * MODEL_BYTES, **SETTINGS)


@pytest.mark.slow
def test_a_streamed_fit_that_is_resumed_gives_the_same_bits(scattered, expected, tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    settings = {"data": scattered, "device": "cpu", "out": tmp_path / "run", **SETTINGS}
    with pytest.raises(KeyboardInterrupt):
        train_here(Interfering({5: interrupt}), **settings)
    assert bits(train_here(resume=True, device_memory=400_000, **settings)) == expected


@pytest.mark.slow
def test_streaming_workers_that_lose_one_give_the_same_zeros(scattered):
    lasso = {"l2": 0, "l1": 0.001}
    alone = train_here(data=scattered, device="cpu", **SETTINGS | lasso)
    assert 0 < alone.sparse_coef.nnz < USED * CLASSES / 2
    with Session(device="cpu", workers=2, device_memory=400_000, progress=False) as session:
        cluster = session._resources.cluster
        cluster.client.wait_for_workers(2, timeout=120)
        result = run(session, scattered, {4: cluster.local_workers[1].process.kill}, **lasso)
    assert bits(result) == bits(alone)
    assert sum("out of the job" in warning for warning in result.warnings) == 1


@pytest.fixture(scope="module")
def session(expected):
    """After `expected`, so that the workers find the kernels compiled."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GATEWRIGHT_TIMEOUT", "6")
        patch.setattr(exchange, "FEW_PARAMETERS", 0)
        patch.setattr("gatewright.flows.stages.training.holders.FIRST_REVIEW", 1000)
        with Session(device="cpu", workers=4, progress=False) as opened:
            opened._resources.cluster.client.wait_for_workers(4, timeout=120)
            yield opened


@pytest.fixture
def traffic(monkeypatch):
    """For each pass of one model, the sizes of the driver's long messages."""
    sizes, passes = [], []
    send, receive, total = Channel.send, Channel.receive, exchange.Exchange.total

    def sending(channel, *parts):
        sizes.append(sum(map(len, parts)))
        send(channel, *parts)

    def receiving(channel):
        sizes.append(len(message := receive(channel)))
        return message

    def counted(*arguments):
        sizes.clear()
        result = total(*arguments)
        passes.append([size for size in sizes if size > 2000])
        return result

    monkeypatch.setattr(Channel, "send", sending)
    monkeypatch.setattr(Channel, "receive", receiving)
    monkeypatch.setattr(exchange.Exchange, "total", counted)
    return passes


def run(session, data, actions=(), **options):
    request = TrainRequest.of({"data": data, **SETTINGS, **options})
    return session.run(request, Interfering(actions))


@pytest.mark.slow
def test_workers_exchange_only_the_columns_that_they_touch(session, traffic, tmp_path):
    banded = written(tmp_path, is_banded=True)
    spread = bits(run(session, banded))
    assert {len(sizes) for sizes in traffic} == {2 * 4}
    assert max(map(sum, traffic)) < 2.1 * MODEL_BYTES
    assert spread == bits(train_here(data=banded, device="cpu", **SETTINGS))


@pytest.mark.slow
def test_workers_that_touch_most_columns_form_a_tree(session, scattered, expected, traffic):
    assert bits(run(session, scattered)) == expected
    assert {len(sizes) for sizes in traffic} == {2}
    assert max(map(sum, traffic)) < 2.1 * MODEL_BYTES


@pytest.mark.slow
@pytest.mark.parametrize("is_banded", [False, True])
def test_a_pass_in_float64_takes_the_same_route(session, tmp_path, monkeypatch, is_banded):
    monkeypatch.setattr("gatewright.flows.solvers.sparse.objective.SAMPLE_NONZEROS", 1)
    dataset = Dataset.open(written(tmp_path, is_banded=is_banded))
    objective = FitPlan.of(dataset, TrainSettings()).objective
    models = np.random.default_rng(0).normal(size=(2, *objective.problem.shape))
    sent, send = [], Channel.send

    def sending(channel, *parts):
        sent.extend(map(len, parts))
        send(channel, *parts)

    with open_reducer(
        session._resources.cluster, dataset, objective, None, {}, Monitor(), False
    ) as rows:
        curvature = SparseCurvature(objective, rows.load(), rows)
        monkeypatch.setattr(Channel, "send", sending)
        product = curvature.hessian_product(*models)
    assert 0.9 * models.nbytes < sum(sent) < 1.1 * models.nbytes
    question = partial(hessian_product, "softmax", *models)
    expected = np.zeros(product.shape)
    for index in range(SHARDS):
        part = of_shard(objective.preparation, question, dataset.read_shard(index))
        expected[:, part.columns] += part.sums
    assert np.array_equal(product, objective.from_sums(models[1], 0, expected)[1])


@pytest.mark.slow
def test_folds_pass_through_the_tree(session, scattered):
    options = {"l2": "auto", "folds": 2, "iterations": 2}
    alone = train_here(data=scattered, device="cpu", **SETTINGS | options)
    assert bits(run(session, scattered, **options)) == bits(alone)


@pytest.mark.slow
def test_workers_that_cannot_reach_each_other_talk_to_the_driver(session, scattered, expected):
    def cut_off(dask_worker, is_cut):
        from gatewright.accel.worker.channel import unreachable

        service = dask_worker.extensions["gatewright"]
        service.bound.reach = unreachable if is_cut else service.reach

    run(session, scattered, iterations=1)
    client = session._resources.cluster.client
    client.run(cut_off, is_cut=True)
    try:
        result = run(session, scattered)
    finally:
        client.run(cut_off, is_cut=False)
    assert bits(result) == expected
    assert sum("could not hand the model on" in warning for warning in result.warnings) == 1


@pytest.mark.slow
def test_a_tree_survives_a_frozen_leaf_and_a_killed_root(session, scattered, expected, monkeypatch):
    trees, form = [], exchange.Exchange._form_tree
    monkeypatch.setattr(exchange.Exchange, "_form_tree", lambda own: trees.append(own) or form(own))
    ids = {local.name: local.process.pid for local in session._resources.cluster.local_workers}

    def signalling(place, number):
        return lambda: os.kill(ids[trees[-1].members[place].name], number)

    actions = {3: signalling(2, signal.SIGSTOP), 7: signalling(0, signal.SIGKILL)}
    result = run(session, scattered, actions)
    assert bits(result) == expected
    assert [len(tree.members) for tree in trees] == [4, 3]
    assert sum("out of the job" in warning for warning in result.warnings) == 2
    assert not any("could not hand the model on" in warning for warning in result.warnings)
