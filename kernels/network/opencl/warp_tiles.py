"""Which float32 products go to NVIDIA's tensor cores, and in what tiles."""

from dataclasses import dataclass

from gatewright.kernels.network.graph import Convolution, Window
from gatewright.kernels.network.opencl.tiles import fastest_gpu_tile
from gatewright.kernels.target import FIRST_WITH_TENSOR_CORES, Target

STEP_TERMS = 16
# Narrower layers wait on memory, not on arithmetic.
LEAST_CHANNELS = 64


@dataclass(frozen=True)
class WarpTile:
    """What a work-group of product_tensor_cores.cl computes, and each of its warps."""

    pixels: int
    channels: int
    warp_pixels: int
    warp_channels: int
    stages: int
    speed: float = 0.0
    """Relative to the best tile, on a product that fills the device. 0 leaves it to tuning."""

    def __str__(self) -> str:
        own = f"{self.warp_pixels} x {self.warp_channels} a warp"
        return f"{self.pixels} pixels x {self.channels} channels x {self.stages} stages, {own}"

    @property
    def items(self) -> int:
        return 32 * (self.pixels // self.warp_pixels) * (self.channels // self.warp_channels)

    @property
    def local_bytes(self) -> int:
        return 4 * self.stages * STEP_TERMS * (self.pixels + self.channels)


WARP_TILES = (
    WarpTile(128, 128, 64, 64, 4, 1.0),
    WarpTile(96, 128, 48, 64, 4, 0.98),
    WarpTile(64, 128, 32, 64, 4, 0.96),
    WarpTile(128, 96, 64, 48, 3, 0.92),
    WarpTile(64, 64, 32, 32, 4, 0.9),
    WarpTile(32, 32, 16, 16, 4, 0.48),
)


def uses_tensor_cores(layer: Convolution, target: Target) -> bool:
    return (
        target.nvidia_architecture >= FIRST_WITH_TENSOR_CORES
        and (layer.window, layer.groups) == (Window(), 1)
        and all(count >= LEAST_CHANNELS and count % 4 == 0 for count in layer.weights.shape[:2])
    )


def warp_tiles(target: Target) -> tuple[WarpTile, ...]:
    """Those that the device has room for, or else the smallest."""
    fitting = tuple(tile for tile in WARP_TILES if tile.local_bytes <= target.usable_local_bytes)
    return fitting or WARP_TILES[-1:]


def warp_tile(target: Target, pixels: int, outputs: int) -> WarpTile:
    return fastest_gpu_tile(target, warp_tiles(target), pixels, outputs, groups=1)
