import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import log_loss

from gatewright.kernels.logistic import reference
from gatewright.kernels.logistic.choices import plan_choices
from gatewright.kernels.logistic.exact_sums import add_block, decode, zero_sums
from gatewright.kernels.logistic.problem import Problem
from gatewright.kernels.target import Target
from support.gradients import random_case


@pytest.mark.parametrize(("outputs", "link"), [(1, "sigmoid"), (4, "sigmoid"), (4, "softmax")])
def test_the_gradient_is_the_derivative_of_the_loss(outputs, link):
    _, rows, parameters = random_case(50, 3, outputs, link, "float32", weighted=True)
    _, gradient = reference.loss_and_gradient(rows, parameters, link)
    for index in np.ndindex(parameters.shape):
        step = np.zeros_like(parameters)
        step[index] = 1e-6
        above = reference.loss_and_gradient(rows, parameters + step, link)[0]
        below = reference.loss_and_gradient(rows, parameters - step, link)[0]
        assert (above - below) / 2e-6 == pytest.approx(gradient[index], abs=1e-6)


@pytest.mark.parametrize(("outputs", "link"), [(1, "sigmoid"), (4, "softmax")])
def test_the_loss_is_scikit_learns(outputs, link):
    _, rows, parameters = random_case(50, 3, outputs, link, "float32", weighted=True, logit=1)
    probabilities = getattr(reference, link)(reference.logits(rows.values, parameters))
    expected = log_loss(rows.labels, probabilities, sample_weight=rows.weights, normalize=False)
    assert reference.loss_and_gradient(rows, parameters, link)[0] == pytest.approx(expected)


@given(st.lists(st.floats(1e-20, 1e38), min_size=1, max_size=20))
def test_losses_of_any_size_add_up(losses):
    problem = Problem(1, 1, "sigmoid", "float32", 100)
    sums = zero_sums(problem)
    for loss in losses:
        add_block(sums, problem, loss, np.array([[1.5, -0.25]]))
    total, gradient = decode(sums, problem)
    assert total == pytest.approx(math.fsum(losses), rel=1e-13, abs=0)
    assert gradient.tolist() == [[1.5 * len(losses), -0.25 * len(losses)]]


@given(
    features=st.integers(1, 10**6),
    outputs=st.integers(1, 5000),
    row_type=st.sampled_from(["float32", "uint8"]),
    vector_floats=st.sampled_from([0, 1, 4, 8, 16, 10**9]),
    cache_bytes=st.sampled_from([0, 1, 4096, 1 << 20, 1 << 60]),
)
def test_cpu_tiles_cover_every_output_and_are_never_zero(
    features, outputs, row_type, vector_floats, cache_bytes
):
    problem = Problem(features, outputs, "sigmoid", row_type, 1)
    target = Target(vector_floats=vector_floats, clang_builtins=True, cache_bytes=cache_bytes)
    plans = plan_choices(problem, target)
    # Machines of one family must be able to agree on tiles.
    assert plans.keys() == plan_choices(problem, Target(vector_floats=vector_floats)).keys()
    for plan in plans.values():
        tiles = plan.tiles
        assert min(size for name, size in tiles.items() if name != "LARGE_MODEL") > 0
        assert tiles["TILE_ROWS"] % 16 == tiles["WIDE_OUTPUTS"] % tiles["CLASS_GROUP"] == 0
        rest = outputs - tiles["WIDE_OUTPUTS"]
        assert rest == 0 or (rest > 0 and rest % (tiles["CLASS_GROUP"] - 1) == 0)
