"""The files of the convolution pipeline's test bench: its source, and launches with answers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gatewright.kernels.hls.convolution_cases import Case, tiled_case, wide_window_case
from gatewright.kernels.hls.convolution_design import ConvolutionDesign
from gatewright.kernels.hls.convolution_layout import pack_map
from gatewright.kernels.hls.convolution_orders import Addresses
from gatewright.kernels.hls.convolution_program import Program
from gatewright.kernels.hls.design import source_files
from gatewright.kernels.network.byte_reference import convolution_sums
from gatewright.kernels.network.reference import trace_network

BENCH_SOURCE = "convolution_bench.cpp"


def bench_files(design: ConvolutionDesign) -> dict[str, bytes]:
    """By path in the build folder."""
    files = {name: text.encode() for name, text in source_files(BENCH_SOURCE).items()}
    for name, case in (("tiled", tiled_case(design)), ("wide-window", wide_window_case(design))):
        files |= {f"vectors/{name}-{path}": data for path, data in case_files(case, design).items()}
    return files


def case_files(case: Case, design: ConvolutionDesign) -> dict[str, bytes]:
    """A numbered folder for each launch."""
    program, tensors = Program(case.network, design), trace_network(*case)
    files: dict[str, bytes] = {}
    for number, stage in enumerate(program.stages, 1):
        source, *residual = (tensors[name] for name in stage.inputs)
        expected = tensors[stage.output]
        if stage.keeps_sums:
            expected = convolution_sums(stage.convolution, source)
        arrays: dict[str, NDArray[Any]] = {
            "tiles": program.orders(stage, len(case.images), Addresses()),
            "constants": program.constants(stage),
            "input": pack_map(source, design.lanes),
            "residual": pack_map(residual[0], design.lanes) if residual else np.empty(0),
            "expected": pack_map(expected, design.lanes),
            "used": pack_map(~np.zeros_like(expected), design.lanes),
        }
        files |= {f"{number}/{name}.bin": array.tobytes() for name, array in arrays.items()}
    return files
