"""The shard command, and the stage that `train` shares with it."""

from typing import Any

from gatewright.flows.arguments import Path, shown, source_and_options
from gatewright.flows.inspection import describe_dataset
from gatewright.flows.monitor import Monitor
from gatewright.flows.running import run_command
from gatewright.storage.errors import InputError
from gatewright.storage.locations import Location
from gatewright.storage.tables.arrays import Source
from gatewright.storage.tables.dataset import Dataset, is_dataset
from gatewright.storage.tables.options import ShardOptions
from gatewright.storage.tables.sharding import write_dataset
from gatewright.storage.tables.sources import source_name


def shard(
    source: Any,
    dataset: Path,
    *,
    labels: Any = None,
    sample_weight: Any = None,
    overwrite: bool = False,
    track: bool | None = None,
    progress: bool = True,
    **reading: Any,
) -> dict[str, Any]:
    """Store a source as a zarr dataset, and return what `inspect` says of it.

    `source` is a file, a folder or glob of parts, an array, a data frame or an `(X, y)` pair.
    `labels` is an array or a file. `reading` takes the flags of `gatewright shard`: `label`,
    `divide_by`, `shard_rows`, `ignore`, `categorical`, `weight`, `missing`, `encoding` and so on.
    """
    arguments = dict(locals())
    table, options = source_and_options(source, arguments)

    def work(monitor: Monitor) -> dict[str, Any]:
        target = Location(dataset)
        return describe_dataset(shard_table(table, target, options, overwrite, monitor))

    return run_command(
        "shard",
        lambda monitor: monitor.stage("shard", lambda: work(monitor)),
        shown(arguments),
        track=track,
        progress=progress,
    )


def shard_table(
    source: Source, target: Location, options: ShardOptions, overwrite: bool, monitor: Monitor
) -> Dataset:
    dataset = write_dataset(source, target, options, overwrite=overwrite, progress=monitor.progress)
    for note in dataset.manifest.notes:
        monitor.info(note)
    return dataset


def dataset_for(
    data: Source, scratch: Location, options: ShardOptions, monitor: Monitor
) -> Dataset:
    """Open `data` if it is a dataset, or else shard it into `scratch`."""
    if not is_dataset(data):
        scratch.remove()
        return shard_table(data, scratch, options, False, monitor)
    dataset = Dataset.open(source_name(data))
    if given := options.given():
        raise InputError(
            f"{dataset.location} is a finished dataset, so {', '.join(given)} cannot change it. "
            "Leave that out, or shard the source again."
        )
    monitor.progress(1, 1, f"{dataset.manifest.rows:,} rows, sharded already")
    return dataset
