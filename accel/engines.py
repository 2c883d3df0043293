"""What the engines of every back end offer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from gatewright.kernels.logistic.exact_sums import Sums, joined_sums
from gatewright.kernels.logistic.folds import chosen_rows, folds_of
from gatewright.kernels.logistic.problem import Problem, Rows
from gatewright.kernels.logistic.sparse_rows import Matrix
from gatewright.kernels.logistic.speculation import MomentumStep
from gatewright.kernels.network.graph import Floats, Network
from gatewright.kernels.network.opencl.moves import PixelScaling
from gatewright.storage.errors import InputError, RunError
from gatewright.storage.images.device_pictures import DevicePictures

FLOAT32_BITS = 24
Floats64 = NDArray[np.float64]
Batch = NDArray[Any] | DevicePictures
Scorer = Callable[[Matrix], Floats64]
"""From rows to their scores."""
DenseScorer = Callable[[NDArray[Any]], Floats64]


class Tiling(NamedTuple):
    """The tiles that a device uses for a problem. They decide the last bits of its sums."""

    family: str
    name: str
    is_default: bool


class GradientEngine(Protocol):
    """Holds rows on one device. The sums of a shard never depend on what else is loaded."""

    problem: Problem
    gives_loss: bool
    """False if the sums hold the gradient alone."""
    row_bits: int = FLOAT32_BITS
    """The precision of the values that it holds. With less, the host checks where a fit ends."""
    tiling: Tiling | None = None
    """None where there are no tiles to choose."""
    remark: str | None = None
    """What the user should know of how it takes these rows."""
    scales_rows: bool = False
    """Whether `load` takes `UnscaledRows` as values."""
    head_start: float = 0.0
    """The seconds for which its last pass had been running when it was asked for."""
    configuration: str
    """Names the kernel and its tiles. Equal configurations give equal bits."""

    def resident_bytes(self, rows: int, nonzeros: int = 0) -> int:
        """The device memory that a shard takes. `nonzeros` are those of its sparse part."""

    def model_bytes(self, budget: float) -> int:
        """The device memory that a sparse model takes beside the shards. From now on, it keeps
        spare copies of the model within half of `budget`."""
        return 0

    def load(self, row_counts: Sequence[int], shards: Iterable[Rows]) -> list[Any]:
        """Copy shards to the device, one at a time. They stay until the handles are dropped."""

    def sums(self, handles: Sequence[Any], parameters: Floats64) -> Sums:
        """The exact sums of loss and gradient over the rows behind `handles`."""

    def speculative_sums(
        self, step: MomentumStep, handles: Sequence[Any], parameters: Floats64
    ) -> Sums:
        """The same, from an engine that may also start the pass which this step would lead to."""
        return self.sums(handles, parameters)

    def curvature_sums(self, handles: Sequence[Any], parameters: Floats64) -> Sums:
        """The curvature of `problem.single`, in place of the gradient. Its loss means nothing."""
        raise TypeError("Only the engine of a sparse problem sums the curvature.")


class FoldEngine(GradientEngine, Protocol):
    """For a problem with folds. Its rows' labels carry their folds."""

    caps_losses: bool
    """False if a held-out row's loss can pass `folds.LARGEST_LOSS`."""

    def single_sums(self, handles: Sequence[Any], parameters: Floats64) -> Sums:
        """Those of `problem.single`: one model, on all the rows behind the same handles."""


class ModelsInTurn(FoldEngine):
    """For a device that cannot share a pass, or weigh rows. It holds each shard as one part for
    each fold, and a model takes all the parts but one."""

    caps_losses = False

    def __init__(self, problem: Problem, engine: GradientEngine) -> None:
        self.problem, self._engine = problem, engine
        self.gives_loss, self.tiling = engine.gives_loss, engine.tiling
        self.configuration, self.row_bits = engine.configuration, engine.row_bits
        self.remark = engine.remark

    def resident_bytes(self, rows: int, nonzeros: int = 0) -> int:
        padding = self.problem.folds * self._engine.resident_bytes(1)
        return self._engine.resident_bytes(rows, nonzeros) + padding

    def load(self, row_counts: Sequence[int], shards: Iterable[Rows]) -> list[tuple[int, Any]]:
        handles = []
        for shard in shards:
            folds = folds_of(shard.labels)
            for fold in np.unique(folds).tolist():
                part = chosen_rows(shard, folds == fold)
                handles += [(fold, own) for own in self._engine.load([len(part.labels)], [part])]
        return handles

    def sums(self, handles: Sequence[tuple[int, Any]], parameters: Floats64) -> Sums:
        taken, held_out = [], []
        for model, own in enumerate(np.split(parameters, self.problem.models)):
            left = model % self.problem.folds
            taken.append(self._engine.sums([part for fold, part in handles if fold != left], own))
            held_out.append(
                self._engine.sums([part for fold, part in handles if fold == left], own)
            )
        return joined_sums(taken, held_out)

    def single_sums(self, handles: Sequence[tuple[int, Any]], parameters: Floats64) -> Sums:
        return self._engine.sums([part for _, part in handles], parameters)

    def curvature_sums(self, handles: Sequence[tuple[int, Any]], parameters: Floats64) -> Sums:
        return self._engine.curvature_sums([part for _, part in handles], parameters)


class WalshEngine(Protocol):
    """Takes contiguous float32 arrays whose last axis has a power-of-two length."""

    def transform(self, values: Floats) -> Floats: ...

    def convolve(self, values: Floats, kernel: Floats) -> Floats: ...


class Limits(NamedTuple):
    memory_bytes: int
    """For a network's weights and activations together."""
    batch_size: int | None = None
    """By default, what suits the device."""
    keep_activations: bool = False


class NetworkEngine(ABC):
    """A network that is ready to run on one device, for one thread at a time.

    An image's output depends on that image alone: not on its neighbours, its place in a batch or
    the batch size.
    """

    def __init__(self, network: Network, batch_size: int, keep_activations: bool) -> None:
        self.network = network
        self.batch_size = batch_size
        self._keeps_activations = keep_activations
        self._last_count = 0
        self._is_closed = False

    def run(self, images: Batch, scaling: PixelScaling | None = None) -> Floats:
        """The output for any number of images, which go to the device `batch_size` at a time.

        They are values of the network's input shape or, with `scaling`, bytes of shape
        (images, height, width, channels).
        """
        self._require_open()
        if scaling is None:
            self._check_values(images)
        else:
            self._check_pixels(images, scaling)
        outputs = np.empty((len(images), *self.network.output_shape), np.float32)
        parts = [slice(at, at + self.batch_size) for at in range(0, len(images), self.batch_size)]
        self._last_count = 0
        if parts:
            batches = [images[part] for part in parts]
            self._run_batches(batches, scaling, [outputs[part] for part in parts])
            self._last_count = len(batches[-1])
        return outputs

    def activation(self, name: str) -> NDArray[Any]:
        """A tensor's values for the last batch that ran: float32, or uint8 if it is encoded."""
        self._require_open()
        if not self._keeps_activations:
            raise InputError("Activations were not kept. Open the network with keep_activations.")
        if name not in self.network.shapes or name in self.network.constants:
            raise InputError(f"The network has no activation '{name}'. `inspect` lists its layers.")
        if not self._last_count:
            raise RunError(f"There is no activation '{name}' yet. Run a batch first.")
        return self._read_activation(name, self._last_count)

    def close(self) -> None:
        """Give the device's memory back."""
        if not self._is_closed:
            self._is_closed = True
            self._release()

    @abstractmethod
    def _run_batches(
        self,
        batches: Sequence[Batch],
        scaling: PixelScaling | None,
        outputs: Sequence[Floats],
    ) -> None:
        """Fill each of `outputs` from its batch."""

    @abstractmethod
    def _read_activation(self, name: str, count: int) -> NDArray[Any]: ...

    @abstractmethod
    def _release(self) -> None: ...

    def _require_open(self) -> None:
        if self._is_closed:
            raise RunError("The network has been closed. Open it again to use it.")

    def _check_values(self, images: Batch) -> None:
        shape = self.network.input_shape
        if images.shape[1:] != shape or images.dtype.kind not in "fiub":
            raise InputError(
                f"The network takes numbers of shape {shape} for each image, "
                f"but the batch holds {images.dtype} of shape {images.shape[1:]}."
            )

    def _check_pixels(self, pixels: Batch, scaling: PixelScaling) -> None:
        if pixels.dtype != np.uint8 or pixels.ndim != 4:
            raise InputError(
                "Pixels must be uint8 of shape (images, height, width, channels), "
                f"not {pixels.dtype} of shape {pixels.shape}."
            )
        _, height, width, channels = pixels.shape
        is_order = sorted(scaling.order) == list(range(channels))
        if not is_order or not len(scaling.scale) == len(scaling.offset) == channels:
            raise InputError(
                f"The pixels have {channels} channels, so each needs one scale, one offset and one "
                f"place in the order, but the scaling is {scaling}."
            )
        given = (height, width, channels) if scaling.channels_last else (channels, height, width)
        shape = self.network.input_shape
        is_flat = len(shape) != 3 and math.prod(shape) == math.prod(given)
        if given != shape and not is_flat:
            raise InputError(f"The network takes images of shape {shape}, not {given}.")


class HostFedEngine(NetworkEngine):
    """One whose pixels are scaled, and whose activations are kept, on the host."""

    _activations: dict[str, NDArray[Any]]

    @abstractmethod
    def _run(self, images: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """The output by its name and, if activations are kept, every other tensor."""

    def _run_batches(
        self,
        batches: Sequence[Batch],
        scaling: PixelScaling | None,
        outputs: Sequence[Floats],
    ) -> None:
        for batch, output in zip(batches, outputs, strict=True):
            assert not isinstance(batch, DevicePictures)
            values = batch if scaling is None else scaling.apply(batch)
            values = values.reshape(len(batch), *self.network.input_shape)
            tensors = self._run(values.copy() if self._keeps_activations else values)
            output[...] = tensors[self.network.output]
            self._activations = tensors if self._keeps_activations else {}

    def _read_activation(self, name: str, count: int) -> NDArray[Any]:
        return self._activations[name].copy()

    def _release(self) -> None:
        self._activations = {}
