"""Deals the images out to the workers, in portions that each finishes in about the same time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

from gatewright.accel.cluster.pool import Member, Pool
from gatewright.accel.worker.inference_task import InferencePlan, InferenceTask, Reply, Work
from gatewright.flows.progress import Monitor
from gatewright.flows.stages.inference.preprocessing import review_traits
from gatewright.flows.stages.inference.result import WorkerShare
from gatewright.kernels.network.graph import Network
from gatewright.storage.errors import InputError
from gatewright.storage.images.answers import Answers
from gatewright.storage.images.image_set import ImageSet
from gatewright.storage.images.loader import PORTIONS_AHEAD, Feeding

# Long enough to hide a call's cost, and short enough to lose little with a worker.
PORTION_SECONDS = 0.5
FIRST_PORTION = 16
MOST_IMAGES = 2048
MOST_BYTES = 128 << 20
# Answers that may wait in the driver for a slow worker's earlier one.
WAITING_BYTES = 64 << 20
MOST_WAITING = 256


@dataclass
class _Pace:
    portion: int
    batch_size: int = 1
    images: int = 0
    device_seconds: float = 0.0
    decode_seconds: float = 0.0

    def learn(self, reply: Reply) -> None:
        self.images += len(reply.answers)
        self.device_seconds += reply.device_seconds
        self.decode_seconds += reply.decode_seconds
        self.batch_size = reply.batch_size
        seconds = max(reply.device_seconds, reply.decode_seconds, 1e-6)
        fitting = int(len(reply.answers) * PORTION_SECONDS / seconds)
        # Portions grow step by step, or the device would wait for the first large one.
        self.portion = max(reply.batch_size, min(fitting, self.images))


def require_visible(pool: Pool, feeding: Feeding) -> None:
    """Name a worker that cannot see the files, before any work starts."""
    asked = dict.fromkeys(pool.members() if feeding.witnesses else (), (feeding,))
    for member, file in pool.call_each(InferenceTask.unseen_file, asked).items():
        if file is not None:
            raise InputError(
                f"{member}: it cannot see {file}. Put the images where every worker finds them "
                "under the same path, or give a URL."
            )


class Dispatcher:
    def __init__(
        self, pool: Pool, network: Network, images: ImageSet, plan: InferencePlan, monitor: Monitor
    ) -> None:
        self._pool, self._images, self._plan, self._monitor = pool, images, plan, monitor
        self._paces: dict[Member, _Pace] = {}
        outputs = math.prod(network.output_shape) if plan.keeps_outputs else 0
        answer_bytes = 4 * outputs + 8 * plan.top_k
        input_bytes = math.prod(network.input_shape) * (1 if plan.feeding.scaling else 4)
        largest = max(answer_bytes, input_bytes)
        self._most = max(1, min(MOST_IMAGES, MOST_BYTES // largest))
        self._held = min(MOST_WAITING, WAITING_BYTES // (self._most * answer_bytes))

    def answers(self, start: int = 0, first_portion: int = FIRST_PORTION) -> Iterator[Answers]:
        """In the images' order, each exactly once."""
        require_visible(self._pool, self._plan.feeding)
        self._read, self._next, self._first = self._images.reader(start), start, first_portion
        for member, awaited in self._pool.deal(
            InferenceTask.infer, self._draw, per_worker=PORTIONS_AHEAD, held=self._held
        ):
            reply = cast(Reply, awaited)  # by the worker
            review_traits(reply.traits, self._images, self._monitor)
            self._paces[member].learn(reply)
            yield reply.answers

    def shares(self) -> list[WorkerShare]:
        return [
            WorkerShare(
                member.name,
                member.device.host,
                member.device.description,
                pace.images,
                pace.device_seconds,
                pace.decode_seconds,
            )
            for member, pace in sorted(self._paces.items(), key=lambda item: item[0].name)
            if pace.images
        ]

    def _draw(self, member: Member) -> Work | None:
        start, left = self._next, self._images.count - self._next
        if not left:
            return None
        pace = self._paces.setdefault(member, _Pace(self._first))
        # Portions shrink towards the end, so that the workers finish together.
        share = max(pace.batch_size, self._first, left // (PORTIONS_AHEAD * len(self._paces)))
        count = min(pace.portion, share, self._most, self._images.fitting(start, MOST_BYTES))
        if count > pace.batch_size:
            count -= count % pace.batch_size
        count = min(count, left)
        self._next += count
        return Work(self._plan, start, self._read(count))
