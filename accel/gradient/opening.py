"""Pick the engine for a device, and prove it on the job's own shape before it gets work."""

import numpy as np

from gatewright.accel.devices import Device
from gatewright.accel.fpga.opening import open_fpga_engine
from gatewright.accel.gradient.engine import GradientEngine, ReferenceEngine
from gatewright.accel.gradient.opencl_engine import OpenCLEngine
from gatewright.accel.opencl import Runtime
from gatewright.kernels.logistic.cpu_tiles import cpu_plan
from gatewright.kernels.logistic.gpu_tiles import gpu_plan
from gatewright.kernels.logistic.known_answer import TOLERANCE, known_case, relative_error
from gatewright.kernels.logistic.problem import Problem
from gatewright.storage.errors import DeviceError


def open_gradient_engine(
    problem: Problem, device: Device, runtime: Runtime | None, cores: int
) -> GradientEngine:
    """An engine that has passed its known-answer test. `cores` is its share of a CPU."""
    if device.is_fpga:
        return open_fpga_engine(problem, device, cores)
    if runtime is None:
        return ReferenceEngine(problem)
    tile_rule = gpu_plan if runtime.target.is_gpu else cpu_plan
    engine = OpenCLEngine(runtime, tile_rule(problem, runtime.target), cores)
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
