"""Builds a ResNet from PyTorch-style weights and a plan of which weights go where."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gatewright.kernels.network.builder import NetworkBuilder
from gatewright.kernels.network.graph import Activation, Network, Shape, Window

_RELU = Activation("relu")
_EPSILON = 1e-5  # PyTorch's default, which neither timm nor transformers changes for a ResNet.
_STATISTICS = ("weight", "bias", "running_mean", "running_var")


@dataclass(frozen=True)
class Unit:
    """A convolution without bias and its batch normalisation, by the prefixes of their weights."""

    convolution: str
    normalization: str
    size: int
    stride: int = 1


@dataclass(frozen=True)
class Block:
    name: str
    units: tuple[Unit, ...]
    shortcut: Unit
    """Used only if it has weights; otherwise the block's input is added as it is."""


@dataclass(frozen=True)
class Plan:
    stem: Unit
    blocks: tuple[Block, ...]
    classifier: str
    """Without weights for it, the network ends in its pooled features."""


def build_resnet(plan: Plan, weights: Mapping[str, NDArray[Any]], input_shape: Shape) -> Network:
    """Raises ValueError unless the plan needs exactly the weights that there are."""
    return _ResNetBuilder(weights, input_shape).build(plan)


class _ResNetBuilder:
    def __init__(self, weights: Mapping[str, NDArray[Any]], input_shape: Shape) -> None:
        self._unused = {
            name: values for name, values in weights.items() if "num_batches_tracked" not in name
        }
        self._layers = NetworkBuilder("images", input_shape)

    def build(self, plan: Plan) -> Network:
        layers = self._layers
        x = self._relu(self._unit("images", plan.stem), plan.stem.convolution)
        x = layers.pool(x, "max", Window(size=(3, 3), strides=(2, 2), pads=(1, 1, 1, 1)))
        layers.name(x, "max_pool")
        for block in plan.blocks:
            x = self._block(x, block)
        x = layers.pool_globally(x, "mean")
        layers.name(x, "global_pool")
        if f"{plan.classifier}.weight" in self._unused:
            matrix = self._take(f"{plan.classifier}.weight")
            bias = self._take(f"{plan.classifier}.bias")
            x = layers.convolve(x, matrix[..., np.newaxis, np.newaxis], bias, Window())
            layers.name(x, plan.classifier)
        x = layers.reshape(x, layers.shapes[x][:1])
        layers.name(x, "output")
        if self._unused:
            raise ValueError(f"a plain ResNet has no place for the weights {min(self._unused)!r}")
        return layers.finish(x)

    def _block(self, x: str, block: Block) -> str:
        branch = x
        for unit in block.units[:-1]:
            branch = self._relu(self._unit(branch, unit), unit.convolution)
        branch = self._unit(branch, block.units[-1])
        if f"{block.shortcut.convolution}.weight" in self._unused:
            x = self._unit(x, block.shortcut)
            self._layers.name(x, block.shortcut.convolution)
        if self._layers.shapes[x] != self._layers.shapes[branch]:
            raise ValueError(f"the shortcut of {block.name} does not fit the block's output")
        return self._relu(self._layers.combine("add", branch, x), block.name)

    def _relu(self, x: str, name: str) -> str:
        x = self._layers.activate(x, _RELU)
        self._layers.name(x, name)
        return x

    def _unit(self, x: str, unit: Unit) -> str:
        kernel = self._take(f"{unit.convolution}.weight")
        if kernel.shape[2:] != (unit.size, unit.size):
            raise ValueError(f"{unit.convolution} is not a {unit.size} x {unit.size} convolution")
        gain, bias, mean, variance = (
            self._take(f"{unit.normalization}.{name}").astype(np.float64) for name in _STATISTICS
        )
        scale = gain / np.sqrt(variance + _EPSILON)
        pad = unit.size // 2
        window = Window((unit.size, unit.size), (unit.stride, unit.stride), (pad, pad, pad, pad))
        # ResNeXt differs from ResNet only in its groups, which the weights' shape tells.
        groups = self._layers.shapes[x][0] // kernel.shape[1] if unit.size == 3 else 1
        folded = kernel * scale.astype(np.float32).reshape(-1, 1, 1, 1)
        return self._layers.convolve(x, folded, bias - mean * scale, window, groups)

    def _take(self, name: str) -> NDArray[np.float32]:
        if name not in self._unused:
            raise ValueError(f"the weights {name!r} are missing")
        return self._unused.pop(name).astype(np.float32, copy=False)
