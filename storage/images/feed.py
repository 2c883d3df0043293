"""How a set's pictures become a model's input, and how a run records that."""

import hashlib
from dataclasses import dataclass
from typing import Any

from gatewright.kernels.network.opencl.moves import PixelScaling
from gatewright.storage.images.framing import NO_BACKGROUND, Framing
from gatewright.storage.images.image_set import ImageSet
from gatewright.storage.images.loader import Feeding
from gatewright.storage.images.pipecnn import PipeCNNFraming
from gatewright.storage.models.model import Model
from gatewright.storage.models.preprocessing import Preprocessing


@dataclass(frozen=True)
class Feed:
    """With neither a framing nor a recipe, the images are ready tensors."""

    framing: Framing | None = None
    recipe: Preprocessing | None = None
    is_framed: bool = False
    """Whether the pictures already are what `framing` makes."""

    def scaling(self, channels_last: bool) -> PixelScaling | None:
        if self.framing is None or self.recipe is None:
            return None
        recipe, channels = self.recipe, self.framing.channels
        means, deviations = (v * (channels // len(v)) for v in (recipe.mean, recipe.std))
        return PixelScaling(
            scale=tuple(recipe.scale / std for std in deviations),
            offset=tuple(-mean / std for mean, std in zip(means, deviations, strict=True)),
            order=(2, 1, 0, 3)[:channels] if recipe.bgr else tuple(range(channels)),
            channels_last=channels_last,
        )

    def feeding(self, model: Model, images: ImageSet) -> Feeding:
        framing = None if self.is_framed else self.framing
        scaling = self.scaling(model.channels_last)
        return Feeding(framing, scaling, images.witnesses(), images.count, images.file_bytes())

    def record(self) -> dict[str, Any] | None:
        """JSON values."""
        if self.framing is None or self.recipe is None:
            return None
        framing, recipe = self.framing, self.recipe
        reading = {
            "draft": framing.draft,
            "background": None if framing.background == NO_BACKGROUND else framing.background,
            "bit_depth": framing.bit_depth,
        }
        if isinstance(framing, PipeCNNFraming):
            mean_image = hashlib.sha256(framing.mean_image).hexdigest()
            return {"preprocess": "pipecnn", "mean_image": mean_image, **reading}
        return {
            "resize": framing.resize if isinstance(framing.resize, int) else list(framing.resize),
            "crop": list(framing.crop),
            "crop_rounding": framing.crop_rounding,
            "interpolation": framing.interpolation,
            **reading,
            "scale": recipe.scale,
            "mean": list(recipe.mean),
            "std": list(recipe.std),
            "bgr": recipe.bgr,
        }

    def __str__(self) -> str:
        if self.framing is None or self.recipe is None:
            return "none; the array is fed to the model as it is"
        if isinstance(self.framing, PipeCNNFraming):
            return str(self.framing)
        recipe = self.recipe
        colours = "BGR" if recipe.bgr else {1: "grey", 3: "RGB", 4: "RGBA"}[self.framing.channels]
        scale = "1/255" if recipe.scale == 1 / 255 else f"{recipe.scale:g}"
        mean, std = (",".join(f"{v:g}" for v in values) for values in (recipe.mean, recipe.std))
        return f"{self.framing}, {colours}, scale {scale}, mean {mean}, std {std}"
