"""The launches of a product in float16 (see half/product.cl)."""

import math
from collections.abc import Set

import numpy as np

from gatewright.kernels.network.graph import Floats
from gatewright.kernels.network.opencl.half import tiles
from gatewright.kernels.network.opencl.half.storage import CHUNK_HALVES, HALF_BYTES
from gatewright.kernels.network.opencl.launches import (
    Launch,
    Tensor,
    activating_program,
    activation_argument,
    by_value,
    window_argument,
)
from gatewright.kernels.network.opencl.layout import padded
from gatewright.kernels.network.opencl.products import ONE_PIXEL, Product
from gatewright.kernels.network.opencl.staged.tiles import staged_panels, staged_terms
from gatewright.kernels.network.opencl.tiles import ceil_div
from gatewright.kernels.target import Target

LARGEST_SCALE_EXPONENT = 100
_BY_WARPS = ("half/fragments.cl", "staged/multiply_warps.cl")


def half_launch(product: Product, halves: Set[str], target: Target, batch_size: int) -> Launch:
    (groups, depth, outputs), per_image = product.matrices.shape, product.pixels_per_image
    source, result = product.source, product.result
    tile = tiles.half_tile(target, batch_size * per_image, outputs, groups, depth)
    scale = _scale(product.matrices)
    weights = staged_panels((product.matrices / scale).astype(np.float16).swapaxes(1, 2), tile)
    _, panels, stages, _, _ = weights.shape
    residual = product.residual or result.values
    are_halves = all(isinstance(x, Tensor) and x.name in halves for x in (residual, result.values))
    by_warpgroups = tiles.by_warpgroups(target)
    multiply = ("half/multiply_warpgroups.cl",) if by_warpgroups else _BY_WARPS
    text = activating_program(
        target,
        product.activation,
        "product.cl",
        "staged/stages.cl",
        "staged/warps_nvidia.cl",
        *multiply,
        "staged/tile.cl",
        "half/product.cl",
        SUM="float",
        BY_WARPGROUPS=by_warpgroups,
        WHOLE_CHUNKS=are_halves and outputs % CHUNK_HALVES == 0,
        **tile.constants,
    )
    sizes = (groups, panels, stages * tile.line_chunks * CHUNK_HALVES, product.inputs, outputs)
    steps = (source.shape[0], result.shape[0], source.group_step, result.group_step)
    in_bytes = (HALF_BYTES * source.shape[0], HALF_BYTES * product.inputs)
    arguments = (
        source.values,
        weights,
        padded(product.bias, tile.channels),
        residual,
        result.values,
        window_argument(product.window, source.shape, result.shape),
        by_value(*sizes, *steps, product.window == ONE_PIXEL, product.residual is not None),
        by_value(scale),
        activation_argument(product.activation),
        staged_terms(product.window, source.shape[2], *in_bytes, tile),
    )

    def items(images: int) -> tuple[int, ...]:
        return ceil_div(images * per_image, tile.pixels) * panels * tile.items, groups

    return Launch(text, "half_product", arguments, (tile.items, 1), items)


def _scale(weights: Floats) -> float:
    """A power of two that puts the largest near the top of the range, so small ones keep digits."""
    _, exponent = math.frexp(max(weights.max(), -weights.min()))
    return math.ldexp(1.0, max(exponent - 15, -LARGEST_SCALE_EXPONENT))
