import pytest
from hypothesis import given
from hypothesis import strategies as st

from gatewright.kernels.network.opencl import tiles
from gatewright.kernels.target import Target

reported = st.sampled_from([0, 1, 3, 16, 64, 1024, 48 << 10, 1 << 40])
targets = st.builds(
    Target,
    is_gpu=st.booleans(),
    compute_units=reported,
    vector_floats=reported,
    local_bytes=reported,
    max_group_items=reported,
    cache_bytes=reported,
    tuned_tile=st.sampled_from(["", "0 pixels x 0 vectors", "8 pixels x 3 vectors"]),
)
sizes = st.integers(1, 1 << 24)


@given(targets, sizes, sizes, sizes)
def test_no_rule_gives_zero_whatever_a_device_reports(target, pixels, outputs, size_bytes):
    tile = tiles.cpu_tile(target, outputs)
    assert tile in tiles.cpu_tiles(target)
    blocks = tiles.cpu_blocks(target, tile, pixels, size_bytes, outputs)
    assert 1 <= blocks <= tiles.ceil_div(pixels, tile.pixels)
    assert tiles.gpu_tile(target, pixels, outputs, 1) in tiles.GPU_TILES
    assert 1 <= tiles.items_per_group(target) <= (target.max_group_items or 64)
    for value_bytes in (1, 4):
        assert tiles.efficient_batch_size(target, size_bytes, outputs, value_bytes=value_bytes) >= 1


@pytest.mark.parametrize("tile", tiles.GPU_TILES)
def test_gpu_tiles_keep_the_kernels_constraints(tile):
    assert tile.pixels % tile.item_pixels == tile.channels % tile.item_channels == 0
    assert tile.item_pixels % 4 == tile.item_channels % 4 == tile.stage % 4 == 0
    assert tile.pixels * tile.stage // 4 % tile.items == 0
    assert tile.channels * tile.stage // 4 % tile.items == 0


def test_a_gpu_tile_fits_its_device_and_its_product():
    large = Target(is_gpu=True, compute_units=132, local_bytes=48 << 10, max_group_items=1024)
    small = Target(is_gpu=True, compute_units=132, local_bytes=16 << 10, max_group_items=64)
    assert tiles.gpu_tile(large, 100_000, 256, 1).channels == 64
    assert tiles.gpu_tile(large, 100_000, 24, 1).channels == 32
    assert tiles.gpu_tile(large, 49, 512, 1).pixels == 32
    tile = tiles.gpu_tile(small, 100_000, 256, 1)
    assert tile.items <= 64
    assert tile.local_bytes <= 16 << 10
