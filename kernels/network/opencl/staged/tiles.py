"""The tiles of stages.cl, and a layer's constants in the forms that tile.cl reads."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gatewright.kernels.network.graph import Integers, Window
from gatewright.kernels.network.opencl.layout import Value, padded

WARP_ITEMS = 32
CHUNK_BYTES = 16


@dataclass(frozen=True)
class StagedTile:
    """What a work-group computes."""

    warp_pixels: int
    warps_down: int
    warps_across: int
    stages: int
    speed: float = 0.0
    """Relative to the best tile, on a product that fills the device. 0 leaves it to tuning."""
    warp_channels: int = 64
    line_chunks: int = 4

    def __str__(self) -> str:
        warps = f"{self.warps_down} x {self.warps_across} warps"
        stages = f"{self.stages} {'long ' * (self.line_chunks > 4)}stages"
        return f"{self.pixels} pixels x {self.channels} channels, {warps}, {stages}"

    @property
    def pixels(self) -> int:
        return self.warp_pixels * self.warps_down

    @property
    def channels(self) -> int:
        return self.warp_channels * self.warps_across

    @property
    def items(self) -> int:
        return WARP_ITEMS * self.warps_down * self.warps_across

    @property
    def local_bytes(self) -> int:
        return self.stages * (self.pixels + self.channels) * self.line_chunks * CHUNK_BYTES

    @property
    def constants(self) -> dict[str, int]:
        return {name.upper(): size for name, size in vars(self).items() if name != "speed"}


def staged_panels(filters: NDArray[Value], tile: StagedTile) -> NDArray[Value]:
    """From (groups, outputs, depth) to (groups, panels, stages, chunks, a chunk's values)."""
    width, across, values = tile.channels, tile.line_chunks, CHUNK_BYTES // filters.itemsize
    filters = padded(filters, width, across * values)
    groups, outputs, _ = filters.shape
    stages = filters.reshape(groups, outputs // width, width, -1, across * values).swapaxes(2, 3)
    chunks = stages.reshape(*stages.shape[:3], -1, values)
    line, place = np.indices((width, across)).reshape(2, -1)
    turn, pair, item, member = np.unravel_index(line, (width, values // 2, 4, 2))
    channel = (4 * turn + item) * values + 2 * pair + member
    order: NDArray[np.intp] = channel * across + (place ^ (line * across // 8 % across))
    return chunks.take(order, axis=3)


def staged_terms(
    window: Window, width: int, pixel_bytes: int, group_bytes: int, tile: StagedTile
) -> Integers:
    """The `Terms` for a map so wide. Those that pad the last stage meet zero weights."""
    i, j, chunk = np.indices((*window.size, group_bytes // CHUNK_BYTES)).reshape(3, -1)
    down, across = i * window.dilations[0], j * window.dilations[1]
    offsets = (down * width + across) * pixel_bytes + chunk * CHUNK_BYTES
    terms = np.stack([offsets, down, across], axis=1).astype(np.int32)
    return padded(terms, tile.line_chunks, 4)
