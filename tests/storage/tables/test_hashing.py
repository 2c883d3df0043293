"""Text and id columns: the word rule, the hash, and the same features from every source."""

import unicodedata
from collections import Counter
from datetime import date, datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from gatewright.storage.errors import InputError
from gatewright.storage.tables.hashing import Words, buckets_of
from gatewright.storage.tables.readers.arrays import Arrays
from gatewright.storage.tables.scoring.raw_rows import RowReader
from support.tables import entries, stored_entries

BUCKETS = 2**20
PAGE = (Path(__file__).parents[3] / "docs" / "tables.md").read_text(encoding="utf-8")
MANUAL = {}
exec(PAGE.partition("```python\n")[2].partition("```")[0], MANUAL)


def bucket(word, buckets=BUCKETS):
    return MANUAL["bucket"](unicodedata.normalize("NFD", word), buckets)


def test_the_hash_never_changes():
    words = ["hello", "x", "東", "a" * 300]
    assert buckets_of(words, BUCKETS).tolist() == [*map(bucket, words)]
    assert [*map(bucket, words[:3])] == [540021, 915137, 219798]


WORDS = {
    " Don't re-use snake_case,\r\nC++ 3.14 or c! ": "don t re use snake case c 3 14 or c",
    "CAFÉ café cafe\u0301 cafe": "café café café cafe",
    "Straße STRASSE ΟΔΟΣ οδος": "strasse strasse οδοσ οδοσ",
    "\ufb01ne\u00a0\uff21\uff22 soft\u00adware\u2122 \u201cso\u201d": "fine ab software so",
    "東京のtower。ไทย": "東 京 の tower ไ ท ย",
    "हिन्दी 한국어 ok👍\u2764\ufe0f": "हिन्दी 한국어 ok 👍 \u2764",
    "?!": "",
}


def test_words_are_found_in_any_script():
    counts = Words(pa.array([None, *WORDS])[1:], "text", BUCKETS).counts()
    assert entries([counts]) == {
        (row, bucket(word)): count
        for row, words in enumerate(WORDS.values())
        for word, count in Counter(words.split()).items()
    }


FRAME = pd.DataFrame(
    {
        "note": ["Late, late\ndelivery", None, "NA", "fine"],
        "age": [30, 40, 50, 60],
        "user": [7, None, 12, 7],
        "y": [0, 1, 0, 1],
    }
)
USER = BUCKETS + 1
FEATURES = {
    **{(row, BUCKETS): age for row, age in enumerate(FRAME.age)},
    **{(0, bucket("late")): 2, (0, bucket("delivery")): 1, (3, bucket("fine")): 1},
    **{(row, USER + bucket(user)): 1 for row, user in [(0, "7"), (2, "12"), (3, "7")]},
}


def test_every_source_gives_the_same_features_in_training_and_scoring(bench):
    typed = FRAME.astype({"user": "Int64", "note": "category"})
    sources = [FRAME.to_csv(index=False), Arrays(FRAME), Arrays(pa.table(typed))]
    for source in sources:
        dataset = bench.shard(source, label="y", text="note", hash="user")
        assert stored_entries(dataset) == FEATURES
    schema = dataset.schema
    for source in [*sources, Arrays(FRAME.iloc[:, ::-1]), dataset]:
        assert entries(batch.rows for batch in bench.read(source, schema)) == FEATURES
    assert entries([RowReader(schema).read(FRAME.to_dict("records")).rows]) == FEATURES
    assert schema.feature_names[bucket("late")] == f"note#{bucket('late')}:late"
    with pytest.raises(InputError, match="lacks 1 of the model's 3 columns: 'note'"):
        bench.read(Arrays(FRAME.drop(columns="note")), schema)


def test_ids_keep_their_letter_case_and_only_whole_numbers_lose_their_zeros(bench):
    ids = {id: id for id in ["aB", "Ab", "a b", "e\u0301", "07a", "07.5", "a.0", "700", "-07"]}
    ids |= {"007": "7", " 7 ": "7", "07.00": "7", "000": "0", "-7.0": "-7"}
    dataset = bench.shard(Arrays(pd.DataFrame({"id": [*ids]}), [0, 1] * 7), hash="id")
    assert stored_entries(dataset) == {(n, bucket(id)): 1 for n, id in enumerate(ids.values())}


@pytest.mark.parametrize(
    ("written", "typed", "words"),
    [
        ("007 0120", pa.array([7, 120]), ["7", "120"]),
        ("7.0 -999.0", pa.array([7.0, -999]), ["7"]),
        ("0.1 3", pa.array([0.1, 3], pa.float32()), ["0.1", "3"]),
        ("7 0", pa.array([7, 0]).cast(pa.decimal128(38, 10)), ["7", "0"]),
        ("2026-01-31 -999", pa.array([date(2026, 1, 31), None]), ["2026-01-31"]),
    ],
)
def test_a_typed_id_is_the_one_in_a_text_file(bench, written, typed, words):
    content = "id,y\n{},0\n{},1\n".format(*written.split())
    dataset = bench.shard(content, label="y", hash="id", missing_markers="-999")
    expected = {(row, bucket(word)): 1 for row, word in enumerate(words)}
    assert stored_entries(dataset) == expected
    (batch,) = bench.read(Arrays(pa.table({"id": typed})), dataset.schema)
    records = [{"id": cell} for cell in typed.to_numpy(zero_copy_only=False)]
    for rows in (batch.rows, RowReader(dataset.schema).read(records).rows):
        assert entries([rows]) == expected


def test_odd_cells_mean_the_same_in_a_frame_and_in_a_record(bench):
    frame = pd.DataFrame({"t": pd.Series(["cut \ud83d", 12], dtype=object)})
    dataset = bench.shard(Arrays(frame, [0, 1]), text="t")
    reader = RowReader(dataset.schema)
    expected = {(0, bucket("cut")): 1, (0, bucket("ud83d")): 1, (1, bucket("12")): 1}
    assert stored_entries(dataset) == expected
    assert entries([reader.read(frame.to_dict("records")).rows]) == expected
    for cell in (["a", "b"], datetime(2026, 1, 1), np.float32(2**25)):
        with pytest.raises(InputError, match=r"row 2, column 't': (it is no text|a float32 is)"):
            reader.read([{"t": "a"}, {"t": cell}])


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("my note\nlate box\nwrong bill\n", ["late box", "wrong bill"]),
        ('\ufeffMy Note\nlate; box\n"a, b"\n#1; c\n', ["late box", "a b", "1 c"]),
        ("my note\n1 2:3\n\nfine\n", ["1 2 3", "", "fine"]),
        ("My note\nmy note;n;m\nlate box;1;2\nfine;2;3\n", ["late box", "fine"]),
    ],
)
def test_a_file_may_be_one_column_of_text(bench, content, words):
    schema = bench.shard("my note,y\na b,0\nc,1\n", label="y", text="my note").schema
    expected = {(row, bucket(word)): 1 for row, own in enumerate(words) for word in own.split()}
    assert entries(batch.rows for batch in bench.read(content, schema)) == expected


@pytest.mark.parametrize("top", ["", "Notes of May, by hand\n\n", "# exported\nNotes\n"])
@pytest.mark.parametrize(
    "lines",
    [
        ["late box", "wrong bill"],
        ["late, again", "one;two", "a\tb"],
        ['"late" box', '"wrong bill', "none"],
        ['"two\nlines"', '"a, b"'],
        ["at 10:30", "at 11:45"],
    ],
)
def test_each_line_below_a_lone_name_is_one_text(bench, top, lines):
    frame, labels = pd.DataFrame({"t": lines}), [0, 1, 0][: len(lines)]
    expected = stored_entries(bench.shard(Arrays(frame, labels), text="t"))
    content = top + "\n".join(["T", *lines, ""])
    file = bench.file("\n".join(map(str, labels)), "labels.txt")
    dataset = bench.shard(content, text="t", labels=file)
    assert stored_entries(dataset) == expected
    assert entries(batch.rows for batch in bench.read(content, dataset.schema)) == expected
    assert any("Skipped 1 line" in note for note in dataset.manifest.notes) == bool(top)


def test_two_quotes_do_not_join_bare_texts_unasked(bench):
    schema = bench.shard("y,t\n0,late box\n1,wrong\n", label="y", text="t").schema
    content = 't\n"Late\nagain"\nhe said, too\n'
    with pytest.raises(InputError, match="lines 2 to 3 could be one row"):
        bench.read(content, schema)
    assert [len(bench.read(content, schema, quotes=q)[0].rows) for q in (True, False)] == [2, 3]


def test_texts_without_a_name_get_advice_that_works(bench):
    schema = bench.shard("y,t\n0,late box\n1,wrong\n", label="y", text="t").schema
    content = "late box\nfine\nlate again\n"
    with pytest.raises(InputError, match=r"one text, pass --delimiter tab, and --no-header"):
        bench.read(content, schema)
    (batch,) = bench.read(content, schema, delimiter="tab", header=False)
    assert batch.rows.sparse.sum(axis=1).tolist() == [2, 1, 2]


def test_a_lone_name_does_not_hide_further_columns(bench):
    schema = bench.shard("y,t\n0,late box\n1,wrong\n", label="y", text="t").schema
    expected = {(0, bucket("late")): 1, (1, bucket("box")): 1}
    for content in ("t\nid,t\n5,late\n6,box\n", '"t"\n"1" "late"\n"2" "box"\n'):
        assert entries(batch.rows for batch in bench.read(content, schema)) == expected
    with pytest.raises(InputError, match=r"line 1: 1 cell\(s\) where 2"):
        bench.read("t\n5,late\n6,box\n", schema)


@pytest.mark.parametrize(
    ("cells", "rows"), [(["New York", "Rome"], [0, 1]), (["2", "1.5"], [2, 1.5])]
)
def test_a_lone_column_of_any_kind_may_have_a_title(bench, cells, rows):
    schema = bench.shard("y,c\n" + "0,{}\n1,{}\n".format(*cells) * 2, label="y").schema
    (batch,) = bench.read("\n".join(["Orders of May", "c", *cells]), schema)
    assert batch.rows[:, 0].tolist() == rows


def test_a_lone_name_does_not_join_a_row_name_or_a_delimiter_to_its_cell(bench):
    numbers = bench.shard("y,x\n0,500\n1,2.5\n", label="y").schema
    for content in ('"x"\n"1" 500\n"2" 2.5\n', '"x"\n"1", 500\n"2", 2.5\n', "x\n500;\n2.5;\n"):
        assert bench.read(content, numbers)[0].rows[:, 0].tolist() == [500, 2.5]
    with pytest.raises(InputError, match=r"line 1: 1 cell\(s\) where 2"):  # It may be 1,500.
        bench.read("x\n1 500\n2 250\n", numbers)
    levels = bench.shard("y,c\n" + "0,New York\n1,Rome\n" * 2, label="y").schema
    (batch,) = bench.read('"c"\n"1", "New York"\n"2", "Rome"\n', levels)
    assert batch.rows[:, 0].tolist() == [0, 1]


def test_examples_are_few_and_do_not_depend_on_the_blocks(bench, monkeypatch):
    monkeypatch.setattr("gatewright.storage.tables.hashing.MOST_EXAMPLES", 3)
    words = np.random.default_rng(0).zipf(1.5, (40, 5))
    texts = [" ".join(f"w{n}" for n in row) for row in words]
    source = Arrays(pd.DataFrame({"t": ["w1 w2 w3", *texts, "w9 " * 500]}), [0, 1] * 20 + [0, None])
    whole = bench.shard(source, text="t", missing="drop")
    assert whole.schema.columns.hashed[0].examples == {bucket(w): w for w in ("w1", "w2", "w3")}
    fingerprint = whole.fingerprint
    monkeypatch.setattr("gatewright.storage.tables.hashed_cells.BLOCK_BYTES", 400)
    cut = bench.shard(source, text="t", missing="drop")
    assert (cut.schema, cut.fingerprint) == (whole.schema, fingerprint)


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        (["a", "b"], {"text": "c", "hash": "c"}, "no other role"),
        (["a", "b"], {"hash": "c", "categorical": "c"}, "no other role"),
        (["a", "b"], {"text": "d"}, "no column 'd' for --text"),
        (["a", "b"], {"buckets": 8}, "--buckets is for the columns of --text and --hash"),
        ([1.0, 2.0**60], {"hash": "c"}, "row 2, column 'c': .* lost its last digits"),
        ([["a"], ["b"]], {"text": "c"}, "column 'c': its type is list"),
        ([datetime(2026, 1, 1)] * 2, {"hash": "c"}, "its type is timestamp.* Convert it to text"),
    ],
)
def test_a_mistake_is_named(bench, cells, options, message):
    with pytest.raises(InputError, match=message):
        bench.shard(Arrays(pd.DataFrame({"c": cells}), [0, 1]), **options)
