"""Checking the cells of training data. Each block stands alone, so any worker can do it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from gatewright.kernels.logistic.sparse_rows import Matrix, SparseRows
from gatewright.storage.errors import InputError
from gatewright.storage.locations import Location
from gatewright.storage.tables.cells import CellReader, Clues
from gatewright.storage.tables.columns import ColumnFinder
from gatewright.storage.tables.conversion import Conversion
from gatewright.storage.tables.features import narrowest_type
from gatewright.storage.tables.hashed_cells import read_words, side_by_side, within_memory
from gatewright.storage.tables.hashing import Examples
from gatewright.storage.tables.limits import MAX_MAGNITUDE
from gatewright.storage.tables.matching import match_part
from gatewright.storage.tables.missing import blank_columns, count_gaps
from gatewright.storage.tables.options import ShardOptions
from gatewright.storage.tables.problems import Problem
from gatewright.storage.tables.schema import Level
from gatewright.storage.tables.spelling import Spelling
from gatewright.storage.tables.table import Block, Roles, Table
from gatewright.storage.tables.writing.form import looks_full
from gatewright.storage.tables.writing.groups import group_keys
from gatewright.storage.tables.writing.spool import Piece
from gatewright.storage.tables.writing.vocabulary import Counted
from gatewright.storage.wording import setting

FIRST_ROWS = 1 << 14


class Coded(NamedTuple):
    """A column's different values in one block, and each row's index among them, or -1."""

    values: list[Level]
    codes: NDArray[np.int32]
    # None for labels that are not a column.
    title: str | None

    def counted(self, kept: NDArray[np.bool_], places: Sequence[int]) -> Counted:
        """`places` are those of the kept rows."""
        codes = self.codes if len(places) == len(self.codes) else self.codes[kept]
        slots = np.add(codes, 1, dtype=np.intp)  # The first is for missing cells.
        counts = np.bincount(slots)
        firsts = np.full(len(counts), len(slots))
        # The first rows usually show every value.
        for seen in (slots[:FIRST_ROWS], slots):
            np.minimum.at(firsts, seen, np.arange(len(seen)))
            if np.all(firsts[counts > 0] < len(slots)):
                break
        used = np.flatnonzero(counts[1:]).astype(np.int32)
        used = used[firsts[used + 1].argsort()]
        first_places = [places[row] for row in firsts[used + 1].tolist()]
        return Counted(self.values, used, counts[used + 1], first_places, self.title)


@dataclass(frozen=True)
class CheckedRows:
    """The rows of a block that are kept. Only `piece` grows with their number."""

    source: str
    unit: str
    # With the block's own codes. None if a worker keeps it.
    piece: Piece | None
    count: int
    # The block's other rows, from 0.
    dropped: NDArray[np.int64]
    # The narrowest that holds the dense numbers. They have it, unless they are the caller's own.
    dtype: np.dtype[Any]
    resident: bool
    categories: list[Counted]
    examples: list[Examples]
    labels: Counted
    weighted: bool
    filled_cells: int
    # The numeric columns, by their index among those, that have no value in the block.
    blank: NDArray[np.intp]
    # By the column's position in the first part.
    clues: dict[int, Clues]
    problems: list[Problem]

    def place(self, column: Counted, number: int) -> str:
        where = f"{self.source}, {self.unit} {number}"
        return where if column.title is None else f"{where}, {column.title}"


@dataclass(frozen=True)
class RowChecker:
    """Reads each part of a source with the roles that its columns have in `first`."""

    first: Table
    roles: Roles
    options: ShardOptions
    conversions: dict[int, Conversion]
    defers_range: bool = False
    """Whether a plain matrix's values are left unread, for its statistics to vouch for."""

    def portable(self) -> Self:
        """Without the first part's cells and reader, which a worker has no use for."""
        return replace(self, first=replace(self.first, read=_no_blocks, sample={}))

    def read_file(
        self, open_part: Callable[[Location], Table], file: Location
    ) -> Iterator[CheckedRows]:
        return self.read(open_part(file))

    def read(self, table: Table) -> Iterator[CheckedRows]:
        roles = self.roles if table is self.first else match_part(table, self.first, self.roles)
        cells = CellReader(table, self.options, in_training=True)
        here, in_first = roles.wanted()[0], self.roles.wanted()[0]
        assumed = self.conversions
        if table.decimal != self.first.decimal:
            # Plain numbers with another decimal mark than the first part's must give their clues.
            assumed = dict.fromkeys(in_first, Conversion(decimal=self.first.decimal)) | assumed
        cells.conversions = in_first.rekeyed(assumed, here)
        finder = ColumnFinder(self.first) if self.options.numeric else None
        declared = [finder.require(name, "numeric") for name in self.options.numeric if finder]
        undeclared = roles.numeric.without(in_first.rekeyed(dict.fromkeys(declared), here))
        for block in within_memory(table.read(*cells.wanted(*roles.wanted())), roles.hashed):
            cells.refuse_codes(block, undeclared)
            checked = self._check(cells, block, roles)
            yield replace(checked, clues=here.rekeyed(checked.clues, in_first))

    def _check(self, cells: CellReader, block: Block, roles: Roles) -> CheckedRows:
        table = cells.table
        numbers = cells.numbers(block, roles.numeric)
        categories = [
            Coded(*cells.distinct(block.column(position)), table.title(position))
            for position in roles.categorical
        ]
        given = block.labels if roles.label is None else block.column(roles.label)
        labels = Coded(
            *cells.distinct(np.full(len(block), np.nan) if given is None else given),
            None if roles.label is None else table.title(roles.label),
        )
        weights = _read_weights(cells, block, roles.weight)
        if self.defers_range and _is_plain(numbers, roles):
            gaps = np.zeros(len(block), np.int64)
        else:
            gaps = count_gaps(cells, block, numbers, roles, [column.codes for column in categories])

        unusable = gaps > 0 if self.options.missing == "drop" else np.zeros(len(block), dtype=bool)
        if block.empty is not None:
            unusable |= block.empty
        if given is not None:
            unusable |= self._allowed(labels.codes < 0, "label", cells, block, roles.label)
        if weights is not None:
            unusable |= self._allowed(np.isnan(weights), "weight", cells, block, roles.weight)
        groups = np.zeros(len(block), dtype=np.uint64)
        if roles.group is not None:
            values, codes = cells.distinct(block.column(roles.group))
            unusable |= self._allowed(codes < 0, "group", cells, block, roles.group)
            groups = group_keys(values, codes, Spelling(cells.decimal, self.options.letter_case))
        levels = np.array([column.codes for column in categories], dtype=np.int32)
        piece = Piece(
            numbers,
            levels.reshape(len(categories), len(block)).T,
            labels.codes,
            np.broadcast_to(1.0, len(block)) if weights is None else weights,
            groups,
        )
        kept, places = ~unusable, block.places
        if unusable.any():
            piece, places = piece.rows(kept), np.asarray(places)[kept].tolist()
        words = read_words(cells, block, roles.hashed, kept)
        piece = piece._replace(hashed=side_by_side(words))
        if isinstance(piece.numbers, SparseRows):
            dtype = narrowest_type(piece.numbers.dense)
        else:
            dtype = narrowest_type(piece.numbers)
            piece = piece if table.resident else piece._replace(numbers=piece.numbers.astype(dtype))
        found = cells.take()
        return CheckedRows(
            source=table.name,
            unit=table.unit,
            piece=piece,
            count=len(places),
            dropped=np.flatnonzero(unusable),
            dtype=dtype,
            resident=table.resident,
            categories=[column.counted(kept, places) for column in categories],
            examples=[each.examples() for each in words],
            labels=labels.counted(kept, places),
            weighted=weights is not None,
            filled_cells=int(gaps.sum(where=kept)) if gaps.any() else 0,
            blank=blank_columns(numbers) if gaps.all() else np.zeros(0, np.intp),
            clues=found.clues,
            problems=found.problems,
        )

    def _allowed(
        self, missing: NDArray[np.bool_], what: str, cells: CellReader, block: Block, at: int | None
    ) -> NDArray[np.bool_]:
        refused = missing if block.empty is None else missing & ~block.empty
        if self.options.missing == "error":
            fault = f"the {what} is missing (empty, NA or NaN)"
            fix = f"Fill it in, or pass {setting('missing', 'drop')}."
            cells.report(block, at, refused, "missing", fault, fix)
        return missing


def _is_plain(numbers: Matrix, roles: Roles) -> bool:
    """Whether these numbers will be the stored rows, and nothing computes with them before."""
    if isinstance(numbers, SparseRows) or roles.categorical or roles.hashed:
        return False
    return numbers.dtype.itemsize <= 8 and looks_full(numbers)


def _no_blocks(*_: Sequence[int]) -> Iterator[Block]:
    return iter(())


def _read_weights(
    cells: CellReader, block: Block, position: int | None
) -> NDArray[np.float64] | None:
    if position is not None and block.weights is not None:
        raise InputError(f"{cells.table.name} has weights already. Leave out {setting('weight')}.")
    given = block.weights
    if position is not None:
        column = cells.numbers(block, [position])
        given = (column.toarray() if isinstance(column, SparseRows) else column)[:, 0]
    if given is None:
        return None
    try:
        weights = given.astype(np.float64)
    except (ValueError, TypeError) as error:
        raise InputError(f"The weights of {cells.table.name} must be numbers.") from error
    invalid = (weights < 0) | (weights > MAX_MAGNITUDE)
    if invalid.any():
        fault = f"the weight {weights[invalid.argmax()]:g} is negative or infinite"
        cells.report(block, position, invalid, "unreadable", fault, "Weights must be zero or more.")
    return weights
