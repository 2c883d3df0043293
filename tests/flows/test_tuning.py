"""`gatewright tune`, its store, and what runs make of it."""

import dataclasses
import json
import time

import numpy as np
import pytest

from gatewright.accel.backends.opencl import tile_store as store
from gatewright.accel.backends.opencl import tuning as gradient
from gatewright.accel.backends.opencl.accelerator import OpenCLAccelerator
from gatewright.accel.backends.opencl.gradient_engine import OpenCLGradient, chosen_plan
from gatewright.accel.backends.opencl.tile_store import (
    GRADIENTS,
    NETWORKS,
    add_winners,
    read_winners,
)
from gatewright.accel.backends.opencl.tuning import tune_network
from gatewright.accel.devices import matching_devices
from gatewright.accel.engines import Limits
from gatewright.flows import InputError, inspect, shard
from gatewright.flows.options.tuning import TuneOptions
from gatewright.flows.progress import Monitor
from gatewright.flows.tools.tuning import run_tuning
from gatewright.kernels.logistic.choices import plan_choices, problem_shape
from gatewright.kernels.logistic.plan import KernelPlan
from gatewright.kernels.logistic.problem import Problem
from gatewright.kernels.network.opencl.choices import layer_shape, tile_choices
from gatewright.storage.checkpoints import read_checkpoint, write_checkpoint
from gatewright.storage.errors import DeviceError
from gatewright.storage.locations import Location
from support.cluster import Nodes, gatewright
from support.fitting import drawn
from support.gradients import sparse_problem
from support.images import TinyModel
from support.jobs import TrainingJob
from support.layers import Builder, window
from support.network_cases import MEMORY, open_on

# The shape of a TrainingJob.
PROBLEM = Problem(20, 3, "softmax", "float32", 1.0, is_moderate=True)
SHAPE = problem_shape(PROBLEM)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(store.FOLDER_VARIABLE, str(tmp_path / "tuning"))
    return tmp_path / "tuning"


@pytest.fixture(scope="module")
def best():
    return matching_devices("auto")[0].open().runtime


@pytest.fixture(scope="module")
def names(best):
    """The default tiles, then two others, of which the first sums in another order."""
    default, *plans = plan_choices(PROBLEM, best.target).values()
    others = [plan for plan in plans if plan.tiles["TILE_ROWS"] != default.tiles["TILE_ROWS"]]
    return [plan.tiling for plan in (default, *others[:2])]


def ignore(*_):
    pass


def tune_among(names, runtime, monkeypatch, wrong=(), slow=(), progress=ignore):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Offered(type(next(iter(plan_choices(PROBLEM, runtime.target).values())))):
        def program_text(self):
            fault = "#undef log1p\n#define log1p(x) (x)\n" if self.tiling in wrong else ""
            return fault + KernelPlan.program_text(self)

    class Hindered(OpenCLGradient):
        def sums(self, *arguments):
            time.sleep(0.03 * (self._plan.tiling in slow))
            return super().sums(*arguments)

    def choices(problem, target):
        return {name: Offered(**vars(plan_choices(problem, target)[name])) for name in names}

    monkeypatch.setattr(gradient, "plan_choices", choices)
    monkeypatch.setattr(gradient, "OpenCLGradient", Hindered)
    return gradient.tune_gradient(PROBLEM, runtime, 2, 2000, progress)


def test_the_fastest_right_tiles_win(best, names, monkeypatch):
    default, wrong, right = names
    shown = []
    tuning = tune_among(
        names, best, monkeypatch, [wrong], [default], lambda *counts: shown.append(counts)
    )
    assert shown == [(0, 2), (1, 2), (2, 2)]
    assert tuning.winners == {SHAPE: right}
    assert [trial.seconds is None for trial in tuning.trials] == [False, True, False]
    assert "computes wrongly" in tuning.trials[1].fault


@pytest.mark.slow
def test_sparse_plans_are_timed_and_like_datasets_take_the_winner(best, monkeypatch):
    problem = sparse_problem(5000)
    default, *_, other = plan_choices(problem, best.target)

    def choices(*given):
        return {name: plan_choices(*given)[name] for name in (default, other)}

    def timed(contenders, rounds):
        return {default: 2.0, other: 1.0}

    monkeypatch.setattr(gradient, "plan_choices", choices)
    monkeypatch.setattr(gradient, "best_seconds", timed)
    opened = OpenCLAccelerator(best)
    assert [each.fault for each in opened.tune_gradient(problem, 600, ignore).trials] == [None] * 2
    assert opened.open_gradient(sparse_problem(6000, row_nonzeros=25)).tiling.name == other
    assert opened.open_gradient(sparse_problem(60_000)).tiling.name == default


def test_a_device_that_is_wrong_by_default_is_not_tuned(best, names, monkeypatch):
    with pytest.raises(DeviceError, match="computes wrongly"):
        tune_among(names, best, monkeypatch, wrong=names[:1])


def test_a_damaged_or_stale_store_is_ignored(best, names, monkeypatch):
    def chosen():
        return chosen_plan(PROBLEM, best, {})[1].name

    add_winners(best.device, GRADIENTS, {SHAPE: names[1]})
    file = add_winners(best.device, GRADIENTS, {"another shape": names[2]})
    whole = file.read_text()
    assert chosen() == names[1]
    for damaged in (
        "",
        "\0" * 40,
        "[]",
        whole[:-20],
        whole.replace(names[1], names[1].replace("tile_rows=", "tile_rows=0")),
        whole.replace(f'"{names[1]}"', "7"),
        whole.replace('"format_version": 1', '"format_version": 2'),
        whole.replace(best.device.runtime, "an older driver"),
    ):
        file.write_text(damaged)
        assert chosen() == names[0]
    file.write_text(whole)
    monkeypatch.setattr(store, "source_digest", lambda _: "edited")
    assert chosen() == names[0]
    add_winners(best.device, GRADIENTS, {SHAPE: names[2]})
    assert read_winners(best.device, GRADIENTS) == {SHAPE: names[2]}


@pytest.mark.slow
def test_a_job_agrees_on_tiles_and_keeps_them_when_resumed(best, names, folder, tmp_path):
    def kernels(run):
        return {worker["kernel"].partition(" on a ")[0] for worker in inspect(run)["workers"]}

    def interrupt():
        raise KeyboardInterrupt

    nodes = Nodes(tmp_path)
    try:
        # Only one of the two nodes has been tuned.
        nodes.start_workers(1)
        nodes.start_workers(1, env={store.FOLDER_VARIABLE: str(tmp_path / "nothing")})
        nodes.workers(2)
        file = add_winners(best.device, GRADIENTS, {SHAPE: names[1]})
        job = TrainingJob(tmp_path, nodes.address)
        assert kernels(tmp_path / "run") == {names[1]}

        for name in ("resumed", "upgraded"):
            with pytest.raises(KeyboardInterrupt):
                job.run(tmp_path / name, {5: interrupt})
        add_winners(best.device, GRADIENTS, {SHAPE: names[2]})
        assert job.run(tmp_path / "resumed", resume=True).warnings == []
        assert kernels(tmp_path / "resumed/run") == {names[1]}
        assert job.stored(tmp_path / "resumed") == job.expected

        checkpoint = Location(tmp_path / "upgraded/run/unfinished/checkpoint.npz")
        gone = {best.target.family: "tiles of another version"}
        write_checkpoint(checkpoint, read_checkpoint(checkpoint)._replace(tilings=gone))
        assert (
            "cannot use this run's tiles" in job.run(tmp_path / "upgraded", resume=True).warnings[0]
        )

        file.unlink()
        job.run(tmp_path / "untuned")
        assert kernels(tmp_path / "untuned/run") == {names[0]}
        assert job.stored(tmp_path / "untuned") != job.expected
    finally:
        nodes.close()


def two_convolutions():
    net = Builder(20, 9, 11)
    net.convolve(net.convolve("x", 70, window(3, pad=1)), 24, window(1))
    return net


def test_a_network_takes_its_stored_tiles_and_gives_the_same_bits(best, monkeypatch):
    net, programs, build = two_convolutions(), [], best.kernel
    network, images = net.network(), net.images(3)
    monkeypatch.setattr(best, "kernel", lambda *given: programs.append(given[0]) or build(*given))
    expected, usual = open_on(best, network, batch_size=3).run(images), set(programs)
    layer = network.layers[0]
    tile = tile_choices(layer, network, best.target)[3]
    add_winners(best.device, NETWORKS, {layer_shape(layer, network, 3): tile})
    assert np.array_equal(open_on(best, network, batch_size=3).run(images), expected)
    assert len(set(programs) - usual) == 1


@pytest.mark.slow
def test_a_tile_that_changes_a_networks_output_is_rejected(best, monkeypatch):
    network, build = two_convolutions().network(), best.kernel
    tiles = tile_choices(network.layers[0], network, best.target)
    # Of a tile that only tuning chooses.
    sign = f"TILE_PIXELS 4\n#define TILE_VECTORS {4 if best.target.vector_floats >= 16 else 3}"
    if best.target.is_gpu:
        sign = "TILE_PIXELS 64\n#define PANEL 128"

    def faulty(text, name):
        return build(text.replace("] += val", "] -= val") if sign in text else text, name)

    monkeypatch.setattr(best, "kernel", faulty)
    shown = []
    tuning = tune_network(network, best, Limits(MEMORY, 3), lambda *counts: shown.append(counts))
    assert shown[-1] == (len(tiles), len(tiles))
    (rejected,) = [trial.tiles for trial in tuning.trials if trial.fault]
    assert [trial.tiles for trial in tuning.trials] == ["default", *tiles]
    assert len(tuning.winners) == 2
    assert rejected not in tuning.winners.values()


@pytest.mark.slow
def test_the_command_tunes_a_dataset_and_training_follows(tmp_path):
    X, y = drawn(3000, 20, 3)
    shard((X, y), tmp_path / "data", progress=False)
    (tuning,) = json.loads(gatewright("tune", tmp_path / "data", "--json").stdout)["tunings"]
    assert len(tuning["trials"]) > 3
    assert [trial["fault"] for trial in tuning["trials"] if trial["fault"]] == []
    assert gatewright("train", tmp_path / "data", "--out", tmp_path / "run").returncode == 0
    assert inspect(tmp_path / "run")["workers"][0]["kernel"].startswith(tuning["winners"][SHAPE])


@pytest.mark.slow
def test_the_command_tunes_a_model(best, tmp_path):
    ended = gatewright("tune", TinyModel(tmp_path / "tiny.onnx").path, "--batch-size", 2)
    assert ended.returncode == 0, ended.stderr
    assert "of the tuned speed" in ended.stdout
    assert all(shape.startswith("2 x ") for shape in read_winners(best.device, NETWORKS))
    assert read_winners(best.device, NETWORKS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "reference"}, "has no tiles to tune"),
        ({"batch_size": 4}, "--batch-size does not apply to a shape"),
        ({"features": 1 << 24}, "past the limit"),
        ({"nonzeros": 5, "dtype": "uint8"}, "--dtype does not apply to sparse rows"),
        ({"nonzeros": 785}, "--nonzeros 785 is more than --features 784"),
        ({}, "Cannot keep tuned tiles in"),
    ],
)
def test_mistakes_are_named_before_anything_is_timed(folder, options, message):
    folder.write_text("a file where the folder should be")
    with pytest.raises(InputError, match=message):
        next(run_tuning(None, TuneOptions(**options), Monitor()))
