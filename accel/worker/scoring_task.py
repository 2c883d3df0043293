"""A worker's part in evaluation and prediction."""

from typing import Any

import numpy.typing as npt

from gatewright.accel.gradient.scoring import Scorer
from gatewright.accel.worker.binding import BoundDevice
from gatewright.accel.worker.datasets import open_shared_dataset
from gatewright.kernels.logistic.problem import Floats, Link
from gatewright.kernels.logistic.tally import Tally


class ScoringTask:
    def __init__(
        self, device: BoundDevice, parameters: Floats, link: Link, dataset: tuple[str, str] | None
    ) -> None:
        self._scorer = Scorer(parameters, device.device, device.runtime)
        self._link = link
        self._dataset = None if dataset is None else open_shared_dataset(*dataset)

    def uses_device(self) -> bool:
        """False if the scores come from NumPy on the worker's host."""
        return self._scorer.runtime is not None

    def scores(self, rows: npt.NDArray[Any]) -> Floats:
        return self._scorer.scores(rows)

    def tally_shard(self, index: int) -> Tally:
        assert self._dataset is not None
        shard = self._dataset.read_shard(index)
        return Tally.of(self.scores(shard.rows), shard.labels, self._link)
