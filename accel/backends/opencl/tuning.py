"""Find the fastest tiles that compute rightly: of a gradient, or of a network's convolutions."""

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gatewright.accel.backend import Progress, Trial, Tuning
from gatewright.accel.backends.opencl.budget import plan_budget
from gatewright.accel.backends.opencl.gradient_engine import OpenCLGradient
from gatewright.accel.backends.opencl.network_engine import OpenCLNetwork
from gatewright.accel.backends.opencl.packs import Pack
from gatewright.accel.backends.opencl.runtime import Runtime
from gatewright.accel.backends.opencl.sparse_engine import OpenCLSparse, program_checks
from gatewright.accel.checks import Check, own_shape_check
from gatewright.accel.engines import GradientEngine, Limits
from gatewright.kernels.logistic import reference
from gatewright.kernels.logistic.cases import hard_case, sparse_case_like
from gatewright.kernels.logistic.choices import plan_choices, problem_shape
from gatewright.kernels.logistic.exact_sums import Sums
from gatewright.kernels.logistic.known_answer import TOLERANCE, error_from
from gatewright.kernels.logistic.plan import KernelPlan
from gatewright.kernels.logistic.problem import Problem
from gatewright.kernels.logistic.sparse_plan import SparsePlan
from gatewright.kernels.network.graph import Network
from gatewright.kernels.network.opencl.choices import layer_shape, tile_choices
from gatewright.kernels.network.opencl.expansion import fuse_expansions
from gatewright.kernels.network.opencl.half.repacking import with_halves
from gatewright.storage.errors import DeviceError

DEFAULT = "default"
# A smaller gain than this is noise, and no reason to leave the default.
WORTHWHILE = 0.98
SHARD_VALUES = 1 << 22
SHARD_ROW_MULTIPLE = 512
# Past any cache, yet a pass takes a fraction of a second.
MOST_BYTES = {"cpu": 256 << 20, "gpu": 2 << 30}
MOST_PRODUCTS = {"cpu": 4e9, "gpu": 1e11}
# A sparse value takes two words, and about this many times as long as a dense one.
SPARSE_COST = 8
FINALISTS = 3
HEAT_ROUNDS, FINAL_ROUNDS = 4, 12


def tune_gradient(
    problem: Problem, runtime: Runtime, cores: int, rows: int | None, progress: Progress
) -> Tuning:
    course = _Course(problem, runtime, cores, rows)
    plans = plan_choices(course.problem, runtime.target)
    default = next(iter(plans))
    # A device that is wrong by default is not made right by choosing other tiles.
    usual = {default: course.enter(plans.pop(default))}
    shares, faults = {}, {}
    for done, (name, plan) in enumerate(plans.items()):
        progress(done, len(plans))
        try:
            # A machine's speed drifts, so each is measured against the default.
            heat = best_seconds(usual | {name: course.enter(plan)}, HEAT_ROUNDS)
            shares[name] = heat[name] / heat[default]
        except DeviceError as error:
            faults[name] = str(error)
    progress(len(plans), len(plans))

    finalists = sorted(shares, key=shares.__getitem__)[:FINALISTS]
    race = usual | {name: course.enter(plans[name]) for name in finalists}
    final = best_seconds(race, FINAL_ROUNDS)
    seconds = {name: share * final[default] for name, share in shares.items()} | final
    trials = [Trial(name, seconds.get(name), faults.get(name)) for name in (default, *plans)]
    winner = min(final, key=lambda name: final[name] * (WORTHWHILE if name == default else 1))
    shape = problem_shape(problem)
    title = f"{course.rows:,} rows of {shape}"
    return Tuning(title, trials, {shape: winner}, final[default], final[winner])


class _Course:
    """One seeded shard, repeated, so that the very pass that is timed has a known answer."""

    def __init__(self, problem: Problem, runtime: Runtime, cores: int, rows: int | None) -> None:
        kind = "gpu" if runtime.target.is_gpu else "cpu"
        dense, nonzeros = problem.sparse or (problem.features, 0)
        words = dense + 2 * math.ceil(nonzeros)
        row_bytes = max(1, words) * np.dtype(problem.row_type).itemsize
        # Each finalist may need a copy of its own.
        room = min(MOST_BYTES[kind], (runtime.device.memory_bytes or MOST_BYTES["cpu"]) // 16)
        affordable = MOST_PRODUCTS[kind] / (
            max(1, dense + SPARSE_COST * nonzeros) * problem.outputs
        )
        most = max(1, int(min(room / row_bytes, affordable, rows or affordable)))
        size = min(most, max(1, SHARD_VALUES // (words + problem.outputs)))
        size = size // SHARD_ROW_MULTIPLE * SHARD_ROW_MULTIPLE or size
        self._copies = most // size
        self.rows = size * self._copies
        one, self._shard, self._parameters = (
            sparse_case_like(problem, size)
            if problem.sparse
            else hard_case(size, problem.features, problem.outputs, problem.link, problem.row_type)
        )
        self.problem = replace(problem, gradient_bound=one.gradient_bound * self._copies)
        loss, gradient = reference.loss_and_gradient(self._shard, self._parameters, problem.link)
        self._answer = self._copies * loss, self._copies * gradient
        self._runtime, self._cores = runtime, cores
        self._loaded: dict[tuple[int, ...], list[Pack]] = {}

    def enter(self, plan: KernelPlan) -> Callable[[], Sums]:
        """A pass over the rows. Raises `DeviceError` if the plan does not build or is wrong."""
        device = self._runtime.device
        one_pass = self._sparse_pass(plan) if isinstance(plan, SparsePlan) else self._pass(plan)
        sums = one_pass()
        attempt = (lambda: sums), (lambda given: error_from(given, self.problem, *self._answer))
        case = f"{self.rows:,} rows"
        Check("gradient", case, TOLERANCE, lambda: nullcontext(attempt)).require(device)
        if not np.array_equal(one_pass(), sums):
            raise DeviceError(f"{device} gives other bits the second time.")
        return one_pass

    def _pass(self, plan: KernelPlan) -> Callable[[], Sums]:
        engine = OpenCLGradient(self._runtime, plan, self._cores)
        own_shape_check(engine).require(self._runtime.device)
        layout = (plan.padded_features, plan.row_multiple, plan.block_rows)
        if layout not in self._loaded:
            self._loaded = {layout: self._load(engine)}
        return partial(engine.sums, self._loaded[layout], self._parameters)

    def _sparse_pass(self, plan: SparsePlan) -> Callable[[], Sums]:
        for check in program_checks(self._runtime, plan, self._cores):
            check.require(self._runtime.device)
        engine = OpenCLSparse(self._runtime, plan, self._cores)
        return partial(engine.sums, self._load(engine), self._parameters)

    def _load(self, engine: GradientEngine) -> list[Any]:
        counts = [len(self._shard.labels)] * self._copies
        return engine.load(counts, itertools.repeat(self._shard, self._copies))


def tune_network(network: Network, runtime: Runtime, limits: Limits, progress: Progress) -> Tuning:
    """Each tile runs in every layer that can take it, and each shape of layer keeps its best."""
    network = with_halves(fuse_expansions(network, runtime.target), runtime.target)
    memory_bytes = limits.memory_bytes // 2  # The default and a candidate are open together.
    batch = plan_budget(network, runtime, Limits(memory_bytes, limits.batch_size)).batch_size
    shapes, choices = {}, {}
    for layer in network.layers:
        if tiles := tile_choices(layer, network, runtime.target):
            shapes[layer.output] = shape = layer_shape(layer, network, batch)
            choices[shape] = tiles
    images = np.random.default_rng(0).standard_normal((batch, *network.input_shape), np.float32)

    def open_with(tiles: Mapping[str, str]) -> closing[OpenCLNetwork]:
        return closing(OpenCLNetwork(network, runtime, Limits(memory_bytes, batch), tiles))

    def require_same(engine: OpenCLNetwork) -> None:
        # Tiles never change the order of a sum.
        if not np.array_equal(engine.run(images), expected, equal_nan=True):
            raise DeviceError(f"{runtime.device} gives other outputs than with the default tiles.")

    with open_with({}) as default:
        expected = default.run(images)
        shares, faults = {DEFAULT: 1.0}, {}
        winners, best_shares = dict.fromkeys(choices, DEFAULT), dict.fromkeys(choices, WORTHWHILE)
        names = list(dict.fromkeys(name for tiles in choices.values() for name in tiles))
        for done, name in enumerate(names):
            progress(done, len(names))
            try:
                with open_with(dict.fromkeys(choices, name)) as engine:
                    require_same(engine)
                    own, usual = _best_layer_seconds(engine, default)
            except DeviceError as error:
                faults[name] = str(error)
                continue
            shares[name] = sum(own.values()) / sum(usual.values())
            own, usual = (_by_shape(seconds, shapes) for seconds in (own, usual))
            for shape, tiles in choices.items():
                if name in tiles and own[shape] / usual[shape] < best_shares[shape]:
                    winners[shape], best_shares[shape] = name, own[shape] / usual[shape]
        progress(len(names), len(names))

        with open_with(winners) as tuned:
            require_same(tuned)
            race = {DEFAULT: partial(default.run, images), "tuned": partial(tuned.run, images)}
            final = best_seconds(race, FINAL_ROUNDS)
    if final["tuned"] >= final[DEFAULT]:
        winners = dict.fromkeys(choices, DEFAULT)
    seconds = {name: share * final[DEFAULT] for name, share in shares.items()}
    trials = [Trial(name, seconds.get(name), faults.get(name)) for name in (DEFAULT, *names)]
    title = f"{len(shapes):,} convolutions of {len(choices):,} shapes, {batch:,} images at a time"
    return Tuning(title, trials, winners, final[DEFAULT], min(final.values()))


def _best_layer_seconds(*engines: OpenCLNetwork) -> list[dict[str, float]]:
    """The engines take turns."""
    rounds = [[engine.layer_seconds() for engine in engines] for _ in range(HEAT_ROUNDS)]
    return [
        {layer: min(run[layer] for run in runs) for layer in runs[0]}
        for runs in zip(*rounds, strict=True)
    ]


def _by_shape(seconds: Mapping[str, float], shapes: Mapping[str, str]) -> dict[str, float]:
    totals: defaultdict[str, float] = defaultdict(float)
    for layer, shape in shapes.items():
        totals[shape] += seconds[layer]
    return totals


def best_seconds(contenders: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """They take turns, so that a busy moment on the machine falls on all of them."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            started = time.perf_counter()
            work()
            times[name].append(time.perf_counter() - started)
    return {name: min(seconds) for name, seconds in times.items()}
