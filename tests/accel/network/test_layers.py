"""Every float32 kernel against the NumPy reference, under the tile rules of each kind of device."""

import numpy as np
import pytest

from gatewright.kernels.network import graph
from gatewright.kernels.network.opencl import tiles, warp_tiles
from gatewright.kernels.network.opencl.convolutions import uses_winograd
from gatewright.kernels.network.reference import run_network
from gatewright.kernels.target import FIRST_WITH_TENSOR_CORES, Target
from support import network_cases as cases
from support.layers import RELU, Builder, relative_error, window
from support.network_cases import assert_layers_agree, open_on, shaped_as
from support.oclgrind import oclgrind_log
from support.prerequisites import skip_on_this_hardware


@pytest.fixture
def first_runtime(runtime):
    """For another device's kernels, which one compiler is enough to check."""
    if runtime.device.id not in ("cpu:0", "gpu:0"):
        skip_on_this_hardware("checked on the first device of this kind")
    return runtime


@pytest.mark.parametrize(
    "case",
    [*cases.CASES, *(pytest.param(case, marks=pytest.mark.slow) for case in cases.SLOW_CASES)],
)
def test_layers_agree_with_the_reference(runtime, case):
    assert_layers_agree(runtime, case())


def test_a_depthwise_layer_that_computes_its_expansion_keeps_the_bits(runtime):
    if runtime.target.is_gpu:
        skip_on_this_hardware("only a CPU fuses them")
    cases.assert_expansions_agree(runtime, count=4)


@pytest.mark.parametrize("is_gpu", [False, True])
def test_the_winograd_case_takes_that_path(is_gpu):
    target = Target(is_gpu=is_gpu, vector_floats=16)
    assert all(uses_winograd(layer, target) for layer in cases.winograd_convolutions().layers)


def test_a_device_that_reports_only_zeros_computes_the_same(first_runtime):
    silent = shaped_as(first_runtime, **vars(Target(is_gpu=first_runtime.target.is_gpu)))
    for case in (cases.dense_convolutions, cases.winograd_convolutions):
        assert_layers_agree(silent, case())


@pytest.mark.slow
def test_every_gpu_tile_gives_the_same_bits(first_runtime, monkeypatch):
    if first_runtime.device.runtime.startswith("PoCL 5"):
        skip_on_this_hardware(
            "PoCL 5's optimiser breaks this kernel, which the product never gives it"
        )
    net = Builder(20, 9, 11)
    wide = net.convolve("x", 70, window(3, pad=1))
    net.convolve("x", 70, window(1), activation=RELU, residual=wide)
    gpu, images, outputs = shaped_as(first_runtime, is_gpu=True), net.images(3), []
    for tile in tiles.GPU_TILES:
        monkeypatch.setattr(tiles, "GPU_TILES", (tile,))
        assert_layers_agree(gpu, net)
        outputs.append(open_on(gpu, net.network(), batch_size=3).run(images))
    np.testing.assert_array_equal(outputs[1:], outputs[:-1])


@pytest.mark.slow
def test_every_tensor_core_tile_gives_the_same_bits(first_runtime, monkeypatch):
    gpu = first_runtime
    if gpu.target.nvidia_architecture < FIRST_WITH_TENSOR_CORES:
        gpu = cases.with_stand_in_tensor_cores(gpu)
    net = cases.excitations()
    images, outputs = net.images(6), []
    assert warp_tiles.uses_tensor_cores(net.layers[-1], gpu.target)
    for tile in warp_tiles.warp_tiles(gpu.target):
        monkeypatch.setattr(warp_tiles, "WARP_TILES", (tile,))
        outputs.append(open_on(gpu, net.network(), batch_size=6).run(images))
    assert relative_error(outputs[0], run_network(net.network(), images)) < 1e-5
    np.testing.assert_array_equal(outputs[1:], outputs[:-1])


def test_seeded_random_convolutions_and_pools(runtime):
    random = np.random.default_rng(5)

    def pick(low, high, count=2):
        return tuple(random.integers(low, high + 1, count).tolist())

    for _ in range(25):
        groups, inputs, outputs = random.choice([1, 1, 2, 5]).item(), *pick(1, 40)
        net = Builder(groups * inputs, *pick(7, 14))
        over = window(pick(1, 4), pick(1, 3), pick(0, 3, 4), pick(1, 2))
        net.convolve("x", groups * outputs, over, groups, RELU)
        net.convolve("x", groups * inputs, over, groups * inputs)
        net.pool("x", "mean", window(pick(2, 4), pick(1, 2), pick(0, 1, 4)), count_padding=True)
        assert_layers_agree(runtime, net, count=pick(1, 4)[0])


def test_softmax_survives_large_values_and_a_long_sum_keeps_its_digits(runtime):
    net = Builder(200_000)
    softmax = net.add(graph.Softmax, ["x"], axis=0)
    total = net.add(graph.Reduce, ["x"], (1,), kind="sum", axis=0)
    values = np.full((2, 200_000), 0.1, np.float32)
    values[1, :3] = 3e4, 3e4, -np.inf
    engine = open_on(runtime, net.network(), batch_size=2, keep_activations=True)
    engine.run(values)
    np.testing.assert_allclose(engine.activation(total), [[20_000], [-np.inf]], rtol=1e-6)
    np.testing.assert_allclose(engine.activation(softmax)[0], 5e-6, rtol=1e-6)
    np.testing.assert_allclose(engine.activation(softmax)[1, :4], [0.5, 0.5, 0, 0], rtol=1e-6)


@pytest.mark.parametrize("is_gpu", [False, True])
@pytest.mark.slow
def test_no_stray_access_or_race_under_oclgrind(tmp_path, is_gpu):
    code = f"""
from gatewright.kernels.network.opencl import tiles
from support import network_cases as cases
from support.oclgrind import oclgrind_runtime

cases.give_each_tensor_its_own_buffer()
runtime = cases.shaped_as(oclgrind_runtime(), is_gpu={is_gpu}, vector_floats=16, compute_units=64)
for case in (*cases.CASES, *cases.SLOW_CASES):
    cases.assert_layers_agree(runtime, case(), count=1, spare=0)
cases.assert_pixels_agree(runtime, (3, 5, 7), False)
if not {is_gpu}:
    cases.assert_expansions_agree(runtime, count=1)
for tile in tiles.GPU_TILES if {is_gpu} else ():
    tiles.GPU_TILES = (tile,)
    cases.assert_layers_agree(runtime, cases.three_stages(), count=1, spare=0)
if {is_gpu}:
    nvidia = cases.with_stand_in_tensor_cores(runtime)
    for case in (cases.linear_layers, cases.excitations):
        cases.assert_layers_agree(nvidia, case(), count=1, spare=0)
else:
    tiles.CPU_MOST_PASS_TERMS = 48
    cases.assert_layers_agree(runtime, cases.excitations(), count=3, spare=0)
"""
    assert oclgrind_log(code, tmp_path) == ""
