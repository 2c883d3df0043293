"""What a device that decodes JPEG files offers to a `Loader`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from gatewright.kernels.images.packed_jpeg import PackedJpegs


class DevicePictures(ABC):
    """Bytes of shape (images, height, width, 3) in a device's memory, which its networks take."""

    shape: tuple[int, ...]
    dtype, ndim = np.dtype(np.uint8), 4

    def __len__(self) -> int:
        return self.shape[0]

    @abstractmethod
    def __getitem__(self, part: slice) -> Self:
        """A view of consecutive pictures."""

    @abstractmethod
    def write(self, pixels: NDArray[np.uint8]) -> None:
        """Fill the first so many pictures."""

    @abstractmethod
    def pick(self, places: NDArray[np.intp]) -> NDArray[np.uint8]:
        """(images, places, 3). Places count a picture's pixels row by row."""


class JpegDecoder(ABC):
    """Any thread may use it, while a network runs."""

    @abstractmethod
    def pictures(self, shape: tuple[int, ...]) -> DevicePictures:
        """Room for them, until it is dropped."""

    @abstractmethod
    def decode(self, parts: Sequence[PackedJpegs], pictures: DevicePictures) -> list[int]:
        """Returns the pictures that it leaves to Pillow: their scans are odd, or too large."""
