"""Sparse sources give SciPy's meaning in training and scoring, or an error that names the row."""

import pickle
import tracemalloc

import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
from scipy.special import expit

from gatewright.flows.tools.loading import LoadedModel
from gatewright.storage.errors import InputError
from gatewright.storage.linear_model import LinearModel
from gatewright.storage.tables.readers.arrays import Arrays
from gatewright.storage.tables.readers.sparse import canonical
from gatewright.storage.tables.scoring.raw_rows import RowReader
from support.tables import entries, stored_entries

WIDTH = 5000
LABELS = [0, 1, 0, 1]
VALUES = {(0, 1): 2.0, (0, 4000): -0.5, (2, 7): 3.0, (3, 1): 1.0, (3, WIDTH - 1): 0.1}
SPARK = pa.struct(
    {
        "type": pa.int8(),
        "size": pa.int32(),
        "indices": pa.list_(pa.int32()),
        "values": pa.list_(pa.float64()),
    }
)


def matrix(width=WIDTH):
    return sp.csr_array(([*VALUES.values()], tuple(zip(*VALUES, strict=True))), (4, width))


def untidy():
    """Unsorted, repeated and int64 indices, a stored zero, and values that cancel."""
    values = np.array([-0.5, 1.5, 0.5, 0, 3, 4, -4, 0.1, 1])
    indices = np.array([4000, 1, 1, 9, 7, 8, 8, WIDTH - 1, 1], np.int64)
    given = sp.csr_array((values, indices, np.array([0, 3, 4, 7, 9], np.int64)), (4, WIDTH))
    given.has_canonical_format = True
    return given


def spark_cells(width=WIDTH):
    rows = (matrix(width)[[row]] for row in range(4))
    return [
        {"type": 0, "size": width, "indices": row.indices.tolist(), "values": row.data.tolist()}
        for row in rows
    ]


def parquet(bench, name="v.parquet", **columns):
    pq.write_table(pa.table(columns), bench.folder / name)
    return bench.folder / name


def scored(bench, source, schema, **options):
    return entries(batch.rows for batch in bench.read(source, schema, **options))


def in_blocks(kind, chunks):
    return da.from_array(matrix().toarray(), chunks=chunks).map_blocks(kind)


SOURCES = {
    **{kind: lambda k=kind: matrix().asformat(k) for kind in ("csc", "coo", "bsr", "lil", "dok")},
    "dia": lambda: sp.dia_matrix(matrix()),
    "untidy": untidy,
    "untidy coo": lambda: untidy().tocoo(),
    "dask": lambda: in_blocks(sp.coo_matrix, (3, WIDTH)),
    "dask, cut both ways": lambda: in_blocks(sp.csr_array, (3, 3000)),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_every_format_gives_the_same_rows_and_is_left_as_it_was(bench, kind):
    given = SOURCES[kind]()
    before = pickle.dumps(vars(given)) if sp.issparse(given) else None
    dataset = bench.shard(Arrays(given, LABELS))
    assert (dataset.schema.is_sparse, stored_entries(dataset)) == (True, VALUES)
    assert scored(bench, Arrays(given), dataset.schema) == VALUES
    assert before is None or pickle.dumps(vars(given)) == before


def test_a_canonical_matrix_is_not_copied():
    given = matrix()
    given.indices, given.indptr = given.indices.astype(np.int32), given.indptr.astype(np.int32)
    found = canonical(given, "X")
    assert np.shares_memory(found.data, given.data)
    assert np.shares_memory(found.indices, given.indices)


BROKEN = [
    ("csr", "indices", 2, WIDTH, "X, row 3: the column index 5000 is not from 0 to 4999"),
    ("csr", "indices", 4, -1, "X, row 4: the column index -1"),
    ("csr", "indptr", 2, 1, "X, row 2: indptr"),
    ("csr", "indptr", 4, 99, "X, row 4: indptr"),
    ("csr", "indptr", 0, 1, "X, row 1: indptr"),
    ("csr", "data", 2, np.nan, "X, row 3, column 8: the value is missing"),
    ("csr", "data", 1, -np.inf, "X, row 1, column 4001: -inf is infinite"),
    ("csc", "indices", 2, 4, "X, column 8: the row index 4"),
    ("csc", "indptr", 1, -5, "X, column 1: indptr"),
    ("coo", "col", 2, 10**6, "X, row 3: the column index 1000000"),
    ("coo", "row", 2, -1, "X, column 8: the row index -1"),
    ("bsr", "indices", 2, WIDTH, "X, row 3: the column index 5000"),
]


def test_a_broken_matrix_is_refused_by_its_row(bench):
    schema = bench.shard(Arrays(matrix(), LABELS)).schema
    for kind, array, at, value, message in BROKEN:
        given = matrix().asformat(kind)
        getattr(given, array)[at] = value
        with pytest.raises(InputError, match=message):
            bench.shard(Arrays(given, LABELS))
        with pytest.raises(InputError, match=message):
            bench.read(Arrays(given), schema)


def test_a_later_dask_block_names_its_row_in_the_whole(bench):
    def broken(block):
        block = sp.csr_array(block)
        block.indices[block.indices == 7] = WIDTH
        return block

    with pytest.raises(InputError, match="X, row 3: the column index"):
        bench.shard(Arrays(in_blocks(broken, (2, WIDTH)), LABELS))


def test_gaps_in_a_sparse_column_are_filled_or_dropped(bench):
    given = matrix()
    given[0, 1] = np.nan
    filled = bench.shard(Arrays(given, LABELS), missing="mean")
    assert stored_entries(filled) == VALUES | {(0, 1): 1 / 3}
    assert scored(bench, Arrays(given), filled.schema) == VALUES | {(0, 1): 1 / 3}
    assert bench.shard(Arrays(given, LABELS), missing="drop").manifest.rows == 3


def test_options_name_the_columns_of_a_sparse_matrix(bench):
    given = matrix().tolil()
    given[:, 0], given[:, 2] = np.array([LABELS]).T, 2
    dataset = bench.shard(Arrays(given), label="1", weight="3", ignore="8")
    expected = {(r, c - 1 - (c > 2) - (c > 7)): v for (r, c), v in VALUES.items() if c != 7}
    assert (stored_entries(dataset), dataset.manifest.total_weight) == (expected, 8)
    assert scored(bench, Arrays(given), dataset.schema) == expected


def test_dense_and_sparse_rows_stand_for_one_another(bench):
    schema = bench.shard(Arrays(matrix(), LABELS)).schema
    assert scored(bench, Arrays(matrix().toarray()), schema) == VALUES
    assert entries([RowReader(schema).read_array(untidy()).rows]) == VALUES
    with pytest.raises(InputError, match="has 5001 columns, but the model takes 5000"):
        bench.read(Arrays(matrix(WIDTH + 1)), schema)
    narrow = matrix()[:, :9]
    schema = bench.shard(Arrays(narrow.toarray(), LABELS)).schema
    assert bench.read(Arrays(narrow), schema)[0].rows.tolist() == narrow.toarray().tolist()


def test_files_of_any_width_cost_only_their_values(bench):
    width = 2**30
    libsvm = f"0 4001:-.5 2:+2\n1\n0 qid:1 8:3e0 9:0 # note\n+1\t2:1 {WIDTH}:0.1 {width}:0\n"
    sp.save_npz(bench.folder / "x.npz", matrix(width))
    sources = [
        (libsvm, {}),
        (bench.folder / "x.npz", {"labels": bench.file("0\n1\n0\n1\n", "y.txt")}),
        (parquet(bench, y=LABELS, v=pa.array(spark_cells(width), SPARK)), {"label": "y"}),
    ]
    tracemalloc.start()
    try:
        for source, options in sources:
            dataset = bench.shard(source, **options)
            assert len(dataset.schema.feature_names) == width
            assert stored_entries(dataset) == scored(bench, source, dataset.schema) == VALUES
        assert tracemalloc.get_traced_memory()[1] < 2**27
    finally:
        tracemalloc.stop()


def test_spark_vectors_stand_among_other_columns_in_any_order(bench):
    cells = spark_cells()
    cells[2] = {"type": 1, "size": None, "indices": None, "values": matrix().toarray()[2].tolist()}
    columns = {"age": [5, 6, 7, 8], "v": pa.array(cells, SPARK), "y": LABELS}
    (bench.folder / "parts").mkdir()
    parquet(bench, "parts/1.parquet", **{name: each[:2] for name, each in columns.items()})
    parquet(bench, "parts/2.parquet", **{name: columns[name][2:] for name in ("v", "y", "age")})
    dataset = bench.shard(bench.folder / "parts", label="y", ignore="v[0]")
    schema, expected = dataset.schema, VALUES | {(row, 0): 5 + row for row in range(4)}
    assert (stored_entries(dataset), schema.feature_names[:2]) == (expected, ["age", "v[1]"])
    assert scored(bench, bench.folder / "parts", schema) == expected
    cells[0] = matrix()[[0]]
    rows = [{"v": cell, "age": 5 + row} for row, cell in enumerate(cells)]
    assert entries([RowReader(schema).read(rows).rows]) == expected
    for index in (-1, WIDTH, 1.5, 2**70):
        cell = {"type": 0, "size": WIDTH, "indices": [index], "values": [1.0]}
        with pytest.raises(InputError, match=r"row 2, column 'v': .* index, from 0 to 4999"):
            RowReader(schema).read([rows[1], {"v": cell, "age": 5}])
    with pytest.raises(InputError, match="lacks 4,999 of the model's 5,000 columns"):
        bench.read("age,y\n1,0\n", schema)


def test_a_wide_vector_that_is_null_is_never_filled(bench):
    file = parquet(bench, y=LABELS, v=pa.array([*spark_cells()[:3], None], SPARK))
    with pytest.raises(InputError, match="row 4, column 'v': the vector is missing"):
        bench.shard(file, label="y", missing="mean")
    dataset = bench.shard(file, label="y", missing="drop")
    assert dataset.manifest.rows == 3
    assert bench.read(file, dataset.schema)[0].kept.tolist() == [True, True, True, False]


def test_sparse_columns_that_leave_out_nan_are_not_made_dense_when_large(bench, monkeypatch):
    frame = pd.DataFrame({"a": pd.arrays.SparseArray([1, np.nan, 3, np.nan])})
    filled = stored_entries(bench.shard(Arrays(frame, LABELS), missing="mean"))
    assert filled == {(0, 0): 1, (1, 0): 2, (2, 0): 3, (3, 0): 2}
    monkeypatch.setattr("gatewright.storage.tables.readers.sparse.MOST_SPREAD_CELLS", 3)
    with pytest.raises(InputError, match="fill_value is not 0"):
        bench.shard(Arrays(frame, LABELS), missing="mean")


def test_a_loaded_model_takes_every_format(bench):
    schema = bench.shard(Arrays(matrix(), LABELS)).schema
    coef = np.linspace(-1, 1, WIDTH)[None]
    loaded = LoadedModel(LinearModel.of(sp.csr_array(coef), np.zeros(1), "softmax", schema))
    expected = expit(matrix() @ coef[0])
    for make in SOURCES.values():
        np.testing.assert_allclose(loaded.predict_proba(make())[:, 1], expected)
    np.testing.assert_allclose(loaded.predict_proba(matrix()[3])[:, 1], expected[3:])


def test_sparse_columns_of_pandas_stand_among_dense_ones(bench):
    dense = matrix()[:, :2100].toarray()
    columns = {
        f"w{at}": pd.arrays.SparseArray(each, fill_value=0) for at, each in enumerate(dense.T)
    }
    columns |= {"w2": pd.arrays.SparseArray([5, 5, 6, 5], fill_value=5), "w3": [*"abab"]}
    frame = pd.DataFrame(columns)
    expected = entries([dense]) | {(0, 2): 5, (1, 2): 5, (2, 2): 6, (3, 2): 5, (1, 3): 1, (3, 3): 1}
    dataset = bench.shard(Arrays(frame, LABELS))
    assert (dataset.schema.is_sparse, stored_entries(dataset)) == (True, expected)
    assert scored(bench, Arrays(frame.iloc[:, ::-1]), dataset.schema) == expected


@pytest.mark.parametrize(
    ("content", "first", "width"),
    [
        ("1 qid:900 12:7 3:12345 # 5000:1 0:1\n0\n", 1, 12),
        ("1 0012:1\n0\t00:1\n", 0, 13),
        ("1 2:1\n0 2147483647:1\n", 1, 2**31 - 1),
    ],
)
def test_only_the_indices_of_a_libsvm_file_set_its_width(bench, content, first, width):
    schema = bench.shard(content).schema
    assert (schema.first_index, len(schema.feature_names)) == (first, width)


def test_a_model_of_a_matrix_does_not_guess_where_libsvm_indices_start(bench):
    schema = bench.shard(Arrays(sp.eye_array(2, 5000, format="csr"), [0, 1])).schema
    for content, features in {"0 0:1 7:1\n": (0, 7), "0 7:1 5000:1\n": (6, 4999)}.items():
        (batch,) = bench.read(content, schema)
        assert entries([batch.rows]) == {(0, feature): 1 for feature in features}
    with pytest.raises(InputError, match="may count from 0 or from 1"):
        bench.read("0 7:1 4999:1\n", schema)
