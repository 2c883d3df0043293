"""A group of decoder processes.

Threads would do for large photos, but on small ones they are slower than a single thread, and a
file that crashes a codec would take the worker with it. Plain subprocesses, unlike
`multiprocessing`, do not run the user's script again, and these end when their parent does.
"""

import fcntl
import os
import pickle
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

import psutil

from gatewright.storage.errors import GatewrightError, RunError
from gatewright.storage.images.portions import Chunk, Errors, Files, Pixels, WrittenChunk
from gatewright.storage.locations import Location

# Starting a process costs about as much as decoding this many photos.
IMAGES_PER_DECODER = 64
# A decoder that has work, and for this long neither runs nor waits for a core, is frozen.
FROZEN_SECONDS = 10.0
# Before a file gets the blame, a slow disk or store has this long to deliver it.
LAST_CHANCE_SECONDS = 40.0
WATCH_SECONDS = 0.25
# Processor time for one image. The largest that is accepted needs a fraction of it.
CPU_SECONDS = 60.0
# With this many frozen files in one chunk, the fault is the file system's.
MOST_FROZEN = 3
# Each time that a pipe has been emptied, its reader waits for the interpreter.
PIPE_BYTES = 1 << 20
ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    # The next chunk uses this one's memory again. Fresh pages cost more than packing a JPEG file.
    "MALLOC_MMAP_THRESHOLD_": str(16 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(32 << 20),
}


class _CrashError(RunError):
    """A decoder process ended without an answer."""


class _FrozenError(_CrashError):
    """A decoder process was ended because it got nowhere."""


class _Decoder:
    def __init__(self, scratch: Location) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the process
        self._is_frozen = False
        self._patience: float | None = None
        """None while it has no work."""
        self._still_seconds = self._cpu_seconds = 0.0
        module = "gatewright.storage.images.decoder_process"
        try:
            self.process = subprocess.Popen(
                # -P keeps the user's folder off the import path.
                [sys.executable, "-P", "-m", module, str(scratch), str(CPU_SECONDS)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=os.environ | ENVIRONMENT,
                # Out of reach of a signal to its parent's group, it can still tidy up.
                start_new_session=True,
            )
        except OSError as error:
            raise RunError(f"Cannot start a decoder process: {error}.") from error
        assert self.process.stdout is not None
        with suppress(PermissionError):  # A user's pipes have a limit together.
            fcntl.fcntl(self.process.stdout, fcntl.F_SETPIPE_SZ, PIPE_BYTES)

    def write(self, chunk: Chunk, patience: float) -> WrittenChunk:
        self._still_seconds, self._patience = 0.0, patience
        try:
            return self._ask(chunk)
        finally:
            self._patience = None

    def watch(self) -> None:
        """Calls are counted, not the clock, which runs on while the machine is suspended."""
        if (patience := self._patience) is None:
            return
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(self.process.pid)
            before, self._cpu_seconds = self._cpu_seconds, sum(process.cpu_times()[:2])
            is_busy = self._cpu_seconds > before or process.status() == psutil.STATUS_RUNNING
            self._still_seconds = 0.0 if is_busy else self._still_seconds + WATCH_SECONDS
            if self._still_seconds > patience:
                self._is_frozen = True
                self.process.kill()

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

    def _ask(self, chunk: Chunk) -> WrittenChunk:
        assert self.process.stdin is not None
        assert self.process.stdout is not None
        try:
            pickle.dump(chunk, self.process.stdin, pickle.HIGHEST_PROTOCOL)
            self.process.stdin.flush()
            answer: WrittenChunk | GatewrightError = pickle.load(self.process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            self.stop()
            if self._is_frozen or self.process.returncode == -signal.SIGPROF:
                raise _FrozenError("A decoder process froze, and so did the next.") from None
            if self.process.returncode < 0:
                raise _CrashError(f"A decoder got signal {-self.process.returncode}.") from None
            self._log.seek(0)
            lines = self._log.read().decode(errors="replace").strip().splitlines()
            raise RunError(f"A decoder process failed: {''.join(lines[-1:])}") from None
        if isinstance(answer, GatewrightError):
            raise answer
        return answer


class Decoders:
    """Up to one process for each core, and a folder for temporary shards that goes when they do.

    Nothing starts before `expect`. Any thread may use them.
    """

    def __init__(self, cores: int) -> None:
        self.count = 0
        self.cores = cores
        self._starting = threading.Lock()
        self._closed = threading.Event()
        self._threads = ThreadPoolExecutor(cores, thread_name_prefix="gatewright-decoder")
        self._all: set[_Decoder] = set()
        self._idle: queue.SimpleQueue[_Decoder] = queue.SimpleQueue()
        self._scratch: Path | None = None

    @property
    def scratch(self) -> Location:
        assert self._scratch is not None
        return Location(self._scratch)

    def expect(self, images: int, *, each: int = IMAGES_PER_DECODER) -> Self:
        """Have a process for `each` so many images."""
        with self._starting:
            self._require_open()
            if self._scratch is None:
                with Location(tempfile.gettempdir()).explain_errors("write"):
                    self._scratch = Path(tempfile.mkdtemp(prefix="gatewright-shards-"))
                threading.Thread(target=self._watch, name="gatewright-watch", daemon=True).start()
            while self.count < max(1, min(self.cores, images // each)):
                self._idle.put(self._start())
                self.count += 1
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def submit(self, chunk: Chunk) -> "Future[WrittenChunk]":
        return self._threads.submit(self._write, chunk)

    def map(self, chunks: Iterable[Chunk]) -> Iterator[WrittenChunk]:
        """In order, with only a few chunks drawn ahead."""
        running: deque[Future[WrittenChunk]] = deque()
        for chunk in chunks:
            running.append(self.submit(chunk))
            if len(running) > 4 * self.count:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()

    def close(self) -> None:
        with self._starting:
            self._closed.set()
        for decoder in list(self._all):
            decoder.process.kill()
        self._threads.shutdown()
        while self._all:
            self._all.pop().release()
        if self._scratch is not None:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _require_open(self) -> None:
        if self._closed.is_set():
            raise RunError("The decoders have been stopped.")

    def _start(self) -> _Decoder:
        decoder = _Decoder(self.scratch)
        self._all.add(decoder)
        return decoder

    def _watch(self) -> None:
        while not self._closed.wait(WATCH_SECONDS):
            for decoder in list(self._all):
                decoder.watch()

    def _write(self, chunk: Chunk) -> WrittenChunk:
        """After a crash, each file is tried alone, so that only a guilty one gets an error row."""
        with suppress(_CrashError):
            return self._on_idle_decoder(chunk, FROZEN_SECONDS)
        refused = {} if isinstance(chunk.images, Pixels) else self._guilty(chunk)
        return self._on_idle_decoder(replace(chunk, refused=refused), LAST_CHANCE_SECONDS)

    def _guilty(self, chunk: Chunk) -> Errors:
        files, refused, frozen = chunk.images, {}, 0
        for position in range(len(files)):
            try:
                self._try_twice(Chunk(files[position : position + 1], chunk.framing))
            except _FrozenError:
                refused[position] = "reading it freezes the decoder"
                if (frozen := frozen + 1) == MOST_FROZEN and isinstance(files, Files):
                    raise RunError(
                        f"Reading {files.location(position)} freezes the decoder, as did "
                        f"{frozen - 1} files before it. Check the disk or store that holds them."
                    ) from None
            except _CrashError:
                refused[position] = "it crashes the decoder, or is too large for its memory"
        return refused

    def _try_twice(self, chunk: Chunk) -> None:
        try:
            self._on_idle_decoder(chunk, FROZEN_SECONDS)
        except _CrashError:
            self._on_idle_decoder(chunk, LAST_CHANCE_SECONDS)

    def _on_idle_decoder(self, chunk: Chunk, patience: float) -> WrittenChunk:
        decoder = self._idle.get()
        try:
            self._require_open()
            if decoder.process.poll() is not None:
                self._all.discard(decoder)
                decoder.release()
                decoder = self._start()
            return decoder.write(chunk, patience)
        finally:
            self._idle.put(decoder)
