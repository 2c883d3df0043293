"""From a few raw rows, such as a web service gets, to features. No file or cluster is involved."""

import datetime
import decimal
import math
import numbers
import operator
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, reduce
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from gatewright.kernels.logistic.sparse_rows import Matrix, SparseRows
from gatewright.storage.errors import InputError
from gatewright.storage.tables.cells import NUMBER, PADDING, CellReader, loosely, quoted
from gatewright.storage.tables.columns import listed
from gatewright.storage.tables.conversion import HAVE_UNITS
from gatewright.storage.tables.evidence import Evidence
from gatewright.storage.tables.hashed_cells import cell_text, check_cells, read_words, side_by_side
from gatewright.storage.tables.limits import MAX_DENSE_FEATURES
from gatewright.storage.tables.matrices import added, csr, gathered, offsets, spread
from gatewright.storage.tables.missing import count_gaps
from gatewright.storage.tables.notation.parsing import parse_lone
from gatewright.storage.tables.problems import Problem, Problems
from gatewright.storage.tables.readers.sparse import canonical, is_sparse
from gatewright.storage.tables.readers.vectors import FILLABLE_WIDTH, SPARK_SPARSE, too_wide_to_fill
from gatewright.storage.tables.runs import Names, Positions
from gatewright.storage.tables.schema import Schema, SourceColumns
from gatewright.storage.tables.scoring.batch import Batch
from gatewright.storage.tables.scoring.recipe import Encoder, NumberReader, further_options
from gatewright.storage.tables.spelling import Spelling
from gatewright.storage.tables.table import Block, Roles, Table, row_numbers

if TYPE_CHECKING:
    from scipy.sparse import csr_array

NAME = "X"
PLAIN_NUMBER = re.compile(NUMBER)
NUMBER_TYPES = frozenset({float, int, np.float64, np.float32, np.int64})
REAL = (numbers.Real, decimal.Decimal, np.bool_)


class RowReader:
    """Text means what it would in a CSV file. Threads may share a reader."""

    def __init__(self, schema: Schema) -> None:
        self._columns = columns = schema.columns
        self._options = options = further_options(schema, {})
        hashed = dict(sorted(columns.hashed.items()))
        self._roles = Roles(columns.numeric, sorted(columns.levels), None, hashed=hashed)
        names = columns.names_of(range(len(columns.names)))
        self._table = Table(
            NAME,
            names,
            True,
            lambda *_: iter(()),
            is_text=True,
            decimal=options.decimal,
        )
        self._conversions = columns.conversions or {}
        spelling = Spelling(options.decimal or columns.decimal or ".", options.letter_case)
        self._encoder = Encoder(schema, spelling, options)

    @cached_property
    def _record(self) -> "_Record":
        return _Record(self._table, self._columns)

    def read(self, rows: Sequence[Mapping[str, Any]]) -> Batch:
        """Each row has a cell under the name of each column. Further keys are ignored."""
        cells, record = CellReader(self._table, self._options), self._record
        # Arrow takes microseconds for a call, so it is left out where Python reads a cell alike.
        matrix = np.zeros((len(rows), len(record.scalars)))
        plain = [[*map(row.get, record.plain_names)] for row in rows]
        are_numbers = NUMBER_TYPES.issuperset(map(type, chain.from_iterable(plain)))
        if are_numbers and rows:
            matrix[:, record.plain_indices] = plain
        given = self._cells(rows, record.not_plain if are_numbers else record.names)
        written: dict[int, pa.ChunkedArray] = {}
        is_written = np.zeros(matrix.shape, dtype=bool)
        for at in filter(record.scalars.__contains__, given):
            index = record.scalars[at]
            values = [self._number_or_text(cell, at) for cell in given[at]]
            if len(rows) == 1:
                values = [self._lone(values[0], at, cells.markers)]
            texts = [value if isinstance(value, str) else None for value in values]
            matrix[:, index] = [0 if isinstance(value, str) else value for value in values]
            if any(text is not None for text in texts):
                written[at] = pa.chunked_array([texts], pa.string())
                is_written[:, index] = [text is not None for text in texts]
        block, faults = Block(written, row_numbers(0, len(rows))), list[Problem]()
        if written:
            parsed, faults = self._parse(block)
            assert isinstance(parsed, np.ndarray)
            indices = np.flatnonzero(is_written.any(axis=0))
            matrix[:, indices] = np.where(is_written[:, indices], parsed, matrix[:, indices])
        return self._encoded(self._with_vectors(matrix, given), given, cells, faults)

    def fits(self, array: Any) -> bool:
        """Whether these rows, dense or sparse, are the model's features, for `read_array`."""
        is_plain = not (self._roles.categorical or self._roles.hashed or self._conversions)
        width = len(self._roles.numeric)
        return is_plain and array.dtype.kind in "buif" and array.shape[1:] == (width,)

    def read_array(self, array: Any) -> Batch:
        rows = SparseRows.of(canonical(array, NAME)) if is_sparse(array) else array
        return self._encoded(rows, {}, CellReader(self._table, self._options), [])

    def _encoded(
        self,
        matrix: Matrix,
        given: dict[int, list[Any]],
        cells: CellReader,
        faults: list[Problem],
    ) -> Batch:
        matrix, roles = cells.without_missing_codes(matrix), self._roles
        texts = {
            at: pa.chunked_array([[*map(cell_text, given[at])]], pa.large_string())
            for at in roles.hashed
        }
        block = Block(texts, row_numbers(0, len(matrix)))
        for at in roles.hashed:
            check_cells(cells, block, at, given[at])
        coded = (
            cells.merged(given[at], np.arange(len(matrix)), finder.known)
            for at, finder in zip(roles.categorical, self._encoder.finders, strict=True)
        )
        found = self._encoder.find_levels(self._table, roles.categorical, coded, faults)
        gaps = count_gaps(cells, block, matrix, roles, [each.levels for each in found])
        hashed = side_by_side(read_words(cells, block, roles.hashed))
        problems = Problems()
        problems.add([*faults, *cells.take().problems])
        problems.refuse()
        return self._encoder.batch(matrix, found, gaps, slice(None), hashed)

    def _with_vectors(self, scalars: np.ndarray, given: dict[int, list[Any]]) -> Matrix:
        record, width = self._record, len(self._roles.numeric)
        if not record.vectors:
            return scalars
        if self._encoder.layout.is_sparse:
            parts = [
                spread(gathered(self._sparse(given[at], at), elements), indices, width)
                for at, (indices, elements) in record.vectors.items()
            ]
            return SparseRows(reduce(added, parts), scalars, record.scalar_indices)
        matrix = np.zeros((len(scalars), width))
        matrix[:, record.scalar_indices] = scalars
        for at, (indices, elements) in record.vectors.items():
            vectors = np.zeros((len(scalars), self._columns.vectors[at]))
            for row, cell in enumerate(given[at]):
                places, values = (
                    (slice(None), np.nan) if cell is None else self._vector(cell, at, row)
                )
                vectors[row, places] = values
            matrix[:, np.asarray(indices)] = vectors[:, np.asarray(elements)]
        return matrix

    def _sparse(self, cells: list[Any], position: int) -> "csr_array":
        width, rows = self._columns.vectors[position], []
        for row, cell in enumerate(cells):
            if cell is not None:
                rows.append(self._vector(cell, position, row))
            elif width <= FILLABLE_WIDTH:
                rows.append((np.arange(width), np.full(width, np.nan)))
            elif self._options.missing == "drop":
                rows.append((np.array([self._record.vectors[position][1][0]]), np.array([np.nan])))
            else:
                raise too_wide_to_fill(f"{NAME}, row {row + 1}, {self._table.title(position)}")
        indices, values = (np.concatenate(each) for each in zip(*rows, strict=True))
        return csr(values, indices, offsets(np.array([len(each) for each, _ in rows])), width)

    def _vector(self, cell: Any, position: int, row: int) -> tuple[np.ndarray, np.ndarray]:
        """The non-zeros of a list, a row of a sparse matrix, or the fields of a Spark vector."""
        width = self._columns.vectors[position]
        with suppress(TypeError, ValueError, KeyError, OverflowError):
            vector = _of_spark(cell) if isinstance(cell, Mapping) and not is_sparse(cell) else cell
            if is_sparse(vector):
                if (sparse := canonical(vector.reshape((1, -1)), NAME)).shape == (1, width):
                    return sparse.indices, sparse.data.astype(np.float64)
            elif (vector := np.asarray(vector, dtype=np.float64)).shape == (width,):
                indices = np.flatnonzero(vector)
                return indices, vector[indices]
        fault = f"a list of {width:,} numbers. Give as many as in training."
        if isinstance(cell, Mapping) or is_sparse(cell):
            fault = (
                f"a sparse vector of size {width:,}. Give it that size, and one value for each "
                f"index, from 0 to {width - 1}."
            )
        place = f"{NAME}, row {row + 1}, {self._table.title(position)}"
        raise InputError(f"{place}: {quoted(cell)} is not {fault}")

    def _lone(self, cell: float | str, position: int, markers: set[str]) -> float | str:
        """Several cells of a column are parsed together, since they must agree with each other."""
        if not isinstance(cell, str):
            return cell
        if cell.strip(PADDING) in markers:
            return math.nan
        conversion = self._conversions.get(position)
        value = None if conversion is None else parse_lone(cell, conversion)
        return cell if value is None else value

    def _parse(self, block: Block) -> tuple[Matrix, list[Problem]]:
        positions = list(block.cells)
        columns = self._columns.model_copy(update={"inputs": positions})
        reader = NumberReader(self._table, columns, positions, self._options)

        def survey() -> Evidence:
            evidence = Evidence()
            evidence.add(reader.survey(block))
            return evidence

        return reader.read(block, Evidence(), survey)

    def _cells(
        self, rows: Sequence[Mapping[str, Any]], names: dict[int, str]
    ) -> dict[int, list[Any]]:
        cells: dict[int, list[Any]] = {at: [] for at in names}
        for number, row in enumerate(rows, 1):
            if absent := [name for name in names.values() if name not in row]:
                row = self._with_loose_names(row, absent, number)
            for at, name in names.items():
                cells[at].append(None if _is_gap(row[name]) else row[name])
        return cells

    def _with_loose_names(
        self, row: Mapping[str, Any], absent: list[str], number: int
    ) -> dict[str, Any]:
        """Whatever their letter case and spacing, where one key alone fits."""
        names = self._record.names
        spare = row.keys() - names.values()
        keys = {name: [k for k in spare if loosely(str(k)) == loosely(name)] for name in absent}
        if lacking := [name for name, found in keys.items() if len(found) != 1]:
            raise InputError(
                f"{NAME}, row {number} lacks {len(lacking)} of the model's {len(names)} "
                f"columns: {listed(lacking)}. Add or rename them; it has {listed([*row], 8)}."
            )
        return {**row, **{name: row[key] for name, (key,) in keys.items()}}

    def _number_or_text(self, cell: Any, position: int) -> float | str:
        kind = self._conversions[position].kind if position in self._conversions else None
        if cell is None:
            return math.nan
        if isinstance(cell, str):
            is_plain = kind is None and self._table.decimal != "," and PLAIN_NUMBER.fullmatch(cell)
            return float(cell) if is_plain else cell
        if isinstance(cell, np.datetime64 | np.timedelta64):
            cell = cell.astype(f"{cell.dtype.kind}8[us]").item()
        if isinstance(cell, datetime.date | datetime.time):
            return cell.isoformat()
        # Where a unit is needed, a bare number is refused as its text would be.
        is_number = isinstance(cell, REAL) and kind not in HAVE_UNITS
        return float(cell) if is_number else str(cell)


class _Record:
    """The cells that a row must have. Only rows of cells need this, and it is large if they are."""

    def __init__(self, table: Table, columns: SourceColumns) -> None:
        numeric = scalars = columns.numeric
        # For each vector: where its used elements are among the numbers, and which those are.
        self.vectors: dict[int, tuple[Positions, Positions]] = {}
        for at, width in columns.vectors.items():
            every = Positions(range(at + 1, at + 1 + width))
            if used := every.without(every.without(numeric)):
                indices = used.moved(numeric, Positions(range(len(numeric))))
                self.vectors[at] = indices, used.moved(every, Positions(range(width)))
                scalars = scalars.without(used)
        if len(scalars) > MAX_DENSE_FEATURES:
            raise InputError(
                f"The model takes {len(scalars):,} features, which are too many to give by name. "
                "Give a sparse matrix."
            )
        self.scalars = {at: index for index, at in enumerate(scalars)}
        self.scalar_indices = numeric.find(np.asarray(scalars))
        needed = sorted([*self.scalars, *self.vectors, *columns.levels, *columns.hashed])
        self.names = dict(zip(needed, Names(table.columns).at(needed), strict=True))
        plain = [at for at in self.scalars if at not in (columns.conversions or {})]
        self.plain_names = [self.names[at] for at in plain]
        self.plain_indices = np.array([self.scalars[at] for at in plain], dtype=np.intp)
        self.not_plain = {at: self.names[at] for at in sorted(self.names.keys() - plain)}


def _of_spark(fields: Mapping[str, Any]) -> Any:
    if fields["type"] != SPARK_SPARSE:
        return fields["values"]
    from scipy.sparse import coo_array

    indices = np.array([*map(operator.index, fields["indices"])], dtype=np.int64)
    values = np.asarray(fields["values"], dtype=np.float64)
    return coo_array((values, (np.zeros_like(indices), indices)), (1, fields["size"]))


def _is_gap(cell: Any) -> bool:
    """NaN and NaT differ from themselves, and pandas' NA does not know whether it does."""
    if isinstance(cell, np.ndarray) or is_sparse(cell):
        return False
    differs = cell != cell
    return bool(differs) if isinstance(differs, bool | np.bool_) else differs is cell
