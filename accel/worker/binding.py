"""Choose, open and prove the one device of a worker process."""

import socket
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from operator import attrgetter
from weakref import WeakKeyDictionary

from gatewright.accel.backend import INSTALL_EMULATOR, Accelerator, Device
from gatewright.accel.devices import (
    is_named,
    limit_cpu_threads,
    matching_devices,
    read_bitstream,
    split_choice,
    takes_bitstream,
)
from gatewright.accel.worker.channel import Channel, unreachable
from gatewright.accel.worker.request import DeviceRequest, DeviceSummary, Seat
from gatewright.storage.errors import DeviceError
from gatewright.storage.host import CPU_COUNT, memory_limit

# The rest is left to the runtime, the working buffers and everything else that runs.
SHARE_OF_HOST_MEMORY = 0.6


@dataclass
class BoundDevice:
    """An opened device that has passed a known-answer test, and this worker's share of it."""

    accelerator: Accelerator
    memory_bytes: int
    warnings: tuple[str, ...] = ()
    host_limit: int | None = None
    """The size of the process at which a stock worker's nanny ends it."""
    held: WeakKeyDictionary[object, int] = field(default_factory=WeakKeyDictionary)
    idle_tasks: Callable[[], list[object]] = list
    """Tasks that no job is using. Their memory counts as free."""
    make_room: Callable[[], None] = lambda: None
    """Closes idle tasks until what is held fits."""
    reach: Callable[[str], Channel] = unreachable
    """Opens a channel to the worker at an address."""

    @property
    def device(self) -> Device:
        return self.accelerator.device

    @property
    def cores(self) -> int:
        """This worker's share of the machine's cores."""
        return self.accelerator.cores

    def hold(self, owner: object, size_bytes: int) -> None:
        """Note what a job keeps on the device, for as long as `owner` lives."""
        self.held[owner] = size_bytes
        self.make_room()

    def free_bytes(self, owner: object, limit: int | None = None) -> int:
        """What `owner` may use: the memory that no other job holds, up to its own `limit`."""
        spared = [owner, *self.idle_tasks()]
        others = sum(size for holder, size in self.held.items() if holder not in spared)
        free = max(0, self.memory_bytes - others)
        return free if limit is None else min(free, limit)

    def mismatch(self, request: DeviceRequest) -> str | None:
        """Why this is not the device that a job asks for; None if it is."""
        device = self.device
        if not is_named(device, request.device):
            return f"it is bound to {device}"
        if takes_bitstream(device) and request.bitstream is not None:
            loaded = device.bitstream
            if loaded is None or read_bitstream(request.bitstream).id != loaded.id:
                design = loaded.source if loaded else "its own design"
                return f"its {device.id} runs {design}, which is not the bitstream asked for"
        return None

    def summary(self) -> DeviceSummary:
        device = self.device
        return DeviceSummary(
            device.id,
            device.kind,
            str(device),
            socket.gethostname(),
            self.warnings,
            device.is_worth_polling,
            self.accelerator.takes_sample,
        )


def bind(request: DeviceRequest, seat: Seat) -> BoundDevice:
    """The first working device that the request allows. Passing one over is reported."""
    cores = max(1, (CPU_COUNT + seat.of - 1 - seat.number) // seat.of)
    if seat.of > 1:
        limit_cpu_threads(cores)
    allowed = matching_devices(request.device, request.bitstream)
    seated = _seating(request.device, allowed, max(seat.of, seat.number + 1))
    own = seated[seat.number]
    stand_ins = [
        d for d in allowed if d != own and (request.device == "auto" or d.kind == own.kind)
    ]
    failures = []
    for device in [own, *stand_ins]:
        try:
            accelerator = open_and_prove(device, cores)
        except DeviceError as error:
            failures.append(error.message)
            continue
        warnings = [f"{failure.splitlines()[0]} Using {device} instead." for failure in failures]
        if request.device == "auto":
            warnings += _surprises_of_auto(device, request, allowed)
        host = memory_limit() * SHARE_OF_HOST_MEMORY
        memory = device.memory_share(host, seat.of, seated.count(device) + (device != own))
        return BoundDevice(accelerator, int(memory), tuple(warnings))
    raise DeviceError(failures[0])


def open_and_prove(device: Device, cores: int) -> Accelerator:
    accelerator = device.open(cores)
    accelerator.prove()
    return accelerator


def card_count(choice: str, bitstream: str | None = None) -> int:
    """How many workers `choice` can keep busy here: one for each card, or one for the CPU."""
    cards = _cards(choice, matching_devices(choice, bitstream))
    for card in cards:
        card.require_ready()  # a wrong bitstream is named before any worker starts
    return len(cards)


def _cards(choice: str, allowed: list[Device]) -> list[Device]:
    """The separate pieces of hardware of each name.

    An integrated GPU is no match for a discrete one, even under the same driver.
    """
    sort_of = attrgetter("kind", "runtime", "is_integrated")
    cards = []
    for name in split_choice(choice):
        best, *others = [d for d in allowed if is_named(d, name)]
        alike = [d for d in others if sort_of(d) == sort_of(best)]
        cards += [best, *alike] if best.is_card else [best]
    return list(dict.fromkeys(cards))


def _seating(choice: str, allowed: list[Device], seats: int) -> list[Device]:
    """Each seat's device. Cards are dealt round; a simulator makes a new one for each seat."""
    cards = _cards(choice, allowed)
    seated = [cards[number % len(cards)] for number in range(seats)]
    made: Counter[str] = Counter()
    for place, card in enumerate(seated):
        if card.is_unlimited and card.kind in split_choice(choice):
            seated[place] = replace(card, id=f"{card.kind}:{made[card.kind]}")
            made[card.kind] += 1
    return seated


def _surprises_of_auto(device: Device, request: DeviceRequest, allowed: list[Device]) -> list[str]:
    warnings = []
    if request.bitstream is not None and not any(map(takes_bitstream, allowed)):
        warnings.append(f"There is no FPGA here for {request.bitstream}. Using {device} instead.")
    if not device.has_kernels:
        warnings.append(
            f"No OpenCL device works here, so NumPy computes, slowly. {INSTALL_EMULATOR}."
        )
    return warnings
