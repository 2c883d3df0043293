"""The pass over training data that learns its classes, levels and type from checked rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gatewright.kernels.logistic.problem import MAX_COEFFICIENTS
from gatewright.storage.errors import InputError
from gatewright.storage.tables.cells import CellReader
from gatewright.storage.tables.columns import ColumnFinder, choose_roles, code_columns, listed
from gatewright.storage.tables.conversion import Conversion
from gatewright.storage.tables.features import STORED_TYPES, FeatureLayout
from gatewright.storage.tables.hashing import GatheredExamples
from gatewright.storage.tables.limits import check_feature_count, check_model_size
from gatewright.storage.tables.options import ShardOptions
from gatewright.storage.tables.problems import Problem, Problems
from gatewright.storage.tables.readers.text_layout import no_rows
from gatewright.storage.tables.runs import Positions
from gatewright.storage.tables.schema import SourceColumns
from gatewright.storage.tables.spelling import Spelling
from gatewright.storage.tables.table import Table
from gatewright.storage.tables.writing.checking import CheckedRows, RowChecker
from gatewright.storage.tables.writing.recognition import Recognition
from gatewright.storage.tables.writing.spool import Recoding
from gatewright.storage.tables.writing.vocabulary import Classes, Codes, Levels, OneHot
from gatewright.storage.wording import setting

LONE_LABELS = "Check these labels, which have only one row each"


class Scan:
    """`add` all rows in order, ask if it must be done `again`, and `finish`.

    Then it has the `columns`.
    """

    def __init__(
        self,
        first: Table,
        options: ShardOptions,
        *,
        needs_labels: bool,
        conversions: dict[int, Conversion] | None = None,
        defers_range: bool = False,
    ) -> None:
        """`conversions` are those that an earlier pass settled."""
        self.first, self.options = first, options
        self.roles = choose_roles(first, options, needs_labels=needs_labels)
        self._problems = Problems()
        self._recognition = Recognition(first, self.roles, options, conversions)
        self.checker = RowChecker(
            first, self.roles, options, self._recognition.assumed, defers_range
        )
        finder = ColumnFinder(first)
        named = {finder.find(name) for name in options.categorical}
        typed = {at for at, cells in first.sample.items() if pa.types.is_dictionary(cells.type)}
        cells = CellReader(first, options)
        spelling = Spelling(cells.decimal, options.letter_case)
        codes = code_columns(cells, self.roles.categorical)
        self.levels = [
            Levels(
                first.option_value(position),
                spelling,
                from_text=first.is_text,
                named=position in named,
                typed=position in typed,
                codes=position in codes,
                min_count=options.min_level_count,
            )
            for position in self.roles.categorical
        ]
        self.classes = Classes(
            spelling, from_text=first.is_text, declared=self.roles.label in named | typed
        )
        self._examples = [GatheredExamples() for _ in self.roles.hashed]
        self._for_training = needs_labels
        self.dtype = STORED_TYPES[0]
        self.rows = self.dropped_rows = self.filled_cells = 0
        # The source's rows that were dropped, counted from 0.
        self.dropped: list[NDArray[np.int64]] = []
        self.weighted: bool | None = None
        # By their index: the numeric columns without a value so far, and the others' with a fault.
        self._blank: NDArray[np.intp] | None = None
        self._refused: set[int] = set()
        self._one_hot: dict[int, OneHot] = {}

    def add(self, rows: CheckedRows) -> Recoding:
        """Gives the vocabularies' codes for those of the block's piece."""
        if self.weighted not in (None, rows.weighted):
            raise InputError(f"{rows.source}: only some parts have weights. Give all or none.")
        self.weighted = rows.weighted
        self._problems.add(rows.problems)
        self._recognition.evidence.add(rows.clues)
        self._blank = rows.blank if self._blank is None else np.intersect1d(self._blank, rows.blank)
        for gathered, examples in zip(self._examples, rows.examples, strict=True):
            gathered.add(examples)
        levels = [self._add_levels(index, rows) for index in range(len(self.levels))]
        # Pooling may yet make one level of them all.
        unpooled = self.levels if self.options.min_level_count == 1 else []
        # These faults say that the wrong column is the label, so reading on would be a waste.
        with self._gathering("", at_once=True):
            labels = self.classes.add(rows.labels, partial(rows.place, rows.labels))
            self._check_model_size(rows.source, [len(each.spellings) for each in unpooled])
        self.dtype = np.promote_types(self.dtype, rows.dtype)
        if len(rows.dropped):
            self.dropped.append(self.rows + self.dropped_rows + rows.dropped)
        self.rows += rows.count
        self.dropped_rows += len(rows.dropped)
        self.filled_cells += rows.filled_cells
        return Recoding(levels, labels)

    def _add_levels(self, index: int, rows: CheckedRows) -> Codes:
        column = rows.categories[index]
        if index not in self._refused:
            with self._gathering(self.first.title(self.roles.categorical[index])):
                return self.levels[index].add(column, partial(rows.place, column))
            self._refused.add(index)
        return np.full(len(column.values) + 1, -1, dtype=np.int32)

    @contextmanager
    def _gathering(self, column: str, *, at_once: bool = False) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self._problems.add([Problem.of(error, column, "levels")])
        else:
            return
        if at_once:
            self._problems.refuse()

    def _check_model_size(self, source: str, levels: list[int]) -> None:
        """Levels and classes only grow, so the first rows may show that a model is too large."""
        # Sparse columns count only if they are used, which is known once all rows are.
        features = 0 if self.first.is_sparse else len(self.roles.numeric)
        features += sum(max(count - 1, 0) for count in levels)
        # Counting spellings is quick, but 1 and 1.0 are one class.
        if self._for_training and features * len(self.classes.spellings) > MAX_COEFFICIENTS:
            check_model_size(features, len(self.classes.finish()[0]), source)

    def again(self) -> dict[int, Conversion] | None:
        """Conversions for another pass, if a whole column is not as its first rows suggested."""
        return self._recognition.revised()

    def finish(self, source: str) -> None:
        """Raises one error for all that is wrong with the columns."""
        table = self.first
        if not (self.rows or self.dropped_rows):
            raise no_rows(source)
        self._problems.add(self._recognition.problems())
        blank = [
            self.roles.numeric[index] for index in ([] if self._blank is None else self._blank)
        ]
        for index, position in enumerate(self.roles.categorical):
            if index in self._refused or not self.rows:
                continue
            if not self.levels[index].entries:
                blank.append(position)
                continue
            with self._gathering(title := table.title(position)):
                self._one_hot[position] = self.levels[index].encoding(f"{table.name}, {title}")
        for position in blank:
            self._problems.replace(self._no_values(position))
        with self._gathering(""):
            self.classes.refuse_stray_text()
        self._problems.refuse()
        if not self.rows:
            raise InputError(
                f"Every row of {source} has a missing cell. Check that the labels are there, and "
                f"pass {setting('ignore')} for the columns that are mostly empty, or "
                f"{setting('missing', 'mean')}."
            )
        self._check_model_size(source, [len(each.levels) for each in self._one_hot.values()])

    def columns(self) -> tuple[SourceColumns, list[Codes]]:
        """The columns, and for each categorical one the index of each code among its levels."""
        table, one_hot = self.first, self._one_hot
        conversions, decimal = self._recognition.record()
        roles, (numeric, others) = self.roles, self.roles.wanted()
        hashed = {
            at: column.model_copy(update={"examples": examples.commonest()})
            for (at, column), examples in zip(roles.hashed.items(), self._examples, strict=True)
        }
        columns = SourceColumns(
            names=table.columns,
            named=table.named,
            inputs=Positions([*roles.numeric.runs, *roles.categorical, *hashed]).sorted(),
            label=self.roles.label,
            unused=sorted(table.unused - {*numeric.among(table.unused), *others}),
            levels={at: each.levels for at, each in one_hot.items()},
            pooled={at: each.rare for at, each in one_hot.items() if each.rare},
            conversions=conversions,
            percentages=roles.numeric.among(table.percentages - conversions.keys()),
            decimal=decimal,
            vectors=table.vectors,
            hashed=hashed,
        )
        check_feature_count(FeatureLayout(columns).width, table.name)
        return columns, [each.indices for each in one_hot.values()]

    def notes(self, columns: SourceColumns) -> list[str]:
        notes = list(self.first.notes)
        if self.dropped_rows:
            total = self.rows + self.dropped_rows
            notes.append(f"Dropped {self.dropped_rows:,} of {total:,} rows with missing cells.")
        if self.filled_cells:
            notes.append(f"Filled {self.filled_cells:,} missing cell(s) with the column's mean.")
        for position, vocabulary in zip(columns.levels, self.levels, strict=True):
            notes += vocabulary.spelling_notes(self.first.title(position))
        # Typing slips, a row of totals and a column of identifiers all show up like this.
        lone = self.classes.lone()
        if lone and self.rows > 10:
            notes.append(f"{LONE_LABELS}: {listed(lone, 8)}.")
        return notes + self.classes.spelling_notes("the labels")

    def _no_values(self, position: int) -> Problem:
        title = self.first.title(position)
        fix = f"Pass {setting('ignore', self.first.option_value(position))}."
        return Problem(title, "missing", f"{self.first.name}, {title}: every cell is missing", fix)
