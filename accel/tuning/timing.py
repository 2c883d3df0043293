"""What the tuners share: how they time, and what they report."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

DEFAULT = "default"
# A smaller gain than this is noise, and no reason to leave the default.
WORTHWHILE = 0.98
# Told how many candidates are done, and how many there are.
Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class Trial:
    tiles: str
    seconds: float | None = None
    fault: str | None = None
    """Why the tiles were rejected."""


@dataclass(frozen=True)
class Tuning:
    shape: str
    trials: list[Trial]
    """The default's is the first."""
    winners: dict[str, str]
    """What goes into the store."""
    default_seconds: float
    tuned_seconds: float
    """Both from a last race, in which they took turns."""


def best_seconds(contenders: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """They take turns, so that a busy moment on the machine falls on all of them."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            started = time.perf_counter()
            work()
            times[name].append(time.perf_counter() - started)
    return {name: min(seconds) for name, seconds in times.items()}
