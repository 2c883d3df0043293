"""Time to one objective on a binary problem, beside dask-ml, on one cluster.

    python benchmarks/against_dask_ml.py [--workers 8] [--peer lbfgs]...

Shirts against the rest of Fashion-MNIST, at C = 1 on standardised features, which is dask-ml's
default objective. Each side's estimator is timed in `fit`, with about the fewest iterations that
come within 1e-4 of the optimum. Gatewright starts from an array in the driver, so its time includes
sharding and loading; dask-ml's data is on the workers beforehand. Exits 1 if the target is missed.
"""

import argparse
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import dask.array as da
import dask_ml
import numpy as np
from dask_glm import algorithms
from dask_ml.linear_model import LogisticRegression
from distributed import Client, wait
from fashion import training_set
from scipy.optimize import fmin_l_bfgs_b

from gatewright import flows
from gatewright.storage.host import CPU_COUNT

SHIRT = 6
GAP = 1e-4
TARGET = 10
# The iteration limits to try. Only L-BFGS can be asked for the count that it needs.
PEER_LIMITS = {"lbfgs": [1000], "newton": [5, 6, 7, 9], "admm": [5]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--peer", action="append", choices=PEER_LIMITS)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    X, labels = training_set()
    X = ((X - X.mean(axis=0, dtype=float)) / X.std(axis=0, dtype=float)).astype(np.float32)
    y, exact = (labels == SHIRT).astype(int), X.astype(float)

    def objective(coef: Any, intercept: Any) -> float:
        against = (1 - 2 * y) * (exact @ coef + intercept)
        return float((np.logaddexp(0, against).sum() + coef @ coef / 2) / len(y))

    def time_to_goal(name: str, fit: Callable[[int], tuple[Any, Any]], limits: list[int]) -> float:
        for limit in limits:
            started = time.perf_counter()
            model = fit(limit)
            seconds, excess = time.perf_counter() - started, objective(*model) - goal
            if excess <= 0:
                print(f"{name:<15} {seconds:7.2f} s with an iteration limit of {limit}")
                return seconds
        print(f"{name:<15} {excess:.0e} short after {limit} iterations and {seconds:.2f} s")
        return np.inf

    def ours(limit: int, tol: float = 0) -> tuple[Any, Any]:
        options = {"max_iter": limit, "tol": tol, "device": "cpu", "client": client}
        estimator = flows.LogisticRegression(**options).fit(X, y)
        return estimator.coef_[0], estimator.intercept_[0]

    def theirs(solver: str, limit: int) -> tuple[Any, Any]:
        estimator = LogisticRegression(solver=solver, max_iter=limit, tol=1e-12).fit(*spread)
        return estimator.coef_, estimator.intercept_

    def lbfgs_to_goal(*given: Any, iprint: int = 0, **options: Any) -> Any:
        def stop_at_goal(intermediate_result: Any) -> None:
            # dask-ml penalises the intercept too.
            if (intermediate_result.fun - intermediate_result.x[-1] ** 2 / 2) / len(
                y
            ) < goal - 1e-6:
                raise StopIteration

        watch = {"callback": stop_at_goal} if options.get("pgtol") == 1e-12 else {}
        result = fmin_l_bfgs_b(*given, **options, **watch)
        if watch:
            print(f"dask-ml's L-BFGS stopped after {result[2]['nit']} iterations")
        return result

    threads = str(max(1, CPU_COUNT // arguments.workers))
    with Client(
        n_workers=arguments.workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        silence_logs=50,
        env=dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), threads),
    ) as client:
        goal = objective(*ours(1000, tol=1e-6)) + GAP
        print(f"{arguments.workers} workers, to {goal:.6f}; dask-ml {dask_ml.__version__}")
        own_seconds = time_to_goal("Gatewright", ours, list(range(12, 60, 2)))
        rows = -(-len(y) // arguments.workers)
        spread = client.persist([da.from_array(X, (rows, -1)), da.from_array(y, rows)])
        wait(spread)
        client.rebalance()
        with mock.patch.object(algorithms, "fmin_l_bfgs_b", lbfgs_to_goal):
            peer_seconds = min(
                time_to_goal(f"dask-ml {name}", partial(theirs, name), PEER_LIMITS[name])
                for name in arguments.peer or ["lbfgs", "newton"]
            )
    print(f"{peer_seconds / own_seconds:.1f}x dask-ml's fastest solver (target {TARGET}x)")
    sys.exit(peer_seconds / own_seconds < TARGET)


if __name__ == "__main__":
    main()
