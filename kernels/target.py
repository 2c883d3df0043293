"""What tile rules know about a device, and arrays that it can work in."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

# For a CPU that reports no cache, or one past belief.
USUAL_CACHE_BYTES = 512 << 10
SMALLEST_CACHE_BYTES, LARGEST_CACHE_BYTES = 64 << 10, 4 << 20
FIRST_WITH_TENSOR_CORES = 80
HOPPER = 90
# A multiprocessor's. Some of NVIDIA's drivers give all of it to one kernel, yet report 48 KiB.
HOPPER_LOCAL_BYTES = 226 << 10
# For compilers that keep a few bytes of local memory for themselves.
COMPILER_LOCAL_BYTES = 256
PAGE_BYTES = 4096


@dataclass(frozen=True)
class Target:
    """A device's shape. Any size may be 0: some runtimes report that."""

    is_gpu: bool = False
    compute_units: int = 0
    vector_floats: int = 0
    """Floats in one native vector: 16 with AVX-512, 8 with AVX2."""
    local_bytes: int = 0
    """As reported. Tiles go by `usable_local_bytes`."""
    max_group_items: int = 0
    nvidia_architecture: int = 0
    """90 for compute capability 9.0; 0 where inline PTX is not available."""
    clang_builtins: bool = False
    """Whether the compiler is known to accept `__builtin_prefetch` and its kin."""
    assembly_lanes: int = 0
    """32-bit lanes that inline x86 assembly may use: 16 with AVX-512, 8 with AVX2, or else 0."""
    has_vnni: bool = False
    """Whether that assembly may use `vpdpbusd`, at that width."""
    cache_bytes: int = 0
    """A CPU core's level-2 cache."""
    tuned_tile: str = ""
    """The tile that tuning chose for the layer at hand. One that does not exist is ignored."""
    proven_local_bytes: int = 0
    """What a kernel has been built and run with."""

    @property
    def usable_local_bytes(self) -> int:
        return self.proven_local_bytes or self.local_bytes

    @property
    def likely_local_bytes(self) -> list[int]:
        """The sizes that are worth proving, largest first."""
        reported = self.local_bytes
        sizes = {reported, max(reported - COMPILER_LOCAL_BYTES, reported // 2), reported // 2}
        if self.nvidia_architecture == HOPPER:
            sizes.add(HOPPER_LOCAL_BYTES)
        return sorted(sizes, reverse=True)

    @property
    def block_bytes(self) -> int:
        """What a core can work on again and again while the next block arrives."""
        cache = self.cache_bytes or USUAL_CACHE_BYTES
        return min(max(cache, SMALLEST_CACHE_BYTES), LARGEST_CACHE_BYTES) // 4

    @property
    def family(self) -> str:
        """Devices on which the same gradient tiles give the same bits.

        Checkpoints store it. It leaves out what a driver can build, so that a run keeps its tiles
        under another driver if they fit, and is told if they do not.
        """
        if not self.is_gpu:
            return f"cpu with {self.vector_floats} floats to a vector"
        limits = f"{self.local_bytes} local bytes and {self.max_group_items} items"
        return f"gpu of architecture {self.nvidia_architecture} with {limits}"


def page_aligned(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Zeros that a runtime can work in, or transfer, without a copy of its own."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + PAGE_BYTES, np.uint8)
    start = -memory.ctypes.data % PAGE_BYTES
    return memory[start : start + size].view(dtype).reshape(shape)
