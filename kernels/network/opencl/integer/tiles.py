"""Tile rules for the 8-bit product. Tiles change only the speed, and no rule gives 0."""

from dataclasses import dataclass

from gatewright.kernels.network.opencl.tiles import CpuTile, ceil_div, round_up
from gatewright.kernels.target import Target

PORTABLE_LANES = 8
# By lanes, and whether there is VNNI. Without it, widened bytes take half of the registers.
CPU_TILES = {
    (16, True): (CpuTile(6, 4, 1.0), CpuTile(8, 2, 0.8)),
    (16, False): (CpuTile(8, 2, 1.0),),
    (8, True): (CpuTile(6, 2, 1.0),),
    (8, False): (CpuTile(4, 2, 1.0),),
}
WARP_ITEMS = 32
WARP_CHANNELS = 64
STAGE_TERMS = 64
CHUNK_BYTES = 16
FIRST_WITH_TENSOR_CORES = 80


def unit_bytes(target: Target) -> int:
    """How many input bytes the product reads at a time."""
    return CHUNK_BYTES if target.is_gpu else 4


def cpu_lanes(target: Target) -> int:
    return target.assembly_lanes or PORTABLE_LANES


def cpu_tile(target: Target, outputs: int) -> CpuTile:
    """The fastest tile for `outputs` channels, counting the padding of the last panel."""
    return min(
        CPU_TILES[cpu_lanes(target), target.has_vnni],
        key=lambda tile: round_up(outputs, tile.vectors * cpu_lanes(target)) / tile.speed,
    )


@dataclass(frozen=True)
class GpuTile:
    """What a work-group of product_gpu.cl computes; see stages.cl."""

    warp_pixels: int
    warps_down: int
    warps_across: int
    stages: int
    speed: float = 1.0
    """Relative to the best tile, on a product that fills the device."""

    @property
    def pixels(self) -> int:
        return self.warp_pixels * self.warps_down

    @property
    def channels(self) -> int:
        return WARP_CHANNELS * self.warps_across

    @property
    def items(self) -> int:
        return WARP_ITEMS * self.warps_down * self.warps_across


# 64 work-items and 16 KiB of local memory, which any GPU has.
PORTABLE_GPU_TILE = GpuTile(32, 2, 1, 2)
TENSOR_CORE_TILES = (GpuTile(64, 2, 2, 3, 1.0), GpuTile(32, 4, 1, 3, 0.85))


def has_tensor_cores(target: Target) -> bool:
    return target.nvidia_architecture >= FIRST_WITH_TENSOR_CORES


def gpu_tile(target: Target, pixels: int, outputs: int, groups: int) -> GpuTile:
    """The tile with the least estimated time, counting padding and idle compute units."""
    if not has_tensor_cores(target):
        return PORTABLE_GPU_TILE

    def time(tile: GpuTile) -> float:
        work_groups = ceil_div(pixels, tile.pixels) * ceil_div(outputs, tile.channels) * groups
        turns = ceil_div(work_groups, max(1, target.compute_units))
        return turns * tile.pixels * tile.channels / tile.speed

    return min(TENSOR_CORE_TILES, key=time)
