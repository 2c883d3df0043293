"""What follows a fit on sparse data: the run, its scores, its exports and its report."""

import html
import pickle
import random
import shutil
import tracemalloc
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.special import expit, softmax
from sklearn.metrics import log_loss, roc_auc_score

from gatewright.flows import InputError, LogisticRegression, export, inspect, load
from gatewright.flows.stages.training.result import as_model
from gatewright.kernels.logistic.scorer import HostScorer
from gatewright.kernels.logistic.sparse_rows import SparseRows
from gatewright.storage.linear_model import LinearModel
from gatewright.storage.onnx_export.pipeline import to_onnx
from gatewright.storage.tables.options import ShardOptions
from gatewright.storage.tables.readers.arrays import Arrays
from gatewright.storage.tables.schema import Hashed, Schema, SourceColumns
from gatewright.storage.tables.writing import form
from support.in_process import predict, train
from support.onnx_tables import Exported
from support.tables import Bench, stored_rows

FIXTURES = Path(__file__).parents[1] / "fixtures"
WIDTH = 2**24
MARKUP = "<b>&x"


def clicks(seed, rows=300, classes=2, width=WIDTH, used=80):
    """Of the features that are used, `seed` moves the last few."""
    draw = np.random.default_rng(seed)
    narrow = sparse.random_array((rows, used), density=0.1, rng=draw, format="csr")
    features = np.linspace(0, width - 1, used).astype(int)
    features[-5:] -= seed
    scores = narrow @ np.random.default_rng(0).normal(size=(used, classes))
    labels = (scores + draw.gumbel(size=scores.shape)).argmax(axis=1)
    parts = narrow.data, features[narrow.indices], narrow.indptr
    return sparse.csr_array(parts, (rows, width)), labels


def probabilities_of(run, X):
    scores = (X.tocsr() @ run.sparse_coef.T).toarray() + run.intercept
    return expit(scores * [-1, 1]) if scores.shape[1] == 1 else softmax(scores, axis=1)


def as_feed(X, name="X"):
    parts = {"indptr": X.indptr.astype(np.int64), "indices": X.indices.astype(np.int64)}
    return {f"{name}_{part}": each for part, each in (parts | {"data": X.data}).items()}


def reviews(rows):
    draw = random.Random(0)
    words = ["the", "film", "Café", "plot", "was", "so", "日本"]
    table = []
    for _ in range(rows):
        is_good = draw.random() < 0.5
        text = " ".join([*draw.choices(words, k=4), "superb!" if is_good else "dull."])
        user = MARKUP if is_good and draw.random() < 0.5 else f"user {draw.randrange(9)}"
        table.append([text, draw.randrange(18, 80), user, draw.choice("ab"), int(is_good)])
    return pd.DataFrame(table, columns=["review", "age", "user", "plan", "y"])


@pytest.mark.parametrize("rows", [1, 400])
@pytest.mark.parametrize("features", [None, [], [0, 3, 4, 700, 4999], [2, 700]])
def test_sparse_and_dense_rows_score_alike(features, rows):
    draw = np.random.default_rng(0)
    whole = draw.normal(size=(rows, 5000)) * (draw.random((rows, 5000)) < 0.005)
    whole[:, [0, 700, 4999]] = 2.5
    dense = np.array([4, 700])
    rest = sparse.csr_array(whole * ~np.isin(np.arange(5000), dense))
    held = np.arange(5000) if features is None else np.array(features, np.intp)
    parameters = draw.normal(size=(3, len(held) + 1))
    scorer = HostScorer(parameters, None if features is None else held)
    expected = whole[:, held] @ parameters[:, :-1].T + parameters[:, -1]
    for given in (whole, SparseRows(rest, whole[:, dense], dense)):
        assert scorer(given, keep_ties=rows > 1) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(("classes", "penalty"), [(2, {"l2": 0.01}), (3, {"l1": 0.004, "l2": 0})])
def test_a_wide_run_is_small_and_gives_one_answer(tmp_path, classes, penalty):
    (X, y), (later, labels) = clicks(0, classes=classes), clicks(1, 50, classes)
    run = train(X, labels=y, test=(later, labels), out=tmp_path / "run", **penalty)
    coef, expected = run.sparse_coef, probabilities_of(run, later)
    assert 0 < coef.nnz <= (80 if classes == 2 else 160)
    assert (sparse.load_npz(tmp_path / "run" / "model.npz") != coef).nnz == 0
    assert sum(file.stat().st_size for file in (tmp_path / "run").iterdir()) < 300_000
    assert run.test_log_loss == pytest.approx(log_loss(labels, expected))

    tracemalloc.start()
    loaded, predicted = load(tmp_path / "run"), predict(tmp_path / "run", (later, labels))
    answers = [loaded.predict_proba(later), predicted.probabilities]
    described = inspect(tmp_path / "run")
    export(run, out=tmp_path / "model.onnx", float64=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < WIDTH
    assert len(pickle.dumps(loaded)) < 20_000

    session = Exported((tmp_path / "model.onnx").read_bytes()).session
    for answer in (*answers, session.run(None, as_feed(later))[0]):
        assert answer == pytest.approx(expected, abs=1e-12)
    area = roc_auc_score(labels, expected if classes > 2 else expected[:, 1], multi_class="ovr")
    assert predicted.roc_auc == pytest.approx(area)
    first, row = described["largest_coefficients"][0], coef[[0]]
    at = np.abs(row.data).argmax()
    assert (first["feature"], first["coef"]) == (f"x{row.indices[at] + 1}", row.data[at])
    assert (described["features"], described["coef"]) == (WIDTH, None)


def test_a_graph_scores_no_row_that_has_a_bad_value(tmp_path):
    X, y = clicks(0)
    run = train(X, labels=y)
    export(run, out=tmp_path / "model.onnx")
    indices, values = [[WIDTH], [-1], [1], [], [WIDTH - 1, 0, 0]], [1, 1, np.nan, 1, 2, 3]
    feed = {
        "X_indptr": np.cumsum([0, *map(len, indices)]),
        "X_indices": np.concatenate(indices).astype(np.int64),
        "X_data": np.array(values, np.float32),
    }
    found, labels = Exported((tmp_path / "model.onnx").read_bytes()).session.run(None, feed)
    good = sparse.csr_array(([5.0, 1.0], [0, WIDTH - 1], [0, 0, 2]), (2, WIDTH))
    assert np.isnan(found[:3]).all()
    assert labels[:3].tolist() == [-1] * 3
    assert found[3:] == pytest.approx(probabilities_of(run, good), abs=1e-6)


def test_a_warm_start_may_have_used_other_features():
    (X, y), (other, labels) = clicks(0), clicks(1)
    run = train(X, labels=y, l2=0.01)
    warm, cold = (train(other, labels=labels, l2=0.01, warm_start=each) for each in (run, None))
    kept = run.sparse_coef.data[np.isin(run.sparse_coef.indices, other.indices)]
    start = log_loss(labels, probabilities_of(run, other)) + 0.005 * kept @ kept
    again = train(other, labels=labels, l2=0.01, penalize="raw", warm_start=run, iterations=1)
    assert len(kept) == 75
    assert again.history[0, 0] == pytest.approx(start)
    assert warm.objective == pytest.approx(cold.objective, rel=1e-6)


def test_standard_errors_are_those_of_the_used_features():
    X, y = clicks(0, width=30_000, used=8)
    used = np.unique(X.indices)
    wide, narrow = (train(each, labels=y, l2=0) for each in (X, X[:, used].toarray()))
    assert wide.std_error[:, used] == pytest.approx(narrow.std_error)
    assert wide.intercept_std_error == pytest.approx(narrow.intercept_std_error)
    assert np.isnan(wide.std_error).sum() == 30_000 - 8
    assert [row.feature for row in wide.coefficients][1:] == [f"x{at + 1}" for at in used]


def test_an_estimator_ships_its_coefficients_sparse_or_dense(tmp_path):
    X, y = clicks(0, width=20_000)
    estimator = LogisticRegression(device="reference").fit(X, y)
    estimator.coef_[0, 0] = 0
    coef, expected = estimator.coef_.copy(), estimator.predict_proba(X)
    estimator.sparsify().save(tmp_path / "run")
    assert estimator.coef_.nnz == sparse.load_npz(tmp_path / "run" / "model.npz").nnz == 79
    for answer in (estimator.predict_proba(X), load(tmp_path / "run").predict_proba(X)):
        assert answer == pytest.approx(expected)
    assert np.array_equal(estimator.densify().coef_, coef)
    assert "no sparse form" in export(estimator, to="inaccel", out=tmp_path / "w.out").warnings[0]
    lines = np.loadtxt(tmp_path / "w.out", delimiter=",")
    assert lines[1].tolist() == [*coef[0], *estimator.intercept_, *[0] * 15]
    with pytest.raises(InputError, match="X has 100 columns"):
        load(estimator).predict(X[:, :100])


def test_a_run_of_text_names_its_words_as_text(tmp_path):
    table, options = reviews(120), {"label": "y", "text": ["review"], "hash": ["user"]}
    run = train(table, validation=0.25, threshold=0.6, out=tmp_path / "run", **options)
    names = [row.feature for row in run.coefficients.largest(3)]
    assert {name.partition(":")[2] for name in names} == {"superb", "dull", MARKUP}
    page = (tmp_path / "run" / "report.html").read_text()
    assert MARKUP not in page
    assert all(html.escape(name) in page for name in names)
    assert run.validation_accuracy == 1
    later = table.tail(20).replace("Café", "tea", regex=True)
    warm = train(later, warm_start=run, l2=1e-12, iterations=1, **options)
    assert warm.history[0, 0] == pytest.approx(log_loss(later["y"], load(run).predict_proba(later)))


@pytest.mark.slow
def test_a_run_of_many_levels_is_exported_without_one_hot_rows(tmp_path):
    shops = np.arange(24_000) % 12_000
    table = pd.DataFrame({"shop": [f"shop {at}" for at in shops], "y": shops % 3 == 0})
    run = train(table.assign(price=np.arange(24_000) % 7), label="y", l2=1e-4, tol=1e-2)
    export(run, out=tmp_path / "model.onnx", float64=True)
    later = pd.DataFrame({"shop": ["shop 3", " Shop 11998", "shop 0", "new"], "price": 2})
    known = [run.feature_names.index(f"shop=shop {at}") for at in (3, 11_998)]
    scores = np.append(run.coef[0, known], [0, 0]) + 2 * run.coef[0, -1] + run.intercept
    graph = Exported((tmp_path / "model.onnx").read_bytes())
    for answer in (
        graph(later)[0],
        load(run).predict_proba(later),
        predict(run, later).probabilities,
    ):
        assert answer[:, 1] == pytest.approx(expit(scores), abs=1e-12)
    assert scores[0] > scores[2] > scores[1]


def test_a_stored_sparse_run_gives_its_answers():
    run, rows = FIXTURES / "run-v2-sparse", pd.read_csv(FIXTURES / "run-v2-sparse.csv")
    for answer in (predict(run, rows).probabilities, load(run).predict_proba(rows)):
        assert answer[:, 1] == pytest.approx(rows["p_1"], abs=1e-12)


def test_a_sparse_run_that_could_be_dense_has_coef_too(tmp_path):
    X, y = clicks(0, classes=3, width=50_000)
    run, file = train(X, labels=y, out=tmp_path / "run"), tmp_path / "run" / "model.npz"
    assert np.array_equal(np.load(file)["coef"], run.coef)
    assert (sparse.load_npz(file) != run.sparse_coef).nnz == 0
    assert file.stat().st_size < 20_000
    assert inspect(tmp_path / "run")["coef"] is None


def filled(rows, width, count, draw):
    X = np.zeros(rows * width)
    X[draw.choice(X.size, count, replace=False)] = draw.integers(1, 4, count)
    return X.reshape(rows, width)


@pytest.mark.parametrize(
    ("rows", "width", "values", "is_sparse"),
    [
        (41, 512, 400, False),
        (40, 513, 400, False),
        (41, 513, 400, True),
        (10, 2048, 400, False),
        (10, 2049, 400, True),
        (40, 600, 2400, False),
        (40, 600, 2399, True),
    ],
)
@pytest.mark.slow
def test_both_sides_of_the_choice_of_storage_give_one_model(
    monkeypatch, rows, width, values, is_sparse
):
    monkeypatch.setattr(form, "SMALL_VALUES", 40 * 513)
    draw, y = np.random.default_rng(0), np.arange(rows) % 2
    X = filled(rows, width, values, draw)
    fit = partial(train, labels=y, l2=0.1, tol=1e-7)
    runs = [fit(sparse.csr_array(X)), fit(X), fit(sparse.csr_array(X), dense=True)]
    assert [as_model(run)[0].schema.is_sparse for run in runs] == [is_sparse, is_sparse, False]
    # Further rows are on either side too, whatever the training rows were.
    for later in (filled(4, width, 4, draw), filled(4, width, 2 * width, draw)):
        expected = probabilities_of(runs[-1], sparse.csr_array(later))
        for run, given in product(runs[:2], (later, sparse.csr_array(later))):
            assert predict(run, given).probabilities == pytest.approx(expected, abs=1e-5)
            assert load(run).predict_proba(given) == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("levels", [512, 513])
def test_a_table_on_either_side_is_scored_as_it_was_trained(monkeypatch, tmp_path, levels):
    monkeypatch.setattr(form, "SMALL_VALUES", 0)
    draw = np.random.default_rng(0)
    towns = [f"town {n % levels}" for n in range(3 * levels)] + [None] * 30
    table = pd.DataFrame({"town": towns, "age": draw.normal(40, 9, len(towns))})
    table.loc[::50, "age"] = np.nan
    y = draw.integers(0, 2, len(table))
    run = train(table, labels=y, missing="mean", out=tmp_path / "run")
    model = as_model(run)[0]
    assert model.schema.is_sparse == (levels == 513)
    stored = HostScorer(np.column_stack([run.coef, run.intercept]))
    dataset = Bench(tmp_path).shard(Arrays(table, y), missing="mean")
    expected = expit(stored(stored_rows(dataset)))[:, 0]
    for answer in (
        predict(run, table).probabilities,
        predict(run, dataset.location.local_path).probabilities,
        load(tmp_path / "run").predict_proba(table.to_dict("records")),
    ):
        assert answer[:, 1] == pytest.approx(expected, abs=1e-6)


def test_lone_texts_get_advice_that_works():
    table = reviews(40)
    run = train(pd.DataFrame({"note": table.review}), labels=table.y, text="note")
    for texts in (table.review, table.review.tolist(), table.review.to_numpy(str)):
        for job in (partial(train, labels=table.y), partial(predict, run), load(run).predict):
            with pytest.raises(InputError, match=r"DataFrame\({'note': texts}\), and train with"):
                job(texts)
    assert load(run).predict(pd.DataFrame({"note": texts})).tolist() == table.y.tolist()


def test_a_fit_that_the_release_began_resumes_on_dense_rows(tmp_path):
    file, out = tmp_path / "wide.svm", tmp_path / "run"
    lines = (f"{i % 2} {1 + i % 3}:1 {5 + i % 7}:0.5 3000:{i % 2 + i % 5 + 1}\n" for i in range(20))
    file.write_text("".join(lines))
    (out / "unfinished").mkdir(parents=True)
    shutil.copy(FIXTURES / "checkpoint-v1-wide.npz", out / "unfinished/checkpoint.npz")
    earlier = np.load(out / "unfinished/checkpoint.npz")["history"]
    resumed, new = train(file, out=out, resume=True), train(file, out=tmp_path / "new")
    assert np.array_equal(resumed.history[:3], earlier)
    assert np.load(out / "model.npz")["coef"] == pytest.approx(new.coef, abs=1e-3)
    assert np.array_equal(train(file, out=out, resume=True).coef, train(file, dense=True).coef)
    with pytest.raises(InputError, match="sparse was True and is now False"):
        train(file, out=tmp_path / "new", resume=True, dense=True)


@pytest.mark.slow
def test_an_exported_graph_hashes_any_text_as_training_does():
    hashed = {0: Hashed(kind="text", buckets=1009), 2: Hashed(kind="id", buckets=4096)}
    columns = SourceColumns(
        names=["text", "n", "id"], named=True, inputs=[0, 1, 2], hashed=hashed, conversions={}
    )
    options = ShardOptions(missing_markers=("?", "-9"))
    schema = Schema(classes=[0, 1, 2], feature_names=[], options=options)
    schema, draw = schema.with_columns(columns, is_sparse=True), random.Random(0)
    features = np.delete(np.arange(len(schema.feature_names)), slice(None, None, 7))
    values = np.random.default_rng(0).normal(size=(3, len(features)))
    model = LinearModel(values, np.zeros(3), "softmax", schema, None, features)
    letters = [
        *map(chr, range(256)),
        *"ßẞΣςİǅﬁﷺ한글日本語ｱ😀\u0301\u200d\u2028\U0010ffff\U000e0100",
    ]
    letters += [chr(draw.randrange(0xE000, 0x21000)) for _ in range(60)]
    cells = ["", " ", "?", ' "NA" ', "7", "7.0", " -7.0 ", "7.00", "e", "e" * 300, "".join(letters)]
    cells += ["007", "0", "000.0", " 0100.00", "07a", "0.50", "-07.0", "-9.0", "0.", "1.0.0"]
    cells += ["".join(draw.choices(letters, k=draw.randrange(20))) for _ in range(128 - len(cells))]
    table = {"text": cells, "n": [0.5] * len(cells), "id": cells[::-1]}
    graph, loaded = Exported(to_onnx(model, np.float64).content), load(model)
    expected = loaded.predict_proba(pd.DataFrame(table))
    assert graph(table)[0] == pytest.approx(expected, abs=1e-12)
    for at in range(12):
        row = {name: column[at] for name, column in table.items()}
        alone = graph({name: [cell] for name, cell in row.items()})[0]
        assert np.vstack([alone, loaded.predict_proba(row)]) == pytest.approx(expected[[at, at]])
    assert graph(dict.fromkeys(table, ()))[0].shape == (0, 3)
