"""A run of consecutive images, in the form in which it travels to whoever reads it."""

from dataclasses import dataclass, replace
from enum import Flag
from functools import reduce
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from gatewright.kernels.images.packed_jpeg import PackedJpegs
from gatewright.storage.errors import InputError
from gatewright.storage.images.framing import Framing
from gatewright.storage.images.members import Members
from gatewright.storage.locations import Location

Errors = dict[int, str]
"""Why an image is unusable, by its position."""


class UnusableImageError(InputError):
    """The message becomes the image's error row."""


class Traits(Flag):
    """What decoding found in at least one of some images. Stored sets hold these numbers."""

    NONE = 0
    TRANSPARENT = 1
    DEEP = 2
    """16-bit samples, whose meaning depends on the bit depth."""
    BRIGHT = 4
    """A deep image of which a fair part needs more than 14 bits."""
    DIM = 8
    """A deep image that does not, of a bit depth that nobody has stated."""
    SEVERAL_FRAMES = 16


@dataclass(frozen=True)
class Files:
    root: Location
    names: list[str]
    """Relative to `root`, or else absolute paths or URLs."""

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, part: slice) -> Self:
        return replace(self, names=self.names[part])

    def location(self, position: int) -> Location:
        name = self.names[position]
        return Location(name) if "://" in name or Path(name).is_absolute() else self.root / name


@dataclass(frozen=True)
class Encoded:
    """Pictures that the driver has read."""

    contents: list[Any]
    """For each, a file's bytes, a Pillow image, or text that says why it is unusable."""

    def __len__(self) -> int:
        return len(self.contents)

    def __getitem__(self, part: slice) -> Self:
        return replace(self, contents=self.contents[part])


@dataclass(frozen=True)
class Pixels:
    """Pictures of shape (images, height, width, channels) that are decoded but not yet framed."""

    values: NDArray[np.uint8]

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, part: slice) -> Self:
        return replace(self, values=self.values[part])


@dataclass(frozen=True)
class Tensors:
    """A network's input, which is fed to it as it is."""

    values: NDArray[Any]

    def __len__(self) -> int:
        return len(self.values)


@dataclass(frozen=True)
class StoredRows:
    """Some rows of the chunks from `first_chunk` on in a stored image set."""

    array: Location
    first_chunk: int
    checksums: list[int]
    rows: range
    errors: Errors

    def __len__(self) -> int:
        return len(self.rows)


Undecoded = Files | Members | Encoded
Portion = Undecoded | Pixels | Tensors | StoredRows


@dataclass(frozen=True)
class Chunk:
    """A decoder's task: frame `images`, and write them from row `start` of `array`."""

    images: Undecoded | Pixels
    framing: Framing
    array: Location | None = None
    """Without one, the pixels come back with the answer."""
    start: int = 0
    refused: Errors | None = None
    """Images that are not to be opened."""
    packed_bytes: int = 0
    """If any, JPEG files are packed for a device. The chunk ends early once they take this many."""

    def part(self, start: int, stop: int) -> Self:
        return replace(self, images=self.images[start:stop], start=self.start + start)


@dataclass(frozen=True)
class WrittenChunk:
    checksum: int
    errors: Errors
    seconds: float
    image_traits: list[Traits]
    """Of each usable image."""
    pixels: NDArray[np.uint8] | None = None
    """Of the images that are not among `jpegs`."""
    jpegs: PackedJpegs | None = None

    @property
    def traits(self) -> Traits:
        return reduce(Traits.__or__, self.image_traits, Traits.NONE)
