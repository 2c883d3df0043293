"""From the loose arguments of the public functions to sources, options and models."""

import os
from collections.abc import Mapping
from typing import Any

from gatewright.flows.options import checked
from gatewright.flows.training.result import TrainResult
from gatewright.storage import runs
from gatewright.storage.errors import InputError
from gatewright.storage.linear_exchange import read_inaccel_weights
from gatewright.storage.linear_model import LinearModel
from gatewright.storage.locations import Location
from gatewright.storage.tables.arrays import Arrays, Source
from gatewright.storage.tables.options import ShardOptions

Path = str | os.PathLike[str]


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def as_source(data: Any, labels: Any = None, weights: Any = None) -> tuple[Source, str | None]:
    """A path, an array or an `(X, y)` pair as a source; and the file of labels, if one is named."""
    if is_path(data):
        if weights is not None or not (labels is None or is_path(labels)):
            raise InputError(
                f"{data} is a file, so its labels and weights come from files or columns too."
            )
        return data, None if labels is None else os.fspath(labels)
    if isinstance(data, tuple) and len(data) == 2 and labels is None:
        data, labels = data
    if is_path(labels):
        return Arrays(data, None, weights), os.fspath(labels)
    return Arrays(data, labels, weights), None


def source_and_options(data: Any, arguments: Mapping[str, Any]) -> tuple[Source, ShardOptions]:
    """`arguments` are a public function's; `reading` holds the options that it does not list."""
    reading = arguments["reading"]
    for name in reading.keys() - ShardOptions.model_fields.keys():
        raise TypeError(f"unexpected keyword argument {name!r}")
    source, labels = as_source(data, arguments["labels"], arguments.get("sample_weight"))
    return source, checked(ShardOptions, {**arguments, **reading, "labels": labels})


def as_model(run: Path | TrainResult) -> tuple[LinearModel, tuple[Location, ...]]:
    """The model, and the files that it came from."""
    if isinstance(run, TrainResult):
        return run._model, ()
    if not is_path(run):
        raise InputError(
            f"A model is a run folder or the result of `train`, not {type(run).__name__}."
        )
    place = Location(run)
    if place.exists() and not place.is_folder():
        if place.name not in runs.FILES:
            return read_inaccel_weights(place), (place,)
        place = place.parent
    return runs.read_run(place).model, tuple(place / name for name in runs.FILES)


def shown(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments as plain values for Prefect's page. Data in memory is named, not copied."""

    def plain(value: Any) -> Any:
        if isinstance(value, bool | int | float):
            return value
        if isinstance(value, tuple | list) and all(isinstance(item, str) for item in value[:100]):
            return list(value[:100])
        return os.fspath(value) if is_path(value) else f"<{type(value).__name__}>"

    flat = {**arguments, **arguments.get("reading", {})}
    hidden = ("reading", "track", "progress")
    return {k: plain(v) for k, v in flat.items() if v is not None and k not in hidden}
