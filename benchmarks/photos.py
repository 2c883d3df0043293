"""Synthetic photos, which take about as many bytes as real ones do."""

from pathlib import Path

import numpy as np
from PIL import Image

DISTINCT_PHOTOS = 64
# The commonest in ImageNet, as (width, height).
SIZES = ((500, 375), (500, 375), (500, 333), (375, 500))


def photo(seed: int, size: tuple[int, int]) -> Image.Image:
    """Detail at several scales."""
    random = np.random.default_rng(seed)
    pixels = np.zeros((size[1], size[0], 3), np.float32)
    for side, weight in ((4, 0.45), (30, 0.3), (size[0] * 2 // 3, 0.25)):
        layer = Image.fromarray(random.integers(0, 256, (side, side, 3), np.uint8))
        pixels += np.float32(weight) * np.asarray(layer.resize(size, Image.Resampling.BICUBIC))
    return Image.fromarray(pixels.astype(np.uint8))


def write_photos(
    folder: Path, count: int, sizes: tuple[tuple[int, int], ...] = SIZES
) -> list[Path]:
    """A few are distinct, and the others are links to those."""
    folder.mkdir()
    files = [folder / f"{number:07}.jpg" for number in range(count)]
    for number, file in enumerate(files):
        if number < DISTINCT_PHOTOS:
            photo(number, sizes[number % len(sizes)]).save(file, quality=94)
        else:
            file.hardlink_to(files[number % DISTINCT_PHOTOS])
    return files
