"""Compiles a network's kernels on several cores, the first time that it is opened.

PoCL compiles one kernel at a time in a process, mostly at its first launch, and keeps the result on
disk. So other processes launch the kernels once on zeros, and this one finds them compiled.
Nothing depends on their success: what they leave undone is compiled here, as it would be anyway.
"""

import os
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from threading import Thread

from gatewright.accel.backends import icd
from gatewright.accel.backends.opencl import compiler_process
from gatewright.accel.backends.opencl.compiler_process import Rehearsal
from gatewright.accel.backends.opencl.runtime import Runtime
from gatewright.kernels.network.graph import Network
from gatewright.kernels.sources import source_digest
from gatewright.storage.disk_cache import DiskCache

COMPILED = DiskCache("compiled", 1 << 12)
MOST_COMPILERS = 8
# Fewer layers have too few kernels to repay starting a process.
FEWEST_LAYERS = 20


class Compilers:
    """Processes start as they are needed."""

    def __init__(self, runtime: Runtime, most: int) -> None:
        self._device, self._most = icd.handles().index(runtime.context.devices[0]), most
        self._processes: list[subprocess.Popen[bytes]] = []
        self._seen: set[tuple[str, str, tuple[int, ...]]] = set()

    def rehearse(self, rehearsals: Iterable[Rehearsal]) -> None:
        waiting: deque[Rehearsal] = deque()
        # The longest first, so that the processes finish together.
        for rehearsal in sorted(rehearsals, key=lambda each: -len(each[0])):
            text, name, _, group, _ = rehearsal
            if (text, name, group) not in self._seen:
                self._seen.add((text, name, group))
                waiting.append(rehearsal)
        with suppress(OSError):
            while len(self._processes) < min(self._most, len(waiting)):
                self._processes.append(self._start())
        # An executor's threads would hold up the exit after Ctrl-C.
        threads = [Thread(target=_feed, args=(p, waiting), daemon=True) for p in self._processes]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    def close(self) -> None:
        for process in self._processes:
            with suppress(BrokenPipeError), process:
                process.kill()

    def _start(self) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            [sys.executable, "-P", "-m", compiler_process.__name__, str(self._device)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        )


@contextmanager
def compilers_for(runtime: Runtime, network: Network, cores: int) -> Iterator[Compilers | None]:
    """None where they would not help."""
    if not runtime.is_pocl or cores == 1 or len(network.layers) < FEWEST_LAYERS:
        yield None
        return
    layers = [f"{type(layer).__name__}{layer.shape}" for layer in network.layers]
    folder = os.environ.get("POCL_CACHE_DIR", "")
    key = [str(runtime.device), folder, source_digest("network"), *layers]
    if COMPILED.read(key) is not None:
        yield None
        return
    with closing(Compilers(runtime, min(cores, MOST_COMPILERS))) as compilers:
        yield compilers
    COMPILED.write(key, b"")


def _feed(process: "subprocess.Popen[bytes]", waiting: deque[Rehearsal]) -> None:
    assert process.stdin is not None
    assert process.stdout is not None
    with suppress(IndexError, BrokenPipeError):
        while process.poll() is None:
            process.stdin.write(pickle.dumps(waiting.popleft()))
            process.stdin.flush()
            if not process.stdout.read(1):
                return
