"""Fashion-MNIST (Xiao, Rasul and Vollgraf; MIT licence), from Debian's dataset-fashion-mnist."""

import gzip
import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

FOLDER = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


def training_set() -> tuple[NDArray[np.float32], NDArray[np.uint8]]:
    """Pixels / 255, and labels."""

    def read(name: str, header_bytes: int) -> NDArray[np.uint8]:
        content = gzip.decompress((FOLDER / name).read_bytes())
        return np.frombuffer(content, np.uint8, offset=header_bytes)

    labels = read("train-labels-idx1-ubyte.gz", 8)
    return read("train-images-idx3-ubyte.gz", 16).reshape(len(labels), -1) / np.float32(255), labels
