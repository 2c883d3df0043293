"""Fashion-MNIST from arrays in memory to an objective of 0.3507, beside scikit-learn.

    env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE python benchmarks/solvers.py [--peer lbfgs]...

Pixels / 255 in float32, softmax, C = 1. Every solver gets the fewest iterations that reach the
objective, as computed here in float64, and its whole `fit` is timed. Exits 1 if a target is missed.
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
TARGETS = {"momentum": 3, "lbfgs": 5}
# Where the search for the fewest iterations starts.
FIRST_GUESS = {"momentum": 30, "lbfgs": 30}
PEER_FIRST_GUESS = {"newton-cg": 13, "lbfgs": 640, "newton-cholesky": 7}


def objective(estimator: Any, X: NDArray[np.float64], y: NDArray[np.uint8]) -> float:
    coef = estimator.coef_.astype(float)
    logs = log_softmax(X @ coef.T + estimator.intercept_, axis=1)
    return float(-logs[np.arange(len(y)), y].mean() + (coef**2).sum() / (2 * len(y)))


def time_to_goal(estimator: Any, guess: int, X: NDArray[np.float32], y: NDArray[np.uint8]) -> float:
    exact = X.astype(float)
    trials: dict[int, tuple[float, float]] = {}

    def reaches(iterations: int) -> bool:
        started = time.perf_counter()
        estimator.set_params(max_iter=iterations).fit(X, y)
        trials[iterations] = time.perf_counter() - started, objective(estimator, exact, y)
        time.sleep(0.2)  # OpenBLAS's threads spin for a while
        return trials[iterations][1] <= GOAL

    step, iterations = max(1, guess // 15), guess
    if reaches(iterations):
        while iterations > step and reaches(iterations - step):
            iterations -= step
    else:
        while not reaches(iterations := iterations + step):
            if iterations > 3 * guess:
                sys.exit(f"{estimator} does not reach {GOAL}")
    seconds, value = trials[iterations]
    who = type(estimator).__module__.partition(".")[0]
    print(f"{who:<10} {estimator.solver:<15} {iterations:>4} steps  {value:.5f}  {seconds:6.2f} s")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", action="append", choices=PEER_FIRST_GUESS)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)
    X, y = training_set()
    devices = LogisticRegression(device="cpu").fit(X[:200], y[:200]).devices_  # builds the kernel
    print(f"{devices[0]}; scikit-learn {sklearn.__version__}")

    ours = {
        solver: time_to_goal(LogisticRegression(solver=solver, device="cpu"), guess, X, y)
        for solver, guess in FIRST_GUESS.items()
    }
    fastest = min(
        time_to_goal(
            linear_model.LogisticRegression(solver=name, tol=0), PEER_FIRST_GUESS[name], X, y
        )
        for name in arguments.peer or ["newton-cg"]
    )
    for solver, seconds in ours.items():
        print(f"{solver}: {fastest / seconds:.1f}x the fastest peer (target {TARGETS[solver]}x)")
    sys.exit(any(fastest / seconds < TARGETS[solver] for solver, seconds in ours.items()))


if __name__ == "__main__":
    main()
