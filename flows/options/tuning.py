"""The options of `tune`."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from gatewright.flows.options.images import Precision
from gatewright.flows.options.training import Loss

DATASET_OPTIONS = {"loss", "rows"}
SHAPE_OPTIONS = {"features", "classes", "dtype", "nonzeros", *DATASET_OPTIONS}
MODEL_OPTIONS = {"batch_size", "precision", "size"}


class TuneOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    device: str = Field(
        default="auto", description="A kind (all its devices), an id, or auto for the best one."
    )
    features: int = Field(default=784, ge=1, description="Without a dataset or model.")
    classes: int = Field(default=10, ge=2, description="Without a dataset or model.")
    dtype: Literal["float32", "uint8"] = Field(
        default="float32", description="Of the rows, without a dataset or model."
    )
    nonzeros: int | None = Field(
        default=None, ge=1, description="In an average row, for sparse rows without a dataset."
    )
    loss: Loss = Field(default="softmax", description="As it will be given to `train`.")
    rows: int | None = Field(
        default=None,
        ge=1,
        description="Rows that one device will hold. Default: the dataset's, or very many.",
    )
    batch_size: int | None = Field(
        default=None, ge=1, description="For a model, as it will be given to `infer`."
    )
    precision: Precision = Field(
        default="float32", description="For a model, as it will be given to `infer`."
    )
    size: str | None = Field(
        default=None,
        description="The input size, N or HEIGHTxWIDTH, for a model that takes several.",
    )
