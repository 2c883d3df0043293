"""A worker's part in the preconditioner: keep the sample and its matrices on the device."""

from collections.abc import Callable

from gatewright.accel.worker.binding import BoundDevice
from gatewright.kernels.logistic.sample_products import (
    GramInverses,
    Matrices,
    SampleProducts,
    Singles,
)

# No memory budget counts the matrices, so earlier ones go once all have more values than this.
KEPT_VALUES = 1 << 25


class SampleTask:
    _products: SampleProducts

    def __init__(self, device: BoundDevice) -> None:
        self._open: Callable[[Singles], SampleProducts] = device.accelerator.open_sample
        self._kept: dict[int, tuple[int, GramInverses]] = {}
        """Each with its number of values, oldest first."""

    def load(self, values: Singles) -> None:
        self._products = self._open(values)

    def scores(self, parameters: Singles) -> Singles:
        return self._products.scores(parameters)

    def column_sums(self, weights: Singles, is_squared: bool) -> Singles:
        return self._products.column_sums(weights, is_squared)

    def solve(self, number: int, rows: Singles, matrices: Matrices | None = None) -> Singles | None:
        """None if it does not have the inverses of that number, and is not told their matrices."""
        if matrices is not None:
            values = matrices.floors.size * rows.shape[1]
            while self._kept and values + sum(own[0] for own in self._kept.values()) > KEPT_VALUES:
                del self._kept[next(iter(self._kept))]
            self._kept[number] = values, self._products.inverses(matrices)
        return self._kept[number][1].times(rows) if number in self._kept else None

    def inverses(self, number: int) -> GramInverses:
        """For a driver in the same process, once they have been built."""
        return self._kept[number][1]
