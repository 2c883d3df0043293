"""Opens a network on whichever kind of device a worker has."""

from gatewright.accel.devices import Device
from gatewright.accel.fpga.network_opening import open_fpga_network
from gatewright.accel.network.interface import NetworkEngine
from gatewright.accel.network.opencl_engine import OpenCLEngine
from gatewright.accel.network.reference_engine import ReferenceEngine
from gatewright.accel.opencl import Runtime
from gatewright.kernels.network.graph import Network
from gatewright.kernels.network.opencl.moves import PixelScaling
from gatewright.storage.errors import InputError

__all__ = ["NetworkEngine", "PixelScaling", "open_network"]


def open_network(
    network: Network,
    device: Device,
    runtime: Runtime | None,
    *,
    memory_bytes: int,
    batch_size: int | None = None,
    keep_activations: bool = False,
    cores: int = 1,
) -> NetworkEngine:
    """Compile the network's kernels and put its weights on the device.

    `runtime` is the opened device, or None to open it here. Weights and activations together stay
    within `memory_bytes`. `cores` is how many a simulated card may keep busy.
    """
    if batch_size is not None and batch_size < 1:
        raise InputError(f"The batch size must be at least 1, not {batch_size}.")
    if device.is_fpga:
        return open_fpga_network(network, device, memory_bytes, batch_size, keep_activations, cores)
    if device.kind == "reference":
        return ReferenceEngine(network, memory_bytes, batch_size, keep_activations)
    runtime = runtime or Runtime(device)
    return OpenCLEngine(network, runtime, memory_bytes, batch_size, keep_activations)
