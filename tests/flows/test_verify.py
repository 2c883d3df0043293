import json
import re
from contextlib import nullcontext
from importlib.resources import files

import numpy as np
import pytest
from click.testing import CliRunner

from gatewright.accel.backends.fpga.card import Card
from gatewright.accel.backends.opencl.runtime import Runtime
from gatewright.accel.checks import Check, against
from gatewright.flows.cli.verify import verify_command
from gatewright.kernels.network.opencl import expansion
from gatewright.kernels.network.opencl.tiles import lanes
from gatewright.storage.errors import DeviceError, InputError
from support.fpga import gatewright, intel_emulator_environment, require_compiler
from support.xclbins import inaccel_xclbin, own_xclbin, pipeline_xclbin


def verify(*arguments):
    outcome = CliRunner().invoke(
        verify_command, arguments, standalone_mode=False, catch_exceptions=False
    )
    return outcome.return_value, outcome.stdout


def kernels_in(folder):
    texts = [file.read_text() for file in folder.iterdir() if file.name.endswith(".cl")]
    return set(
        re.findall(r"(?m)^(?:__kernel|kernel|\w*KERNEL) [^;{]*?void (\w+)", "\n".join(texts))
    )


@pytest.mark.slow
def test_a_device_passes_and_no_network_or_walsh_kernel_is_left_out(runtime, monkeypatch):
    used, build = set(), Runtime.kernel

    def noting(self, text, name):
        used.add(name)
        return build(self, text, name)

    monkeypatch.setattr(Runtime, "kernel", noting)
    code, text = verify("--device", runtime.device.id)
    assert code == 0, text
    root = files("gatewright.kernels")
    offered = kernels_in(root / "network" / "opencl") | kernels_in(root / "walsh")
    offered |= kernels_in(root / "network" / "opencl" / "integer")
    if not runtime.target.assembly_lanes:
        offered -= {"byte_block", "byte_winograd"}
    if runtime.target.is_gpu:
        offered -= {"byte_depthwise_3x3", "byte_pointwise", "pad", "quantize_lines", "scale_lines"}
    if lanes(runtime.target) != expansion.LANES:
        offered.remove("expanded_depthwise")
    assert {"walsh_pass", "softmax", "byte_product"} <= offered <= used
    assert {"collect_slots", "lay_out", "column_sums"} <= used


@pytest.mark.slow
def test_the_portable_kernels_pass_on_intels_fpga_emulator():
    environment = intel_emulator_environment()
    result = gatewright("verify", "--device", "fpga-emu", "--json", environment=environment)
    assert result.returncode == 0, result.stdout + result.stderr
    checks = json.loads(result.stdout)["checks"]
    assert all("FPGA Emulation Device" in check["device"] for check in checks)
    kernels = {check["kernel"] for check in checks if check["passed"]}
    assert {"gradient", "convolution 3x3", "dyadic convolution"} <= kernels
    assert {"8-bit convolution 3x3", "8-bit residual network"} <= kernels


@pytest.mark.slow
def test_training_runs_on_intels_fpga_emulator(tmp_path):
    table = tmp_path / "table.csv"
    table.write_text("".join(f"{row % 3},{row % 3 + row % 7},{row % 5}\n" for row in range(200)))
    objectives = []
    for device in ("fpga-emu", "reference"):
        training = ["train", table, "--out", tmp_path / device, "--device", device, "--json"]
        result = gatewright(*training, environment=intel_emulator_environment())
        assert result.returncode == 0, result.stderr
        summary = json.loads(result.stdout)
        assert summary["devices"][0].startswith(device)
        objectives.append(summary["objective"])
    assert objectives[0] == pytest.approx(objectives[1], rel=1e-6)


@pytest.mark.parametrize("write", [own_xclbin, inaccel_xclbin])
def test_each_compute_unit_is_checked_and_its_time_is_not_called_an_fpgas(tmp_path, write):
    require_compiler()
    code, text = verify("--device", "fpga-sim", "--bitstream", write(tmp_path / "a.xclbin", 2))
    assert code == 0, text
    assert "not an FPGA's" in text.splitlines()[0]
    assert re.findall(r"pass .* on (?:\w+ \()?(bank\d|all units)", text) == [
        "bank0",
        "bank1",
        *["all units"] * 3,
    ]
    assert re.search("pass .* sparse gradient in dense tiles", text)


def test_each_convolution_pipeline_must_be_exact(tmp_path):
    require_compiler()
    bitstream = pipeline_xclbin(tmp_path / "a.xclbin", 2)
    code, text = verify("--device", "fpga-sim", "--bitstream", bitstream)
    assert code == 0, text
    exact = re.findall(r"pass +0.0e.00 +0e.00 .* on (?:\w+ \()?(bank\d|all units)", text)
    assert exact == ["bank0", "bank1", "all units", "all units"]


def test_wrong_answers_and_faults_fail_without_stopping_the_other_checks(monkeypatch):
    require_compiler()

    def giving(*answers):
        remaining = iter(answers)
        return lambda: nullcontext(against(np.ones(4), lambda: np.full(4, next(remaining))))

    def broken():
        raise DeviceError("It caught fire.")

    measures = [giving(1.5, 1), giving(1, np.nan), broken, giving(1, 1)]
    checks = [Check("kernel", "case", 1e-5, measure) for measure in measures]
    monkeypatch.setattr(Card, "own_suite", lambda device: checks)
    code, text = verify("--device", "fpga-sim", "--json")
    report = json.loads(text)
    assert (code, report["passed"]) == (1, False)
    assert [check["error"] for check in report["checks"]] == [0.5, None, None, 0]
    assert [check["passed"] for check in report["checks"]] == [False, False, False, True]
    checks[:] = checks[2:3]
    assert verify("--device", "fpga-sim")[1].endswith("It caught fire.\n0 passed, 1 failed.\n")


def test_the_reference_is_not_verified_against_itself():
    with pytest.raises(InputError, match="NumPy is the reference"):
        verify("--device", "reference")
