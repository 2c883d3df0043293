"""PipeCNN's arithmetic, as the constants of Gatewright's 8-bit layers."""

import numpy as np
from numpy.typing import NDArray

from gatewright.kernels.network.graph import Bytes, Floats, Integers, Narrowing, Requantization
from gatewright.storage.models.pipecnn.tables import AVERAGED_SIDE, LayerRow

ZERO = 128
"""A byte is PipeCNN's signed value plus this."""

# PipeCNN rounds an average's halves up and `Quantize` rounds them to even. This excess lifts every
# half, and is too small to carry any other sum across one.
AVERAGE_FACTOR = float(np.float32((1 + 2**-22) / AVERAGED_SIDE**2))


def sum_bias(layer: LayerRow, weights: NDArray[np.int8]) -> Integers:
    """Takes the bytes' zero out of each sum, and adds the half that rounds it."""
    totals = weights.reshape(layer.weight_m, -1).sum(axis=1, dtype=np.int64)
    return np.asarray((1 << (layer.shift - 1)) - ZERO * totals).astype(np.int32)


def requantization(layer: LayerRow, biases: NDArray[np.int8], relu: bool) -> Requantization:
    """The bias is rounded on its own. PipeCNN loses one that would need no shift to the right."""
    shift = layer.frac_w - layer.frac_dout
    rounded = np.zeros(len(biases), np.int64)
    if shift >= 1:
        rounded = (biases.astype(np.int64) + (1 << (shift - 1))) >> shift
    return Requantization(
        shifts=np.full(layer.weight_m, layer.shift, np.int32),
        multipliers=np.ones(layer.weight_m, np.int32),
        narrowing=Narrowing(ZERO, 0, low=ZERO if relu else 0),
        wrapping_bias=rounded.astype(np.int32),
    )


def normalization_tables(layer: LayerRow, statistics: Floats) -> Bytes:
    """Version B's float32 batch normalisation of every byte, for each channel.

    `statistics` are the means, variances, alphas and betas. Raises ValueError if they give NaN.
    """
    mean, variance, alpha, beta = statistics[:, :, np.newaxis]
    values = np.arange(-ZERO, ZERO, dtype=np.float32) * np.float32(2.0**-layer.frac_dout)
    with np.errstate(all="ignore"):
        normalized = (values - mean) * (1 / np.sqrt(variance)) * alpha + beta
        scaled = normalized * np.float32(2.0**layer.bn_dout)
    if len(undefined := np.flatnonzero(np.isnan(scaled).any(axis=1))):
        raise ValueError(f"channel {undefined[0]}")
    rounded = np.trunc(scaled + np.where(scaled >= 0, np.float32(0.5), np.float32(-0.5)))
    return np.asarray(np.clip(rounded, 0 if layer.conv_relu else -ZERO, ZERO - 1) + ZERO, np.uint8)


def addition(layer: LayerRow) -> tuple[tuple[int, int, int], Narrowing]:
    """The multipliers and narrowing of a residual addition, with its ReLU."""
    first, second = layer.elt_dout - layer.elt_din1, layer.elt_dout - layer.elt_din2
    shift = max(0, -first, -second)
    multipliers = (1 << (first + shift), 1 << (second + shift), 0)
    return multipliers, Narrowing((ZERO << shift) + (1 << shift) // 2, shift, low=ZERO)
