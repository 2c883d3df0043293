"""A Dask worker that belongs to one device, and proves it before joining the cluster."""

from typing import Any, Self

from distributed import Worker

from gatewright.accel.worker.request import DeviceRequest, DeviceSummary, Seat
from gatewright.accel.worker.service import service_of


class PinnedWorker(Worker):
    """A nanny makes a new one after a crash, which binds the same device again."""

    device_summary: DeviceSummary

    def __init__(self, *arguments: Any, pinned: tuple[DeviceRequest, Seat], **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._pinned = pinned

    async def start_unsafe(self) -> Self:
        self.device_summary = await service_of(self, self._pinned).bind_now()
        await super().start_unsafe()  # type: ignore[no-untyped-call]
        return self
