"""What a user can say about inference. Cheap to import, because the command line needs it."""

import math
import re
from fractions import Fraction
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from gatewright.storage.models.preprocessing import colour_name
from gatewright.storage.wording import setting

Preset = Literal["imagenet", "caffe", "none"]
Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"]
Precision = Literal["float32", "float16"]

MAX_SIDE = 8192
FOLDERS, NO_LABELS = "folders", "none"
ALL_OUTPUTS = "all"
# These say what a file's samples mean, whatever size the picture is then given.
COLOUR_OPTIONS = frozenset({"background", "bit_depth"})
ImageColumn = Annotated[
    str | None, Field(description="The column of images, in a Parquet file that has several.")
]


BatchSize = Annotated[
    int | None,
    Field(ge=1, description="Images on the device at once. Default: what suits the device."),
]
PrecisionOption = Annotated[
    Precision,
    Field(
        description="Of a float network. float16 is faster and rounds to 3 digits; it needs an "
        "NVIDIA GPU of compute capability 8.0 or later."
    ),
]


class FramingOptions(BaseModel):
    """How pictures are brought to one size. What is left out comes from the model."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    preprocess: Preset | None = Field(
        default=None,
        description="A usual recipe, for a model that brings none: imagenet (PyTorch's), "
        "caffe (BGR minus the mean), or none (stretch, and keep 0 to 255).",
    )
    resize: str | None = Field(
        default=None, description="The shorter side's length before the crop, or HEIGHTxWIDTH."
    )
    crop: str | None = Field(
        default=None,
        description="The centre crop, N or HEIGHTxWIDTH. It is the model's input size.",
    )
    size: str | None = Field(
        default=None,
        description="The input size, N or HEIGHTxWIDTH, for a model that takes several.",
    )
    interpolation: Interpolation | None = Field(
        default=None, description="The filter that resizes."
    )
    draft: bool = Field(
        default=False,
        description="Reduce JPEG files while decoding them: much faster on large photos, "
        "with slightly different pixels.",
    )
    background: str | None = Field(
        default=None,
        description="The colour behind transparent pixels: a name, #RRGGBB or R,G,B; "
        "or `none` to drop alpha. Default: white.",
    )
    bit_depth: int | None = Field(
        default=None,
        ge=8,
        le=16,
        description="How many bits of a 16-bit image hold data, such as 12.",
    )

    @field_validator("background", mode="before")
    @classmethod
    def _colour(cls, value: Any) -> str | None:
        if value is None:
            return None
        is_sequence = isinstance(value, list | tuple)
        return colour_name(",".join(map(str, value)) if is_sequence else str(value))

    @field_validator("resize", "crop", "size", mode="before")
    @classmethod
    def _lengths(cls, value: Any) -> str | None:
        if value is None:
            return None
        text = "x".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        parts = re.split(r"\s*[x,]\s*", text.strip().lower())
        if len(parts) > 2 or not all(p.isdecimal() and 0 < int(p) <= MAX_SIDE for p in parts):
            raise ValueError(f"give N or HEIGHTxWIDTH, from 1 to {MAX_SIDE}")
        return "x".join(parts)

    @model_validator(mode="after")
    def _one_input_size(self) -> Self:
        if self.crop and self.size and pair(self.crop) != pair(self.size):
            both = f"{setting('crop')} and {setting('size')}"
            raise ValueError(f"{both} both set the model's input size. Give one")
        return self

    @property
    def input_size(self) -> tuple[int, int] | None:
        given = self.crop or self.size
        return pair(given) if given else None

    def changes(self) -> dict[str, Any]:
        """What was given, but for the size, which is the model's affair."""
        return self.model_dump(exclude_defaults=True, exclude={"size"})


class PreprocessOptions(FramingOptions):
    """The network gets (pixel * scale - mean) / std, where pixels run from 0 to 255."""

    scale: str | None = Field(default=None, description="Multiplies each pixel, such as 1/255.")
    mean: str | None = Field(
        default=None,
        description="Subtracted after scaling: one value, or one for each channel (A,B,C).",
    )
    std: str | None = Field(
        default=None, description="Divides last: one value, or one for each channel."
    )
    bgr: bool | None = Field(default=None, description="Whether the model takes blue first.")

    @field_validator("scale", "mean", "std", mode="before")
    @classmethod
    def _numbers(cls, value: Any, info: Any) -> str | None:
        if value is None:
            return None
        is_sequence = not isinstance(value, str) and hasattr(value, "__len__")
        text = ",".join(map(str, value)) if is_sequence else str(value)
        try:
            values = numbers(text)
        except (ValueError, ZeroDivisionError, OverflowError):
            values = (math.nan,)
        if not all(abs(number) < 1e30 for number in values):
            raise ValueError("give numbers with commas between them, such as 0.5,0.4,1/3")
        if info.field_name != "mean" and min(values) < 1e-30:
            raise ValueError("it must be positive")
        if info.field_name == "scale" and len(values) > 1:
            raise ValueError("give one number, such as 1/255")
        return text


class NetworkOptions(BaseModel):
    """Which output of the model is computed."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    class_names: str | None = Field(
        default=None, description="File of the model's class names: one on each line, or JSON."
    )
    features: bool = Field(
        default=False,
        description="Give the activations before the classifier, which `train` can take.",
    )
    layer: str | None = Field(
        default=None, description="Give this layer's output; `inspect` lists them."
    )
    outputs: tuple[str, ...] = Field(
        default=(),
        description="Give these outputs of the model by name, or `all`; `inspect` lists them.",
    )
    precision: PrecisionOption = "float32"
    batch_size: BatchSize = None

    @field_validator("outputs", mode="before")
    @classmethod
    def _accept_one(cls, value: object) -> object:
        return (value,) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _one_output(self) -> Self:
        given = [setting(name) for name in ("features", "layer", "outputs") if getattr(self, name)]
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} each choose the output. Give one")
        return self

    @property
    def cuts(self) -> bool:
        return self.features or self.layer is not None

    @property
    def classifies(self) -> bool:
        return not self.cuts and not self.outputs


class InferOptions(NetworkOptions):
    """What is computed for each image."""

    top_k: int = Field(default=5, ge=1, description="How many of the likeliest classes to list.")
    labels: str | None = Field(
        default=None,
        description="File of true labels, their column or JSON key in an archive, `folders` or "
        "`none`. Default: an archive's labels or class folders, if they are the model's classes.",
    )
    image_column: ImageColumn = None
    expect: str | None = Field(
        default=None,
        description="Fail unless a PipeCNN model's output equals this file, such as fc8.dat.",
    )


class BackboneOptions(BaseModel):
    """How training images become features."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    layer: str | None = Field(
        default=None,
        description="Take the features from this layer. Default: the input of the network's own "
        "classifier, or its output if it has none.",
    )
    feature_cache: str | None = Field(
        default=None,
        description="The folder in which features are kept for the next run. "
        "Default: ~/.cache/gatewright/features.",
    )
    image_column: ImageColumn = None
    precision: PrecisionOption = "float32"
    batch_size: BatchSize = None


class NewImageOptions(BaseModel):
    """What may differ between the images that a run was trained on and those that it is given."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    image_column: ImageColumn = None
    draft: bool | None = Field(
        default=None,
        description="Reduce JPEG files while decoding them. Default: as in training.",
    )
    bit_depth: int | None = Field(
        default=None,
        ge=8,
        le=16,
        description="How many bits of a 16-bit image hold data. Default: as in training.",
    )
    precision: Precision | None = Field(
        default=None, description="That of the run's network. Default: as in training."
    )
    batch_size: BatchSize = None


class ImageShardOptions(FramingOptions):
    """How image files are decoded into a stored set."""

    model: str | None = Field(default=None, description="Resize and crop as this model wants.")
    labels: str | None = Field(
        default=None,
        description="File of labels to keep with the images, or their column or JSON key.",
    )
    image_column: ImageColumn = None
    shard_rows: int | None = Field(default=None, ge=1, description="Images in a shard.")


# What `shard` takes for images and not for tables.
IMAGE_OPTIONS = frozenset({"model", "image_column", *FramingOptions.model_fields})


def pair(text: str) -> tuple[int, int]:
    lengths = [int(part) for part in text.split("x")]
    return lengths[0], lengths[-1]


def numbers(text: str) -> tuple[float, ...]:
    parts = re.split(r"\s*,\s*|\s+", text.strip(" []()"))
    return tuple(float(Fraction(part) if "/" in part else part) for part in parts)
