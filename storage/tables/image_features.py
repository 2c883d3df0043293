"""Datasets of a network's features: which image each row is, and how it was extracted."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv
from numpy.typing import NDArray
from pydantic import JsonValue

from gatewright.storage.errors import DamagedDataError, InputError
from gatewright.storage.prediction_table import FORMULA
from gatewright.storage.quiet import off_main_thread
from gatewright.storage.tables.dataset import Dataset
from gatewright.storage.tables.schema import Schema

# Lies in the dataset, with a line for each image. An unusable one has no row.
ROWS_FILE = "images.csv"
# These say how to decode the files at hand, and lead to the same pictures.
DECODING = {"draft", "bit_depth"}
# In standard deviations. Other images of the same kind move the means far less.
MOST_SHIFT = 0.3


class ImageRows(NamedTuple):
    paths: list[str | None]
    # Positions among the images.
    unusable: NDArray[np.int64]
    errors: dict[int, str]


def read_image_rows(dataset: Dataset) -> ImageRows | None:
    """None for a dataset that was not made from images."""
    if "images" not in dataset.manifest.provenance:
        return None
    file = dataset.location / ROWS_FILE
    damaged = DamagedDataError(f"{file} is missing or corrupt. Extract the features again.")
    types = {"path": pa.string(), "row": pa.int64(), "error": pa.string()}
    try:
        table = off_main_thread(
            pyarrow.csv.read_csv,
            pa.BufferReader(file.read_bytes() if file.exists() else b""),
            parse_options=pyarrow.csv.ParseOptions(newlines_in_values=True),
            convert_options=pyarrow.csv.ConvertOptions(
                column_types=types, include_columns=list(types)
            ),
        )
    except pa.ArrowException as error:
        raise damaged from error
    in_order = np.array_equal(table["row"].drop_null(), np.arange(dataset.manifest.rows))
    if not in_order or len(table) != dataset.manifest.provenance["images"]:
        raise damaged
    # The file guards a name such as -1.png against spreadsheets.
    paths = [
        path[1:] if path.startswith("'") and FORMULA.match(path[1:]) else path or None
        for path in table["path"].to_pylist()
    ]
    unusable = np.flatnonzero(table["row"].is_null())
    errors = dict(zip(unusable.tolist(), table["error"].take(unusable).to_pylist(), strict=True))
    return ImageRows(paths, unusable, errors)


def usable_labels(dataset: Dataset, labels: Sequence[str | None]) -> NDArray[Any]:
    """From a label for each image to one for each row."""
    images = read_image_rows(dataset)
    assert images is not None
    return np.delete(np.array(labels, dtype=object), images.unusable)


def labelled_rows(dataset: Dataset, labels: NDArray[Any]) -> Iterator[tuple[Any, Any]]:
    start = 0
    for index in range(dataset.shard_count):
        rows = dataset.read_shard(index).rows
        yield rows, labels[start : start + len(rows)]
        start += len(rows)


def require_same_extraction(dataset: Dataset, schema: Schema) -> list[str]:
    """Refuse features that mean something else than those of training. Returns notes."""
    own = dataset.schema
    if own.network_fingerprint is None or schema.network_fingerprint is None:
        return []
    if own.network_fingerprint != schema.network_fingerprint:
        raise InputError(
            f"{dataset.location} holds features of {own.network}, but the model was trained on "
            f"those of another network, size or layer ({schema.network}). Extract them as then."
        )
    here, trained = own.network_preprocessing, schema.network_preprocessing
    if here is None and trained is None:
        return []
    if here is None or trained is None:
        which = dataset.location if here is None else "The run"
        unknown = f"{which} does not record how its images were prepared"
        if not _resembles_training(dataset, schema):
            raise InputError(
                f"{unknown}, and these features are unlike those of training. Train again, "
                "on features that were extracted with the same options."
            )
        return [f"{unknown}. The features' means agree with those of training."]
    if differences := preprocessing_differences(here, trained):
        raise InputError(
            f"{dataset.location} was made with other preprocessing than the training data: "
            f"{differences}. Extract the features with the options of the training data."
        )
    return []


def preprocessing_differences(here: Mapping[str, Any], trained: Mapping[str, Any]) -> str:
    """Empty if both lead to the same pictures."""
    here, trained = ({"preprocess": "by a recipe", **record} for record in (here, trained))
    # A setting that only one side has is younger than the other side.
    return "; ".join(
        f"{name.replace('_', ' ')} {here[name]} where training had {trained[name]}"
        for name in here
        if name in trained and name not in DECODING and not _same(here[name], trained[name])
    )


def _resembles_training(dataset: Dataset, schema: Schema) -> bool:
    """Whether the features' means lie within their own spread of the training data's."""
    statistics = dataset.manifest.statistics
    if not isinstance(schema.means, list) or len(schema.means) != len(statistics.mean):
        return False
    shift, spread = np.sum((statistics.mean - schema.means) ** 2), np.sum(statistics.std**2)
    return bool(shift <= spread * (MOST_SHIFT**2 + 3 / dataset.manifest.rows))


def _same(one: JsonValue, other: JsonValue) -> bool:
    """A mean is one value for all channels or one for each, and a scale may be typed as 1/255."""
    if isinstance(one, list) and isinstance(other, list):
        count = max(len(one), len(other))
        one, other = (each * count if len(each) == 1 else each for each in (one, other))
        return len(one) == len(other) and all(map(_same, one, other))
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=1e-5)
    return one == other
