"""Tile sizes for `gradient_cpu.cl`."""

import math

import numpy as np

from gatewright.kernels.logistic.plan import KernelPlan, round_up
from gatewright.kernels.logistic.problem import Problem
from gatewright.kernels.target import Target

LANES = 16
CACHE_LINE = 64
BLOCK_ROWS = 512
MAX_TILE_ROWS = 64
# This tile and the next should fit the smallest level-2 cache in common use.
TILE_BYTES = 256 << 10


def cpu_plan(problem: Problem, target: Target) -> KernelPlan:
    padded_features = round_up(problem.features, LANES)
    vectors = padded_features // LANES
    row_bytes = padded_features * np.dtype(problem.row_type).itemsize
    tile_rows = min(max(TILE_BYTES // row_bytes // LANES, 1) * LANES, MAX_TILE_ROWS)

    # 24 of AVX-512's 32 registers accumulate; a narrower machine needs 12 of its 16 for 6 vectors.
    most_classes, row_group = (6, 4) if target.vector_floats >= LANES else (3, 2)
    groups = math.ceil(problem.outputs / most_classes)
    class_group = math.ceil(problem.outputs / groups)
    narrow_groups = groups * class_group - problem.outputs
    # With few outputs, wider strips keep enough independent sums in flight.
    strip = row_group * (2 if 2 * class_group <= most_classes else 1)

    inner_steps = groups * (vectors / row_group + math.ceil(vectors / strip))
    lines_per_step = row_bytes / CACHE_LINE / inner_steps
    prefetch_period = 2 ** max(0, math.floor(-math.log2(lines_per_step)))
    prefetch_bytes = CACHE_LINE * math.ceil(lines_per_step) if target.clang_builtins else 0

    return KernelPlan(
        problem=problem,
        source="logistic/gradient_cpu.cl",
        tiles={
            "TILE_ROWS": tile_rows,
            "CLASS_GROUP": class_group,
            "WIDE_OUTPUTS": (groups - narrow_groups) * class_group,
            "ROW_GROUP": row_group,
            "STRIP": strip,
            "PREFETCH_BYTES": prefetch_bytes,
            "PREFETCH_PERIOD": prefetch_period,
        },
        padded_features=padded_features,
        row_multiple=LANES,
        block_rows=BLOCK_ROWS,
        scratch_floats=problem.outputs * (padded_features + LANES + tile_rows),
    )
