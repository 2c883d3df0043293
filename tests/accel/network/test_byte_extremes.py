"""An x86 CPU has short ways to 8-bit sums and to their bytes. They are exact at the limits."""

import dataclasses

import numpy as np
import pytest

from gatewright.kernels.network.graph import Narrowing, Requantization
from gatewright.kernels.network.opencl.integer import convolutions, winograd
from gatewright.kernels.network.reference import run_network
from gatewright.kernels.target import Target
from support.byte_kernels import assert_same_bytes
from support.byte_networks import RandomBytes
from support.layers import window
from support.network_cases import open_on, shaped_as
from support.prerequisites import skip_on_this_hardware

OUTPUTS = 64
PLAIN_AVX = Target(vector_floats=16, assembly_lanes=16)


@pytest.fixture(params=["own", pytest.param("AVX2", marks=pytest.mark.slow)])
def shaped(runtime, request):
    """The device as it is, and as a processor with 8 lanes and no VNNI."""
    if request.param == "own":
        return runtime
    if not runtime.target.assembly_lanes:
        skip_on_this_hardware("this device takes no assembly")
    return shaped_as(runtime, assembly_lanes=8, has_vnni=False, vector_floats=8)


def summing(shape, weights, over, padding=0):
    """A network whose outputs are one convolution's bare sums, as floats."""
    net, count = RandomBytes(shape), len(weights)
    output = net.convolve(net.input, count, over, mode="floats")
    bare = {"bias": np.zeros(count, np.int32), "rescaling": np.ones(count, np.float32)}
    net.layers[-1] = dataclasses.replace(net.layers[-1], weights=weights, padding=padding, **bare)
    return net.finish(output)


def as_images(values):
    """The floats that `RandomBytes` quantises to these bytes."""
    return np.asarray(values, np.float32) - 128


def extreme_filters(*shape):
    """All -128, all 127, then random mixtures of the two."""
    weights = np.random.default_rng(0).choice(np.int8([-128, 127]), (OUTPUTS, *shape))
    weights[0], weights[1] = -128, 127
    return weights


@pytest.mark.parametrize("pair", [(255, 0), (127, 128), (128, 128), (2, 255), (255, 255)])
def test_one_large_pair_of_inputs_is_seen_wherever_it_is(shaped, pair):
    """Pairs that add up to 257 or more overflow 16 bits. An image has one, or one just short."""
    channels, pixels = 76, 13
    values = np.full((channels // 2, pixels, channels // 2, 2, pixels), 100)
    place, pixel = np.indices(values.shape[:2])
    values[place, pixel, place, :, pixel] = pair
    values = values.reshape(-1, channels, 1, pixels)
    weights = extreme_filters(channels, 1, 1)
    engine = open_on(shaped, summing(values.shape[1:], weights, window(1)), batch_size=64)
    expected = np.einsum("oc,ncyx->noyx", weights[:, :, 0, 0], values)
    np.testing.assert_array_equal(engine.run(as_images(values)), expected)


@pytest.mark.parametrize("padding", [0, 255])
def test_small_inputs_among_large_ones_and_padding(shaped, padding):
    random, shape = np.random.default_rng(1), (72, 9, 11)
    network = summing(shape, extreme_filters(72, 3, 3), window(3, 2, (1, 1, 1, 1)), padding)
    images = as_images(np.minimum(random.exponential(40, (3, *shape)), 255).round())
    computed = open_on(shaped, network).run(images)
    np.testing.assert_array_equal(computed, run_network(network, images))


@pytest.mark.parametrize(("terms", "is_winograd"), [(1028, True), (1029, False)])
def test_the_largest_3x3_sums_survive_winograds_factors(shaped, terms, is_winograd):
    """The filters' sums reach the edge of 26 bits, or pass it."""
    shape, weights = (128, 12, 12), extreme_filters(128, 3, 3)
    weights.reshape(OUTPUTS, -1)[:2, terms:] = 0
    network = summing(shape, weights, window(3, pad=(1, 1, 1, 1)), 255)
    assert winograd.uses_winograd(network.layers[-1], PLAIN_AVX) == is_winograd
    values = np.random.default_rng(2).choice([0, 255], (3, *shape))
    values[0], values[1] = 255, 255 * (np.indices(shape[1:]).sum(axis=0) % 2)
    computed = open_on(shaped, network).run(as_images(values))
    assert (computed[0, 0] == -128 * 255 * terms).all()
    np.testing.assert_array_equal(computed, run_network(network, as_images(values)))


@pytest.mark.parametrize(
    ("shift", "offset"),
    [(16, 0), (16, 128 << 16), (23, 1 << 29), (31, -1 << 16), (15, 0), (20, (1 << 19) - 1)],
)
def test_requantising_in_16_bits_drops_nothing_that_counts(shaped, shift, offset):
    """Terms overflow both ways. The last two rules need the products' low halves."""
    net, random = RandomBytes((OUTPUTS, 12, 12)), np.random.default_rng(3)
    multipliers = np.int32([0, 1, 2**15 - 1, *2 ** random.uniform(2, 15, OUTPUTS - 3)])
    rule = Requantization(
        shifts=np.int32([31, *random.integers(0, 6, OUTPUTS - 1)]),
        multipliers=multipliers,
        narrowing=Narrowing(offset, shift),
    )
    for size, groups in ((1, 1), (3, 1), (3, OUTPUTS)):
        last = net.convolve(net.input, OUTPUTS, window(size, pad=(size // 2,) * 4), groups=groups)
        net.layers[-1] = dataclasses.replace(net.layers[-1], rescaling=rule)
    assert_same_bytes(shaped, net.finish(last))


def squares():
    """Any sides, uneven margins, partial spans and several chunks, in every mode."""
    net = RandomBytes((96, 15, 18))
    x = net.convolve(net.input, 128)
    net.convolve(x, 128, residual=x)
    net.convolve(x, 112)
    net.convolve(x, 80, window(3, pad=(0, 3, 3, 0)), mode="pipecnn")
    return net.finish(net.convolve(x, 16, window(3, pad=(0, 0, 1, 0)), mode="floats"))


@pytest.mark.slow
def test_winograd_gives_the_references_bytes(shaped):
    assert_same_bytes(shaped, squares(), count=3)


def test_winograd_is_only_for_x86_assembly_and_its_weights_are_budgeted():
    network = squares()
    for layer in network.layers[1:]:
        assert winograd.uses_winograd(layer, PLAIN_AVX)
        assert winograd.uses_winograd(layer, dataclasses.replace(PLAIN_AVX, has_vnni=True))
        assert not any(winograd.uses_winograd(layer, Target(is_gpu)) for is_gpu in (False, True))
    layer = network.layers[1]
    (launch,) = convolutions.convolution_launches(layer, network.input_shape, PLAIN_AVX, 1)
    held = launch.arguments[1].nbytes
    assert convolutions.convolution_weight_bytes(layer, PLAIN_AVX) == held == 128 * 96 * 36 * 2
