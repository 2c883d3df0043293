"""Pick the engine for a device, and prove it on the job's own shape before it gets work."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gatewright.accel.devices import Device
from gatewright.accel.fpga.opening import open_fpga_engine
from gatewright.accel.gradient.engine import GradientEngine, ReferenceEngine
from gatewright.accel.gradient.opencl_engine import OpenCLEngine
from gatewright.accel.opencl import Runtime
from gatewright.accel.tuning.store import GRADIENTS, read_winners
from gatewright.kernels.logistic.choices import plan_choices, problem_shape
from gatewright.kernels.logistic.known_answer import TOLERANCE, known_case, relative_error
from gatewright.kernels.logistic.problem import Problem
from gatewright.storage.errors import DeviceError


class Tiling(NamedTuple):
    """The tiles that a device uses for a problem. They decide the last bits of its sums."""

    family: str
    name: str
    is_default: bool


def choose_tiling(problem: Problem, runtime: Runtime, agreed: Mapping[str, str]) -> Tiling:
    """What the job has agreed for such devices, else what tuning stored, else the rule's."""
    family, choices = runtime.target.family, plan_choices(problem, runtime.target)
    stored = read_winners(runtime.device, GRADIENTS).get(problem_shape(problem))
    default = next(iter(choices))
    name = next(name for name in (agreed.get(family), stored, default) if name in choices)
    return Tiling(family, name, name == default)


def open_gradient_engine(
    problem: Problem,
    device: Device,
    runtime: Runtime | None,
    cores: int,
    tiling: Tiling | None = None,
) -> GradientEngine:
    """An engine that has passed its known-answer test. `cores` is its share of a CPU."""
    if device.is_fpga:
        return open_fpga_engine(problem, device, cores)
    if runtime is None:
        return ReferenceEngine(problem)
    choices = plan_choices(problem, runtime.target)
    plan = choices[tiling.name] if tiling else next(iter(choices.values()))
    engine = OpenCLEngine(runtime, plan, cores)
    check_engine(engine, device)
    return engine


def check_engine(engine: GradientEngine, device: Device) -> None:
    rows, parameters = known_case(engine.problem)
    sums = engine.sums(engine.load([len(rows.labels)], [rows]), parameters)
    error = relative_error(sums, engine.problem, rows, parameters)
    if not np.less(error, TOLERANCE):
        raise DeviceError(
            f"{device} computes wrongly: its gradient is off by {error:.1e} on a known answer "
            f"(limit {TOLERANCE:.0e}). Update its driver, or choose another with --device."
        )
