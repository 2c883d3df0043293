"""Shards packed into device buffers, so that one launch covers many of them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import numpy.typing as npt
import pyopencl as cl

from gatewright.accel.backends.opencl.runtime import Runtime
from gatewright.accel.backends.opencl.stored_rows import StoredRows
from gatewright.kernels.logistic.gpu_tiles import STEP
from gatewright.kernels.logistic.plan import KernelPlan, round_up
from gatewright.kernels.logistic.problem import Rows
from gatewright.kernels.logistic.scaling import UnscaledRows
from gatewright.storage.errors import DeviceError
from gatewright.storage.wording import setting

# Kernels count rows in 32 bits.
MAX_PACK_ROWS = 1 << 30
SPLIT_ITEMS = 128


@dataclass(frozen=True)
class Pack:
    """Consecutive shards, each padded with zero rows of weight 0."""

    values: cl.Buffer
    """[rows][padded features]"""
    labels: cl.Buffer
    weights: cl.Buffer
    blocks: cl.Buffer
    """The first row and row count of each block. A block never spans two shards."""
    block_edges: npt.NDArray[np.int32]
    """On the host: every block's first row, then the end of the last."""

    @property
    def block_count(self) -> int:
        return len(self.block_edges) - 1

    @property
    def arguments(self) -> tuple[cl.Buffer | np.int32, ...]:
        """Those with which a one-pass kernel's begin."""
        return self.values, self.labels, self.weights, self.blocks, np.int32(self.block_count)


def row_bytes(plan: KernelPlan) -> int:
    return plan.padded_features * np.dtype(plan.problem.row_type).itemsize


def packed_bytes(plan: KernelPlan, rows: int) -> int:
    return round_up(rows, plan.row_multiple) * (row_bytes(plan) + 8)


def load_packs(
    runtime: Runtime,
    plan: KernelPlan,
    row_counts: Sequence[int],
    shards: Iterable[Rows],
    scaler: StoredRows,
) -> list[Pack]:
    """Upload shards into as few packs as the device's largest buffer allows."""
    limit = min(runtime.max_buffer_bytes // row_bytes(plan), MAX_PACK_ROWS)
    groups: list[list[int]] = []
    room = 0
    for count in row_counts:
        padded = round_up(count, plan.row_multiple)
        if padded > limit:
            raise DeviceError(
                f"A shard of {count:,} rows does not fit a buffer of {runtime.device}. "
                f"Shard the data again with {setting('shard_rows', limit // 2)}."
            )
        if padded > room:
            groups.append([])
            room = limit
        groups[-1].append(padded)
        room -= padded
    remaining = iter(shards)
    return [_load_pack(runtime, plan, group, remaining, scaler) for group in groups]


def _load_pack(
    runtime: Runtime,
    plan: KernelPlan,
    padded_counts: list[int],
    shards: Iterator[Rows],
    scaler: StoredRows,
) -> Pack:
    total = sum(padded_counts)
    values = runtime.allocate_lasting(total * row_bytes(plan))
    labels = np.zeros(total, np.int32)
    weights = np.zeros(total, np.float32)
    firsts = []
    start = 0
    for padded in padded_counts:
        shard = next(shards)
        rows, features = shard.values.shape
        shape, given = (padded, plan.padded_features), cast(Any, shard.values)
        if isinstance(given, UnscaledRows):
            scaler.standardise(given, values, start, shape)
        else:
            if given.shape != shape:
                given = np.zeros(shape, given.dtype)
                given[:rows, :features] = shard.values
            runtime.write(values, given, start * row_bytes(plan))
        labels[start : start + rows] = shard.labels
        weights[start : start + rows] = 1 if shard.weights is None else shard.weights
        firsts.append(np.arange(start, start + padded, plan.block_rows, dtype=np.int32))
        start += padded
    if plan.half_pairs and plan.problem.row_type == "float32":
        steps = total * plan.padded_features // STEP
        split = runtime.shared_kernel(plan.program_text(), "split_values")
        runtime.launch(
            split, (round_up(steps, SPLIT_ITEMS),), (SPLIT_ITEMS,), values, np.int64(steps)
        )
    edges = np.concatenate([*firsts, [np.int32(total)]], dtype=np.int32)
    table = runtime.upload(np.column_stack([edges[:-1], np.diff(edges)]))
    return Pack(values, runtime.upload(labels), runtime.upload(weights), table, edges)
