"""Levels that are new or rare, and one error for all of a table's problems."""

import numpy as np
import pandas as pd
import pytest

from gatewright.storage.errors import InputError
from gatewright.storage.tables.readers.arrays import Arrays
from gatewright.storage.tables.writing import checking
from gatewright.storage.wording import wording
from support.tables import stored_rows

TOWNS = "y,town,x\n0,Ulm,1\n1,Bonn,2\n0,Ulm,3\n1,Bonn,4\n0,Aue,5\n1,Zell,6\n"
FURTHER = "y,town,x\n0,Ulm,1\n1,Kiel,2\n0,Zell,3\n1,Kiel,4\n0,Ulm,5\n"


@pytest.mark.parametrize("rule", ["error", "drop", "mean"])
def test_a_new_level_adds_nothing_and_is_counted(bench, rule):
    schema = bench.shard(TOWNS, label="y", missing=rule).schema
    for source in (FURTHER, bench.shard(FURTHER, label="y")):
        (batch,) = bench.read(source, schema)
        assert batch.rows[:3].tolist() == [[0, 1, 0, 1], [0, 0, 0, 2], [0, 0, 1, 3]]
        assert (batch.unseen_levels, batch.filled, batch.dropped) == ({"town": 2}, None, None)


def test_rare_levels_are_pooled_over_all_parts(bench):
    header, *lines = TOWNS.splitlines()
    for number, line in enumerate(lines):
        bench.file(f"{header}\n{line}\n", f"parts/{number}.csv")
    whole = bench.shard(TOWNS, label="y", min_level_count=2).fingerprint
    dataset = bench.shard(bench.folder / "parts", label="y", min_level_count=2)
    schema = dataset.schema
    assert (dataset.fingerprint, schema.feature_names) == (whole, ["town=Ulm", "town=(other)", "x"])
    assert stored_rows(dataset)[:, 1].tolist() == [0, 0, 0, 0, 1, 1]
    gap = FURTHER + "1,,6\n"
    for source in (gap, bench.shard(gap, label="y", missing="mean")):
        (batch,) = bench.read(source, schema, missing="mean")
        expected = [[1, 0], [0, 0], [0, 1], [0, 0], [1, 0], [1 / 3, 1 / 3]]
        np.testing.assert_allclose(batch.rows[:, :2], expected)
        assert batch.unseen_levels == {"town": 2}
    with pytest.raises(InputError, match="pools levels that the model tells apart"):
        bench.read(bench.shard(FURTHER + "0,Bonn,1\n", label="y", min_level_count=2), schema)


def test_a_column_may_have_many_levels_unless_nearly_every_row_has_its_own(bench):
    shops = pd.DataFrame({"shop": [f"s{n:05}" for n in range(10_001)] + ["big", "huge"] * 2})
    source = Arrays(shops, np.arange(len(shops)) % 2)
    with pytest.raises(InputError, match="10,005 rows.*--ignore shop.*--text shop.*--hash shop"):
        bench.shard(source)
    names = bench.shard(source, min_level_count=2).schema.feature_names
    assert names == ["shop=huge", "shop=(other)"]
    thrice = pd.concat([shops] * 3)
    thrice.iloc[:10] = None
    dataset = bench.shard(Arrays(thrice, np.arange(len(thrice)) % 2), missing="mean")
    schema = dataset.schema
    assert dataset.read_shard(0).rows[:10].sparse.nnz <= 10 * 32
    assert (schema.is_sparse, len(schema.feature_names)) == (True, 10_002)
    (batch,) = bench.read("shop,z\ns00007,1\nnew,1\n,1\n", schema, missing="mean")
    assert [schema.feature_names[at] for at in batch.rows[:2].sparse.indices] == ["shop=s00007"]
    assert batch.rows.sparse.nnz < 40


def test_a_column_of_ids_is_not_read_to_its_end(bench, monkeypatch):
    monkeypatch.setattr("gatewright.storage.tables.writing.vocabulary.EARLY_LEVELS", 5)
    for part in range(3):
        bench.file("y,id\n" + "".join(f"{n % 2},u{part}x{n}\n" for n in range(4)), f"p/{part}.csv")
    with pytest.raises(InputError, match="1.csv, line 5, column 'id': with 8 different values"):
        bench.shard(bench.folder / "p", label="y")


CHURN = pd.DataFrame(
    {
        "id": [f"C{n}" for n in range(12)],
        "since": "01/02/2026",
        "fee": ["$5", "5 €"] * 6,
        "age": [30, None, 50] * 4,
        "calls": [1] * 11 + ["many"],
        "note": None,
        "y": [0, 1] * 6,
    }
)


def test_one_error_names_every_column_with_its_fix(bench):
    with pytest.raises(InputError, match="has 6 problems") as raised:
        bench.shard(CHURN.to_csv(index=False), label="y")
    lines = str(raised.value).splitlines()
    fixes = {
        "id": "--ignore id",
        "since": "--date-order",
        "fee": "one currency",
        "age": "the first of 4 such cells. Fill it in, or pass --missing mean",
        "calls": "Correct the cell",
        "note": "--ignore note",
    }
    for name, fix in fixes.items():
        assert sum(f"column '{name}'" in line and fix in line for line in lines) == 1
    with wording(lambda _: None):
        assert str(raised.value).count("column '") == 6


def test_scoring_names_the_problems_of_all_parts(bench):
    schema = bench.shard("y,a,b,c\n0,1,2,3\n1,4,5,6\n", label="y").schema
    bench.file("a,b,c\n1,2,3\n", "next/1.csv")
    bench.file("a,b,c\nx,2,3\n", "next/2.csv")
    bench.file("a,b\n1,\n", "next/3.csv")
    with pytest.raises(InputError, match=r"(?s)'a': 'x' is not.*lacks 1.*'b': the value is miss"):
        bench.read(bench.folder / "next", schema)


def test_a_wide_table_is_named_in_short(bench):
    with pytest.raises(InputError, match="has 50 problems") as raised:
        bench.shard(Arrays(np.array([[np.nan] * 50, [1] * 50]), [0, 1]))
    assert str(raised.value).count("\n") == 21
    assert str(raised.value).endswith("column 49, column 50.")


def test_a_level_that_first_comes_late_keeps_its_place(monkeypatch):
    monkeypatch.setattr(checking, "FIRST_ROWS", 2)
    column = checking.Coded(list("abcd"), np.array([1, 1, -1, 3, 0, 3], np.int32), None)
    _, used, counts, places, _ = column.counted(np.ones(6, bool), range(10, 16))
    assert (used.tolist(), counts.tolist(), places) == ([1, 3, 0], [2, 2, 1], [10, 13, 14])
