"""A decoder: `python -m gatewright.storage.images.decoder_process SCRATCH CPU_SECONDS`.

It reads pickled `Chunk`s from standard input, and answers each on standard output. When its input
closes, however its parent ended, it deletes the temporary shards and exits.
The system ends it if one image takes more than CPU_SECONDS of processor time.
"""

import io
import os
import pickle
import queue
import shutil
import signal
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import IO, Any

import numpy as np

from gatewright.kernels.images.packed_jpeg import PackedJpeg, PackedJpegs
from gatewright.storage.errors import GatewrightError, InputError, RunError
from gatewright.storage.images.baseline_jpeg import packed
from gatewright.storage.images.members import Members
from gatewright.storage.images.pictures import Decoded, decode, frame_picture, reframe
from gatewright.storage.images.pixel_shards import write_chunk
from gatewright.storage.images.portions import (
    Chunk,
    Encoded,
    Errors,
    Files,
    Pixels,
    Traits,
    UnusableImageError,
    WrittenChunk,
)
from gatewright.storage.locations import Location

# An object store is slow to answer, but answers many at once.
PARALLEL_DOWNLOADS = 8

Outcome = Decoded | PackedJpeg | str
"""Text says why an image is unusable."""

_writing = threading.Lock()


def write_decoded(chunk: Chunk, cpu_seconds: float) -> WrittenChunk:
    began = time.perf_counter()
    pixels = np.zeros((len(chunk.images), *chunk.framing.shape), np.uint8)
    errors: Errors = {}
    traits: list[Traits] = []
    jpegs: dict[int, PackedJpeg] = {}
    rows, room = 0, chunk.packed_bytes
    for position, outcome in enumerate(_outcomes(chunk, cpu_seconds)):
        if isinstance(outcome, PackedJpeg):
            jpegs[chunk.start + position] = outcome
            traits.append(Traits.NONE)
            if (room := room - len(outcome.content)) <= 0:
                break
            continue
        if isinstance(outcome, str):
            errors[position] = outcome
        else:
            pixels[rows], found = outcome
            traits.append(found)
        rows += 1
    if chunk.array is None:
        files = PackedJpegs.of(jpegs)
        return WrittenChunk(0, errors, time.perf_counter() - began, traits, pixels[:rows], files)
    with _writing:
        checksum = write_chunk(chunk.array, chunk.start, pixels)
    return WrittenChunk(checksum, errors, time.perf_counter() - began, traits)


def _outcomes(chunk: Chunk, cpu_seconds: float) -> Iterator[Outcome]:
    images = chunk.images
    if isinstance(images, Members):
        # Members that are refused are not fetched either.
        places = [(chunk.refused or {}).get(at, place) for at, place in enumerate(images.places)]
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        for content in Members(places).contents():
            yield _outcome(replace(chunk, images=Encoded([content]), refused=None), cpu_seconds, 0)
        return
    is_remote = isinstance(images, Files) and not images.location(0).is_local
    at_once = min(len(images), PARALLEL_DOWNLOADS) if is_remote else 1
    attempt = partial(_outcome, chunk, cpu_seconds * at_once)
    if at_once == 1:
        yield from map(attempt, range(len(images)))
        return
    with ThreadPoolExecutor(at_once) as threads:
        yield from threads.map(attempt, range(len(images)))


def _outcome(chunk: Chunk, cpu_seconds: float, position: int) -> Outcome:
    if chunk.refused and position in chunk.refused:
        return chunk.refused[position]
    # A codec in an endless loop never returns to Python. A busy machine does not run this clock.
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    try:
        if isinstance(chunk.images, Pixels):
            return reframe(chunk.images.values[position], chunk.framing)
        if isinstance(chunk.images, Files):
            opened = _opened(chunk.images.location(position))
        else:
            assert isinstance(chunk.images, Encoded)
            content = chunk.images.contents[position]
            if not isinstance(content, bytes):
                return (
                    content if isinstance(content, str) else frame_picture(content, chunk.framing)
                )
            opened = io.BytesIO(content)
        with opened as file:
            if not file.read(1):
                return "the file is empty"
            file.seek(0)
            if chunk.packed_bytes and (jpeg := packed(file, chunk.framing)):
                return jpeg
            file.seek(0)
            return decode(file, chunk.framing)
    except UnusableImageError as error:
        return error.message
    except OSError as error:
        return _cannot_read(error)


def _opened(location: Location) -> IO[bytes]:
    """A store that does not answer is the worker's failure, not the image's."""
    if (path := location.local_path) is not None:
        if path.exists() and not path.is_file():
            raise UnusableImageError("not an ordinary file")
        return path.open("rb")
    try:
        return io.BytesIO(location.read_bytes())
    except InputError as error:
        if isinstance(error.__cause__, OSError):
            raise UnusableImageError(_cannot_read(error.__cause__)) from None
        raise


def _cannot_read(error: OSError) -> str:
    if isinstance(error, FileNotFoundError):
        return "cannot be read (no such file)"
    return f"cannot be read ({(error.strerror or str(error)).lower()})"


def _listen(requests: "queue.SimpleQueue[Any]", scratch: str) -> None:
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            requests.put(pickle.load(sys.stdin.buffer))
    _leave(scratch)


def _leave(scratch: str) -> None:
    # A write that is under way would make its folders again.
    _writing.acquire(timeout=2)
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


def _serve(scratch: str, cpu_seconds: float) -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    warnings.simplefilter("ignore")
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests, scratch), daemon=True).start()
    answer: WrittenChunk | GatewrightError
    with suppress(BrokenPipeError):
        while True:
            try:
                answer = write_decoded(requests.get(), cpu_seconds)
            except GatewrightError as error:
                answer = error
            except Exception as error:  # noqa: BLE001 - a store's client has errors of its own
                answer = RunError(f"Cannot read the images: {type(error).__name__}: {error}")
            pickle.dump(answer, answers, pickle.HIGHEST_PROTOCOL)
            answers.flush()
    _leave(scratch)


if __name__ == "__main__":
    _serve(sys.argv[1], float(sys.argv[2]))
