"""The texts of the 8-bit programs, and the arguments that several kernels share."""

from dataclasses import replace

from gatewright.kernels.network.graph import ByteConvolution, Narrowing, Requantization
from gatewright.kernels.network.opencl.integer.tiles import cpu_lanes, is_plain_avx, unit_bytes
from gatewright.kernels.network.opencl.launches import by_value, program
from gatewright.kernels.network.opencl.tiles import CpuTile
from gatewright.kernels.target import Target

SIMPLE_FILES = ("conversions.cl", "elementwise.cl", "pooling.cl", "depthwise.cl", "unfold.cl")
SHORT_BITS = 16


def integer_program(target: Target, *files: str, **constants: int | str) -> str:
    paths = [f"integer/{file}" for file in ("bytes.cl", "requantize.cl", *files)]
    return program(target, *paths, **{"WRAPS": "rule.wraps", **constants})


def simple_program(target: Target) -> str:
    """Every kernel but the product."""
    return integer_program(target, *SIMPLE_FILES, UNIT=unit_bytes(target))


def quads_program(target: Target, *files: str, **constants: int) -> str:
    """A CPU program that has `add_products` and packed bytes, in vectors of their width."""
    as_wide = replace(target, vector_floats=cpu_lanes(target))
    packing = "packed_avx.cl" if target.assembly_lanes else "packed_portable.cl"
    constants["HAS_BYTE_MASKS"] = target.assembly_lanes == 16
    return integer_program(as_wide, _quads_file(target), "packed.cl", packing, *files, **constants)


def lines_program(target: Target) -> str:
    """The CPU's small kernels, in which a work-item computes a line of the output."""
    return quads_program(target, "max_cpu.cl", "pad_cpu.cl")


def tile_program(target: Target, tile: CpuTile, *files: str, **constants: int) -> str:
    """A CPU program that also has a tile of sums in registers."""
    size = {"TILE_PIXELS": tile.pixels, "TILE_VECTORS": tile.vectors}
    return quads_program(target, "tile_cpu.cl", *files, **size, **constants)


def product_program(target: Target, tile: CpuTile, *files: str, **constants: int) -> str:
    """A CPU program that also fills such a tile from bytes, and finishes it."""
    loop = "accumulate_avx.cl" if is_plain_avx(target) else "accumulate_plain.cl"
    return tile_program(target, tile, loop, "finish_cpu.cl", "product.cl", *files, **constants)


def narrowing_argument(rule: Narrowing) -> bytes:
    return by_value(rule.offset, rule.shift, rule.low, rule.high)


def rescaling_argument(layer: ByteConvolution) -> bytes:
    rule = layer.rescaling
    if not isinstance(rule, Requantization):
        return narrowing_argument(Narrowing(0, 0)) + by_value(False, 0, False, True, False)
    narrowing, has_residual = rule.narrowing, len(layer.inputs) > 1
    drops_low_half = narrowing.shift >= SHORT_BITS and narrowing.offset % 2**SHORT_BITS == 0
    fits_shorts = drops_low_half and not has_residual and not wraps(layer)
    flags = by_value(has_residual, rule.residual_multiplier, wraps(layer), False, fits_shorts)
    return narrowing_argument(narrowing) + flags


def wraps(layer: ByteConvolution) -> bool:
    rule = layer.rescaling
    return isinstance(rule, Requantization) and rule.wrapping_bias is not None


def _quads_file(target: Target) -> str:
    if not target.assembly_lanes:
        return "quads_portable.cl"
    return "quads_vnni.cl" if target.has_vnni else "quads_avx.cl"
