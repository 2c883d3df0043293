"""Recognising a text table's delimiter and header from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from gatewright.storage.errors import InputError
from gatewright.storage.tables.cells import clean_text, looks_numeric, loosely
from gatewright.storage.tables.limits import MAX_DENSE_FEATURES, check_feature_count
from gatewright.storage.tables.options import ShardOptions
from gatewright.storage.wording import setting

# In order of preference: a file with semicolons may also have a comma in every number.
DELIMITERS = "\t;,|"
# Stands in for the delimiter of a file with one column, whose commas and spaces part no cells.
NO_DELIMITER = "\x1f"
NUMBER = r"(?:[-+.\d][-+.\deE]*|NA)"
# Prose has a space after its marks. So has the name that R gives a row, before its one cell.
SEVERAL_CELLS = re.compile(rf"\t|[;,|]\S|^(q+|\d+)[;,|]? +(q+|{NUMBER})$|^{NUMBER}[;,|]$")
QUOTED = re.compile(r'"[^"]*"')
SPACED_CELL = re.compile(r'(?:"[^"]*"|[^ \t])+')
PREAMBLE = re.compile(r'#(\s|#|$)|"?sep=.{1,2}$')
MAX_TITLE_LINES = 30
# Room beside the features for the label, the weight and ignored columns.
MAX_OTHER_COLUMNS = 1000

Row = list[str]


@dataclass(frozen=True)
class Layout:
    delimiter: str
    width: int
    names: list[str] | None
    # How many of the lines that are not blank come before the first row of data.
    leading_lines: int
    title_lines: int


def single_spaced(line: str) -> str:
    """Columns aligned with runs of spaces, with one space between cells."""
    return " ".join(SPACED_CELL.findall(line) if '"' in line else line.split())


def find_layout(
    source: str, lines: list[str], options: ShardOptions, known_names: Collection[str]
) -> Layout:
    """`lines` are the first that are not blank. `known_names` would mark a row as the header."""
    comments = next((i for i, line in enumerate(lines) if not PREAMBLE.match(line)), len(lines))
    if comments == len(lines):
        raise no_rows(source)
    if options.delimiter == NO_DELIMITER and (at := _line_of(known_names, lines)) is not None:
        return Layout(NO_DELIMITER, 1, [clean_text(lines[at])], at + 1, max(at - comments, 0))
    delimiter = options.delimiter or _find_delimiter(lines[comments:])
    rows = _split(lines[comments:], delimiter)
    width = _usual_width(rows)
    if width > MAX_DENSE_FEATURES + MAX_OTHER_COLUMNS:
        check_feature_count(width - 1, source, MAX_DENSE_FEATURES)
    kinds = _CellKinds(options)

    titles = 0 if options.header is False else _count_titles(rows, width, kinds)
    first, below = rows[titles], rows[titles + 1 :]
    if len(first) == width - 1 and below:
        first = _pad_short_header(first, below, kinds, lines[comments + titles :])
    if len(first) == width + 1 and not first[-1] and kinds.all_text(first):
        first = first[:-1]
    header = options.header
    if header is None:
        # A title that could not be skipped is reported as a short row, not taken for the header.
        is_title = len(first) <= width / 2 and len(below) > 1
        header = titles > 0 or (
            not is_title and _is_header(source, first, below, kinds, known_names)
        )
    if header:
        return Layout(delimiter, len(first), first, comments + titles + 1, titles)
    if comments and options.header is None:
        # NumPy writes its header as a comment.
        names = _split([lines[comments - 1].lstrip("# ")], delimiter)[0]
        if len(names) == width and (delimiter != " " or set(names) & set(known_names)):
            return Layout(delimiter, width, names, comments, 0)
    return Layout(delimiter, width, None, comments, 0)


def is_lone_column(lines: list[str], names: Collection[str]) -> bool:
    """Whether the header is one of these names alone. `lines` are as for `find_layout`."""
    if (at := _line_of(names, lines)) is None:
        return False
    # Above a header that has the name again it is a title, and below one it is a cell.
    near = (*lines[:at], *lines[at + 1 : at + 3])
    cells = (cell for line in near for cell in re.split(f"[{DELIMITERS}]", line))
    if not {*map(loosely, names)}.isdisjoint(loosely(clean_text(cell)) for cell in cells):
        return False
    rows = [QUOTED.sub("q", line) for line in lines[at + 1 :]]
    return not (rows and all(map(SEVERAL_CELLS.search, rows)))


def _line_of(names: Collection[str], lines: list[str]) -> int | None:
    wanted, top = {*map(loosely, names)}, enumerate(lines[:MAX_TITLE_LINES])
    return next((at for at, line in top if loosely(clean_text(line)) in wanted), None)


def no_rows(source: str) -> InputError:
    return InputError(f"{source} is empty: it has no rows of data. Check the file.")


class _CellKinds:
    def __init__(self, options: ShardOptions) -> None:
        self._markers = options.gap_texts

    def is_text(self, cell: str) -> bool:
        return cell not in self._markers and not looks_numeric(cell)

    def all_text(self, row: Row) -> bool:
        return any(map(self.is_text, row)) and not any(map(looks_numeric, row))


def _split(lines: list[str], delimiter: str) -> list[Row]:
    rows = []
    for line in lines:
        spaced = single_spaced(line) if delimiter == " " else line
        try:
            cells = next(csv.reader([spaced], delimiter=delimiter, strict=delimiter == "\t"))
        except csv.Error:
            # A stray quote, or a cell past the csv module's size limit, which pyarrow will read.
            cells = spaced.split(delimiter)
        rows.append([cell if cell.isdigit() else clean_text(cell) for cell in cells] or [""])
    return rows


def _usual_width(rows: list[Row]) -> int:
    """The commonest number of cells, and the larger on a tie."""
    counts = Counter(len(row) for row in rows)
    return max(counts, key=lambda width: (counts[width], width))


def _find_delimiter(lines: list[str]) -> str:
    """The one that most lines have outside their quotes."""
    bare = [QUOTED.sub("q", line).strip(" ") for line in lines]
    scores = {mark: sum(mark in line for line in bare) for mark in DELIMITERS}
    best = max(scores, key=scores.__getitem__)
    if scores[best] > len(bare) / 2:
        return best
    return " " if sum(" " in line for line in bare) > scores[best] else best


def _count_titles(rows: list[Row], width: int, kinds: _CellKinds) -> int:
    """How many short lines of text stand above a header."""
    used = max(sum(map(bool, row)) for row in rows)
    for count, row in enumerate(rows[:MAX_TITLE_LINES]):
        filled = sum(map(bool, row))
        if len(row) == width and filled > used / 2:
            above = rows[:count]
            # The header that R writes over row names is one cell short, and is no title.
            short_header = bool(above) and sum(map(bool, above[-1])) == width - 1 > 2
            return count if kinds.all_text(row) and not short_header else 0
        if not any(map(kinds.is_text, row)):
            break
    return 0


def _pad_short_header(first: Row, below: list[Row], kinds: _CellKinds, lines: list[str]) -> Row:
    """`lines` are those of `first` and `below`."""
    if not kinds.all_text(first):
        return first
    if not any(row[-1] for row in below):
        return [*first, ""]
    # R has no name for its column of row names. It quotes them and the header, but no number.
    # Without that sign, the extra cell may as well be the last.
    quotes_names = all(line.lstrip().startswith('"') for line in lines)
    quotes_all = all(not QUOTED.sub("", line).strip(DELIMITERS + " ") for line in lines)
    has_numbers = any(looks_numeric(cell) for row in below for cell in row[1:])
    is_unique = len({row[0] for row in below}) == len(below)
    is_from_r = quotes_names and is_unique and not (quotes_all and has_numbers)
    return ["", *first] if is_from_r else first


def _is_header(
    source: str, first: Row, below: list[Row], kinds: _CellKinds, known_names: Collection[str]
) -> bool:
    texts = [position for position, cell in enumerate(first) if kinds.is_text(cell)]
    if kinds.all_text(first) or any(first[position] in known_names for position in texts):
        return True
    columns = [[row[position] for row in below if position < len(row)] for position in texts]
    if any(sum(map(looks_numeric, column)) > len(column) / 2 for column in columns):
        # A lone text amid numbers is more likely a stray cell, which is then named as one.
        return len(texts) > 1 or texts[0] in (0, len(first) - 1)
    if _could_be_numbered_header(first, below, texts):
        raise InputError(
            f"{source}: the first row ({', '.join(first[:4])}, ...) could be column names or "
            f"data. Pass {setting('header', True)} or {setting('header', False)}."
        )
    return False


def _could_be_numbered_header(first: Row, below: list[Row], texts: list[int]) -> bool:
    """pandas numbers unnamed columns from 0, and years make names too."""
    numbers = [int(cell) for cell in first if cell.isdecimal() and len(cell) < 9]
    if not numbers or len(numbers) + len(texts) + first.count("") < len(first):
        return False
    if numbers != list(range(numbers[0], numbers[0] + len(numbers))):
        return False
    from_zero = not texts and numbers[0] == 0
    if from_zero and len(numbers) > 2:
        return True
    # A shorter count is common in data too, so some cell must also be unlike those below it.
    telling = range(len(first)) if from_zero and len(numbers) == 2 else texts
    unlike = any(all(row[at : at + 1] != [first[at]] for row in below) for at in telling)
    return unlike and len(below) > 9 and (len(numbers) > 1 or numbers == [0])
