"""Turning cells into numbers, labels and levels, the same way for every kind of source."""

import math
import re
import unicodedata
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gatewright.kernels.logistic.sparse_rows import Matrix, SparseRows
from gatewright.storage.errors import InputError
from gatewright.storage.tables.conversion import HAVE_UNITS, Conversion, Kind
from gatewright.storage.tables.matrices import with_values
from gatewright.storage.tables.notation.parsing import joined_text, parse, recognise
from gatewright.storage.tables.notation.shapes import Clue
from gatewright.storage.tables.notation.times import typed_kind, typed_values
from gatewright.storage.tables.options import MISSING_MARKERS, ShardOptions
from gatewright.storage.tables.problems import Cause, Problem
from gatewright.storage.tables.runs import Positions
from gatewright.storage.tables.schema import Level
from gatewright.storage.tables.table import Block, Column, Table
from gatewright.storage.wording import setting

NUMBER = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
# Amounts and dates as people write them: 1,5 or $12 or 40% or 2024-01-31, and what resembles
# them, such as 1.2.3. They are no header, and a column of them must not pass for categories.
WRITTEN_NUMBER = re.compile(
    r"[-+\u2212($€£¥'\s]*[.,]?\d[\d.,'\u2019\s]*(?:[eE][+-]?\d+)?[-%$€£¥)\s]*"
    r"|\d+[-/.]\d+[-/.]\d+(?:[ T].*)?|[+-]?(?i:inf|infinity)"
)
DATE_LIKE = re.compile(r"\d+[-/.]\d+[-/.]\d+[ T]")
PADDING = ' \t\u00a0\u202f"'
# A number would lose the zero of 02134, so whoever wrote it meant a code.
ZERO_PADDED = r"0[0-9]+(?:[.][0-9]+)?"
TRUTH_WORDS = ("false", "true")
NO_TEXT = pa.scalar(None, pa.string())
NOUNS = {
    "number": "a number",
    "money": "an amount of money",
    "percent": "a percentage",
    "date": "a date",
    "duration": "a time or duration",
}


class Witness(NamedTuple):
    """The first cell that gave a clue."""

    place: str
    column: str
    cell: str


Clues = dict[Clue, Witness]


class Findings(NamedTuple):
    # By the column's position.
    clues: dict[int, Clues]
    problems: list[Problem]


def clean_text(text: str) -> str:
    """Without surrounding spaces, or the quotes that a space before them hid from the parser."""
    text = unicodedata.normalize("NFC", text.strip())
    return text[1:-1].strip() if len(text) > 1 and text[0] == text[-1] == '"' else text


def as_utf8(value: object) -> str:
    """Its text, as Arrow takes it. Half an emoji, which cutting a text may leave, is escaped."""
    return str(value).encode(errors="backslashreplace").decode()


def loosely(text: str) -> str:
    """The same for spellings that differ only in letter case, spacing, dots or character width."""
    return re.sub(r"[\s_.]+", "", unicodedata.normalize("NFKC", text).casefold())


def looks_numeric(text: str) -> bool:
    return WRITTEN_NUMBER.fullmatch(text) is not None


def as_number(value: Level, decimal: str = ".") -> int | float | None:
    """The number that a label or level spells, as an int if it is whole."""
    if not isinstance(value, str):
        return value
    text = value.replace(decimal, ".")
    if len(text) > 100 or not re.fullmatch(NUMBER, text):
        return None
    if text.lstrip("+-").isdigit():
        return int(text)
    return int(float(text)) if float(text).is_integer() else float(text)


def all_numbers(values: Iterable[Level], decimal: str) -> list[int | float] | None:
    """What they spell, or None as soon as one is no number."""
    numbers = []
    for value in values:
        if (number := as_number(value, decimal)) is None:
            return None
        numbers.append(number)
    return numbers


def is_text_type(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def quoted(value: object) -> str:
    """A user's value, short enough for a message."""
    text = repr(value)
    return text if len(text) <= 50 else f"{text[:46]}...{text[-1]}"


class CellReader:
    """Reads the blocks of one table. What it finds amiss is kept until it is asked to `take` it."""

    def __init__(self, table: Table, options: ShardOptions, *, in_training: bool = False) -> None:
        self.table, self.options = table, options
        # Of the columns that do not hold plain numbers. With None, no other cell is accepted.
        self.conversions: dict[int, Conversion] | None = None
        # The columns of plain numbers in which 40% may stand for 0.4.
        self.percentages: set[int] = set()
        self._in_training = in_training
        self._found = Findings({}, [])
        self.decimal = (table.decimal or options.decimal or ".") if table.is_text else "."
        # Where cells have types, a missing one is null, and "NA" is a value unless the user says.
        has_own = options.missing_markers != MISSING_MARKERS
        self._own_markers = options.missing_markers if has_own else ()
        self.markers = options.gap_texts if table.is_text or has_own else {""}
        # The marker -999 also stands for -999.0.
        codes = (as_number(marker, self.decimal) for marker in self.markers)
        self._missing_codes = [code for code in codes if code is not None]

    def take(self) -> Findings:
        found, self._found = self._found, Findings({}, [])
        return found

    def note(self, problem: Problem) -> None:
        self._found.problems.append(problem)

    def report(
        self, block: Block, at: int | None, where: NDArray[np.bool_], cause: Cause, *said: str
    ) -> None:
        """`said` is the fault of the first of these cells, and the fix."""
        if where.any():
            place, (fault, fix) = self.table.place(block, int(where.argmax()), at), said
            column = "" if at is None else self.table.title(at)
            self.note(Problem(column, cause, f"{place}: {fault}", fix, int(where.sum())))

    def assumed(self, position: int) -> Conversion:
        """How the column is being read."""
        return (self.conversions or {}).get(position) or Conversion(decimal=self.table.decimal)

    def wanted(self, numeric: Positions, other: Sequence[int]) -> tuple[Positions, list[int]]:
        """What to ask the table for: a column with a conversion is needed as it is written."""
        written = numeric.among(self.conversions or ())
        return numeric.without(written), [*other, *written]

    def numbers(self, block: Block, positions: Sequence[int]) -> Matrix:
        """A matrix of these columns, with NaN for missing cells. It may be a view of the block."""
        for position in self.conversions or () if block.sparse is not None else ():
            if position not in block.cells:
                self._has_wrong_type(block, position, None, "sparse numbers")
        matrix = block.matrix(Positions(positions), lambda plain: self._matrix(block, plain))
        return self.without_missing_codes(matrix)

    def without_missing_codes(self, matrix: Matrix) -> Matrix:
        if not isinstance(matrix, SparseRows):
            return self._without_codes(matrix)
        if 0 in self._missing_codes:
            raise InputError(
                f"{self.table.name} is sparse, so 0 cannot mean a missing cell. "
                f"Take it out of {setting('missing_markers')}."
            )
        sparse = with_values(matrix.sparse, self._without_codes(matrix.sparse.data))
        return SparseRows(sparse, self._without_codes(matrix.dense), matrix.dense_features)

    def _without_codes(self, values: NDArray[Any]) -> NDArray[Any]:
        for code in self._missing_codes:
            values = np.where(values == code, np.nan, values)
        return values

    def _matrix(self, block: Block, positions: Positions) -> NDArray[Any]:
        if not positions:
            return np.empty((len(block), 0), dtype=np.uint8)
        if isinstance(block.cells, np.ndarray):
            for position in self.conversions or ():
                self._has_wrong_type(block, position, None, block.cells.dtype)
            whole = positions == range(block.cells.shape[1])
            return block.cells if whole else block.cells[:, np.asarray(positions)]
        columns = [self._number_column(block, position) for position in positions]
        batch = pa.RecordBatch.from_arrays(columns, names=[""] * len(columns))
        matrix: NDArray[np.float64] = batch.to_tensor(null_to_nan=True).to_numpy()
        return matrix

    def distinct(
        self, column: Column, known: Container[Level] = ()
    ) -> tuple[list[Level], NDArray[np.int32]]:
        """A column's different values, and each row's index among them: -1 if it is missing.

        A text such as NA is a value if it is `known` as one, from training data that had types.
        """
        return self.merged(*_dictionary(column), known)

    def merged(
        self, raw: Sequence[object], codes: NDArray[Any], known: Container[Level]
    ) -> tuple[list[Level], NDArray[np.int32]]:
        """As `distinct`, for cells that `codes` index."""
        index: dict[Level, int] = {}
        cleaned = [self._clean(value, known) for value in raw]
        if self._missing_codes:
            cleaned = [None if self._is_missing_code(value) else value for value in cleaned]
        merged = [-1 if value is None else index.setdefault(value, len(index)) for value in cleaned]
        return list(index), np.array(merged, dtype=np.int32).take(codes)

    def refuse_codes(self, block: Block, positions: Positions) -> None:
        """A code with a leading zero, in a column that its first cells made numeric."""
        for position in positions.among(block.cells) if isinstance(block.cells, dict) else ():
            column: pa.ChunkedArray = block.column(position)
            if not is_text_type(column.type) or self.assumed(position).kind != "number":
                continue
            text = self.trimmed(column)
            padded = _mask(pc.match_substring_regex(text, f"^{ZERO_PADDED}$"))
            if padded.any():
                name, cell = self.table.option_value(position), text[padded.argmax()].as_py()
                fault = f"{quoted(cell)} has a leading zero, as codes do, in a column of numbers"
                fix = f"Pass {setting('categorical', name)} or {setting('numeric', name)}."
                self.report(block, position, padded, "code", fault, fix)

    def trimmed(self, column: pa.ChunkedArray | pa.StringArray) -> pa.StringArray:
        """Text without its padding, and with null for a missing cell."""
        text = joined_text([column]) if isinstance(column, pa.ChunkedArray) else column
        text = pc.utf8_trim(text, PADDING)
        return pc.if_else(pc.is_in(text, pa.array(self.markers, pa.string())), NO_TEXT, text)

    def _is_missing_code(self, value: Level | None) -> bool:
        return value is not None and as_number(value, self.decimal) in self._missing_codes

    def _clean(self, value: object, known: Container[Level]) -> Level | None:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, int):
            return value
        if isinstance(value, float):
            return None if math.isnan(value) else int(value) if value.is_integer() else value
        text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
        text = clean_text(text) if self.table.is_text else text
        is_gap = text.strip() in self.markers and text not in known
        return None if is_gap or text in self._own_markers else text

    def _number_column(self, block: Block, position: int) -> pa.Array:
        """A cell that cannot be read is reported, and gives 0."""
        column: pa.ChunkedArray = block.column(position)
        if column.type == pa.float64() and position not in (self.conversions or ()):
            return column.combine_chunks()
        if pa.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        if is_text_type(column.type):
            return self._parse(block, position, self.trimmed(column))
        if column.null_count == len(column):
            return pa.nulls(len(column), pa.float64())
        kind = typed_kind(column.type)
        if self._has_wrong_type(block, position, kind, column.type):
            return pa.array(np.zeros(len(column)))
        if kind is not None:
            return pa.array(typed_values(column.combine_chunks()))
        if pa.types.is_decimal(column.type):
            # Through text, which rounds each value to the nearest float as a CSV file's would be.
            column = column.cast(pa.string())
        try:
            return column.cast(pa.float64(), safe=False).combine_chunks()
        except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
            self._report_type(block, position, column.type)
            return pa.array(np.zeros(len(column)))

    def _has_wrong_type(
        self, block: Block, position: int, kind: Kind | None, given: object
    ) -> bool:
        """A bare number has no unit. Only in a workbook is a percentage sure to be a fraction."""
        expected = self.assumed(position).kind
        is_bare = expected not in HAVE_UNITS or (expected == "percent" and self.table.is_text)
        if kind == (None if is_bare else expected):
            return False
        self._report_type(block, position, given)
        self._note_kind(block, position, kind)
        return True

    def _report_type(self, block: Block, position: int, given: object) -> None:
        title, noun = self.table.title(position), NOUNS[self.assumed(position).kind]
        fault = f"{self.table.name}, {title}: its type is {given}, where {noun} is expected"
        ignore = f", or pass {setting('ignore', self.table.option_value(position))}"
        fix = f"Convert it{ignore * self._in_training}."
        self.note(Problem(title, "unreadable", fault, fix, cells=0))

    def _parse(self, block: Block, position: int, text: pa.StringArray) -> pa.Array:
        conversion = self.assumed(position)
        if position in self.percentages and pc.any(pc.match_substring(text, "%")).as_py():
            conversion = conversion.model_copy(update={"kind": "percent"})
        if position not in (self.conversions or ()):
            plain = _with_points(
                text, self.decimal if self.conversions is None else conversion.decimal
            )
            with suppress(pa.ArrowInvalid):
                return plain.cast(pa.float64())
        if self.conversions is None:
            readable = pc.match_substring_regex(plain, f"^{NUMBER}$")
            values = np.where(_mask(readable), 0.0, np.nan)
        else:
            parsed = parse(text, conversion)
            values = parsed.values
            for clue, row in sorted(parsed.clues.items(), key=lambda pair: pair[1]):
                self._note(block, position, clue, row, text[row].as_py())
        unreadable = np.isnan(values)
        if np.count_nonzero(unreadable) == text.null_count:
            return pa.array(values)
        # A column of booleans, which is numeric where cells have types.
        truth = pc.index_in(pc.utf8_lower(text), pa.array(TRUTH_WORDS))
        if truth.null_count == text.null_count and conversion.kind == "number":
            return truth.cast(pa.float64())
        unreadable &= _mask(text.is_valid())
        cell = text[unreadable.argmax()].as_py()
        fault = f"{quoted(cell)} is not {NOUNS[conversion.kind]}"
        if conversion.kind == "number" and self._in_training and DATE_LIKE.match(cell):
            fault += ", nor a date in a form such as 2026-12-31 23:59+01:00"
        self.report(block, position, unreadable, "unreadable", fault, self._remedy(cell, position))
        self._note_kind(block, position, recognise(text))
        return pa.array(np.where(unreadable, 0.0, values))

    def _note(self, block: Block, position: int, clue: Clue, row: int, cell: str) -> None:
        witness = Witness(self.table.place(block, row, position), self.table.title(position), cell)
        self._found.clues.setdefault(position, {})[clue] = witness

    def _note_kind(self, block: Block, position: int, kind: Kind | None) -> None:
        if kind is not None:
            self._note(block, position, Clue("kind", kind), 0, "")

    def _remedy(self, cell: str, position: int) -> str:
        other = "," if self.decimal == "." else "."
        if self.conversions is None and self.table.is_text and as_number(cell, other) is not None:
            return f"If {other!r} is the decimal mark, pass {setting('decimal', other)}."
        if cell.endswith("%") and not self._in_training and self.assumed(position).kind == "number":
            return "Write it as in training, without the sign. A workbook holds 40% as 0.4."
        column = self.table.option_value(position)
        whole = f" For the whole column, pass {setting('ignore', column)} or "
        whole += f"{setting('categorical', column)}."
        return (
            f"Correct the cell, or list it in {setting('missing_markers')} if it means a gap."
            + whole * self._in_training
        )


def _with_points(text: pa.StringArray, mark: str | None) -> pa.StringArray:
    """Any other point could be a thousands mark, so it is made to fail as a number."""
    text = text if mark == "." else pc.replace_substring(text, ".", "'")
    return pc.replace_substring(text, ",", ".") if mark == "," else text


def _mask(truths: pa.BooleanArray) -> NDArray[np.bool_]:
    mask: NDArray[np.bool_] = truths.fill_null(False).to_numpy(zero_copy_only=False)
    return mask


def unique_inverse(column: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.intp]]:
    """As NumPy's, which takes longer to sort a million labels than a GPU takes to fit them.

    The indices may be the column itself.
    """
    if column.dtype.kind in "biu" and 0 <= column.min(initial=0) <= column.max(initial=0) < 2**16:
        numbers = column.astype(np.intp, copy=False)
        is_used = np.bincount(numbers) > 0
        indices = numbers if is_used.all() else (is_used.cumsum() - 1)[numbers]
        return np.flatnonzero(is_used).astype(column.dtype), indices
    return np.unique(column, return_inverse=True)


def _dictionary(column: Column) -> tuple[list[Any], NDArray[Any]]:
    if isinstance(column, np.ndarray):
        if column.dtype != object:
            values, codes = unique_inverse(column)
            return values.tolist(), codes
        index: dict[Any, int] = {}
        try:
            found = [index.setdefault(value, len(index)) for value in column]
        except TypeError as error:
            raise InputError(f"Each label must be one number or text ({error}).") from error
        return list(index), np.array(found, dtype=np.intp)
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_decimal(column.type) or pa.types.is_null(column.type):
        column = column.cast(pa.float64())
    if pa.types.is_nested(column.type):
        raise InputError(f"Labels and categories cannot have the type {column.type}. Use text.")
    encoded = column.combine_chunks().dictionary_encode(null_encoding="encode")
    return encoded.dictionary.to_pylist(), np.from_dlpack(encoded.indices)
