"""A worker's part in training: keep shards on its device, and sum their gradients."""

import functools
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt
import psutil

from gatewright.accel.engines import FoldEngine, GradientEngine, Tiling
from gatewright.accel.worker.binding import BoundDevice
from gatewright.accel.worker.columns_task import is_large
from gatewright.accel.worker.relay import Branch, Partial, Relay, Timing
from gatewright.kernels.logistic.exact_sums import Sums
from gatewright.kernels.logistic.folds import with_folds
from gatewright.kernels.logistic.preparation import Preparation, Prepared, Sample
from gatewright.kernels.logistic.problem import Floats, Problem, Rows
from gatewright.kernels.logistic.sparse_surveys import of_shard
from gatewright.kernels.logistic.speculation import MomentumStep
from gatewright.kernels.logistic.surveys import Answer, StoredShard
from gatewright.kernels.logistic.touched import Touched, mark_touched
from gatewright.storage.errors import GatewrightError, InputError
from gatewright.storage.host import CPU_COUNT
from gatewright.storage.tables.dataset import Dataset, Shard
from gatewright.storage.tables.in_memory import MemoryDataset
from gatewright.storage.tables.manifest import Manifest
from gatewright.storage.wording import setting

# Shards are also kept as they are stored, for surveys and the evaluation, if the task will see
# another fit or the dataset is this small. They get a share of the host's free memory.
SMALL_DATASET_BYTES = 1 << 24
SHARE_OF_FREE_MEMORY = 0.25
LABEL_AND_WEIGHT_BYTES, INDEX_BYTES = 12, 4


class FoldRule(Protocol):
    def of_shard(self, dataset: Dataset, index: int) -> npt.NDArray[np.int8]:
        """Each row's fold, or -1 for a row that is never held out."""


class Offer(NamedTuple):
    """What a worker can do for this job."""

    capacity: float
    """How many of the largest shard fit its device; it streams any more."""
    gives_loss: bool
    configuration: str
    tiling: Tiling | None
    """None for a device that has no tiles to choose."""
    shards: list[int]
    """Those that it holds already."""
    caps_losses: bool
    """Whether its held-out losses are final."""
    row_bits: int
    remark: str | None


class Holding(NamedTuple):
    samples: dict[int, Sample]
    loading_seconds: float
    """The longest that loading has taken."""
    streamed: list[int]
    touched: Touched
    """The columns of the parameters that it takes, and of the sums that it gives."""


def stored_bytes(manifest: Manifest) -> list[int]:
    """What each shard takes once it is read. A short last shard of dense rows counts as full."""
    value = np.dtype(manifest.dtype).itemsize
    if not manifest.is_sparse:
        row = manifest.features * value + LABEL_AND_WEIGHT_BYTES
        return [manifest.shards[0].rows * row] * len(manifest.shards)
    row = len(manifest.dense_features) * value + LABEL_AND_WEIGHT_BYTES + INDEX_BYTES
    return [shard.rows * row + shard.nonzeros * (value + INDEX_BYTES) for shard in manifest.shards]


class GradientTask:
    def __init__(
        self,
        device: BoundDevice,
        location: str | Dataset,
        fingerprint: str,
        problem: Problem,
        preparation: Preparation,
        tilings: Mapping[str, str],
        memory_limit: int | None,
        is_kept: bool,
        folds: FoldRule | None = None,
    ) -> None:
        """`folds` are those of a problem that has any. A dataset that lies in this process's
        memory is its own `location`."""
        self._folds = folds
        self._device = device
        self._dataset = _open_shared(location, fingerprint)
        self._preparation = preparation
        self._memory_limit = memory_limit
        self._records = self._dataset.manifest.shards
        self._stored_bytes = stored_bytes(self._dataset.manifest)
        self._is_small = sum(self._stored_bytes) <= SMALL_DATASET_BYTES
        self._is_large = not problem.sparse and is_large(
            self._dataset.manifest.rows, problem.features
        )
        self._keeps_samples = is_kept or self._is_small
        self._stored: dict[int, Shard | None] = {}
        """The shards that there is room for; None until they are kept."""
        self._samples: dict[int, Sample] = {}
        self._loading_seconds = 0.0
        self._relay: Relay | None = None
        self._touched = Touched.all(problem.features + 1)
        self._marks = np.zeros(0, bool)
        self._marked: set[int] = set()
        """The shards whose columns are True in `_marks`."""
        self._open_engine(problem, tilings)

    def _open_engine(self, problem: Problem, tilings: Mapping[str, str]) -> None:
        device = self._device
        self._resident: dict[frozenset[int], list[Any]] = {}
        self._streamed: list[int] = []
        accelerator = device.accelerator
        self._engine: GradientEngine | FoldEngine
        if problem.folds:
            self._engine = engine = accelerator.open_folds(problem, tilings)
            self._single_sums, self._caps_losses = engine.single_sums, engine.caps_losses
        else:
            self._engine = accelerator.open_gradient(problem, tilings)
            self._single_sums, self._caps_losses = self._engine.sums, False
        size, records = self._engine.resident_bytes, self._records
        if problem.sparse:
            self._shard_bytes = [size(shard.rows, shard.nonzeros) for shard in records]
        else:
            self._shard_bytes = [size(records[0].rows)] * len(records)
        budget = min(device.memory_bytes, self._memory_limit or math.inf)
        self._model_bytes = model = self._engine.model_bytes(budget)
        if (largest := max(self._shard_bytes)) + model > budget:
            beside = f" beside the model's {model:,}" if model else ""
            fewer = f", or shard with fewer {setting('shard_rows')}" if model < budget else ""
            raise InputError(
                f"One shard takes {largest:,} bytes{beside} on {device.device}, and the budget "
                f"is {budget:,}. Raise {setting('device_memory')}{fewer}."
            )

    def offer(self, location: str | Dataset, tilings: Mapping[str, str]) -> Offer:
        """`tilings` are those that the job has agreed on, for each family of devices."""
        if location != str(self._dataset.location):  # Each job has a folder of its own.
            self._dataset = _open_shared(location, self._dataset.fingerprint)
        if (own := self._engine.tiling) and tilings.get(own.family, own.name) != own.name:
            self._open_engine(self._engine.problem, tilings)
        engine = self._engine
        held = sorted(self._held())
        capacity = self._free_bytes() / max(self._shard_bytes)
        capacity = capacity if engine.problem.sparse else math.floor(capacity)
        kernel = engine.gives_loss, engine.configuration, engine.tiling
        return Offer(capacity, *kernel, held, self._caps_losses, engine.row_bits, engine.remark)

    def hold(self, shards: Sequence[int], to_sample: frozenset[int]) -> Holding:
        """Take on exactly these shards, keeping what is already loaded where possible."""
        started, wanted = time.perf_counter(), set(shards)
        self.link(None)
        loading, to_sample = self._make_room(wanted), to_sample & wanted
        copies = self._device_copies()
        samples = {index: sample for index, sample in self._samples.items() if index in wanted}
        problem, unsampled = self._engine.problem, to_sample - samples.keys()
        is_partial = problem.sparse is not None and len(wanted) < len(self._records)
        if is_partial and not (self._marked and self._marked <= wanted):
            self._marks, self._marked = np.arange(problem.features + 1) == problem.features, set()
        unmarked = wanted - self._marked if is_partial else set()

        def examined(index: int) -> Rows:
            shard = self._prepare(index, copy=copies.pop(index, None))
            if index in unsampled:
                samples[index] = self._preparation.sample(shard, seed=index)
            if index in unmarked:
                mark_touched(self._marks, shard.rows.values)
                self._marked.add(index)
            return shard.rows

        if loading:
            counts = [self._records[index].rows for index in loading]
            # Threads that only handle labels would spend longer handing over the GIL.
            rows = (map if self._view(loading[0]) else self._each)(examined, loading)
            self._resident[frozenset(loading)] = self._engine.load(counts, rows)
        for _ in self._each(examined, sorted((unsampled | unmarked).difference(loading))):
            pass
        self._touched = Touched.of(self._marks) if is_partial else Touched.all(problem.features + 1)
        self._samples = samples if self._keeps_samples else {}
        self._loading_seconds = max(self._loading_seconds, time.perf_counter() - started)
        asked = {index: samples[index] for index in to_sample}
        return Holding(asked, self._loading_seconds, self._streamed, self._touched)

    def sums(
        self, parameters: Floats, touched: Touched | None = None, step: MomentumStep | None = None
    ) -> Partial:
        """Of one model, on all rows. `touched` are the parameters' columns, if not its own.

        The only worker of a job may be told the `step` that will follow.
        """
        if step is None or self._streamed or self._engine.problem.folds:
            return self._pass(self._single_sums, parameters, touched)
        return self._pass(
            functools.partial(self._engine.speculative_sums, step), parameters, touched
        )

    def fold_sums(self, parameters: Floats, touched: Touched | None = None) -> Partial:
        return self._pass(self._engine.sums, parameters, touched)

    def curvature_sums(self, parameters: Floats, touched: Touched | None = None) -> Partial:
        return self._pass(self._engine.curvature_sums, parameters, touched)

    def exact_answers(
        self,
        models: Floats,
        touched: Touched | None,
        question: Callable[..., object],
        shards: Sequence[int],
    ) -> Partial:
        """For those of the sparse shards that it holds. `question` takes each of the models, which
        lie one below the other, and then a shard's rows in float64."""
        shape = self._engine.problem.single.shape
        given = (touched or self._touched).widened(models).reshape(-1, *shape)
        of_rows = functools.partial(question, *given)
        of_stored = functools.partial(of_shard, self._preparation, of_rows)
        return Partial(None, self.survey(of_stored, sorted(self._held().intersection(shards))), [])

    def link(self, branches: Sequence[Branch] | None) -> None:
        """Take a place in a tree, or with None leave it."""
        if self._relay:
            self._relay.cut()
        reach = self._device.reach
        self._relay = None if branches is None else Relay(reach, self._touched, branches)

    def relayed(self, method: str, *given: Any) -> "Future[Partial | None] | None":
        """A pass over its own shards and those of its branches."""
        if self._relay is None:
            return None
        return self._relay.spread(getattr(self, method), method, *given)

    def survey(
        self, question: Callable[[StoredShard], Answer], shards: Sequence[int]
    ) -> dict[int, Answer]:
        def answer(index: int) -> Answer:
            return question(self._shard(index, keep=True))

        return dict(zip(shards, self._each(answer, shards), strict=True))

    def survey_prepared(
        self, question: Callable[[Rows], Answer], shards: Sequence[int]
    ) -> dict[int, Answer]:
        """About shards as the device has them."""
        return {index: question(self._prepare(index, on_host=True).rows) for index in shards}

    def close(self) -> None:
        self.link(None)

    def _pass(
        self,
        add_up: Callable[[list[Any], Floats], Sums],
        parameters: Floats,
        touched: Touched | None,
    ) -> Partial:
        touched = touched or self._touched
        parameters = touched.widened(parameters)
        started = time.perf_counter()
        handles = [handle for group in self._resident.values() for handle in group]
        sums = add_up(handles, parameters)
        between = time.perf_counter()
        for shard in self._each(self._prepare, self._streamed):
            sums += add_up(self._load(shard.rows), parameters)
        timing = Timing(between - started + self._engine.head_start, time.perf_counter() - between)
        return Partial(touched.narrowed_sums(sums, len(parameters)), {}, [timing])

    def _make_room(self, wanted: set[int]) -> list[int]:
        """Drop what may not stay, and choose what is streamed. Returns what is to be loaded."""

        def size(shards: Iterable[int]) -> int:
            return sum(self._shard_bytes[index] for index in shards)

        free = self._free_bytes()
        # Streaming needs the room of one shard.
        used = 0 if size(wanted) <= free else max(self._shard_bytes[index] for index in wanted)
        missing, loading, self._streamed = set(wanted), [], []
        for group in list(self._resident):
            if group <= wanted and used + size(group) <= free:
                missing, used = missing - group, used + size(group)
            else:
                del self._resident[group]
        for index in sorted(missing):
            if used + self._shard_bytes[index] <= free:
                loading.append(index)
                used += self._shard_bytes[index]
            else:
                self._streamed.append(index)
        copies = self._reserve(sorted(wanted), free - used)
        self._device.hold(self, self._model_bytes + used + copies)
        return loading

    def _reserve(self, shards: list[int], spare: float) -> int:
        """Stored copies take only what the device's budget has left, so they cause no streaming.

        A sparse fit may survey its rows many times, and keeps them from the first.
        """
        earlier, self._stored = self._stored, {}
        is_view = isinstance(self._dataset, MemoryDataset)  # Its owner may change it afterwards.
        if is_view or not (self._keeps_samples or self._engine.problem.sparse):
            return 0
        host = psutil.virtual_memory().available * self._device.cores / CPU_COUNT
        if limit := self._device.host_limit:
            host = min(host, max(0, limit - psutil.Process().memory_info().rss))
        held = sum(self._stored_bytes[index] for index in earlier)
        spare, taken = min(spare, held + SHARE_OF_FREE_MEMORY * host), 0
        for index in shards:
            if taken + self._stored_bytes[index] <= spare:
                self._stored[index] = earlier.get(index)
                taken += self._stored_bytes[index]
        return taken

    def _device_copies(self) -> dict[int, object]:
        """Those that measuring left on the device, if they fit beside the loaded rows."""
        if not isinstance(self._dataset, MemoryDataset):
            return {}
        copies = self._dataset.take_device_copies()
        size = sum(self._stored_bytes[index] for index in copies)
        return copies if copies and size + self._device.held[self] <= self._free_bytes() else {}

    def _view(self, index: int) -> Shard | None:
        """The shard where it lies in memory, if only the device will go over all of its rows."""
        if not (isinstance(self._dataset, MemoryDataset) and self._device_scales):
            return None
        return None if self._preparation.reads_all_rows else self._dataset.view(index)

    @property
    def _device_scales(self) -> bool:
        return self._is_large and self._engine.scales_rows

    def _held(self) -> set[int]:
        return set(self._streamed).union(*self._resident)

    def _free_bytes(self) -> int:
        """For shards."""
        return max(0, self._device.free_bytes(self, self._memory_limit) - self._model_bytes)

    def _each(self, work: Callable[[int], Answer], shards: Sequence[int]) -> Iterator[Answer]:
        """In order. While one result is in use, each of the worker's cores works on a later one."""
        if self._is_small or len(shards) < 2:
            yield from map(work, shards)
            return
        with ThreadPoolExecutor(self._device.cores) as threads:
            coming: deque[Future[Answer]] = deque()
            for index in shards:
                coming.append(threads.submit(work, index))
                if len(coming) > self._device.cores:
                    yield coming.popleft().result()
            while coming:
                yield coming.popleft().result()

    def _load(self, rows: Rows) -> list[Any]:
        return self._engine.load([len(rows.labels)], [rows])

    def _prepare(self, index: int, *, on_host: bool = False, copy: object = None) -> Prepared:
        view, device_scales = self._view(index), self._device_scales and not on_host
        stored = view if view and device_scales else self._shard(index, keep=self._keeps_samples)
        shard = self._preparation.prepare(*stored, device_scales=device_scales, copy=copy)
        if self._folds is None:
            return shard
        labels = with_folds(shard.rows.labels, self._folds.of_shard(self._dataset, index))
        return shard._replace(rows=shard.rows._replace(labels=labels))

    def _shard(self, index: int, *, keep: bool) -> Shard:
        shard = self._stored.get(index) or self._dataset.read_shard(index)
        if keep and index in self._stored:
            self._stored[index] = shard
        return shard


def _open_shared(location: str | Dataset, fingerprint: str) -> Dataset:
    """The dataset, if this worker sees the one that the driver sees."""
    if isinstance(location, Dataset):
        return location
    remedy = "Keep datasets and runs on a path or URL that every node shares."
    try:
        dataset = Dataset.open(location)
    except GatewrightError as error:
        cause = error.message.split(". ")[0]
        raise InputError(f"it cannot see the data: {cause}. {remedy}") from error
    if dataset.fingerprint != fingerprint:
        raise InputError(f"it sees other data at {location}. {remedy}")
    return dataset
