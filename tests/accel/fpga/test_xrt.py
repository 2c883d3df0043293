"""The host code against Debian's real XRT, whose noop device checks calls and computes nothing."""

import json

import pytest

from gatewright.accel.backends.fpga.compiler import run_compiler
from gatewright.accel.backends.fpga.unit import UNFINISHED
from gatewright.accel.backends.fpga.xrt import require_target
from gatewright.accel.devices import list_devices
from gatewright.storage.errors import InputError
from gatewright.storage.locations import Location
from gatewright.storage.xclbin import read_xclbin
from support.fpga import gatewright, python, xrt_environment
from support.pipecnn import CASES
from support.xclbins import inaccel_xclbin, own_xclbin, pipeline_xclbin, version_1_xclbin

DESIGNS = [(write, units, 1) for write in (own_xclbin, inaccel_xclbin) for units in (1, 3, 4)]
DESIGNS += [(own_xclbin, 2, 4), (version_1_xclbin, 2, 1)]
EACH_DESIGN = pytest.mark.parametrize(
    "design", DESIGNS, ids=[f"{write.__name__}-{units}x{banks}" for write, units, banks in DESIGNS]
)
PIPELINES = [(pipeline_xclbin, units, banks) for units, banks in ((1, 1), (3, 1), (4, 1), (2, 4))]
LISTING = """
from gatewright.accel.devices import matching_devices
print(*(device.id for device in matching_devices("auto")))
try:
    print(*matching_devices("fpga"))
except ValueError as error:
    print(error)
"""
# Takes the place of the call by which XRT moves a buffer over PCIe. The noop device needs none.
BREAKABLE_DMA = """
#include <cstdlib>
#include <stdexcept>
enum xclBOSyncDirection {};
namespace xrt {
struct bo { void sync(xclBOSyncDirection, std::size_t, std::size_t); };
void bo::sync(xclBOSyncDirection, std::size_t, std::size_t) {
    if (std::getenv("DMA_IS_BROKEN")) throw std::runtime_error("DMA failed");
}
}
"""
BROKEN_TRANSFER = """
import os, sys
import numpy as np
from gatewright.accel.devices import matching_devices
from gatewright.accel.backends.fpga.card import kernels_of
from gatewright.kernels.target import page_aligned
from gatewright.storage.errors import DeviceError
(device,) = matching_devices("fpga", sys.argv[1])
(unit,) = device.open().open_units(kernels_of(device.bitstream))
buffers = [unit.allocate(number, 4096) for number in range(3)]
unit.launch(*buffers, *[np.int32(1)] * 5, np.float32(1))
unit.finish()
os.environ["DMA_IS_BROKEN"] = "1"
try:
    getattr(unit, sys.argv[2])(buffers[2], page_aligned((4096,), np.uint8))
    unit.finish()
except DeviceError as error:
    print(error)
"""


@pytest.fixture(scope="module")
def noop(tmp_path_factory):
    return xrt_environment(tmp_path_factory.mktemp("xrt"))


@pytest.fixture(scope="module")
def sessions(noop, tmp_path_factory):
    """One process loads the designs in turn, so changing the bitstream is tested too."""
    folder = tmp_path_factory.mktemp("designs")
    paths = [
        write(folder / f"{number}.xclbin", units, banks_each=banks)
        for number, (write, units, banks) in enumerate(DESIGNS + PIPELINES)
    ]
    result = python("-m", "support.xrt_session", *paths, environment=noop)
    assert result.returncode == 0, result.stderr
    assert "unaligned" not in result.stderr
    return dict(zip(DESIGNS + PIPELINES, json.loads(result.stdout), strict=True))


@EACH_DESIGN
def test_xrt_accepts_every_call_of_an_iteration(sessions, design):
    session, units = sessions[design], design[1]
    assert session["device"] == "fpga:0 (unnamed card, XRT in noop mode)"
    assert session["busy_units"] == list(range(units))
    assert [UNFINISHED in failure for failure in session["work"]] == [True] * 3
    assert session["round_trips"] == [True] * units


@pytest.mark.parametrize("design", PIPELINES)
def test_xrt_accepts_every_call_of_a_network_and_the_counters_stand_still(sessions, design):
    session = sessions[design]
    assert UNFINISHED in session["work"]
    assert session["round_trips"] == [True] * design[1]
    assert UNFINISHED in session["proof"]


@pytest.mark.parametrize("write", [own_xclbin, inaccel_xclbin, pipeline_xclbin])
def test_xrt_would_notice_a_buffer_in_the_wrong_bank(sessions, write):
    assert "could not launch its kernel" in sessions[write, 3, 1]["crossing"]


@EACH_DESIGN
def test_a_device_that_computes_nothing_is_not_opened(sessions, design):
    assert f"{UNFINISHED}. Check the card with `xrt-smi examine`" in sessions[design]["proof"]


@pytest.mark.parametrize("transfer", ["read", pytest.param("write", marks=pytest.mark.slow)])
def test_a_failed_transfer_is_an_error(noop, tmp_path, transfer):
    (tmp_path / "dma.cpp").write_text(BREAKABLE_DMA)
    run_compiler(["-shared", "-fPIC", "dma.cpp", "-o", "dma.so"], tmp_path)
    environment = noop | {"LD_PRELOAD": str(tmp_path / "dma.so")}
    given = own_xclbin(tmp_path / "a.xclbin", 1), transfer
    result = python("-c", BROKEN_TRANSFER, *given, environment=environment)
    assert "could not finish its work: a transfer ended with status -1" in result.stdout, result


@pytest.mark.slow
def test_verify_fails_every_unit_of_it(noop, tmp_path):
    bitstream = own_xclbin(tmp_path / "a.xclbin", 3, features=31, classes=4)
    result = gatewright("verify", "--bitstream", bitstream, "--json", environment=noop)
    assert result.returncode == 1, result.stderr
    checks = json.loads(result.stdout)["checks"]
    assert [check["passed"] for check in checks] == [False] * 7
    assert "_3 (bank2)" in checks[2]["kernel"]


@pytest.mark.slow
def test_verify_fails_every_pipeline_and_inference_stops(noop, tmp_path):
    given = ["--bitstream", pipeline_xclbin(tmp_path / "a.xclbin", 2)]
    result = gatewright("verify", *given, "--json", environment=noop)
    assert [check["passed"] for check in json.loads(result.stdout)["checks"]] == [False] * 4
    inference = ["infer", CASES / "lrn", CASES / "lrn/image.dat", "--out", tmp_path / "out.npy"]
    result = gatewright(*inference, "--device", "fpga", *given, environment=noop)
    assert result.returncode == 1, result.stderr
    assert UNFINISHED in " ".join(result.stderr.split())
    assert not (tmp_path / "out.npy").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        (None, 2, "needs a design. Name its .xclbin file with --bitstream"),
        ({"target": "hw"}, 1, UNFINISHED),
    ],
)
def test_training_on_it_stops_with_a_message(noop, tmp_path, options, code, message):
    (tmp_path / "table.csv").write_text("0,1.5\n1,2.5\n0,0.5\n1,3.5\n")
    given = ["--bitstream", own_xclbin(tmp_path / "a.xclbin", **options)] if options else []
    training = ["train", tmp_path / "table.csv", "--out", tmp_path / "run", "--device", "fpga"]
    result = gatewright(*training, *given, environment=noop)
    assert result.returncode == code, result.stderr
    assert message in " ".join(result.stderr.split())
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"is_set_up": False}, "XILINX_XRT not set. Run `source /opt/xilinx/xrt/setup.sh`"),
        ({"mode": None}, "it finds no card"),
        ({}, "fpga:0 (unnamed card, XRT in noop mode)"),
    ],
)
def test_xrt_never_hides_or_displaces_the_other_devices(tmp_path, options, message):
    result = python("-c", LISTING, environment=xrt_environment(tmp_path, **options))
    assert result.stderr == ""
    automatic, named = result.stdout.splitlines()
    usual = [device.id for device in list_devices() if device.kind in ("gpu", "cpu", "reference")]
    assert automatic.split() == usual
    assert message in named


def test_a_bitstream_for_another_target_is_refused(tmp_path, monkeypatch):
    monkeypatch.delenv("XCL_EMULATION_MODE", raising=False)
    bitstream = read_xclbin(Location(own_xclbin(tmp_path / "a.xclbin", target="hw_emu")))
    with pytest.raises(InputError, match=r"a\.xclbin .*Set XCL_EMULATION_MODE=hw_emu"):
        require_target(bitstream)
