"""The texts of the 8-bit programs, and the arguments that several kernels share."""

from gatewright.kernels.network.graph import Narrowing
from gatewright.kernels.network.opencl.integer.tiles import unit_bytes
from gatewright.kernels.network.opencl.launches import by_value, program
from gatewright.kernels.target import Target

SIMPLE_FILES = ("conversions.cl", "elementwise.cl", "pooling.cl", "depthwise.cl", "unfold.cl")


def integer_program(target: Target, *files: str, **constants: int | str) -> str:
    paths = [f"integer/{file}" for file in ("bytes.cl", "requantize.cl", *files)]
    return program(target, *paths, **{"WRAPS": "rule.wraps", **constants})


def simple_program(target: Target) -> str:
    """Every kernel but the product."""
    return integer_program(target, *SIMPLE_FILES, UNIT=unit_bytes(target))


def narrowing_argument(rule: Narrowing) -> bytes:
    return by_value(rule.offset, rule.shift, rule.low, rule.high)
