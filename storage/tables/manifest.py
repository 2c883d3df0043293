"""The description of a dataset, which is written last and so marks it as finished."""

from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, JsonValue, PlainSerializer, PlainValidator

from gatewright.storage.tables.schema import Schema

FORMAT_VERSION = 1


def _as_vector(values: Any) -> NDArray[np.float64]:
    return np.asarray(values, dtype=np.float64)


Vector = Annotated[
    NDArray[np.float64],
    PlainValidator(_as_vector),
    PlainSerializer(lambda vector: vector.tolist(), return_type=list[float]),
]


class ColumnStatistics(BaseModel):
    """A value for each feature, in stored units: before `divide_by`."""

    model_config = ConfigDict(frozen=True)

    mean: Vector
    std: Vector
    minimum: Vector
    maximum: Vector
    median: Vector
    # The median of the non-zero distances from the median; 0 only for a constant column.
    spread: Vector
    weighted_mean: Vector
    weighted_std: Vector

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ColumnStatistics) and self.model_dump() == other.model_dump()


class ShardRecord(BaseModel):
    model_config = ConfigDict(frozen=True)

    rows: int
    checksum: str


class Manifest(BaseModel):
    model_config = ConfigDict(frozen=True, serialize_by_alias=True)

    format_version: int = FORMAT_VERSION
    rows: int
    total_weight: float
    dtype: Literal["uint8", "float32", "float64"]
    weighted: bool
    shard_rows: int
    dropped_rows: int
    notes: list[str]
    provenance: dict[str, JsonValue]
    class_counts: list[int]
    class_weights: list[float]
    # pydantic's models have a deprecated method named `schema`, so no field can be.
    stored_schema: Schema = Field(alias="schema")
    statistics: ColumnStatistics
    shards: list[ShardRecord]

    @property
    def schema(self) -> Schema:  # type: ignore[override]
        return self.stored_schema

    @property
    def features(self) -> int:
        return len(self.schema.feature_names)
