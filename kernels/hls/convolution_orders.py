"""Each task's orders for every tile of a layer; convolution_orders.hpp reads the same records."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gatewright.kernels.hls import convolution_layout as layout
from gatewright.kernels.hls.convolution_design import ConvolutionDesign
from gatewright.kernels.hls.convolution_layout import Piece
from gatewright.kernels.hls.convolution_stages import NO_POOLING, UNCHANGED, Stage
from gatewright.kernels.hls.convolution_tiling import Tiling, runs_of
from gatewright.kernels.hls.design import ceil_div
from gatewright.kernels.network.graph import Integers, Requantization, Shape, Window


class Addresses(NamedTuple):
    """Where a stage's data start in their buffers, in words."""

    constants: int = 0
    output: int = 0
    input: int = 0
    residual: int = 0


class Region(NamedTuple):
    first: int = 0
    runs: int = 0
    run_pitch: int = 0
    run_words: int = 0


class Axis(NamedTuple):
    positions: int
    stride: int
    start: int
    taps: int
    dilation: int
    length: int


class Box(NamedTuple):
    """Part of a batch of maps. It has several images only if it has all of each."""

    images: range
    rows: range
    columns: range

    @property
    def pixels(self) -> int:
        return math.prod(map(len, self))


class Maps(NamedTuple):
    """A batch of maps in memory."""

    first: int
    images: int
    shape: Shape
    words_per_pixel: int = 1

    @property
    def block_words(self) -> int:
        return self.images * math.prod(self.shape[1:]) * self.words_per_pixel

    def region(self, block: int, box: Box) -> Region:
        _, height, width = self.shape
        words = self.words_per_pixel
        corner = (box.images.start * height + box.rows.start) * width + box.columns.start
        first = self.first + block * self.block_words + corner * words
        if len(box.columns) == width:
            return Region(first, 1, 0, box.pixels * words)
        return Region(first, len(box.rows), width * words, len(box.columns) * words)


def tile_orders(
    stage: Stage, design: ConvolutionDesign, tiling: Tiling, addresses: Addresses, images: int
) -> Integers:
    """A row of fields for each tile."""
    rows = list(_tiles(stage, design, tiling, addresses, images))
    # An offset that has taken in a residual's zero is right modulo 2 ** 32.
    return np.array(rows, np.int64).astype(np.int32)


def _tiles(
    stage: Stage, design: ConvolutionDesign, tiling: Tiling, addresses: Addresses, images: int
) -> Iterator[tuple[int, ...]]:
    convolution, pieces = stage.convolution, tiling.pieces(stage)
    words = layout.SUM_WORDS if stage.keeps_sums else 1
    inputs = Maps(addresses.input, images, stage.input_shape)
    residuals = Maps(addresses.residual, images, convolution.shape)
    outputs = Maps(addresses.output, images, stage.shape, words)
    has_residual, pools = len(stage.inputs) > 1, stage.pooling != NO_POOLING
    pool_taps = (range(stage.pooling.size[0]), range(stage.pooling.size[1]))
    blocks, rule = layout.filter_blocks(stage, design), _rule(stage)
    vectors_per_word = design.lanes // design.vector

    cuts = map(runs_of, (images, *stage.shape[1:]), (tiling.images, tiling.rows, tiling.columns))
    for written in itertools.starmap(Box, itertools.product(*cuts)):
        convolved, pool_walk = _under(written, stage.pooling, pool_taps, convolution.shape)
        if stage.keeps_sums:
            pool_walk = (*pool_walk[:-1], words * len(convolved.columns))
        patches = [_under(convolved, convolution.window, piece, inputs.shape) for piece in pieces]
        address = addresses.constants
        for number, (_, vectors) in enumerate(blocks):
            first_block, part = divmod(vectors.start, vectors_per_word)
            input_blocks = ceil_div(part + len(vectors), vectors_per_word)
            settings, address = address, address + layout.setting_words(stage)
            for piece, (patch, walk) in zip(pieces, patches, strict=True):
                steps = len(vectors) * math.prod(map(len, piece))
                starts, ends = piece is pieces[0], piece is pieces[-1]
                finished = convolved.pixels if ends else 0
                yield (
                    *(*inputs.region(first_block, patch), input_blocks, inputs.block_words),
                    *(settings, layout.setting_words(stage) if finished else 0),
                    *(address, steps * design.vector),
                    *(residuals.region(number, convolved) if ends and has_residual else Region()),
                    *(*walk, part, len(vectors), convolution.padding),
                    *(steps, convolved.pixels, starts, ends),
                    *(finished, stage.keeps_sums, has_residual, stage.tables is not None, *rule),
                    *(pools, *(pool_walk if ends else [0] * len(pool_walk))),
                    *(outputs.region(number, written) if ends else Region()),
                )
                address += steps * design.vector


def _under(box: Box, window: Window, taps: Piece, shape: Shape) -> tuple[Box, tuple[int, ...]]:
    """The part of a map that lies under these taps of a box's windows, and the walk over it."""
    cells: list[range] = []
    walk = [len(box.images)]
    for axis, positions in enumerate((box.rows, box.columns)):
        stride, dilation, length = window.strides[axis], window.dilations[axis], shape[axis + 1]
        first = positions.start * stride - window.pads[axis] + taps[axis].start * dilation
        stop = first + (len(positions) - 1) * stride + (len(taps[axis]) - 1) * dilation + 1
        inside = range(min(max(first, 0), length), min(stop, length))
        if len(box.images) > 1:
            inside = range(length)
        cells.append(inside)
        start = first - inside.start
        walk += Axis(len(positions), stride, start, len(taps[axis]), dilation, len(inside))
    return Box(box.images, *cells), tuple(walk)


def _rule(stage: Stage) -> tuple[int, ...]:
    rule = stage.convolution.rescaling
    residual_multiplier, narrowing = 0, UNCHANGED
    if isinstance(rule, Requantization):
        residual_multiplier, narrowing = rule.residual_multiplier, rule.narrowing
    return residual_multiplier, narrowing.offset, narrowing.shift, narrowing.low, narrowing.high
