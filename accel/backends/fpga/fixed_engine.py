"""The host side of the fixed-point gradient core, and its NumPy model as an engine."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gatewright.accel.backends.fpga.tile_runs import COEFFICIENTS, SUMS, Dealer, TileRun
from gatewright.accel.backends.fpga.unit import ComputeUnit
from gatewright.accel.checks import Attempt, Check, gradient_check
from gatewright.accel.engines import GradientEngine
from gatewright.kernels.logistic.exact_sums import Sums, zero_sums
from gatewright.kernels.logistic.problem import Floats, Problem, Rows
from gatewright.kernels.rtl.gradient import formats
from gatewright.kernels.rtl.gradient.design import INTERFACE_VERSION, GradientCoreDesign
from gatewright.kernels.rtl.gradient.formats import FixedParameters, FixedRows
from gatewright.kernels.rtl.gradient.layout import Layout
from gatewright.kernels.rtl.gradient.model import core_sums
from gatewright.kernels.target import page_aligned
from gatewright.storage.errors import InputError
from gatewright.storage.wording import setting


class _FixedEngine(GradientEngine):
    """The circuit and its model give equal bits, so they have one configuration."""

    gives_loss = True
    row_bits = formats.FEATURE_BITS

    def __init__(self, problem: Problem, design: GradientCoreDesign) -> None:
        self.problem = problem
        self.configuration = f"fixed-point core v{INTERFACE_VERSION} lanes={design.lanes}"
        self._lanes = design.lanes
        with _within_range():
            formats.loss_place(problem)

    def sums(self, handles: Sequence[Any], parameters: Floats) -> Sums:
        if fixed := formats.fixed_parameters(self.problem, parameters):
            return sum(self._sums(handles, fixed), zero_sums(self.problem))
        overflowed = zero_sums(self.problem)
        overflowed[-1] = 1
        return overflowed

    @abstractmethod
    def _sums(self, handles: Sequence[Any], parameters: FixedParameters) -> Iterable[Sums]: ...

    def _fixed(self, shards: Iterable[Rows]) -> Iterator[FixedRows]:
        for shard in shards:
            if len(shard.labels):
                with _within_range():
                    fixed = formats.fixed_rows(self.problem, shard, self._lanes)
                yield fixed


class CoreEngine(_FixedEngine):
    """Its tiles are the core's groups. The units check each launch's receipt."""

    def __init__(
        self, problem: Problem, design: GradientCoreDesign, units: Sequence[ComputeUnit]
    ) -> None:
        super().__init__(problem, design)
        self._units = units
        self._layout = layout = Layout(design, problem)
        self._dealer = Dealer(units, layout.group_bytes)
        coefficient_bytes = layout.coefficient_words * design.word_bytes
        self._coefficients = [unit.allocate(COEFFICIENTS, coefficient_bytes) for unit in units]
        self._results = [unit.allocate(SUMS, 8 * layout.sum_count) for unit in units]

    def resident_bytes(self, rows: int, nonzeros: int = 0) -> int:
        return self._layout.groups_for(rows) * self._layout.group_bytes

    def load(self, row_counts: Sequence[int], shards: Iterable[Rows]) -> list[TileRun]:
        packed = map(self._layout.pack_rows, self._fixed(shards))
        return self._dealer.load(sum(map(self._layout.groups_for, row_counts)), packed)

    def _sums(self, handles: Sequence[TileRun], parameters: FixedParameters) -> Iterable[Sums]:
        layout = self._layout
        coefficients = layout.pack_parameters(parameters)
        busy = sorted({run.unit for run in handles})
        for number in busy:
            self._units[number].write(self._coefficients[number], coefficients)
        results = [page_aligned((layout.sum_count,), np.int64) for _ in handles]
        for run, result in zip(handles, results, strict=True):
            unit, buffer = self._units[run.unit], self._results[run.unit]
            scalars = layout.scalar_arguments(run.tiles)
            unit.launch(run.buffer, self._coefficients[run.unit], buffer, *scalars)
            unit.read(buffer, result)
        for number in busy:
            self._units[number].finish()
        return map(layout.unpack_sums, results)


class ModelEngine(_FixedEngine):
    def resident_bytes(self, rows: int, nonzeros: int = 0) -> int:
        value_bytes = 1 if self.problem.row_type == "uint8" else 2
        return (rows + self._lanes) * (self.problem.features * value_bytes + 32)

    def load(self, row_counts: Sequence[int], shards: Iterable[Rows]) -> list[FixedRows]:
        return list(self._fixed(shards))

    def _sums(self, handles: Sequence[FixedRows], parameters: FixedParameters) -> Iterable[Sums]:
        return (core_sums(self.problem, rows, parameters, self._lanes) for rows in handles)


def core_check(
    design: GradientCoreDesign,
    units: Sequence[ComputeUnit],
    problem: Problem,
    rows: Rows,
    parameters: Floats,
    where: str = "",
) -> Check:
    """The circuit must give its model's very bits. The error is the share of sums that differ."""
    # Any exponents are right, and these put the RAM that holds them to the test.
    problem = replace(problem, column_exponents=tuple(j % 3 - 1 for j in range(problem.features)))
    open_engine = partial(CoreEngine, problem, design, units)

    def summing(engine: GradientEngine) -> Callable[[], Sums]:
        return partial(engine.sums, engine.load([len(rows.labels)], [rows]), parameters)

    def start() -> AbstractContextManager[Attempt]:
        expected = summing(ModelEngine(problem, design))()
        return nullcontext((summing(open_engine()), lambda sums: float(np.mean(sums != expected))))

    usual = gradient_check(open_engine, problem, rows, parameters, where)
    return Check(usual.kernel, usual.case, 0.0, start)


@contextmanager
def _within_range() -> Iterator[None]:
    try:
        yield
    except formats.RangeError as error:
        raise InputError(
            f"These rows are beyond the range of an FPGA's fixed-point sums: {error}. Look for "
            f"extreme row or class weights, or choose another {setting('device')}."
        ) from error
