import gzip
import io
import os
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from gatewright.storage.errors import InputError
from gatewright.storage.locations import Location
from gatewright.storage.tables.options import ShardOptions
from gatewright.storage.tables.readers.arrays import Arrays
from support.tables import idx_bytes, stored_labels, stored_rows


def npz_bytes(**arrays):
    content = io.BytesIO()
    np.savez_compressed(content, **arrays)
    return content.getvalue()


def test_every_source_of_the_same_values_gives_the_same_bits(bench):
    import dask.array

    random = np.random.default_rng(0)
    rows = random.normal(size=(1100, 3)) * [1, 1e-9, 100] + [0, 0, 1.7e9]
    labels = random.choice([-1, 1], len(rows))
    pairs = list(zip(labels.tolist(), rows.tolist(), strict=True))
    frame = pd.DataFrame(rows, columns=["x1", "x2", "x3"])
    frame.assign(y=labels).sample(frac=1).sort_index().to_parquet(bench.folder / "t", index=True)
    lines = [f"{y},{a},{b},{c}\n" for y, (a, b, c) in pairs]
    for part in range(11):
        bench.file("".join(lines[part * 100 :][:100]), f"parts/part-{part}.csv")
    bench.file("", "parts/_SUCCESS")
    bench.file("", "parts/part-11.csv")
    np.save(bench.folder / "rows.npy", np.asfortranarray(rows).astype(">f8"))
    label_file = bench.file("label\n" + "\n".join(map(str, labels)), "labels.txt")
    sources = [
        ("".join(lines), {}),
        ("".join(f"{y:+} 1:{a} 2:{b} 3:{c}\n" for y, (a, b, c) in pairs), {}),
        ("".join(f"({y}.0,{row})\n" for y, row in pairs), {}),
        (npz_bytes(X=rows, y=labels), {}),
        (bench.folder / "rows.npy", {"labels": label_file}),
        (bench.folder / "t", {"label": "y"}),
        (bench.folder / "parts", {}),
        (bench.folder / "parts/*.csv", {}),
        (Arrays(frame, pd.Series(labels, dtype=float)), {}),
        (Arrays(frame.assign(y=labels)), {"label": "y"}),
        (Arrays(scipy.sparse.coo_matrix(rows), labels.tolist()), {}),
        (Arrays(dask.array.from_array(rows, chunks=300), labels), {}),
    ]
    expected = bench.shard(Arrays(rows, labels))
    np.testing.assert_array_equal(stored_rows(expected), rows)
    for source, options in sources:
        dataset = bench.shard(source, **options)
        assert dataset.fingerprint == expected.fingerprint
        assert dataset.manifest.statistics == expected.manifest.statistics


def test_idx_images_are_flattened(bench):
    images = np.arange(24).reshape(4, 2, 3)
    labels = bench.file(idx_bytes(np.array([7, 3, 7, 3])), "labels")
    dataset = bench.shard(gzip.compress(idx_bytes(images)), labels=labels)
    np.testing.assert_array_equal(stored_rows(dataset), images.reshape(4, 6))
    assert stored_labels(dataset) == [7, 3, 7, 3]
    for count in (3, 5):
        with pytest.raises(InputError, match=f"has 4 labels but .* {count} rows"):
            bench.shard(idx_bytes(np.ones((count, 2))), labels=labels)
    with pytest.raises(InputError, match="shorter than its header says"):
        bench.shard(idx_bytes(images)[:-1], labels=labels)


def test_inaccel_rows(bench):
    dataset = bench.shard(bench.file("# digits\n1 = [2, 3]\n\n0,4  5\n", "train.dat"))
    assert stored_rows(dataset).tolist() == [[2, 3], [4, 5]]


def test_a_frame_keeps_its_types(bench):
    frame = pd.DataFrame(
        {
            "count": pd.array([1, None, 3, 4], dtype="Int64"),
            "flag": [True, False, True, False],
            "region": ["NA", "EU", "EU", "NA"],
            "rank": pd.Categorical([2, 1, 10, 1]),
        }
    )
    dataset = bench.shard(Arrays(frame, pd.Series(["10", "9", "9", "10"])), missing="drop")
    assert dataset.schema.feature_names == ["count", "flag", "region=NA", "rank=2", "rank=10"]
    assert stored_rows(dataset).tolist() == [[1, 1, 1, 1, 0], [3, 1, 0, 0, 1], [4, 0, 1, 0, 0]]
    assert dataset.schema.classes == ["9", "10"]
    assert repr(bench.shard(Arrays(np.eye(2), [True, False])).schema.classes) == "[False, True]"


def test_parts_are_matched_by_name(bench):
    bench.file("y,a,b\n0,1,2\n", "parts/1.csv")
    bench.file("B,y,a\n4,1,3\n", "parts/2.csv")
    parts = bench.folder / "parts"
    assert stored_rows(bench.shard(parts, label="y")).tolist() == [[1, 2], [3, 4]]
    bench.file("y,a,c\n0,1,2\n", "parts/3.csv")
    with pytest.raises(InputError, match=r"3\.csv has no column 'b'"):
        bench.shard(parts, label="y")
    bench.file("1 1:2\n", "parts/3.csv")
    with pytest.raises(InputError, match=r"mixes text .* and libsvm"):
        bench.shard(parts, label="y")


def test_a_part_may_lack_rows_or_the_header_or_row_names(bench):
    bench.file(",y,a,b\n", "parts/1.csv")
    bench.file(",y,a,b\n7,0,2,red\n", "parts/2.csv")
    bench.file("1,3,blue\n", "parts/3.csv")
    dataset = bench.shard(bench.folder / "parts", label="y")
    assert (stored_rows(dataset).tolist(), stored_labels(dataset)) == ([[2, 1], [3, 0]], [0, 1])


def test_negative_zero_is_kept_wherever_a_part_ends(bench):
    bench.file("0,-0.0\n", "parts/1.csv")
    bench.file("1,0.5\n", "parts/2.csv")
    assert repr(stored_rows(bench.shard(bench.folder / "parts")).tolist()) == "[[-0.0], [0.5]]"


def test_a_url_is_a_source(bench):
    bench.file(gzip.compress(b"0,1\n1,2\n"), "served.csv.gz")
    handler = partial(SimpleHTTPRequestHandler, directory=bench.folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = Location(f"http://127.0.0.1:{server.server_port}")
        try:
            assert stored_rows(bench.shard(url / "served.csv.gz")).tolist() == [[1], [2]]
            with pytest.raises(InputError, match="no such file"):
                bench.shard(url / "absent.csv")
        finally:
            server.shutdown()


def test_a_pipe_is_refused_rather_than_half_read(bench):
    os.mkfifo(bench.folder / "pipe")
    with pytest.raises(InputError, match="is a pipe"):
        bench.shard(bench.folder / "pipe")


MISTAKES = [
    ("0 1:1\n1 3000000000:1\n", "line 2: index 3000000000 is beyond the limit"),
    ("0 3000000000:1\n", "line 1: index 3000000000 is beyond the limit"),
    ("0 1:1\n1 10000000001:1\n", "line 2: index 10000000001 is beyond the limit"),
    ("0 1:1\n1 -2:1\n", "line 2: index -2 is negative"),
    ("0 1:1\n1 " + "1:1 " * 20 + "2:3:4\n", "line 2: '2:3:4' is not LIBSVM"),
    ("0 1:1\n\n1 1:x\n0 1:2\n", "line 3: '1 1:x' is not LIBSVM"),
    ("0 1:1\n1 2:1 1:1 2:1\n", "line 2: index 2 has more than one value"),
    ("0 1:1\n# note\n1 2:nan\n", "line 3, column 2: the value is missing"),
    ("0 0:1\n1 2:inf\n", r"line 2, column 3 \(index 2\): inf is infinite"),
    ("y\tt\n1\t12:30\n", "is not LIBSVM.*--format text"),
    (npz_bytes(data=np.eye(2)), "no array X, only data"),
    (npz_bytes(X=np.eye(2)), "no labels"),
    (npz_bytes(X=np.eye(2), y=np.array([{}, {}])), "pickled"),
    (npz_bytes(X=np.eye(2), y=[0, 1])[:-30], "cut short"),
    (b"PAR1 and no more", "cut short"),
    (bytes([0, 0, 8, 3]) + b"\x7f\xff\xff\xff" * 3, "the limit is 1,000,000"),
    (Arrays(np.ones(2), [0, 1]), "reshape"),
    (Arrays(np.empty((0, 2)), []), "is empty"),
    (Arrays(np.eye(2), [0, 1, 1]), "2 rows but 3 labels"),
    (Arrays([[1, 2], [3]], [0, 1]), "differ in length"),
    (Arrays([[1, 2], [3, np.nan]], [0, 1]), "row 2, column 2: the value is missing"),
    (Arrays(np.ma.masked_equal([[1], [2]], 2), [0, 1]), "row 2, column 1: the value is missing"),
    (Arrays(np.eye(2), ["a", np.nan]), "row 2: the label is missing"),
    (Arrays(np.eye(2), pd.Series([[0], [1]])), "one number or text"),
    (Arrays(np.eye(2), [0, np.inf]), "row 2: the label inf"),
    (Arrays(np.eye(2), [0, 1], [1, -1]), "row 2: the weight -1 is negative"),
    (Arrays(np.eye(2), [0, 1], [0, 0]), "Every weight"),
    (Arrays(np.eye(2), [0, 1], [0, 1]), "only one class"),
    (Arrays(np.eye(2) * 1j, [0, 1]), "real numbers"),
    (Arrays(pd.DataFrame({"a": [1, 2, "x"]}), [0, 1, 1]), "row 3, column 'a': 'x' is not a"),
    (Arrays(pd.DataFrame({"a": pd.Categorical(range(10_001))}), [0] * 10_001), "an identifier"),
    (Arrays(np.ones((50_001, 1)), np.arange(50_001)), "limit of 50,000 classes"),
]


@pytest.mark.parametrize(("source", "message"), MISTAKES, ids=[each[1] for each in MISTAKES])
def test_a_mistake_is_named_and_leaves_nothing(bench, source, message):
    with pytest.raises(InputError, match=message):
        bench.shard(source)
    assert not bench.output.exists()


@pytest.mark.parametrize(
    "option", [{"divide_by": 0}, {"shard_rows": 0}, {"encoding": "klingon"}, {"delimiter": "::"}]
)
def test_a_bad_option_is_named(option):
    with pytest.raises(InputError, match=f"--{next(iter(option)).replace('_', '-')} cannot be"):
        ShardOptions(**option)


@pytest.mark.parametrize(
    ("name", "delimiter", "label", "categorical", "shape"),
    [
        ("ucla_admissions.csv", ",", "admit", ["rank"], (400, 5)),
        ("winequality-red.csv", ";", "quality", [], (1599, 11)),
        ("penguins.csv", ",", "species", ["island", "sex"], (333, 8)),
    ],
)
def test_public_tables_read_as_in_pandas(
    bench, public_data, name, delimiter, label, categorical, shape
):
    file = public_data / "tables" / name
    frame = pd.read_csv(file, sep=delimiter).dropna()
    labels = frame.pop(label)
    expected = pd.get_dummies(frame, columns=categorical, prefix_sep="=", drop_first=True)
    declared = [column for column in categorical if frame[column].dtype.kind == "i"]
    dataset = bench.shard(file, label=label, categorical=declared, missing="drop")
    assert stored_rows(dataset).shape == expected.shape == shape
    np.testing.assert_array_equal(stored_rows(dataset), expected[dataset.schema.feature_names])
    assert stored_labels(dataset) == labels.tolist()


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("heart_scale", (270, 13)),
        ("sample_libsvm_data.txt", (100, 692)),
        ("sample_multiclass_classification_data.txt", (150, 4)),
    ],
)
def test_public_libsvm_files_read_as_in_scikit_learn(bench, public_data, name, shape):
    from sklearn.datasets import load_svmlight_file

    rows, labels = load_svmlight_file(public_data / "tables" / name)
    dataset = bench.shard(public_data / "tables" / name)
    assert rows.shape == shape
    np.testing.assert_array_equal(stored_rows(dataset), rows.toarray())
    assert stored_labels(dataset) == labels.tolist()
