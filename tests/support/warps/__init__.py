"""Run the tensor-core gradient kernels without a GPU.

The kernels are compiled for this processor, with each function that holds PTX replaced by a
stand-in. That checks their indexing, scaling and barriers. It says nothing of the PTX itself, of
a tensor core's rounding, or of speed.
"""

import ctypes
import functools
import hashlib
import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from gatewright.kernels.target import HOPPER_LOCAL_BYTES, Target
from support.prerequisites import require

# One work-group, so that it goes from block to block.
HOPPER = Target(True, 1, 1, 48 << 10, 1024, 90, proven_local_bytes=HOPPER_LOCAL_BYTES)
HERE = Path(__file__).parent
FUNCTION = re.compile(r"(?ms)^INLINE [^\n]*(?<!\})\n.*?^\}\n")
WAITING_MACRO = re.compile(r"#define AWAIT_ALL_BATCHES_BUT.*\n.*\n")


class SimulatedWarps:
    """In place of a `Runtime`. Its buffers are arrays."""

    max_buffer_bytes = 1 << 30
    device = SimpleNamespace(abilities=frozenset())
    target = HOPPER

    def __init__(self, folder):
        self._clang = shutil.which("clang-15")
        require(self._clang, "clang-15 is not installed")
        self._folder = folder
        self._library = functools.cache(self._compile)
        build = ["gcc", "-O2", "-shared", "-fPIC", HERE / "fibres.c", "-o", folder / "fibres.so"]
        subprocess.run(build, check=True)
        self._fibres = ctypes.CDLL(folder / "fibres.so")

    def _compile(self, text):
        plain = FUNCTION.sub(lambda found: "" if "asm" in found[0] else found[0], text)
        defines, first_line, bodies = WAITING_MACRO.sub("", plain).partition("#line")
        in_bulk = f"#define IN_BULK {int('mbarrier.init' in text)}\n"
        source = self._folder / f"{hashlib.sha256(text.encode()).hexdigest()}.cl"
        stand_ins = (HERE / "instructions.cl").read_text()
        source.write_text(defines + in_bulk + stand_ins + first_line + bodies)
        flags = ["-O1", "-w", "-fno-unroll-loops", "-fno-strict-aliasing", "-fPIC", "-shared"]
        inputs = [source, self._folder / "fibres.so", "-lm"]
        subprocess.run([self._clang, *flags, *inputs, "-o", f"{source}.so"], check=True)
        return ctypes.CDLL(f"{source}.so")

    def shared_kernel(self, text, name):
        return getattr(self._library(text), name)

    def allocate(self, size):
        room = np.full(size + 64, 0xFF, np.uint8)
        return room[-room.ctypes.data % 64 :][:size]

    allocate_lasting = allocate

    def pinned_zeros(self, count, dtype):
        return np.zeros(count, dtype)

    def upload(self, array):
        buffer = self.allocate(array.nbytes)
        self.write(buffer, array)
        return buffer

    def write(self, buffer, array, offset=0):
        buffer[offset : offset + array.nbytes] = np.ravel(array).view(np.uint8)

    def start_write(self, buffer, array):
        self.write(buffer, array)

    def refilled(self, buffer, array):
        self.write(buffer, array)
        return buffer

    def read(self, buffer, into):
        into[...] = buffer.view(into.dtype)

    def launch(self, kernel, items, group, *arguments):
        number = next((given for given in arguments if isinstance(given, np.float32)), 0)
        words = [
            given.ctypes.data if isinstance(given, np.ndarray) else int(given)
            for given in arguments
            if given is not number
        ]
        sizes = (items[0] // group[0], group[0])
        packed = (ctypes.c_long * 10)(*words)
        assert self._fibres.launch(kernel, *sizes, packed, ctypes.c_float(number)) == 0
