"""Reading a dataset. Workers import this, so it stays clear of the file readers."""

import hashlib
import json
import os
import zlib
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from gatewright.kernels.logistic.sparse_rows import Matrix, SparseRows
from gatewright.storage.errors import DamagedDataError, GatewrightError, InputError
from gatewright.storage.layouts import DATASET, LOCK
from gatewright.storage.locations import Location
from gatewright.storage.tables.features import FeatureLayout
from gatewright.storage.tables.manifest import FORMAT_VERSION, USED, Manifest
from gatewright.storage.tables.matrices import csr, with_dense
from gatewright.storage.tables.means import Fill
from gatewright.storage.tables.schema import Schema
from gatewright.storage.wording import setting

MANIFEST = DATASET.manifest
ROWS, LABELS, WEIGHTS, GROUPS = "X", "y", "weights", "groups"
DROPPED, FILLED, CODES = "dropped", "filled", "codes"
# In place of `X` where it would lack some features, so that nobody takes a part for the whole.
NUMBERS = "numbers"
# The parts of a CSR matrix. Each array has a row for each shard.
BY_SHARD = DATA, INDICES, INDPTR = "data", "indices", "indptr"
# The class index of every row of a dataset that has no labels.
UNLABELLED = -1


class Shard(NamedTuple):
    rows: Matrix
    labels: NDArray[np.int32]
    weights: NDArray[np.float64] | None


def checksum(values: NDArray[Any]) -> str:
    """A CRC-32. zarr alone would read a lost chunk as zeros."""
    return f"{zlib.crc32(np.ascontiguousarray(values).data):08x}"


def is_dataset(location: object) -> bool:
    """Whether this names a dataset, if only an unfinished one. Arrays in memory do not."""
    if not isinstance(location, str | os.PathLike | Location):
        return False
    folder, signs = Location(location), (f"{name}/zarr.json" for name in (ROWS, CODES, USED))
    return any((folder / name).exists() for name in (MANIFEST, LOCK, *signs))


class Dataset:
    def __init__(self, location: Location, manifest: Manifest) -> None:
        self.location = location
        self.manifest = manifest
        self._arrays: dict[str, Any] = {}
        manifest.read_tables_with(self._read_table)

    @classmethod
    def open(cls, location: str | os.PathLike[str] | Location) -> Self:
        folder = Location(location)
        if (folder / MANIFEST).exists():
            dataset = cls(folder, _read_manifest(folder / MANIFEST))
            if dataset.manifest.format_version == 1 and dataset.manifest.weighted:
                dataset._make_weights_relative()
            return dataset
        if is_dataset(folder):
            raise DamagedDataError(
                f"{folder} is unfinished: it has no {MANIFEST}. Shard its source again."
            )
        cause = "is not a dataset" if folder.exists() else "does not exist"
        raise InputError(f"{folder} {cause}. Check the path, or make it with `gatewright shard`.")

    @property
    def schema(self) -> Schema:
        return self.manifest.schema

    @property
    def shard_count(self) -> int:
        return len(self.manifest.shards)

    @cached_property
    def layout(self) -> FeatureLayout:
        return FeatureLayout.of(self.schema)

    @cached_property
    def fingerprint(self) -> str:
        """The same for datasets with the same shards and meaning, wherever they came from."""
        content = self.manifest.model_dump(
            include={
                "dtype": True,
                "shards": {"__all__": {"rows", "checksum"}},
                "stored_schema": {"classes", "feature_names", "divide_by"},
            }
        )
        if self.manifest.groups is not None:
            content["groups"] = self.manifest.groups.checksums
        if self.manifest.sparse is not None:
            content["dense"] = self.manifest.sparse.dense_features
            if self.manifest.filled_cells:
                content |= self.schema.model_dump(include={"means"})
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()

    def require_trainable(self) -> None:
        if not self.schema.classes:
            raise InputError(
                f"{self.location} has no labels to train on. Make it again with "
                f"{setting('labels')}."
            )
        require_two_classes(self.manifest, str(self.location))

    def read_shard(self, index: int) -> Shard:
        """One shard, checked against the manifest. Its arrays may be read-only."""
        rows, codes = self.read_stored(index)
        dtype = np.dtype(self.manifest.dtype)
        if isinstance(rows, SparseRows):
            rows = self.layout.completed(rows, codes, dtype, self._fill)
            rows = with_dense(rows, self.manifest.dense_features)
        elif codes.size:
            rows = self.layout.with_levels(rows, self.layout.plain, codes, dtype, self._fill)
        return Shard(rows, *self.read_labels(index))

    def read_stored(self, index: int) -> tuple[Matrix, NDArray[Any]]:
        """A shard's values and the codes of its levels. Only dense values have gaps filled."""
        manifest, record = self.manifest, self.manifest.shards[index]
        checksums = record.parts or {ROWS: record.checksum.split("-")[0]}
        parts = {name: self.read_chunk(name, index, each) for name, each in checksums.items()}
        nothing = np.zeros((record.rows, 0), manifest.dtype)
        dense, codes = parts.get(ROWS, parts.get(NUMBERS, nothing)), parts.get(CODES, nothing)
        if not manifest.is_sparse:
            return dense, codes
        data, indices = (parts.get(name, nothing[0]) for name in (DATA, INDICES))
        ends = parts.get(INDPTR, np.zeros(record.rows + 1, np.int32))[: record.rows + 1]
        sparse = csr(data, indices, ends, manifest.features)
        return SparseRows(sparse, dense, self.layout.stored_dense(manifest.dense_features)), codes

    def read_labels(self, index: int) -> tuple[NDArray[np.int32], NDArray[np.float64] | None]:
        """A shard's labels and weights, without the cost of its rows."""
        expected = self.manifest.shards[index].checksum.split("-")
        labels = self.read_chunk(LABELS, index, expected[1])
        weighted = self.manifest.weighted
        return labels, self.read_chunk(WEIGHTS, index, expected[2]) if weighted else None

    def read_groups(self, index: int) -> NDArray[np.uint64]:
        assert self.manifest.groups is not None
        return self.read_chunk(GROUPS, index, self.manifest.groups.checksums[index])

    def read_chunk(self, name: str, index: int | None, expected: str) -> NDArray[Any]:
        """A shard's part of an array, or with None all of it, if it has this checksum."""
        rows = self.manifest.shard_rows
        span: Any = slice(None) if index is None else slice(index * rows, (index + 1) * rows)
        if index is not None and name in BY_SHARD:
            span = (
                index,
                slice(None if name == INDPTR else self.manifest.shards[index].stored_values),
            )
        try:
            with self.location.explain_errors(
                "read" if index is None else f"read shard {index} of"
            ):
                if (
                    index is not None
                    and name not in BY_SHARD
                    and (folder := self._plain_folder(name))
                ):
                    values = self._read_file(folder, name, index)
                else:
                    values = np.asarray(self._array(name)[span])
        except (ValueError, TypeError, KeyError, RuntimeError) as error:
            # An unreachable store is no damage. zarr reports lost metadata as a ValueError.
            if isinstance(error, GatewrightError) and not isinstance(error.__cause__, ValueError):
                raise
            # Each codec fails in its own way on a damaged chunk.
            raise self._damaged(name, index) from error
        if checksum(values) != expected:
            raise self._damaged(name, index)
        return values

    def release(self) -> None:
        """The job is over. An idle task may still refer to it, but not to the caller's arrays."""

    def _plain_folder(self, name: str) -> Path | None:
        """The dataset's, if this array's chunks are local files of bare values."""
        return None if self._array(name).compressors else self.location.local_path

    def _read_file(self, folder: Path, name: str, index: int) -> NDArray[Any]:
        """zarr would copy it once more, and all threads' chunks on its one thread."""
        array = self._array(name)
        values = np.empty(array.chunks, array.dtype)
        try:
            with (folder / self._chunks(name, index)[0]).open("rb") as file:
                if file.readinto(values.data) < values.nbytes or file.read(1):
                    raise ValueError("the chunk has another size")
        except FileNotFoundError as error:
            raise ValueError("the chunk is missing") from error
        return values[: self.manifest.shards[index].rows]

    def _read_table(self, name: str) -> NDArray[Any]:
        assert self.manifest.sparse is not None
        return self.read_chunk(name, None, self.manifest.sparse.checksums[name])

    @cached_property
    def _fill(self) -> Fill | None:
        return self.schema.fill() if self.manifest.filled_cells else None

    def _make_weights_relative(self) -> None:
        """Version 1 took whole-number weights for repeated rows in `weighted_std`."""
        manifest = self.manifest
        with self.location.explain_errors("read"):
            weights = self._array(WEIGHTS)[:]
        total = manifest.total_weight
        freedom = total - np.square(weights).sum() / total
        if freedom > 0 and np.array_equal(weights, np.floor(weights)):
            deviations = manifest.statistics.weighted_std * np.sqrt((total - 1) / freedom)
            statistics = manifest.statistics.model_copy(update={"weighted_std": deviations})
            self.manifest = manifest.model_copy(update={"dense_statistics": statistics})

    def _array(self, name: str) -> Any:
        import zarr

        if name not in self._arrays:
            store = self.location.zarr_store(read_only=True)
            self._arrays[name] = zarr.open_array(store, path=name, mode="r", zarr_format=3)
        return self._arrays[name]

    def _damaged(self, name: str, index: int | None) -> DamagedDataError:
        cause = f"the array {name!r} is missing or corrupt"
        if index is not None and name != FILLED:
            chunks = self._chunks(name, index)
            lost = next((each for each in chunks if not (self.location / each).exists()), None)
            cause = f"shard {index} is {f'missing its chunk {lost}' if lost else 'corrupt'}"
        return DamagedDataError(
            f"{self.location}: {cause}. Restore the dataset, or shard it again."
        )

    def _chunks(self, name: str, index: int) -> list[str]:
        if name in (LABELS, WEIGHTS, GROUPS):
            return [f"{name}/c/{index}"]
        count, sparse = 1, self.manifest.sparse
        if sparse is not None and name in (DATA, INDICES):
            count = -(-self.manifest.shards[index].stored_values // sparse.chunk_values)
        return [f"{name}/c/{index}/{at}" for at in range(count)]


def require_two_classes(manifest: Manifest, source: str) -> None:
    weights = zip(manifest.schema.classes, manifest.class_weights, strict=True)
    present = [label for label, weight in weights if weight > 0]
    if len(present) < 2:
        rows = "row with a weight above zero" if manifest.weighted else "row"
        raise InputError(
            f"{source} has only one class: every {rows} is labelled {present[0]!r}. "
            "Training needs two or more; check the label column."
        )


def _read_manifest(file: Location) -> Manifest:
    content = file.read_bytes()
    try:
        fields = json.loads(content)
        newer = fields["format_version"] > FORMAT_VERSION
        if not newer:
            manifest = Manifest.model_validate(fields)
            if sum(shard.rows for shard in manifest.shards) != manifest.rows:
                raise ValueError("the shards do not add up to the rows")
            return manifest
    except (ValueError, TypeError, KeyError) as error:
        raise DamagedDataError(
            f"{file} is corrupt. Restore the dataset, or shard it again."
        ) from error
    raise InputError(
        f"{file.parent} has format version {fields['format_version']}, and this Gatewright reads "
        f"up to {FORMAT_VERSION}. Upgrade Gatewright."
    )
