"""scikit-learn's handwritten digits as a training table and a held-out one."""

from pathlib import Path

import numpy as np

from gatewright.flows.demo.inference import HELD_OUT
from gatewright.storage.locations import Location


def write_digit_tables(folder: Path) -> tuple[Path, Path]:
    """The training file and the test file. A row is the 64 pixels of one digit."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    is_held_out = np.zeros(len(digits.target), bool)
    is_held_out[HELD_OUT] = True
    training, test = folder / "digits-train.npz", folder / "digits-test.npz"
    for file, rows in ((training, ~is_held_out), (test, is_held_out)):
        with Location(file).writing() as content:
            np.savez(content, X=digits.data[rows].astype(np.uint8), y=digits.target[rows])
    return training, test
