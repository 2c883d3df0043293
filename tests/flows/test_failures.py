"""Real processes are killed, frozen and added. The result must not change by a bit."""

import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from gatewright.flows import InputError, RunError
from gatewright.storage.checkpoints import read_checkpoint
from gatewright.storage.locations import Location
from support.cluster import (
    GATEWRIGHT,
    Nodes,
    await_newcomer,
    free_port,
    is_running,
    listening_hosts,
    wait_until,
)
from support.jobs import InferenceJob, TrainingJob

TIMEOUT = 4


@pytest.fixture(autouse=True)
def short_timeout(monkeypatch):
    monkeypatch.setenv("GATEWRIGHT_TIMEOUT", str(TIMEOUT))


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    """Two workers under nannies. Tests leave it as they found it."""
    started = Nodes(tmp_path_factory.mktemp("nodes"))
    started.start_workers(2)
    yield started
    started.close()


@pytest.fixture(scope="module")
def training(tmp_path_factory, nodes):
    nodes.workers(2)
    return TrainingJob(tmp_path_factory.mktemp("training"), nodes.address)


@pytest.fixture(scope="module")
def inference(tmp_path_factory, nodes):
    nodes.workers(2)
    return InferenceJob(tmp_path_factory.mktemp("inference"), nodes.address)


@pytest.fixture(params=["training", pytest.param("inference", marks=pytest.mark.slow)])
def job(request):
    return request.getfixturevalue(request.param)


def jobs_on(nodes):
    return nodes.client.run(lambda dask_worker: len(dask_worker.extensions["gatewright"].leases))


@pytest.mark.slow
def test_a_killed_worker_is_restarted_by_its_nanny_and_rejoins(job, nodes, tmp_path):
    before = nodes.workers(2)
    address, victim = next(iter(before.items()))
    newcomers = []

    def restarted():
        newcomers.append(await_newcomer(nodes, before))

    result = job.run(
        tmp_path, {job.early: lambda: os.kill(victim, signal.SIGKILL), job.later: restarted}
    )
    assert job.stored(tmp_path) == job.expected
    assert any(address in warning and "out of the job" in warning for warning in result.warnings)
    assert newcomers[0]()


@pytest.mark.slow
def test_a_worker_restarted_at_the_same_address_rejoins(training, tmp_path):
    own = Nodes(tmp_path)
    fixed_port = ("--worker-port", free_port())

    def restart():
        first.kill()
        own.workers(0)
        own.start_stock_worker(*fixed_port)
        own.workers(1)

    try:
        first = own.start_stock_worker(*fixed_port)
        own.workers(1)
        training.run(tmp_path, {training.early: restart}, scheduler=own.address)
    finally:
        own.close()
    assert training.stored(tmp_path) == training.expected


# As if the system ended every worker for want of memory while it loads its shards.
FATAL_SHARDS = """
import os, signal
from gatewright.accel.worker.gradient_task import GradientTask

GradientTask.hold = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.slow
def test_a_job_that_kills_every_restarted_worker_ends(training, tmp_path, monkeypatch):
    monkeypatch.setattr("gatewright.accel.cluster.pool.MOST_EARLY_LOSSES", 2)
    monkeypatch.setenv("GATEWRIGHT_TIMEOUT", "15")
    (tmp_path / "fatal.py").write_text(FATAL_SHARDS)
    own = Nodes(tmp_path)
    try:
        own.start_stock_worker("--nanny", "--preload", tmp_path / "fatal.py")
        own.workers(1)
        with pytest.raises(RunError, match=r"No worker is left.*2 before it.*--device-memory"):
            training.run(tmp_path, scheduler=own.address, device="reference")
    finally:
        own.close()


@pytest.mark.slow
def test_a_frozen_worker_is_left_behind(job, nodes, tmp_path):
    victim = next(iter(nodes.workers(2).values()))
    try:
        result = job.run(tmp_path, {job.early: lambda: os.kill(victim, signal.SIGSTOP)})
    finally:
        os.kill(victim, signal.SIGCONT)
    assert job.stored(tmp_path) == job.expected
    assert any(f"did not answer for {TIMEOUT} s" in warning for warning in result.warnings)


@pytest.mark.slow
def test_a_stock_worker_added_midway_gets_work(job, nodes, tmp_path):
    before = nodes.workers(2)
    added = []

    def add():
        added.append(nodes.start_stock_worker())
        added.append(await_newcomer(nodes, before))

    try:
        job.run(tmp_path, {job.early: add})
        assert added[1]()
    finally:
        added[0].kill()
    assert job.stored(tmp_path) == job.expected


def on_the_task(nodes, address, change):
    """Apply `change(task)` to the newest job of one worker."""

    def apply(dask_worker):
        change([*dask_worker.extensions["gatewright"].leases.values()][-1].task)

    nodes.client.run(apply, workers=[address])


def test_a_device_error_on_one_worker_moves_its_work(job, nodes, tmp_path):
    address = next(iter(nodes.workers(2)))

    def set_broken(broken):
        import pyopencl as cl

        launch = vars(cl).setdefault("sound_launch", cl.enqueue_nd_range_kernel)
        too_many = (1 << 20,)  # the device itself refuses such a work-group
        cl.enqueue_nd_range_kernel = (
            (lambda queue, kernel, *_: launch(queue, kernel, too_many, too_many))
            if broken
            else launch
        )

    class Mending(job.monitor_class):
        def show_warning(self, message):
            nodes.client.run(set_broken, False)

    actions = {job.early: lambda: nodes.client.run(set_broken, True, workers=[address])}
    try:
        result = job.run(tmp_path, actions, monitor_class=Mending)
    finally:
        nodes.client.run(set_broken, False)
    assert job.stored(tmp_path) == job.expected
    assert address in result.warnings[0]
    assert "INVALID_WORK_" in result.warnings[0]


@pytest.mark.slow
def test_a_slow_worker_is_not_taken_for_dead_and_loses_its_shards(training, nodes, tmp_path):
    address = next(iter(nodes.workers(2)))
    first_pause = 2 * TIMEOUT

    def slow_down(task):
        sums, pauses = task._single_sums, [first_pause]

        def slow_sums(*arguments):
            time.sleep(pauses.pop() if pauses else 0.2)
            return sums(*arguments)

        task._single_sums = slow_sums

    result = training.run(tmp_path, {1: lambda: on_the_task(nodes, address, slow_down)})
    assert training.stored(tmp_path) == training.expected
    assert result.warnings == []
    fewer, more = sorted(worker.rows for worker in result._workers)
    assert fewer < more / 4


@pytest.mark.slow
def test_a_device_that_hangs_is_given_up(training, nodes, tmp_path, monkeypatch):
    monkeypatch.setattr("gatewright.accel.cluster.pool.TIMEOUTS_PER_CALL", 2)
    address, victim = next(iter(nodes.workers(2).items()))

    def hang(task):
        task._single_sums = lambda *_: threading.Event().wait()

    class Restarting(training.monitor_class):
        def show_warning(self, message):
            os.kill(victim, signal.SIGKILL)

    actions = {training.early: lambda: on_the_task(nodes, address, hang)}
    result = training.run(tmp_path, actions, monitor_class=Restarting)
    assert training.stored(tmp_path) == training.expected
    assert "its device gave no result" in result.warnings[0]


def test_data_past_the_memory_budget_is_streamed(training, nodes, tmp_path):
    nodes.workers(2)
    held = []

    def look():
        def holdings(dask_worker):
            task = [*dask_worker.extensions["gatewright"].leases.values()][-1].task
            return sum(map(len, task._resident)), len(task._streamed)

        held.extend(nodes.client.run(holdings).values())

    shard_bytes = 512 * (32 * 4 + 8)
    training.run(tmp_path / "resident", iterations=5)
    training.run(tmp_path, {1: look}, iterations=5, device_memory=3 * shard_bytes)
    assert training.stored(tmp_path) == training.stored(tmp_path / "resident")
    assert held == [(2, 4), (2, 4)]
    with pytest.raises(InputError, match=r"One shard takes 69,632 bytes.*--device-memory"):
        training.run(tmp_path / "small", device_memory=1000)


@pytest.mark.slow
def test_two_jobs_share_the_workers_and_leave_nothing(training, inference, nodes, tmp_path):
    nodes.workers(2)
    together = threading.Barrier(3, timeout=120)
    jobs = {"a": training, "b": training, "c": inference}
    with ThreadPoolExecutor(3) as threads:
        runs = [
            threads.submit(job.run, tmp_path / name, {job.early: together.wait})
            for name, job in jobs.items()
        ]
    assert [run.result().warnings for run in runs] == [[]] * 3
    assert all(job.stored(tmp_path / name) == job.expected for name, job in jobs.items())
    wait_until(lambda: sum(jobs_on(nodes).values()) == 0, 3 * TIMEOUT)
    wait_until(lambda: sum(buffers_on(nodes).values()) == 0, 3 * TIMEOUT)


def buffers_on(nodes):
    def held(dask_worker):
        return sum(dask_worker.extensions["gatewright"].bound.held.values())

    return nodes.client.run(held)


@pytest.mark.slow
def test_a_killed_driver_frees_the_workers_and_resumes(training, nodes, processes, tmp_path):
    nodes.workers(2)
    command = training.command(tmp_path, "--scheduler", nodes.address)
    checkpoint = tmp_path / "run/unfinished/checkpoint.npz"
    driver = processes.start(*GATEWRIGHT, *command)
    wait_until(checkpoint.exists)
    driver.kill()
    driver.wait()
    assert sum(buffers_on(nodes).values()) > 0
    wait_until(lambda: sum(buffers_on(nodes).values()) == 0, 4 * TIMEOUT)

    with pytest.raises(InputError, match="holds an unfinished run. Pass --resume"):
        training.run(tmp_path)
    with pytest.raises(InputError, match="--l2 was 0.001 and is now 0.5"):
        training.run(tmp_path, resume=True, l2=0.5)
    other = tmp_path / "other.npz"
    X, y = np.load(training.data).values()
    X[5, 5] += 1
    np.savez(other, X=X, y=y)
    with pytest.raises(InputError, match="the data has other values"):
        training.run(tmp_path, resume=True, data=other)

    training.run(tmp_path, resume=True)
    assert training.stored(tmp_path) == training.expected
    assert sorted(file.name for file in (tmp_path / "run").iterdir()) == [
        "gatewright-run.json",
        "loss.png",
        "metrics.csv",
        "model.npz",
        "report.html",
    ]


# Kills its own process at the moment that a file, written in full, is about to take its name.
DYING_DRIVER = """
import os, pathlib, signal, sys
from gatewright.flows.cli import main
from gatewright.flows.stages.training import checkpointing

checkpointing.CHECKPOINT_SECONDS, checkpointing.CHECKPOINT_SHARE = 0, 1e9
name, countdown = sys.argv.pop(1), [int(sys.argv.pop(1))]

def dying(move):
    def moved(self, target):
        if str(target).endswith(name):
            countdown[0] -= 1
            if countdown[0] == 0:
                os.kill(os.getpid(), signal.SIGKILL)
        return move(self, target)
    return moved

pathlib.Path.replace, pathlib.Path.rename = dying(pathlib.Path.replace), dying(pathlib.Path.rename)
main()
"""


@pytest.mark.parametrize(
    ("file", "occurrence"),
    [
        ("checkpoint.npz", 9),
        pytest.param("gatewright-dataset.json", 1, marks=pytest.mark.slow),
        pytest.param("checkpoint.npz", 1, marks=pytest.mark.slow),
        pytest.param("run/gatewright-run.json", 1, marks=pytest.mark.slow),
    ],
)
def test_a_driver_killed_while_it_writes(training, nodes, tmp_path, file, occurrence):
    nodes.workers(2)
    command = training.command(tmp_path, "--scheduler", nodes.address)
    driver = subprocess.run([GATEWRIGHT[0], "-c", DYING_DRIVER, file, str(occurrence), *command])
    assert driver.returncode == -signal.SIGKILL
    training.run(tmp_path, resume=True)
    assert training.stored(tmp_path) == training.expected
    assert not (tmp_path / "run/unfinished").exists()


@pytest.mark.parametrize("solver", ["momentum", "lbfgs", "bgd"])
def test_every_solver_resumes_from_any_iteration(training, nodes, tmp_path, solver):
    nodes.workers(2)
    settings = {"solver": solver, "iterations": 12}
    training.run(tmp_path / "whole", **settings)

    def interrupt():
        raise KeyboardInterrupt

    for iteration in (1, 7):
        with pytest.raises(KeyboardInterrupt):
            training.run(tmp_path, {iteration: interrupt}, resume=True, **settings)
    resumed = training.run(tmp_path, resume=True, **settings)
    assert training.stored(tmp_path) == training.stored(tmp_path / "whole")
    assert len(resumed.history) == 13


@pytest.mark.parametrize("lost", ["scheduler", "workers"])
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.slow
def test_losing_the_cluster_is_a_plain_error_with_a_checkpoint(job, nodes, tmp_path, lost, how):
    doomed = Nodes(tmp_path)
    struck = []

    def strike():
        victim = doomed.scheduler if lost == "scheduler" else worker
        victim.send_signal(how)
        struck.append(time.monotonic())
        time.sleep(2 * TIMEOUT)  # Workers go on without a scheduler, and the job is short.

    try:
        worker = doomed.start_stock_worker()
        doomed.workers(1)
        with pytest.raises(RunError, match="scheduler did not answer|No worker is left") as caught:
            job.run(tmp_path, {job.later: strike}, scheduler=doomed.address)
        assert time.monotonic() - struck[0] < 60
    finally:
        doomed.close()
    assert "--resume" in caught.value.__notes__[0]
    nodes.workers(2)
    job.run(tmp_path, resume=True)
    assert job.stored(tmp_path) == job.expected


@pytest.mark.parametrize(
    "how", [signal.SIGTERM, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)]
)
def test_a_stopped_driver_leaves_no_local_worker(training, processes, tmp_path, how):
    command = training.command(tmp_path, "--workers", 2, "--iterations", 10**6)
    driver = processes.start(*GATEWRIGHT, *command, env={"GATEWRIGHT_TIMEOUT": "20"})
    checkpoint = tmp_path / "run/unfinished/checkpoint.npz"
    wait_until(checkpoint.exists)
    workers = [child.pid for child in psutil.Process(driver.pid).children()]
    assert listening_hosts(driver) == {"127.0.0.1"}
    driver.send_signal(how)
    driver.wait(30)
    assert len(workers) == 2
    wait_until(lambda: not any(map(is_running, workers)), 10)
    assert read_checkpoint(Location(checkpoint)).values["iteration"] >= 0
    if how == signal.SIGTERM:
        assert driver.returncode == 130
        assert driver.output().splitlines()[-1].startswith("Stopped. A checkpoint is kept")


def test_a_full_disk_leaves_the_last_checkpoint_intact(training, nodes, tmp_path, monkeypatch):
    mount = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", tmp_path])
    if mount.returncode != 0:
        pytest.skip("mounting a small disk needs root")
    monkeypatch.setattr("gatewright.flows.stages.training.checkpointing.CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr("gatewright.flows.stages.training.checkpointing.CHECKPOINT_SHARE", 1e9)
    nodes.workers(2)

    def fill():
        with pytest.raises(OSError, match="No space"):
            (tmp_path / "ballast").write_bytes(bytes(8 << 20))

    try:
        with pytest.raises(RunError, match=r"checkpoint.npz: the disk is full"):
            training.run(tmp_path, {5: fill})
        kept = read_checkpoint(Location(tmp_path / "run/unfinished/checkpoint.npz"))
        assert kept.values["iteration"] == 5
        (tmp_path / "ballast").unlink()
        training.run(tmp_path, resume=True)
        assert training.stored(tmp_path) == training.expected
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)
