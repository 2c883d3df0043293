"""The workers that hold a dataset's shards: who has which, and calls that reach every shard.

When a worker drops out, its shards are placed elsewhere and the call is made again. The sums are
exact, so nothing of this shows in the result.
"""

import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from gatewright.accel.cluster.pool import Member, Pool
from gatewright.accel.worker.gradient_task import GradientTask, Offer, stored_bytes
from gatewright.accel.worker.relay import Partial, Timing
from gatewright.flows.progress import Monitor
from gatewright.flows.stages.training.exchange import Exchange, Pass
from gatewright.flows.stages.training.placement import Pace, best_loads, place
from gatewright.kernels.logistic.exact_sums import Sums
from gatewright.kernels.logistic.preparation import Sample
from gatewright.kernels.logistic.problem import Floats, Problem
from gatewright.storage.runs import WorkerRecord
from gatewright.storage.tables.dataset import Dataset

# Until it is measured, streaming a shard is taken to cost this many times computing it.
STREAMING_COST = 30
FIRST_REVIEW = 3
# Shards move only for a clear gain, because moving them costs a read.
WORTHWHILE_RATIO = 0.8
WORTHWHILE_SECONDS = 0.002
# A fit is taken to last as long again as it has, and at least this many passes.
FEWEST_PASSES_AHEAD = 20
# Deadlines allow for storage and devices this slow.
SLOWEST_VALUES_PER_SECOND = 1e6
SLOWEST_OPERATIONS_PER_SECOND = 1e8


@dataclass
class _Worker:
    offer: Offer
    shards: list[int]
    resident_load: float = 0.0
    streamed_load: float = 0.0
    resident_seconds: float | None = None
    """For a load of 1: the least seen since the last review. Likewise `streamed_seconds`."""
    streamed_seconds: float | None = None
    is_measured: bool = False
    busy_seconds: float = 0.0
    loading_seconds: float = 0.0


class Holders:
    def __init__(
        self,
        pool: Pool,
        dataset: Dataset,
        location: str | Dataset,
        problem: Problem,
        tilings: dict[str, str],
        monitor: Monitor,
    ) -> None:
        """`tilings` gains the tiles of each family of devices as the first of them joins."""
        self._pool, self._location, self._problem = pool, location, problem
        self._tilings, self._monitor = tilings, monitor
        self._records = dataset.manifest.shards
        self.shards = range(len(self._records))
        sizes = stored_bytes(dataset.manifest)
        largest = max(sizes)
        self._sizes = [size / largest for size in sizes]
        self._most_values = self._records[0].rows * problem.features
        if problem.sparse:  # A streamed shard also costs a look at every column.
            dense = self._records[0].rows * problem.sparse.dense_features
            nonzeros = max(shard.nonzeros for shard in self._records)
            self._most_values = dense + nonzeros + problem.features
        self._workers: dict[Member, _Worker] = {}
        self._placed_on: list[Member] = []
        self._samples: dict[int, Sample] = {}
        self._unsampled = set(self.shards)
        self._remarks: set[str] = set()
        self._passes = 0
        self._review_interval = self._next_review = FIRST_REVIEW

    @property
    def offers(self) -> list[Offer]:
        """Of every worker that has taken part."""
        return [worker.offer for worker in self._workers.values()]

    @property
    def takes_sample(self) -> bool:
        return any(member.device.takes_sample for member in self._placed_on)

    def load(self) -> list[Sample]:
        """Put the shards on the devices, and return their samples."""
        self._settle()
        return [self._samples.pop(index) for index in self.shards]

    def total(self, method: Pass, parameters: Floats, *given: object) -> tuple[Sums, bool]:
        """The sums of all shards, and whether they hold the loss."""
        if self._review():
            self._placed_on = []
        sums, _, timings = self._pass(method, parameters, *given)
        workers = [self._workers[member] for member in self._exchange.members]
        for worker, timing in zip(workers, timings, strict=True):
            _record(worker, timing)
        self._passes += 1
        assert sums is not None
        return sums, all(worker.offer.gives_loss for worker in workers)

    def ask_exactly(
        self, question: Callable[..., Any], models: Floats, shards: Sequence[int]
    ) -> list[Any]:
        """About these sparse shards in float64. The models take the route of any other pass."""
        answers = self._pass(GradientTask.exact_answers, models, question, shards).answers
        return [answers[index] for index in shards]

    def ask(
        self,
        method: Callable[..., dict[int, Any]],
        given: object,
        shards: Sequence[int] | None = None,
    ) -> list[Any]:
        """The answer of a task's method for each shard, or for these."""
        shards = self.shards if shards is None else shards
        answers: dict[int, Any] = {}
        while unanswered := set(shards) - answers.keys():
            self._settle()
            orders = {
                member: (given, sorted(unanswered.intersection(self._workers[member].shards)))
                for member in self._placed_on
            }
            for own in self._pool.call_each(method, orders, self._deadline()).values():
                answers.update(own)
        return [answers[index] for index in shards]

    def records(self) -> list[WorkerRecord]:
        return [
            WorkerRecord(
                name=member.name,
                host=member.device.host,
                device=member.device.description,
                kernel=worker.offer.configuration,
                rows=sum(self._records[index].rows for index in worker.shards),
                seconds=worker.busy_seconds,
                lost=member not in self._placed_on,
            )
            for member, worker in self._workers.items()
        ]

    def _pass(self, method: Pass, parameters: Floats, *given: object) -> Partial:
        while True:
            self._settle()
            if total := self._exchange.total(method, parameters, self._deadline(), *given):
                return total

    def _settle(self) -> None:
        """Return once every shard is held by exactly one live worker."""
        while (members := self._pool.members()) != self._placed_on:
            self._placed_on = []
            offers = self._offers(members)
            for member, offer in offers.items():
                self._workers.setdefault(member, _Worker(offer, offer.shards)).offer = offer
                if offer.remark is not None and offer.remark not in self._remarks:
                    self._remarks.add(offer.remark)
                    self._monitor.warn(offer.remark)
            if len(offers) == len(members) and self._place(members):
                self._placed_on = list(members)

    def _offers(self, members: list[Member]) -> dict[Member, Offer]:
        """Like devices must use the same tiles, or the sums would depend on who holds a shard."""
        told = dict(self._tilings)
        orders = dict.fromkeys(members, (self._location, told))
        offers = self._pool.call_each(GradientTask.offer, orders)
        tilings = {member: offer.tiling for member, offer in offers.items() if offer.tiling}
        for tiling in sorted(tilings.values(), key=lambda tiling: (tiling.is_default, tiling.name)):
            self._tilings.setdefault(tiling.family, tiling.name)
        for member, (family, name, _) in tilings.items():
            if name != self._tilings[family]:
                if family not in told:
                    return self._offers(members)
                self._monitor.warn(
                    f"{member.device.description} cannot use this run's tiles ({told[family]}), "
                    "so the model's last bits may differ from an undisturbed run's."
                )
        return offers

    def _place(self, members: list[Member]) -> bool:
        for member, worker in self._workers.items():
            if member not in members:
                worker.shards = []
        placed = {member: self._workers[member].shards for member in members}
        held = sorted(shard for shards in placed.values() for shard in shards)
        # What an earlier fit left in place stays there until a review says otherwise.
        if self._passes or held != list(self.shards):
            placed = self._best_placement(self._paces(members))
        for member, shards in placed.items():
            self._workers[member].shards = shards
        unsampled = frozenset(self._unsampled)
        orders = {member: (shards, unsampled) for member, shards in placed.items()}
        holdings = self._pool.call_each(GradientTask.hold, orders, self._deadline())
        for member, (samples, seconds, streamed, _) in holdings.items():
            worker = self._workers[member]
            worker.loading_seconds, worker.streamed_load = seconds, self._load(streamed)
            worker.resident_load = self._load(set(worker.shards).difference(streamed))
            self._samples.update(samples)
            self._unsampled -= samples.keys()
        self._next_review = self._passes + self._review_interval
        if len(holdings) < len(members):
            return False
        touched = {member: own.touched for member, own in holdings.items() if placed[member]}
        self._exchange = Exchange(self._pool, self._problem, touched, self._monitor)
        return True

    def _best_placement(self, paces: dict[Member, Pace]) -> dict[Member, list[int]]:
        current = {member: self._workers[member].shards for member in paces}
        return place(best_loads(paces, self._sizes), self._sizes, current)

    def _load(self, shards: Iterable[int]) -> float:
        return sum(self._sizes[index] for index in shards)

    def _review(self) -> bool:
        """Now and then, ever more rarely: would another placement be clearly faster?"""
        if self._passes < self._next_review or len(self._placed_on) < 2:
            return False
        self._review_interval *= 2
        self._next_review = self._passes + self._review_interval
        paces = self._paces(self._placed_on)
        for worker in self._workers.values():
            worker.is_measured = False
        placed = self._best_placement(paces)
        best = max(pace.seconds(self._load(placed[own])) for own, pace in paces.items())
        now = max(
            pace.seconds(self._load(self._workers[own].shards)) for own, pace in paces.items()
        )
        loading = max(worker.loading_seconds for worker in self._workers.values())
        repays = (now - best) * max(self._passes, FEWEST_PASSES_AHEAD) > loading
        return repays and best < WORTHWHILE_RATIO * now - WORTHWHILE_SECONDS

    def _paces(self, members: list[Member]) -> dict[Member, Pace]:
        """A worker that has not been timed is taken to be like the others."""
        workers = {member: self._workers[member] for member in members}
        timed = [w.resident_seconds for w in workers.values() if w.resident_seconds is not None]
        usual = statistics.median(timed) if timed else 1e-3
        paces = {}
        for member, worker in workers.items():
            resident = worker.resident_seconds or usual
            streamed = worker.streamed_seconds or STREAMING_COST * resident
            paces[member] = Pace(resident, max(streamed, resident), worker.offer.capacity)
        return paces

    def _deadline(self) -> float:
        values = self._most_values * max(len(worker.shards) for worker in self._workers.values())
        operations = values * self._problem.outputs
        seconds = values / SLOWEST_VALUES_PER_SECOND + operations / SLOWEST_OPERATIONS_PER_SECOND
        return self._pool.deadline + seconds


def _record(worker: _Worker, timing: Timing) -> None:
    worker.busy_seconds += timing.resident_seconds + timing.streamed_seconds

    def least(known: float | None, seconds: float) -> float:
        return min(known, seconds) if known is not None and worker.is_measured else seconds

    if worker.resident_load:
        each = timing.resident_seconds / worker.resident_load
        worker.resident_seconds = least(worker.resident_seconds, each)
    if worker.streamed_load:
        each = timing.streamed_seconds / worker.streamed_load
        worker.streamed_seconds = least(worker.streamed_seconds, each)
    worker.is_measured = True
