"""The launches of attention, and of the batched products that it is otherwise made of."""

import math

import numpy as np

from gatewright.kernels.network.graph import Attention, BatchedProduct, Network
from gatewright.kernels.network.opencl.half.storage import CHUNK_HALVES
from gatewright.kernels.network.opencl.launches import (
    FLOAT_BYTES,
    Launch,
    Rows,
    Tensor,
    by_value,
    operand_arguments,
    program,
)
from gatewright.kernels.network.opencl.tiles import (
    GPU_LEAST_LOCAL_BYTES,
    ceil_div,
    items_per_group,
    lanes,
    round_up,
)
from gatewright.kernels.target import Target

# As in attention_cpu.cl and attention_gpu.cl.
CPU_BLOCK_VECTORS = 3
GPU_STEP_KEYS = 8
GPU_STAGE_KEYS = 32
PRODUCT_TILE_VECTORS = 2
# As in half/attention.cl.
ITEMS_PER_QUERY = 2


def attention_launch(layer: Attention, network: Network, target: Target) -> Launch:
    shapes = [network.shapes[name] for name in layer.inputs]
    queries, keys, _ = (math.prod(shape[1:]) for shape in shapes)
    operands = [n for shape, at in zip(shapes, layer.starts, strict=True) for n in (shape[0], at)]
    settings = by_value(layer.heads, queries, keys, *operands, layer.scale * math.log2(math.e))
    fills_chunks = not any(n % CHUNK_HALVES for n in operands) and layer.head_width % 16 == 0
    if fills_chunks and network.halves >= {*layer.inputs, layer.output}:
        return _on_tensor_cores(layer, queries, settings, target)
    if target.is_gpu:
        group = items_per_group(target)
        across, file = round_up(queries, group), "attention_gpu.cl"
        sizes = {"ITEMS": group, "STAGE_KEYS": _gpu_stage_keys(layer, target)}
    else:
        group, vectors = 1, ceil_div(queries, lanes(target))
        across, file = ceil_div(vectors, CPU_BLOCK_VECTORS), "attention_cpu.cl"
        last_vectors = vectors - (across - 1) * CPU_BLOCK_VECTORS
        sizes = {"TILE_ROWS": lanes(target) // 2, "LAST_VECTORS": last_vectors}
    return Launch(
        program(target, "attention.cl", file, WIDTH=layer.head_width, **sizes),
        "attention",
        (*map(Tensor, layer.inputs), Tensor(layer.output), settings),
        (group, 1, 1),
        lambda images: (across, layer.heads, images),
    )


def _on_tensor_cores(layer: Attention, queries: int, settings: bytes, target: Target) -> Launch:
    files = ("attention.cl", "staged/warps_nvidia.cl", "half/fragments.cl", "half/attention.cl")
    group = items_per_group(target)
    per_image = layer.heads * round_up(ITEMS_PER_QUERY * queries, group)
    return Launch(
        program(target, *files, WIDTH=layer.head_width, ITEMS=group, STAGES=2),
        "half_attention",
        (*map(Tensor, layer.inputs), Tensor(layer.output), np.frombuffer(settings, np.int32)),
        (group,),
        lambda images: (images * per_image,),
    )


def _gpu_stage_keys(layer: Attention, target: Target) -> int:
    step_bytes = GPU_STEP_KEYS * 2 * FLOAT_BYTES * round_up(layer.head_width, lanes(target))
    steps = (target.usable_local_bytes or GPU_LEAST_LOCAL_BYTES) // step_bytes
    return min(GPU_STAGE_KEYS, max(1, steps) * GPU_STEP_KEYS)


def batched_product_launch(layer: BatchedProduct, network: Network, target: Target) -> Launch:
    (columns, products, rows), (left, right) = layer.shape, layer.inputs
    tile_rows = 6 if lanes(target) == 8 else 8
    across = ceil_div(columns, PRODUCT_TILE_VECTORS * lanes(target))
    tiles = Rows(target, products * ceil_div(rows, tile_rows), across * lanes(target))
    steps = [
        0 if name in network.constants else math.prod(network.shapes[name])
        for name in (left, right)
    ]
    text = program(
        target,
        "batched_product.cl",
        TILE_ROWS=tile_rows,
        TILE_VECTORS=PRODUCT_TILE_VECTORS,
        IS_NARROW=columns < lanes(target),
    )
    return tiles.launch(
        text,
        "batched_product",
        *operand_arguments(left, network),
        *operand_arguments(right, network),
        Tensor(layer.output),
        tiles.argument,
        by_value(products, rows, network.shapes[left][0], columns, *steps),
    )
