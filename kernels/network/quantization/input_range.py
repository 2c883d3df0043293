"""The inputs that an 8-bit network was calibrated for, and which images lie far outside them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from gatewright.kernels.network import graph
from gatewright.kernels.network.graph import Floats, Network
from gatewright.kernels.network.opencl.moves import PixelScaling

# An image is far outside if clipping moves its values by this share of the range (as a root mean
# square), or if it is this many times as strong as the strongest that calibrated.
MOST_CLIPPED = 0.15
MOST_STRENGTH = 3.0
# Nearly blank images differ a lot in strength, but only by chance.
_LEAST_STRENGTH = 1 / 24
# The places looked at in an image. Steps of the golden ratio fall in with no row length.
_PLACES = np.sort(np.arange(256) * (5**0.5 - 1) / 2 % 1)


@dataclass(frozen=True)
class Moments:
    """Of one image's values."""

    mean: float
    variance: float

    @classmethod
    def of(cls, image: Floats) -> Self:
        return cls(float(image.mean(dtype=np.float64)), float(image.var(dtype=np.float64)))


@dataclass(frozen=True)
class InputRange:
    """A few highlights give dark images the full range, but the layers after the input still
    expect weak signals. So the images' strength counts too, where it is known.
    """

    low: float
    high: float
    centre: float = 0.0
    strength: float | None = None
    """The largest root mean square distance from `centre` that a calibration image had."""

    @classmethod
    def calibrated(cls, low: float, high: float, images: Sequence[Moments]) -> Self:
        centre = float(np.mean([image.mean for image in images]))
        strength = max(image.variance + (image.mean - centre) ** 2 for image in images) ** 0.5
        # An encoding always reaches to zero.
        return cls(min(low, 0.0), max(high, 0.0), centre, strength)

    @classmethod
    def encoded_in(cls, network: Network) -> Self | None:
        """What the layers themselves tell; nothing if the first of them computes in float32."""
        for layer in network.layers:
            if isinstance(layer, graph.Quantize) and layer.inputs == (network.input,):
                return cls(-layer.zero / layer.factor, (255 - layer.zero) / layer.factor)
        return None

    def is_far_outside(
        self, images: NDArray[Any], scaling: PixelScaling | None
    ) -> NDArray[np.bool_]:
        """For each image alone. The arguments are those of an engine's `run`."""
        values = _sampled(images, scaling)
        width = self.high - self.low
        excess = values.clip(self.low, self.high)
        excess -= values
        outside = _rms(excess) > MOST_CLIPPED * width
        if self.strength is not None:
            limit = MOST_STRENGTH * max(self.strength, _LEAST_STRENGTH * width)
            values -= self.centre
            outside |= _rms(values) > limit
        return outside


def sampled_places(count: int) -> NDArray[np.intp]:
    """Those of an image's places that `is_far_outside` looks at."""
    return (_PLACES * count).astype(np.intp) if count > len(_PLACES) else np.arange(count)


def _sampled(images: NDArray[Any], scaling: PixelScaling | None) -> Floats:
    """A row for each image. Reading all of it would hold up a GPU."""
    places = images.reshape(len(images), -1, 1 if scaling is None else images.shape[-1])
    places = places.take(sampled_places(places.shape[1]), axis=1)
    values = places.reshape(len(images), -1).astype(np.float32)
    if scaling is not None:
        # Whole rows are several times as fast as `scaling.apply`, and their order does not count.
        channels = np.tile(np.argsort(scaling.order), places.shape[1])
        values *= np.array(scaling.scale, np.float32)[channels]
        values += np.array(scaling.offset, np.float32)[channels]
    return values


def _rms(rows: Floats) -> NDArray[np.float64]:
    squares = np.einsum("ij,ij->i", rows, rows, dtype=np.float64)
    return np.asarray(np.sqrt(squares / rows.shape[1]))
