"""What the host, the simulator and the generator need to know of any kernel."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files
from typing import Literal, NamedTuple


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
