"""An inverted residual block without storing its widest map, which a CPU's caches cannot hold.

The depthwise layer computes the 1 x 1 convolution before it, a few lines at a time. This kind of
layer exists only inside an OpenCL engine. integer/blocks.py has its 8-bit counterpart.
"""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from gatewright.kernels.network.graph import (
    Convolution,
    Floats,
    Layer,
    Network,
    Pooling,
    Shape,
    Window,
    is_depthwise,
)
from gatewright.kernels.network.opencl.integer.blocks import fuse_blocks
from gatewright.kernels.network.opencl.launches import (
    Argument,
    Launch,
    Tensor,
    activating_program,
    activation_argument,
    by_value,
    window_argument,
)
from gatewright.kernels.network.opencl.tiles import DEPTHWISE_STRIP, ceil_div, lanes
from gatewright.kernels.network.opencl.weights import in_panels
from gatewright.kernels.network.rewriting import drop_dead_layers
from gatewright.kernels.target import Target

PANEL_VECTORS = 2
# A strip of a panel takes more than 16 registers, which only AVX-512 is known to have.
LANES = 16
# In a line. A smaller map stays in the caches anyway, and a larger one's lines do not.
FEWEST_CELLS, MOST_CELLS = 2 * DEPTHWISE_STRIP, 163
# A band expands a line or two that its neighbours do too.
FEWEST_BAND_LINES, MOST_BAND_LINES = 4, 28
CLIPS = ("identity", "relu", "clip")


@dataclass(frozen=True, eq=False, kw_only=True)
class ExpandedDepthwise(Convolution):
    """Its input is that of `expansion`."""

    expansion: Convolution


def fuse_expansions(network: Network, target: Target) -> Network:
    network = fuse_blocks(network, target)
    if lanes(target) != LANES:
        return network
    readers: dict[str, list[Layer]] = defaultdict(list)
    for layer in network.layers:
        for name in layer.inputs:
            readers[name].append(layer)
    fused: dict[str, Layer] = {}
    for first in network.layers:
        match first, readers[first.output]:
            case Convolution() as expansion, [Convolution() as depthwise]:
                # A mean is left to excitation.py.
                is_pooled = any(isinstance(each, Pooling) for each in readers[depthwise.output])
                if _can_fuse(expansion, depthwise) and not is_pooled:
                    both = ExpandedDepthwise(**vars(depthwise), expansion=expansion)
                    fused[depthwise.output] = replace(both, inputs=expansion.inputs)
    layers = tuple(fused.get(layer.output, layer) for layer in network.layers)
    return drop_dead_layers(replace(network, layers=layers)) if fused else network


def _can_fuse(expansion: Convolution, depthwise: Convolution) -> bool:
    window, (channels, _, width) = depthwise.window, expansion.shape
    cells = max(window.pads[1] + width, (depthwise.shape[2] - 1) * window.strides[1] + 3)
    return (
        (expansion.window, expansion.groups) == (Window(), 1)
        and expansion.weights.shape[1] < channels
        and is_depthwise(depthwise)
        and not isinstance(depthwise, ExpandedDepthwise)
        and (window.size, window.dilations) == ((3, 3), (1, 1))
        and all(len(x.inputs) == 1 and x.activation.kind in CLIPS for x in (expansion, depthwise))
        and channels % LANES == 0
        and width >= FEWEST_CELLS
        and cells <= MOST_CELLS
    )


def expansion_launch(layer: ExpandedDepthwise, input_shape: Shape, target: Target) -> Launch:
    (channels, height, _), panel = layer.shape, PANEL_VECTORS * LANES

    def in_order(values: Floats) -> Floats:
        return in_panels(values.reshape(channels, -1).T[np.newaxis], panel)

    constants = {"VECTORS": PANEL_VECTORS, "STRIP": DEPTHWISE_STRIP, "MOST_CELLS": MOST_CELLS}
    program = activating_program(target, layer.activation, "expansion_cpu.cl", **constants)
    arguments: list[Argument] = [Tensor(layer.inputs[0]), Tensor(layer.output)]
    for part in (layer.expansion, layer):
        activation = activation_argument(part.activation)
        arguments += [in_order(part.weights), in_order(part.bias), activation]
    window = window_argument(layer.window, input_shape, layer.shape)
    arguments += [window, by_value(input_shape[0]), by_value(channels)]

    panels = ceil_div(channels, panel)
    for_cores = min(ceil_div(target.compute_units, panels), height // FEWEST_BAND_LINES)
    bands = max(ceil_div(height, MOST_BAND_LINES), for_cores)
    return Launch(
        program,
        "expanded_depthwise",
        tuple(arguments),
        (1, 1, 1),
        lambda images: (panels, bands, images),
    )
