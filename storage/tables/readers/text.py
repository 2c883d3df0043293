"""Delimited text and InAccel's .dat rows, parsed by pyarrow a chunk at a time."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from gatewright.storage.errors import InputError
from gatewright.storage.locations import Location
from gatewright.storage.quiet import off_main_thread
from gatewright.storage.tables.notation.parsing import joined_text, marks_in
from gatewright.storage.tables.options import DecimalMark, ShardOptions
from gatewright.storage.tables.readers.files import text_chunks
from gatewright.storage.tables.readers.quoting import (
    are_never_quoted,
    are_whole_rows,
    first_rows,
    refuse_joined_rows,
    row_starts,
)
from gatewright.storage.tables.readers.text_layout import Layout, find_layout, single_spaced
from gatewright.storage.tables.table import SAMPLE_ROWS, Block, Table, numbered_columns
from gatewright.storage.wording import setting

# A line of only these holds no value.
BLANK = ' \t,;|"\x1a'
EMPTY_QUOTES = re.compile('" *"')
DAT_SEPARATORS = str.maketrans(",()[]=", "      ")
LAYOUT_ROWS = 100
SAMPLE_CHARACTERS = 2**19
# While the decimal mark is unknown, only whole numbers may parse.
NO_MARK = "\x01"
ROW_NAMES = ("", "Unnamed: 0", "rownames")


class Lines(NamedTuple):
    numbers: Sequence[int]
    texts: list[str]
    # The numbers of those that are rows of empty cells.
    empty: Sequence[int] = ()
    may_be_quoted: bool = True


def open_text(
    file: Location, options: ShardOptions, known_names: Collection[str], *, is_dat: bool
) -> Table:
    if is_dat:
        options = options.model_copy(update={"delimiter": " ", "header": bool(options.header)})
    head: list[str] = []
    for _, lines in islice(_line_chunks(file, options, SAMPLE_CHARACTERS, is_dat), 3):
        head += filter(_is_filled, lines)
        if len(head) >= LAYOUT_ROWS:
            break
    rows = head[:LAYOUT_ROWS] if options.quotes is False else first_rows(head, LAYOUT_ROWS)
    layout = find_layout(str(file), rows, options, known_names)
    breaks = sum(row.count("\n") for row in rows[: layout.leading_lines])
    layout = replace(layout, leading_lines=layout.leading_lines + breaks)
    reader = _TextReader(file, options, layout, is_dat)
    sample = reader.sample()

    names = layout.names or list(numbered_columns(layout.width))
    notes = []
    if layout.title_lines:
        notes.append(f"Skipped {layout.title_lines} line(s) above the header of {file.name}.")
    nameless = [at for at in sample if layout.names is None or not names[at]]
    if layout.names is None:
        # Without a header, only a delimiter at the end of each line makes a column that is none.
        nameless = nameless[-1:]
    unused = {at for at in nameless if not "".join(sample[at].to_pylist()).strip()}
    if unused and layout.names is None:
        notes.append("Left out the last column, which is empty.")
    decimal = options.decimal or ("." if is_dat else _decimal_mark(layout, sample))
    reader = replace(reader, empty=tuple(unused), decimal=decimal)
    if names[0] in ROW_NAMES and 0 not in unused:
        unused.add(0)
        notes.append("Left out the first column, which holds row names.")
    return Table(
        name=str(file),
        columns=[name or f"x{position + 1}" for position, name in enumerate(names)],
        named=layout.names is not None,
        read=reader.blocks,
        sample=sample,
        is_text=True,
        delimiter=layout.delimiter,
        decimal=decimal,
        unit="line",
        unused=frozenset(unused),
        notes=tuple(notes),
    )


def _decimal_mark(layout: Layout, sample: dict[int, pa.ChunkedArray]) -> DecimalMark | None:
    if layout.delimiter == ",":
        return "."
    marks = marks_in(joined_text(sample.values()))
    return marks.pop() if len(marks) == 1 else None


def _line_chunks(
    file: Location, options: ShardOptions, size: int, is_dat: bool
) -> Iterator[tuple[int, list[str]]]:
    """Chunks of lines, with the number of the first. Blank ones at the top are left out."""
    begun = False
    for first, lines in text_chunks(file, options, size):
        if is_dat:
            lines = [line.partition("#")[0].translate(DAT_SEPARATORS) for line in lines]
        if begun := begun or any(map(_is_filled, lines)):
            yield first, lines


def _is_filled(line: str) -> bool:
    # Any other quote opens or closes a cell of several lines.
    return bool(line.lstrip(BLANK)) or '"' in EMPTY_QUOTES.sub("", line)


def _padded_columns(content: bytes, layout: Layout) -> Collection[int]:
    """The columns that may have a cell such as 02134, whose zero a number would lose."""
    text = np.frombuffer(b"\n" + content, np.uint8)
    delimiter = ord(layout.delimiter)
    before, after = text[:-2], text[2:]
    # Below "0", the subtraction wraps around.
    starts = (text[1:-1] == ord("0")) & (after - ord("0") < 10)
    starts &= (before == delimiter) | (before <= ord('"'))
    if not starts.any():
        return ()
    if b'"' in content:
        return range(layout.width)
    ends = np.flatnonzero((text == delimiter) | (text == ord("\n")))
    cells = ends.searchsorted(np.flatnonzero(starts), side="right") - 1
    return set(np.unique(cells % layout.width).tolist())


def _content(lines: Lines) -> bytes:
    return "\n".join([*lines.texts, ""]).encode()


@dataclass(frozen=True)
class _TextReader:
    file: Location
    options: ShardOptions
    layout: Layout
    is_dat: bool
    # Columns that were left out for having no name and, in the first rows, no values.
    empty: tuple[int, ...] = ()
    decimal: DecimalMark | None = None

    def sample(self) -> dict[int, pa.ChunkedArray]:
        """The first cells of every column, as text."""
        every = dict.fromkeys(range(self.layout.width), pa.string())
        for lines in self._data_lines(SAMPLE_CHARACTERS):
            block = self._parse(lines, _content(lines), every)
            if block.empty is None:
                return {at: block.column(at)[:SAMPLE_ROWS] for at in every}
            if len(filled := np.flatnonzero(~block.empty)):
                return {at: block.column(at).take(filled[:SAMPLE_ROWS]) for at in every}
        return {at: pa.chunked_array([], pa.string()) for at in every}

    def blocks(self, numeric: Sequence[int], other: Sequence[int]) -> Iterator[Block]:
        # Each column of a chunk has a fixed cost, so wide tables take larger chunks.
        size = min(max(self.layout.width * 2**13, 2**22), 2**24)
        as_text = dict.fromkeys([*numeric, *other, *self.empty], pa.string())
        for lines in self._data_lines(size):
            content = _content(lines)
            padded = _padded_columns(content, self.layout)
            plain = dict.fromkeys((at for at in numeric if at not in padded), pa.float64())
            try:
                block = self._parse(lines, content, as_text | plain)
            except pa.ArrowInvalid:
                # As text, padded cells can be trimmed and a stray one can be named.
                block = self._parse(lines, content, as_text)
            for position in self.empty:
                self._require_empty(block, position)
            yield block

    def _require_empty(self, block: Block, position: int) -> None:
        column: pa.ChunkedArray = block.column(position)
        cells = column.cast(pa.string())
        if any(cell and cell.strip() for cell in cells.unique().to_pylist()):
            row = next(at for at, cell in enumerate(cells.to_pylist()) if cell and cell.strip())
            raise InputError(
                f"{self.file}, line {block.places[row]}: column {position + 1} has a value, but no "
                "name and no values in the first rows. Name it in a header, or remove the value."
            )

    def _data_lines(self, size: int) -> Iterator[Lines]:
        """A line of delimiters is a row, so that later rows keep their numbers. A blank is none."""
        layout = self.layout
        skip = layout.leading_lines
        marks = {'"', layout.delimiter} - {" "}
        empty_row = layout.delimiter.join(['""'] * layout.width)
        # An empty cell of a lone column is a blank line, unless no row follows.
        blanks: list[int] = []
        quotes = self.options.quotes
        for first, texts in _line_chunks(self.file, self.options, size, self.is_dat):
            if not skip and not blanks and all(map(_is_filled, texts)):
                lines = Lines(range(first, first + len(texts)), texts)
            else:
                rows: dict[int, str] = {}
                for number, text in enumerate(texts, first):
                    if skip:
                        skip -= _is_filled(text)
                    elif _is_filled(text) or not marks.isdisjoint(text):
                        if blanks:
                            rows |= dict.fromkeys(blanks, empty_row)
                            blanks = []
                        rows[number] = text if _is_filled(text) else empty_row
                    elif layout.width == 1:
                        blanks.append(number)
                empty = [number for number, text in rows.items() if text is empty_row]
                lines = Lines(list(rows), list(rows.values()), empty)
            if layout.delimiter == " ":
                lines = lines._replace(texts=[*map(single_spaced, lines.texts)])
            if quotes is None and are_never_quoted(lines.texts, layout.delimiter, layout.width):
                quotes = False
            if lines.texts:
                yield lines._replace(may_be_quoted=quotes is not False)

    def _parse(self, given: Lines, content: bytes, types: dict[int, pa.DataType]) -> Block:
        numbers, lines, empty, may_be_quoted = given
        shape = self.layout.delimiter, self.layout.width
        is_in_doubt = may_be_quoted and self.options.quotes is None
        ragged: list[pyarrow.csv.InvalidRow] = []

        def note_ragged(row: pyarrow.csv.InvalidRow) -> str:
            ragged.append(row)
            return "error"

        try:
            parsed = off_main_thread(
                pyarrow.csv.read_csv,
                pa.BufferReader(content),
                pyarrow.csv.ReadOptions(
                    column_names=[str(position) for position in range(self.layout.width)],
                    block_size=len(content) + 1,
                    use_threads=False,
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self.layout.delimiter,
                    quote_char='"' if may_be_quoted else False,
                    newlines_in_values=True,
                    invalid_row_handler=note_ragged,
                ),
                pyarrow.csv.ConvertOptions(
                    column_types={str(position): kind for position, kind in types.items()},
                    include_columns=[str(position) for position in types],
                    null_values=["", *self.options.missing_markers],
                    decimal_point=self.decimal or NO_MARK,
                ),
            )
        except pa.ArrowInvalid:
            if not ragged:
                raise
            if is_in_doubt and are_whole_rows(lines, *shape):
                return self._parse(given._replace(may_be_quoted=False), content, types)
            start = self._row_starts(given, ragged[0].number)[-1]
            raise self._ragged(numbers[start], ragged[0].actual_columns) from None
        if parsed.num_rows != len(lines) or lines[-1].count('"') % 2:
            starts = self._row_starts(given, parsed.num_rows)
            if is_in_doubt:
                refuse_joined_rows(self.file, numbers, lines, starts, *shape)
            numbers = [numbers[start] for start in starts]
        cells = dict(zip(types, parsed.columns, strict=True))
        return Block(cells, numbers, empty=np.isin(numbers, empty) if empty else None)

    def _ragged(self, line: int, cells: int) -> InputError:
        layout = self.layout
        remedy = (
            f"Correct the line, or check {setting('delimiter')} (now {layout.delimiter!r}) and "
            f"{setting('skip_rows')}."
        )
        if layout.names is not None and cells == layout.width + 1:
            remedy = (
                "That is one cell more than the header names. Correct the line, or add the "
                "missing name to the header: rownames, if the first cell names the row."
            )
        if layout.delimiter == " ":
            remedy += (
                f" If each line is one text, pass {setting('delimiter', 'tab')}, and "
                f"{setting('header', False)} if the first is too."
            )
        return InputError(
            f"{self.file}, line {line}: {cells} cell(s) where {layout.width} are expected. {remedy}"
        )

    def _row_starts(self, lines: Lines, rows: int) -> list[int]:
        if not lines.may_be_quoted:
            return list(range(rows))
        return row_starts(self.file, lines.numbers, lines.texts, self.layout.delimiter, rows)
