"""Compiles a network's kernels on several cores, the first time that it is opened.

PoCL compiles one kernel at a time in a process, mostly at its first launch, and NVIDIA's driver
little more. Both keep the result on disk. So other processes do it, and this one finds it done.
Nothing depends on their success: what they leave undone is compiled here, as it would be anyway.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from queue import SimpleQueue
from threading import Event, Lock, Thread

from gatewright.accel.backends import icd
from gatewright.accel.backends.opencl import compiler_process
from gatewright.accel.backends.opencl.compiler_process import Rehearsal
from gatewright.accel.backends.opencl.runtime import Runtime
from gatewright.kernels.network.graph import Network
from gatewright.storage.disk_cache import DiskCache, can_be_written

COMPILED = DiskCache("compiled", 1 << 12)
RUNTIME_CACHES = ("POCL_CACHE_DIR", "CUDA_CACHE_PATH")
MOST_COMPILERS = 8
# On a CPU, fewer layers have too few kernels to repay starting a process.
FEWEST_LAYERS = 20
# Each process has a context of its own, which takes up to an eighth of this from a GPU.
MEMORY_FOR_EACH = 4 << 30
_Process = subprocess.Popen[bytes]


class Compilers:
    """Processes start as they are needed. Threads may share them."""

    def __init__(self, runtime: Runtime, most: int) -> None:
        self._runtime, self._most = runtime, most
        self._processes: list[_Process] = []
        self._ended: dict[str, Event] = {}
        self._waiting: SimpleQueue[tuple[Rehearsal, Event] | None] = SimpleQueue()
        self._lock = Lock()

    def rehearse(self, rehearsals: Iterable[Rehearsal]) -> None:
        """Returns at once if an earlier run has made the same ones."""
        distinct = {self._name(each): each for each in rehearsals}
        folders = [os.environ.get(name, "") for name in RUNTIME_CACHES]
        key = [str(self._runtime.device), *folders, *sorted(distinct)]
        if COMPILED.read(key) is not None:
            return
        with self._lock:
            # The longest first, so that the processes finish together.
            for name in sorted(distinct.keys() - self._ended.keys(), key=len, reverse=True):
                self._ended[name] = Event()
                self._waiting.put((distinct[name], self._ended[name]))
            unfinished = sum(not ended.is_set() for ended in self._ended.values())
            with suppress(OSError):
                while len(self._processes) < min(self._most, unfinished):
                    self._start()
        for name in distinct if self._processes else ():
            self._ended[name].wait()
        COMPILED.write(key, b"")

    def close(self) -> None:
        """Their threads await their end, which on a GPU takes half a second."""
        for process in self._processes:
            process.kill()
        for _ in self._processes:
            self._waiting.put(None)

    def _name(self, rehearsal: Rehearsal) -> str:
        """Of what is compiled: a program, or in PoCL a kernel for one size of work-group."""
        text, kernel, _, group, _ = rehearsal
        return f"{text} {kernel} {group}" if self._runtime.is_pocl else text

    def _start(self) -> None:
        device = icd.handles().index(self._runtime.context.devices[0])
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", compiler_process.__name__, str(device)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            # PoCL compiles on its own threads, and pinned ones would crowd the first core.
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1", icd.POCL_PINNING: "0"},
        )
        self._processes.append(process)
        # An executor's threads would hold up the exit after Ctrl-C.
        Thread(target=self._feed, args=(process,), daemon=True).start()

    def _feed(self, process: _Process) -> None:
        assert process.stdin is not None
        assert process.stdout is not None
        with suppress(BrokenPipeError), process:
            for rehearsal, ended in iter(self._waiting.get, None):
                if process.poll() is not None and any(p.poll() is None for p in self._processes):
                    self._waiting.put((rehearsal, ended))
                    return
                with suppress(BrokenPipeError):
                    process.stdin.write(pickle.dumps(rehearsal))
                    process.stdin.flush()
                    process.stdout.read(1)
                ended.set()


@contextmanager
def compilers_for(runtime: Runtime, network: Network, cores: int) -> Iterator[Compilers | None]:
    """None where they would not help."""
    most = min(cores, MOST_COMPILERS)
    if runtime.is_pocl:
        would_help = len(network.layers) >= FEWEST_LAYERS
    else:
        would_help = runtime.device.kind == "gpu" and can_be_written()
        most = min(most, runtime.device.memory_bytes // MEMORY_FOR_EACH)
    if not would_help or most < 2:
        yield None
        return
    with closing(Compilers(runtime, most)) as compilers:
        yield compilers
