"""The preconditioner's arithmetic on one worker's GPU, where the host's would outlast the passes.

The driver keeps what everything there follows from. So another worker can take over at any call,
and a GPU of the same kind gives the same bits.
"""

import itertools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from gatewright.accel.cluster.connection import Cluster
from gatewright.accel.cluster.pool import Member, Pool
from gatewright.accel.worker.sample_task import SampleTask
from gatewright.flows.progress import Monitor
from gatewright.kernels.logistic.sample_products import (
    GramInverses,
    Matrices,
    SampleProducts,
    Singles,
)


@contextmanager
def open_sample_holder(cluster: Cluster, values: Singles) -> Iterator["SampleHolder"]:
    # The shards' pool reports the same workers' losses.
    with cluster.pool(SampleTask, listener=Monitor()) as pool:
        yield SampleHolder(pool, values, cluster.is_in_process)


class SampleHolder(SampleProducts):
    def __init__(self, pool: Pool, values: Singles, is_in_process: bool) -> None:
        super().__init__(values)
        self.is_in_process = is_in_process
        self._pool, self._numbers = pool, itertools.count()
        self._member: Member | None = None

    def scores(self, parameters: Singles) -> Singles:
        scores: Singles = self.call(SampleTask.scores, parameters)
        return scores

    def column_sums(self, weights: Singles, is_squared: bool) -> Singles:
        sums: Singles = self.call(SampleTask.column_sums, weights, is_squared)
        return sums

    def inverses(self, matrices: Matrices) -> GramInverses:
        return _HeldInverses(self, next(self._numbers), matrices)

    def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        pool = self._pool
        while True:
            if self._member is None or self._member.lost:
                self._member = None
                best = max(pool.members(), key=lambda member: member.device.takes_sample)
                if not pool.call_each(SampleTask.load, {best: (self.values,)}):
                    continue
                self._member = best
            for answer in pool.call_each(method, {self._member: arguments}).values():
                return answer


class _HeldInverses(GramInverses):
    def __init__(self, holder: SampleHolder, number: int, matrices: Matrices) -> None:
        self._holder, self._number, self._matrices = holder, number, matrices
        # The task decides how long they stay on the device.
        self._local: Callable[[], GramInverses | None] = lambda: None

    def times(self, rows: Singles) -> Singles:
        holder, local = self._holder, self.local
        solved = local.recalled(rows) if local else None
        if solved is None:
            solved = holder.call(SampleTask.solve, self._number, rows)
        if solved is None:
            solved = holder.call(SampleTask.solve, self._number, rows, self._matrices)
            if holder.is_in_process:
                self._local = weakref.ref(holder.call(SampleTask.inverses, self._number))
        return solved

    @property
    def local(self) -> GramInverses | None:
        return self._local()
