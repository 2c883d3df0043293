"""Processes that compile ahead of the one that runs the network."""

import signal
from contextlib import closing
from types import SimpleNamespace

import pytest

from gatewright.accel.backends.opencl.compilers import FEWEST_LAYERS, Compilers, compilers_for
from gatewright.accel.devices import list_devices
from gatewright.kernels.network.opencl.launches import by_value

TEXT = """
kernel void fill(int n, global int *out) { out[get_global_id(0)] = n; }
kernel void clear(int n, global int *out) { out[n] = 0; }
"""


@pytest.fixture(scope="module")
def pocl():
    devices = [each for each in list_devices("cpu") if each.runtime.startswith("PoCL")]
    if not devices:
        pytest.skip("PoCL is not installed")
    return devices[0].open().runtime


@pytest.mark.slow
def test_kernels_reach_pocls_cache_whatever_becomes_of_others(pocl, monkeypatch, tmp_path):
    monkeypatch.setenv("POCL_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    launch = ((4,), (1,), [by_value(1), 16])
    with closing(Compilers(pocl, 2)) as compilers:
        compilers.rehearse([("not a program", "fill", *launch), (TEXT, "fill", *launch)])
        compilers._processes[0].kill()
        compilers._processes[0].wait()
        compilers.rehearse([(TEXT, "clear", *launch)])
    assert {file.name for file in tmp_path.rglob("*.so")} == {"fill.so", "clear.so"}
    assert [process.wait(60) for process in compilers._processes] == [-signal.SIGKILL] * 2
    with closing(Compilers(pocl, 2)) as later:
        later.rehearse([(TEXT, "clear", *launch)])
        assert not later._processes
        later.rehearse([(TEXT, "clear", (4,), (2,), launch[2])])
        assert len(later._processes) == 1


@pytest.mark.parametrize(
    ("kind", "gigabytes", "layers", "cores", "most"),
    [
        ("cpu", 64, FEWEST_LAYERS - 1, 2, None),
        ("cpu", 64, FEWEST_LAYERS, 1, None),
        ("cpu", 1, FEWEST_LAYERS, 2, 2),
        ("gpu", 80, 1, 16, 8),
        ("gpu", 12, 1, 16, 3),
        ("gpu", 4, 1, 16, None),
    ],
)
def test_compilers_go_where_they_repay_their_start_and_fit(kind, gigabytes, layers, cores, most):
    device = SimpleNamespace(kind=kind, memory_bytes=gigabytes << 30)
    runtime = SimpleNamespace(device=device, is_pocl=kind == "cpu")
    with compilers_for(runtime, SimpleNamespace(layers=[None] * layers), cores) as compilers:
        assert (compilers and compilers._most) == most
