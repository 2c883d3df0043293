"""Whether double quotes enclose the cells of a text file, and where its rows then start.

Many programs write tab-separated text, or one text on each line, without quoting anything. A quote
at the start of such a cell is a character like any other, and need never be closed.
"""

import re
from collections.abc import Sequence
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc

from gatewright.storage.errors import InputError
from gatewright.storage.locations import Location
from gatewright.storage.wording import setting

NEEDS_QUOTES = re.compile(r'(?!").*[",]')
EDGE = r"\n\t;,|"
ROW_OF_ANY_DELIMITER = re.compile(rf'(?:(?<![^{EDGE}])"(?:[^"]++|"")*+"(?![^{EDGE}])|[^\n"]++|")++')


def first_rows(lines: list[str], count: int) -> list[str]:
    """Before the delimiter is known. A row has the line breaks of its quoted cells."""
    return [row[0] for row in islice(ROW_OF_ANY_DELIMITER.finditer("\n".join(lines)), count)]


def _row_pattern(delimiter: str, inside: str) -> str:
    mark = rf"\x{ord(delimiter):02x}"
    cell = rf'(?:"{inside}"|[^"\n{mark}][^\n{mark}]*|)'
    return rf"{cell}(?:{mark}{cell})*\n"


def are_whole_rows(lines: list[str], delimiter: str, width: int) -> bool:
    """Whether these could be the rows of such a file."""
    may_be = delimiter == "\t" or width == 1
    return may_be and all(line.count(delimiter) == width - 1 for line in lines)


def are_never_quoted(lines: list[str], delimiter: str, width: int) -> bool:
    """Whether they are, and some quote cannot be the edge of a cell."""
    if not (any('"' in line for line in lines) and are_whole_rows(lines, delimiter, width)):
        return False
    row = _row_pattern(delimiter, '(?:[^"]|"")*')
    text = pa.scalar("\n".join([*lines, ""]), pa.large_string())
    return not pc.match_substring_regex(text, rf"\A(?:{row})*\z").as_py()


def row_starts(
    file: Location, numbers: Sequence[int], lines: list[str], delimiter: str, rows: int
) -> list[int]:
    """The index of the line that each row starts on. An open quote would swallow rows."""
    row = re.compile(_row_pattern(delimiter, '(?:[^"]++|"")*+'))
    text, starts = "\n".join([*lines, ""]), list[int]()
    offset = line = 0
    while len(starts) < rows and line < len(lines):
        if (found := row.match(text, offset)) is None:
            raise InputError(
                f'{file}, line {numbers[line]}: a quote (") is not closed where its cell ends. '
                "Close it, and double any quote inside the cell. If the file quotes no cells, "
                f"pass {setting('quotes', False)}."
            )
        starts.append(line)
        offset, line = found.end(), line + found[0].count("\n")
    return starts


def refuse_joined_rows(
    file: Location,
    numbers: Sequence[int],
    lines: list[str],
    starts: list[int],
    delimiter: str,
    width: int,
) -> None:
    """Two stray quotes may make one cell of all the rows between them."""
    if not are_whole_rows(lines, delimiter, width):
        return
    # Any line could be a row of one column, so some cell must show that no CSV writer wrote it.
    if width == 1 and not any(NEEDS_QUOTES.match(lines[start]) for start in starts):
        return
    for start, stop in zip(starts, [*starts[1:], len(lines)], strict=True):
        if stop - start > 1:
            raise InputError(
                f"{file}, lines {numbers[start]} to {numbers[stop - 1]} could be one row with a "
                f'quoted cell, or several rows with a quote (") in their text. Pass '
                f"{setting('quotes', True)} for the first, or {setting('quotes', False)}."
            )
