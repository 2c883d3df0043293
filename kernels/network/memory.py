"""Places a network's activations in one pool, so that tensors alive together never overlap."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from gatewright.kernels.network.graph import Network

FLOAT_BYTES = 4


@dataclass(frozen=True)
class MemoryPlan:
    offsets: dict[str, int]
    """Where the input and each layer's output start. Constants are not in the pool."""
    scratch_offsets: dict[str, int]
    """Where each layer's workspace starts, by the layer's name."""
    pool_bytes: int


@dataclass
class _Block:
    """Bytes that are in use from one step to another, both included."""

    size: int
    first: int
    last: int
    offset: int = 0


def float_sizes(network: Network) -> dict[str, int]:
    """The bytes of each activation for one image, stored densely as float32."""
    return {
        name: FLOAT_BYTES * math.prod(shape)
        for name, shape in network.shapes.items()
        if name not in network.constants
    }


def tensor_sizes(network: Network) -> dict[str, int]:
    """The bytes of each activation for one image, stored densely in its own type."""
    narrower = dict.fromkeys(network.encodings, FLOAT_BYTES) | dict.fromkeys(network.halves, 2)
    return {name: size // narrower.get(name, 1) for name, size in float_sizes(network).items()}


def plan_memory(
    network: Network,
    sizes: Mapping[str, int] | None = None,
    *,
    alignment: int = 1,
    keep_all: bool = False,
    aliases: Mapping[str, str] | None = None,
    scratch: Mapping[str, int] | None = None,
) -> MemoryPlan:
    """Plans for layers that run one after another; a layer's output never overlaps its inputs.

    `sizes` are the bytes of each activation as the engine stores it. `aliases` maps a tensor to an
    earlier one whose bytes it shares. `scratch` is the workspace that a layer needs while it runs.
    With `keep_all`, every activation survives to the end; otherwise only the output does.
    """
    sizes = tensor_sizes(network) if sizes is None else sizes
    aliases, scratch = aliases or {}, scratch or {}
    end = len(network.layers)
    tensors = {network.input: _Block(sizes[network.input], 0, 0)}
    workspaces = {}
    for step, layer in enumerate(network.layers):
        if layer.output in aliases:
            shared = tensors[layer.output] = tensors[aliases[layer.output]]
            shared.size = max(shared.size, sizes.get(layer.output, 0))
        else:
            tensors[layer.output] = _Block(sizes[layer.output], step, step)
        for name in (*layer.inputs, layer.output):
            if name not in network.constants:
                tensors[name].last = step
        if layer.output in scratch:
            workspaces[layer.output] = _Block(scratch[layer.output], step, step)
    for name in tensors if keep_all else [network.output]:
        tensors[name].last = end

    blocks = [block for name, block in tensors.items() if name not in aliases]
    blocks += workspaces.values()
    for block in blocks:
        block.size = -(-block.size // max(1, alignment)) * max(1, alignment)
    _place(blocks)
    return MemoryPlan(
        offsets={name: block.offset for name, block in tensors.items()},
        scratch_offsets={name: block.offset for name, block in workspaces.items()},
        pool_bytes=max(block.offset + block.size for block in blocks),
    )


def _place(blocks: list[_Block]) -> None:
    """Largest first, each in the lowest gap that is free for as long as it lives."""
    placed: list[_Block] = []
    for block in sorted(blocks, key=lambda block: -block.size):
        rivals = [
            other for other in placed if other.first <= block.last and block.first <= other.last
        ]
        for rival in sorted(rivals, key=lambda rival: rival.offset):
            if block.offset + block.size <= rival.offset:
                break
            block.offset = max(block.offset, rival.offset + rival.size)
        placed.append(block)


def batch_size_for(
    budget_bytes: int, bytes_per_image: int, *, fixed_bytes: int = 0, limit: int
) -> int:
    """The most images, up to `limit`, that fit beside `fixed_bytes`; 1 even if none does."""
    return max(1, min(limit, (budget_bytes - fixed_bytes) // max(1, bytes_per_image)))
