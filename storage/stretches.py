"""NumPy work on long arrays, shared among the cores.

The cuts depend on the length alone, so sums over stretches have the same bits on any machine.
"""

import contextvars
import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any, TypeVar

from gatewright.storage.host import CPU_COUNT

Item = TypeVar("Item")
Result = TypeVar("Result")

# Every NumPy call hands the interpreter's lock on, which takes about 20 microseconds among
# threads. Shorter stretches spend their time on that, and longer ones leave cores idle.
STRETCH_VALUES = 240_000


def over_stretches(
    work: Callable[[slice], Result], count: int, values_each: float = 1
) -> list[Result]:
    """Cuts `count` things, of so many values each, into equal stretches. There is always one."""
    parts = max(1, min(count, int(count * values_each / STRETCH_VALUES) + 1))
    edges = [count * at // parts for at in range(parts + 1)]
    return on_cores(work, list(map(slice, edges, edges[1:])))


def on_cores(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """The results, in order. The caller works too, so it never waits for a thread to come free."""
    if (threads := min(len(items), CPU_COUNT)) < 2:
        return list(map(work, items))
    results: list[Any] = [None] * len(items)
    errors: dict[int, Exception] = {}
    waiting = deque([*range(len(items)), *[None] * threads])
    done: SimpleQueue[int] = SimpleQueue()

    def take() -> None:
        for at in iter(waiting.popleft, None):
            try:
                results[at] = work(items[at])
            except Exception as error:  # noqa: BLE001 - the caller raises it
                errors[at] = error
            finally:
                done.put(at)

    for _ in range(threads - 1):  # The context holds `np.errstate`.
        _errands(os.getpid()).put(functools.partial(contextvars.copy_context().run, take))
    take()
    for _ in items:
        done.get()
    if errors:
        raise errors[min(errors)]
    return results


@functools.cache
def _errands(process: int) -> SimpleQueue[Callable[[], None]]:
    """Lasting threads run these. An executor's futures would cost as much as a stretch does."""
    errands: SimpleQueue[Callable[[], None]] = SimpleQueue()

    def serve() -> None:
        while True:
            errands.get()()

    for _ in range(CPU_COUNT - 1):
        threading.Thread(target=serve, name="gatewright", daemon=True).start()
    return errands
