"""Keep libraries away from what a whole process shares: its warnings and its signal handlers."""

import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

Result = TypeVar("Result")
# The filters belong to the process. Threads that overlapped would restore each other's.
_FILTERS = threading.RLock()


@contextmanager
def ignoring(category: type[Warning] = Warning) -> Iterator[None]:
    """Hide warnings for a moment, from any thread."""
    with _FILTERS, warnings.catch_warnings(action="ignore", category=category):
        yield


def off_main_thread(read: Callable[..., Result], *arguments: Any, **options: Any) -> Result:
    """On the main thread, Arrow's CSV reader swaps the handlers of SIGINT and SIGTERM for its own.

    So does a runtime that loads meanwhile. Each would put back the other's, and Ctrl-C be lost.
    """
    if threading.current_thread() is not threading.main_thread():
        return read(*arguments, **options)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(read, *arguments, **options).result()
