"""BLAS whose bits do not depend on the machine's cores.

With more than one thread it rounds differently. So it gets one, and large work is cut into fixed
pieces, each of which is one thread's.
"""

import functools
import operator
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
from threadpoolctl import ThreadpoolController

from gatewright.storage.stretches import on_cores

Matrix = npt.NDArray[Any]
Result = TypeVar("Result")

GRAM_PIECES = 8
# Fewer than this are done sooner than threads start.
GRAM_PRODUCTS = 1 << 28
# A call on fewer values ends before the interpreter has changed threads.
PIECE_VALUES = 1 << 19

_lock = threading.Lock()
_users = 0
_usual_threads: list[tuple[Any, int]] = []


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """The limit lasts until the last fit of this process ends."""
    global _users
    with _lock:
        if _users == 0:
            libraries = _libraries(len(sys.modules))
            _usual_threads[:] = [(library, library.num_threads) for library in libraries]
        _users += 1
        _pin_this_thread()
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if _users == 0:
                for library, threads in _usual_threads:
                    _set_threads(library, threads)


def on_one_thread(work: Callable[..., Result], *given: Any) -> Result:
    """For work that is sent to a worker, whose BLAS has a thread for each of its cores."""
    with one_blas_thread():
        return work(*given)


def on_threads(work: Callable[[Any], Result], pieces: Iterable[Any]) -> list[Result]:
    """`on_cores`, for work that calls BLAS."""
    with one_blas_thread():
        return on_cores(functools.partial(on_one_thread, work), list(pieces))


def on_rows(work: Callable[[slice], Result], values: Matrix) -> list[Result]:
    """For each piece of the rows."""
    step = max(1, PIECE_VALUES // values.shape[1])
    return on_threads(work, (slice(start, start + step) for start in range(0, len(values), step)))


def weighted_gram(values: Matrix, weights: Matrix, precision: type[np.floating]) -> Matrix:
    """values' diag(weights) values."""
    kept: Any = slice(None) if weights.all() else np.flatnonzero(weights)
    scaled = values[kept].astype(precision, order="C", copy=isinstance(kept, slice))
    scaled *= np.sqrt(weights[kept]).astype(precision)[:, None]
    gram: Matrix = scaled.T @ scaled
    return gram


def shared_gram(values: Matrix, weights: Matrix, precision: type[np.floating]) -> Matrix:
    """`weighted_gram`, on several cores."""
    if values.size * values.shape[1] < GRAM_PRODUCTS:
        return weighted_gram(values, weights, precision)
    pieces = zip(*(np.array_split(whole, GRAM_PIECES) for whole in (values, weights)), strict=True)
    grams = on_threads(lambda piece: weighted_gram(piece[0], piece[1], precision), pieces)
    return functools.reduce(operator.iadd, grams)


@functools.lru_cache(maxsize=1)
def _libraries(imported_modules: int) -> list[Any]:
    """The search takes longer than a small fit, and only an import brings another BLAS."""
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def _pin_this_thread() -> None:
    """MKL's limit is each thread's own."""
    for library, _ in _usual_threads:
        if library.num_threads != 1:
            _set_threads(library, 1)


def _set_threads(library: Any, count: int) -> None:
    # From 3.8, threadpoolctl's own call silently ignores all but the first thread that used it.
    getattr(library, "_real_set_num_threads", library.set_num_threads)(count)
