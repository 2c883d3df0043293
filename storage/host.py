"""The cores and memory that this process may use. Dask knows them too, but is slow to import."""

import math
import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

CONTROL_GROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def cpu_count() -> int:
    is_bound = hasattr(os, "sched_getaffinity")
    counts = [len(os.sched_getaffinity(0)) if is_bound else os.sysconf("SC_NPROCESSORS_ONLN")]
    first_version = _numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    for share in (first_version, *(_numbers(group / "cpu.max") for group in _groups())):
        if len(share) == 2:  # A quota and its period. Without a limit, the quota is -1 or a word.
            counts.append(math.ceil(share[0] / share[1]))
    return min(counts)


def has_the_first_cores() -> bool:
    """Whether this process may make full use of cores 0 to n, and of no other."""
    return hasattr(os, "sched_getaffinity") and os.sched_getaffinity(0) == set(range(cpu_count()))


def memory_limit() -> int:
    files = [group / name for group in _groups() for name in ("memory.max", "memory.high")]
    limits = _numbers(*files, "memory/memory.limit_in_bytes", "memory/memory.soft_limit_in_bytes")
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits += [physical, resource.getrlimit(resource.RLIMIT_RSS)[1]]
    return min(limit for limit in limits if limit > 0)


def _groups() -> Iterator[Path]:
    """This process's control group and those around it, whose limits all apply."""
    yield Path()
    with suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            if line.startswith("0::/"):
                own = Path(line.removeprefix("0::/"))
                yield from (own, *own.parents)


def _numbers(*files: str | Path) -> list[int]:
    words = []
    for file in files:
        with suppress(OSError):
            words += (CONTROL_GROUPS / file).read_text().split()
    return [int(word) for word in words if word.isdecimal()]


CPU_COUNT = cpu_count()
