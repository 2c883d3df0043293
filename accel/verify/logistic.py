"""Checks of the gradient and scoring kernels."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

from gatewright.accel.devices import Device
from gatewright.accel.fpga.opening import engine_error, engine_on, kernels_of, open_units
from gatewright.accel.fpga.unit import ComputeUnit
from gatewright.accel.gradient.engine import GradientEngine
from gatewright.accel.gradient.opening import open_gradient_engine
from gatewright.accel.gradient.scoring import Scorer
from gatewright.accel.opencl import Runtime
from gatewright.accel.verify.check import Check, Measurement, measured, measured_against
from gatewright.kernels.logistic import reference
from gatewright.kernels.logistic.cases import hard_case
from gatewright.kernels.logistic.known_answer import TOLERANCE
from gatewright.kernels.logistic.problem import Link, Problem

FLOAT64_TOLERANCE = 1e-12


class Case(NamedTuple):
    rows: int
    features: int
    outputs: int
    link: Link
    row_type: Literal["float32", "uint8"]

    def __str__(self) -> str:
        sizes = f"{self.rows:,} x {self.features:,} {self.row_type}"
        return f"{sizes}, " + ("binary" if self.outputs == 1 else f"{self.outputs} {self.link}")


# Small models and large ones take different kernels on a GPU, and so do bytes and floats.
OPENCL_CASES = (
    Case(5003, 784, 10, "softmax", "uint8"),
    Case(5003, 30, 1, "sigmoid", "float32"),
    Case(1003, 2047, 64, "softmax", "float32"),
    Case(1003, 1500, 100, "sigmoid", "uint8"),
)


def opencl_checks(device: Device, runtime: Runtime, cores: int) -> Iterator[Check]:
    def open_engine(problem: Problem) -> GradientEngine:
        return open_gradient_engine(problem, device, runtime, cores)

    for case in OPENCL_CASES:
        yield _gradient_check(case, open_engine, weighted=not runtime.target.is_gpu)
        if runtime.target.is_gpu:  # where row weights take another kernel
            yield _gradient_check(case, open_engine, " with row weights")
    for case in OPENCL_CASES[:2]:
        _, rows, parameters = hard_case(*case)
        scorer = Scorer(parameters, device, runtime)
        if scorer.runtime is not None:
            expected = reference.logits(rows.values, parameters)
            compute = functools.partial(scorer.scores, rows.values)
            measure = functools.partial(measured_against, expected, compute)
            yield Check("float64 scores", str(case), FLOAT64_TOLERANCE, measure)


def fpga_checks(device: Device, cores: int) -> Iterator[Check]:
    """Each compute unit alone at the design's limits, and then all of them together."""
    kernels = kernels_of(device)
    units = open_units(device, kernels, cores)
    features, outputs = kernels.limits.max_features, kernels.limits.max_outputs
    link: Link = "sigmoid" if kernels.is_inaccel or outputs == 1 else "softmax"

    def check(case: Case, chosen: Sequence[ComputeUnit], where: str) -> Check:
        open_engine = functools.partial(engine_on, chosen, kernels)
        return _gradient_check(case, open_engine, where, weighted=not kernels.is_inaccel)

    for unit in units:
        banks = unit.layout.banks
        where = f" on {unit.layout.name} ({banks[0].name}{' ...' if len(banks) > 1 else ''})"
        yield check(Case(1003, features, outputs, link, "float32"), [unit], where)
    rows = 2503 * len(units)
    for case in (
        Case(rows, min(features, 784), min(outputs, 10), link, "uint8"),
        Case(rows, min(features, 100), min(outputs, 26), "sigmoid", "float32"),
        Case(rows, min(features, 30), 1, "sigmoid", "float32"),
    ):
        yield check(case, units, " on all units")


def _gradient_check(
    case: Case,
    open_engine: Callable[[Problem], GradientEngine],
    where: str = "",
    *,
    weighted: bool = True,
) -> Check:
    def measure() -> Measurement:
        problem, rows, parameters = hard_case(*case, weighted=weighted)
        engine = open_engine(problem)
        handles = engine.load([case.rows], [rows])
        return measured(
            lambda: engine.sums(handles, parameters),
            lambda sums: engine_error(engine, sums, rows, parameters),
        )

    return Check(f"gradient{where}", str(case), TOLERANCE, measure)
