"""Keep BLAS on one thread while a solver runs: with more, it rounds differently."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_users = 0
_usual_threads: list[tuple[Any, int]] = []


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """The limit lasts until the last fit of this process ends."""
    global _users
    with _lock:
        if _users == 0:
            libraries = ThreadpoolController().select(user_api="blas").lib_controllers
            _usual_threads[:] = [(library, library.num_threads) for library in libraries]
        _users += 1
        pin_this_thread()
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            for library, threads in _usual_threads if _users == 0 else ():
                _set_threads(library, threads)


def pin_this_thread() -> None:
    """For threads started under `one_blas_thread`: MKL's limit is each thread's own."""
    for library, _ in _usual_threads:
        if library.num_threads != 1:
            _set_threads(library, 1)


def _set_threads(library: Any, count: int) -> None:
    # From 3.8, threadpoolctl's own call silently ignores all but the first thread that used it.
    getattr(library, "_real_set_num_threads", library.set_num_threads)(count)
