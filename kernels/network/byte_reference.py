"""What each 8-bit layer computes, in NumPy. Every device must give exactly these bytes."""

from collections.abc import Sequence
from typing import Any, assert_never

import numpy as np
from numpy.typing import NDArray

from gatewright.kernels.network import graph, windows
from gatewright.kernels.network.graph import Bytes, Floats, Integers, Narrowing

TERM_LIMIT = 2**15


def run_byte_layer(layer: graph.ByteLayer, inputs: Sequence[NDArray[Any]]) -> Bytes | Floats:
    x = inputs[0]
    match layer:
        case graph.Quantize():
            return _round_to_bytes(x * np.float32(layer.factor), layer.zero)
        case graph.Dequantize():
            return _centred(x, layer.zero).astype(np.float32) * np.float32(layer.scale)
        case graph.ByteConvolution():
            sums = convolution_sums(layer, x)
            if isinstance(layer.rescaling, graph.Requantization):
                return requantize(layer.rescaling, sums, inputs[1:])
            return scaled_sums(sums, layer.rescaling)
        case graph.ByteElementwise():
            a, b = map(_centred, inputs, layer.zeros)
            for_a, for_b, for_product = layer.multipliers
            return _narrow(layer.narrowing, a * for_a + b * for_b + a * b * for_product)
        case graph.ByteMean():
            sums = windows.fold(layer, _centred(x, layer.zero), np.add, 0).astype(np.int32)
            return _narrow(layer.narrowing, sums * layer.multipliers)
        case graph.ByteLookup():
            rows = np.arange(len(layer.tables)).reshape(-1, *[1] * (x.ndim - 2))
            return np.asarray(layer.tables[rows, x])
        case graph.ByteResponseNorm():
            values = _centred(x, layer.zero)
            sums = windows.sum_over_channels(values * values, layer.size)
            scaled = values.astype(np.float32) * layer.factors[sums >> layer.shift]
            return _round_to_bytes(scaled, layer.output_zero)
        case _:
            assert_never(layer)


def convolution_sums(layer: graph.ByteConvolution, x: Bytes) -> Integers:
    sums = windows.convolve(layer, x, layer.padding).astype(np.int64).astype(np.int32)
    sums += _by_channel(layer.bias)
    return sums


def scaled_sums(sums: Integers, scales: Floats) -> Floats:
    return np.asarray(sums.astype(np.float32) * _by_channel(scales))


def requantize(rule: graph.Requantization, sums: Integers, residuals: Sequence[Bytes]) -> Bytes:
    terms = np.clip(sums >> _by_channel(rule.shifts), -TERM_LIMIT, TERM_LIMIT - 1)
    values = terms * _by_channel(rule.multipliers)
    for residual in residuals:
        values += residual.astype(np.int32) * rule.residual_multiplier
    return _narrow(rule.narrowing, values, rule.wrapping_bias)


def _narrow(rule: Narrowing, values: Integers, wrapping_bias: Integers | None = None) -> Bytes:
    results = (values + rule.offset) >> rule.shift
    if wrapping_bias is not None:
        is_byte = (results >= 0) & (results <= 255)
        results = np.where(is_byte, (results + _by_channel(wrapping_bias)) & 255, results)
    return np.asarray(np.clip(results, rule.low, rule.high), np.uint8)


def _round_to_bytes(values: Floats, zero: int) -> Bytes:
    # fmax, unlike clip, turns NaN into the bound.
    return np.asarray(np.fmin(np.fmax(np.rint(values) + zero, 0), 255), np.uint8)


def _centred(x: Bytes, zero: int) -> Integers:
    return x.astype(np.int32) - np.int32(zero)


def _by_channel(values: NDArray[Any]) -> NDArray[Any]:
    return values[:, np.newaxis, np.newaxis]
