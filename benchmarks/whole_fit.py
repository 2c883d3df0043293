"""Whole `fit` calls, from an array in memory to a model, beside scikit-learn and PyTorch.

    env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE python benchmarks/whole_fit.py [--size 0.1]
    python benchmarks/whole_fit.py --device gpu --cases letters binary [--pixels] [--stored]

small    1,000 x 20, two classes, in a warm process, with `predict` and `predict_proba`
letters  1,000,000 x 784 float32, 26 classes
binary   2,000,000 x 256 float32, two classes

The columns are centred and mildly correlated, which is easy for L-BFGS. With `--pixels`, each row
blends two of Fashion-MNIST's pictures, or their middles, so the columns correlate as real ones do.
The labels are drawn from a linear model, and C is 1.

Gatewright keeps its defaults. A peer must come within 1e-4 of Gatewright's objective, which is
computed here in float64 from each one's coefficients. scikit-learn gets its quickest solver, at the
loosest tolerance that suffices. PyTorch's L-BFGS is stopped at the very pass that gets there, and
its time includes the upload. Kernels are compiled by a fit that is not timed. Exits 1 if a goal is
missed. For the large cases, it also shows the time outside the passes, and the memory that NumPy
takes. `sparse.py` times sparse fits.
"""

import argparse
import math
import statistics
import sys
import tempfile
import time
import tracemalloc
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import fashion
import numpy as np
from numpy.typing import NDArray
from scipy.special import logsumexp
from sklearn import linear_model
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits

from gatewright.flows import LogisticRegression, shard, train
from gatewright.storage.host import CPU_COUNT

Array = NDArray[Any]
SAME_OBJECTIVE = 1e-4
TOLERANCES = (1e-2, 1e-3, 1e-4, 1e-5, 1e-6)
STEP_ROWS = 1 << 14
MOST_ITERATIONS = 5000
SMALL_ROUNDS, CALLS_PER_ROUND = 5, 60
SMALL_GOAL, UPLOAD_GOAL = 3, 2


class Case(NamedTuple):
    rows: int
    features: int
    classes: int
    solvers: tuple[str, ...]
    """Those of scikit-learn that can win at this shape."""
    gpu_goal: float = 0
    is_of_pixels: bool = False


SMALL = Case(1000, 20, 2, ("lbfgs",))
LARGE = {
    "letters": Case(1_000_000, 784, 26, ("newton-cg", "lbfgs"), gpu_goal=5),
    "binary": Case(2_000_000, 256, 2, ("newton-cholesky", "lbfgs"), gpu_goal=2),
}


class Fitted(NamedTuple):
    name: str
    seconds: float
    passes: int
    objective: float


class TargetReachedError(Exception):
    """Ends PyTorch's loop, which has no callback."""


def in_steps(work: Callable[[int], Any], rows: int) -> list[Any]:
    with threadpool_limits(1), ThreadPoolExecutor(CPU_COUNT) as threads:
        return list(threads.map(work, range(0, rows, STEP_ROWS)))


def middles(features: int) -> Array:
    side = math.isqrt(features)
    middle = slice((fashion.SIDE - side) // 2, (fashion.SIDE + side) // 2)
    pictures = fashion.pixels("t10k").reshape(-1, fashion.SIDE, fashion.SIDE)
    return pictures[:, middle, middle].reshape(-1, features)


def examples(case: Case, dtype: type[np.floating]) -> tuple[Array, Array]:
    random = np.random.default_rng(0)
    factors = random.standard_normal((case.features // 8, case.features), np.float32)
    factors /= np.sqrt(len(factors))
    truth = random.standard_normal((case.features, case.classes), np.float32)
    truth *= 2 / np.sqrt(case.features)
    X, y = np.empty((case.rows, case.features), dtype), np.empty(case.rows, int)
    randoms = [random, *random.spawn(case.rows // STEP_ROWS)]
    pictures = middles(case.features) if case.is_of_pixels else np.zeros((1, case.features))
    intercepts = -pictures.mean(axis=0) @ truth  # for classes of like size

    def draw(start: int) -> None:
        rows, random = X[start : start + STEP_ROWS], randoms[start // STEP_ROWS]
        if case.is_of_pixels:
            first, second = pictures[random.integers(len(pictures), size=(2, len(rows)))]
            rows[:] = first + random.random((len(rows), 1), np.float32) * (second - first)
        else:
            rows[:] = random.standard_normal((len(rows), len(factors)), np.float32) @ factors
            rows += 0.3 * random.standard_normal(rows.shape, np.float32)
        scores = rows @ truth + intercepts + random.gumbel(size=(len(rows), case.classes))
        y[start : start + STEP_ROWS] = scores.argmax(axis=1)

    in_steps(draw, case.rows)
    return X, y


def objective(X: Array, y: Array, coef: Array, intercept: Array) -> float:
    coef = coef.astype(float)

    def loss(start: int) -> float:
        scores = X[start : start + STEP_ROWS] @ coef.T + intercept
        if len(coef) == 1:
            scores = np.column_stack([np.zeros(len(scores)), scores])
        own = scores[np.arange(len(scores)), y[start : start + STEP_ROWS]]
        return float(np.sum(logsumexp(scores, axis=1) - own))

    return float(sum(in_steps(loss, len(X))) + np.square(coef).sum() / 2) / len(X)


def seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def fitted(name: str, estimator: Any, X: Array, y: Array, rounds: int = 1) -> Fitted:
    seconds = statistics.median(seconds_of(partial(estimator.fit, X, y)) for _ in range(rounds))
    reached = objective(X, y, estimator.coef_, estimator.intercept_)
    return Fitted(name, seconds, int(estimator.n_iter_[0]), reached)


def scikit_learn(solver: str, X: Array, y: Array, target: float) -> Fitted:
    for tol in TOLERANCES:
        estimator = linear_model.LogisticRegression(
            solver=solver, tol=tol, max_iter=MOST_ITERATIONS
        )
        peer = fitted(f"scikit-learn {solver}, tol {tol:g}", estimator, X, y)
        if peer.objective <= target:
            break
    return peer


def pytorch(
    X: Array, y: Array, classes: int, target: float, device: str, iterations: int = MOST_ITERATIONS
) -> tuple[Fitted, float]:
    """Also the seconds of the upload alone."""
    import torch
    from torch.nn import functional

    started = time.perf_counter()
    rows = torch.from_numpy(X).to(device)
    rows[-1, -1].item()
    upload = time.perf_counter() - started
    labels, outputs = torch.from_numpy(y).to(device), classes if classes > 2 else 1
    truths = labels.float()
    coef = torch.zeros(outputs, X.shape[1], device=device, requires_grad=True)
    intercept = torch.zeros(outputs, device=device, requires_grad=True)
    solver = torch.optim.LBFGS(
        [coef, intercept],
        max_iter=iterations,
        tolerance_grad=0,
        tolerance_change=0,
        history_size=10,
        line_search_fn="strong_wolfe",
    )
    passes = 0

    def loss() -> Any:
        nonlocal passes
        passes += 1
        solver.zero_grad()
        scores = functional.linear(rows, coef, intercept)
        if outputs == 1:
            mean = functional.binary_cross_entropy_with_logits(scores[:, 0], truths)
        else:
            mean = functional.cross_entropy(scores, labels)
        value = mean + coef.square().sum() / (2 * len(X))
        if value.item() <= target:
            raise TargetReachedError
        value.backward()
        return value

    with suppress(TargetReachedError):
        solver.step(loss)
    last = [each.detach().cpu().numpy() for each in (coef, intercept)]
    seconds = time.perf_counter() - started
    return Fitted("PyTorch L-BFGS", seconds, passes, objective(X, y, *last)), upload


def show(fit: Fitted, ours: Fitted) -> None:
    # PyTorch stops by its own float32 sum.
    is_short = fit.objective > ours.objective * (1 + 1.1 * SAME_OBJECTIVE)
    print(
        f"  {fit.name:42}{fit.seconds:8.2f} s{fit.passes:6} steps  objective {fit.objective:.6f}"
        f"{fit.seconds / ours.seconds:7.2f}x{'  (falls short)' * is_short}",
        flush=True,
    )


def is_met(what: str, holds: bool) -> bool:
    print(f"  goal, {what}: {'met' if holds else 'MISSED'}")
    return holds


def small(device: str) -> bool:
    X, y = examples(SMALL, np.float64)
    ours, peer = LogisticRegression(device=device), linear_model.LogisticRegression()
    reached = [fitted("", each, X, y).objective for each in (ours, peer)]
    print(f"small: objectives {reached[0]:.6f} and {reached[1]:.6f}, on {ours.devices_[0]}")
    ratios = []
    for method, given in (("fit", (X, y)), ("predict", (X,)), ("predict_proba", (X,))):
        calls = [partial(getattr(each, method), *given) for each in (ours, peer)]
        # In runs, as a loop over one of them has it: each leaves threads spinning for a while.
        rounds = [
            [[seconds_of(call) for _ in range(CALLS_PER_ROUND)] for call in calls]
            for _ in range(SMALL_ROUNDS)
        ]
        own, other = 1e3 * np.median(rounds, axis=(0, 2))
        print(f"  {method:14}{own:7.2f} ms, scikit-learn {other:.2f} ms: {own / other:.2f}x")
        ratios.append(own / other)
    return is_met(f"within {SMALL_GOAL}x of scikit-learn", max(ratios) <= SMALL_GOAL)


def show_overheads(estimator: LogisticRegression, X: Array, y: Array) -> None:
    seconds = seconds_of(partial(estimator.fit, X, y))
    passes, read = estimator._result._workers[0].seconds, seconds_of(X.max)
    tracemalloc.start()
    estimator.fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(
        f"  {passes:.2f} s in passes and {seconds - passes:.2f} s outside them; one core reads the "
        f"array in {read:.2f} s\n  peak of {peak / X.nbytes:.2f}x the array besides the array "
        "itself, with the rows that a CPU device holds"
    )


def show_stored(X: Array, y: Array, device: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        shard((X, y), dataset := f"{folder}/dataset", progress=False)
        options: dict[str, Any] = {"device": device, "track": False, "progress": False}
        seconds = seconds_of(partial(train, dataset, l2=1 / len(X), **options))
    print(f"  `train` on its shards in the page cache, with metrics, takes {seconds:.2f} s")


def large(name: str, case: Case, device: str, peer: str, is_stored: bool) -> bool:
    X, y = examples(case, np.float32)
    estimator = LogisticRegression(device=device)
    first = seconds_of(partial(estimator.fit, X, y))
    shape = f"{case.rows:,} x {case.features}, {case.classes} classes"
    print(f"{name}: {shape}, on {estimator.devices_[0]}; the first fit took {first:.2f} s")
    ours = fitted("Gatewright", estimator, X, y, rounds=3)
    target = ours.objective * (1 + SAME_OBJECTIVE)
    show(ours, ours)
    show_overheads(estimator, X, y)
    if is_stored:
        show_stored(X, y, device)
    if peer == "scikit-learn":
        for solver in case.solvers:
            show(scikit_learn(solver, X, y, target), ours)
        return True
    on = "cuda" if device.startswith("gpu") else "cpu"
    # Its kernels are loaded by a few passes that are not timed.
    *_, upload = pytorch(X, y, case.classes, target, on, iterations=3)
    best, second_upload = pytorch(X, y, case.classes, target, on)
    upload = min(upload, second_upload)
    show(best, ours)
    if on == "cpu":
        return True
    print(f"  the bare upload takes {upload:.2f} s, and the fit {ours.seconds / upload:.2f}x that")
    is_ahead = is_met(f"{case.gpu_goal}x PyTorch", best.seconds >= case.gpu_goal * ours.seconds)
    is_near = is_met(f"within {UPLOAD_GOAL}x of the upload", ours.seconds <= UPLOAD_GOAL * upload)
    return is_ahead and is_near


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    names = ["small", *LARGE]
    parser.add_argument("--cases", nargs="+", choices=names, default=names)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--size", type=float, default=1, help="share of the large cases' rows")
    parser.add_argument("--peer", choices=["scikit-learn", "pytorch"], help="for the large cases")
    parser.add_argument("--pixels", action="store_true", help="in the large cases' rows")
    parser.add_argument("--stored", action="store_true", help="also time `train` on their shards")
    given = parser.parse_args()
    peer = given.peer or ("pytorch" if given.device.startswith("gpu") else "scikit-learn")
    warnings.simplefilter("ignore", ConvergenceWarning)
    met = [small(given.device)] if "small" in given.cases else []
    for name, case in LARGE.items():
        if name in given.cases:
            sized = case._replace(rows=round(case.rows * given.size), is_of_pixels=given.pixels)
            met.append(large(name, sized, given.device, peer, given.stored))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
