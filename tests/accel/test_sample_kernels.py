"""The preconditioner's kernels, on any OpenCL device."""

from dataclasses import replace

import numpy as np
import pytest

from gatewright.accel.backends.opencl.accelerator import OpenCLAccelerator
from gatewright.accel.backends.opencl.sample_engine import OpenCLSample
from gatewright.kernels.logistic.sample_products import FIRST_RIDGE, RIDGE_GROWTH, Matrices
from gatewright.storage.errors import DeviceError
from support.oclgrind import oclgrind_log

pytestmark = pytest.mark.slow


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("rows", "width", "matrices", "outputs"), [(9, 1, 1, 1), (400, 64, 3, 3), (1001, 257, 1, 5)]
)
def test_products_and_inverses_are_those_of_float64(runtime, rows, width, matrices, outputs):
    random = np.random.default_rng(0)
    units = 10 ** random.uniform(-9, 9, width)
    values = (random.normal(size=(rows, width)) * units).astype(np.float32)
    weights = random.random((matrices, rows), np.float32)
    floors = random.random((matrices, width)) * units**2
    vectors = random.normal(size=(outputs, width))
    sample, exact = OpenCLSample(runtime, values), values.astype(float)
    assert error(sample.scores(np.float32(vectors / units)), vectors / units @ exact.T) < 1e-6
    assert error(sample.column_sums(weights, False) / units, weights @ exact / units) < 1e-6
    grams = (exact.T * weights[:, None]) @ exact + floors[:, None] * np.eye(width)
    expected = np.linalg.solve(grams / units / units[:, None], vectors[..., None])[..., 0]
    found, again = (
        sample.inverses(Matrices(outputs, weights, floors)).times(np.float32(vectors * units))
        for _ in range(2)
    )
    assert error(found * units, expected) < 5e-5
    assert np.array_equal(found, again)


def test_thousands_of_equal_terms_do_not_outgrow_the_ridge(runtime):
    """Equal columns leave nothing but the ridge between them."""
    values, weights = np.ones((8192, 70), np.float32), np.full((1, 8192), 0.3 / 8192, np.float32)
    values *= np.random.default_rng(0).uniform(1, 2, 70).astype(np.float32)
    scales = values[:1] * np.sqrt(0.3)
    level = np.float32(np.resize([1, -1], (1, 70)) * scales)
    solved = (
        OpenCLSample(runtime, values).inverses(Matrices(1, weights, 1e-5 * scales**2)).times(level)
    )
    assert 0.5 < np.vdot(level, solved) / 70 * (1e-5 + FIRST_RIDGE) < 2


def test_only_a_matrix_that_is_not_positive_definite_gets_a_larger_ridge(runtime):
    values = np.float32([[1, 1], [1, -1]])
    weights = np.float32([[1, 1], [1, -2 * FIRST_RIDGE]])
    inverses = OpenCLSample(runtime, values).inverses(Matrices(2, weights, np.full((2, 2), 1e-30)))
    curvatures = 1 / inverses.times(np.float32([[1, -1], [1, -1]]))[:, 0]
    assert curvatures[0] == pytest.approx(2 + 2 * FIRST_RIDGE, rel=1e-6)
    assert curvatures[1] == pytest.approx((RIDGE_GROWTH - 4) * FIRST_RIDGE, rel=1e-2)


def test_a_device_with_a_wrong_preconditioner_gets_no_sample(runtime, monkeypatch):
    launch = OpenCLSample._launch

    def without_elimination(self, name, *given):
        if name != "eliminate":
            launch(self, name, *given)

    monkeypatch.setattr(OpenCLSample, "_launch", without_elimination)
    with pytest.raises(DeviceError, match="its preconditioner is off"):
        OpenCLAccelerator(runtime).open_sample(np.ones((3, 3), np.float32))


def test_a_device_with_small_work_groups_leaves_the_sample_to_the_host(runtime, monkeypatch):
    assert OpenCLAccelerator(runtime).takes_sample == (
        runtime.device.kind == "gpu" and not runtime.device.is_integrated
    )
    monkeypatch.setattr(runtime, "target", replace(runtime.target, max_group_items=128))
    accelerator = OpenCLAccelerator(runtime)
    assert not accelerator.takes_sample
    assert not isinstance(accelerator.open_sample(np.ones((3, 3), np.float32)), OpenCLSample)


CLEAN_RUN = """
import numpy as np
from gatewright.accel.backends.opencl import speculation
from gatewright.accel.backends.opencl.gradient_engine import chosen_plan
from gatewright.accel.backends.opencl.sample_engine import OpenCLSample
from gatewright.kernels.logistic.cases import hard_case
from gatewright.kernels.logistic.sample_products import Matrices, SampleProducts
from gatewright.kernels.logistic.speculation import MomentumStep
from support.oclgrind import oclgrind_runtime

runtime, random = oclgrind_runtime(), np.random.default_rng(0)
shapes = (19, 67), (1, 19), (2, 67)
values, weights, vectors = (random.random(shape, np.float32) for shape in shapes)
matrices = Matrices(2, weights, np.ones((1, 67)), np.zeros((67, 67), np.float32))
found, known = (
    [own.scores(vectors), own.inverses(matrices).times(vectors)]
    for own in (OpenCLSample(runtime, values), SampleProducts(values))
)
assert all(np.allclose(*pair, atol=1e-4) for pair in zip(found, known))

speculation.SHORTEST_PASS_SECONDS, speculation.LONGEST_PASS_SECONDS = 0, np.inf
problem, rows, point = hard_case(20, 9, 3, "softmax", "float32")
engine = speculation.SpeculativeGradient(runtime, chosen_plan(problem, runtime, {})[0], 1)
packs, ones = engine.load([20], [rows]), np.ones((1, 10))
inverses = OpenCLSample(runtime, values[:, :10]).inverses(Matrices(3, weights, ones))
step = MomentumStep(*random.random((5, 3, 10)), ones, ones, np.ones(3), 1, 1, 2, 9, 0.3, inverses)
plain = engine.sums(packs, point)
assert np.array_equal(engine.speculative_sums(step, packs, point), plain)
assert engine._guess
assert np.array_equal(engine.sums(packs, point), plain)
"""


def test_the_kernels_are_clean_under_oclgrind(tmp_path):
    assert oclgrind_log(CLEAN_RUN, tmp_path) == ""
