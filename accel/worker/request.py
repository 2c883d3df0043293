"""What a job asks of a worker. Plain values, cheap to import."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class DeviceRequest:
    device: str = "auto"
    """`auto`, a kind, or an id from `gatewright devices`."""
    bitstream: str | None = None
    memory_bytes: int | None = None
    """The most that a worker may keep on its device; by default most of what there is."""


class Seat(NamedTuple):
    """A worker's place among the workers of its machine, which share the devices out."""

    number: int = 0
    of: int = 1


@dataclass(frozen=True)
class DeviceSummary:
    """A worker's device, as the driver sees it."""

    id: str
    kind: str
    description: str
    host: str
    warnings: tuple[str, ...] = ()
    is_worth_polling: bool = False
    takes_sample: bool = False
