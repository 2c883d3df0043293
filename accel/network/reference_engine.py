"""Runs a network in NumPy, for machines with no OpenCL device."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from gatewright.accel.network.interface import NetworkEngine
from gatewright.kernels.network.graph import Floats, Network
from gatewright.kernels.network.memory import batch_size_for, plan_memory
from gatewright.kernels.network.opencl.moves import PixelScaling
from gatewright.kernels.network.reference import run_network, trace_network

LARGEST_BATCH = 16
# Each layer is worked out in float64, with a temporary or two.
WORKING_COPIES = 6


class ReferenceEngine(NetworkEngine):
    def __init__(
        self, network: Network, memory_bytes: int, batch_size: int | None, keep_activations: bool
    ) -> None:
        if batch_size is None:
            per_image = WORKING_COPIES * plan_memory(network, keep_all=keep_activations).pool_bytes
            batch_size = batch_size_for(memory_bytes, per_image, limit=LARGEST_BATCH)
        super().__init__(network, batch_size, keep_activations)
        self._activations: dict[str, Floats] = {}

    def _run_batches(
        self,
        batches: Sequence[NDArray[Any]],
        scaling: PixelScaling | None,
        outputs: Sequence[Floats],
    ) -> None:
        network = self.network
        for batch, output in zip(batches, outputs, strict=True):
            values = batch if scaling is None else scaling.apply(batch)
            values = values.reshape(len(batch), *network.input_shape)
            if self._keeps_activations:
                self._activations = trace_network(network, values.copy())
                output[...] = self._activations[network.output]
            else:
                output[...] = run_network(network, values)

    def _read_activation(self, name: str, count: int) -> Floats:
        return self._activations[name].copy()

    def _release(self) -> None:
        self._activations = {}
