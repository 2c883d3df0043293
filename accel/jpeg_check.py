"""The known answer for a device's JPEG decoder: the pixels that the installed Pillow gives."""

import io
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from gatewright.accel.checks import Attempt, Check, against
from gatewright.kernels.images.packed_jpeg import PackedJpegs
from gatewright.storage.images.baseline_jpeg import packed
from gatewright.storage.images.device_pictures import JpegDecoder
from gatewright.storage.images.framing import Framing
from gatewright.storage.images.pictures import decode

CROP = (24, 30)
FRAMINGS = (Framing(CROP, 33), Framing(CROP, CROP, "bicubic"))
# Height, width, mode, EXIF orientation, and how Pillow is to save it.
FILES: Sequence[tuple[int, int, str, int, dict[str, Any]]] = (
    (101, 135, "RGB", 1, {"subsampling": "4:2:0", "quality": 90}),
    (45, 98, "RGB", 6, {"subsampling": "4:2:2", "restart_marker_blocks": 3}),
    (19, 22, "RGB", 3, {"subsampling": "4:4:4", "optimize": True}),
    (50, 41, "L", 1, {}),
)


def jpeg_check(open_decoder: Callable[[], JpegDecoder]) -> Check:
    def start() -> AbstractContextManager[Attempt]:
        random, cases = np.random.default_rng(0), []
        for height, width, mode, orientation, options in FILES:
            noise = Image.fromarray(random.integers(0, 256, (height // 2, width // 2, 3), np.uint8))
            file, exif = io.BytesIO(), Image.Exif()
            exif[ExifTags.Base.Orientation] = orientation
            noise.resize((width, height)).convert(mode).save(file, "JPEG", exif=exif, **options)
            cases += [(file.getvalue(), framing) for framing in FRAMINGS]
        expected = np.stack([decode(io.BytesIO(file), framing)[0] for file, framing in cases])
        decoder = open_decoder()
        return nullcontext(against(expected, lambda: decoded_on_device(decoder, cases)[0]))

    return Check("JPEG decoder", f"{len(FILES)} kinds of file, against Pillow", 0, start)


def decoded_on_device(
    decoder: JpegDecoder, cases: Sequence[tuple[bytes, Framing]]
) -> tuple[NDArray[np.uint8], list[int]]:
    """The pictures, which have one shape, and which of them are black as they are for Pillow."""
    shape = (len(cases), *cases[0][1].shape)
    files = {at: packed(io.BytesIO(file), framing) for at, (file, framing) in enumerate(cases)}
    taken = {at: file for at, file in files.items() if file is not None}
    pictures = decoder.pictures(shape)
    left = sorted([*files.keys() - taken, *decoder.decode([PackedJpegs.of(taken)], pictures)])
    pixels = pictures.pick(np.arange(shape[1] * shape[2])).reshape(shape)
    pixels[left] = 0
    return pixels, left
