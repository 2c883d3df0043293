"""From a table to a dataset, on the workers if that is quicker."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from gatewright.flows.progress import Monitor
from gatewright.flows.resources import Resources
from gatewright.storage.errors import InputError
from gatewright.storage.host import CPU_COUNT
from gatewright.storage.locations import Location
from gatewright.storage.tables.dataset import Dataset, is_dataset
from gatewright.storage.tables.in_memory import InMemory, Target
from gatewright.storage.tables.options import ShardOptions
from gatewright.storage.tables.readers.arrays import Arrays, Source, is_matrix, is_partitioned
from gatewright.storage.tables.readers.files import file_format
from gatewright.storage.tables.readers.sources import source_files, source_name
from gatewright.storage.tables.writing.cache import copy_dataset
from gatewright.storage.tables.writing.sharding import write_dataset
from gatewright.storage.wording import setting

if TYPE_CHECKING:
    from gatewright.accel.cluster.connection import Cluster

# Smaller sources are read before workers could start, or before running ones have loaded pyarrow.
BYTES_TO_START_WORKERS = 2**29
BYTES_TO_USE_WORKERS = 2**26
# What reading a byte costs, beside one of delimited text. Arrays have nothing to parse.
READING_COST = {"text": 1, "dat": 1, "libsvm": 4, "parquet": 0.25, "workbook": 16}
# The driver takes in every row, and cannot keep up with more.
MAX_DEFAULT_WORKERS = 4


@contextmanager
def readers(
    source: Source, options: ShardOptions, resources: Resources, monitor: Monitor
) -> Iterator["Cluster | None"]:
    """The cluster that reads the source, or None if this process does."""
    compute = resources.compute
    is_joined = resources.client is not None or compute.scheduler is not None
    parts = _parts_worth_sharing(
        source, options, BYTES_TO_USE_WORKERS if is_joined else BYTES_TO_START_WORKERS
    )
    # One core is left to this process, which gathers the rows.
    count = min(parts, compute.workers or min(CPU_COUNT - 1, MAX_DEFAULT_WORKERS))
    if is_joined and parts:
        yield resources.cluster
    elif is_partitioned(source) and _is_persisted(source):
        yield None
    elif count > 1 or is_partitioned(source):
        # Reading needs no accelerator, and more workers than there are devices.
        own = compute.model_copy(update={"workers": max(count, 1), "device": "reference"})
        with Resources(own, None, is_lasting=False) as started:
            yield started.cluster
    else:
        if is_joined or (compute.workers or 1) > 1:
            monitor.info("No workers are used: they only speed up large sources of several parts.")
        yield None


def _is_persisted(source: Arrays) -> bool:
    from gatewright.storage.tables.readers.dask_collections import holder_of

    return holder_of(source) is not None


def _parts_worth_sharing(source: Source, options: ShardOptions, least_bytes: int) -> int:
    """How many parts there are, or 0 if this process had better read them itself."""
    if is_partitioned(source):
        return int(source.X.npartitions)
    # A file of labels is dealt out by row, so each part would wait for the one before.
    files = source_files(source) if options.labels is None else []
    if len(files) < 2:
        return 0
    sizes = {file: file.size() for file in files}
    kind = file_format(max(files, key=sizes.__getitem__), options)
    return len(files) if sum(sizes.values()) * READING_COST.get(kind or "", 0) >= least_bytes else 0


def shard_table(
    source: Source,
    target: Target,
    options: ShardOptions,
    overwrite: bool,
    monitor: Monitor,
    cluster: "Cluster | None" = None,
) -> Dataset:
    write = partial(
        write_dataset, source, target, options, overwrite=overwrite, progress=monitor.progress
    )
    if is_partitioned(source):
        from gatewright.flows.stages.dask_tasks import task_runner
        from gatewright.storage.tables.writing.shared_spool import UnfitWorkersError

        try:
            with task_runner(source, cluster, monitor) as run_tasks:
                return write(run_tasks=run_tasks)
        except UnfitWorkersError as error:
            monitor.warn(f"{error.message} So its rows pass through this process, which is slower.")
    elif cluster is not None and isinstance(target, Location):
        from gatewright.flows.stages.parts import read_on_workers

        return write(each_part=partial(read_on_workers, cluster, monitor, target.parent.local_path))
    return write()


def dataset_for(
    data: Source, options: ShardOptions, target: Target, resources: Resources, monitor: Monitor
) -> Dataset:
    """Open `data` if it is a dataset. Shard it into `target`, unless the session has done so."""
    cluster = resources.cluster
    made: list[Dataset] = []

    def shard() -> Dataset:
        # One local worker is no faster than this process.
        is_shared = is_partitioned(data) or (
            not cluster.is_in_process
            and len(cluster.local_workers) != 1
            and _parts_worth_sharing(data, options, BYTES_TO_USE_WORKERS)
        )
        workers = cluster if is_shared else None
        made.append(shard_table(data, target, options, False, monitor, workers))
        return made[0]

    if is_dataset(data):
        dataset = Dataset.open(source_name(data))
        given = options.given()
        if (groups := dataset.manifest.groups) and groups.column == options.group:
            given.remove(setting("group"))
        if given:
            raise InputError(
                f"{dataset.location} is a finished dataset, so {', '.join(given)} cannot change "
                "it. Leave that out, or shard the source again."
            )
    else:
        # Looking over a matrix again is quicker than hashing it to find an earlier copy.
        is_kept = resources.is_lasting and not (isinstance(target, InMemory) and is_matrix(data))
        dataset = resources.datasets.get(data, options, shard) if is_kept else shard()
        # Other nodes cannot see the session's copy, and need one if a worker is lost.
        if not made and not cluster.is_local and isinstance(target, Location):
            made.append(dataset := copy_dataset(dataset, target))
    if not made and dataset.location != target:
        monitor.progress(1, 1, f"{dataset.manifest.rows:,} rows, sharded already")
    show_reading(dataset, monitor)
    return dataset


def show_reading(dataset: Dataset, monitor: Monitor) -> None:
    for line in dataset.schema.columns.summary():
        monitor.info(line)
    for note in dataset.manifest.notes:
        monitor.warn(note)
