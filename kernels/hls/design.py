"""What the host, the simulator and the generator need to know of any kernel."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files
from typing import Literal, NamedTuple

# What a convolution pipeline can be built with. A memory port has 4 to 64 bytes.
WIDTHS = (4, 8, 16, 32, 64)
TILE_SIZES = (64, 128, 256, 512, 1024, 2048, 4096)


class Argument(NamedTuple):
    name: str
    kind: Literal["buffer", "int32", "float32"]


@dataclass(frozen=True)
class KernelSource:
    """A kernel's C++ files, ready to be written into one folder and compiled."""

    function: str
    arguments: tuple[Argument, ...]
    main_file: str
    files: Mapping[str, str]
    """The text of each file, by name."""


def source_files(*names: str) -> dict[str, str]:
    folder = files("gatewright.kernels.hls")
    return {name: folder.joinpath(name).read_text("utf-8") for name in names}


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)
