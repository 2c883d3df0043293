"""How a picture becomes a network's input."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, PositiveInt

Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Means = Annotated[tuple[FiniteFloat, ...], Field(min_length=1)]
Deviations = Annotated[tuple[Positive, ...], Field(min_length=1)]


class Preprocessing(BaseModel):
    """Resize, crop the centre to the network's input size, then (pixel * scale - mean) / std."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    resize: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None
    """The shorter side's new length, keeping proportions; or an exact (height, width).

    None stretches the picture straight to the crop's size.
    """
    crop: tuple[PositiveInt, PositiveInt] | None = None
    """(height, width) of the centre crop. None is the network's input size."""
    crop_rounding: Literal["nearest", "down"] = "nearest"
    """Where the crop starts between unequal margins: as in torchvision, or as in transformers."""
    interpolation: Interpolation = "bilinear"
    scale: Positive = 1.0
    """Multiplies pixels, which run from 0 to 255."""
    mean: Means = (0.0,)
    """One value, or one for each channel in the order that the network takes them."""
    std: Deviations = (1.0,)
    bgr: bool = False
    """Whether the network takes blue first."""

    def for_size(self, size: tuple[int, int]) -> "Preprocessing":
        """The same treatment for another input size, cropping away the same share of a picture."""
        crop = self.crop or size
        resize = self.resize
        if isinstance(resize, int):
            resize = resize * max(size) // max(crop)
        elif resize is not None:
            resize = (resize[0] * size[0] // crop[0], resize[1] * size[1] // crop[1])
        return self.model_copy(update={"resize": resize, "crop": size})
