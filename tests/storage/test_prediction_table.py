import csv

import numpy as np
import pyarrow.parquet
import pytest

from gatewright.storage.errors import InputError, OutputExistsError
from gatewright.storage.prediction_table import writing_table

FORMULAS = ["=1+1", "+A1", "-1+2", "@SUM(A1)", "\t=1", " =1"]
HARMLESS = ["-1", "+2.5", "a=b", 'say "hi",\nthen go']


def test_text_cannot_become_a_formula_in_csv(tmp_path):
    with writing_table(tmp_path / "out.CSV") as table:
        table.write({"=name": np.array(FORMULAS + HARMLESS), "class": np.full(10, -1)})
    with (tmp_path / "out.CSV").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["'=name", "class"]
    assert [row[0] for row in rows] == [f"'{text}" for text in FORMULAS] + HARMLESS
    assert {row[1] for row in rows} == {"-1"}


def test_parquet_keeps_text_and_gaps_across_batches(tmp_path):
    with writing_table(tmp_path / "out.parquet") as table:
        table.write({"n": np.ma.masked_equal([-1, 0], 0), "p": [0.1, np.nan], "error": [None] * 2})
        table.write({"n": [3], "p": np.array([0.5]), "error": ["=caf\udce9"]})
    assert pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pydict() == {
        "n": [-1, None, 3],
        "p": [0.1, None, 0.5],
        "error": [None, None, "=caf\\udce9"],
    }


def test_npy_grows_by_rows(tmp_path):
    values = np.arange(6000, dtype=np.float32).reshape(1000, 2, 3)
    with writing_table(tmp_path / "out.npy") as table:
        for batch in np.array_split(np.asfortranarray(values), 7):
            table.write_array(batch)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), values, strict=True)


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_a_table_appears_whole_or_not_at_all(tmp_path, name):
    def interrupted(**options):
        with writing_table(tmp_path / name, **options) as table:
            table.write({"n": [1]})
            raise KeyboardInterrupt

    (tmp_path / name).write_text("old")
    with pytest.raises(OutputExistsError):
        interrupted()
    with pytest.raises(KeyboardInterrupt):
        interrupted(overwrite=True)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_an_unknown_ending_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"\.csv, \.parquet"), writing_table(tmp_path / "out.xls"):
        pass
