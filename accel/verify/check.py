"""One comparison of a kernel with its reference."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from gatewright.storage.errors import DeviceError


class Measurement(NamedTuple):
    error: float
    """Relative, in the L2 norm."""
    seconds: float


@dataclass(frozen=True)
class Outcome:
    kernel: str
    case: str
    limit: float
    error: float = math.nan
    seconds: float = math.nan
    fault: str | None = None
    """Why the device gave no answer."""

    @property
    def passed(self) -> bool:
        return self.error <= self.limit


@dataclass(frozen=True)
class Check:
    kernel: str
    case: str
    limit: float
    measure: Callable[[], Measurement]

    def run(self) -> Outcome:
        try:
            return Outcome(self.kernel, self.case, self.limit, *self.measure())
        except DeviceError as error:
            return Outcome(self.kernel, self.case, self.limit, fault=str(error))


def measured(
    compute: Callable[[], npt.NDArray[Any]], error_of: Callable[[npt.NDArray[Any]], float]
) -> Measurement:
    """The worse error of two runs, and the time of the second, which builds nothing."""
    first_error = error_of(compute())
    started = time.perf_counter()
    result = compute()
    seconds = time.perf_counter() - started
    return Measurement(float(np.max([first_error, error_of(result)])), seconds)


def measured_against(
    expected: npt.NDArray[Any], compute: Callable[[], npt.NDArray[Any]]
) -> Measurement:
    exact = expected.astype(np.float64, copy=False)
    size = np.linalg.norm(exact)
    return measured(compute, lambda result: float(np.linalg.norm(result - exact) / size))
