import numpy as np
import pytest

from gatewright.flows.solvers import inverse
from gatewright.flows.solvers.inverse import Inverse, Inverses


@pytest.mark.parametrize("count", [1, 3, 9])
@pytest.mark.parametrize("threaded_values", [0, np.inf], ids=["on threads", "in one stack"])
def test_each_row_gets_its_own_inverse(count, threaded_values, monkeypatch):
    monkeypatch.setattr(inverse, "THREADED_VALUES", threaded_values)
    random, width = np.random.default_rng(0), inverse.PANEL_ROWS + 7
    samples = random.normal(size=(count, 3 * width, width)) * random.uniform(
        1, 9, (count, 1, width)
    )
    matrices, rows = samples.mT @ samples, random.normal(size=(count, width))
    expected = np.linalg.solve(matrices, rows[..., None])[..., 0]
    found = Inverses([Inverse(matrix) for matrix in matrices]).times(rows)
    np.testing.assert_allclose(found, expected, rtol=1e-7)
