"""What tile rules know about a device."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """A device's shape. Any size may be 0: some runtimes report that."""

    is_gpu: bool = False
    compute_units: int = 0
    vector_floats: int = 0
    """Floats in one native vector: 16 with AVX-512, 8 with AVX2."""
    local_bytes: int = 0
    max_group_items: int = 0
    nvidia_architecture: int = 0
    """90 for compute capability 9.0; 0 where inline PTX is not available."""
    clang_builtins: bool = False
    """Whether the compiler is known to accept `__builtin_prefetch` and its kin."""
    assembly_lanes: int = 0
    """32-bit lanes that inline x86 assembly may use: 16 with AVX-512, 8 with AVX2, or else 0."""
    has_vnni: bool = False
    """Whether that assembly may use `vpdpbusd`, at that width."""
