"""Turns portions into arrays in the background, while the device works on earlier ones."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from gatewright.kernels.network.opencl.moves import PixelScaling
from gatewright.storage.errors import RunError
from gatewright.storage.images.baseline_jpeg import suits_device
from gatewright.storage.images.decoders import IMAGES_PER_DECODER, Decoders
from gatewright.storage.images.device_pictures import DevicePictures, JpegDecoder
from gatewright.storage.images.framing import Framing
from gatewright.storage.images.pixel_shards import create_pixels, read_chunks, read_plain_chunk
from gatewright.storage.images.portions import (
    Chunk,
    Errors,
    Pixels,
    Portion,
    StoredRows,
    Tensors,
    Traits,
    Undecoded,
)
from gatewright.storage.locations import Location

PORTIONS_AHEAD = 4
SMALLEST_CHUNK = 8
BYTES_PER_DECODER = 16 << 20
# A pipe passes this many pictures in less time than importing zarr takes.
MOST_PIPED = 256
# Fewer images do not repay building and checking a device's JPEG decoder.
FEWEST_FOR_DEVICE = 32
# Of a portion's JPEG files, about this much is on its way to a device at once.
PACKED_BYTES = 128 << 20
Result = TypeVar("Result")


@dataclass(frozen=True)
class Loaded:
    values: NDArray[Any] | DevicePictures
    errors: Errors = field(default_factory=dict)
    seconds: float = 0.0
    """The time that it took up of all the decoders together."""
    traits: Traits = Traits.NONE


@dataclass(frozen=True)
class Feeding:
    """How a job's images become a network's input."""

    framing: Framing | None = None
    """None where the images need no decoding or resizing."""
    scaling: PixelScaling | None = None
    """None for ready tensors."""
    witnesses: Sequence[Location] = ()
    """A few of the files, which the driver can see."""
    images: int = 1
    file_bytes: int = 0
    """Of a typical image file, if that is known."""

    @property
    def suits_jpeg_decoder(self) -> bool:
        is_large = self.images >= FEWEST_FOR_DEVICE
        return is_large and self.framing is not None and suits_device(self.framing)

    def unseen_file(self) -> Location | None:
        return next((file for file in self.witnesses if not file.exists()), None)


class Loader:
    """Serves one job after another, so each portion comes with its job's `Feeding`."""

    def __init__(self, cores: int) -> None:
        self._decoders = Decoders(cores)
        self._threads = ThreadPoolExecutor(PORTIONS_AHEAD, thread_name_prefix="gatewright-loader")
        self._numbers = itertools.count()
        self._seen: Sequence[Location] = ()

    def start_decoders(self, feeding: Feeding) -> None:
        if feeding.framing is not None:
            self._decoders_for(feeding)

    def _decoders_for(self, feeding: Feeding) -> Decoders:
        """Large photos repay a process sooner."""
        each = BYTES_PER_DECODER // max(1, feeding.file_bytes)
        return self._decoders.expect(feeding.images, each=min(max(each, 1), IMAGES_PER_DECODER))

    def in_background(self, work: Callable[[], Result]) -> "Future[Result]":
        return self._threads.submit(work)

    def load_all(self, portions: Iterable[Portion], feeding: Feeding) -> Iterator[Loaded]:
        return self._threads.map(lambda portion: self.load(portion, feeding), portions)

    def close(self) -> None:
        self._decoders.close()
        self._threads.shutdown()
        if self._decoders.count:
            self._decoders.scratch.remove()

    def load(self, portion: Portion, feeding: Feeding, device: JpegDecoder | None = None) -> Loaded:
        """A `device` decodes what it can, and then holds all of the portion's pictures."""
        if feeding.witnesses != self._seen:
            if (file := feeding.unseen_file()) is not None:
                raise RunError(f"The worker cannot see {file}.")
            self._seen = feeding.witnesses
        if isinstance(portion, StoredRows):
            return self._read(portion, feeding)
        if isinstance(portion, Tensors) or (isinstance(portion, Pixels) and not feeding.framing):
            return Loaded(portion.values)
        if device is None or isinstance(portion, Pixels):
            loaded = self._decode(portion, feeding)
        else:
            loaded = self._decode_on_device(portion, feeding, device)
        files = feeding.witnesses
        if loaded.errors and files and not any(file.exists() for file in files):
            raise RunError(f"The worker can no longer see {files[0].parent}.")
        return loaded

    def _read(self, stored: StoredRows, feeding: Feeding) -> Loaded:
        began = time.perf_counter()
        pixels = read_chunks(stored.array, stored.first_chunk, stored.checksums)
        seconds = (time.perf_counter() - began) / PORTIONS_AHEAD
        loaded = self.load(Pixels(pixels[stored.rows.start : stored.rows.stop]), feeding)
        return Loaded(loaded.values, loaded.errors | stored.errors, seconds + loaded.seconds)

    def _decode(self, images: Undecoded | Pixels, feeding: Feeding) -> Loaded:
        """Every decoder writes a chunk of one temporary shard, or in a small job sends it."""
        decoders, framing = self._decoders_for(feeding), feeding.framing
        assert framing is not None
        rows = min(len(images), max(SMALLEST_CHUNK, -(-len(images) // decoders.count)))
        starts = range(0, len(images), rows)
        pixels, shard = np.empty((len(images), *framing.shape), np.uint8), None
        if feeding.images > MOST_PIPED:
            shard = decoders.scratch / f"{next(self._numbers)}.zarr"
            create_pixels(shard, pixels.shape, rows, kept=False)
        chunks = [Chunk(images[at : at + rows], framing, shard, at) for at in starts]
        futures = list(map(decoders.submit, chunks))
        errors: Errors = {}
        seconds, traits = 0.0, Traits.NONE
        for number, (start, future) in enumerate(zip(starts, futures, strict=True)):
            chunk, own = future.result(), pixels[start : start + rows]
            if shard is None:
                assert chunk.pixels is not None
                own[...] = chunk.pixels
            elif not read_plain_chunk(shard, number, chunk.checksum, own):
                raise RunError(f"The temporary shard {shard} was deleted or changed.")
            errors.update({start + position: why for position, why in chunk.errors.items()})
            seconds += chunk.seconds / decoders.count
            traits |= chunk.traits
        if shard is not None:
            shard.remove()
        return Loaded(pixels, errors, seconds, traits)

    def _decode_on_device(self, images: Undecoded, feeding: Feeding, device: JpegDecoder) -> Loaded:
        """The decoders pack JPEG files and decode the others. What they do not get to, and what
        the device refuses, goes to them again."""
        decoders, framing = self._decoders_for(feeding), feeding.framing
        assert framing is not None
        pictures = device.pictures((len(images), *framing.shape))
        rows = max(SMALLEST_CHUNK, -(-len(images) // decoders.count))
        whole = Chunk(images, framing, packed_bytes=PACKED_BYTES // decoders.count)
        chunks = [whole.part(at, at + rows) for at in range(0, len(images), rows)]
        errors: Errors = {}
        seconds, traits = 0.0, Traits.NONE
        while chunks:
            jpegs, again = [], []
            for chunk, done in zip(chunks, decoders.map(chunks), strict=True):
                assert done.jpegs is not None
                assert done.pixels is not None
                jpegs.append(done.jpegs)
                count = len(done.jpegs.pictures) + len(done.pixels)
                others = np.setdiff1d(chunk.start + np.arange(count), done.jpegs.pictures)
                _write_runs(pictures, others, done.pixels)
                if count < len(chunk.images):
                    again.append(chunk.part(count, len(chunk.images)))
                errors.update({chunk.start + at: why for at, why in done.errors.items()})
                seconds += done.seconds / decoders.count
                traits |= done.traits
            refused = device.decode(jpegs, pictures)
            chunks = again + [replace(whole.part(at, at + 1), packed_bytes=0) for at in refused]
        return Loaded(pictures, errors, seconds, traits)


def _write_runs(pictures: DevicePictures, rows: NDArray[Any], pixels: NDArray[np.uint8]) -> None:
    """One copy for each run of consecutive rows."""
    firsts = np.flatnonzero(np.diff(rows, prepend=-2) > 1).tolist()
    for start, stop in itertools.pairwise([*firsts, len(rows)]):
        pictures[rows[start] :].write(pixels[start:stop])
