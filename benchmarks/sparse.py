"""Whole `fit` calls on sparse rows, beside scikit-learn, glum and skglm.

    env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE python benchmarks/sparse.py [WORK]... [--rows N]

l2      200,000 rows of 100 non-zeros among 2^20 Zipf-distributed features; two classes, C = 1.
l1      The same rows under an L1 penalty.
text    1,000 by 100,000 TF-IDF, 20 classes. liblinear has no softmax.
growth  Gatewright's default fit of `l2`, and of ten times its rows.
stream  A worker's memory at both of those sizes, in equal shards, of which its device holds a few.

Each tool has a process of its own, and first makes a small fit that loads its libraries. It then
fits at the tolerances 1, 0.3, 0.1 and so on, until its objective, as computed here in float64, is
within a relative 1e-4 of the best. That fit is repeated, and the least time counts. A peer is
stopped when one fit takes `--cap` seconds, and left out if it is not installed. Memory is the peak
of the whole process. Exits 1 if a target is missed.
"""

import argparse
import json
import math
import select
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sparse_data import sparse_examples
from sparse_fits import peak_megabytes

from gatewright.flows import Session

OURS = "gatewright"
SAME_OBJECTIVE = 1e-4
TOLERANCES = [float(f"{digit}e-{power}") for power in range(11) for digit in (3, 1)][1:]
PEERS = {
    "l2": ["sklearn-liblinear-dual", "sklearn-liblinear", "sklearn-lbfgs"],
    "l1": ["sklearn-liblinear", "glum", "skglm"],
    "text": ["sklearn-lbfgs"],
}
REPEATS, REPEATING_SECONDS = 3, 15
SPEED_UP, GPU_SPEED_UP, TEXT_SLOW_DOWN, TEXT_MEGABYTES = 3, 20, 2, 500
STREAMING_BYTES, STREAMED_ITERATIONS, SHARDS_OF_FEW = 96 << 20, 1, 16
WARM_UP_SECONDS = 120


class Fit(NamedTuple):
    tolerance: float
    seconds: float
    cpu_seconds: float
    steps: int
    objective: float
    megabytes: float

    def __str__(self) -> str:
        return (
            f"tol {self.tolerance:<6g} {self.steps:>4} steps  {self.objective:.6f}  "
            f"{self.seconds:6.2f} s  {self.cpu_seconds:6.2f} s of CPU  {self.megabytes:6,.0f} MB"
        )


class UnfinishedError(Exception):
    """Why a tool has no result."""


@contextmanager
def saved(X: Any, y: Any) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        for name in ("data", "indices", "indptr", "shape"):
            np.save(f"{folder}/{name}.npy", getattr(X, name))
        np.save(f"{folder}/y.npy", y)
        del X
        yield folder


@contextmanager
def running(
    tool: str, work: str, folder: str, given: argparse.Namespace
) -> Iterator[Callable[[float | None], Fit]]:
    """Gives the function that fits at a tolerance, or with None at the tool's own."""
    if find_spec(tool.partition("-")[0]) is None:
        raise UnfinishedError("not installed")
    name = f"{tool}-{given.solver}" if tool == OURS and given.solver else tool
    script = str(Path(__file__).with_name("sparse_fits.py"))
    command = [sys.executable, script, name, given.device, str(int(work == "l1")), folder]
    errors = None if tool == OURS else subprocess.PIPE
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}

    def answer(seconds: float) -> str:
        if not select.select([process.stdout], [], [], seconds)[0]:
            raise UnfinishedError(f"stopped after {seconds:g} s")
        if not (line := process.stdout.readline()):
            last = process.stderr.read().strip().rpartition("\n")[2] if errors else ""
            raise UnfinishedError(f"ended with status {process.wait()}. {last[:100]}")
        return line

    def fit(tolerance: float | None) -> Fit:
        print(json.dumps(tolerance), file=process.stdin, flush=True)
        result = Fit(*json.loads(answer(100 * given.cap if tool == OURS else given.cap)))
        if given.verbose:
            print(f"    {tool:<22} {result}", flush=True)
        return result

    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            answer(WARM_UP_SECONDS)
            yield fit
        finally:
            process.kill()


def quickest(fit: Callable[[float], Fit], first: Fit) -> Fit:
    fits = [first]
    while len(fits) < REPEATS and (len(fits) + 1) * first.seconds < REPEATING_SECONDS:
        fits.append(fit(first.tolerance))
    return min(fits, key=lambda own: own.seconds)


def loosest(fit: Callable[[float], Fit], goal: float) -> Fit:
    short = ""
    for tolerance in TOLERANCES:
        try:
            result = fit(tolerance)
        except UnfinishedError as reason:
            raise UnfinishedError(f"{short}at tol {tolerance:g}, {reason}") from None
        if result.objective <= goal:
            return quickest(fit, result)
        short = f"{result.objective:.6f} in {result.seconds:.1f} s at tol {tolerance:g}; "
    raise UnfinishedError(f"{short}never gets there")


def compare(work: str, folder: str, given: argparse.Namespace) -> tuple[Fit, float]:
    """Our fit, and how many times as long the fastest peer's takes, or NaN if none finishes."""
    with running(OURS, work, folder, given) as fit:
        default = quickest(fit, fit(None))
        goal = default.objective * (1 + SAME_OBJECTIVE)
        ours = loosest(fit, goal)
    print(f"  {OURS + ', by default':<24} {default}\n  {OURS:<24} {ours}", flush=True)
    fits = []
    for tool in (tool for tool in PEERS[work] if given.peers is None or tool in given.peers):
        try:
            with running(tool, work, folder, given) as fit:
                fits.append(loosest(fit, goal))
            print(f"  {tool:<24} {fits[-1]}  {fits[-1].seconds / ours.seconds:4.1f}x", flush=True)
        except UnfinishedError as reason:
            print(f"  {tool:<24} {reason}", flush=True)
    if any(ours.objective > peer.objective * (1 + SAME_OBJECTIVE) for peer in fits):
        sys.exit("A peer found a lower objective than Gatewright's.")
    return ours, min((peer.seconds for peer in fits), default=math.nan) / ours.seconds


def default_seconds(rows: int, given: argparse.Namespace) -> float:
    with (
        saved(*sparse_examples(rows, tfidf=given.tfidf)) as folder,
        running(OURS, "l2", folder, given) as fit,
    ):
        result = quickest(fit, fit(None))
    print(f"  {f'{rows:,} rows':<24} {result}", flush=True)
    return result.seconds


def streamed_megabytes(rows: int, given: argparse.Namespace) -> float:
    compute = {"device": given.device, "workers": 1, "device_memory": STREAMING_BYTES}
    with tempfile.TemporaryDirectory() as folder, Session(progress=False, **compute) as session:
        examples = sparse_examples(rows, tfidf=given.tfidf)
        session.shard(examples, f"{folder}/data", shard_rows=given.rows // SHARDS_OF_FEW)
        session.train(f"{folder}/data", iterations=STREAMED_ITERATIONS, tol=0)
        (worker,) = session._resources.cluster.local_workers
        peak = peak_megabytes(worker.process.pid)
    print(f"  {f'{rows:,} rows':<24} {peak:,.0f} MB", flush=True)
    return peak


# What is measured, and the most that it may grow.
GROWTH = {"growth": (default_seconds, 11), "stream": (streamed_megabytes, 1.25)}


def holds(what: str, value: float, *, least: float = 0, most: float = math.inf) -> bool:
    is_missed = not least <= value <= most
    target = f"at least {least}" if least else f"at most {most}"
    print(f"  {what}: {value:.2f} (target {target}){' MISSED' * is_missed}", flush=True)
    return not is_missed


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("work", nargs="*", default=[*PEERS, *GROWTH])
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--tfidf", action="store_true", help="TF-IDF values in place of ones")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--solver", help="Gatewright's, if not its default")
    parser.add_argument("--cap", type=float, default=15, help="seconds for one fit of a peer")
    parser.add_argument("--peers", nargs="*", help="only these, or none")
    parser.add_argument("--verbose", action="store_true", help="show every fit")
    given = parser.parse_args()
    if unknown := set(given.work) - {*PEERS, *GROWTH}:
        parser.error(f"there is no work named {unknown.pop()}")
    warnings.simplefilter("ignore")
    met = []
    for work in given.work:
        print(work, flush=True)
        if work in GROWTH:
            measure, most = GROWTH[work]
            few, many = (measure(rows, given) for rows in (given.rows, 10 * given.rows))
            met.append(holds("for ten times the rows", many / few, most=most))
        elif work == "text":
            with saved(*sparse_examples(1000, 100_000, 200, 20, tfidf=True)) as folder:
                ours, ratio = compare(work, folder, given)
            met.append(holds("time beside the fastest peer's", 1 / ratio, most=TEXT_SLOW_DOWN))
            met.append(holds("megabytes", ours.megabytes, most=TEXT_MEGABYTES))
        else:
            with saved(*sparse_examples(given.rows, tfidf=given.tfidf)) as folder:
                ours, ratio = compare(work, folder, given)
            least = 1 if work == "l1" else SPEED_UP if given.device == "cpu" else GPU_SPEED_UP
            met.append(holds("speed beside the fastest peer's", ratio, least=least))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
