"""The tiles among which tuning chooses for a layer."""

from gatewright.kernels.network.graph import (
    ByteConvolution,
    Convolution,
    Layer,
    Network,
    is_depthwise,
)
from gatewright.kernels.network.opencl import tiles as float_tiles
from gatewright.kernels.network.opencl.half.tiles import half_tiles
from gatewright.kernels.network.opencl.integer import tiles as byte_tiles
from gatewright.kernels.network.opencl.integer.blocks import ByteBlock
from gatewright.kernels.network.opencl.integer.winograd import uses_winograd
from gatewright.kernels.network.opencl.warp_tiles import uses_tensor_cores, warp_tiles
from gatewright.kernels.target import Target


def tile_choices(layer: Layer, network: Network, target: Target) -> list[str]:
    """Values for `Target.tuned_tile`. Only matrix products have any."""
    if not isinstance(layer, Convolution | ByteConvolution) or is_depthwise(layer):
        return []
    if network.precision == "float16":
        return [str(tile) for tile in half_tiles(target)]
    if isinstance(layer, Convolution) and uses_tensor_cores(layer, target):
        return [str(tile) for tile in warp_tiles(target)]
    if isinstance(layer, ByteConvolution) and (
        isinstance(layer, ByteBlock) or uses_winograd(layer, target)
    ):
        return []
    rules = float_tiles if isinstance(layer, Convolution) else byte_tiles
    return [str(tile) for tile in (rules.gpu_tiles if target.is_gpu else rules.cpu_tiles)(target)]


def layer_shape(layer: Layer, network: Network, batch_size: int) -> str:
    """All that the choice depends on. Layers of one shape share a tile, in any network."""
    if not isinstance(layer, Convolution | ByteConvolution):
        return ""
    sizes = (network.shapes[layer.inputs[0]], layer.weights.shape, layer.shape)
    source, weights, result = ("x".join(map(str, size)) for size in sizes)
    kind = network.precision if isinstance(layer, Convolution) else layer.weights.dtype
    return f"{batch_size} x {source} * {weights} {kind} -> {result}"
