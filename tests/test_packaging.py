import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_every_package_is_listed_for_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = [
        ".".join(("gatewright", *file.parent.relative_to(ROOT).parts))
        for folder in ("accel", "flows", "kernels", "storage")
        for file in (ROOT / folder).rglob("__init__.py")
    ]
    assert sorted(listed) == sorted(found)
