"""The files of the gradient kernel's test bench: its source, and cases with float64 answers."""

import numpy as np

from gatewright.kernels.hls import gradient_layout as layout
from gatewright.kernels.hls.design import source_files
from gatewright.kernels.hls.gradient_design import GradientDesign
from gatewright.kernels.logistic import reference
from gatewright.kernels.logistic.cases import hard_case
from gatewright.kernels.logistic.problem import Floats, Problem, Rows

BENCH_SOURCE = "gradient_bench.cpp"
# More than one tile, and not a whole number of them.
ROWS = 2 * layout.TILE_ROWS + 45


def bench_files(design: GradientDesign) -> dict[str, bytes]:
    """By path in the build folder. The cases reach the design's limits and its smallest shape."""
    features, outputs = design.max_features, design.max_outputs
    cases = {
        "sigmoid-bytes-at-the-limits": hard_case(ROWS, features, outputs, "sigmoid", "uint8"),
        "binary-one-feature": hard_case(ROWS, 1, 1, "sigmoid", "float32"),
    }
    if outputs > 1:
        cases["softmax-at-the-limits"] = hard_case(ROWS, features, outputs, "softmax", "float32")
    files = {name: text.encode() for name, text in source_files(BENCH_SOURCE).items()}
    for case, parts in cases.items():
        files |= {f"vectors/{case}/{name}": data for name, data in case_files(*parts).items()}
    return files


def case_files(problem: Problem, rows: Rows, parameters: Floats) -> dict[str, bytes]:
    tiles = layout.pack_tiles(problem, rows)
    loss, gradient = reference.loss_and_gradient(rows, parameters, problem.link)
    scalars = " ".join(str(value.item()) for value in layout.scalar_arguments(problem, len(tiles)))
    return {
        "scalars.txt": f"{scalars}\n".encode(),
        "rows.bin": tiles.tobytes(),
        "coefficients.bin": layout.pack_parameters(parameters).tobytes(),
        "expected.bin": np.append(layout.pack_parameters(gradient, np.float64), loss).tobytes(),
    }
