"""The pass over training data that checks every cell and learns the classes, levels and type."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gatewright.storage.errors import InputError
from gatewright.storage.tables.cells import CellReader
from gatewright.storage.tables.columns import ColumnFinder, choose_roles, listed, match_part
from gatewright.storage.tables.features import STORED_TYPES, FeatureLayout, narrowest_type
from gatewright.storage.tables.limits import MAX_MAGNITUDE, check_feature_count
from gatewright.storage.tables.options import ShardOptions
from gatewright.storage.tables.schema import SourceColumns
from gatewright.storage.tables.spool import Piece, Spool
from gatewright.storage.tables.table import Block, Roles, Table, rows_per_block
from gatewright.storage.tables.text_layout import no_rows
from gatewright.storage.tables.vocabulary import Classes, Codes, Levels


class Scan:
    """Read each part with `read`, then ask for the `columns` and the values that `fill` gaps."""

    def __init__(
        self, first: Table, options: ShardOptions, spool: Spool, *, needs_labels: bool
    ) -> None:
        self.first, self.options, self.spool = first, options, spool
        self.roles = choose_roles(first, options, needs_labels=needs_labels)
        finder = ColumnFinder(first)
        declared = {finder.find(name) for name in options.categorical}
        declared |= {at for at, cells in first.sample.items() if pa.types.is_dictionary(cells.type)}
        spelling: dict[str, Any] = {"from_text": first.is_text, "decimal": options.decimal}
        self.levels = [
            Levels(first.option_value(position), declared=position in declared, **spelling)
            for position in self.roles.categorical
        ]
        self.classes = Classes(declared=self.roles.label in declared, **spelling)
        self.dtype = STORED_TYPES[0]
        self.rows = self.dropped_rows = self.filled_cells = 0
        self.weighted: bool | None = None

    def read(self, table: Table) -> Iterator[int]:
        """Yields the number of rows read so far."""
        roles = self.roles if table is self.first else match_part(table, self.first, self.roles)
        cells = CellReader(table, self.options)
        for block in table.read(*roles.wanted()):
            piece = self._read_block(cells, block, roles)
            self.dtype = narrowest_type(piece.numbers, self.dtype)
            self.rows += len(piece.labels)
            if table.resident:
                self.spool.keep(piece)
            else:
                self.spool.append(piece._replace(numbers=piece.numbers.astype(self.dtype)))
            yield self.rows + self.dropped_rows

    def _read_block(self, cells: CellReader, block: Block, roles: Roles) -> Piece:
        numbers = cells.numbers(block, roles.numeric)
        categories = [cells.distinct(block.column(position)) for position in roles.categorical]
        labels = block.labels if roles.label is None else block.column(roles.label)
        unlabelled = np.full(len(block), np.nan)
        classes, label_codes = cells.distinct(unlabelled if labels is None else labels)
        weights = self._read_weights(cells, block, roles.weight)

        gaps = cells.gaps(block, numbers, roles, [codes for _, codes in categories])
        unusable = np.isnan(weights)
        if labels is not None:
            unusable |= label_codes < 0
        if self.options.missing == "error" and unusable.any():
            row = int(unusable.argmax())
            what, at = (
                ("weight", roles.weight) if np.isnan(weights[row]) else ("label", roles.label)
            )
            raise InputError(
                f"{cells.table.place(block, row, at)}: the {what} is missing (empty, NA or NaN). "
                "Fill it in, or pass --missing drop."
            )
        if self.options.missing == "drop":
            unusable |= gaps > 0
        self.dropped_rows += int(unusable.sum())
        self.filled_cells += int(gaps[~unusable].sum())

        kept = np.flatnonzero(~unusable)

        def place(position: int | None, row: int) -> str:
            return cells.table.place(block, int(kept[row]), position)

        levels = np.empty((len(kept), len(categories)), dtype=np.int32)
        for at, (values, codes) in enumerate(categories):
            placer = partial(place, roles.categorical[at])
            levels[:, at] = self.levels[at].add(values, codes[kept], placer)
        label_codes = self.classes.add(classes, label_codes[kept], partial(place, roles.label))
        return Piece(
            numbers[kept] if unusable.any() else numbers, levels, label_codes, weights[kept]
        )

    def _read_weights(
        self, cells: CellReader, block: Block, position: int | None
    ) -> NDArray[np.float64]:
        given = block.weights if position is None else cells.numbers(block, [position])[:, 0]
        if self.weighted not in (None, given is not None):
            raise InputError(f"{cells.table.name}: only some parts have weights. Give all or none.")
        if position is not None and block.weights is not None:
            raise InputError(f"{cells.table.name} has weights already. Leave out --weight.")
        self.weighted = given is not None
        if given is None:
            return np.ones(len(block))
        try:
            weights = given.astype(np.float64)
        except (ValueError, TypeError) as error:
            raise InputError(f"The weights of {cells.table.name} must be numbers.") from error
        invalid = (weights < 0) | (weights > MAX_MAGNITUDE)
        if invalid.any():
            row = int(invalid.argmax())
            raise InputError(
                f"{cells.table.place(block, row, position)}: the weight {weights[row]:g} is "
                "negative or infinite. Weights must be zero or more."
            )
        return weights

    def columns(self) -> tuple[SourceColumns, list[Codes]]:
        """The columns, and for each categorical one the index of each code among its levels."""
        table, levels, indices = self.first, {}, []
        for position, vocabulary in zip(self.roles.categorical, self.levels, strict=True):
            vocabulary.refuse_identifiers(f"{table.name}, {table.title(position)}")
            levels[position], index = vocabulary.finish()
            indices.append(index)
            if not levels[position]:
                raise self._no_values(position)
        columns = SourceColumns(
            names=table.columns,
            named=table.named,
            inputs=sorted(self.roles.numeric + self.roles.categorical),
            label=self.roles.label,
            unused=sorted(table.unused),
            levels=levels,
        )
        check_feature_count(FeatureLayout(columns).width, table.name)
        return columns, indices

    def fill(self, layout: FeatureLayout, indices: list[Codes]) -> NDArray[np.float64] | None:
        """The mean of each feature over the rows that have it, if any cell is missing."""
        if not self.filled_cells:
            return None
        sums, counts = np.zeros((2, len(layout.numeric)))
        for piece in self.spool.in_pieces_of(rows_per_block(layout.width)):
            numbers = np.ascontiguousarray(piece.numbers, dtype=np.float64)
            sums += np.nansum(numbers, axis=0)
            counts += np.count_nonzero(~np.isnan(numbers), axis=0)
        if not counts.all():
            raise self._no_values(self.roles.numeric[counts.argmin()])
        means = np.empty(layout.width)
        means[layout.numeric] = sums / counts
        for span, vocabulary, index in zip(layout.one_hot, self.levels, indices, strict=True):
            seen = np.bincount(index[:-1], [entry.count for entry in vocabulary.entries.values()])
            means[span] = seen[1:] / seen.sum()
        return means

    def notes(self, columns: SourceColumns) -> list[str]:
        notes = list(self.first.notes)
        if self.dropped_rows:
            total = self.rows + self.dropped_rows
            notes.append(f"Dropped {self.dropped_rows:,} of {total:,} rows with missing cells.")
        if self.filled_cells:
            notes.append(f"Filled {self.filled_cells:,} missing cell(s) with the column's mean.")
        for (position, levels), vocabulary in zip(columns.levels.items(), self.levels, strict=True):
            title = self.first.title(position)
            others = listed(levels[1:], 8) or "no other level"
            notes.append(f"One-hot encoded {title} against {listed(levels[:1])}: {others}.")
            notes += vocabulary.spelling_notes(title)
        # Typing slips, a row of totals and a column of identifiers all show up like this.
        lone = [label for label, entry in self.classes.entries.items() if entry.count == 1]
        if lone and self.rows > 10:
            notes.append(f"Check these labels, which have only one row each: {listed(lone, 8)}.")
        return notes + self.classes.spelling_notes("the labels")

    def require_rows(self, source: str) -> None:
        if self.rows:
            return
        if not self.dropped_rows:
            raise no_rows(source)
        cells = CellReader(self.first, self.options)
        for position in self.roles.numeric if self.first.sample else []:
            if not cells.distinct(self.first.sample[position])[0]:
                raise self._no_values(position)
        raise InputError(
            f"Every row of {source} has a missing cell. Pass --ignore for the columns that are "
            "mostly empty, or --missing mean."
        )

    def _no_values(self, position: int) -> InputError:
        return InputError(
            f"{self.first.name}, {self.first.title(position)}: every cell is missing. "
            f"Pass --ignore {self.first.option_value(position)}."
        )
