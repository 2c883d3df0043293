"""Making a dataset: one pass reads and checks the source, and a second writes the shards."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import JsonValue, TypeAdapter

from gatewright.storage.errors import InputError
from gatewright.storage.layouts import DATASET
from gatewright.storage.locations import Location
from gatewright.storage.outputs import FolderOutput
from gatewright.storage.tables.columns import listed
from gatewright.storage.tables.conversion import Conversion
from gatewright.storage.tables.dataset import (
    MANIFEST,
    Dataset,
    is_dataset,
    require_two_classes,
)
from gatewright.storage.tables.features import FeatureLayout
from gatewright.storage.tables.in_memory import InMemory, Target
from gatewright.storage.tables.limits import MAX_DENSE_FEATURES, check_feature_count
from gatewright.storage.tables.manifest import ColumnStatistics, Manifest
from gatewright.storage.tables.options import DEFAULT_OPTIONS, INHERITED_OPTIONS, ShardOptions
from gatewright.storage.tables.readers.arrays import Source, is_matrix
from gatewright.storage.tables.readers.files import EachPart, RunTasks, in_turn
from gatewright.storage.tables.readers.sources import Parts, open_tables, source_files, source_name
from gatewright.storage.tables.schema import Level, Schema, SourceColumns
from gatewright.storage.tables.table import Table
from gatewright.storage.tables.writing.checking import CheckedRows
from gatewright.storage.tables.writing.encoding import Encoding
from gatewright.storage.tables.writing.form import choose_form, thinned
from gatewright.storage.tables.writing.gaps import first_without_mean, gap_means
from gatewright.storage.tables.writing.scan import Scan
from gatewright.storage.tables.writing.spool import Pieces, Recoding, Spool
from gatewright.storage.tables.writing.store import store_shards
from gatewright.storage.wording import setting

if TYPE_CHECKING:
    from gatewright.storage.tables.writing.shared_spool import SharedSpool

Progress = Callable[[int, int | None], None]


def write_dataset(
    source: Source,
    location: str | os.PathLike[str] | Target,
    options: ShardOptions = DEFAULT_OPTIONS,
    *,
    overwrite: bool = False,
    progress: Progress | None = None,
    each_part: EachPart = in_turn,
    run_tasks: RunTasks | None = None,
) -> Dataset:
    """Shard a source for training. `progress` counts rows, and `each_part` reads its files.

    With `run_tasks`, the source is a Dask collection and its workers write the shards.
    """
    name = source_name(source)
    if is_dataset(source):
        Dataset.open(name)
        raise InputError(f"{name} is a dataset already. Train on it, or shard its source again.")
    write = partial(
        write_tables,
        partial(open_tables, source, options, each_part=each_part, run_tasks=run_tasks),
        location if isinstance(location, InMemory) else Location(location),
        options,
        name=name,
        sources=source_files(source, options.labels),
        overwrite=overwrite,
        for_training=True,
        progress=progress,
        each_part=each_part,
        on_workers=run_tasks is not None,
    )
    is_on_device = isinstance(location, InMemory) and location.on_device is not None
    if is_on_device and options.missing == "error" and is_matrix(source):
        # The statistics show whether a value is out of range. Only then must the host find it.
        with suppress(InputError):
            return write(defers_range=True)
    return write()


def write_tables(
    open_source: Callable[[], Iterable[Table]],
    target: Target,
    options: ShardOptions,
    *,
    name: str,
    sources: Sequence[Location],
    overwrite: bool,
    for_training: bool,
    progress: Progress | None = None,
    provenance: Mapping[str, Any] | None = None,
    each_part: EachPart = in_turn,
    on_workers: bool = False,
    defers_range: bool = False,
) -> Dataset:
    def scanned(
        spools: ExitStack, conversions: dict[int, Conversion] | None
    ) -> tuple[Scan, Pieces]:
        source = open_source()
        shared = _shared_spool(source, folder) if on_workers else None
        first, tables = (shared.first(), iter(())) if shared else _first_with_rows(iter(source))
        scan = Scan(
            first,
            options,
            needs_labels=for_training,
            conversions=conversions,
            defers_range=defers_range,
        )

        def count(block: CheckedRows) -> Recoding:
            codes = scan.add(block)
            if progress is not None:
                progress(scan.rows + scan.dropped_rows, first.rows if first.name == name else None)
            return codes

        if shared is not None:
            spools.enter_context(closing(shared)).fill(scan.checker, count)
            return scan, shared
        if isinstance(source, Parts) and len(source.files) > 1:
            read = partial(scan.checker.portable().read_file, source.open)
            blocks = each_part(read, source.files)
        else:
            blocks = (block for table in tables for block in scan.checker.read(table))
        spool = spools.enter_context(closing(Spool(folder)))
        _fill(spool, blocks, count, may_thin=for_training)
        return scan, spool

    with _claimed(target, overwrite, sources) as folder:
        with ExitStack() as spools:
            scan, pieces = scanned(spools, None)
            while (conversions := scan.again()) is not None:
                spools.close()
                scan, pieces = scanned(spools, conversions)
            scan.finish(name)
            trained_as = name if for_training else None
            dataset = _write_shards(scan, pieces, folder, dict(provenance or {}), trained_as)
        manifest = dataset.manifest
        if manifest.total_weight == 0:
            raise InputError(f"Every weight of {name} is zero. Some rows need a positive weight.")
        if for_training:
            require_two_classes(manifest, name)
        if isinstance(folder, Location):
            (folder / MANIFEST).write_bytes(manifest.model_dump_json().encode())
    if progress is not None:
        progress(scan.rows + scan.dropped_rows, scan.rows + scan.dropped_rows)
    return Dataset(target, manifest) if isinstance(target, Location) else dataset


@contextmanager
def _claimed(target: Target, overwrite: bool, sources: Sequence[Location]) -> Iterator[Target]:
    if isinstance(target, InMemory):
        yield target
        return
    output = FolderOutput(target, DATASET, overwrite=overwrite, sources=sources)
    with output, output.writing() as folder:
        yield folder


def _shared_spool(partitions: Any, folder: Target) -> "SharedSpool":
    from gatewright.storage.tables.writing.shared_spool import SharedSpool

    assert isinstance(folder, Location)
    return SharedSpool(folder, partitions)


def _fill(
    spool: Spool,
    blocks: Generator[CheckedRows, None, None],
    count: Callable[[CheckedRows], Recoding],
    *,
    may_thin: bool,
) -> None:
    """A network's features are not thinned: they stay dense, however many are zero."""
    with closing(blocks):
        for block in blocks:
            assert block.piece is not None
            store = spool.keep if block.resident else spool.append
            store((thinned(block.piece) if may_thin else block.piece).recoded(count(block)))


def _first_with_rows(tables: Iterator[Table]) -> tuple[Table, Iterator[Table]]:
    """That table, and all of them. A part that is only a header cannot tell text from numbers."""
    opened = []
    for table in tables:
        opened.append(table)
        if not table.sample or len(next(iter(table.sample.values()))):
            break
    return opened[-1], chain(opened, tables)


def _write_shards(
    scan: Scan, pieces: Pieces, folder: Target, provenance: dict[str, Any], trained_as: str | None
) -> Dataset:
    classes, class_index = scan.classes.finish()
    columns, level_indices = scan.columns()
    options, layout = scan.options, FeatureLayout(columns)
    if options.dense:
        name = f"With {setting('dense', True)}, {scan.first.name}"
        check_feature_count(layout.width, name, MAX_DENSE_FEATURES)
    form = choose_form(pieces, layout, scan.rows, False if options.dense else None)
    schema = Schema(
        classes=classes,  # type: ignore[arg-type]  # Fractional labels were refused.
        feature_names=[],
        divide_by=options.divide_by or 1.0,
        options=ShardOptions(**options.model_dump(include=INHERITED_OPTIONS)),
        letter_case=options.letter_case,
        first_index=scan.first.first_index,
        network=provenance.get("model"),
        network_fingerprint=provenance.get("model_fingerprint"),
        network_preprocessing=provenance.get("preprocessing"),
        network_origin=provenance.get("origin"),
    ).with_columns(columns, is_sparse=form.is_sparse)
    codes, layout = Recoding(level_indices, class_index), FeatureLayout.of(schema)
    fill = gap_means(pieces, layout, codes, form) if scan.filled_cells else None
    if fill is not None and (blank := first_without_mean(fill)) is not None:
        table, position = scan.first, columns.numeric[layout.numeric.index(blank)]
        raise InputError(
            f"{table.name}, {table.title(position)}: every cell is missing. "
            f"Pass {setting('ignore', table.option_value(position))}."
        )
    group = None if scan.roles.group is None else scan.first.columns[scan.roles.group]
    encoding = Encoding(schema, codes, scan.dtype, fill, bool(scan.weighted), group)
    dataset = store_shards(
        folder,
        pieces,
        encoding,
        form,
        requested_rows=options.shard_rows,
        dropped=scan.dropped,
        trained_as=trained_as,
    )
    manifest = dataset.manifest
    resembles = form.is_sparse or _resembles_labels(columns, manifest.statistics, classes)
    dataset.manifest = manifest.model_copy(
        update={
            "stored_schema": manifest.schema.model_copy(
                update={"feature_resembles_labels": resembles}
            ),
            "notes": scan.notes(columns) + _feature_notes(manifest),
            "min_level_count": options.min_level_count,
            "provenance": provenance
            and TypeAdapter(dict[str, JsonValue]).validate_python(provenance),
        }
    )
    return dataset


def _feature_notes(manifest: Manifest) -> list[str]:
    statistics, rows, names = manifest.statistics, manifest.rows, manifest.schema.feature_names
    low, high = statistics.minimum, statistics.maximum
    if high.max(initial=0) - low.min(initial=0) < rows - 1:  # Neither doubt can arise.
        return []
    # The range and the variance of the numbers from 1 to `rows`, in any order.
    counts_rows = high - low == rows - 1
    if counts_rows.any():
        counts_rows &= np.isclose(statistics.std**2, rows * (rows + 1) / 12)
    doubts = {
        "Check these features, which number the rows as an identifier does: {}. "
        "The option `ignore` leaves a column out.": counts_rows & (rows >= 20),
        "Values beyond 2^53 are rounded to about 16 digits in {}. "
        "If their last digits matter, subtract an offset first.": np.maximum(high, -low) >= 2**53,
    }
    return [
        note.format(listed([names[at] for at in manifest.used_features[features]], 8))
        for note, features in doubts.items()
        if features.any()
    ]


def _resembles_labels(
    columns: SourceColumns, statistics: ColumnStatistics, classes: list[Level]
) -> bool:
    """Whether the feature that moves into the label's place in an unlabelled file could be one."""
    if columns.levels or columns.hashed or len(columns.inputs) + 1 < len(columns.names):
        return True
    feature = min(columns.label or 0, len(columns.inputs) - 1)
    return bool(statistics.median[feature] in classes)
