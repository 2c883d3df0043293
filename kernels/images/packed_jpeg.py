"""A baseline JPEG file and the crop that is wanted of it, laid out for the kernels.

A packed file is a `Header`, the quantisation and Huffman tables, the ends of the scan's segments,
the taps for both axes, and the scan in 32-bit words. `packed_jpeg.cl` reads it.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from gatewright.kernels.images.resampling import WEIGHT_BITS, Taps
from gatewright.kernels.sources import program_text

COMPONENTS = 3
STEPS_BYTES, TABLE_BYTES = 2 * 64, 16 + 256
# The kernels read ahead of the last code.
SPARE_WORDS = 4
# By EXIF orientation: whether the upright picture's rows are stored as columns, and whether the
# stored x and y then run backwards.
ORIENTATIONS = {
    1: (False, False, False),
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, False, True),
    7: (True, True, True),
    8: (True, True, False),
}


class Component(NamedTuple):
    steps: bytes
    """Of quantisation: 64 uint16, in zigzag order."""
    dc_table: bytes
    """The number of codes of each length, and then their symbols."""
    ac_table: bytes


@dataclass(frozen=True)
class Baseline:
    """Grey, or YCbCr with one block of each chroma in an MCU."""

    width: int
    height: int
    luma_across: int
    luma_down: int
    """Blocks in an MCU: 1 or 2 each way."""
    components: Sequence[Component]
    restart_mcus: int
    scan: NDArray[np.uint8]
    """Without stuffed bytes and restart markers."""
    ends: NDArray[np.intp]
    """Of each segment between those markers, in bytes. None is empty."""


class Header(NamedTuple):
    width: int
    height: int
    components: int
    luma_across: int
    luma_down: int
    mcus_across: int
    mcus_down: int
    restart_blocks: int
    segments: int
    left_mcu: int
    top_mcu: int
    needed_across: int
    needed_down: int
    is_transposed: bool
    mirrors_x: bool
    mirrors_y: bool
    first_row: int
    rows: int
    resized_width: int
    resized_height: int
    is_transposed_back: bool
    ends_at: int
    column_taps_at: int
    row_taps_at: int
    scan_at: int
    planes_at: int
    rows_at: int


_HEADER = struct.Struct(f"{len(Header._fields)}i")
_FIXED_BYTES = _HEADER.size + COMPONENTS * (STEPS_BYTES + 2 * TABLE_BYTES)


class PackedJpeg(NamedTuple):
    content: bytes
    workspace_words: int


@dataclass(frozen=True)
class PackedJpegs:
    """Several, end to end."""

    words: NDArray[np.uint32]
    sizes: NDArray[np.int64]
    """For each, its words here and in the workspace."""
    pictures: NDArray[np.int64]
    """The number of the picture that each becomes."""

    @classmethod
    def of(cls, files: dict[int, PackedJpeg]) -> Self:
        words = np.frombuffer(b"".join(file.content for file in files.values()), np.uint32)
        sizes = [(len(file.content) // 4, file.workspace_words) for file in files.values()]
        return cls(words, np.array(sizes, np.int64).reshape(-1, 2), np.array([*files], np.int64))


def pack(
    jpeg: Baseline, orientation: int, columns: Taps, rows: Taps, *, height_first: bool
) -> PackedJpeg:
    """The taps give the columns and the rows of the upright picture."""
    is_transposed, mirrors_x, mirrors_y = ORIENTATIONS[orientation]
    if height_first:
        columns, rows, is_transposed = rows, columns, not is_transposed
    along_x, along_y = (rows, columns) if is_transposed else (columns, rows)
    across = _needed_mcus(along_x.inputs, jpeg.width, jpeg.luma_across, mirrors_x)
    down = _needed_mcus(along_y.inputs, jpeg.height, jpeg.luma_down, mirrors_y)
    mcus_across, mcus_down = mcus(jpeg.width, jpeg.luma_across), mcus(jpeg.height, jpeg.luma_down)
    mcu_blocks = jpeg.luma_across * jpeg.luma_down + len(jpeg.components) - 1
    blocks = mcus_across * mcus_down * mcu_blocks

    ends = np.append(8 * jpeg.ends, 2**32 - 1).astype(np.uint32).tobytes()
    scan = np.zeros(len(jpeg.scan) // 4 + SPARE_WORDS, ">u4")
    scan.view(np.uint8)[: len(jpeg.scan)] = jpeg.scan
    column_taps_at = (_FIXED_BYTES + len(ends)) // 4
    row_taps_at = column_taps_at + len(columns.table) // 4
    header = Header(
        jpeg.width,
        jpeg.height,
        len(jpeg.components),
        jpeg.luma_across,
        jpeg.luma_down,
        mcus_across,
        mcus_down,
        restart_blocks=jpeg.restart_mcus * mcu_blocks,
        segments=len(jpeg.ends),
        left_mcu=across.start,
        top_mcu=down.start,
        needed_across=len(across),
        needed_down=len(down),
        is_transposed=is_transposed,
        mirrors_x=mirrors_x,
        mirrors_y=mirrors_y,
        first_row=rows.inputs.start,
        rows=len(rows.inputs),
        resized_width=columns.outputs,
        resized_height=rows.outputs,
        is_transposed_back=height_first,
        ends_at=_FIXED_BYTES // 4,
        column_taps_at=column_taps_at,
        row_taps_at=row_taps_at,
        scan_at=row_taps_at + len(rows.table) // 4,
        planes_at=2 * blocks,
        rows_at=(2 + 16) * blocks,
    )
    three = [*jpeg.components, *jpeg.components, *jpeg.components][:COMPONENTS]
    steps = (each.steps for each in three)
    tables = (table.ljust(TABLE_BYTES, b"\0") for each in three for table in each[1:])
    parts = [_HEADER.pack(*header), *steps, *tables, ends, columns.table, rows.table]
    workspace_words = header.rows_at + header.rows * columns.outputs
    content = b"".join([*parts, scan.astype(np.uint32).data])
    return PackedJpeg(
        content, workspace_words + workspace_words % 2
    )  # Blocks are in pairs of words.


def mcus(pixels: int, luma_blocks: int) -> int:
    return -(-pixels // (8 * luma_blocks))


def _needed_mcus(inputs: range, size: int, luma_blocks: int, is_mirrored: bool) -> range:
    """Chroma is interpolated, so a pixel's neighbours count too."""
    start, stop = inputs.start, inputs.stop
    if is_mirrored:
        start, stop = size - stop, size - start
    return range(max(0, start - 1) // (8 * luma_blocks), mcus(min(size, stop + 1), luma_blocks))


def program(pieces: int, group_items: int) -> str:
    """`pieces` is the size of a work-group of `find_blocks`, and `group_items` of the others."""

    def along_diagonals(place: int) -> tuple[int, int]:
        y, x = divmod(place, 8)
        return x + y, y if (x + y) % 2 else x

    constants: dict[str, int | str] = {
        "PIECES": pieces,
        "GROUP_ITEMS": group_items,
        "WEIGHT_BITS": WEIGHT_BITS,
        "ZIGZAG_ORDER": ", ".join(map(str, sorted(range(64), key=along_diagonals))),
    }
    names = ("packed_jpeg", "find_blocks", "decode_blocks", "resize")
    return program_text(*(f"images/{name}.cl" for name in names), constants=constants)
