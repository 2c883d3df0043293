from dataclasses import astuple, replace

import numpy as np
import pytest

from gatewright.accel.backend import Accelerator
from gatewright.accel.backends.opencl import upload
from gatewright.accel.backends.opencl.stored_rows import StoredRows
from gatewright.kernels.logistic.moments import Measured, Weighted, measure_columns, tile_rows
from gatewright.kernels.logistic.scaling import Scaling, UnscaledRows
from gatewright.storage.errors import DeviceError
from support.oclgrind import oclgrind_log

TYPES = ["float32", *(pytest.param(name, marks=pytest.mark.slow) for name in ("float64", "uint8"))]


def flat(columns):
    return np.hstack([*astuple(columns.plain), *astuple(columns.weighted), *columns[2:]])


def measured(stored_rows, rows, weights=None):
    ((columns, _),) = stored_rows.measure([Weighted(rows, weights)], rows.dtype, 0)
    return columns


@pytest.fixture(params=["own", pytest.param("gpu", marks=pytest.mark.slow)])
def stored_rows(request, runtime, monkeypatch):
    """With a GPU's staging and launches too, whatever the device."""
    if request.param == "gpu":
        monkeypatch.setattr(runtime, "target", replace(runtime.target, is_gpu=True))
    return StoredRows(runtime)


def drawn(width, dtype):
    random = np.random.default_rng(width)
    rows = (200 + 9 * random.standard_normal((3 * tile_rows(width) + 5, width))).astype(dtype)
    rows.flags.writeable = False
    return rows


@pytest.mark.parametrize("dtype", TYPES)
def test_a_device_measures_columns_with_the_hosts_bits(stored_rows, dtype):
    for width in (3, 8, 21, 3001):
        rows = drawn(width, dtype)
        weights = np.random.default_rng(0).random(len(rows))
        weights[: tile_rows(width)] = weights[-5:] = 0
        weights = weights if dtype == "float64" else None
        expected = measure_columns(rows, weights)
        assert np.array_equal(flat(measured(stored_rows, rows, weights)), flat(expected))
        assert expected.weighted.mean == pytest.approx(np.average(rows, 0, weights), rel=1e-4)


@pytest.mark.parametrize("dtype", TYPES[:2])
def test_a_device_scales_and_pads_rows_with_the_hosts_bits(stored_rows, runtime, dtype):
    for width, padded_width in ((3, 3), (21, 32), (3001, 3008)):
        rows = drawn(width, dtype)[:77]
        scaling = Scaling(200 + np.sin(np.arange(width)), 2.0 ** (np.arange(width) % 9 - 4))
        expected = np.full((100, padded_width), 7, np.float32)
        pack, result = runtime.upload(expected), np.empty_like(expected)
        stored_rows.standardise(UnscaledRows(rows, scaling, [76, 2]), pack, 4, (90, padded_width))
        runtime.read(pack, result)
        expected[4:94] = 0
        expected[4:81, :width] = scaling.rounded(rows)
        expected[[80, 6]] = 0
        assert np.array_equal(result, expected)


@pytest.mark.parametrize("piece_bytes", [50, 1000])
def test_a_gpu_keeps_the_shards_that_it_has_room_for(runtime, monkeypatch, piece_bytes):
    monkeypatch.setattr(runtime, "target", replace(runtime.target, is_gpu=True))
    monkeypatch.setattr(runtime, "uploader", upload.Uploader(runtime))
    monkeypatch.setattr(upload, "PIECE_BYTES", piece_bytes)
    rows, stored_rows = drawn(21, "float32")[:100], StoredRows(runtime)
    given = np.asfortranarray(rows, np.float64)  # The device gets another type and order.
    shards = [Weighted(given[start : start + 30], None) for start in range(0, 100, 30)]
    scaling = Scaling(np.full(21, 200.5), np.full(21, 0.25))
    assert len(stored_rows.measure(shards, rows.dtype, rows[:89].nbytes)) == 2
    found = stored_rows.measure(shards, rows.dtype, 2 * rows.nbytes)
    for (own, _), (columns, copy) in zip(shards, found, strict=True):
        assert np.array_equal(flat(columns), flat(measure_columns(own, None)))
        unread = UnscaledRows(np.zeros(own.shape, rows.dtype), scaling, copy=copy)
        assert np.array_equal(stored_rows.scaled(unread, own.shape), scaling.rounded(own))


def test_the_host_takes_a_shard_that_no_buffer_holds(runtime, monkeypatch):
    rows = drawn(21, "float32")[:77]
    monkeypatch.setattr(runtime, "max_buffer_bytes", rows.nbytes - 1)
    monkeypatch.setattr(runtime, "launch", None)
    stored_rows, scaling = StoredRows(runtime), Scaling(np.full(21, 200.5), np.full(21, 0.25))
    assert np.array_equal(flat(measured(stored_rows, rows)), flat(measure_columns(rows, None)))
    result = np.ones((81, 32), np.float32)
    pack = runtime.upload(result)
    stored_rows.standardise(UnscaledRows(rows, scaling, [76]), pack, 1, (80, 32))
    runtime.read(pack, result)
    assert np.array_equal(result[1:], np.pad(scaling.rounded(rows[:76]), ((0, 4), (0, 11))))
    assert result[0].all()


def test_a_kernel_that_scales_wrongly_gets_no_rows(runtime, monkeypatch):
    # It leaves out the last band, which a look at a shard's last row alone would not show.
    monkeypatch.setattr(StoredRows, "_items", lambda *_: ((1, 1), (1, 1)))
    rows = UnscaledRows(drawn(8, "float32")[:5], Scaling(np.zeros(8), np.ones(8)))
    with pytest.raises(DeviceError, match="row scaling"):
        StoredRows(runtime).standardise(rows, runtime.allocate(160), 0, (5, 8))


def test_statistics_that_differ_in_a_bit_are_left_to_the_host(runtime):
    def opened(change):
        def measure(shards, *_):
            columns = measure_columns(*shards[0])
            columns.plain.squares[5] = change(columns.plain.squares[5])
            return [Measured(columns)]

        accelerator = Accelerator(runtime.device)
        accelerator.column_kernel = lambda: measure
        return accelerator.open_columns(np.dtype(np.float32), weighted=False)

    assert opened(float) is not None
    assert opened(lambda value: np.nextafter(value, 0)) is None
    with pytest.raises(DeviceError, match="column statistics"):
        opened(lambda value: value * (1 + 1e-9))


CLEAN_RUN = """
from dataclasses import replace
import numpy as np
from gatewright.accel.backends.opencl.stored_rows import StoredRows
from gatewright.accel.checks import scaling_check
from gatewright.kernels.logistic import moments
from support.oclgrind import oclgrind_runtime

moments.TILE_VALUES = 1
runtime, random = oclgrind_runtime(), np.random.default_rng(0)
for is_gpu, dtype, width in [(1, "float32", 267), (1, "uint8", 8), (0, "float64", 13)]:
    runtime.target = replace(runtime.target, is_gpu=bool(is_gpu))
    stored_rows, rows = StoredRows(runtime), (255 * random.random((75, width))).astype(dtype)
    weights = random.random(len(rows))
    shards = [moments.Weighted(rows[own], weights[own]) for own in (slice(70), slice(70, 75))]
    for (found, _), shard in zip(stored_rows.measure(shards, rows.dtype, 1 << 20), shards):
        known = moments.measure_columns(*shard)
        assert np.array_equal(found.weighted.squares, known.weighted.squares)
        assert np.array_equal(found[2:], known[2:])
    packed = np.dtype(dtype if dtype == "uint8" else "float32")
    scaling_check(stored_rows.scaled, np.dtype(dtype), packed).require(runtime.device)
"""


@pytest.mark.slow
def test_the_kernels_are_clean_under_oclgrind(tmp_path):
    assert oclgrind_log(CLEAN_RUN, tmp_path) == ""
