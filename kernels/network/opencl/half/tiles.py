"""Tile rules for the float16 product. Tiles change only the speed."""

from gatewright.kernels.network.opencl.staged.tiles import StagedTile
from gatewright.kernels.network.opencl.tiles import fastest_gpu_tile, tuned
from gatewright.kernels.target import HOPPER, HOPPER_LOCAL_BYTES, Target

# A shallower product waits on memory, and does better with many small work-groups.
DEEP_TERMS = 128
SMALL_TILES = (StagedTile(32, 4, 1, 3, 0.8), StagedTile(16, 4, 1, 3, 0.6))
WARP_TILES = (StagedTile(64, 2, 2, 3, 1.0, line_chunks=8), StagedTile(64, 2, 2, 3, 0.89))
WARPGROUP_TILES = (
    StagedTile(32, 4, 1, 3, 1.1, warp_channels=128, line_chunks=8),
    StagedTile(32, 4, 1, 3, line_chunks=8),
    StagedTile(32, 8, 1, 4, warp_channels=128, line_chunks=8),
)


def by_warpgroups(target: Target) -> bool:
    """Only a driver that assembles for sm_90a gives so much local memory, and it has `wgmma`."""
    return target.nvidia_architecture == HOPPER and target.usable_local_bytes >= HOPPER_LOCAL_BYTES


def half_tiles(target: Target) -> tuple[StagedTile, ...]:
    """Those that the device has room for, or else the smallest."""
    choices = (*(WARPGROUP_TILES if by_warpgroups(target) else WARP_TILES), *SMALL_TILES)
    fitting = tuple(tile for tile in choices if tile.local_bytes <= target.usable_local_bytes)
    return fitting or choices[-1:]


def half_tile(target: Target, pixels: int, outputs: int, groups: int, depth: int) -> StagedTile:
    choices = half_tiles(target)
    suited = choices if depth >= DEEP_TERMS else choices[-len(SMALL_TILES) :]
    return tuned(target, choices) or fastest_gpu_tile(target, suited, pixels, outputs, groups)
