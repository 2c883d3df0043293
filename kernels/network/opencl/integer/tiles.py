"""Tile rules for the 8-bit product. Tiles change only the speed, and no rule gives 0."""

from gatewright.kernels.network.opencl.staged.tiles import CHUNK_BYTES, StagedTile
from gatewright.kernels.network.opencl.tiles import (
    GPU_LEAST_LOCAL_BYTES,
    CpuTile,
    fastest_cpu_tile,
    fastest_gpu_tile,
)
from gatewright.kernels.target import FIRST_WITH_TENSOR_CORES, Target

PORTABLE_LANES = 8
# By `Target.assembly_lanes`, and whether there is VNNI.
CPU_TILES = {
    (16, True): (CpuTile(6, 4, 1.0), CpuTile(8, 2, 0.9), CpuTile(8, 3), CpuTile(12, 2)),
    (16, False): (CpuTile(6, 4, 1.0), CpuTile(8, 2, 0.9), CpuTile(4, 4)),
    (8, True): (CpuTile(6, 2, 1.0), CpuTile(4, 3)),
    (8, False): (CpuTile(6, 2, 1.0), CpuTile(4, 2), CpuTile(8, 1)),
    # Widened bytes take half of the registers.
    (0, False): (CpuTile(4, 2, 1.0), CpuTile(8, 1)),
}


def unit_bytes(target: Target) -> int:
    """How many input bytes the product reads at a time."""
    return CHUNK_BYTES if target.is_gpu else 4


def cpu_lanes(target: Target) -> int:
    return target.assembly_lanes or PORTABLE_LANES


def is_plain_avx(target: Target) -> bool:
    """Whether the CPU's kernels have AVX2 or AVX-512 assembly, but no VNNI."""
    return not target.is_gpu and target.assembly_lanes > 0 and not target.has_vnni


def cpu_tiles(target: Target) -> tuple[CpuTile, ...]:
    return CPU_TILES[target.assembly_lanes, target.has_vnni]


def cpu_tile(target: Target, outputs: int) -> CpuTile:
    return fastest_cpu_tile(target, cpu_tiles(target), outputs, cpu_lanes(target))


# 64 work-items and 16 KiB of local memory, which any GPU has.
SMALLEST_GPU_TILE = StagedTile(32, 2, 1, 2, 1.0)
TENSOR_CORE_TILES = (
    StagedTile(64, 2, 2, 3, 1.0),
    StagedTile(64, 2, 2, 2, 0.9),
    StagedTile(32, 4, 1, 3, 0.85),
    StagedTile(32, 4, 2, 3),
    StagedTile(32, 2, 2, 3),
    StagedTile(64, 4, 1, 2),
    StagedTile(16, 4, 1, 3),
)


def has_tensor_cores(target: Target) -> bool:
    return target.nvidia_architecture >= FIRST_WITH_TENSOR_CORES


def gpu_tiles(target: Target) -> tuple[StagedTile, ...]:
    """Those that the device has room for, or else the smallest."""
    local_bytes = target.usable_local_bytes or GPU_LEAST_LOCAL_BYTES
    choices = TENSOR_CORE_TILES if has_tensor_cores(target) else ()
    return tuple(tile for tile in choices if tile.local_bytes <= local_bytes) or (
        SMALLEST_GPU_TILE,
    )


def gpu_tile(target: Target, pixels: int, outputs: int, groups: int) -> StagedTile:
    return fastest_gpu_tile(target, gpu_tiles(target), pixels, outputs, groups)
