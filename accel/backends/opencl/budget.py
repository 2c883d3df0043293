"""What a network needs of a device's memory, and how many images a batch can then hold."""

from dataclasses import dataclass

from gatewright.accel.backends.opencl.runtime import Runtime
from gatewright.accel.engines import Limits
from gatewright.kernels.network.graph import Network
from gatewright.kernels.network.memory import MemoryPlan, batch_size_for, plan_memory, tensor_sizes
from gatewright.kernels.network.opencl import layers
from gatewright.kernels.network.opencl.half.storage import HALF_BYTES
from gatewright.kernels.network.opencl.launches import ALIGNMENT, FLOAT_BYTES
from gatewright.kernels.network.opencl.tiles import efficient_batch_size
from gatewright.storage.errors import InputError

# Kernels count floats, or bytes, in 32-bit integers.
LARGEST_POOL_VALUES = 2**31 - 2**24
# The second dimension of a launch on NVIDIA's devices.
LARGEST_BATCH = 65535
# One batch arrives while the one before it is computed.
INPUT_BUFFERS = 2


@dataclass(frozen=True)
class Budget:
    plan: MemoryPlan
    """For one image. A batch's plan is this one times the batch size."""
    sizes: dict[str, int]
    aliases: dict[str, str]
    batch_size: int


def plan_budget(network: Network, runtime: Runtime, limits: Limits) -> Budget:
    memory_bytes, batch_size, keep_all = limits
    target, sizes = runtime.target, tensor_sizes(network)
    aliases = {
        layer.output: layer.inputs[0] for layer in network.layers if layers.is_free(layer, network)
    }
    scratch = {
        layer.output: size
        for layer in network.layers
        if (size := layers.scratch_bytes(layer, network, target))
    }
    plan = plan_memory(
        network, sizes, alignment=ALIGNMENT, keep_all=keep_all, aliases=aliases, scratch=scratch
    )
    weights = sum(layers.weight_bytes(layer, network, target) for layer in network.layers)
    per_image = plan.pool_bytes + INPUT_BUFFERS * sizes[network.input]
    value_bytes = 1 if network.encodings else HALF_BYTES if network.halves else FLOAT_BYTES
    largest_pool = min(runtime.max_buffer_bytes, value_bytes * LARGEST_POOL_VALUES)

    if weights + per_image > memory_bytes:
        raise InputError(
            f"The network needs {_megabytes(weights + per_image)} for one image, but has "
            f"{_megabytes(memory_bytes)} on {runtime.device}. Use fewer workers or another device."
        )
    if plan.pool_bytes > largest_pool:
        raise InputError(
            f"One image's activations take {_megabytes(plan.pool_bytes)}, but a buffer on "
            f"{runtime.device} holds {_megabytes(largest_pool)}. Use smaller images."
        )
    limit = min(largest_pool // plan.pool_bytes, LARGEST_BATCH)
    most = batch_size_for(memory_bytes, per_image, fixed_bytes=weights, limit=limit)
    if batch_size is None:
        # A device is kept busy by the number of values, whatever their width.
        as_floats = (size * FLOAT_BYTES // value_bytes for size in (plan.pool_bytes, weights))
        batch_size = min(most, efficient_batch_size(target, *as_floats, value_bytes=value_bytes))
    elif batch_size > most:
        raise InputError(
            f"A batch of {batch_size:,} images does not fit on {runtime.device}. "
            f"Use a batch size of {most:,} or less, or leave it out."
        )
    return Budget(plan, sizes, aliases, batch_size)


def _megabytes(size_bytes: int) -> str:
    return f"{size_bytes / 1e6:,.1f} MB"
