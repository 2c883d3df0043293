"""Opening any source as tables, one for each of its parts."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gatewright.storage.errors import InputError
from gatewright.storage.locations import Location
from gatewright.storage.tables.cells import as_number, clean_text
from gatewright.storage.tables.dataset import is_dataset
from gatewright.storage.tables.options import Format, ShardOptions
from gatewright.storage.tables.readers.arrays import (
    Arrays,
    Source,
    is_dask,
    open_arrays,
    with_named_index,
)
from gatewright.storage.tables.readers.binary import StoredArray, open_array, open_npz
from gatewright.storage.tables.readers.files import (
    EachPart,
    RunTasks,
    binary_format,
    file_format,
    find_parts,
    in_turn,
    literal_root,
    text_chunks,
)
from gatewright.storage.tables.readers.libsvm import libsvm_opener
from gatewright.storage.tables.readers.partitions import Partitioned, keys_named, partition_keys
from gatewright.storage.tables.readers.text import open_text
from gatewright.storage.tables.readers.text_layout import NO_DELIMITER, is_lone_column, no_rows
from gatewright.storage.tables.readers.vectors import WithVectors, vector_widths, with_vectors
from gatewright.storage.tables.runs import Names
from gatewright.storage.tables.schema import Schema
from gatewright.storage.tables.table import Block, Table
from gatewright.storage.wording import setting


@dataclass(frozen=True)
class Parts:
    """Files that can be opened in any order, and in any process."""

    files: list[Location]
    open: Callable[[Location], Table]

    def __iter__(self) -> Iterator[Table]:
        return map(self.open, self.files)


def source_files(source: Source, labels: object = None) -> list[Location]:
    """Every file that reading would open, so that no output replaces one."""
    if isinstance(source, Arrays):
        files = []
    else:
        files = [Location(source)] if is_dataset(source) else find_parts(Location(source))
    return files if labels is None else [*files, Location(str(labels))]


def source_name(source: Source) -> str:
    return "X" if isinstance(source, Arrays) else str(Location(source))


def open_tables(
    source: Source,
    options: ShardOptions,
    schema: Schema | None = None,
    each_part: EachPart = in_turn,
    run_tasks: RunTasks | None = None,
) -> Iterable[Table]:
    """At least one table. `schema` is the training data's, when this is further data."""
    tables: Iterable[Table]
    if isinstance(source, Arrays):
        trained = (
            [] if schema is None else schema.columns.names_of(schema.columns.inputs).unnumbered()
        )
        source = with_named_index(source, options.column_names.union(trained))
    if not isinstance(source, Arrays):
        tables = _open_files(Location(source), options, schema, each_part)
    elif options.sheet is not None:
        raise _no_sheets(source_name(source))
    elif is_dask(source.X):
        from gatewright.storage.tables.readers.dask_collections import Partitions

        if options.labels is not None:
            source = replace(source, y=_read_labels(Location(options.labels), options))
        return Partitions(source, options, schema, run_tasks)
    else:
        table = open_arrays(source)
        tables = [with_vectors(table, vector_widths(table, options, schema))]
    if options.labels is None:
        return tables
    return _with_labels(tables, Location(options.labels), options, source_name(source))


def _no_sheets(source: str) -> InputError:
    return InputError(f"{source} is not a workbook. Leave out {setting('sheet')}.")


def _open_files(
    source: Location, options: ShardOptions, schema: Schema | None, each_part: EachPart
) -> Parts:
    parts = find_parts(source)
    if _has_lone_column(parts[0], options, schema):
        options = options.model_copy(update={"format": "text", "delimiter": NO_DELIMITER})
    kinds = {file: kind for file in parts if (kind := file_format(file, options))}
    if not kinds:
        raise no_rows(str(source))
    examples = {kind: file.name for file, kind in kinds.items()}
    if len(examples) > 1:
        found = " and ".join(f"{kind} ({name})" for kind, name in examples.items())
        raise InputError(f"{source} mixes {found} files. Name one kind with a pattern like *.csv.")
    files, (kind,) = list(kinds), examples
    if options.sheet is not None and kind != "workbook":
        raise _no_sheets(str(source))
    given = options.column_names
    trained = [] if schema is None else Names(schema.columns.names).unnumbered()
    opener: Callable[[Location], Table]
    if kind == "libsvm":
        opener = libsvm_opener(files, options, schema, each_part)
    else:
        known_names = given.union(trained) if schema and schema.columns.named else given
        opener = partial(_open_file, kind, options, known_names)
    if kind == "parquet":
        from gatewright.storage.tables.readers.parquet import first_with_lists

        first = first_with_lists(files)
        widths = {} if first is None else vector_widths(first, options, schema)
        opener = WithVectors(opener, widths) if widths else opener
    keys = partition_keys(files, literal_root(source)) if schema is None else []
    if kind not in ("text", "parquet", "workbook"):
        return Parts(files, partial(_noting_folders, opener, kind, keys) if keys else opener)
    keys = list(dict.fromkeys([*keys, *keys_named(files, given.union(trained))]))
    return Parts(files, Partitioned.of(opener, files, keys) if keys else opener)


def _has_lone_column(file: Location, options: ShardOptions, schema: Schema | None) -> bool:
    """Only a name that is known can tell one column of texts from several columns of words."""
    names = [*options.text, *options.hash, *options.categorical] if options.labels else []
    if schema is not None and (columns := schema.columns).named:
        names = [*map(columns.name, columns.inputs if len(columns.inputs) == 1 else columns.hashed)]
    is_told = options.delimiter or options.header is False or options.format not in (None, "text")
    if not names or is_told or binary_format(file):
        return False
    _, lines = next(text_chunks(file, options, 2**14), (1, []))
    return is_lone_column([line for line in lines if line.strip()], names)


def _noting_folders(
    opener: Callable[[Location], Table], kind: Format, keys: list[str], file: Location
) -> Table:
    table = opener(file)
    note = f"Folders such as {keys[0]}=... add no column to {kind} files, which are arrays."
    return replace(table, notes=(*table.notes, note))


def _open_file(kind: Format, options: ShardOptions, names: set[str], file: Location) -> Table:
    if kind == "parquet":
        from gatewright.storage.tables.readers.parquet import open_parquet

        return open_parquet(file)
    if kind == "workbook":
        from gatewright.storage.tables.readers.workbooks.reader import open_workbook

        return open_workbook(file, options, names)
    if kind == "npz":
        return open_npz(file)
    if kind in ("idx", "npy"):
        return open_array(file)
    return open_text(file, options, names, is_dat=kind == "dat")


def _with_labels(
    tables: Iterable[Table], file: Location, options: ShardOptions, source: str
) -> Iterator[Table]:
    labels = _read_labels(file, options)
    used = 0

    def mismatch(rows: str) -> InputError:
        return InputError(
            f"{file} has {len(labels):,} labels but {source} has {rows} rows. "
            "Give the label file that belongs to it, with one label for each row."
        )

    def labelled(table: Table) -> Table:
        def read(numeric: Sequence[int], other: Sequence[int]) -> Iterator[Block]:
            nonlocal used
            for block in table.read(numeric, other):
                used += len(block)
                if used > len(labels):
                    raise mismatch(f"at least {max(used, table.rows or 0):,}")
                # With a label, a row of empty cells is a row like any other.
                yield replace(block, labels=labels[used - len(block) : used], empty=None)

        if table.has_labels:
            raise InputError(f"{table.name} has labels of its own. Leave out {setting('labels')}.")
        return replace(table, read=read, has_labels=True)

    yield from map(labelled, tables)
    if used != len(labels):
        raise mismatch(f"{used:,}")


def _read_labels(file: Location, options: ShardOptions) -> NDArray[Any]:
    if (kind := binary_format(file)) in ("workbook", "parquet"):
        raise InputError(
            f"{file} is a table, not a file of labels. Make them a column of the data, and name "
            f"it with {setting('label')}."
        )
    if kind:
        array = StoredArray.open(file)
        if array.shape[1:] not in ((), (1,)):
            raise InputError(
                f"{file} has the shape {array.shape}, not one label for each row. "
                "Check that the rows and the labels are not swapped."
            )
        return array.whole().reshape(-1)
    chunks = text_chunks(file, options.model_copy(update={"skip_rows": 0}), 2**20)
    texts = [clean_text(line) for _, lines in chunks for line in lines if line.strip()]
    markers = options.gap_texts
    numbers = {text: as_number(text) for text in {*texts[1:]} - markers}
    if not numbers or None in numbers.values():
        values = [None if text in markers else text for text in texts]
        return np.array(values, dtype=object)
    # Text above numbers is a header.
    first = as_number(texts[0])
    top = [] if first is None and texts[0] not in markers else [first]
    return np.array([*top, *map(numbers.get, texts[1:])], dtype=object)
