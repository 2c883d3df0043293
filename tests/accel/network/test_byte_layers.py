"""Every 8-bit kernel must give exactly the NumPy reference's bytes, on every kind of device."""

import copy
import dataclasses

import numpy as np
import pytest

from gatewright.accel.backends.opencl import runtime as opencl
from gatewright.accel.backends.opencl import upload
from gatewright.accel.backends.opencl.accelerator import OpenCLAccelerator
from gatewright.accel.backends.opencl.runtime import Runtime
from gatewright.kernels.network import graph
from gatewright.kernels.network.opencl.integer import tiles
from gatewright.kernels.network.opencl.moves import PixelScaling
from gatewright.kernels.network.reference import run_network
from gatewright.kernels.target import Target
from gatewright.storage.errors import DeviceError
from support import byte_kernels as cases
from support.byte_kernels import assert_same_bytes
from support.byte_networks import RandomBytes, byte_cases, byte_images, one_layer, residual_network
from support.layers import window
from support.network_cases import open_on, shaped_as
from support.oclgrind import oclgrind_log
from support.prerequisites import skip_on_this_hardware

SCALING = PixelScaling((0.5, 1.0, 1.5), (-64.0, -140.0, -190.0), (2, 1, 0))
NETWORKS = byte_cases() | {"products": cases.products(), "other layers": cases.other_layers()}


@pytest.fixture
def first_runtime(runtime):
    """For another device's kernels, which one compiler is enough to check."""
    if runtime.device.id not in ("cpu:0", "gpu:0"):
        skip_on_this_hardware("checked on the first device of this kind")
    return runtime


@pytest.mark.parametrize("name", NETWORKS)
def test_layers_give_the_references_bytes(runtime, name):
    assert_same_bytes(runtime, NETWORKS[name])


@pytest.mark.parametrize("batch_size", [1, 5, None])
def test_the_batch_size_changes_nothing(runtime, batch_size):
    network = residual_network()
    images = byte_images(network, 11)
    computed = open_on(runtime, network, batch_size=batch_size).run(images)
    np.testing.assert_array_equal(computed, run_network(network, images))


def test_extreme_products_neither_saturate_nor_stop_wrapping(runtime):
    """Pairs of these overflow 16 bits, and 66,000 of them overflow 32."""
    net = RandomBytes((66_000, 1, 1))
    output = net.convolve(net.input, 2, window(1), mode="floats")
    weights = np.int8([-128, 127]).repeat(66_000).reshape(2, -1, 1, 1)
    constants = {"bias": np.int32([0, 2**31 - 1]), "rescaling": np.float32([1, 1])}
    net.layers[-1] = dataclasses.replace(net.layers[-1], weights=weights, **constants)
    computed = open_on(runtime, net.finish(output), batch_size=1).run(
        np.full((1, 66_000, 1, 1), 127)
    )
    sums = [2**32 - 128 * 255 * 66_000, 127 * 255 * 66_000 + 2**31 - 1 - 2**32]
    np.testing.assert_array_equal(computed.ravel(), np.float32(sums))


def test_quantising_rounds_ties_to_even_and_bounds_everything(runtime):
    values = [np.nan, -np.inf, np.inf, -3e38, 3e38, 0.5, 1.5, -0.5, -1.5, 126.5, 127.5, -128.5]
    net = RandomBytes((len(values),))
    computed = open_on(runtime, net.finish(net.input)).run(np.float32([values]))
    assert computed.tolist() == [[0, 0, 255, 0, 255, 128, 130, 128, 126, 254, 255, 0]]


def test_pixels_are_scaled_with_two_roundings_before_they_are_quantised(runtime):
    """The factor magnifies what the product's rounding loses, so a fused multiply-add shows."""
    net = RandomBytes((1, 16, 16))
    net.layers[0] = dataclasses.replace(net.layers[0], factor=2.0**24)
    network, scaling = net.finish(net.input), PixelScaling((0.1,), (-12.7,), (0,))
    pixels = np.arange(256, dtype=np.uint8).reshape(1, 16, 16, 1)
    expected = run_network(network, scaling.apply(pixels))
    fused = np.float32(pixels * np.float64(np.float32(0.1)) + np.float32(-12.7))
    assert not np.array_equal(run_network(network, fused.reshape(1, 1, 16, 16)), expected)
    np.testing.assert_array_equal(open_on(runtime, network).run(pixels, scaling), expected)


@pytest.mark.parametrize("width", [1, 5, 6, 37])
def test_pixels_are_quantised_as_they_arrive_unless_their_floats_are_needed(runtime, width):
    pixels = np.random.default_rng(0).integers(0, 256, (3, 2, width, 3), np.uint8)
    net = RandomBytes((3, 2, width))
    alone = net.finish(net.input)
    again = net.add(graph.Quantize, ["images"], (3, 2, width), factor=30.0, zero=7)
    for network in (alone, net.finish(net.combine(net.input, again))):
        engine = open_on(runtime, network, batch_size=2)
        expected = run_network(network, SCALING.apply(pixels))
        np.testing.assert_array_equal(engine.run(pixels, SCALING), expected)
        np.testing.assert_array_equal(engine.run(SCALING.apply(pixels)), expected)


def test_a_batch_that_goes_to_a_gpu_in_pieces_arrives_whole(runtime, monkeypatch):
    monkeypatch.setattr(upload, "PIECE_BYTES", 1000)
    uploader, values = upload.Uploader(shaped_as(runtime, is_gpu=True)), np.arange(9001)
    buffer, arrived = runtime.allocate(values.nbytes), np.empty_like(values)
    uploader.write(buffer, values)
    runtime.read(buffer, arrived)
    np.testing.assert_array_equal(arrived, values)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (None, (0, False)),
        ("sse4_2 avx", (0, False)),
        ("avx2 avx512f", (8, False)),
        ("avx2 avx_vnni", (8, True)),
        ("avx2 avx512bw avx_vnni", (16, False)),
        ("avx2 avx512bw avx512_vnni", (16, True)),
    ],
)
def test_assembly_is_only_for_pocl_on_a_processor_with_the_instructions(
    runtime, flags, expected, tmp_path, monkeypatch
):
    if not runtime.is_pocl:
        expected = (0, False)
    elif runtime.target.vector_floats < expected[0]:
        skip_on_this_hardware("this processor's vectors are narrower")
    monkeypatch.setattr(opencl, "PROCESSORS", tmp_path / "cpuinfo")
    if flags:
        opencl.PROCESSORS.write_text(f"flags\t\t: fpu {flags}\n")
    target = runtime.device.open().runtime.target
    assert (target.assembly_lanes, target.has_vnni) == expected


def test_a_device_that_miscompiles_the_product_fails_its_check(runtime):
    def kernel(text, name):
        return Runtime.kernel(runtime, text.replace("narrowing.offset", "narrowing.low"), name)

    network, faulty = one_layer((3, 4, 4), "convolve", 4), copy.copy(runtime)
    faulty.kernel = kernel
    OpenCLAccelerator(runtime).open_network(network, memory_bytes=1 << 28)
    with pytest.raises(DeviceError, match="computes wrongly: its 8-bit residual network"):
        OpenCLAccelerator(faulty).open_network(network, memory_bytes=1 << 28)


@pytest.mark.parametrize("units", [0, 1, 132, 10**9])
@pytest.mark.parametrize("size", [1, 65, 10**7])
def test_no_gpu_tile_needs_more_than_its_device_is_sure_to_have(units, size):
    for architecture, most_items, most_bytes in (
        (0, 64, 16 << 10),
        (80, 1024, 16 << 10),
        (80, 1024, (48 << 10) - 256),
        (80, 1024, 48 << 10),
    ):
        target = Target(
            True, units, nvidia_architecture=architecture, proven_local_bytes=most_bytes
        )
        assert tiles.gpu_tile(target, size, size, 1).speed > 0
        for tile in tiles.gpu_tiles(target):
            assert 0 < tile.items <= most_items
            assert 0 < tile.local_bytes <= most_bytes


def test_every_tensor_core_tile_gives_the_same_bytes(runtime, monkeypatch):
    if not tiles.has_tensor_cores(runtime.target):
        skip_on_this_hardware("needs tensor cores")
    for tile in tiles.TENSOR_CORE_TILES:
        monkeypatch.setattr(tiles, "TENSOR_CORE_TILES", (tile,))
        assert_same_bytes(runtime, cases.products(), count=37)


@pytest.mark.slow
@pytest.mark.parametrize(("lanes", "has_vnni"), [(0, False), (8, False), (8, True), (16, False)])
def test_older_processors_kernels_give_the_same_bytes(first_runtime, lanes, has_vnni):
    if first_runtime.target.assembly_lanes < max(8, lanes):
        skip_on_this_hardware("this device takes no such assembly")
    if has_vnni and "avx_vnni" not in opencl.PROCESSORS.read_text().split():
        skip_on_this_hardware("needs AVX-VNNI")
    older = shaped_as(first_runtime, assembly_lanes=lanes, has_vnni=has_vnni, vector_floats=lanes)
    for network in NETWORKS.values():
        assert_same_bytes(older, network)


@pytest.mark.slow
def test_a_gpu_that_reports_only_zeros_gives_the_same_bytes(first_runtime):
    silent = shaped_as(first_runtime, **vars(Target(is_gpu=True)))
    for network in NETWORKS.values():
        assert_same_bytes(silent, network)


def test_seeded_random_convolutions_and_pools(runtime):
    random = np.random.default_rng(6)

    def pick(low, high, count=2):
        return tuple(random.integers(low, high + 1, count).tolist())

    for seed in range(40):
        groups, multiple = random.choice([1, 1, 2, 5]).item(), random.choice([1, 4, 16]).item()
        inputs, outputs = (multiple * count for count in pick(1, 80 // multiple))
        net = RandomBytes((groups * inputs, *pick(7, 14)), seed)
        over = window(pick(1, 4), pick(1, 3), pick(0, 3, 4), pick(1, 2))
        mode = random.choice(["bytes", "pipecnn", "floats"])
        net.convolve(net.input, groups * outputs, over, groups=groups, mode=mode)
        x = net.convolve(net.input, groups * outputs, over, groups=groups)
        net.convolve(net.input, groups * outputs, over, groups=groups, residual=x)
        net.convolve(net.input, groups * inputs, over, groups=groups * inputs, mode=mode)
        pooled = window(pick(2, 4), pick(1, 2), pick(0, 1, 4))
        net.mean(net.input, pooled)
        network = net.finish(net.max_pool(net.input, pooled))
        assert_same_bytes(runtime, network, count=pick(1, 4)[0])


@pytest.mark.parametrize("shape", [(48, 1, 1), (16, 2, 9), (32, 8, 3), (133, 3, 4)])
def test_3x3_depthwise_windows_with_any_step_and_margin(runtime, shape):
    net, channels = RandomBytes(shape), shape[0]
    for strides in ((1, 1), (2, 2), (3, 1), (1, 3)):
        for pads in ((1, 1, 1, 1), (0, 0, 2, 2), (4, 3, 0, 4)):
            net.convolve(net.input, channels, window(3, strides, pads), groups=channels)
    last = net.convolve(net.input, channels, window(3, 1, (2, 1, 2, 1), (2, 1)), groups=channels)
    assert_same_bytes(runtime, net.finish(last))


@pytest.mark.parametrize("is_gpu", [False, True])
@pytest.mark.slow
def test_no_stray_access_or_race_under_oclgrind(tmp_path, is_gpu):
    code = f"""
from support import byte_kernels as cases
from support.network_cases import give_each_tensor_its_own_buffer, shaped_as
from support.oclgrind import oclgrind_runtime

give_each_tensor_its_own_buffer()
runtime = shaped_as(oclgrind_runtime(), is_gpu={is_gpu}, vector_floats=16)
for case in (cases.small_products, cases.other_layers):
    cases.assert_same_bytes(runtime, case(), count=1, spare=0)
"""
    assert oclgrind_log(code, tmp_path) == ""
