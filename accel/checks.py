"""The known-answer check, because some runtimes compute wrong numbers without any error.

An engine passes a small one before it gets work, tuning rejects tiles by it, and `verify` runs
one for every kernel.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from gatewright.accel.engines import (
    DenseScorer,
    FoldEngine,
    GradientEngine,
    Limits,
    NetworkEngine,
    Scorer,
    WalshEngine,
)
from gatewright.kernels.logistic import known_answer
from gatewright.kernels.logistic.cases import sparse_case_like
from gatewright.kernels.logistic.exact_sums import Sums
from gatewright.kernels.logistic.folds import classes_of
from gatewright.kernels.logistic.moments import (
    ColumnKernel,
    Columns,
    Weighted,
    measure_columns,
    tile_rows,
)
from gatewright.kernels.logistic.problem import Floats, Problem, Rows
from gatewright.kernels.logistic.reference import curvature, logits, loss_and_gradient
from gatewright.kernels.logistic.sample_products import Matrices, SampleProducts, Singles
from gatewright.kernels.logistic.scaling import FLOAT32, ScaleRows, Scaling, UnscaledRows
from gatewright.kernels.logistic.sparse_rows import Matrix, SparseRows
from gatewright.kernels.network import known_answer as known_networks
from gatewright.kernels.network.graph import Network, Precision
from gatewright.kernels.network.opencl.moves import PixelScaling
from gatewright.kernels.network.reference import run_network
from gatewright.kernels.walsh.reference import convolve
from gatewright.storage.errors import DeviceError
from gatewright.storage.wording import setting

FLOAT_NETWORK_TOLERANCE = 1e-4
HALF_NETWORK_TOLERANCE = 3e-3
WALSH_TOLERANCE = 1e-6
COLUMNS_TOLERANCE = 1e-14
SAMPLE_TOLERANCE = 1e-5
NETWORK_MEMORY_BYTES = 256 << 20
SPOT_CHECKED_ROWS = 8
REMEDY = f"Update its driver, or choose another {setting('device')}."

Compute = Callable[[], NDArray[Any]]
Attempt = tuple[Compute, Callable[[NDArray[Any]], float]]
"""What the device computes, and the relative error of that in the L2 norm."""
OpenNetwork = Callable[[Network, Limits], NetworkEngine]


@dataclass(frozen=True)
class Outcome:
    kernel: str
    case: str
    limit: float
    error: float = math.nan
    seconds: float = math.nan
    fault: str | None = None
    """Why the device gave no answer."""

    @property
    def passed(self) -> bool:
        return self.error <= self.limit


@dataclass(frozen=True)
class Check:
    kernel: str
    case: str
    limit: float
    start: Callable[[], AbstractContextManager[Attempt]]

    def require(self, device: object) -> float:
        """Returns the error, which is within the limit."""
        with self.start() as (compute, error_of):
            error = error_of(compute())
        if not error <= self.limit:
            raise DeviceError(
                f"{device} computes wrongly: its {self.kernel} is off by {error:.1e} on a known "
                f"answer ({self.case}; limit {self.limit:.0e}). `gatewright verify` checks each "
                f"of its kernels. {REMEDY}"
            )
        return error

    def measure(self) -> Outcome:
        """The worse error of two runs, and the time of the second, which builds nothing."""
        try:
            with self.start() as (compute, error_of):
                first_error = error_of(compute())
                started = time.perf_counter()
                result = compute()
                seconds = time.perf_counter() - started
                error = float(np.max([first_error, error_of(result)]))
        except DeviceError as fault:
            return Outcome(self.kernel, self.case, self.limit, fault=str(fault))
        return Outcome(self.kernel, self.case, self.limit, error, seconds)


def against(expected: NDArray[Any], compute: Compute) -> Attempt:
    exact = expected.astype(np.float64, copy=False)
    return compute, lambda result: float(np.linalg.norm(result - exact) / np.linalg.norm(exact))


def array_check(
    kernel: str, case: str, limit: float, expected: NDArray[Any], compute: Compute
) -> Check:
    return Check(kernel, case, limit, lambda: nullcontext(against(expected, compute)))


def gradient_check(
    open_engine: Callable[[], GradientEngine],
    problem: Problem,
    rows: Rows,
    parameters: Floats,
    where: str = "",
) -> Check:
    def start() -> AbstractContextManager[Attempt]:
        engine = open_engine()
        loss, gradient = loss_and_gradient(rows, parameters, problem.link)
        known = problem, loss if engine.gives_loss else None, gradient
        compute = partial(engine.sums, engine.load([len(rows.labels)], [rows]), parameters)
        return nullcontext((compute, lambda sums: known_answer.error_from(sums, *known)))

    model = "binary" if problem.outputs == 1 else f"{problem.outputs} {problem.link}"
    case = f"{len(rows.labels):,} x {problem.features:,} {problem.row_type}, {model}"
    return Check(f"gradient{where}", case, known_answer.TOLERANCE, start)


def own_shape_check(engine: GradientEngine) -> Check:
    """Of the very kernel that a job will use."""
    return gradient_check(lambda: engine, engine.problem, *known_answer.known_case(engine.problem))


def fold_check(open_engine: Callable[[], GradientEngine], problem: Problem) -> Check:
    """Of several models in one pass."""
    rows, parameters = known_answer.known_case(problem)

    def start() -> AbstractContextManager[Attempt]:
        engine = open_engine()
        compute = partial(engine.sums, engine.load([len(rows.labels)], [rows]), parameters)
        known = problem, rows, parameters
        return nullcontext((compute, lambda sums: known_answer.relative_error(sums, *known)))

    case = (
        f"{problem.features:,} {problem.row_type} features, {problem.models} {problem.link} models"
    )
    return Check("gradients of folds", case, known_answer.TOLERANCE, start)


def sparse_checks(
    open_engine: Callable[[Problem], GradientEngine],
    like: Problem,
    row_count: int = known_answer.ROWS,
    limit: float = known_answer.TOLERANCE,
) -> Iterator[Check]:
    """Of each kind of pass that the engine of a sparse problem makes."""
    assert like.sparse is not None
    problem, rows, parameters = sparse_case_like(like, row_count)
    single, first = problem.single, parameters[: problem.single.outputs]
    plain = rows._replace(labels=classes_of(rows.labels))
    model = "binary" if single.outputs == 1 else f"{single.outputs} {single.link}"
    case = f"{row_count:,} x {like.features:,}, {like.sparse.dense_features:,} dense, {model}"
    engine = cache(partial(open_engine, problem))
    handles = cache(lambda: engine().load([row_count], [rows]))

    def check(kernel: str, compute: Compute, error_of: Callable[[Sums], float]) -> Check:
        return Check(kernel, case, limit, lambda: nullcontext((compute, error_of)))

    def single_sums() -> Sums:
        add_up = cast(FoldEngine, engine()).single_sums if problem.folds else engine().sums
        return add_up(handles(), first)

    def error_of_single(sums: Sums) -> float:
        loss, gradient = loss_and_gradient(plain, first, single.link)
        return known_answer.error_from(
            sums, single, loss if engine().gives_loss else None, gradient
        )

    if problem.folds:
        yield check(
            "sparse gradients of folds",
            lambda: engine().sums(handles(), parameters),
            lambda sums: known_answer.relative_error(sums, problem, rows, parameters),
        )
    yield check("sparse gradient", single_sums, error_of_single)
    yield check(
        "sparse curvature",
        lambda: engine().curvature_sums(handles(), first),
        lambda sums: known_answer.error_from(
            sums, single, None, curvature(plain, first, like.link)
        ),
    )


def network_check(
    open_engine: OpenNetwork,
    kernel: str,
    network: Network,
    images: NDArray[Any],
    scaling: PixelScaling | None = None,
    batch_size: int | None = None,
    case: str = "",
) -> Check:
    """An 8-bit network's output must be exactly NumPy's."""

    @contextmanager
    def start() -> Iterator[Attempt]:
        expected = run_network(network, images if scaling is None else scaling.apply(images))
        with closing(open_engine(network, Limits(NETWORK_MEMORY_BYTES, batch_size))) as engine:
            yield against(expected, partial(engine.run, images, scaling))

    case = case or " x ".join(map(str, (len(images), *network.input_shape)))
    if network.precision == "float16":
        return Check(f"float16 {kernel}", case, HALF_NETWORK_TOLERANCE, start)
    return Check(kernel, case, 0.0 if network.encodings else FLOAT_NETWORK_TOLERANCE, start)


def float_network_check(open_engine: OpenNetwork, precision: Precision = "float32") -> Check:
    network, pixels, scaling = known_networks.float_case()
    network = network.in_precision(precision)
    return network_check(open_engine, "residual network", network, pixels, scaling)


def token_network_check(open_engine: OpenNetwork, precision: Precision = "float32") -> Check:
    network, images = known_networks.token_case()
    return network_check(open_engine, "transformer", network.in_precision(precision), images)


def byte_network_check(open_engine: OpenNetwork) -> Check:
    return network_check(open_engine, "8-bit residual network", *known_networks.byte_case())


def convolution_check(engine: WalshEngine, bits: int, kernel_bits: int) -> Check:
    random = np.random.default_rng(0)
    values, kernel = (random.standard_normal(1 << n, np.float32) for n in (bits, kernel_bits))
    case = f"2^{bits} points, kernel of 2^{kernel_bits}"
    compute = partial(engine.convolve, values, kernel)
    return array_check(
        "dyadic convolution", case, WALSH_TOLERANCE, convolve(values, kernel), compute
    )


def columns_check(measure: ColumnKernel, dtype: np.dtype[Any], weighted: bool) -> Check:
    """Of a shard with three tiles, the last one short, and a smaller one. Strips overlap."""
    random, width = np.random.default_rng(0), 1003
    rows = (255 * random.random((2 * tile_rows(width) + 16, width))).astype(dtype)
    weights = random.random(len(rows)) if weighted else None
    spans = slice(-5), slice(-5, None)
    shards = [Weighted(rows[span], None if weights is None else weights[span]) for span in spans]

    def flat(columns: Columns) -> Floats:
        plain, heavy, *extremes = columns
        squares = [each.squares / 2**12 for each in (plain, heavy)]  # as large as the others
        return np.array([plain.mean, heavy.mean, *squares, *extremes])

    def compute() -> Floats:
        found: list[Floats] = []
        while rest := shards[len(found) :]:
            found += [flat(each.columns) for each in measure(rest, dtype, 2 * rows.nbytes)]
        return np.array(found)

    case = f"{len(rows):,} x {width:,} {dtype}{' with row weights' * weighted}"
    known = np.array([flat(measure_columns(*shard)) for shard in shards]), compute
    return array_check("column statistics", case, COLUMNS_TOLERANCE, *known)


def scaling_check(scale: ScaleRows, dtype: np.dtype[Any], packed: np.dtype[Any] = FLOAT32) -> Check:
    """Of several bands and work-groups, with a last strip that is short, and padding."""
    random, shape, padded = np.random.default_rng(0), (67, 269), (72, 288)
    stored = (255 * random.random(shape)).astype(dtype)
    scaling = Scaling(255 * random.random(shape[1]), random.choice([2**-7, 2**-5], shape[1]))
    scaling = scaling if packed == FLOAT32 else Scaling.none(shape[1])
    expected = np.zeros(padded, np.float32)
    expected[: shape[0], : shape[1]] = scaling.rounded(stored)
    compute = partial(scale, UnscaledRows(stored, scaling, dtype=packed), padded)
    case = f"{shape[0]} x {shape[1]} {dtype} to {packed}"
    return array_check("row scaling", case, 0, expected, compute)


def sample_checks(open_sample: Callable[[Singles], SampleProducts]) -> Iterator[Check]:
    """Of three tiles of columns, the last one short."""
    random, rows, width, outputs = np.random.default_rng(0), 403, 131, 2
    values = random.standard_normal((rows, width), np.float32)
    weights, floors = random.random((outputs, rows), np.float32), random.random((outputs, width))
    vectors = random.standard_normal((outputs, width), np.float32)
    cross = np.tril(random.standard_normal((width, width), np.float32), -1)
    matrices = Matrices(outputs, weights, floors, cross + cross.T)
    work: dict[str, Callable[[SampleProducts], NDArray[Any]]] = {
        "sample's scores": lambda sample: sample.scores(vectors),
        "sample's column sums": lambda sample: sample.column_sums(weights, False),
        "preconditioner": lambda sample: sample.inverses(matrices).times(vectors),
    }
    reference, own = SampleProducts(values), open_sample(values)
    for kernel, compute in work.items():
        known = compute(reference), partial(compute, own)
        yield array_check(kernel, f"{rows} x {width}, {outputs} outputs", SAMPLE_TOLERANCE, *known)


def spot_checked(score: DenseScorer, parameters: Floats, device: object) -> Scorer:
    """Users' rows may cancel to anything, so the limit follows the size of the terms."""

    def checked(values: Matrix) -> Floats:
        # The host multiplies sparse values in less time than it would take to send them.
        if isinstance(values, SparseRows) or not len(values):
            return logits(values, parameters)
        result = score(values)
        last = values[-SPOT_CHECKED_ROWS:]
        errors = np.abs(result[-SPOT_CHECKED_ROWS:] - logits(last, parameters))
        if not np.all(errors <= 1e-10 * logits(np.abs(last), np.abs(parameters))):
            raise DeviceError(f"{device} computes wrong scores. {REMEDY}")
        return result

    return checked
