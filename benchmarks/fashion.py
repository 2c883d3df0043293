"""Fashion-MNIST (Xiao, Rasul and Vollgraf; MIT licence), from Debian's dataset-fashion-mnist."""

import gzip
import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

FOLDER = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
SIDE = 28


def pixels(part: str) -> NDArray[np.float32]:
    """From 0 to 1, of the part `train` or `t10k`."""
    return _read(f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, SIDE * SIDE) / np.float32(255)


def training_set() -> tuple[NDArray[np.float32], NDArray[np.uint8]]:
    return pixels("train"), _read("train-labels-idx1-ubyte.gz", 8)


def _read(name: str, header_bytes: int) -> NDArray[np.uint8]:
    content = gzip.decompress((FOLDER / name).read_bytes())
    return np.frombuffer(content, np.uint8, offset=header_bytes)
