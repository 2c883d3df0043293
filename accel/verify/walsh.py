"""Checks of the Walsh kernels."""

from collections.abc import Iterator

import numpy as np

from gatewright.accel.opencl import Runtime
from gatewright.accel.verify.check import Check, Measurement, measured_against
from gatewright.accel.walsh import TOLERANCE, WalshEngine
from gatewright.kernels.walsh import reference


def walsh_checks(runtime: Runtime) -> Iterator[Check]:
    engine = WalshEngine(runtime)
    random = np.random.default_rng(0)

    def transform() -> Measurement:
        values = random.standard_normal((13, 1 << 16), np.float32)
        return measured_against(reference.transform(values), lambda: engine.transform(values))

    def convolution() -> Measurement:
        kernel, values = random.random(1 << 7, np.float32), random.random(1 << 23, np.float32)
        expected = reference.convolve(values, kernel)
        return measured_against(expected, lambda: engine.convolve(values, kernel))

    yield Check("Walsh transform", "13 x 2^16 points", TOLERANCE, transform)
    yield Check("dyadic convolution", "2^23 points, kernel of 2^7", TOLERANCE, convolution)
