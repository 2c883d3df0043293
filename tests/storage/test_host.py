import os

import pytest

from gatewright.storage import host


@pytest.mark.parametrize(
    ("files", "cores", "memory"),
    [
        ({"cpu.max": "max 100000", "memory.max": "max"}, 8, None),
        ({"cpu.max": "250000 100000", "memory.high": "5000"}, 3, 5000),
        ({"job/cpu.max": "100 100", "job/memory.max": "70", "job/step/memory.max": "90"}, 1, 70),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 8, None),
        ({"cpu/cpu.cfs_quota_us": "200", "cpu/cpu.cfs_period_us": "100"}, 2, None),
        ({"memory/memory.limit_in_bytes": "4096"}, 8, 4096),
    ],
)
def test_the_limits_of_containers_count(monkeypatch, tmp_path, files, cores, memory):
    monkeypatch.setattr(host, "CONTROL_GROUPS", tmp_path)
    monkeypatch.setattr(host, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    unlimited = host.memory_limit()
    for name, text in (files | {"membership": "0::/job/step\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (host.cpu_count(), host.memory_limit()) == (cores, memory or unlimited)
    assert host.has_the_first_cores() == (cores == 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(1, 9)))
    assert not host.has_the_first_cores()
