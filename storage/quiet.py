"""Hide a library's warnings for a moment, from any thread."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

# The filters belong to the process. Threads that overlapped would restore each other's.
_FILTERS = threading.RLock()


@contextmanager
def ignoring(category: type[Warning] = Warning) -> Iterator[None]:
    with _FILTERS, warnings.catch_warnings(action="ignore", category=category):
        yield
