"""Rewrites that leave a network's answer as it is, with fewer layers and fewer trips to memory.

A merged layer takes the name of the last layer in it, so a name never changes its meaning.
"""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from gatewright.kernels.network.graph import (
    IDENTITY,
    Activate,
    Activation,
    Convolution,
    Elementwise,
    Floats,
    Gather,
    Layer,
    Network,
    Reshape,
    Transpose,
)
from gatewright.kernels.network.rewriting import Rewriter

Replacement = list[Layer] | None
Doubles = NDArray[np.float64]


def optimize(network: Network) -> Network:
    # Gated activations go first: their parts would otherwise be absorbed one by one.
    network = Rewriter(network).apply([_find_gate, _find_hard_gate, _absorb_clip])
    return Rewriter(network).apply(
        [
            _merge_reshapes,
            merge_transposes,
            _find_channel_shuffle,
            _compute_before_rearranging,
            _absorb_padding,
            _absorb_scale_and_shift,
            _absorb_residual,
            _absorb_activation,
            _join_scale_and_shift,
        ]
    )


def _split_constant(layer: Layer | None, graph: Rewriter) -> tuple[str, Floats] | None:
    """The computed operand and the constant of an elementwise layer that keeps its shape."""
    if not isinstance(layer, Elementwise):
        return None
    for computed, constant in (layer.inputs, layer.inputs[::-1]):
        if constant in graph.constants and graph.shapes[computed] == layer.shape:
            return computed, graph.constants[constant]
    return None


def _as_affine(layer: Layer | None, graph: Rewriter) -> tuple[str, Doubles, Doubles] | None:
    """(x, scale, shift) if a layer computes x * scale + shift before its activation."""
    operands = _split_constant(layer, graph)
    if operands is None or not isinstance(layer, Elementwise):
        return None
    source, constant = operands[0], operands[1].astype(np.float64)
    if not np.isfinite(constant).all():
        return None
    ones, zeros = np.ones_like(constant), np.zeros_like(constant)
    comes_first = layer.inputs[0] == source
    match layer.operation:
        case "add":
            return source, ones, constant
        case "subtract":
            return (source, ones, -constant) if comes_first else (source, -ones, constant)
        case "multiply":
            return source, constant, zeros
        case "divide" if comes_first and constant.all():
            return source, 1 / constant, zeros
    return None


def _as_scalar_affine(layer: Layer | None, graph: Rewriter) -> tuple[str, float, float] | None:
    affine = _as_affine(layer, graph)
    if affine is None or affine[1].size != 1:
        return None
    return affine[0], affine[1].item(), affine[2].item()


def _as_channel_affine(layer: Layer | None, graph: Rewriter) -> tuple[str, Doubles, Doubles] | None:
    """As `_as_affine`, for a feature map and one scale and shift for each channel."""
    affine = _as_affine(layer, graph)
    if affine is None or affine[1].shape[1:] != (1, 1):
        return None
    source, scale, shift = affine
    channels = graph.shapes[source][0]
    return source, np.resize(scale, channels), np.resize(shift, channels)


def _activation_for(layer: Layer, source: str, activation: Activation) -> list[Layer]:
    return [
        Activate(inputs=(source,), output=layer.output, shape=layer.shape, activation=activation)
    ]


def _is_plain_product(layer: Layer | None) -> bool:
    return (
        isinstance(layer, Elementwise)
        and layer.operation == "multiply"
        and layer.activation == IDENTITY
    )


def _find_gate(layer: Layer, graph: Rewriter) -> Replacement:
    """x * sigmoid(x) is SiLU, and x * hard_sigmoid(x) is hard swish."""
    if not _is_plain_product(layer):
        return None
    for source, other in (layer.inputs, layer.inputs[::-1]):
        gate = graph.producers.get(other)
        if isinstance(gate, Activate) and gate.inputs == (source,):
            if gate.activation.kind == "sigmoid":
                return _activation_for(layer, source, Activation("silu"))
            if gate.activation.kind == "hard_sigmoid":
                return _activation_for(layer, source, replace(gate.activation, kind="hard_swish"))
    return None


def _as_hard_sigmoid(tensor: str, factor: float, graph: Rewriter) -> tuple[str, Activation] | None:
    """(x, activation) if tensor * factor is a hard sigmoid of x, such as clip(x + 3, 0, 6) / 6."""
    layer = graph.producers.get(tensor)
    affine = _as_scalar_affine(layer, graph)
    if affine is None or not isinstance(layer, Elementwise):
        return None
    clip = layer.activation
    if clip.kind != "clip" or clip.alpha or not math.isclose(clip.beta * factor, 1, rel_tol=1e-6):
        return None
    source, scale, shift = affine
    return source, Activation("hard_sigmoid", scale * factor, shift * factor)


def _find_hard_gate(layer: Layer, graph: Rewriter) -> Replacement:
    """Hard sigmoid and hard swish as older exporters spell them, ending in a division by 6."""
    affine = _as_scalar_affine(layer, graph)
    if affine is None or not isinstance(layer, Elementwise) or layer.activation != IDENTITY:
        return None
    scaled, factor, shift = affine
    if shift or factor <= 0:
        return None
    if gate := _as_hard_sigmoid(scaled, factor, graph):
        return _activation_for(layer, *gate)
    product = graph.producers.get(scaled)
    if product is not None and _is_plain_product(product):
        for source, other in (product.inputs, product.inputs[::-1]):
            gate = _as_hard_sigmoid(other, factor, graph)
            if gate and gate[0] == source:
                return _activation_for(layer, source, replace(gate[1], kind="hard_swish"))
    return None


def _absorb_clip(layer: Layer, graph: Rewriter) -> Replacement:
    is_clip = isinstance(layer, Activate) and layer.activation.kind == "clip"
    return _absorb_activation(layer, graph) if is_clip else None


def _absorb_activation(layer: Layer, graph: Rewriter) -> Replacement:
    earlier = graph.private_producer(layer.inputs[0])
    if (
        isinstance(layer, Activate)
        and isinstance(earlier, Convolution | Elementwise)
        and earlier.activation == IDENTITY
    ):
        return [replace(earlier, output=layer.output, activation=layer.activation)]
    return None


def _absorb_scale_and_shift(layer: Layer, graph: Rewriter) -> Replacement:
    """Folds a bias or a batch normalisation into the convolution before it."""
    affine = _as_channel_affine(layer, graph)
    if affine is None or not isinstance(layer, Elementwise):
        return None
    source, scale, shift = affine
    earlier = graph.private_producer(source)
    if not isinstance(earlier, Convolution) or earlier.activation != IDENTITY:
        return None
    weights = earlier.weights
    if (scale != 1).any():
        if len(earlier.inputs) > 1:
            return None  # The residual would need scaling too.
        weights = weights * scale.astype(np.float32).reshape(-1, 1, 1, 1)
    bias = (earlier.bias * scale + shift).astype(np.float32)
    return [
        replace(
            earlier, output=layer.output, weights=weights, bias=bias, activation=layer.activation
        )
    ]


def _join_scale_and_shift(layer: Layer, graph: Rewriter) -> Replacement:
    """A batch normalisation with no convolution before it becomes a depthwise 1 x 1 convolution."""
    second = _as_channel_affine(layer, graph)
    if second is None:
        return None
    earlier = graph.private_producer(second[0])
    first = _as_channel_affine(earlier, graph)
    if first is None or not isinstance(earlier, Elementwise):
        return None
    # Subtracting a mean before scaling keeps digits that the other order would lose.
    if earlier.operation != "multiply" or earlier.activation != IDENTITY:
        return None
    source, scale, shift = first
    convolution = Convolution(
        inputs=(source,),
        output=graph.names.fresh(layer.output),
        shape=layer.shape,
        weights=scale.astype(np.float32).reshape(-1, 1, 1, 1),
        bias=shift.astype(np.float32),
        groups=len(scale),
    )
    inputs = tuple(convolution.output if name == earlier.output else name for name in layer.inputs)
    return [convolution, replace(layer, inputs=inputs)]


def _absorb_residual(layer: Layer, graph: Rewriter) -> Replacement:
    if not isinstance(layer, Elementwise) or layer.operation != "add":
        return None
    if any(name in graph.constants or graph.shapes[name] != layer.shape for name in layer.inputs):
        return None
    for source, residual in (layer.inputs, layer.inputs[::-1]):
        earlier = graph.private_producer(source)
        if (
            isinstance(earlier, Convolution)
            and len(earlier.inputs) == 1
            and earlier.activation == IDENTITY
        ):
            inputs = (*earlier.inputs, residual)
            return [
                replace(earlier, inputs=inputs, output=layer.output, activation=layer.activation)
            ]
    return None


def _absorb_padding(layer: Layer, graph: Rewriter) -> Replacement:
    earlier = graph.producers.get(layer.inputs[0])
    if not isinstance(layer, Convolution) or not isinstance(earlier, Gather):
        return None
    if earlier.axis == 0 or earlier.fill != 0 or 0 not in earlier.indices:
        return None
    length = graph.shapes[earlier.inputs[0]][earlier.axis]
    before = earlier.indices.index(0)
    after = len(earlier.indices) - before - length
    if earlier.indices != (-1,) * before + tuple(range(length)) + (-1,) * after:
        return None
    top, left, bottom, right = layer.window.pads
    if earlier.axis == 1:
        pads = (top + before, left, bottom + after, right)
    else:
        pads = (top, left + before, bottom, right + after)
    inputs = (*earlier.inputs, *layer.inputs[1:])
    return [replace(layer, inputs=inputs, window=replace(layer.window, pads=pads))]


def _merge_reshapes(layer: Layer, graph: Rewriter) -> Replacement:
    earlier = graph.producers.get(layer.inputs[0])
    if isinstance(layer, Reshape) and isinstance(earlier, Reshape):
        return [replace(layer, inputs=earlier.inputs)]
    return None


def merge_transposes(layer: Layer, graph: Rewriter) -> Replacement:
    """Two transposes are one, and one that moves only axes of length 1 is a reshape."""
    if not isinstance(layer, Transpose):
        return None
    earlier = graph.producers.get(layer.inputs[0])
    if isinstance(earlier, Transpose):
        order = tuple(earlier.order[axis] for axis in layer.order)
        return [replace(layer, inputs=earlier.inputs, order=order)]
    moved = [axis for axis, length in zip(layer.order, layer.shape, strict=True) if length > 1]
    if moved == sorted(moved):
        return [Reshape(inputs=layer.inputs, output=layer.output, shape=layer.shape)]
    return None


def _find_channel_shuffle(layer: Layer, graph: Rewriter) -> Replacement:
    """ShuffleNet splits the channels into groups, swaps the two new axes and joins them again."""
    swap = graph.producers.get(layer.inputs[0])
    if not isinstance(layer, Reshape) or not isinstance(swap, Transpose):
        return None
    split = graph.producers.get(swap.inputs[0])
    if not isinstance(split, Reshape) or graph.shapes[split.inputs[0]] != layer.shape:
        return None
    swaps_first_two = swap.order == (1, 0, *range(2, len(swap.order)))
    if not swaps_first_two or math.prod(split.shape[:2]) != layer.shape[0]:
        return None
    indices = tuple(np.arange(layer.shape[0]).reshape(split.shape[:2]).T.ravel().tolist())
    return [
        Gather(inputs=split.inputs, output=layer.output, shape=layer.shape, axis=0, indices=indices)
    ]


def _compute_before_rearranging(layer: Layer, graph: Rewriter) -> Replacement:
    """Moves an activation or a constant operation ahead of a reshape or a transpose.

    It then meets the convolution that can absorb it, and the rearrangement meets its inverse.
    """
    operands = _split_constant(layer, graph)
    if operands is None and not isinstance(layer, Activate):
        return None
    earlier = graph.private_producer(operands[0] if operands else layer.inputs[0])
    if not isinstance(earlier, Reshape | Transpose):
        return None
    source = earlier.inputs[0]
    shape = graph.shapes[source]
    inputs: tuple[str, ...] = (source,)
    if operands:
        constant = operands[1]
        if isinstance(earlier, Transpose):
            constant = constant.transpose(np.argsort(earlier.order))
        elif constant.size == 1:
            constant = constant.reshape((1,) * len(shape))
        elif constant.shape == layer.shape:
            constant = constant.reshape(shape)
        else:
            return None
        moved = graph.add_constant(layer.output, constant)
        inputs = (source, moved) if layer.inputs[0] == earlier.output else (moved, source)
    computed = replace(layer, inputs=inputs, output=graph.names.fresh(layer.output), shape=shape)
    return [computed, replace(earlier, inputs=(computed.output,), output=layer.output)]
