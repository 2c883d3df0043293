"""The host side of the OpenCL gradient kernels."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from gatewright.accel.gradient.packs import Pack, load_packs, packed_bytes
from gatewright.accel.opencl import Runtime
from gatewright.kernels.logistic.exact_sums import LOSS_WORDS, Sums, zero_sums
from gatewright.kernels.logistic.plan import KernelPlan
from gatewright.kernels.logistic.problem import Floats, Rows

# Very large models get fewer slots than there are cores, rather than more memory than this.
SLOTS_BYTES = 2 << 30


class OpenCLEngine:
    """Launches one work-group for each slot; the groups share out the blocks of rows."""

    def __init__(self, runtime: Runtime, plan: KernelPlan, cores: int) -> None:
        self.problem = plan.problem
        self._runtime = runtime
        self._plan = plan
        slot_bytes = 8 * plan.slot_words + 4 * plan.scratch_floats
        self._slots = max(1, min(cores, min(SLOTS_BYTES, runtime.max_buffer_bytes) // slot_bytes))
        text = plan.program_text()
        self._gradient = runtime.kernel(text, "gradient")
        self._collect = runtime.kernel(text, "collect_slots")
        self._host_parameters = np.zeros(plan.parameter_floats, np.float32)
        self._host_sums = np.zeros(plan.slot_words, np.int64)
        self._parameters = runtime.upload(self._host_parameters)
        self._sums = runtime.upload(self._host_sums)
        self._slot_sums = runtime.upload(np.zeros(self._slots * plan.slot_words, np.int64))
        self._scratch = runtime.upload(np.zeros(self._slots * plan.scratch_floats, np.float32))
        self._blocks_taken = runtime.allocate(4)

    @property
    def configuration(self) -> str:
        plan = self._plan
        tiles = " ".join(f"{name}={value}" for name, value in plan.tiles.items())
        return f"{plan.source} BLOCK_ROWS={plan.block_rows} {tiles}"

    def resident_bytes(self, rows: int) -> int:
        return packed_bytes(self._plan, rows)

    def load(self, row_counts: Sequence[int], shards: Iterable[Rows]) -> list[Pack]:
        return load_packs(self._runtime, self._plan, row_counts, shards)

    def sums(self, handles: Sequence[Pack], parameters: Floats) -> Sums:
        runtime = self._runtime
        self._write_parameters(parameters)
        for pack in handles:
            runtime.write(self._blocks_taken, np.zeros(1, np.int32))
            runtime.launch(
                self._gradient,
                (min(self._slots, pack.block_count),),
                (1,),
                pack.values,
                pack.labels,
                pack.weights,
                pack.blocks,
                np.int32(pack.block_count),
                self._blocks_taken,
                self._parameters,
                np.float32(self.problem.fixed_point_scale),
                self._scratch,
                self._slot_sums,
            )
        items = math.ceil(self._plan.slot_words / self._plan.collect_words)
        runtime.launch(
            self._collect, (items,), (1,), self._slot_sums, np.int32(self._slots), self._sums
        )
        return self._read_sums()

    def _write_parameters(self, parameters: Floats) -> None:
        outputs, features = self.problem.outputs, self.problem.features
        coefficients = self._host_parameters[:-outputs].reshape(outputs, -1)
        with np.errstate(over="ignore"):  # the kernel reports an infinite loss
            coefficients[:, :features] = parameters[:, :-1]
            self._host_parameters[-outputs:] = parameters[:, -1]
        self._runtime.write(self._parameters, self._host_parameters)

    def _read_sums(self) -> Sums:
        self._runtime.read(self._sums, self._host_sums)
        outputs, features = self.problem.outputs, self.problem.features
        loss_at = self._plan.parameter_floats
        padded = self._host_sums[: loss_at - outputs].reshape(outputs, -1)
        sums = zero_sums(self.problem)
        gradient = sums[:-LOSS_WORDS].reshape(self.problem.shape)
        gradient[:, :-1] = padded[:, :features]
        gradient[:, -1] = self._host_sums[loss_at - outputs : loss_at]
        sums[-LOSS_WORDS:] = self._host_sums[loss_at : loss_at + LOSS_WORDS]
        return sums
