"""The host side of the OpenCL gradient kernels."""

import math
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from gatewright.accel.backend import Ability
from gatewright.accel.backends.opencl.launchers import launcher_for
from gatewright.accel.backends.opencl.packs import Pack, load_packs, packed_bytes
from gatewright.accel.backends.opencl.runtime import Runtime
from gatewright.accel.backends.opencl.stored_rows import StoredRows
from gatewright.accel.backends.opencl.tile_store import GRADIENTS, read_winners
from gatewright.accel.engines import FoldEngine, GradientEngine, Tiling
from gatewright.kernels.logistic.choices import plan_choices, problem_shape
from gatewright.kernels.logistic.exact_sums import Sums, sum_words
from gatewright.kernels.logistic.plan import GpuPlan, KernelPlan, round_up
from gatewright.kernels.logistic.problem import Floats, Problem, Rows
from gatewright.kernels.target import Target

# For float16 pairs, the largest coefficient is scaled to just below 2 ** HALF_EXPONENT.
HALF_EXPONENT = 15
LEAST_EXPONENT = -80
# Between the names of two kernels' tiles.
AND = " and "
REMEMBERED_SHAPES = 16


def chosen_plan(
    problem: Problem, runtime: Runtime, agreed: Mapping[str, str]
) -> tuple[KernelPlan, Tiling]:
    """What the job has agreed for such devices, else what tuning stored, else the rule's."""
    family, choices = runtime.target.family, _choices(problem, runtime.target)
    stored = read_winners(runtime.device, GRADIENTS).get(problem_shape(problem))
    default = next(iter(choices))
    name = next(name for name in (agreed.get(family), stored, default) if name in choices)
    return replace(choices[name], problem=problem), Tiling(family, name, name == default)


def _choices(problem: Problem, target: Target) -> dict[str, KernelPlan]:
    if problem.sparse:
        return plan_choices(problem, target)
    return _dense_choices(replace(problem, gradient_bound=1, column_exponents=()), target)


_dense_choices = lru_cache(REMEMBERED_SHAPES)(plan_choices)


class OpenCLGradient(GradientEngine):
    """Moves parameters in and sums out. What runs in between is the plan's launcher's affair."""

    gives_loss = True

    def __init__(
        self, runtime: Runtime, plan: KernelPlan, cores: int, tiling: Tiling | None = None
    ) -> None:
        self.problem = plan.problem
        self.tiling = tiling
        self.configuration = f"{plan.tiling} on a {runtime.target.family}"
        self._runtime = runtime
        self._plan = plan
        self.scales_rows = Ability.SCORES in runtime.device.abilities  # It takes float64.
        self._scaler = StoredRows(runtime)
        self._launcher = launcher_for(runtime, plan, cores)
        self._collect = runtime.shared_kernel(plan.program_text(), "collect_slots")
        self._host_parameters = runtime.pinned_zeros(plan.parameter_floats + 1, np.float32)
        self._sum_words = sum_words(self.problem)
        self._spare_sums: list[Sums] = []
        self._parameters = runtime.upload(self._host_parameters)
        self._sums = runtime.allocate(8 * self._sum_words)
        self._slot_sums = runtime.upload(np.zeros(self._launcher.slots * plan.slot_words, np.int64))

    def resident_bytes(self, rows: int, nonzeros: int = 0) -> int:
        return packed_bytes(self._plan, rows)

    def load(self, row_counts: Sequence[int], shards: Iterable[Rows]) -> list[Pack]:
        return load_packs(self._runtime, self._plan, row_counts, shards, self._scaler)

    def sums(self, handles: Sequence[Pack], parameters: Floats) -> Sums:
        self._lay_out(parameters)
        self._parameters = self._runtime.refilled(self._parameters, self._host_parameters)
        self._queue_pass(handles)
        sums = self._pinned_sums()
        self._runtime.read(self._sums, sums)
        return sums

    def _queue_pass(self, handles: Sequence[Pack]) -> None:
        plan = self._plan
        for pack in handles:
            self._launcher.add(pack, self._parameters, self._slot_sums)
        group = plan.group_items if isinstance(plan, GpuPlan) else 1
        items = round_up(math.ceil(plan.slot_words / plan.collect_words), group)
        sizes = np.int32(self._launcher.slots), np.int32(self.problem.features)
        self._runtime.launch(self._collect, (items,), (group,), self._slot_sums, *sizes, self._sums)

    def _lay_out(self, parameters: Floats) -> None:
        """As the kernels take them: coefficients, intercepts, and the coefficients' unit."""
        outputs, features = self.problem.outputs, self.problem.features
        coefficients = self._host_parameters[: -outputs - 1].reshape(outputs, -1)[:, :features]
        with np.errstate(over="ignore"):  # the kernel reports an infinite loss
            coefficients[...] = parameters[:, :-1]
            self._host_parameters[-outputs - 1 : -1] = parameters[:, -1]
        if self._plan.half_pairs:
            padded = self._host_parameters[: -outputs - 1]  # in one piece, which is quicker
            largest = max(padded.max(), -padded.min())
            exponent = max(math.frexp(largest)[1], LEAST_EXPONENT)
            self._host_parameters[-1] = 2.0 ** (exponent - HALF_EXPONENT)

    def _pinned_sums(self) -> Sums:
        """Copying a wide model's sums would add a tenth to a GPU's time, so the caller gets the
        array that the device wrote. It is used again once the caller has dropped it."""
        if not self._spare_sums:
            self._spare_sums.append(self._runtime.pinned_zeros(self._sum_words, np.int64))
        pinned = self._spare_sums.pop()
        # Unlike a view, this is the base of all its own views, so they keep it alive.
        lent = np.frombuffer(pinned.data, np.int64)
        weakref.finalize(lent, self._spare_sums.append, pinned)
        return lent


class OpenCLFolds(FoldEngine):
    """A kernel for the models that share a pass and one for a single model, on the same packs."""

    gives_loss = caps_losses = True

    def __init__(
        self, runtime: Runtime, problem: Problem, cores: int, agreed: Mapping[str, str]
    ) -> None:
        family = runtime.target.family
        names = agreed.get(family, "").partition(AND)[::2]
        (shared, first), (single, second) = (
            chosen_plan(own, runtime, {family: name})
            for own, name in zip((problem, problem.single), names, strict=True)
        )
        self.problem, self._runtime = problem, runtime
        name, is_default = first.name + AND + second.name, first.is_default and second.is_default
        self.tiling: Tiling | None = Tiling(family, name, is_default)
        self.configuration = f"{name} on a {family}"
        self._shared = OpenCLGradient(runtime, shared, cores)
        self.single = OpenCLGradient(runtime, single, cores)
        self.scales_rows, self._scaler = self.single.scales_rows, StoredRows(runtime)
        # Both are powers of two, and a kernel takes blocks of any whole number of its tiles.
        row_multiple = max(shared.row_multiple, single.row_multiple)
        block_rows = round_up(min(shared.block_rows, single.block_rows), row_multiple)
        self._packing = replace(shared, row_multiple=row_multiple, block_rows=block_rows)

    def resident_bytes(self, rows: int, nonzeros: int = 0) -> int:
        return packed_bytes(self._packing, rows)

    def load(self, row_counts: Sequence[int], shards: Iterable[Rows]) -> list[Pack]:
        return load_packs(self._runtime, self._packing, row_counts, shards, self._scaler)

    def sums(self, handles: Sequence[Pack], parameters: Floats) -> Sums:
        return self._shared.sums(handles, parameters)

    def single_sums(self, handles: Sequence[Pack], parameters: Floats) -> Sums:
        return self.single.sums(handles, parameters)
