"""How the kernels for sparse rows are to be built, fed and launched.

A plan's `padded_features` are those of the dense part. No program depends on the width of the
sparse part or on its number of values.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from gatewright.kernels.logistic import cpu_tiles
from gatewright.kernels.logistic.gpu_tiles import ASSUMED_GROUP_ITEMS, ASSUMED_LOCAL_BYTES
from gatewright.kernels.logistic.plan import KernelPlan, round_up
from gatewright.kernels.logistic.problem import Problem
from gatewright.kernels.target import Target

Method = Literal["scatter", "atomics", "transposed"]

ROW_MULTIPLE = FEATURE_MULTIPLE = 16
BLOCK_ROWS = 128
# Arrays of values go on for this many, so that kernels may look ahead.
SPARE_VALUES = 64
# The most residuals that are stored at once. A CPU's should stay in its last cache.
CPU_SPAN_FLOATS, GPU_SPAN_FLOATS = 1 << 21, 1 << 24
# With more outputs, a term's conversion and its addition cost more than sorting the values does.
MOST_OUTPUTS_UNSORTED = 8
# Past this, a table for each core would take too much memory and too long to total.
MOST_SCATTER_BYTES = 256 << 20
MOST_VECTOR_OUTPUTS = MOST_HELD = 8
CPU_TILE_ROWS = (16, 32, 64)
WARP, TEAMS = 32, (4, 8, 16, 32)
GROUP_ITEMS, PIECE_VALUES, DENSE_ROWS = 128, 256, 4
# By Zipf's law, a work-group meets later columns less than once.
MOST_HOT_COLUMNS, MOST_HOT_BYTES = 256, 16 << 10


class SparseTiles(NamedTuple):
    method: Method
    size: int
    """A CPU's rows in a tile, or a GPU's work-items in a team."""


@dataclass(frozen=True, kw_only=True)
class SparsePlan(KernelPlan):
    choice: SparseTiles
    target: Target
    span_rows: int
    """The most that are launched at once. A longer shard is cut up."""

    @property
    def is_transposed(self) -> bool:
        return self.choice.method == "transposed"

    @property
    def record_bytes(self) -> int:
        return 8 * self.tiles["WIDTH"] + 4 * self.tiles["COEFFICIENT_FLOATS"]

    def for_problem(self, problem: Problem) -> "SparsePlan":
        """The same choice, which takes the same spans."""
        return _plan(problem, self.target, self.choice)


def sparse_plans(problem: Problem, target: Target) -> Iterator[SparsePlan]:
    """The rule's plan, and then the others. They are the same set for any width."""
    methods: tuple[Method, ...] = ("scatter", "transposed")
    sizes: tuple[int, ...] = CPU_TILE_ROWS
    if target.is_gpu:
        methods, sizes = ("atomics",), TEAMS
    others = itertools.starmap(SparseTiles, itertools.product(methods, sizes))
    for choice in (_usual_tiles(problem, target), *others):
        yield _plan(problem, target, choice)


def _plan(problem: Problem, target: Target, choice: SparseTiles) -> SparsePlan:
    return (_gpu_plan if target.is_gpu else _cpu_plan)(problem, target, choice)


def _usual_tiles(problem: Problem, target: Target) -> SparseTiles:
    assert problem.sparse is not None
    if target.is_gpu:
        # Each work-item should have a few values, so that their loads overlap.
        wanted = problem.sparse.row_nonzeros / 4 * _output_lanes(problem, target)
        team = next((team for team in TEAMS if team >= wanted), WARP)
        return SparseTiles("atomics", team)
    width = math.prod(_cpu_vectors(problem))
    has_few = problem.outputs <= MOST_OUTPUTS_UNSORTED
    fits = problem.features * (8 * width + 4 * _coefficient_floats(width)) <= MOST_SCATTER_BYTES
    # A short tile's records are still in cache for its gradient; a dense part wants a tall one.
    is_wide = problem.sparse.dense_features > problem.sparse.row_nonzeros
    rows = cpu_tiles.cpu_plan(_dense_part(problem), target).tiles["TILE_ROWS"] if is_wide else 16
    return SparseTiles("scatter" if has_few and fits else "transposed", rows)


def _cpu_plan(problem: Problem, target: Target, choice: SparseTiles) -> SparsePlan:
    dense = cpu_tiles.cpu_plan(_dense_part(problem), target, choice.size)
    vector, held, turns = _cpu_vectors(problem)
    width, padded = vector * held * turns, _padded_features(problem)
    is_transposed = choice.method == "transposed"
    steps = "sparse_cpu_one_output" if width == 1 else "sparse_cpu_several_outputs"
    second_pass = ("sparse_cpu_transposed",) if is_transposed else ()
    headers = ("sparse_table", "gradient_cpu_steps", "sparse_cpu_vectors", steps, *second_pass)
    return SparsePlan(
        problem=problem,
        tiling=f"{choice.method} tile_rows={choice.size}",
        choice=choice,
        target=target,
        headers=_paths(*headers),
        source="logistic/sparse_cpu.cl",
        tiles={
            **dense.tiles,
            "WIDTH": width,
            "COEFFICIENT_FLOATS": _coefficient_floats(width),
            "VECTOR_OUTPUTS": vector,
            "HELD": held,
            "TRANSPOSED": is_transposed,
            "LOOK_AHEAD": (SPARE_VALUES if held == 1 else 12) * target.clang_builtins,
            "BLOCK_ROWS": BLOCK_ROWS,
        },
        padded_features=padded,
        row_multiple=ROW_MULTIPLE,
        block_rows=BLOCK_ROWS,
        scratch_floats=problem.outputs * (padded + 16 + choice.size) + choice.size * padded,
        span_rows=_span_rows(CPU_SPAN_FLOATS // width) if is_transposed else 1 << 30,
    )


def _gpu_plan(problem: Problem, target: Target, choice: SparseTiles) -> SparsePlan:
    outputs, padded = problem.outputs, _padded_features(problem)
    group, lanes = _group_items(target), _output_lanes(problem, target)
    team = min(max(choice.size, lanes), group)
    # Tiles decide bits, so they go by what is reported, which is the same for a family.
    room = (target.local_bytes or ASSUMED_LOCAL_BYTES) // 2
    hot_columns = min(MOST_HOT_COLUMNS, min(MOST_HOT_BYTES, room) // (8 * outputs))
    most_classes = max(1, min(8, (room // (4 * group) - 1) // DENSE_ROWS))
    dense_part = ("sparse_gpu_dense_part",) if padded else ()
    *headers, source = _paths(
        "sparse_table", "gradient_gpu_outcomes", "sparse_gpu", *dense_part, "sparse_gpu_atomics"
    )
    return SparsePlan(
        problem=problem,
        tiling=f"{choice.method} team={team}",
        choice=choice._replace(size=team),
        target=target,
        headers=tuple(headers),
        source=source,
        tiles={
            "WIDTH": outputs,
            "COEFFICIENT_FLOATS": round_up(outputs, 2),
            "GROUP_ITEMS": group,
            "OUTPUT_LANES": lanes,
            "HOT_COLUMNS": hot_columns,
            "DENSE_LANES": min(WARP, group, _power_of_two(padded // 4)),
            "DENSE_ROWS": DENSE_ROWS,
            "CLASS_GROUP": math.ceil(outputs / math.ceil(outputs / most_classes)),
            "BLOCK_ROWS": BLOCK_ROWS,
        },
        padded_features=padded,
        row_multiple=BLOCK_ROWS,  # so that shards in one span have the blocks that they have alone
        block_rows=BLOCK_ROWS,
        span_rows=_span_rows(GPU_SPAN_FLOATS // outputs),
    )


def _cpu_vectors(problem: Problem) -> tuple[int, int, int]:
    """The outputs in a vector, the vectors held at once, and the turns that all of them take."""
    vector = min(MOST_VECTOR_OUTPUTS, _power_of_two(problem.outputs))
    vectors = math.ceil(problem.outputs / vector)
    turns = math.ceil(vectors / MOST_HELD)
    return vector, math.ceil(vectors / turns), turns


def _coefficient_floats(width: int) -> int:
    """A record of a cache line or less never lies across two."""
    return 2 * width if width <= 4 else width


def _dense_part(problem: Problem) -> Problem:
    return replace(problem, features=max(1, _padded_features(problem)), sparse=None)


def _padded_features(problem: Problem) -> int:
    assert problem.sparse is not None
    return round_up(problem.sparse.dense_features, FEATURE_MULTIPLE)


def _group_items(target: Target) -> int:
    return min(GROUP_ITEMS, 1 << (target.max_group_items or ASSUMED_GROUP_ITEMS).bit_length() - 1)


def _output_lanes(problem: Problem, target: Target) -> int:
    return min(WARP, _group_items(target), _power_of_two(problem.outputs))


def _span_rows(fitting: int) -> int:
    return max(1, fitting // BLOCK_ROWS) * BLOCK_ROWS


def _power_of_two(least: int) -> int:
    return 1 << max(0, least - 1).bit_length()


def _paths(*names: str) -> tuple[str, ...]:
    return tuple(f"logistic/{name}.cl" for name in names)
