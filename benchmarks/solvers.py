"""Fashion-MNIST from arrays in memory to an objective of 0.3507, beside scikit-learn.

    env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE python benchmarks/solvers.py [--peer lbfgs]...

Pixels / 255 in float32, softmax, C = 1. Every solver gets the fewest iterations that reach the
objective, as computed here in float64. Its whole `fit` is then timed, in turns with the others, and
the best of three is kept. Exits 1 if a target is missed.
"""

import argparse
import sys
import time
import warnings
from typing import Any

import numpy as np
import sklearn
from fashion import training_set
from numpy.typing import NDArray
from scipy.special import log_softmax
from sklearn import linear_model
from sklearn.exceptions import ConvergenceWarning

from gatewright.flows import LogisticRegression

GOAL = 0.3507
TARGET = 10
ROUNDS = 3
# Where the search for the fewest iterations starts.
FIRST_GUESS = {"momentum": 30, "lbfgs": 30}
PEER_FIRST_GUESS = {"newton-cg": 13, "lbfgs": 640, "newton-cholesky": 7}


def objective(estimator: Any, X: NDArray[np.float64], y: NDArray[np.uint8]) -> float:
    coef = estimator.coef_.astype(float)
    logs = log_softmax(X @ coef.T + estimator.intercept_, axis=1)
    return float(-logs[np.arange(len(y)), y].mean() + (coef**2).sum() / (2 * len(y)))


def with_fewest_steps(
    estimator: Any, guess: int, X: NDArray[np.float32], y: NDArray[np.uint8]
) -> Any:
    exact = X.astype(float)

    def reaches(iterations: int) -> bool:
        return objective(estimator.set_params(max_iter=iterations).fit(X, y), exact, y) <= GOAL

    step, iterations = max(1, guess // 15), guess
    if reaches(iterations):
        while iterations > step and reaches(iterations - step):
            iterations -= step
    else:
        while not reaches(iterations := iterations + step):
            if iterations > 3 * guess:
                sys.exit(f"{estimator} does not reach {GOAL}")
    return estimator.set_params(max_iter=iterations)


def fit_seconds(estimator: Any, X: NDArray[np.float32], y: NDArray[np.uint8]) -> float:
    time.sleep(0.2)  # OpenBLAS's threads spin for a while
    started = time.perf_counter()
    estimator.fit(X, y)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", action="append", choices=PEER_FIRST_GUESS)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)
    X, y = training_set()
    ours = [
        with_fewest_steps(LogisticRegression(solver=solver, device="cpu"), guess, X, y)
        for solver, guess in FIRST_GUESS.items()
    ]
    peers = [
        with_fewest_steps(
            linear_model.LogisticRegression(solver=name, tol=0), PEER_FIRST_GUESS[name], X, y
        )
        for name in arguments.peer or ["newton-cg"]
    ]
    print(f"{ours[0].devices_[0]}; scikit-learn {sklearn.__version__}")

    rounds = [[fit_seconds(each, X, y) for each in ours + peers] for _ in range(ROUNDS)]
    best = np.min(rounds, axis=0)
    ratios = best[len(ours) :].min() / best
    for each, seconds, ratio in zip(ours + peers, best, ratios, strict=True):
        who, value = type(each).__module__.partition(".")[0], objective(each, X.astype(float), y)
        print(
            f"{who:<10} {each.solver:<15} {each.max_iter:>4} steps  {value:.5f}  "
            f"{seconds:6.2f} s  {ratio:4.1f}x" + f" (target {TARGET}x)" * (each in ours)
        )
    sys.exit(bool(ratios[: len(ours)].min() < TARGET))


if __name__ == "__main__":
    main()
