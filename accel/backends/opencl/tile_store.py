"""Tuning's winners, in one file for each device and kind of kernel.

The store is a cache. A file that is damaged, or was written for another driver or other kernel
sources, reads as empty, and so the tile rules decide.
"""

import hashlib
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, ValidationError

from gatewright.accel.backend import Device, Tuning
from gatewright.kernels.sources import source_digest
from gatewright.storage.errors import InputError
from gatewright.storage.locations import Location, cache_folder

FOLDER_VARIABLE = "GATEWRIGHT_TUNING"
# Each is a folder below kernels/.
GRADIENTS, NETWORKS = "logistic", "network/opencl"


class _Key(BaseModel):
    format_version: int = 1
    device: str
    driver: str
    sources: str


class _Stored(BaseModel):
    key: _Key
    winners: dict[str, str]
    """The name of the tiles, for each shape."""


def store_file(device: Device, kernels: str) -> Path:
    folder = os.environ.get(FOLDER_VARIABLE) or cache_folder("tuning")
    # Machines that share a home folder may differ in their drivers.
    digest = hashlib.sha256(f"{device.name} {device.runtime}".encode()).hexdigest()
    return Path(folder, f"{kernels.partition('/')[0]}-{digest[:16]}.json")


def read_winners(device: Device, kernels: str) -> dict[str, str]:
    try:
        stored = _Stored.model_validate_json(store_file(device, kernels).read_bytes())
    except (OSError, ValidationError):
        return {}
    return stored.winners if stored.key == _key(device, kernels) else {}


def add_winners(device: Device, kernels: str, winners: Mapping[str, str]) -> Path:
    """Those of other shapes are kept."""
    from filelock import FileLock

    file = store_file(device, kernels)
    try:
        with FileLock(file.with_suffix(".lock")):
            merged = read_winners(device, kernels) | dict(winners)
            stored = _Stored(key=_key(device, kernels), winners=merged)
            Location(file).write_bytes(stored.model_dump_json(indent=1).encode())
    except OSError as error:
        raise InputError(
            f"Cannot keep tuned tiles in {file.parent}: {error.strerror}. "
            f"Set {FOLDER_VARIABLE} to a folder that can be written."
        ) from error
    return file


def storing(device: Device, kernels: str, tune: Callable[[], Tuning]) -> Tuning:
    add_winners(device, kernels, {})  # An unwritable store is better found before the timing.
    tuning = tune()
    return replace(tuning, store=str(add_winners(device, kernels, tuning.winners)))


def _key(device: Device, kernels: str) -> _Key:
    return _Key(device=device.name, driver=device.runtime, sources=source_digest(kernels))
