"""A group of decoder processes.

Threads would do for large photos, but on small ones they are slower than a single thread, and a
file that crashes a codec would take the worker with it. Plain subprocesses, unlike
`multiprocessing`, do not run the user's script again, and these end when their parent does.
"""

import os
import pickle
import queue
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from gatewright.storage.errors import GatewrightError, RunError
from gatewright.storage.images.framing import Framing
from gatewright.storage.images.portions import Chunk, Files, WrittenChunk
from gatewright.storage.locations import Location

# Starting a process costs about as much as decoding this many photos.
IMAGES_PER_DECODER = 64


class _CrashError(RunError):
    """A decoder process ended without an answer."""


class _Decoder:
    def __init__(self, framing: Framing, scratch: Path) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the process
        self._is_ready = False
        module = "gatewright.storage.images.decoder_process"
        try:
            self.process = subprocess.Popen(
                # -P keeps the user's folder off the import path.
                [sys.executable, "-P", "-m", module, str(scratch)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"},
                # Out of reach of a signal to its parent's group, it can still tidy up.
                start_new_session=True,
            )
        except OSError as error:
            raise RunError(f"Cannot start a decoder process: {error}.") from error
        self._framing = framing

    def write(self, chunk: Chunk) -> WrittenChunk:
        if not self._is_ready:
            self._ask(self._framing)
            self._is_ready = True
        written: WrittenChunk = self._ask(chunk)
        return written

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()

    def release(self) -> None:
        self.stop()
        assert self.process.stdin is not None
        assert self.process.stdout is not None
        for file in (self.process.stdin, self.process.stdout, self._log):
            with suppress(BrokenPipeError):
                file.close()

    def _ask(self, request: Framing | Chunk) -> Any:
        assert self.process.stdin is not None
        assert self.process.stdout is not None
        try:
            pickle.dump(request, self.process.stdin, pickle.HIGHEST_PROTOCOL)
            self.process.stdin.flush()
            answer = pickle.load(self.process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            self.stop()
            if self.process.returncode < 0:
                raise _CrashError(f"A decoder got signal {-self.process.returncode}.") from None
            self._log.seek(0)
            lines = self._log.read().decode(errors="replace").strip().splitlines()
            raise RunError(f"A decoder process failed: {''.join(lines[-1:])}") from None
        if isinstance(answer, GatewrightError):
            raise answer
        return answer


class Decoders:
    """Up to one process for each core, and a folder for temporary shards that goes when they do."""

    def __init__(self, framing: Framing, cores: int, images: int) -> None:
        self.count = max(1, min(cores, images // IMAGES_PER_DECODER))
        with Location(tempfile.gettempdir()).explain_errors("write"):
            self._scratch = Path(tempfile.mkdtemp(prefix="gatewright-shards-"))
        self.scratch = Location(self._scratch)
        self._framing = framing
        self._is_closed = False
        self._threads = ThreadPoolExecutor(self.count, thread_name_prefix="gatewright-decoder")
        self._all: set[_Decoder] = set()
        self._idle: queue.SimpleQueue[_Decoder] = queue.SimpleQueue()
        for _ in range(self.count):
            self._idle.put(self._start())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def submit(self, chunk: Chunk) -> "Future[WrittenChunk]":
        return self._threads.submit(self._write, chunk)

    def close(self) -> None:
        self._is_closed = True
        for decoder in list(self._all):
            decoder.stop()
        self._threads.shutdown()
        while self._all:
            self._all.pop().release()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _start(self) -> _Decoder:
        decoder = _Decoder(self._framing, self._scratch)
        self._all.add(decoder)
        return decoder

    def _write(self, chunk: Chunk) -> WrittenChunk:
        """After a crash, each file is tried alone, so that only a guilty one gets an error row."""
        with suppress(_CrashError):
            return self._on_idle_decoder(chunk)
        refused = {}
        if isinstance(chunk.images, Files):
            for position in range(len(chunk.images)):
                alone = Chunk(chunk.images[position : position + 1], None)
                if self._crashes(alone) and self._crashes(alone):
                    refused[position] = "it crashes the decoder, or is too large for its memory"
        return self._on_idle_decoder(replace(chunk, refused=refused))

    def _crashes(self, chunk: Chunk) -> bool:
        try:
            self._on_idle_decoder(chunk)
        except _CrashError:
            return True
        return False

    def _on_idle_decoder(self, chunk: Chunk) -> WrittenChunk:
        decoder = self._idle.get()
        try:
            if self._is_closed:
                raise RunError("The decoders have been stopped.")
            if decoder.process.poll() is not None:
                self._all.discard(decoder)
                decoder.release()
                decoder = self._start()
            return decoder.write(chunk)
        finally:
            self._idle.put(decoder)
