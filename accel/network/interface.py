"""What every network engine offers, and the checks on its input that they share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gatewright.kernels.network.graph import Floats, Network
from gatewright.kernels.network.opencl.moves import PixelScaling
from gatewright.storage.errors import InputError, RunError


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

    def run(self, images: NDArray[Any], scaling: PixelScaling | None = None) -> Floats:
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
        batches: Sequence[NDArray[Any]],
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

    def _check_values(self, images: NDArray[Any]) -> None:
        shape = self.network.input_shape
        if images.shape[1:] != shape or images.dtype.kind not in "fiub":
            raise InputError(
                f"The network takes numbers of shape {shape} for each image, "
                f"but the batch holds {images.dtype} of shape {images.shape[1:]}."
            )

    def _check_pixels(self, pixels: NDArray[Any], scaling: PixelScaling) -> None:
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
