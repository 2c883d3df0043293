"""How a device stores a tensor: dense, with the first axis moved last.

A feature map is therefore (height, width, channels), and the channels of a pixel are adjacent.
"""

import math
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from gatewright.kernels.network.graph import Gather, Reshape, Shape, Transpose
from gatewright.kernels.network.opencl.tiles import round_up

Value = TypeVar("Value", bound=np.generic)
Places = NDArray[np.int32]


def stored(values: NDArray[Value]) -> NDArray[Value]:
    """One image's tensor, in the device's order."""
    return np.ascontiguousarray(np.moveaxis(values, 0, -1))


def padded(values: NDArray[Value], *multiples: int) -> NDArray[Value]:
    """With zeros, until the lengths of the last axes are multiples of these."""
    multiples = (1,) * (values.ndim - len(multiples)) + multiples
    ends = [round_up(n, multiple) - n for n, multiple in zip(values.shape, multiples, strict=True)]
    return np.pad(values, [(0, end) for end in ends]) if any(ends) else values


def stored_shape(shape: Shape) -> Shape:
    return (*shape[1:], shape[0])


def logical_batch(values: NDArray[Value], shape: Shape) -> NDArray[Value]:
    """A batch that was read from the device, with its axes in the network's order."""
    return np.moveaxis(values.reshape(len(values), *stored_shape(shape)), -1, 1)


def places(shape: Shape) -> Places:
    """Where the device keeps each value of a tensor."""
    counted = np.arange(math.prod(shape), dtype=np.int32)
    return np.moveaxis(counted.reshape(stored_shape(shape)), -1, 0)


def around_axis(shape: Shape, axis: int) -> tuple[int, int, int]:
    """The device's view of a tensor as (everything before, the axis, everything after)."""
    sizes, position = stored_shape(shape), (axis - 1) % len(shape)
    return math.prod(sizes[:position]), sizes[position], math.prod(sizes[position + 1 :])


def sources(layer: Reshape | Transpose | Gather, input_shape: Shape) -> Places:
    """For each place of the output, the place in the input that it copies, or -1 for a fill."""
    before = places(input_shape)
    match layer:
        case Reshape():
            after = before.reshape(layer.shape)
        case Transpose():
            after = before.transpose(layer.order)
        case Gather():
            fill = np.full_like(before.take([0], layer.axis), -1)
            after = np.concatenate([before, fill], layer.axis).take(layer.indices, layer.axis)
    return stored(after).ravel()


def moves_nothing(table: Places, input_shape: Shape) -> bool:
    return np.array_equal(table, np.arange(math.prod(input_shape)))
