"""The OpenCL kernels for sparse rows. The GPU's run on every device, and the CPU's on CPUs."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.sparse import csr_array, vstack

from gatewright.accel.backends.opencl.accelerator import OpenCLAccelerator
from gatewright.accel.backends.opencl.launchers import SLOTS_BYTES
from gatewright.accel.backends.opencl.sparse_engine import OpenCLSparse
from gatewright.accel.backends.reference.engines import NumPySparse
from gatewright.accel.checks import sparse_checks
from gatewright.kernels.logistic import reference
from gatewright.kernels.logistic.cases import sparse_case
from gatewright.kernels.logistic.choices import plan_choices
from gatewright.kernels.logistic.exact_sums import decode
from gatewright.kernels.logistic.known_answer import narrow_twin, relative_error
from gatewright.kernels.logistic.problem import Rows
from gatewright.kernels.logistic.sparse_plan import SparsePlan
from gatewright.kernels.logistic.sparse_rows import SparseRows
from gatewright.kernels.target import Target
from gatewright.storage.errors import DeviceError
from support.gradients import plan_named, sparse_problem, split_rows, sums_of
from support.oclgrind import oclgrind_log
from support.prerequisites import skip_on_this_hardware

GPU = Target(is_gpu=True, local_bytes=48 << 10, max_group_items=1024)
slow = pytest.mark.slow


def plan_for(runtime, problem, kind, method):
    if kind == "cpu" and runtime.target.is_gpu:
        skip_on_this_hardware("a GPU does not run the CPU's kernels")
    is_own = runtime.target.is_gpu == (kind == "gpu")
    return plan_named(problem, runtime.target if is_own else GPU, method)


@pytest.fixture(params=["cpu scatter", pytest.param("gpu atomics", marks=slow)])
def binary_engine(request, runtime):
    """Opens engines that all share one program."""

    def open_engine(problem, cores=2, **changes):
        plan = plan_for(runtime, problem, *request.param.split())
        return OpenCLSparse(runtime, replace(plan, **changes), cores)

    return open_engine


def test_the_reference_gives_what_dense_rows_give():
    problem, rows, parameters = sparse_case(50, 30, 3, "softmax", dense_features=4)
    dense = rows._replace(values=rows.values.toarray())
    sums = sums_of(NumPySparse(problem), split_rows(rows, 20), parameters)
    assert relative_error(sums, problem, dense, parameters) < 1e-12

    def slope(step):
        return reference.loss_and_gradient(dense, parameters + step, "softmax")[1]

    diagonal = reference.curvature(rows, parameters, "softmax")
    for place in np.ndindex(problem.shape):
        step = np.zeros(problem.shape)
        step[place] = 1e-5
        assert diagonal[place] == pytest.approx(
            (slope(step) - slope(-step))[place] / 2e-5, 1e-5, 1e-7
        )


# Each is a compilation. Oclgrind covers the other pairings.
@pytest.mark.parametrize(
    ("kernel", "shape"),
    [
        ("cpu scatter", (0, 1, "sigmoid")),
        pytest.param("cpu transposed", (70, 20, "softmax"), marks=slow),
        pytest.param("cpu transposed", (0, 1000, "softmax"), marks=slow),
        pytest.param("gpu atomics", (0, 1, "sigmoid"), marks=slow),
        pytest.param("gpu atomics", (150, 37, "softmax"), marks=slow),
    ],
    ids=str,
)
def test_kernels_match_the_reference_with_the_same_bits_anywhere(runtime, kernel, shape):
    problem = sparse_problem(500, *shape)
    plan = plan_for(runtime, problem, *kernel.split())

    def open_engine(own, cores=2, span_rows=256):
        return OpenCLSparse(runtime, replace(plan.for_problem(own), span_rows=span_rows), cores)

    for check in sparse_checks(open_engine, problem, 300):
        check.require(runtime.device)

    problem, rows, parameters = sparse_case(900, 500, *shape[1:], dense_features=shape[0])
    shards = split_rows(rows, 400)
    together = sums_of(open_engine(problem, cores=1), shards, parameters)
    apart = sum(sums_of(open_engine(problem, 5), [shard], parameters) for shard in shards)
    # A GPU joins shards, where its spans have room.
    at_once = sums_of(
        open_engine(problem, 2, 2048 if plan.target.is_gpu else 256), shards[::-1], parameters
    )
    assert np.array_equal(together, apart)
    assert np.array_equal(together, at_once)


def test_rows_of_no_values_and_of_very_many(binary_engine):
    random, width = np.random.default_rng(0), 100_003
    full = csr_array(random.uniform(0, 1, (1, width)).astype(np.float32))
    empty = csr_array((20, width), dtype=np.float32)
    rows = Rows(
        SparseRows.of(vstack([empty, full, empty], "csr")), np.arange(41, dtype=np.int32) % 2
    )
    problem, parameters = sparse_problem(width), random.uniform(0, 4e-5, (1, width + 1))
    engine = binary_engine(problem)
    sums = sums_of(engine, split_rows(rows, 15), parameters)
    assert relative_error(sums, problem, rows, parameters) < 1e-6
    assert not engine.sums([], parameters).any()


@pytest.mark.parametrize("ones", [False, True])
def test_a_shard_takes_no_more_memory_than_promised_and_ones_take_half(binary_engine, ones):
    problem, rows, parameters = sparse_case(500, 3000, 1, "sigmoid", row_nonzeros=200, ones=ones)
    sparse = rows.values.sparse
    sparse.indices, sparse.indptr = sparse.indices.astype(np.int64), sparse.indptr.astype(np.int64)
    engine = binary_engine(problem)
    (span,) = engine.load([500], [rows])
    buffers = [span.starts, span.columns, span.values.buffer, span.labels, span.weights]
    buffers += [span.pieces.starts, span.pieces.rows] if span.pieces else []
    share = sum(buffer.size for buffer in buffers) / engine.resident_bytes(500, sparse.nnz)
    assert 0.95 < share * (1.9 if ones else 1) <= (1.05 if ones else 1)
    assert relative_error(engine.sums([span], parameters), problem, rows, parameters) < 1e-5


def test_overflow_shows_in_the_loss_and_leaves_no_trace(binary_engine):
    problem, rows, parameters = sparse_case(200, 300, 1, "sigmoid")
    engine = binary_engine(problem)
    handles = engine.load([200], [rows])
    before = engine.sums(handles, parameters)
    assert decode(engine.sums(handles, 1e300 * parameters), problem)[0] == np.inf
    assert np.array_equal(engine.sums(handles, parameters), before)


@pytest.mark.parametrize("index", [-1, 300])
def test_an_index_outside_the_model_never_reaches_a_kernel(binary_engine, index):
    problem, rows, _ = sparse_case(20, 300, 1, "sigmoid")
    rows.values.sparse.indices[5] = index
    with pytest.raises(ValueError, match="outside its 300 features"):
        binary_engine(problem).load([20], [rows])


@pytest.mark.parametrize("target", [Target(vector_floats=16), GPU], ids=["cpu", "gpu"])
def test_programs_do_not_depend_on_the_width_or_the_non_zeros(target):
    def programs(problem):
        return {name: own.program_text() for name, own in plan_choices(problem, target).items()}

    wide = sparse_problem(1 << 24, dense=5, row_nonzeros=3000)
    assert programs(wide) == programs(narrow_twin(wide))


def test_many_cores_do_not_each_get_a_table_of_a_wide_model(runtime):
    plan = plan_for(runtime, sparse_problem(1 << 23), "cpu", "scatter")
    assert OpenCLSparse(runtime, plan, 256)._shared.launcher._table.size <= SLOTS_BYTES


@pytest.mark.parametrize(("budget", "tables"), [(0, 1), (200 << 20, 5), (1 << 40, 8)])
def test_the_cores_tables_keep_within_half_the_budget(runtime, budget, tables):
    plan = plan_for(runtime, sparse_problem((1 << 20) - 1), "cpu", "scatter")
    engine = OpenCLSparse(runtime, plan, 8)
    assert engine.model_bytes(budget) >> 20 == 16 + 16 * tables
    heavy = SimpleNamespace(rows=1, nonzeros=1 << 30)
    assert engine._shared.launcher._copies([heavy]).tables == tables


@slow
def test_a_wrong_sparse_kernel_gets_no_work_and_a_right_one_is_checked_once(runtime, monkeypatch):
    opened, loads = OpenCLAccelerator(runtime), []
    with monkeypatch.context() as patch:
        text, fault = SparsePlan.program_text, "#undef log1p\n#define log1p(x) (x)\n"
        patch.setattr(SparsePlan, "program_text", lambda plan: fault + text(plan))
        with pytest.raises(DeviceError, match="computes wrongly: its sparse gradient"):
            opened.open_gradient(sparse_problem(1000))
    load = OpenCLSparse.load
    monkeypatch.setattr(OpenCLSparse, "load", lambda *given: loads.append(1) or load(*given))
    for width in (1000, 2000):
        opened.open_gradient(sparse_problem(width))
    assert len(loads) == 1


CLEAN_RUN = """
from gatewright.accel.backends.opencl.sparse_engine import OpenCLSparse
from gatewright.accel.checks import sparse_checks
from gatewright.kernels.target import Target
from support.gradients import plan_named, sparse_problem
from support.oclgrind import oclgrind_runtime

runtime = oclgrind_runtime()
cpu, gpu = Target(vector_floats=8), Target(is_gpu=True, local_bytes=32 << 10, max_group_items=64)
for target, method, rows, problem in [
    (cpu, "scatter", 141, sparse_problem(40, row_nonzeros=5)),
    (cpu, "scatter", 19, sparse_problem(40, 3, 3, "softmax", 5).side_by_side(2, 1)),
    (cpu, "transposed", 19, sparse_problem(30, 0, 70, "sigmoid", 3)),
    (gpu, "atomics", 70, sparse_problem(300, 20, row_nonzeros=9).side_by_side(3, 1)),
    (gpu, "atomics", 3, sparse_problem(3000, row_nonzeros=2000)),
    (gpu, "atomics", 19, sparse_problem(20, 3, 33, "softmax", 3)),
    (gpu, "atomics", 141, sparse_problem(40, 3, 3, "softmax", 3)),
]:
    plan = plan_named(problem, target, method)
    open_engine = lambda own: OpenCLSparse(runtime, plan.for_problem(own), 2)
    for check in sparse_checks(open_engine, problem, rows):
        check.require(runtime.device)
"""


@slow
def test_the_sparse_kernels_are_clean_under_oclgrind(tmp_path):
    assert oclgrind_log(CLEAN_RUN, tmp_path) == ""
