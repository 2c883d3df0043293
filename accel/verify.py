"""Qualifies a device: a known-answer check of every kernel that it offers."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal

import numpy as np

from gatewright.accel import checks
from gatewright.accel.backend import INSTALL_EMULATOR, Ability, Accelerator, Device
from gatewright.accel.checks import Check, Outcome, array_check, gradient_check, network_check
from gatewright.accel.devices import matching_devices
from gatewright.accel.jpeg_check import jpeg_check
from gatewright.kernels.logistic.cases import hard_case
from gatewright.kernels.logistic.problem import Link, Problem, SparseShape
from gatewright.kernels.logistic.reference import logits
from gatewright.kernels.logistic.sparse_rows import SparseRows
from gatewright.kernels.network.cases import Case, byte_cases, float_cases, half_cases
from gatewright.kernels.walsh.reference import transform
from gatewright.storage.errors import DeviceError, InputError
from gatewright.storage.host import CPU_COUNT
from gatewright.storage.wording import setting

FLOAT64_TOLERANCE = 1e-12
# Small models and large ones take different kernels on a GPU, and so do bytes and floats.
GRADIENT_CASES: tuple[tuple[int, int, int, Link, Literal["float32", "uint8"]], ...] = (
    (5003, 784, 10, "softmax", "uint8"),
    (5003, 30, 1, "sigmoid", "float32"),
    (1003, 2047, 64, "softmax", "float32"),
    (1003, 1500, 100, "sigmoid", "uint8"),
)

# Features, dense features, outputs, link and folds. One output, a few and many take other kernels.
SPARSE_CASES: tuple[tuple[int, int, int, Link, int], ...] = (
    (100_000, 0, 1, "sigmoid", 5),
    (5003, 70, 20, "softmax", 0),
)


def devices_to_verify(choice: str, bitstream: str | None) -> list[Device]:
    """Every device that `choice` names; for `auto`, the one that would be tried first."""
    if choice == "auto" and bitstream is not None:
        choice = "fpga"
    devices = matching_devices(choice, bitstream)[: 1 if choice == "auto" else None]
    for device in devices:
        if not device.has_kernels:
            remedy = INSTALL_EMULATOR if choice == "auto" else f"Name another {setting('device')}"
            raise InputError(
                f"{device.name} is the reference, so it has no kernels to verify. {remedy}."
            )
    return list(dict.fromkeys(devices))


def verify_device(device: Device) -> Iterator[Outcome]:
    try:
        opened = device.open(CPU_COUNT)
        usual = (c for able in SUITES if able in device.abilities for c in SUITES[able](opened))
        for check in opened.own_suite() or usual:
            yield check.measure()
    except DeviceError as error:
        yield Outcome("opening the device", "", math.nan, fault=str(error))


def _gradients(opened: Accelerator) -> Iterator[Check]:
    for case in GRADIENT_CASES:
        for where in ("", " with row weights"):  # which may take another kernel
            problem, rows, parameters = hard_case(*case, weighted=bool(where))
            open_engine = partial(opened.gradient_engine, problem, {})
            yield gradient_check(open_engine, problem, rows, parameters, where)
    for case in GRADIENT_CASES[:2]:
        problem = hard_case(*case)[0].side_by_side(folds=5, penalties=1)
        yield checks.fold_check(partial(opened.open_folds, problem, {}), problem)
    for features, dense, outputs, link, folds in SPARSE_CASES:
        like = Problem(features, outputs, link, "float32", 1, True, sparse=SparseShape(dense, 100))
        like = like.side_by_side(folds, penalties=1) if folds else like
        open_sparse = partial(opened.open_folds if folds else opened.open_gradient, tilings={})
        yield from checks.sparse_checks(open_sparse, like, 2003)
    if opened.takes_sample:
        yield from checks.sample_checks(opened.open_sample)


def _scores(opened: Accelerator) -> Iterator[Check]:
    for case in GRADIENT_CASES[:2]:
        _, (values, _, _), parameters = hard_case(*case)
        assert not isinstance(values, SparseRows)
        title = f"{case[0]:,} x {case[1]:,} {values.dtype}"
        expected, compute = logits(values, parameters), partial(opened.scorer(parameters), values)
        yield array_check("float64 scores", title, FLOAT64_TOLERANCE, expected, compute)
    if measure := opened.column_kernel():
        yield checks.columns_check(measure, np.dtype(np.float32), weighted=False)
    if scale := opened.scaling_kernel():
        for dtype in map(np.dtype, (np.float32, np.uint8)):
            yield checks.scaling_check(scale, dtype, dtype)


def _walsh(opened: Accelerator) -> Iterator[Check]:
    engine = opened.walsh_engine()
    values = np.random.default_rng(0).standard_normal((13, 1 << 16), np.float32)
    known = transform(values), partial(engine.transform, values)
    yield array_check("Walsh transform", "13 x 2^16 points", checks.WALSH_TOLERANCE, *known)
    yield checks.convolution_check(engine, 23, 7)


def _jpeg(opened: Accelerator) -> Iterator[Check]:
    yield jpeg_check(partial(opened.jpeg_decoder, checks.NETWORK_MEMORY_BYTES))


def _networks(cases: Callable[[], Iterator[Case]], opened: Accelerator) -> Iterator[Check]:
    return (network_check(opened.network_engine, *case) for case in cases())


SUITES: dict[Ability, Callable[[Accelerator], Iterator[Check]]] = {
    Ability.GRADIENTS: _gradients,
    Ability.SCORES: _scores,
    Ability.FLOAT_NETWORKS: partial(_networks, float_cases),
    Ability.HALF_NETWORKS: partial(_networks, half_cases),
    Ability.BYTE_NETWORKS: partial(_networks, byte_cases),
    Ability.JPEG: _jpeg,
    Ability.WALSH: _walsh,
}
