"""A lone device that the driver's own process works on, and what protects that process."""

import functools
import os
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import pyarrow.csv
import pytest

from gatewright.accel.backends.icd import signal_handlers_kept
from gatewright.accel.cluster import in_process, pool
from gatewright.accel.cluster.compute import Compute
from gatewright.accel.cluster.connection import open_cluster
from gatewright.accel.worker import trial
from gatewright.accel.worker.request import DeviceRequest
from gatewright.flows import InputError, RunError, shard
from gatewright.flows.progress import Monitor
from gatewright.flows.resources import Resources
from support.tasks import Probe

released = threading.Event()


class Stuck(Probe):
    def hang(self, interrupt=False):
        if interrupt:
            os.kill(os.getpid(), signal.SIGINT)
        released.wait()

    def exhaust(self):
        raise MemoryError


@pytest.fixture(autouse=True)
def fresh_process(monkeypatch, tmp_path):
    monkeypatch.setattr(in_process, "_is_spoiled", False)
    monkeypatch.setattr(in_process, "_service", lambda _: in_process.Service(drops_at_once=True))
    monkeypatch.setattr("gatewright.storage.disk_cache.cache_folder", tmp_path.joinpath)
    released.clear()
    yield
    released.set()


def process_of(cluster):
    with cluster.pool(Probe, listener=Monitor()) as opened:
        return opened.call(Probe.process)


@pytest.mark.parametrize(
    ("device", "is_suitable"),
    [("cpu", True), ("reference", True), ("cpu,reference", False), ("fpga-model", False)],
)
def test_only_a_lone_device_that_is_no_card_goes_without_a_worker(device, is_suitable):
    assert in_process.is_suitable(DeviceRequest(device)) == is_suitable


def test_a_runtime_is_tried_in_another_process_until_it_has_passed_once(monkeypatch):
    verdicts = [trial.Verdict(), trial.Verdict("it computes wrongly")]
    monkeypatch.setattr(in_process, "try_device", lambda _: verdicts.pop())
    for left in (1, 0, 0):
        with open_cluster(Compute(device="cpu")) as cluster:
            assert process_of(cluster) == os.getpid()
        assert len(verdicts) == left


@pytest.mark.parametrize(
    ("script", "seconds", "problem"),
    [
        ("echo LLVM ERROR >&2; kill -KILL $$", 60, r"crashed its process \(LLVM ERROR\)"),
        ("exec sleep 600", 0.1, "gave no result in 0.1 s"),
    ],
)
def test_a_runtime_that_fails_its_trial_is_named(monkeypatch, tmp_path, script, seconds, problem):
    broken = tmp_path / "python"
    broken.write_text(f"#!/bin/sh\n{script}\n")
    broken.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(broken))
    monkeypatch.setattr(trial, "TRIAL_SECONDS", seconds)
    with open_cluster(Compute(device="cpu")) as cluster, pytest.raises(RunError, match=problem):
        process_of(cluster)


def test_the_trial_that_make_runs_needs_no_input():
    command = [sys.executable, "-P", "-m", trial.__name__, "reference"]
    assert subprocess.run(command, stdin=subprocess.DEVNULL).returncode == 0


def test_a_handler_that_arrow_sets_for_one_read_is_not_made_to_last(tmp_path, monkeypatch):
    """A runtime starts to load in the middle of a read, and has loaded after its end."""
    loading, reads = ExitStack(), []

    def with_a_load(invalid_row_handler, usual=pyarrow.csv.ParseOptions, **options):
        def in_the_middle(row):
            if not reads:
                reads.append(loading.enter_context(signal_handlers_kept()))
            return invalid_row_handler(row)

        return usual(invalid_row_handler=in_the_middle, **options)

    monkeypatch.setattr(pyarrow.csv, "ParseOptions", with_a_load)
    (tmp_path / "t.csv").write_text("x,y\n" + "1,a\n2,b\n" * 100 + "3,a,ragged\n")
    try:
        with loading, pytest.raises(InputError, match="line 202"):
            shard(tmp_path / "t.csv", tmp_path / "t.zarr", label="y", track=False, progress=False)
        assert reads
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    finally:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.getsignal(number))


def test_ctrl_c_ends_a_job_whose_device_is_stuck():
    with pytest.raises(KeyboardInterrupt), open_cluster(Compute(device="reference")) as cluster:  # noqa: SIM117
        with cluster.pool(Stuck, listener=Monitor()) as opened:
            opened.call(Stuck.hang, True)


def test_running_out_of_memory_is_explained():
    with open_cluster(Compute(device="reference")) as cluster:  # noqa: SIM117
        with cluster.pool(Stuck, listener=Monitor()) as opened:
            with pytest.raises(RunError, match="out of memory. Lower --device-memory"):
                opened.call(Stuck.exhaust)


@pytest.mark.slow
def test_a_device_that_hangs_ends_the_job_and_the_next_gets_a_worker(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    with Resources(Compute(device="reference"), None, is_lasting=True) as resources:
        with resources.cluster.pool(Stuck, listener=Monitor()) as opened:
            opened.deadline = pool.POLL_SECONDS
            with pytest.raises(RunError, match="its device gave no result"):
                opened.call(Stuck.hang)
        assert process_of(resources.cluster) == resources.cluster.local_workers[0].process.pid


def test_sessions_with_other_budgets_share_the_opened_device(monkeypatch):
    monkeypatch.setattr(in_process, "_service", functools.cache(in_process._service))
    small, large = (DeviceRequest("reference", None, size) for size in (1000, 2000))
    assert in_process.own_service(small) is in_process.own_service(large)
