"""One tool's fits for `sparse.py`, in a process of its own.

Reads a tolerance from each line of its input, and answers with a line of JSON.
"""

import json
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import csr_matrix
from scipy.special import logsumexp

WARM_UP_ROWS, MOST_ITERATIONS = 1000, 10_000


def estimator(tool: str, device: str, l1_ratio: int, rows: int) -> Any:
    """With C = 1."""
    library, _, solver = tool.partition("-")
    if library == "gatewright":
        from gatewright.flows import LogisticRegression as Ours

        return Ours(l1_ratio=l1_ratio, device=device, **({"solver": solver} if solver else {}))
    if library == "glum":
        from glum import GeneralizedLinearRegressor

        return GeneralizedLinearRegressor(family="binomial", alpha=1 / rows, l1_ratio=l1_ratio)
    if library == "skglm":
        from skglm import SparseLogisticRegression

        return SparseLogisticRegression(alpha=1 / rows, max_iter=MOST_ITERATIONS)
    from sklearn.linear_model import LogisticRegression

    solver, _, dual = solver.partition("-")
    return LogisticRegression(
        l1_ratio=l1_ratio, solver=solver, dual=bool(dual), max_iter=MOST_ITERATIONS, random_state=0
    )


def objective(fitted: Any, X: Any, y: Any, l1_ratio: int) -> float:
    coef = np.atleast_2d(fitted.coef_)
    scores = np.column_stack([X @ row for row in coef]) + fitted.intercept_
    if len(coef) == 1:
        scores = np.column_stack([np.zeros(len(y)), scores])
    loss = np.sum(logsumexp(scores, axis=1) - scores[np.arange(len(y)), y])
    # Without BLAS, whose threads would go on spinning during the next fit.
    return float(loss + (np.abs(coef) if l1_ratio else np.square(coef) / 2).sum()) / len(y)


def peak_megabytes(process: int | str = "self") -> float:
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    status = dict(line.split(":", 1) for line in lines)
    return int(status["VmHWM"].split()[0]) * 1024 / 1e6


def main(tool: str, device: str, l1_ratio: int, folder: Path) -> None:
    warnings.simplefilter("ignore")
    *parts, y = (np.load(folder / f"{name}.npy") for name in ("data", "indices", "indptr", "y"))
    X = csr_matrix(tuple(parts), shape=tuple(np.load(folder / "shape.npy")))
    if tool in ("glum", "skglm"):  # They go by columns, and are spared the conversion.
        X = X.tocsc()
    model = estimator(tool, device, l1_ratio, len(y))
    setting = "gradient_tol" if tool == "glum" else "tol"
    default = model.get_params()[setting]
    few = X[:WARM_UP_ROWS] if tool.startswith("gatewright") else X[:WARM_UP_ROWS, :WARM_UP_ROWS]
    # So tight that skglm takes a step, and so compiles its solver.
    model.set_params(**{setting: 1e-4}).fit(few, y[:WARM_UP_ROWS])
    print(flush=True)
    for line in sys.stdin:
        tolerance = json.loads(line) or default
        # A new one, or the peak would include the last fit's coefficients.
        model = estimator(tool, device, l1_ratio, len(y)).set_params(**{setting: tolerance})
        started, used = time.perf_counter(), time.process_time()
        model.fit(X, y)
        times = time.perf_counter() - started, time.process_time() - used
        peak, steps = peak_megabytes(), int(np.max(getattr(model, "n_iter_", 0)))
        answer = [tolerance, *times, steps, objective(model, X, y, l1_ratio), peak]
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), Path(sys.argv[4]))
