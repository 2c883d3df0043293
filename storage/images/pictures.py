"""One image file or array in, one framed rectangle of bytes out."""

import importlib
import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from gatewright.storage.images.colours import in_model_colours, load_eight_bits, to_eight_bits
from gatewright.storage.images.framing import Framing, Size
from gatewright.storage.images.heic import in_srgb, is_heic, read_heic
from gatewright.storage.images.pipecnn import PipeCNNFraming
from gatewright.storage.images.portions import Traits, UnusableImageError
from gatewright.storage.quiet import ignoring

Bytes = NDArray[np.uint8]
Decoded = tuple[Bytes, Traits]

# Pillow knows more, but some of those start other programs, and none holds photos.
FORMATS = ("Jpeg", "Png", "WebP", "Bmp", "Tiff", "Gif", "Ppm", "Avif")
# Where Pillow stops.
MAX_PIXELS = 178_956_970
# A thin strip would grow past this when its shorter side is enlarged.
MAX_RESIZED_PIXELS = 2**25
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_TURNED_SIDEWAYS = (5, 6, 7, 8)


def decode(file: IO[bytes], framing: Framing) -> Decoded:
    """The first frame, upright, as (height, width, channels)."""

    def opened() -> ImageFile.ImageFile:
        return Image.open(file, formats=_installed_formats())

    with _explaining_failures():
        try:
            source = opened()
        except UnidentifiedImageError:
            file.seek(0)
            if not is_heic(file.read(12)):
                raise
            file.seek(0)
            picture, has_more = read_heic(file, MAX_PIXELS)
            pixels, alpha = _upright_and_framed(picture, picture, framing)
            return pixels, alpha | (Traits.SEVERAL_FRAMES if has_more else Traits.NONE)
        full_size = _draft(source, framing) if framing.draft else None
        # The further frames of a camera's JPEG are previews and depth maps.
        has_more = source.format != "MPO" and getattr(source, "is_animated", False)
        picture, depth = load_eight_bits(source, opened, framing.bit_depth)
        pixels, alpha = _upright_and_framed(picture, source, framing, full_size)
    return pixels, depth | alpha | (Traits.SEVERAL_FRAMES if has_more else Traits.NONE)


def frame_picture(source: Image.Image, framing: Framing) -> Decoded:
    """Like `decode`, for the frame that a Pillow image is at."""
    with _explaining_failures():
        picture, depth = to_eight_bits(source, framing.bit_depth)
        picture = in_srgb(picture) if source.format == "HEIF" else picture
        pixels, alpha = _upright_and_framed(picture, source, framing)
    return pixels, depth | alpha


def portable(source: Image.Image) -> Image.Image:
    """A copy of the frame that can be sent to a decoder, and gives the same pixels there."""
    with _explaining_failures():
        picture = in_srgb(source) if source.format == "HEIF" else source.copy()
        turn = _TO_UPRIGHT.get(_orientation(source))
        if picture.mode == "P" and picture.has_transparency_data:
            picture = picture.convert("RGBA")  # Pickling drops a palette's alpha.
        picture = picture.copy() if turn is None else picture.transpose(turn)
    picture.info = {key: value for key, value in picture.info.items() if key == "transparency"}
    return picture


def _upright_and_framed(
    picture: Image.Image, source: Image.Image, framing: Framing, full_size: Size | None = None
) -> Decoded:
    picture, alpha = in_model_colours(picture, framing)
    # Read after loading, because Pillow turns a TIFF itself and then drops the tag.
    if (turn := _TO_UPRIGHT.get(_orientation(source))) is not None:
        picture = picture.transpose(turn)
    return _framed(picture, full_size or (picture.height, picture.width), framing), alpha


@contextmanager
def _explaining_failures() -> Iterator[None]:
    try:
        yield
    except UnusableImageError:
        raise
    except UnidentifiedImageError:
        raise UnusableImageError("not an image of a supported format") from None
    except Image.DecompressionBombError:
        raise UnusableImageError(f"larger than the limit of {MAX_PIXELS:,} pixels") from None
    except MemoryError:
        raise UnusableImageError("too large for the worker's memory") from None
    except Exception as error:  # noqa: BLE001 - each of Pillow's readers fails in its own way
        raise UnusableImageError(f"truncated or damaged ({str(error).strip()})") from None


def reframe(pixels: Bytes, framing: Framing) -> Decoded:
    """Frame an array of shape (height, width, channels)."""
    return frame_picture(
        Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels), framing
    )


def size_of(file: Path) -> Size | None:
    """The upright size from the file's header, or None if it has none."""
    try:
        with ignoring(), Image.open(file, formats=_installed_formats()) as picture:
            return _upright_size(picture)
    except Exception:  # noqa: BLE001 - `decode` says what is wrong with it
        return None


def jpeg_orientation(content: bytes) -> int | None:
    """From 1 to 8, or None if Pillow does not accept the file's header."""
    try:
        orientation = _orientation(Image.open(io.BytesIO(content), formats=["JPEG"]))
    except Exception:  # noqa: BLE001 - `decode` says what is wrong with it
        return None
    return orientation if orientation in _TO_UPRIGHT else 1


def resizes_height_first(size: Size, resized: Size) -> bool:
    """Pillow rounds between the two passes, so their order shows in the pixels."""
    lost_rows, lost_columns = size[0] - resized[0], size[1] - resized[1]
    return lost_rows > max(0, 2 * lost_columns) and _may_resize_height_first()


@cache
def _may_resize_height_first() -> bool:
    """Older versions always start with the width."""
    tall = Image.frombytes("L", (8, 32), bytes(at**3 % 251 for at in range(256)))
    return tall.resize((7, 9)).tobytes() == tall.resize((8, 9)).resize((7, 9)).tobytes()


@cache
def _installed_formats() -> list[str]:
    """Loading all of Pillow's readers would take several times as long."""
    for name in FORMATS:
        importlib.import_module(f"PIL.{name}ImagePlugin")
    return [name for name in map(str.upper, FORMATS) if name in Image.OPEN]


def _orientation(picture: Image.Image) -> int:
    try:
        value = picture.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, struct.error):
        return 1  # Viewers show a picture whose EXIF block is unreadable as it is stored.
    return value if isinstance(value, int) else 1


def _upright_size(picture: Image.Image) -> Size:
    width, height = picture.size
    # Pillow already reports a TIFF's size upright.
    if width == height or picture.format == "TIFF":
        return height, width
    return (width, height) if _orientation(picture) in _TURNED_SIDEWAYS else (height, width)


def _draft(picture: Image.Image, framing: Framing) -> Size | None:
    """Have a JPEG reduced as far as the framing allows. Returns its full upright size."""
    if picture.format not in ("JPEG", "MPO"):
        return None
    upright = _upright_size(picture)
    height, width = framing.resized(upright)
    is_sideways = upright != (picture.height, picture.width)
    picture.draft(None, (height, width) if is_sideways else (width, height))
    return upright


def _framed(picture: Image.Image, full_size: Size, framing: Framing) -> Bytes:
    if isinstance(framing, PipeCNNFraming):
        return framing.prepare(np.asarray(picture))
    height, width = framing.resized(full_size)
    if (picture.height, picture.width) == (height, width) == framing.crop:
        return np.asarray(picture).reshape(framing.shape)
    resample = Image.Resampling[framing.interpolation.upper()]
    top, left = framing.corner((height, width))
    crop_height, crop_width = framing.crop
    bottom, right = top + crop_height, left + crop_width
    if height * width <= MAX_RESIZED_PIXELS:
        picture = picture.resize((width, height), resample).crop((left, top, right, bottom))
    else:
        across, down = picture.width / width, picture.height / height
        box = (left * across, top * down, right * across, bottom * down)
        picture = picture.resize((crop_width, crop_height), resample, box)
    return np.asarray(picture).reshape(framing.shape)
