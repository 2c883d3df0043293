"""Find the fastest tiles that compute a problem's gradient rightly."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from dask.system import CPU_COUNT

from gatewright.accel.gradient.opencl_engine import OpenCLEngine
from gatewright.accel.gradient.opening import check_engine
from gatewright.accel.gradient.packs import Pack
from gatewright.accel.opencl import Runtime
from gatewright.accel.tuning.timing import WORTHWHILE, Progress, Trial, Tuning, best_seconds
from gatewright.kernels.logistic import reference
from gatewright.kernels.logistic.cases import hard_case
from gatewright.kernels.logistic.choices import plan_choices, problem_shape
from gatewright.kernels.logistic.exact_sums import Sums
from gatewright.kernels.logistic.known_answer import TOLERANCE, error_from
from gatewright.kernels.logistic.plan import KernelPlan
from gatewright.kernels.logistic.problem import Problem
from gatewright.storage.errors import DeviceError

SHARD_VALUES = 1 << 22
SHARD_ROW_MULTIPLE = 512
# Past any cache, yet a pass takes a fraction of a second.
MOST_BYTES = {"cpu": 256 << 20, "gpu": 2 << 30}
MOST_PRODUCTS = {"cpu": 4e9, "gpu": 1e11}
FINALISTS = 3
HEAT_ROUNDS, FINAL_ROUNDS = 4, 12


def tune_gradient(
    problem: Problem, runtime: Runtime, rows: int | None, progress: Progress
) -> Tuning:
    """`rows` is how many the device will hold, if that is known."""
    course = _Course(problem, runtime, rows)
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

    def __init__(self, problem: Problem, runtime: Runtime, rows: int | None) -> None:
        kind = "gpu" if runtime.target.is_gpu else "cpu"
        row_bytes = problem.features * np.dtype(problem.row_type).itemsize
        # Each finalist may need a copy of its own.
        room = min(MOST_BYTES[kind], (runtime.device.memory_bytes or MOST_BYTES["cpu"]) // 16)
        affordable = MOST_PRODUCTS[kind] / (problem.features * problem.outputs)
        most = max(1, int(min(room / row_bytes, affordable, rows or affordable)))
        size = min(most, max(1, SHARD_VALUES // (problem.features + problem.outputs)))
        size = size // SHARD_ROW_MULTIPLE * SHARD_ROW_MULTIPLE or size
        self._copies = most // size
        self.rows = size * self._copies
        one, self._shard, self._parameters = hard_case(
            size, problem.features, problem.outputs, problem.link, problem.row_type
        )
        self.problem = replace(problem, gradient_bound=one.gradient_bound * self._copies)
        loss, gradient = reference.loss_and_gradient(self._shard, self._parameters, problem.link)
        self._answer = self._copies * loss, self._copies * gradient
        self._runtime = runtime
        self._loaded: dict[tuple[int, ...], list[Pack]] = {}

    def enter(self, plan: KernelPlan) -> Callable[[], Sums]:
        """A pass over the rows. Raises `DeviceError` if the plan does not build or is wrong."""
        engine, device = OpenCLEngine(self._runtime, plan, CPU_COUNT), self._runtime.device
        check_engine(engine, device)
        layout = (plan.padded_features, plan.row_multiple, plan.block_rows)
        if layout not in self._loaded:
            counts = [len(self._shard.labels)] * self._copies
            self._loaded = {layout: engine.load(counts, itertools.repeat(self._shard))}
        one_pass = functools.partial(engine.sums, self._loaded[layout], self._parameters)
        sums = one_pass()
        error = error_from(sums, self.problem, *self._answer)
        if not error < TOLERANCE:
            raise DeviceError(f"{device} is off by {error:.1e} (limit {TOLERANCE:.0e}).")
        if not np.array_equal(one_pass(), sums):
            raise DeviceError(f"{device} gives other bits the second time.")
        return one_pass
