"""A CPU runs an 8-bit inverted residual block as one launch, and gives the same bytes."""

import numpy as np
import pytest

from gatewright.kernels.network.opencl.integer import blocks
from gatewright.kernels.network.reference import run_network
from gatewright.kernels.target import SMALLEST_CACHE_BYTES, Target
from support.byte_networks import SAME_3X3, RandomBytes, byte_images
from support.layers import window
from support.network_cases import open_on, shaped_as
from support.prerequisites import skip_on_this_hardware

X86 = Target(vector_floats=16, assembly_lanes=16, cache_bytes=1 << 20)
AVX2 = {"assembly_lanes": 8, "has_vnni": False, "vector_floats": 8}


def block(net, source, wide, outputs, over=SAME_3X3, **last):
    """Without an expansion if `wide` is 0."""
    x = net.convolve(source, wide, window(1)) if wide else source
    channels = net.shapes[x][0]
    return net.convolve(
        net.convolve(x, channels, over, groups=channels), outputs, window(1), **last
    )


def chain():
    """Whole and partial panels, every stride, margins that fill a band, and every mode."""
    net = RandomBytes((32, 45, 9))
    x = block(net, net.input, 0, 16)
    x = block(net, x, 96, 24, window(3, 2, (1, 1, 1, 1)))
    x = block(net, x, 148, 24, residual=x)
    x = block(net, x, 0, 20, window(3, (3, 1), (4, 0, 0, 3)), mode="pipecnn")
    return net.finish(block(net, x, 44, 70, window(3, (1, 2), (12, 2, 12, 0)), mode="floats"))


def fused(network, target=X86):
    layers = blocks.fuse_blocks(network, target).layers
    return [layer for layer in layers if isinstance(layer, blocks.ByteBlock)]


@pytest.mark.parametrize(
    "shape",
    [{"compute_units": 1}, {"compute_units": 64}, pytest.param(AVX2, marks=pytest.mark.slow)],
    ids=["one band", "many bands", "AVX2"],
)
def test_blocks_give_the_references_bytes(runtime, shape):
    if not runtime.target.assembly_lanes:
        skip_on_this_hardware("this device takes no assembly")
    network = chain()
    images = byte_images(network, 3)
    engine = open_on(shaped_as(runtime, **shape), network, batch_size=2)
    assert sum(isinstance(layer, blocks.ByteBlock) for layer in engine.network.layers) == 5
    np.testing.assert_array_equal(engine.run(images), run_network(network, images))


def test_a_map_that_another_layer_reads_is_still_stored():
    net = RandomBytes((16, 8, 8))
    wide = net.convolve(net.input, 32, window(1))
    (only,) = fused(net.finish(block(net, wide, 0, 32, residual=wide)))
    assert (only.expansion, only.inputs) == (None, (wide, wide))
    net = RandomBytes((16, 8, 8))
    mixed = net.convolve(net.input, 16, groups=16)
    assert not fused(net.finish(net.convolve(mixed, 16, window(1), residual=mixed)))


@pytest.mark.parametrize("cache_bytes", [SMALLEST_CACHE_BYTES, 1 << 20, 1 << 30])
@pytest.mark.parametrize("stride", [1, 2, 3])
def test_no_band_outgrows_the_kernels_room(cache_bytes, stride):
    target, counts = Target(assembly_lanes=16, cache_bytes=cache_bytes), set()
    for width in (5, 56, 113, 300, 4000):
        net = RandomBytes((16, 101, width))
        network = net.finish(block(net, net.input, 96, 16, window(3, (stride, 1), (1, 1, 1, 1))))
        counts.add(len(found := fused(network, target)))
        for each in found:
            bands, _ = blocks.block_launch(each, network.input_shape, target, 8).items(1)
            lines = -(-each.shape[1] // bands)
            assert (lines + (lines - 1) * stride + 3) * width * 96 <= blocks.ROOM_BYTES
    assert counts == {0, 1}
