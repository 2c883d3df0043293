"""The handler that Gatewright adds to a Dask worker.

A job opens a *task* on each worker: an object built as `task_class(bound_device, *arguments)`,
whose methods the driver then calls. Calls come through Dask's handler, or on the job's own `Line`.
The device serves one at a time, off the worker's event loop, which stays free to answer pings. A
task is dropped, and its device memory with it, when its job closes or stops renewing it; its
`close`, if any, runs first.

A method `x` may have a `before_x`, which gets the arguments as soon as they arrive and returns at
once with a future of the arguments for `x`. So input is prepared while the device is busy. Such a
method is not for lines, which carry one call at a time.
"""

import asyncio
import gc
import pickle
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from distributed import Worker
from distributed.comm.tcp import TCP
from tornado.ioloop import PeriodicCallback

from gatewright.accel.worker.binding import BoundDevice, bind
from gatewright.accel.worker.line import Line
from gatewright.accel.worker.request import DeviceRequest, DeviceSummary, Seat
from gatewright.storage.errors import GatewrightError, RunError

HANDLER = "gatewright"
LINE_HANDLER = "gatewright-line"
Action = Literal["open", "call", "renew", "close"]
Result = TypeVar("Result")


class JobExpiredError(RunError):
    """The worker no longer knows the job, because its driver was silent for too long."""


class OtherDeviceError(RunError):
    """The worker is bound to a device that the job did not ask for."""


@dataclass
class _Job:
    lease_seconds: float
    renewed: float
    task: Any = None


class Service:
    def __init__(
        self, pinned: tuple[DeviceRequest, Seat] | None, process_limit: int | None
    ) -> None:
        self._process_limit = process_limit
        self.jobs: dict[str, _Job] = {}
        self._pinned = pinned
        self._bound: BoundDevice | None = None
        self._bound_for: tuple[DeviceRequest, Seat] | None = None
        self._device_thread = ThreadPoolExecutor(1, thread_name_prefix="gatewright-device")
        self._device_turn = threading.Lock()

    async def handle(self, action: Action, job: str, payload: bytes) -> bytes:
        """Answer with a pickled value, or a pickled `GatewrightError`."""
        try:
            if action == "open":  # Unpickling a task imports its module, which can be slow.
                arguments = await asyncio.to_thread(pickle.loads, payload)
            else:
                arguments = pickle.loads(payload)
            answer = await getattr(self, f"_{action}")(job, *arguments)
        except Exception as error:  # noqa: BLE001 - the driver decides what a fault means
            answer = _explained(error)
        return pickle.dumps(answer, pickle.HIGHEST_PROTOCOL)

    def open_line(self, comm: TCP, job: str) -> None:
        threading.Thread(
            target=self._serve, args=(Line(comm), job), name=LINE_HANDLER, daemon=True
        ).start()

    async def bind_now(self) -> DeviceSummary:
        """Bind a pinned worker's device before any job asks for it."""
        assert self._pinned is not None
        bound: BoundDevice = await self._on_device_thread(self._device_for, *self._pinned)
        return bound.summary()

    async def drop_expired(self) -> None:
        now = time.monotonic()
        for name, job in list(self.jobs.items()):
            if now - job.renewed > job.lease_seconds:
                await self._close(name)

    async def _open(
        self,
        name: str,
        lease_seconds: float,
        request: DeviceRequest,
        seat: Seat,
        task_class: Callable[..., Any],
        arguments: tuple[Any, ...],
    ) -> DeviceSummary:
        job = self.jobs[name] = _Job(lease_seconds, time.monotonic())

        def build() -> DeviceSummary:
            device = self._device_for(request, seat)
            job.task = task_class(device, *arguments)
            return device.summary()

        summary: DeviceSummary = await self._on_device_thread(build)
        return summary

    async def _call(self, name: str, method: str, arguments: tuple[Any, ...]) -> Any:
        task = self._task(name)
        if (before := getattr(task, f"before_{method}", None)) is not None:
            arguments = await asyncio.wrap_future(before(*arguments))
        return await self._on_device_thread(getattr(task, method), *arguments)

    async def _renew(self, name: str) -> None:
        if name in self.jobs:
            self.jobs[name].renewed = time.monotonic()

    async def _close(self, name: str) -> None:
        job = self.jobs.pop(name, None)
        if job is not None:
            self._device_thread.submit(self._in_turn, _release, job)

    def _task(self, name: str) -> Any:
        job = self.jobs.get(name)
        if job is None:
            raise JobExpiredError("it had dropped the job")
        return job.task

    def _serve(self, line: Line, job: str) -> None:
        with closing(line), suppress(OSError):
            line.send(b"")  # The driver may take its end now.
            while True:
                line.send(self._in_turn(self._answer_call, job, line.receive()))
                if (bound := self._bound) and bound.device.kind == "gpu":
                    line.watch(time.monotonic())

    def _answer_call(self, job: str, payload: bytes) -> bytes:
        try:
            method, arguments = pickle.loads(payload)
            answer = getattr(self._task(job), method)(*arguments)
            return pickle.dumps(answer, pickle.HIGHEST_PROTOCOL)
        except Exception as error:  # noqa: BLE001 - as in `handle`
            return pickle.dumps(_explained(error))

    def _device_for(self, request: DeviceRequest, seat: Seat) -> BoundDevice:
        wanted = self._pinned or (DeviceRequest(request.device, request.bitstream), seat)
        in_use = any(job.task is not None for job in list(self.jobs.values()))
        # The same request means another device once its bitstream has been rebuilt.
        is_stale = self._bound and not self._pinned and self._bound.mismatch(request)
        if self._bound is None or ((wanted != self._bound_for or is_stale) and not in_use):
            self._bound = None
            self._bound, self._bound_for = self._within_limits(bind(*wanted), wanted[0]), wanted
        if reason := self._bound.mismatch(request):
            raise OtherDeviceError(reason)
        return self._bound

    def _within_limits(self, bound: BoundDevice, request: DeviceRequest) -> BoundDevice:
        # Only a GPU's buffers lie outside the process, whose size a stock worker's nanny limits.
        if self._process_limit and bound.device.kind != "gpu":
            bound.memory_bytes = min(bound.memory_bytes, self._process_limit // 2)
        bound.memory_bytes = min(bound.memory_bytes, request.memory_bytes or bound.memory_bytes)
        return bound

    async def _on_device_thread(self, work: Callable[..., Any], *arguments: Any) -> Any:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._device_thread, self._in_turn, work, *arguments)

    def _in_turn(self, work: Callable[..., Result], *arguments: Any) -> Result:
        with self._device_turn:
            return work(*arguments)


def _explained(error: Exception) -> GatewrightError:
    if isinstance(error, GatewrightError):
        return error
    if isinstance(error, MemoryError):
        return RunError("it ran out of memory. Lower --device-memory, or add workers.")
    return RunError(f"it failed unexpectedly:\n{''.join(traceback.format_exception(error))}")


def _release(job: _Job) -> None:
    if hasattr(job.task, "close"):
        job.task.close()
    task, job.task = job.task and weakref.ref(job.task), None
    # A collection takes a tenth of a second, which the next job would wait for.
    if task is None or task() is not None:
        gc.collect()


def service_of(worker: Worker, pinned: tuple[DeviceRequest, Seat] | None = None) -> Service:
    """The worker's service, installed on first use. `pinned` fixes its device for good."""
    if HANDLER not in worker.extensions:
        service = worker.extensions[HANDLER] = Service(pinned, worker.memory_manager.memory_limit)
        worker.handlers[HANDLER] = service.handle
        worker.handlers[LINE_HANDLER] = service.open_line
        worker.periodic_callbacks[HANDLER] = PeriodicCallback(service.drop_expired, 1000)
        worker.periodic_callbacks[HANDLER].start()
    installed: Service = worker.extensions[HANDLER]
    return installed
