"""A worker's parts in quantising a model: measuring its tensors, and running it for comparison."""

from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from gatewright.accel.worker.binding import BoundDevice
from gatewright.accel.worker.inference_task import NOT_FINITE_INPUT, InferenceTask
from gatewright.kernels.network.graph import Floats, Network
from gatewright.kernels.network.quantization.input_range import Moments
from gatewright.kernels.network.quantization.losses import layer_losses
from gatewright.kernels.network.quantization.statistics import Statistics, measure
from gatewright.storage.images.loader import Feeding
from gatewright.storage.images.portions import Errors, Portion, Traits

Found = TypeVar("Found")


class Sample(NamedTuple):
    feeding: Feeding
    images: dict[int, Portion]
    """Single images, by their position in the whole set."""


class Findings(NamedTuple, Generic[Found]):
    found: Found
    """Of the sample's usable images."""
    errors: Errors
    traits: Traits


@dataclass
class Measurements:
    statistics: dict[str, Statistics] = field(default_factory=dict)
    """Of each tensor."""
    moments: list[Moments] = field(default_factory=list)
    """Of each image."""

    def add(self, other: "Measurements") -> None:
        self.moments += other.moments
        for name, seen in other.statistics.items():
            self.statistics[name] = (
                self.statistics[name] + seen if name in self.statistics else seen
            )


class QuantizationTask(InferenceTask):
    decodes_on_device = False

    def __init__(
        self,
        bound: BoundDevice,
        network: Network,
        expected: Feeding,
        memory_bytes: int | None,
        *others: Any,
    ) -> None:
        super().__init__(bound, network, expected, memory_bytes, *others)
        self._memory_bytes = memory_bytes
        self._network = network
        """The engine may have rewritten its own."""

    def measure(self, sample: Sample) -> Findings[Measurements]:
        """Needs the activations kept."""
        network, measured = self._network, Measurements()
        images, errors, traits = self._load(sample)
        for image in images:
            self._engine.run(image[np.newaxis])
            seen = measure(network, self._engine.activation)
            measured.add(Measurements(seen, [Moments.of(image)]))
        return Findings(measured, errors, traits)

    def answer(self, sample: Sample) -> Findings[Floats]:
        images, errors, traits = self._load(sample)
        return Findings(self._engine.run(images), errors, traits)

    def images(self, sample: Sample) -> Floats:
        return self._load(sample).found

    def try_network(self, images: Floats, network: Network) -> Floats:
        """Another network's outputs, without the cost of another task."""
        room = self._bound.free_bytes(self, self._memory_bytes)
        with closing(
            self._bound.accelerator.open_network(network, memory_bytes=room, batch_size=1)
        ) as engine:
            return engine.run(images)

    def weigh_layers(self, sample: Sample, quantized: Network) -> dict[str, float]:
        return layer_losses(self._network, quantized, self._load(sample).found)

    def _load(self, sample: Sample) -> Findings[Floats]:
        scaling, shape = sample.feeding.scaling, self._engine.network.input_shape
        images, errors, traits = [], {}, Traits.NONE
        all_loaded = self._loader.load_all(sample.images.values(), sample.feeding)
        for position, loaded in zip(sample.images, all_loaded, strict=True):
            traits |= loaded.traits
            assert isinstance(loaded.values, np.ndarray)
            values = loaded.values if scaling is None else scaling.apply(loaded.values)
            if loaded.errors or not np.isfinite(values).all():
                errors[position] = next(iter(loaded.errors.values()), NOT_FINITE_INPUT)
            else:
                images.append(values)
        return Findings(np.array(images, np.float32).reshape(-1, *shape), errors, traits)
