import gc
import tempfile
import tracemalloc
import weakref

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from gatewright.accel.backends.opencl.stored_rows import StoredRows
from gatewright.accel.backends.opencl.upload import Uploader
from gatewright.accel.worker import columns_task
from gatewright.accel.worker.binding import bind
from gatewright.accel.worker.gradient_task import GradientTask
from gatewright.accel.worker.request import DeviceRequest, Seat
from gatewright.flows import LogisticRegression, Session, train
from gatewright.flows.options.training import TrainSettings
from gatewright.flows.stages import in_memory
from gatewright.flows.stages.training.plan import FitPlan
from gatewright.storage.errors import InputError
from gatewright.storage.tables import features, missing
from gatewright.storage.tables.in_memory import InMemory
from gatewright.storage.tables.readers.arrays import Arrays
from gatewright.storage.tables.writing import store
from gatewright.storage.tables.writing.sharding import write_dataset
from support.fitting import drawn

QUIET = {"device": "reference", "track": False, "progress": False}


def source(kind, folder):
    X, y = drawn(1300, 3, 3)
    frame = pd.DataFrame(X, columns=list("abc")).assign(kind=y, city=list("pqrs") * 325)
    frame.loc[::7, "a"] = frame.loc[::11, "city"] = None
    frame.to_csv(folder / "table.csv", index=False)
    of_tables = {"label": "kind", "missing": "mean", "validation": 0.2}
    wide = scipy.sparse.random_array((1300, 3000), density=0.002, rng=0, format="csr")
    return {
        "array": ((X, y), {"sample_weight": np.arange(1300), "validation": 0.2}),
        "columns of bytes": ((np.asfortranarray(np.abs(9 * X).round()), y), {}),
        "sparse": ((wide, y), {}),
        "frame": (frame, of_tables),
        "file": (folder / "table.csv", of_tables | {"missing": "drop"}),
    }[kind]


@pytest.mark.parametrize("kind", ["array", "columns of bytes", "sparse", "frame", "file"])
def test_a_fit_in_memory_touches_no_disk_and_has_the_stored_routes_bits(
    kind, tmp_path, monkeypatch
):
    data, options = source(kind, tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(in_memory, "_fits_in_memory", lambda _: False)
        stored = train(data, **options, **QUIET)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    monkeypatch.setattr(store, "checksum", None)
    held = train(data, **options, **QUIET)
    assert np.array_equal(held.coef, stored.coef)
    assert (held._evaluations, held.warnings) == (stored._evaluations, stored.warnings)


@pytest.mark.parametrize("kind", ["columns of bytes", "sparse"])
def test_a_dataset_in_memory_has_the_stored_ones_manifest(kind, tmp_path):
    arrays = Arrays(*source(kind, tmp_path)[0])
    held, stored = (write_dataset(arrays, to) for to in (InMemory(True), tmp_path / "dataset"))
    assert held.manifest.model_dump_json() == stored.manifest.model_dump_json()
    assert held.fingerprint == stored.fingerprint


@pytest.mark.parametrize("order", "CF")
def test_a_dataset_holds_no_copy_of_an_array(order):
    X = np.array(np.random.default_rng(0).integers(0, 999, (9000, 100)), float, order=order)
    tracemalloc.start()
    dataset = write_dataset(Arrays(X, X[:, 0] > 500), InMemory(False))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < X.nbytes / 8
    assert np.array_equal(dataset.read_shard(1).rows, X[512:1024])


@pytest.mark.parametrize("wrap", [np.asarray, lambda X: pd.DataFrame(X, copy=False)])
def test_a_session_neither_reuses_nor_keeps_an_array_that_changed(wrap):
    X, y = drawn(600, 3, 2)
    X = np.abs(20 * X).astype(np.uint8)
    same = X.copy()
    with Session(**QUIET) as session:
        first = session.train(wrap(X), y)
        X[:300] = X[:300][::-1].copy()
        again = session.train(wrap(same), y)
        assert np.array_equal(again.coef, first.coef)
        assert again.train_evaluation == first.train_evaluation
        assert np.array_equal(session.train(wrap(X), y).coef, train(X, y, **QUIET).coef)
        alive = weakref.ref(X)
        del X
        gc.collect()
        assert alive() is None


@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_task_that_began_on_a_stored_dataset_keeps_no_view_of_an_array(is_sparse, tmp_path):
    (X, y), _ = source("sparse" if is_sparse else "array", tmp_path)
    arrays = Arrays(X, y := y.astype(np.int32))
    held, stored = (write_dataset(arrays, to) for to in (InMemory(True), tmp_path / "dataset"))
    objective, folder = FitPlan.of(stored, TrainSettings()).objective, str(stored.location)
    form = stored.fingerprint, objective.problem, objective.preparation, {}
    task = GradientTask(bind(DeviceRequest("reference"), Seat()), folder, *form, None, True)
    shards = range(stored.shard_count)

    def seen(location):
        task.offer(location, {})
        task.hold(shards, frozenset())
        rows = task.survey(lambda shard: shard.rows.toarray() if is_sparse else shard.rows, shards)
        return np.vstack([*rows.values()]), task.sums(np.ones(objective.problem.shape)).sums

    before = seen(held)
    for array in (X.data, X.indices, X.indptr, y) if is_sparse else (X, y):
        array[...] = 0
    np.testing.assert_equal(seen(folder), before)


def test_the_bits_do_not_depend_on_who_measures_and_scales_the_rows(monkeypatch):
    X, y = drawn(9000, 11, 2)
    X = X.astype(np.float32)
    X[[5, 7000], 3] = 1e9, -1e7
    X[::900, 4] *= 200
    on_host = LogisticRegression(device="cpu").fit(X, y)
    monkeypatch.setattr(columns_task, "LARGE_VALUES", 0)
    called = set()
    for name in ("measure", "standardise"):
        real = getattr(StoredRows, name)
        monkeypatch.setattr(
            StoredRows, name, lambda *given, real=real: (called.add(real), real(*given))[1]
        )
    assert np.array_equal(LogisticRegression(device="cpu").fit(X, y).coef_, on_host.coef_)
    assert len(called) == 2


@pytest.fixture
def uploads(monkeypatch):
    """Any array counts as large, and the device takes rows as a GPU does. Lists how many."""
    taken, opened = [], StoredRows.__init__

    def as_on_a_gpu(self, runtime):
        opened(self, runtime)
        self._is_gpu = True

    def counted(real):
        def send(self, buffer, rows, *given):
            shards = rows if isinstance(rows, list) else [rows]
            taken.extend(len(own) for own in shards if own.shape[1] == 11)  # no known-answer case
            return real(self, buffer, rows, *given)

        return send

    monkeypatch.setattr(columns_task, "LARGE_VALUES", 0)
    monkeypatch.setattr(StoredRows, "__init__", as_on_a_gpu)
    for name in ("write", "write_all"):
        monkeypatch.setattr(Uploader, name, counted(getattr(Uploader, name)))
    return taken


@pytest.mark.parametrize("dtype", ["float32", pytest.param("uint8", marks=pytest.mark.slow)])
def test_rows_cross_to_a_card_once_unless_it_lacks_the_room(dtype, uploads, monkeypatch):
    X, y = drawn(3000, 11, 2)
    X = np.abs(20 * X).astype(dtype, order="F")

    def fitted(**options):
        uploads.clear()
        result = train(X, y, **QUIET | {"device": "cpu"}, l2=1e-3, **options)
        return result.coef, sum(uploads) / len(X)

    with monkeypatch.context() as patch:
        patch.setattr(columns_task, "LARGE_VALUES", X.size + 1)
        on_host, _ = fitted()
    monkeypatch.setattr(missing, "in_every_tile", None)
    coef, trips = fitted()
    assert trips == 1
    assert np.array_equal(coef, on_host)
    coef, trips = fitted(device_memory=X.nbytes + 8 * len(X))
    assert trips > 2
    assert np.array_equal(coef, on_host)


@pytest.mark.slow
def test_a_card_takes_an_array_of_any_type_and_layout(uploads, tmp_path):
    X, y = drawn(1100, 22, 2)
    X = (40 * X).astype(np.float32)
    half, options = X[:, :11], QUIET | {"device": "cpu", "l2": 1e-3}
    others = [half.astype(dtype) for dtype in (">f4", "float16", "int64")]
    for index, given in enumerate([X[::-1, ::2], half > 0, np.abs(half).round(), *others]):
        stored = write_dataset(Arrays(given, y), tmp_path / str(index))
        expected = train(str(stored.location), **options).coef
        uploads.clear()
        assert np.array_equal(train(given, y, **options).coef, expected)
        assert sum(uploads) == len(X)


@pytest.mark.parametrize("value", [np.nan, np.inf, -1e101])
def test_a_value_that_the_device_finds_bad_is_named_as_the_host_names_it(value, uploads):
    X, y = drawn(1300, 11, 2)
    X[777, 9] = value
    with pytest.raises(InputError, match="row 778, column 10") as on_host:
        train(X, y, **QUIET)
    with pytest.raises(InputError) as on_device:
        train(X, y, **QUIET | {"device": "cpu"})
    assert any(uploads)
    assert str(on_device.value) == str(on_host.value)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["array", "sparse"])
def test_an_estimator_has_the_same_bits_in_memory_and_on_workers(kind, tmp_path, monkeypatch):
    (X, y), _ = source(kind, tmp_path)
    monkeypatch.setattr(columns_task, "LARGE_VALUES", 0)  # Workers keep theirs.
    alone, shared = (LogisticRegression(device="cpu", n_jobs=n).fit(X, y) for n in (None, 2))
    assert len(shared.devices_) == 2
    assert np.array_equal(alone.coef_, shared.coef_)


@pytest.mark.parametrize("dtype", ["uint8", "float32", "float64"])
def test_a_fit_leaves_an_array_alone_and_the_next_sees_a_change(dtype):
    X, y = drawn(600, 3, 2)
    X = np.abs(20 * X).astype(dtype)
    X[5, 1] = 255 if dtype == "uint8" else 1e9  # A device has zeros in place of an outlier.
    same, estimator = X.copy(), LogisticRegression(device="reference")
    first = estimator.fit(X, y).coef_
    assert np.array_equal(X, same)
    X[:300] = X[:300][::-1].copy()  # The columns' ranges and means stay as they were.
    assert not np.allclose(estimator.fit(X, y).coef_, first)
    assert np.array_equal(estimator.coef_, estimator.fit(X.copy(), y).coef_)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e101])
def test_a_bad_value_is_found_in_any_tile(order, value, monkeypatch):
    monkeypatch.setattr(features, "GLANCED_VALUES", 12)
    monkeypatch.setattr("gatewright.storage.stretches.STRETCH_VALUES", 12)
    for row, column in ((0, 0), (50, 1), (100, 4)):
        X = np.ones((101, 5), order=order)
        X[row, column] = value
        with pytest.raises(ValueError, match=rf"row {row + 1}\b"):
            write_dataset(Arrays(X, np.arange(101) % 2), InMemory(False))
