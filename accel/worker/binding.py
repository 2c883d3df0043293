"""Choose, open and prove the one device of a worker process."""

import socket
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import psutil
from dask.system import CPU_COUNT
from distributed.system import MEMORY_LIMIT

from gatewright.accel.devices import INSTALL_EMULATOR, Device, limit_cpu_threads, matching_devices
from gatewright.accel.gradient.opening import open_gradient_engine
from gatewright.accel.opencl import Runtime
from gatewright.accel.worker.request import DeviceRequest, DeviceSummary, Seat
from gatewright.kernels.logistic.problem import Problem
from gatewright.storage.errors import DeviceError

# The rest is left to the runtime, the working buffers and, on a CPU, everything else that runs.
SHARE_OF_DEVICE_MEMORY = 0.8
SHARE_OF_HOST_MEMORY = 0.6
# For a device that reports no size.
ASSUMED_MEMORY_BYTES = 512 << 20
PROBE = Problem(features=40, outputs=3, link="softmax", row_type="float32", gradient_bound=1e3)


@dataclass
class BoundDevice:
    """An opened device that has passed a known-answer test, and this worker's share of it."""

    device: Device
    runtime: Runtime | None
    """None for the NumPy reference."""
    cores: int
    """This worker's share of the machine's cores."""
    memory_bytes: int
    warnings: tuple[str, ...] = ()
    _held: WeakKeyDictionary[object, int] = field(default_factory=WeakKeyDictionary)

    def hold(self, owner: object, size_bytes: int) -> None:
        """Note what a job keeps on the device, for as long as `owner` lives."""
        self._held[owner] = size_bytes

    def free_bytes(self, owner: object, limit: int | None = None) -> int:
        """What `owner` may use: the memory that no other job holds, up to its own `limit`."""
        others = sum(size for holder, size in self._held.items() if holder is not owner)
        free = max(0, self.memory_bytes - others)
        return free if limit is None else min(free, limit)

    def summary(self) -> DeviceSummary:
        device = self.device
        return DeviceSummary(
            device.id, device.kind, str(device), socket.gethostname(), self.warnings
        )


def bind(request: DeviceRequest, seat: Seat) -> BoundDevice:
    """The first working device that the request allows. Passing one over is reported."""
    cores = max(1, (CPU_COUNT + seat.of - 1 - seat.number) // seat.of)
    if seat.of > 1:
        limit_cpu_threads(cores)
    failures = []
    for device in _in_order_of_trial(matching_devices(request.device), seat):
        try:
            runtime = open_and_prove(device, cores)
        except DeviceError as error:
            failures.append(str(error))
            continue
        warnings = [f"{failure.splitlines()[0]} Using {device} instead." for failure in failures]
        if device.kind == "reference" and request.device == "auto":
            warnings.append(
                f"No OpenCL device works here, so NumPy computes, slowly. {INSTALL_EMULATOR}."
            )
        return BoundDevice(device, runtime, cores, _memory_share(device, seat), tuple(warnings))
    raise DeviceError(failures[0])


def open_and_prove(device: Device, cores: int) -> Runtime | None:
    runtime = None if device.handle is None else Runtime(device)
    open_gradient_engine(PROBE, device, runtime, cores)
    return runtime


def card_count(choice: str) -> int:
    """How many workers `choice` can keep busy here: one for each card, or one for the CPU."""
    return len(_cards(matching_devices(choice)))


def _cards(devices: list[Device]) -> list[Device]:
    """The separate pieces of hardware of the best kind. Two CPU runtimes are one processor."""
    best = devices[0]
    if best.kind == "cpu":
        return [best]
    return [d for d in devices if (d.kind, d.runtime) == (best.kind, best.runtime)]


def _in_order_of_trial(devices: list[Device], seat: Seat) -> list[Device]:
    cards = _cards(devices)
    own = cards[seat.number % len(cards)]
    return [own, *(device for device in devices if device != own)]


def _memory_share(device: Device, seat: Seat) -> int:
    if device.kind in ("cpu", "reference"):
        host = min(psutil.virtual_memory().total, MEMORY_LIMIT) * SHARE_OF_HOST_MEMORY
        return int(min(host, device.memory_bytes or host) / seat.of)
    sharers = -(-seat.of // card_count(device.kind))
    return int((device.memory_bytes or ASSUMED_MEMORY_BYTES) * SHARE_OF_DEVICE_MEMORY / sharers)
