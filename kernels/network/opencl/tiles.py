"""Tile rules: how work is cut up for a device. No rule gives 0, whatever the device reports.

Tiles change only the speed. Every sum is taken in the same order under all of them.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol, TypeVar

from gatewright.kernels.target import Target

Tile = TypeVar("Tile")

CPU_TASKS_PER_CORE = 8
# Each block reads all the weights again, which takes a few tiles to repay.
CPU_BLOCK_LEAST_TILES = 8
CPU_MOST_PASS_TERMS = 1024
BATCH_BYTES_PER_UNIT = 16 << 20
# By the bytes in a value. With one, arithmetic is quicker, and needs more images to repay a read.
SMALLEST_EFFICIENT_BATCH = {4: 8, 2: 16, 1: 16}
LARGEST_EFFICIENT_BATCH = 1024
# Divides the usual widths of feature maps, from 7 to 224.
DEPTHWISE_STRIP = 7
GPU_GROUP_ITEMS = 128
# The least that a GPU is taken to have when it reports nothing.
GPU_LEAST_GROUP_ITEMS = 64
GPU_LEAST_LOCAL_BYTES = 16 << 10


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size


def lanes(target: Target) -> int:
    """Floats in a kernel's vector. Narrow CPUs take two registers for one."""
    if target.is_gpu:
        return 4
    return 16 if target.vector_floats >= 16 else 8


def items_per_group(target: Target) -> int:
    """For kernels whose work-items do not cooperate."""
    return min(GPU_GROUP_ITEMS, _most_group_items(target)) if target.is_gpu else 1


def places_per_item(target: Target) -> int:
    """For kernels that move single values."""
    return 1 if target.is_gpu else 2048


def tuned(target: Target, choices: Iterable[Tile]) -> Tile | None:
    return next((tile for tile in choices if str(tile) == target.tuned_tile), None)


@dataclass(frozen=True)
class CpuTile:
    """The sums that product_cpu.cl holds in registers."""

    pixels: int
    vectors: int
    speed: float = 0.0
    """Relative to the best tile, on a product that fills it. 0 leaves the tile to tuning."""

    def __str__(self) -> str:
        return f"{self.pixels} pixels x {self.vectors} vectors"


CPU_TILES_32_REGISTERS = (
    CpuTile(6, 4, 1.0),
    CpuTile(8, 3, 0.95),
    CpuTile(8, 2, 0.85),
    CpuTile(8, 1, 0.5),
    CpuTile(12, 2),
    CpuTile(4, 4),
)
CPU_TILES_16_REGISTERS = (CpuTile(6, 2, 1.0), CpuTile(8, 1, 0.6), CpuTile(4, 3), CpuTile(4, 2))


def cpu_tiles(target: Target) -> tuple[CpuTile, ...]:
    return CPU_TILES_32_REGISTERS if lanes(target) == 16 else CPU_TILES_16_REGISTERS


def cpu_tile(target: Target, outputs: int) -> CpuTile:
    return fastest_cpu_tile(target, cpu_tiles(target), outputs, lanes(target))


def fastest_cpu_tile(
    target: Target, choices: tuple[CpuTile, ...], outputs: int, width: int
) -> CpuTile:
    """For `outputs` channels, counting the padding of the last panel."""
    return tuned(target, choices) or max(
        choices, key=lambda tile: tile.speed / round_up(outputs, tile.vectors * width)
    )


def cpu_pass_terms(target: Target, pixels: int, depth: int, outputs: int) -> int:
    """A deep product takes several passes, or a panel would crowd the pixels out of the cache."""
    tile = cpu_tile(target, outputs)
    if pixels < CPU_BLOCK_LEAST_TILES * tile.pixels:
        return depth
    most = min(CPU_MOST_PASS_TERMS, target.block_bytes // (4 * tile.vectors * lanes(target)))
    return round_up(ceil_div(depth, ceil_div(depth, most)), lanes(target))


def cpu_blocks(target: Target, tile: CpuTile, pixels: int, pixel_bytes: int, panels: int) -> int:
    """Into how many blocks to cut the pixels: each fits the cache, and no core is left idle."""
    for_cache = ceil_div(pixels * pixel_bytes, target.block_bytes)
    for_cores = ceil_div(CPU_TASKS_PER_CORE * max(1, target.compute_units), panels)
    most = ceil_div(pixels, CPU_BLOCK_LEAST_TILES * tile.pixels)
    return min(max(for_cache, for_cores), most)


@dataclass(frozen=True)
class GpuTile:
    """What a work-group of product_gpu.cl computes, and each of its items."""

    pixels: int
    channels: int
    item_pixels: int
    item_channels: int
    stage: int
    speed: float = 0.0
    """Relative to the best tile, on a product that fills the device. 0 leaves it to tuning."""

    def __str__(self) -> str:
        own = f"{self.item_pixels} x {self.item_channels} each"
        return f"{self.pixels} pixels x {self.channels} channels x {self.stage} terms, {own}"

    @property
    def items(self) -> int:
        return (self.pixels // self.item_pixels) * (self.channels // self.item_channels)

    @property
    def local_bytes(self) -> int:
        return 2 * 4 * (self.stage * (self.pixels + self.channels) + 32)


GPU_TILES = (
    GpuTile(128, 64, 8, 8, 16, 1.0),
    GpuTile(128, 32, 8, 4, 16, 0.75),
    GpuTile(128, 128, 8, 8, 16),
    GpuTile(64, 128, 8, 8, 16),
    GpuTile(64, 64, 8, 4, 16),
    GpuTile(32, 32, 4, 4, 16, 0.5),
)


class GroupTile(Protocol):
    @property
    def pixels(self) -> int: ...
    @property
    def channels(self) -> int: ...
    @property
    def speed(self) -> float: ...


AnyGroupTile = TypeVar("AnyGroupTile", bound=GroupTile)


def gpu_tiles(target: Target) -> tuple[GpuTile, ...]:
    """Those that the device has room for, or else the smallest."""
    local_bytes = target.usable_local_bytes or GPU_LEAST_LOCAL_BYTES
    fitting = [
        tile
        for tile in GPU_TILES
        if tile.items <= _most_group_items(target) and tile.local_bytes <= local_bytes
    ]
    return tuple(fitting) or GPU_TILES[-1:]


def gpu_tile(target: Target, pixels: int, outputs: int, groups: int) -> GpuTile:
    return fastest_gpu_tile(target, gpu_tiles(target), pixels, outputs, groups)


def fastest_gpu_tile(
    target: Target, choices: tuple[AnyGroupTile, ...], pixels: int, outputs: int, groups: int
) -> AnyGroupTile:
    """By an estimate that counts padding and idle compute units."""

    def rate(tile: GroupTile) -> float:
        work_groups = ceil_div(pixels, tile.pixels) * ceil_div(outputs, tile.channels) * groups
        turns = ceil_div(work_groups, max(1, target.compute_units))
        return tile.speed / (turns * tile.pixels * tile.channels)

    return tuned(target, choices) or max(choices, key=rate)


def _most_group_items(target: Target) -> int:
    return target.max_group_items or GPU_LEAST_GROUP_ITEMS


def efficient_batch_size(
    target: Target, image_bytes: int, weight_bytes: int, *, value_bytes: int = 4
) -> int:
    """Enough images to repay reading the weights and to occupy every compute unit, but no more.

    On a CPU, a larger batch would only push its own activations out of the caches.
    """
    units = target.compute_units
    unit_bytes = BATCH_BYTES_PER_UNIT * (2 if target.is_gpu else 1)
    by_memory = max(unit_bytes * max(1, units), weight_bytes // 3) // max(1, image_bytes)
    least = max(units // 2, SMALLEST_EFFICIENT_BATCH[value_bytes])
    images = min(max(by_memory, least), LARGEST_EFFICIENT_BATCH)
    return 1 << (images.bit_length() - 1)
