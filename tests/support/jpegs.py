"""Seeded JPEG files, sound and damaged, and a device's pixels for them beside Pillow's."""

import io

import numpy as np
from PIL import ExifTags, Image

from gatewright.accel.jpeg_check import decoded_on_device
from gatewright.storage.images.framing import Framing
from gatewright.storage.images.pictures import decode
from support.images import encoded, noise

CROP = (20, 28)
FRAME, SCAN = b"\xff\xc0\x00\x11\x08", b"\xff\xda"


def jpeg(seed, height=48, width=64, mode="RGB", orientation=1, grain=3, **settings):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    picture = Image.fromarray(noise(seed, height // grain + 1, width // grain + 1))
    return encoded(picture.resize((width, height)).convert(mode), "JPEG", exif=exif, **settings)


def with_chroma_halved_downwards(seed, height, width):
    """Pillow cannot write 4:4:0, but a 4:2:2 file of the transposed size has as many MCUs."""
    content = bytearray(jpeg(seed, width, height, subsampling="4:2:2"))
    at = content.index(FRAME) + len(FRAME)
    content[at : at + 7] = [*height.to_bytes(2), *width.to_bytes(2), 3, 1, 0x12]
    return bytes(content)


def varied(count, largest=150, seed=0):
    """Files, each with a framing."""
    random = np.random.default_rng(seed)

    def any_of(*choices):
        return choices[random.integers(len(choices))]

    for number in range(count):
        size = random.integers(5, largest, 2).tolist()
        framing = Framing(CROP, any_of(28, 40, 90, CROP, (33, 41)), any_of("bilinear", "bicubic"))
        settings = {
            "mode": any_of("RGB", "RGB", "RGB", "L"),
            "orientation": number % 9,
            "grain": any_of(1, 2, 8, 40),
            "quality": any_of(5, 50, 75, 95, 100),
            "subsampling": any_of("4:4:4", "4:2:2", "4:2:0"),
            "optimize": any_of(False, True),
            "restart_marker_blocks": any_of(0, 0, 1, 7),
        }
        is_rare = number % 10 == 9
        file = with_chroma_halved_downwards(number, *size) if is_rare else None
        yield file or jpeg(number, *size, **settings), framing


def damaged(count, largest=60, seed=0):
    """A few bytes are changed, added or dropped: in half of the files within the scan."""
    random = np.random.default_rng(seed)
    for number, (file, framing) in enumerate(varied(count, largest, seed)):
        content = bytearray(file)
        for _ in range(random.integers(1, 3)):
            at = random.integers(file.index(SCAN) if number % 2 else 0, len(content))
            if random.random() < 0.6:
                content[at] ^= 1 << int(random.integers(8))
            else:
                content[at : at + random.integers(3)] = random.bytes(random.integers(4))
        yield bytes(content), framing


def left_to_pillow(decoder, cases):
    """The cases that the device does not take. All others must have Pillow's pixels."""
    cases = list(cases)
    pixels, left = decoded_on_device(decoder, cases)
    for number, (file, framing) in enumerate(cases):
        if number not in left:
            assert np.array_equal(pixels[number], decode(io.BytesIO(file), framing)[0]), number
    return left
