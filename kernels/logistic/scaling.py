"""Centring and scaling of dense rows, which the host or a device can do with the same bits."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gatewright.kernels.logistic.problem import Floats

# Float64 temporaries of this many values stay in cache.
VALUES_PER_STEP = 1 << 15
FLOAT32 = np.dtype(np.float32)


class Scaling(NamedTuple):
    centre: Floats
    reciprocals: Floats
    """Of the scales. Those are powers of two, so these are exact."""

    @classmethod
    def none(cls, width: int) -> "Scaling":
        return cls(np.zeros(width), np.ones(width))

    def exact(self, stored: NDArray[Any]) -> Floats:
        centred = stored.astype(np.float64)
        centred -= self.centre
        centred *= self.reciprocals
        return centred

    def rounded(self, stored: NDArray[Any]) -> NDArray[np.float32]:
        """Cast any earlier, Unix times would lose their digits."""
        result = np.empty(stored.shape, np.float32)
        step = max(1, VALUES_PER_STEP // max(1, stored.shape[1]))
        for start in range(0, len(stored), step):
            result[start : start + step] = self.exact(stored[start : start + step])
        return result


@dataclass(frozen=True, eq=False)
class UnscaledRows:
    """Stands for the `rounded` rows, and leaves it to a device to compute them."""

    stored: NDArray[Any]
    scaling: Scaling
    cleared: list[int] = field(default_factory=list)
    """The rows that are to be zeros."""
    dtype: np.dtype[Any] = FLOAT32
    """Bytes, which are only padded, stay bytes."""
    copy: object = None
    """The device's own copy of `stored`, if it has one."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    def take(self, columns: NDArray[np.intp], axis: int) -> NDArray[Any]:
        """As an array's, for the few columns that the host must see."""
        assert axis == 1
        own = Scaling(*(each[columns] for each in self.scaling))
        values = own.rounded(self.stored.take(columns, axis=1))
        values[self.cleared] = 0
        return values.astype(self.dtype, copy=False)


ScaleRows = Callable[[UnscaledRows, tuple[int, int]], NDArray[Any]]
"""Gives the `rounded` rows, padded with zeros to a shape."""
