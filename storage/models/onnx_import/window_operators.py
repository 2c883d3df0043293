"""ONNX's convolution, pooling and normalisation operators."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

import numpy as np

from gatewright.kernels.network.graph import Window
from gatewright.storage.models.onnx_import.node import Node, Operator
from gatewright.storage.models.onnx_import.tensors import Tensor, TensorBuilder


def _window(node: Node, x: Tensor, size: Sequence[int]) -> Window:
    lengths = x.shape[2:]
    rank = len(lengths)
    strides = node.attribute("strides", [1] * rank)
    dilations = node.attribute("dilations", [1] * rank)
    pads = node.attribute("pads", [0] * 2 * rank)
    if {len(size), len(strides), len(dilations), len(pads) / 2} != {rank} or min(strides) < 1:
        raise ValueError(f"its window does not fit an input of shape {x.shape}")
    before, after = pads[:rank], pads[rank:]
    mode = node.attribute("auto_pad") or "NOTSET"
    if mode == "VALID":
        before = after = [0] * rank
    elif mode in ("SAME_UPPER", "SAME_LOWER"):
        totals = [
            max(0, (length - 1) // stride * stride + (cells - 1) * dilation + 1 - length)
            for length, cells, stride, dilation in zip(
                lengths, size, strides, dilations, strict=True
            )
        ]
        smaller, larger = [total // 2 for total in totals], [(total + 1) // 2 for total in totals]
        before, after = (smaller, larger) if mode == "SAME_UPPER" else (larger, smaller)
    elif mode != "NOTSET":
        raise ValueError(f"auto_pad {mode!r} is unknown")

    def pair(values: Sequence[int], for_one_row: int) -> tuple[int, int]:
        return values[0] if rank == 2 else for_one_row, values[-1]

    all_pads = (*pair(before, 0), *pair(after, 0))
    return Window(pair(size, 1), pair(strides, 1), all_pads, pair(dilations, 1))


def _convolution(node: Node, build: TensorBuilder) -> Tensor:
    x, weights = node.tensor(), node.constant(1)
    source = build.feature_map(x)
    window = _window(node, x, node.attribute("kernel_shape", weights.shape[2:]))
    bias = node.constant(2, np.zeros(len(weights)))
    if weights.ndim == 3:
        weights = weights[:, :, np.newaxis]
    name = build.layers.convolve(source, weights, bias, window, node.attribute("group", 1))
    return build.from_feature_map(name, x)


def _pooling(kind: Literal["max", "mean"], node: Node, build: TensorBuilder) -> Tensor:
    node.ignore("storage_order")  # It concerns the indices, which are never produced.
    x = node.tensor()
    source = build.feature_map(x)
    name = build.layers.pool(
        source,
        kind,
        _window(node, x, node.attribute("kernel_shape")),
        ceil=bool(node.attribute("ceil_mode", 0)),
        count_padding=bool(node.attribute("count_include_pad", 0)),
    )
    return build.from_feature_map(name, x)


def _global_pooling(kind: Literal["max", "mean"], node: Node, build: TensorBuilder) -> Tensor:
    x = node.tensor()
    return build.reduce(x, kind, range(2, x.ndim))


def _local_response_norm(node: Node, build: TensorBuilder) -> Tensor:
    x = node.tensor()
    name = build.layers.normalize_locally(
        build.feature_map(x),
        node.attribute("size"),
        node.attribute("alpha", 1e-4),
        node.attribute("beta", 0.75),
        node.attribute("bias", 1.0),
    )
    return build.from_feature_map(name, x)


def _batch_norm(node: Node, build: TensorBuilder) -> Tensor:
    node.ignore("momentum", "spatial")  # Without `spatial`, the statistics have more axes.
    if node.attribute("training_mode", 0) or node.output_count > 1:
        raise ValueError("it is in training mode")
    x = node.tensor()
    gain, bias, mean, variance = (node.constant(index).astype(np.float64) for index in range(1, 5))
    if gain.shape != x.shape[1 : 1 + gain.ndim]:
        raise ValueError(f"statistics of shape {gain.shape} do not fit an input of shape {x.shape}")
    scale = gain / np.sqrt(variance + node.attribute("epsilon", 1e-5))
    shape = gain.shape + (1,) * (x.ndim - 1 - gain.ndim)
    scaled = build.combine("multiply", x, scale.reshape(shape))
    return build.combine("add", scaled, (bias - mean * scale).reshape(shape))


WINDOW_OPERATORS: dict[str, Operator] = {
    "AveragePool": partial(_pooling, "mean"),
    "BatchNormalization": _batch_norm,
    "Conv": _convolution,
    "GlobalAveragePool": partial(_global_pooling, "mean"),
    "GlobalMaxPool": partial(_global_pooling, "max"),
    "LRN": _local_response_norm,
    "MaxPool": partial(_pooling, "max"),
}
