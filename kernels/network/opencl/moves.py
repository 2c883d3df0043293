"""Launches that only move values: between layouts, and into and out of a network."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gatewright.kernels.network.graph import Floats, Network, Quantize, Shape
from gatewright.kernels.network.opencl import layout
from gatewright.kernels.network.opencl.launches import (
    Argument,
    Launch,
    Rows,
    Tensor,
    by_value,
    program,
)
from gatewright.kernels.network.opencl.tiles import (
    ceil_div,
    items_per_group,
    lanes,
    places_per_item,
    round_up,
)
from gatewright.kernels.target import Target

CHANNEL_STRUCT = np.dtype([("source", np.int32), ("scale", np.float32), ("offset", np.float32)])


@dataclass(frozen=True)
class PixelScaling:
    """The network's channel c is `pixels[..., order[c]] * scale[c] + offset[c]`."""

    scale: tuple[float, ...]
    offset: tuple[float, ...]
    order: tuple[int, ...]
    channels_last: bool = False
    """Whether the network takes (height, width, channels) and not (channels, height, width)."""

    @property
    def channels(self) -> NDArray[np.void]:
        """As rearrange.cl reads them."""
        return np.array([*zip(self.order, self.scale, self.offset, strict=True)], CHANNEL_STRUCT)

    def apply(self, pixels: NDArray[np.uint8]) -> Floats:
        """What the device computes from (images, height, width, channels) bytes."""
        scale, offset = np.array([self.scale, self.offset], np.float32)
        values: Floats = pixels[..., list(self.order)] * scale + offset
        return values if self.channels_last else np.moveaxis(values, -1, 1)


def rearrangement(
    target: Target,
    source: Tensor,
    result: Tensor,
    table: layout.Places,
    input_size: int,
    fill: float = 0.0,
) -> Launch:
    sizes = (by_value(input_size), by_value(table.size), by_value(float(fill)))
    return _launch(target, "rearrange", table.size, source, table, result, *sizes)


def floats_in(target: Target, result: Tensor, shape: Shape) -> Launch:
    """From the network's order to the device's. The engine supplies the first argument."""
    size = math.prod(shape)
    table = layout.stored(np.arange(size, dtype=np.int32).reshape(shape))
    sizes = (by_value(size), by_value(size), by_value(0.0))
    return _launch(target, "rearrange", size, by_value(0), table, result, *sizes)


def pixels_in(target: Target, result: Tensor, shape: Shape, scaling: PixelScaling) -> Launch:
    """From bytes to the network's input. The engine supplies the first argument."""
    count, places = len(scaling.order), layout.places(shape)
    if _goes_by_lines(target, shape, scaling):
        text = program(target, "pixels_cpu.cl", **_line_constants(target, scaling))
        return _lines_in(target, text, "scale_lines", result, shape, scaling)
    pixels = places.size // count
    return _launch(
        target,
        "scale_pixels",
        pixels,
        scaling.channels,
        places if scaling.channels_last else places.reshape(count, pixels).T,
        result,
        by_value(pixels),
        by_value(count),
    )


def quantized_pixels_in(target: Target, network: Network, scaling: PixelScaling) -> Launch | None:
    """`pixels_in` and the first layer at once, if that only quantises the input for the others."""
    match network.layers:
        case [Quantize() as first, *others] if _goes_by_lines(target, first.shape, scaling):
            if network.input in {network.output, *(name for x in others for name in x.inputs)}:
                return None
            files = ("integer/bytes.cl", "integer/conversions.cl", "pixels_cpu.cl")
            constants = _line_constants(target, scaling)
            text = program(target, *files, "integer/pixels_cpu.cl", **constants)
            result, rule = Tensor(first.output), map(by_value, (float(first.factor), first.zero))
            return _lines_in(target, text, "quantize_lines", result, first.shape, scaling, *rule)
    return None


def _goes_by_lines(target: Target, shape: Shape, scaling: PixelScaling) -> bool:
    count = len(scaling.order)
    is_map = len(shape) == 3 and shape[0] == count and not scaling.channels_last
    return is_map and count <= lanes(target) and not target.is_gpu


def _line_constants(target: Target, scaling: PixelScaling) -> dict[str, int | str]:
    count, width = len(scaling.order), lanes(target)
    sources = [lane - lane % count + scaling.order[lane % count] for lane in range(width)]
    return {"CHANNELS": count, "SOURCES": ", ".join(str(source % width) for source in sources)}


def _lines_in(
    target: Target,
    text: str,
    kernel: str,
    result: Tensor,
    shape: Shape,
    scaling: PixelScaling,
    *rest: Argument,
) -> Launch:
    channels = np.arange(lanes(target)) % shape[0]
    factors = np.array([scaling.scale, scaling.offset], np.float32)[:, channels]
    rows = Rows(target, shape[1], shape[2] * shape[0])
    return rows.launch(text, kernel, *factors, result, rows.argument, *rest)


def _launch(target: Target, kernel: str, places: int, *arguments: Argument) -> Launch:
    run, group = places_per_item(target), items_per_group(target)
    across = round_up(ceil_div(places, run), group)
    text = program(target, "rearrange.cl", RUN=run)
    return Launch(text, kernel, arguments, (group, 1), lambda images: (across, images))
