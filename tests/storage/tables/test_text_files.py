import bz2
import gzip

import pandas as pd
import pytest

from gatewright.storage.errors import InputError
from gatewright.storage.tables.readers import files, text
from support.tables import stored_labels, stored_rows

CLEAN = "kind,size,age\ncafé,1.5,30\ntea,2,41\ncafé,-3.25,52\ntea,4,63\n"
ROWS = [[1.5, 30], [2, 41], [-3.25, 52], [4, 63]]
HEADER, *LINES = CLEAN.splitlines()
BODY = "\n".join(LINES)
NUMBERED = "\n".join(f'"{number + 1}",{line}' for number, line in enumerate(LINES))

SAVED_FORMS = {
    "semicolons": (CLEAN.replace(",", ";"), {}),
    "tabs": (CLEAN.replace(",", "\t"), {}),
    "aligned with spaces": (CLEAN.replace(",", "   ").replace("\n", " \n  "), {}),
    "spaces around values": (CLEAN.replace(",", " , ").replace("tea", ' "tea"'), {}),
    "Excel": ("\ufeffsep=,\r\n" + CLEAN.replace("\n", "\r\n") + ",,\r\n,,\r\n", {}),
    "carriage returns": (CLEAN.replace("\n", "\r"), {}),
    "blank rows": ("\n" + CLEAN.replace("\n", "\n \n"), {}),
    "title": ("Drinks sold in May\n\n" + CLEAN, {}),
    "padded title": ("Drinks,,\n,,\n" + CLEAN, {}),
    "title as wide as the table": ("a,b,c\n" + CLEAN, {"skip_rows": 1}),
    "header as a comment": (f"# {HEADER}\n{BODY}", {}),
    "letter case": (CLEAN.replace("kind", "KIND "), {}),
    "trailing delimiter": (CLEAN.replace("\n", ",\n"), {}),
    "trailing delimiter in the header": (f"{HEADER},\n{BODY}", {}),
    "R write.csv": (f'"","kind","size","age"\n{NUMBERED}', {}),
    "R write.table": (f'"kind" "size" "age"\n{NUMBERED.replace(",", " ")}', {}),
    "rows of empty cells": (CLEAN.replace("\ntea", '\n,,\n"","",""\ntea'), {}),
    "decomposed accent": (CLEAN.replace("é", "e\u0301", 1), {}),
    "decimal commas": (CLEAN.replace(",", ";").replace(".", ","), {}),
    "cp1252": (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
    "utf-16": (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
    "gzip": (gzip.compress(CLEAN.encode()), {}),
    "bzip2": (bz2.compress(CLEAN.encode()), {}),
    "no header": (BODY, {"label": None}),
    "no header, decimal commas": (
        BODY.replace(",", ";").replace(".", ","),
        {"label": None, "decimal": ","},
    ),
}


@pytest.mark.parametrize(("content", "options"), SAVED_FORMS.values(), ids=SAVED_FORMS)
def test_a_file_as_people_save_it_gives_the_clean_rows(bench, content, options):
    dataset = bench.shard(content, **{"label": "kind", **options})
    assert stored_rows(dataset).tolist() == ROWS
    assert stored_labels(dataset) == ["café", "tea", "café", "tea"]


MISTAKES = [
    ("", "is empty"),
    (HEADER, "is empty"),
    ("Drinks\n0,5,7\n1,6,8\n", r"line 1: 1 cell\(s\) where 3.*--skip-rows"),
    (CLEAN + "\ntea,1\n", r"line 7: 2 cell\(s\) where 3"),
    (CLEAN + "tea,1,2,3\n", r"line 6: 4 cell\(s\) where 3"),
    ("id,x,kind\n1,5,0,1\n2,6,1,0\n", "line 2: .* one cell more than the header names"),
    ('"x","kind"\n5.5,0,1\n6.5,1,0\n', "line 2: 3 cell.* one cell more"),
    ('"x","kind"\n"5.5","0","1"\n"6.5","1","0"\n', "line 2: 3 cell.* one cell more than"),
    (CLEAN.replace("41", "4l"), "line 3, column 'age': '4l' is not a number"),
    (CLEAN.replace("41", "NaN"), "line 3, column 'age': the value is missing.*--missing"),
    (CLEAN.replace("41", "1e999"), "line 3, column 'age': inf is infinite"),
    (CLEAN.replace("tea,2", ",2"), "line 3, column 'kind': the label is missing"),
    (CLEAN.replace("tea", '"t\nea"').replace("63", "x"), "line 6, column 'age'"),
    ('size,kind\n1,a\n2,"b\n3,a\n4,b\n', "line 3: a quote"),
    ("kind,id\n" + "".join(f"{n % 2},u{n}\n" for n in range(30)), "identifier.*--ignore id"),
    ("kind,size\na,small\nb,large\na,small\nb,3\n", "line 5, column 'size': the number '3'"),
    ("kind,x\n0,1\n1,1\n0,1\n1,1\nl,1\n", "line 6, column 'kind': the label 'l' is text among"),
    ("kind,x\n1,1\n0.5,1\n", "line 3, column 'kind': the label '0.5' is fractional"),
    (CLEAN.replace("tea", "café"), "only one class"),
    (CLEAN.replace("age", "size"), "more than one column named 'size'"),
    (CLEAN.replace("kind", "drink"), "no column 'kind'.*'drink', 'size', 'age'"),
    (CLEAN.encode("cp1252"), "not utf-8 text.*--encoding"),
    (CLEAN.encode("utf-16-le"), "not utf-8 text.*--encoding"),
    (CLEAN.encode("utf-16-be"), "not utf-8 text.*--encoding"),
    (CLEAN.replace("41", "4\x001"), "line 3: it has a NUL character"),
    (gzip.compress(CLEAN.encode())[:-12], "cut short"),
    ("0,1,2\n5,5,1\n7,7,0\n", "--header or --no-header"),
    ("0,1\n" + "0,0.5\n1,2.5\n" * 5, r"\(0, 1, \.\.\.\) could be column names"),
    ("kind,0\n" + "a,0.5\nb,x\n", "line 3, column '0': 'x' is not a number"),
]


@pytest.mark.parametrize(("content", "message"), MISTAKES, ids=[each[1] for each in MISTAKES])
def test_a_mistake_is_named_and_leaves_nothing(bench, content, message):
    with pytest.raises(InputError, match=rf"table\.csv.*{message}"):
        bench.shard(content, label="kind")
    assert [path.name for path in bench.folder.iterdir()] == ["table.csv"]


@pytest.mark.parametrize("cell", ['"a;b"', "a;b", "a|b", "a b", '"a\tb"'])
def test_another_delimiter_inside_cells_is_text(bench, cell):
    dataset = bench.shard(f"y,note,x\n0,{cell},1\n1,{cell},2\n", label="y", ignore="note")
    assert stored_rows(dataset).tolist() == [[1], [2]]


def test_a_stray_cell_does_not_make_the_first_row_a_header(bench):
    with pytest.raises(InputError, match="line 1, column 2: '#DIV/0!' is not a number"):
        bench.shard("0,#DIV/0!,3\n1,2,3\n0,4,5\n")


def test_a_header_needs_a_label(bench):
    with pytest.raises(InputError, match=r"--label.*'kind', 'size', 'age'"):
        bench.shard(CLEAN)


def test_the_last_of_a_million_rows_can_change_a_column(bench):
    start = "y,a,b\n" + "0,1,7\n1,2,8\n" * 500_000
    rows = stored_rows(bench.shard(start + "1,1.5,256\n", label="y"))
    assert rows[-2:].tolist() == [[2, 8], [1.5, 256]]
    with pytest.raises(InputError, match="line 1000002, column 'b': 'x'"):
        bench.shard(start + "1,1,x\n", label="y")


@pytest.mark.parametrize("size", [20, 33, 57])
def test_chunks_may_end_anywhere(bench, monkeypatch, size):
    monkeypatch.setattr(text, "text_chunks", lambda *given: files.text_chunks(*given[:2], size))
    lines = [f'{number % 2},"two\nlines, ""quoted""",{number}\n\n' for number in range(20)]
    dataset = bench.shard("y,note,x\n" + "".join(lines), label="y", ignore="note", delimiter=",")
    assert stored_rows(dataset)[:, 0].tolist() == list(range(20))


# Each has two or three rows, whose first cell counts from 0 and whose last is 7.
STRAY_QUOTES = {
    "never closed": '0\t"a b\t7\n1\tc\t7\n2\td\t7\n',
    "in the last row": '0\ta\t7\n1\t"b\t7\n',
    "closed early": '0\t"a" b\t"7"\n1\t"c\t7\n\t\t\n2\td"\t7\n',
    "opened twice": '0\t"a\t7\n1\tb\t7\n2\t"c\t7\n',
    "alone": '0\t"\t7\n1\tb\t7\n',
}
NOTED = {"label": "y", "ignore": "note"}


@pytest.mark.parametrize("rows", STRAY_QUOTES.values(), ids=STRAY_QUOTES)
def test_a_stray_quote_between_tabs_is_text(bench, rows):
    dataset = bench.shard("y\tnote\tx\n" + rows, **NOTED)
    count = rows.count("7")
    assert stored_labels(dataset) == list(range(count))
    assert stored_rows(dataset).tolist() == [[7]] * count


@pytest.mark.parametrize("delimiter", ",;\t")
def test_most_lines_may_be_inside_quoted_cells(bench, delimiter):
    letter = 'Dear all,\n\n\tit is "late", again\nand again and again\nso we say\nBo'
    frame = pd.DataFrame({"y": [0, 1] * 3, "note": letter, "size\nin cm": range(6)})
    dataset = bench.shard(frame.to_csv(sep=delimiter, index=False), **NOTED)
    assert stored_rows(dataset)[:, 0].tolist() == list(range(6))
    assert dataset.schema.feature_names == ["size\nin cm"]


@pytest.mark.parametrize("delimiter", ",\t")
@pytest.mark.parametrize("note", ["a\tb", '"a"\nb\tc', "book " * 30_000 + "\nend"], ids=len)
def test_cells_that_pandas_quotes_stay_whole(bench, delimiter, note):
    frame = pd.DataFrame({"y": [0, 1] * 3, "note": ["a", note, *"bcde"], "x": range(6)})
    dataset = bench.shard(frame.to_csv(sep=delimiter, index=False), **NOTED)
    assert stored_rows(dataset)[:, 0].tolist() == list(range(6))


def test_quotes_of_neighbouring_cells_are_not_mistaken(bench):
    options = {"label": "y", "ignore": ("a", "b")}
    for content in (
        'y\ta\tb\tx\n0\t"c\td"\t1\n1\te\tf\t2\n',
        'y,a,b,x\n0,"c\n","\nd",1\n1,e,f,2\n',
    ):
        assert stored_rows(bench.shard(content, **options)).tolist() == [
            [1],
            [2],
        ]


def test_two_quotes_do_not_join_rows_unasked(bench):
    content = 'y\tnote\tx\n0\t"a\t1\n1\tb\t2\n0\tc"\t3\n1\td\t4\n'
    with pytest.raises(InputError, match=r"lines 2 to 4 could be one row.*--quotes.*--no-quotes"):
        bench.shard(content, **NOTED)
    assert stored_rows(bench.shard(content, quotes=False, **NOTED))[:, 0].tolist() == [1, 2, 3, 4]
    assert stored_rows(bench.shard(content, quotes=True, **NOTED))[:, 0].tolist() == [3, 4]


def test_a_file_that_quotes_nothing_may_have_any_delimiter(bench):
    content = 'y|note|x\n0|"a|1\n1|b|2\n0|c|3\n'
    with pytest.raises(InputError, match=r"line 2: a quote.*--no-quotes"):
        bench.shard(content, **NOTED)
    assert stored_rows(bench.shard(content, quotes=False, **NOTED))[:, 0].tolist() == [1, 2, 3]


def test_a_late_value_after_a_trailing_delimiter_is_not_lost(bench):
    with pytest.raises(InputError, match="line 2001: column 3 has a value"):
        bench.shard("0,1,\n1,2,\n" * 1000 + "1,2,3\n")


def test_a_line_past_the_limit_is_refused(bench, monkeypatch):
    monkeypatch.setattr(files, "MAX_LINE_CHARACTERS", 100_000)
    with pytest.raises(InputError, match="line 2: longer than the limit"):
        bench.shard("0,1\n" + "1," * 200_000)


@pytest.mark.parametrize(
    ("given", "classes"),
    [
        (["10", "50", "20", "9"], [9, 10, 20, 50]),
        (["+1", "-1"], [-1, 1]),
        (["1", "1.0", "0"], [0, 1]),
        (["10", "007", "02"], ["02", "007", "10"]),
        (["9007199254740993", "9007199254740992"], [2**53, 2**53 + 1]),
        (["yes", "no", "2"], ["2", "no", "yes"]),
    ],
)
def test_classes_are_sorted_and_keep_their_kind(bench, given, classes):
    dataset = bench.shard("y,x\n" + "".join(f"{label},1\n" for label in given), label="y")
    assert repr(dataset.schema.classes) == repr(classes)


GAPS = "y,rank,x,sex,w\n0,10,1,m,1\n1,2,NA,f,2\n0,2.0,3,,3\n1,3,8,f,4\n,99,50,m,5\n"


def test_rows_with_missing_cells_are_dropped_aloud_with_their_levels(bench):
    dataset = bench.shard(GAPS, label="y", categorical="rank", weight="w", missing="drop")
    assert dataset.schema.feature_names == ["rank=10", "x", "sex=m"]
    assert stored_rows(dataset).tolist() == [[1, 1, 1], [0, 8, 0]]
    assert dataset.read_shard(0).weights.tolist() == [1, 4]
    assert dataset.manifest.notes == ["Dropped 3 of 5 rows with missing cells."]


def test_means_fill_features_but_never_labels(bench):
    dataset = bench.shard(GAPS, label="y", categorical="rank", ignore="w", missing="mean")
    assert dataset.schema.feature_names == ["rank=3", "rank=10", "x", "sex=m"]
    expected = [[0, 1, 1, 1], [0, 0, 4, 0], [0, 0, 3, 1 / 3], [1, 0, 8, 0]]
    assert stored_rows(dataset).tolist() == expected
    assert dataset.manifest.dropped_rows == 1


def test_missing_markers_can_be_replaced(bench):
    content = "y,x\nNA,1\nEU,-999\nEU,3\n"
    dataset = bench.shard(content, label="y", missing="mean", missing_markers="-999")
    assert stored_labels(dataset) == ["NA", "EU", "EU"]
    assert stored_rows(dataset).tolist() == [[1], [2], [3]]


def test_a_marker_that_is_a_number_counts_however_it_is_written(bench):
    content = "y,x,rank\n0,1,1\n1,-999.0,2\n1,3,2\n0,4,-999.0\n-999.0,5,1\n"
    pd.read_csv(bench.file(content)).to_parquet(bench.folder / "typed")
    options = {"label": "y", "categorical": "rank", "missing": "drop", "missing_markers": "-999"}
    for source in (content, bench.folder / "typed"):
        dataset = bench.shard(source, **options)
        assert (stored_rows(dataset).tolist(), stored_labels(dataset)) == ([[1, 0], [3, 1]], [0, 1])


def test_a_row_of_data_may_look_like_a_numbered_header(bench):
    assert bench.shard("0,1\n1,2\n" * 10).manifest.rows == 20


def test_decimal_commas_in_a_dat_file_are_not_separators(bench):
    dataset = bench.shard(bench.file("0 1,5\n1 2,25\n", "rows.dat"), decimal=",", delimiter="space")
    assert stored_rows(dataset).tolist() == [[1.5], [2.25]]


def test_row_numbers_and_rounded_integers_among_features_are_noted(bench):
    lines = [f"{n % 2},{n * 7 % 30},{2**53 + n},{n // 29 * 29}\n" for n in range(30)]
    identifier, rounded = bench.shard("y,id,time,x\n" + "".join(lines), label="y").manifest.notes
    assert "number the rows as an identifier does: 'id'." in identifier
    assert "rounded to about 16 digits in 'time'." in rounded


def test_likely_slips_among_labels_are_noted(bench):
    dataset = bench.shard("y,x\n" + "yes,1\nno,2\n" * 6 + "yes.,1\nTotal,19\n", label="y")
    assert dataset.manifest.notes == [
        "Check these labels, which have only one row each: 'yes.', 'Total'.",
        "In the labels, 'yes' and 'yes.' count as different.",
    ]
