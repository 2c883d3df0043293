"""Kernel source text, ready to compile."""

from collections.abc import Mapping
from importlib.resources import files


def program_text(*paths: str, constants: Mapping[str, int | str]) -> str:
    """Join source files (paths below `kernels/`) after one `#define` for each constant."""
    defines = [f"#define {name} {_literal(value)}" for name, value in constants.items()]
    root = files("gatewright.kernels")
    bodies = [f'#line 1 "{path}"\n{root.joinpath(path).read_text("utf-8")}' for path in paths]
    return "\n".join(defines + bodies)


def _literal(value: int | str) -> int | str:
    return int(value) if isinstance(value, bool) else value
