"""Stream rows through the workers, in order, and keep count of how the model does."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from gatewright.accel.worker.scoring_task import ScoringTask
from gatewright.flows.cluster.connection import Cluster
from gatewright.flows.cluster.pool import Pool
from gatewright.flows.monitor import Monitor
from gatewright.kernels.logistic.problem import Floats
from gatewright.kernels.logistic.tally import Tally
from gatewright.storage.linear_model import LinearModel
from gatewright.storage.tables.batches import NO_LABEL, UNSEEN_CLASS, Batch
from gatewright.storage.tables.dataset import Dataset

# Rows and scores of one batch, so that neither wide rows nor many classes make it large.
BATCH_VALUES = 1 << 22
NAMED_CLASSES = 5


def batch_rows(model: LinearModel) -> int:
    return max(1, BATCH_VALUES // sum(model.coef.shape))


def scoring_pool(
    cluster: Cluster, monitor: Monitor, model: LinearModel, dataset: Dataset | None = None
) -> Pool:
    shared = None if dataset is None else (str(dataset.location), dataset.fingerprint)
    return Pool(cluster, monitor, ScoringTask, model.stored_unit_parameters(), model.link, shared)


def tally_dataset(pool: Pool, dataset: Dataset, monitor: Monitor) -> Tally:
    """The workers read the training data themselves; only counts come back."""
    tally = Tally()
    for part in pool.map("tally_shard", range(dataset.shard_count)):
        tally.add(part)
        monitor.progress(tally.confusion.total(), dataset.manifest.rows)
    return tally


class Scoring:
    """One pass over one source. `tally` and `rows` grow as the batches go by."""

    def __init__(self, pool: Pool, model: LinearModel, monitor: Monitor) -> None:
        self.tally = Tally()
        self.rows = 0
        self._pool = pool
        self._model = model
        self._monitor = monitor
        self._unseen: Counter[Any] = Counter()
        self._unusual: Counter[str] = Counter()

    def scores(self, batches: Iterable[Batch]) -> Iterator[Floats]:
        """The scores of each batch. A row that was dropped for a missing cell has NaN."""
        waiting: deque[Batch] = deque()

        def sending() -> Iterator[npt.NDArray[Any]]:
            for batch in batches:
                waiting.append(batch)
                yield batch.rows

        for scores in self._pool.map("scores", sending()):
            batch = waiting.popleft()
            kept = np.ones(len(scores), bool) if batch.dropped is None else ~batch.dropped
            self._count(batch, kept, scores)
            self._monitor.progress(self.rows, None)
            yield np.where(kept[:, None], scores, np.nan)
        self._warn()

    def _count(self, batch: Batch, kept: npt.NDArray[np.bool_], scores: Floats) -> None:
        self.rows += len(scores)
        self._unusual["got no prediction, because of a missing cell"] += int((~kept).sum())
        if batch.filled is not None:
            filled = int(batch.filled.sum())
            self._unusual["had a missing cell or a new level; means stood in"] += filled
        if batch.class_indices is None or batch.labels is None:
            return
        has_label = batch.class_indices != NO_LABEL
        self._unusual["had no label, so the metrics leave them out"] += int((~has_label).sum())
        judged = kept & has_label
        self._unseen.update(batch.labels[judged & (batch.class_indices == UNSEEN_CLASS)].tolist())
        self.tally.add(Tally.of(scores[judged], batch.class_indices[judged], self._model.link))

    def _warn(self) -> None:
        for what, rows in (+self._unusual).items():
            self._monitor.warn(f"{rows:,} of {self.rows:,} rows {what}.")
        if self._unseen:
            names = [repr(label) for label, _ in self._unseen.most_common(NAMED_CLASSES)]
            more = " and others" if len(self._unseen) > NAMED_CLASSES else ""
            self._monitor.warn(
                f"{self._unseen.total():,} of {self.rows:,} rows have a class that was not in "
                f"the training data ({', '.join(names)}{more}). They count as wrong."
            )
