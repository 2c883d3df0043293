"""Copies of the maps that half/product.cl cannot read as they are: those that are float32 or gated,
or whose channels do not fill whole chunks. This kind of layer exists only inside an OpenCL engine.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from gatewright.kernels.network.builder import Names
from gatewright.kernels.network.graph import (
    IDENTITY,
    Activate,
    Convolution,
    HalfNetwork,
    Layer,
    Network,
    is_depthwise,
)
from gatewright.kernels.network.opencl.excitation import GatedConvolution
from gatewright.kernels.network.opencl.half.storage import CHUNK_HALVES, half_tensors, typed
from gatewright.kernels.network.opencl.launches import (
    Argument,
    Launch,
    Rows,
    Tensor,
    by_value,
    program,
)
from gatewright.kernels.network.opencl.layout import padded
from gatewright.kernels.network.opencl.moves import PixelScaling
from gatewright.kernels.network.opencl.tiles import ceil_div, round_up
from gatewright.kernels.network.opencl.weights import groups_to_merge
from gatewright.kernels.target import Target


@dataclass(frozen=True, eq=False, kw_only=True)
class Repacked(Activate):
    """The first input times the second, if there is one, with zeros after each group's channels
    and beside each line."""

    groups: int
    padded_inputs: int
    pad_left: int


def with_halves(network: Network, target: Target) -> Network:
    """A float16 network with its `halves` chosen, and with the copies that its products need."""
    if not isinstance(network, HalfNetwork):
        return network
    halves, names, layers = half_tensors(network), Names(list(network.shapes)), list[Layer]()
    for layer in network.layers:
        if isinstance(layer, Convolution) and not is_depthwise(layer):
            is_whole = layer.weights.shape[1] * groups_to_merge(layer, target) % CHUNK_HALVES == 0
            if isinstance(layer, GatedConvolution) or layer.inputs[0] not in halves or not is_whole:
                name = names.fresh(layer.output)
                layers += _through_a_copy(layer, network, name, is_whole=is_whole)
                halves |= {name}
                continue
        layers.append(layer)
    return replace(network, layers=tuple(layers), halves=halves)


def _through_a_copy(
    layer: Convolution, network: Network, name: str, *, is_whole: bool
) -> tuple[Repacked, Convolution]:
    """Where channels are few, as in an image, the pixels of one stride become a single pixel."""
    old, (channels, height, _) = layer.window, network.shapes[layer.inputs[0]]
    can_join = layer.groups == 1 and old.dilations[1] == 1 and old.strides[1] <= old.size[1]
    joined = old.strides[1] if can_join and not is_whole else 1
    groups = 1 if is_whole else layer.groups
    padded_inputs = round_up(channels // groups, CHUNK_HALVES // math.gcd(CHUNK_HALVES, joined))
    window = replace(
        old,
        size=(old.size[0], ceil_div(old.size[1], joined)),
        strides=(old.strides[0], old.strides[1] // joined),
        pads=(old.pads[0], 0, old.pads[2], 0),
    )
    cells = np.moveaxis(layer.weights, 1, -1)
    cells = cells if is_whole else padded(cells, joined, padded_inputs)
    weights = np.moveaxis(cells.reshape(len(cells), *window.size, -1), -1, 1)

    source, *others = layer.inputs
    gate = [others.pop()] if isinstance(layer, GatedConvolution) else []
    width = int(window.cells(1, layer.shape[2]).max()) + 1
    copy = Repacked(
        inputs=(source, *gate),
        output=name,
        shape=(groups * joined * padded_inputs, height, width),
        activation=IDENTITY,
        groups=groups,
        padded_inputs=padded_inputs,
        pad_left=old.pads[1],
    )
    plain = Convolution(**vars(layer))
    return copy, replace(plain, inputs=(name, *others), weights=weights, window=window)


def repacking_launch(layer: Repacked, network: Network, target: Target) -> Launch:
    tensors = (Tensor(layer.inputs[0]), Tensor(layer.inputs[-1]))
    return _launch(layer, network, target, "repack", *tensors)


def repacked_pixels_in(target: Target, network: Network, scaling: PixelScaling) -> Launch | None:
    """`pixels_in` and the first layer at once, if that only repacks the input for the others."""
    first, *others = network.layers
    if not isinstance(first, Repacked) or first.groups > 1 or scaling.channels_last:
        return None
    if network.input in {name for layer in others for name in layer.inputs}:
        return None
    return typed(_launch(first, network, target, "repack_pixels", scaling.channels), network.halves)


def _launch(
    layer: Repacked, network: Network, target: Target, kernel: str, *sources: Argument
) -> Launch:
    channels, height, width = network.shapes[layer.inputs[0]]
    length = layer.shape[0] * layer.shape[2]
    rows = Rows(target, height, length, team=length // CHUNK_HALVES)
    sizes = (height, width, layer.groups, channels // layer.groups, layer.padded_inputs)
    settings = by_value(*sizes, layer.pad_left, len(layer.inputs) > 1)
    text = program(target, "rearrange.cl", "half/repack.cl", RUN=1)
    return rows.launch(text, kernel, *sources, Tensor(layer.output), rows.argument, settings)
