"""One pass over sparse rows with each of a device's plans, beside SciPy or PyTorch.

    python benchmarks/sparse_gradient.py --device cpu
    python benchmarks/sparse_gradient.py --device gpu    # needs PyTorch with CUDA

Every pass takes its parameters from the host and returns its gradient there. PyTorch is also timed
with both left on the card. The peers are given a transposed copy, which is not in their time.
"""

import argparse
import time
from functools import partial

import numpy as np
from scipy.special import expit, softmax

from gatewright.accel.backends.opencl.sparse_engine import OpenCLSparse
from gatewright.accel.devices import matching_devices
from gatewright.kernels.logistic import reference
from gatewright.kernels.logistic.cases import sparse_case
from gatewright.kernels.logistic.choices import plan_choices
from gatewright.kernels.logistic.known_answer import TOLERANCE, error_from
from gatewright.kernels.logistic.problem import outputs_and_link
from gatewright.storage.host import CPU_COUNT

SHARD_VALUES = 2_000_000
# Rows, features, classes and the other arguments of `sparse_case`.
CASES = {
    "binary": (200_000, 1 << 20, 2, {"row_nonzeros": 135}),
    "ones": (200_000, 1 << 20, 2, {"row_nonzeros": 135, "ones": True}),
    "3-classes": (100_000, 1 << 18, 3, {"row_nonzeros": 135}),
    "20-classes": (50_000, 100_000, 20, {"row_nonzeros": 135}),
    "few-rows": (1_000, 100_000, 20, {"row_nonzeros": 200}),
    "1000-classes": (10_000, 10_000, 1_000, {"row_nonzeros": 30}),
    "long-rows": (200, 1 << 20, 2, {"row_nonzeros": 100_000}),
    "embedding": (50_000, 100_000, 10, {"row_nonzeros": 1, "dense_features": 768, "ones": True}),
}


def least_seconds(work, repeats, clock):
    work()
    times = []
    for _ in range(repeats):
        started = clock()
        work()
        times.append(clock() - started)
    return min(times)


def scipy_passes(rows, parameters):
    sparse, dense, columns = rows.values.sparse, rows.values.dense, rows.values.dense_features
    transposed, outputs = sparse.T.tocsr(), len(parameters)
    is_label = rows.labels[:, None] == (np.arange(outputs) if outputs > 1 else 1)

    def one_pass():
        own = parameters.T.astype(np.float32, order="C")
        scores = sparse @ own[:-1] + dense @ own[columns] + own[-1]
        residuals = (softmax(scores, axis=1) if outputs > 1 else expit(scores)) - is_label
        gradient = transposed @ residuals
        gradient[columns] = dense.T @ residuals
        return gradient

    return {"SciPy, float32, on one core": one_pass}


def torch_passes(rows, parameters):
    import torch

    on_card = partial(torch.as_tensor, device="cuda" if torch.cuda.is_available() else "cpu")

    def csr(matrix):
        arrays = map(on_card, (matrix.indptr, matrix.indices, matrix.data))
        return torch.sparse_csr_tensor(*arrays, size=matrix.shape)

    values, outputs = rows.values, len(parameters)
    sparse, transposed = csr(values.sparse), csr(values.sparse.T.tocsr())
    dense, columns = on_card(values.dense), on_card(values.dense_features)
    is_label = on_card(rows.labels[:, None] == (np.arange(outputs) if outputs > 1 else 1)).float()

    def product(matrix, factors):
        return matrix @ factors if outputs > 1 else (matrix @ factors[:, 0])[:, None]

    def gradient_at(own):
        scores = product(sparse, own[:-1]) + dense @ own[columns] + own[-1]
        residuals = (scores.softmax(1) if outputs > 1 else scores.sigmoid()) - is_label
        gradient = product(transposed, residuals)
        gradient[columns] = dense.T @ residuals
        return gradient

    def sent():
        return on_card(parameters.astype(np.float32)).T.contiguous()

    resident = sent()
    return {
        f"PyTorch on {dense.device}": lambda: gradient_at(sent()).cpu(),
        "PyTorch, all left there": lambda: gradient_at(resident)[0, 0].item(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--cores", type=int, default=CPU_COUNT)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--plans", default="", help="only those whose name has this text")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    timed = partial(least_seconds, repeats=options.repeats, clock=clock)
    runtime = matching_devices(options.device)[0].open().runtime
    print(runtime.device)
    for case in options.cases:
        count, features, classes, others = CASES[case]
        outputs, link = outputs_and_link(classes, "softmax")
        problem, rows, parameters = sparse_case(
            count, features, outputs, link, weighted=False, **others
        )
        answer = reference.loss_and_gradient(rows, parameters, link)
        nonzeros = rows.values.sparse.nnz
        size = count * SHARD_VALUES // nonzeros
        shards = [rows.cut(slice(at, at + size)) for at in range(0, count, size)]
        print(f"\n{case}: {count:,} x {features:,}, {classes} classes, {nonzeros:,} non-zeros")
        print(f"{'':36}{'pass, ms':>10}{'load, ms':>10}{'error':>10}")
        for number, (name, plan) in enumerate(plan_choices(problem, runtime.target).items()):
            if options.plans in name:
                engine = OpenCLSparse(runtime, plan, options.cores)
                load = partial(engine.load, [len(shard.labels) for shard in shards], shards)
                loading, one_pass = timed(load, repeats=1), partial(engine.sums, load(), parameters)
                error = error_from(one_pass(), problem, *answer)
                title = name + " (default)" * (number == 0)
                times = f"{1e3 * timed(one_pass):10.2f}{1e3 * loading:10.0f}"
                print(f"{title:36}{times}{error:10.0e}", "WRONG" * (not error <= TOLERANCE))
        peer = torch_passes if runtime.target.is_gpu else scipy_passes
        for name, one_pass in peer(rows, parameters).items():
            print(f"{name:36}{1e3 * timed(one_pass):10.2f}")


if __name__ == "__main__":
    main()
