"""Picks out the JPEG files that a device can decode to Pillow's very pixels, and packs them.

Anything unusual, in the header or between the markers of the scan, leaves a file to Pillow, which
decides whether it is usable and what to say if not.
"""

import io
import struct
from collections.abc import Iterator
from functools import lru_cache
from typing import IO

import numpy as np
from numpy.typing import NDArray

from gatewright.kernels.images.packed_jpeg import (
    ORIENTATIONS,
    Baseline,
    Component,
    PackedJpeg,
    mcus,
    pack,
)
from gatewright.kernels.images.resampling import FILTERS, taps
from gatewright.storage.images.framing import Framing
from gatewright.storage.images.pictures import (
    MAX_RESIZED_PIXELS,
    jpeg_orientation,
    resizes_height_first,
)

START = b"\xff\xd8\xff"
SEQUENTIAL_FRAMES, HUFFMAN_TABLES, FIRST_RESTART, END = (0xC0, 0xC1), 0xC4, 0xD0, 0xD9
SCAN, STEPS, RESTART_INTERVAL, ADOBE, COMMENT = 0xDA, 0xDB, 0xDD, 0xEE, 0xFE
APPLICATIONS = range(0xE0, 0xF0)
MAX_FILE_BYTES = 32 << 20
# libjpeg does not interpolate the chroma of a narrower picture, and refuses a larger one.
SIDES = range(5, 65_501)
# Pillow's versions differ in how they resize a much longer strip.
MOST_ELONGATED = 50
LUMA_SAMPLINGS = (0x11, 0x21, 0x12, 0x22)


class _UnusualError(Exception):
    pass


def suits_device(framing: Framing) -> bool:
    is_plain = type(framing) is Framing and not framing.draft
    return is_plain and framing.channels == 3 and framing.interpolation in FILTERS


def packed(file: IO[bytes], framing: Framing) -> PackedJpeg | None:
    """None if the file is for Pillow. The framing must suit a device."""
    if file.read(len(START)) != START or file.seek(0, io.SEEK_END) > MAX_FILE_BYTES:
        return None
    file.seek(0)
    content = file.read()
    try:
        jpeg = _parsed(content)
    except (_UnusualError, LookupError, struct.error):
        return None
    if (orientation := jpeg_orientation(content)) is None:
        return None
    size = (jpeg.width, jpeg.height) if ORIENTATIONS[orientation][0] else (jpeg.height, jpeg.width)
    resized, (height, width) = framing.resized(size), framing.crop
    if resized[0] < height or resized[1] < width or resized[0] * resized[1] > MAX_RESIZED_PIXELS:
        return None
    top, left = framing.corner(resized)
    rows = taps(size[0], resized[0], range(top, top + height), framing.interpolation)
    columns = taps(size[1], resized[1], range(left, left + width), framing.interpolation)
    return pack(jpeg, orientation, columns, rows, height_first=resizes_height_first(size, resized))


def _expect(condition: object) -> None:
    if not condition:
        raise _UnusualError


def _parsed(content: bytes) -> Baseline:
    steps: dict[int, bytes] = {}
    tables: dict[int, bytes] = {}
    frame, interval, may_be_rgb, at = b"", 0, False, 2
    while True:
        mark, marker, length = struct.unpack_from(">BBH", content, at)
        body, at = content[at + 4 : at + 2 + length], at + 2 + length
        _expect(mark == 0xFF and len(body) == length - 2)
        if marker == SCAN:
            break
        if marker == STEPS:
            steps.update(_step_tables(body))
        elif marker == HUFFMAN_TABLES:
            tables.update(_huffman_tables(body))
        elif marker == RESTART_INTERVAL:
            (interval,) = struct.unpack(">H", body)
        elif marker in SEQUENTIAL_FRAMES:
            _expect(body and not frame)
            frame = body
        elif marker == ADOBE and body.startswith(b"Adobe"):
            may_be_rgb |= body[11] != 1
        else:
            _expect(marker in APPLICATIONS or marker == COMMENT)

    bits, height, width, count = struct.unpack_from(">BHHB", frame)
    names, samplings, step_numbers = frame[6::3], frame[7::3], frame[8::3]
    _expect(bits == 8 and count in (1, 3) and len(frame) == 6 + 3 * count)
    _expect(height in SIDES and width in SIDES)
    _expect(max(height, width) <= MOST_ELONGATED * min(height, width))
    _expect(len(set(names)) == count and (count == 1 or not (may_be_rgb or names == b"RGB")))
    _expect(samplings[0] in LUMA_SAMPLINGS and set(samplings[1:]) <= {0x11})
    # One scan, of all the components in their order and all the coefficients.
    _expect(len(body) == 4 + 2 * count and body[0] == count)
    _expect(body[1:-3:2] == names and body[-3:] == bytes([0, 63, 0]))
    components = [
        Component(steps[number], tables[both >> 4 & 3], tables[0x10 | both & 3])
        for number, both in zip(step_numbers, body[2:-3:2], strict=True)
    ]
    _expect(not any(both & 0xCC for both in body[2:-3:2]))
    across, down = divmod(samplings[0], 16) if count == 3 else (1, 1)
    total = mcus(width, across) * mcus(height, down)
    scan, ends = _unstuffed(np.frombuffer(content, np.uint8, offset=at))
    _expect(len(ends) == -(-total // (interval or total)))
    return Baseline(width, height, across, down, components, interval or total, scan, ends)


def _step_tables(body: bytes) -> Iterator[tuple[int, bytes]]:
    while body:
        is_wide, number = divmod(body[0], 16)
        size = 128 if is_wide else 64
        _expect(is_wide < 2 and number < 4 and len(body) > size)
        steps = np.frombuffer(body, ">u2" if is_wide else "u1", 64, offset=1)
        yield number, steps.astype(np.uint16).tobytes()
        body = body[1 + size :]


@lru_cache(maxsize=16)
def _huffman_tables(body: bytes) -> list[tuple[int, bytes]]:
    tables = []
    while body:
        name, counts = body[0], body[1:17]
        stop = 17 + sum(counts)
        _expect(name & 0xEC == 0 and stop <= min(len(body), 17 + 256))
        # The codes must leave room for the one of all ones.
        _expect(sum(count << (15 - shorter) for shorter, count in enumerate(counts)) < 1 << 16)
        _expect(name & 0x10 or max(body[17:stop], default=0) < 16)
        tables.append((name, body[1:stop]))
        body = body[stop:]
    return tables


def _unstuffed(data: NDArray[np.uint8]) -> tuple[NDArray[np.uint8], NDArray[np.intp]]:
    """The coded bytes up to the end of the image, and where each segment of them ends."""
    marks = np.flatnonzero(data[:-1] == 0xFF)
    following = data[marks + 1]
    last = np.flatnonzero(following == END)[0]
    kept = np.ones(marks[last], np.bool_)
    kept[marks[:last] + 1] = False
    restarts = np.flatnonzero(following[:last])
    _expect((following[restarts] == FIRST_RESTART + np.arange(len(restarts)) % 8).all())
    kept[marks[restarts]] = False
    closing = np.append(restarts, last)
    # Each mark before has lost one byte, and each restart marker another.
    ends = marks[closing] - closing - np.arange(len(closing))
    _expect(ends[0] > 0 and (ends[1:] > ends[:-1]).all())
    return data[: len(kept)][kept], ends
