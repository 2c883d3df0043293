"""Checks of a card's convolution pipelines. No error is allowed."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import closing

from gatewright.accel.devices import Device
from gatewright.accel.fpga.network_engine import FpgaNetworkEngine
from gatewright.accel.fpga.network_opening import pipelines_of
from gatewright.accel.fpga.opening import open_units
from gatewright.accel.fpga.unit import ComputeUnit
from gatewright.accel.verify.check import Check, Measurement, measured_against
from gatewright.kernels.hls.convolution_cases import Case, tiled_case, wide_window_case
from gatewright.kernels.hls.convolution_design import ConvolutionDesign
from gatewright.kernels.hls.convolution_program import Program
from gatewright.kernels.network.reference import run_network


def pipeline_checks(device: Device, cores: int) -> Iterator[Check]:
    """Each compute unit alone with its buffers full, and then all of them together."""
    kernels = pipelines_of(device)
    design, units = kernels.design, open_units(device, kernels, cores)

    def check(where: str, what: str, case: Case, chosen: Sequence[ComputeUnit]) -> Check:
        measure = functools.partial(_measure, design, case, chosen)
        return Check(f"8-bit pipeline on {where}", f"{what}, {len(case.images)} images", 0, measure)

    for unit in units:
        where = f"{unit.layout.name} ({unit.layout.banks[0].name})"
        yield check(where, "tiled layers", tiled_case(design), [unit])
    images = len(units) + 1
    yield check("all units", "tiled layers", tiled_case(design, images), units)
    yield check("all units", "a window in pieces", wide_window_case(design, images), units)


def _measure(design: ConvolutionDesign, case: Case, units: Sequence[ComputeUnit]) -> Measurement:
    program = Program(case.network, design)
    with closing(FpgaNetworkEngine(program, units, len(case.images))) as engine:
        return measured_against(run_network(*case), lambda: engine.run(case.images))
