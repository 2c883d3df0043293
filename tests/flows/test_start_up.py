"""Whole commands on one device, which start no worker."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from gatewright.flows import train
from gatewright.storage.checkpoints import read_checkpoint
from gatewright.storage.locations import Location
from gatewright.storage.models.cache import built_or_loaded
from support.cluster import gatewright, wait_until
from support.images import TinyModel, write_images

NEVER = {"dask", "distributed", "huggingface_hub", "matplotlib", "ml_dtypes", "onnx", "pandas"}
NEVER |= {"prefect", "numpy.f2py", "scipy.sparse", "sklearn"}
QUIET = {"track": False, "progress": False}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = (f"{n % 7},{n * n % 11},{'ab'[n % 3 == 0]}\n" for n in range(100))
    (tmp_path / "t.csv").write_text("x,z,y\n" + "".join(rows))
    return tmp_path


def imports_of(*command):
    """Those of the command's own process, on NumPy, where nothing need be compiled."""
    script = (
        "import atexit, sys; atexit.register(lambda: print(*sys.modules))\n"
        "from gatewright.flows.cli import main; main()"
    )
    ended = subprocess.run(
        [sys.executable, "-c", script, *map(str, command), "--device", "reference", "--no-track"],
        capture_output=True,
        text=True,
    )
    assert (ended.returncode, "Error" in ended.stderr) == (0, False), ended.stderr
    modules = set(ended.stdout.splitlines()[-1].split())
    assert "gatewright.accel.cluster.pool" in modules
    return modules


def test_small_jobs_import_only_what_they_need(folder, monkeypatch):
    assert not imports_of("train", "t.csv", "--label", "y", "--out", "run") & NEVER
    unneeded = NEVER | {"scipy", "zarr"}
    assert not imports_of("predict", "run", "t.csv", "--out", "p.csv") & unneeded

    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
    monkeypatch.setattr("gatewright.storage.models.cache._are_before", lambda *_: True)
    built_or_loaded(model := str(TinyModel(folder / "tiny.onnx").path), None)
    write_images(folder / "photos", 2)
    assert not imports_of("infer", model, "photos", "--out", "o.csv", "--scale", 1) & unneeded


@pytest.mark.slow
def test_a_home_that_cannot_be_written_stops_no_job(folder):
    kernels = os.environ.get("POCL_CACHE_DIR", str(Path.home() / ".cache/pocl/kcache"))
    homeless = {"XDG_CACHE_HOME": str(folder / "t.csv/cache"), "POCL_CACHE_DIR": kernels}
    command = ["train", "t.csv", "--label", "y", "--out", "run", "--device", "cpu", "--no-track"]
    ended = gatewright(*command, env=homeless)
    assert (ended.returncode, "Warning" in ended.stderr) == (0, False), ended.stderr


INTERRUPTED_FINALISER = """
import signal, time, weakref
from gatewright.flows import cli

@cli.gatewright.result_callback()
def linger(_):
    weakref.finalize(set(), signal.raise_signal, signal.SIGTERM)
    time.sleep(30)

cli.main()
"""


@pytest.mark.slow
def test_an_interrupt_that_arrives_in_a_finaliser_is_not_lost(folder):
    command = [sys.executable, "-c", INTERRUPTED_FINALISER, "certificates", "tls"]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert (ended.returncode, ended.stderr.split()[-1:]) == (130, ["Stopped."])


# Once there is a checkpoint, the next pass meets this kernel.
BAD_DEVICE = """
import pathlib, resource
from gatewright.accel.backends.opencl.runtime import Runtime
from gatewright.accel.cluster import in_process
from gatewright.flows.cli import main

has_checkpoint = pathlib.Path("run/unfinished/checkpoint.npz").exists

def read(runtime, buffer, *into, usual=Runtime.read):
    if has_checkpoint():
        kernel = runtime.kernel("kernel void bad(volatile global long *a) {{ {body} }}", "bad")
        runtime.launch(kernel, (1,), (1,), buffer)
        runtime.queue.flush()
        pathlib.Path("is-bad").touch()
    usual(runtime, buffer, *into)

def finish(call, deadline, usual=in_process._finish):
    return usual(call, min(deadline, {deadline}) if has_checkpoint() else deadline)

Runtime.read, in_process._finish = read, finish
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
main()
"""
HANG, CRASH = "for (;;) a[0]++;", "a[0] = 8; *(volatile global int *)a[0] = 1;"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "deadline", "how", "code", "last_words"),
    [
        (HANG, 600, signal.SIGINT, 130, "Stopped. A checkpoint is kept"),
        (HANG, 600, signal.SIGTERM, 130, "Stopped. A checkpoint is kept"),
        (HANG, 1, None, 1, "its device gave no result"),
        (CRASH, 600, None, -signal.SIGSEGV, "Error: The command was killed, or its device crashed"),
    ],
    ids=["Ctrl-C", "kill", "deadline", "crash"],
)
def test_a_command_whose_kernel_hangs_or_crashes_says_so_and_resumes(
    folder, processes, body, deadline, how, code, last_words
):
    options = {"label": "y", "solver": "bgd", "tol": 0, "iterations": 20, "device": "cpu"}
    flags = [word for name, value in options.items() for word in (f"--{name}", value)]
    python = [sys.executable, "-c", BAD_DEVICE.format(body=body, deadline=deadline)]
    driver = processes.start(*python, "train", "t.csv", *flags, "--out", "run", "--no-track")
    if how is not None:
        wait_until((folder / "is-bad").exists)
        # Once PoCL has linked the kernel, only the watching shell is left: there is no worker.
        wait_until(lambda: len(psutil.Process(driver.pid).children()) == 1)
        driver.send_signal(how)
    assert driver.wait(120) == code
    wait_until(lambda: last_words in driver.output())
    assert driver.output().count("Error") == (how is None)
    assert read_checkpoint(Location("run/unfinished/checkpoint.npz")).values["iteration"] < 20
    resumed = train("t.csv", out="run", resume=True, **options, **QUIET)
    assert resumed.coef.tobytes() == train("t.csv", **options, **QUIET).coef.tobytes()


HOST_PROGRAM = """
import ctypes, faulthandler, gc, multiprocessing, os, signal, sys
from concurrent.futures import ThreadPoolExecutor
import pyopencl, scipy.linalg, threadpoolctl
from gatewright.accel.devices import list_devices
from gatewright.flows import train

def state():
    handlers = {n: (ctypes.c_void_p * 32)() for n in set(signal.Signals) - {signal.SIGFPE}}
    for number, action in handlers.items():
        ctypes.CDLL(None).sigaction(number, None, action)
    return (
        {number: action[0] for number, action in handlers.items()},
        dict(os.environ),
        os.sched_getaffinity(0),
        gc.get_threshold(),
        [pool["num_threads"] for pool in threadpoolctl.threadpool_info()],
    )

def fit(_=None):
    result = train("t.csv", label="y", device="cpu", track=False, progress=False)
    return result._workers[0].name, result.coef.tobytes()

faulthandler.enable()
signal.signal(signal.SIGUSR1, lambda *_: print("heard"))
before = state()
with ThreadPoolExecutor(3) as threads:
    ((name, bits),) = set(threads.map(fit, range(3)))
for device in list_devices("cpu"):
    device.open().prove()
assert state() == before, (before, state())
signal.raise_signal(signal.SIGUSR1)
with multiprocessing.get_context("fork").Pool(1) as forks:
    forked_name, forked_bits = forks.apply(fit)
print(name, forked_name, bits == forked_bits == fit()[1], sep=", ")
"""


@pytest.mark.slow
def test_a_program_is_left_as_it_was_and_its_threads_and_forks_get_the_same_bits(folder, processes):
    program = processes.start(sys.executable, "-c", HOST_PROGRAM)
    assert program.wait(240) == 0, program.output()
    assert program.output().splitlines()[-2:] == ["heard", "this process, local-0, True"]


STUCK_DRIVER = """
import threading
from gatewright.accel.backends import icd
from gatewright.flows.cli import main

icd.handles = threading.Event().wait
main()
"""


@pytest.mark.slow
def test_a_mistake_is_reported_without_waiting_for_the_device(folder):
    command = [sys.executable, "-c", STUCK_DRIVER, "train", "t.csv", "--out", "run", "--l2", "-1"]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert (ended.returncode, ended.stderr.count("Error"), "--l2 -1" in ended.stderr) == (
        2,
        1,
        True,
    )
