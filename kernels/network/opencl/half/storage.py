"""Which tensors of a float16 network are halves, and launches that know it."""

import re
from collections.abc import Set
from dataclasses import replace

from gatewright.kernels.network.graph import (
    LARGEST_HALF,
    Attention,
    BatchedProduct,
    Convolution,
    Gather,
    GroupNorm,
    Layer,
    LocalResponseNorm,
    Network,
    Reduce,
    Resample,
    Reshape,
    Softmax,
    TopK,
    Transpose,
)
from gatewright.kernels.network.opencl.launches import Launch, Scratch, Tensor
from gatewright.kernels.sources import program_text

HALF_BYTES = 2
CHUNK_HALVES = 8
# Their kernels read and write float32 alone.
FLOAT32_LAYERS = BatchedProduct | GroupNorm | LocalResponseNorm | Reduce | Resample | Softmax | TopK
_TENSOR = re.compile(r"(?:READS|WRITES)\((\w+)\)")
_AFTER_VECTORS = '#line 1 "network/opencl/windows.cl"'


def half_tensors(network: Network) -> frozenset[str]:
    """Those that lie on the way to a product. So scores, and all after them, are float32."""
    halves: set[str] = set()
    for layer in reversed(network.layers):
        if isinstance(layer, Convolution | Attention) or layer.output in halves:
            halves.update(layer.inputs)
    halves -= {network.input, network.output, *network.constants}
    for layer in filter(_needs_float32, network.layers):
        halves -= {*layer.inputs, layer.output}
    # These may share their input's bytes.
    views = [{x.output, *x.inputs} for x in network.layers if isinstance(x, Reshape | Transpose)]
    while mixed := [pair for pair in views if pair & halves and pair - halves]:
        halves = halves.difference(*mixed)
    return frozenset(halves)


def typed(launch: Launch, halves: Set[str]) -> Launch:
    """With a program that knows the type of each of its kernel's tensors (see vectors.cl)."""
    are_halves: list[bool] = []
    for argument in launch.arguments:
        are_halves.append(isinstance(argument, Tensor) and argument.name in halves)
        are_halves += [False] * isinstance(argument, Tensor | Scratch)  # its place in the pool
    if not any(are_halves):
        return launch
    listed = launch.program.partition(f"void {launch.kernel}(")[2].partition("{")[0]
    parameters = _TENSOR.sub(r"\1,", listed).split(",")[-len(are_halves) :]
    types = dict.fromkeys(_TENSOR.findall(launch.program), "float")
    types |= {
        x.strip(): "Half" for x, is_half in zip(parameters, are_halves, strict=True) if is_half
    }
    constants = {f"{name}_type": kind for name, kind in types.items()}
    files = ("network/opencl/half/pairs.cl", "network/opencl/half/storage.cl")
    vectors, marker, rest = launch.program.partition(_AFTER_VECTORS)
    parts = [program_text(constants={"HAS_HALVES": 1, **constants}), vectors]
    text = "\n".join([*parts, program_text(*files, constants={}), marker + rest])
    return replace(launch, program=text)


def _needs_float32(layer: Layer) -> bool:
    if isinstance(layer, Gather):
        return not abs(layer.fill) <= LARGEST_HALF
    return isinstance(layer, FLOAT32_LAYERS)
