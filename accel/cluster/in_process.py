"""The driver as its own worker, which saves starting one and copying the data to it.

Two things stand in for a worker process's protection. A runtime is first tried in a process of its
own, once for each user and driver. And calls run on other threads, so that Ctrl-C and deadlines
work whatever the device does.
"""

import atexit
import functools
import itertools
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from gatewright.accel.cluster.worker import CHECK_SECONDS, Worker
from gatewright.accel.devices import KINDS, list_devices, matching_devices
from gatewright.accel.threads import in_thread
from gatewright.accel.version import VERSION
from gatewright.accel.worker.binding import card_count
from gatewright.accel.worker.request import DeviceRequest, Seat
from gatewright.accel.worker.service import Service
from gatewright.accel.worker.trial import try_device
from gatewright.storage.disk_cache import DiskCache
from gatewright.storage.errors import DeviceError, RunError
from gatewright.storage.wording import setting

PASSED_TRIALS = DiskCache("trials", 1 << 12)
# Python cannot shut down around a thread that is inside a runtime.
EXIT_SECONDS = 10
Result = TypeVar("Result")

_lock = threading.Lock()
# OpenCL hangs in the fork of a process that had loaded it, and a hung call keeps its device.
_is_spoiled = False
_early_trials: dict[str, Future[None]] = {}


def is_possible() -> bool:
    return not _is_spoiled


def is_suitable(request: DeviceRequest) -> bool:
    """Whether the request means one device, of a kind that needs no process of its own."""
    if request.bitstream is not None:
        return False
    kinds = {device.kind for device in matching_devices(request.device)}
    return all(KINDS[kind].runs_in_driver for kind in kinds) and card_count(request.device) == 1


def start_early(choice: str) -> Callable[[], bool]:
    """Open the device of a command's one job, while the command imports that job's modules.

    Returns a function that says whether the job has yet to ask for it.
    """

    def start() -> None:
        if is_suitable(request := DeviceRequest(choice)):
            _require_survival(own_service(request), request)

    # Imports in two threads at once can find a package half made.
    _ = [kind.backend for kind in KINDS.values() if kind.runs_in_driver]
    _early_trials[choice] = in_thread(start)
    return lambda: choice in _early_trials


def abandon_devices() -> None:
    """No further job uses them, and the exit does not wait for them."""
    global _is_spoiled
    _is_spoiled = True


def own_service(request: DeviceRequest) -> Service:
    """Proving a device takes longer than a small job, so it is done once in a process."""
    with _lock:
        return _service(DeviceRequest(request.device, request.bitstream))  # whatever the budget


@functools.cache
def _service(request: DeviceRequest) -> Service:
    service = Service(drops_at_once=True)
    atexit.register(lambda: None if _is_spoiled else service.await_device(EXIT_SECONDS))
    return service


class GuardedWorker(Worker):
    """Its device is tried, opened and proven in the background, from the start."""

    is_called_in_place = False

    def __init__(self, request: DeviceRequest) -> None:
        super().__init__(own_service(request))
        early = _early_trials.pop(request.device, None)
        self._trial = early or in_thread(_require_survival, self._service, request)

    def await_connection(self) -> None:
        self._trial.result()

    def start(
        self, action: Callable[..., Result], *arguments: Any, deadline: float
    ) -> Callable[[], Result]:
        if action in (Service.resume, Service.pause):  # They do not touch the device.
            return super().start(action, *arguments, deadline=deadline)
        return functools.partial(_finish, in_thread(action, self._service, *arguments), deadline)

    def give_up(self, reason: str) -> None:
        abandon_devices()
        super().give_up(reason)


def _require_survival(service: Service, request: DeviceRequest) -> None:
    if service.bound is not None:
        return
    devices = [str(each) for each in matching_devices(request.device) if each.has_kernels]
    if devices and PASSED_TRIALS.read(key := [VERSION, *devices]) is None:
        verdict = try_device(request.device)
        if verdict.is_fatal:
            raise DeviceError(
                f"The device '{request.device}' was tried before it got work, and "
                f"{verdict.problem}. `gatewright devices` tries each one. Update its driver, "
                f"or choose another {setting('device')}."
            )
        if verdict.problem is None:
            PASSED_TRIALS.write(key, b"")
    in_thread(service.prepare, request, Seat())  # A failure shows again when a job opens.


def _finish(call: "Future[Result]", deadline: float) -> Result:
    """Waits are counted, not the clock, which runs on while the process is suspended."""
    for waits in itertools.count(1):
        try:
            error = call.exception(CHECK_SECONDS)
            break
        except TimeoutError:
            if waits * CHECK_SECONDS >= deadline:
                raise
    if isinstance(error, MemoryError):
        raise RunError(f"The job ran out of memory. Lower {setting('device_memory')}.") from error
    return call.result()


def _note_fork() -> None:
    global _is_spoiled
    _is_spoiled = _is_spoiled or list_devices.cache_info().currsize > 0


os.register_at_fork(after_in_child=_note_fork)
