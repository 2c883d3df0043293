"""A network on a worker's device. It decodes portions of images ahead, and answers them."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

import numpy as np

from gatewright.accel.backend import Ability
from gatewright.accel.threads import Result, in_thread
from gatewright.accel.worker.binding import BoundDevice
from gatewright.kernels.network.graph import Floats, Network
from gatewright.kernels.network.head import OutputKind
from gatewright.kernels.network.memory import plan_memory
from gatewright.kernels.network.quantization.input_range import InputRange, sampled_places
from gatewright.kernels.network.ranking import likeliest
from gatewright.storage.images.answers import NO_CLASS, Answers
from gatewright.storage.images.device_pictures import DevicePictures, JpegDecoder
from gatewright.storage.images.loader import Feeding, Loaded, Loader
from gatewright.storage.images.portions import Errors, Portion, Traits, Undecoded
from gatewright.storage.locations import Location

NOT_FINITE = "the model's output for it is not finite"
NOT_FINITE_INPUT = "it holds values that are infinite or NaN"
OUT_OF_RANGE = "its values are far outside the range that the 8-bit model was calibrated for"
# What a device that decodes JPEG files needs for the work, and with the pictures that then wait.
JPEG_WORK_BYTES = 512 << 20
JPEG_BYTES = 3 * JPEG_WORK_BYTES


@dataclass(frozen=True)
class InferencePlan:
    """What one job asks of the network. It comes with each portion, as the task outlives jobs."""

    feeding: Feeding
    output_kind: OutputKind
    input_range: InputRange | None
    classes: int | None
    """Any outputs beyond these are padding."""
    top_k: int
    """0 for features."""
    keeps_outputs: bool


@dataclass(frozen=True)
class Work:
    plan: InferencePlan
    start: int
    portion: Portion


@dataclass(frozen=True)
class Reply:
    answers: Answers
    batch_size: int
    device_seconds: float
    decode_seconds: float
    traits: Traits


class InferenceTask:
    """It is sent the weights, so a worker never opens the model's file."""

    decodes_on_device = True

    def __init__(
        self,
        bound: BoundDevice,
        network: Network,
        expected: Feeding,
        memory_bytes: int | None,
        batch_size: int | None = None,
        keep_activations: bool = False,
    ) -> None:
        self._loader, self._bound = Loader(bound.cores), bound
        self._jpeg: Future[JpegDecoder | None] | None = None
        self._opening = threading.Lock()
        self._decoding: set[Future[Any]] = set()
        weights = sum(layer.weights.nbytes for layer in network.layers if hasattr(layer, "weights"))
        image_bytes = plan_memory(network).pool_bytes
        free = bound.free_bytes(self, memory_bytes)
        has_room = free >= 2 * (weights + (batch_size or 1) * image_bytes + JPEG_BYTES)
        decodes = self.decodes_on_device and Ability.JPEG in bound.device.abilities and has_room
        self._jpeg_bytes = JPEG_BYTES if decodes else 0
        self._network_bytes = weights
        try:
            self._hold(with_decoder=expected.suits_jpeg_decoder)
            # These start up while the kernels compile.
            self._loader.start_decoders(expected)
            self._jpeg_decoder(expected)
            self._engine = bound.accelerator.open_network(
                network,
                memory_bytes=free - self._jpeg_bytes,
                batch_size=batch_size,
                keep_activations=keep_activations,
            )
        except BaseException:
            self._stop_decoding()
            raise
        self._network_bytes += self._engine.batch_size * image_bytes
        self._hold(with_decoder=expected.suits_jpeg_decoder)

    def batch_size(self) -> int:
        return self._engine.batch_size

    def unseen_file(self, feeding: Feeding) -> Location | None:
        return feeding.unseen_file()

    def before_infer(self, work: Work) -> "Future[tuple[Any, ...]]":
        feeding = work.plan.feeding
        opening = self._jpeg_decoder(feeding) if isinstance(work.portion, Undecoded) else None
        decoder = opening.result() if opening else None
        start = self._loader.in_background if decoder is None else self._beside_network
        return start(lambda: (work, self._loader.load(work.portion, feeding, decoder)))

    def infer(self, work: Work, loaded: Loaded) -> "Future[Reply]":
        if isinstance(loaded.values, DevicePictures):  # A later job may have opened the decoder.
            self._hold(with_decoder=True)
        began = time.perf_counter()
        outputs = self._engine.run(loaded.values, work.plan.feeding.scaling)
        seconds = time.perf_counter() - began

        def reply() -> Reply:
            answers = _answers(outputs, work, _unusable_inputs(loaded, work.plan))
            return Reply(answers, self._engine.batch_size, seconds, loaded.seconds, loaded.traits)

        return in_thread(reply)  # The device goes on with the next portion.

    def close(self) -> None:
        self._stop_decoding()
        self._engine.close()

    def _stop_decoding(self) -> None:
        self._loader.close()
        wait(self._decoding.copy())
        self._jpeg = None

    def _beside_network(self, work: Callable[[], Result]) -> "Future[Result]":
        """The device may hang, and the process's exit would wait for the loader's threads."""
        self._decoding.add(future := in_thread(work))
        future.add_done_callback(self._decoding.discard)
        return future

    def _hold(self, *, with_decoder: bool) -> None:
        self._bound.hold(self, self._network_bytes + with_decoder * self._jpeg_bytes)

    def _jpeg_decoder(self, feeding: Feeding) -> "Future[JpegDecoder | None] | None":
        if not (self._jpeg_bytes and feeding.suits_jpeg_decoder):
            return None
        with self._opening:
            self._jpeg = self._jpeg or self._beside_network(
                lambda: self._bound.accelerator.open_jpeg_decoder(JPEG_WORK_BYTES)
            )
        return self._jpeg


def _unusable_inputs(loaded: Loaded, plan: InferencePlan) -> Errors:
    """Rounding to bytes turns any input into a plausible one, so the output would not show them."""
    errors, values = loaded.errors, loaded.values
    if plan.input_range is None:
        return errors
    if isinstance(values, DevicePictures):
        values = values.pick(sampled_places(math.prod(values.shape[1:3])))
    if values.dtype.kind == "f":
        is_finite = np.isfinite(values).reshape(len(values), -1).all(axis=1)
        errors = dict.fromkeys(np.flatnonzero(~is_finite).tolist(), NOT_FINITE_INPUT) | errors
    with np.errstate(all="ignore"):
        is_outside = plan.input_range.is_far_outside(values, plan.feeding.scaling)
    return dict.fromkeys(np.flatnonzero(is_outside).tolist(), OUT_OF_RANGE) | errors


def _answers(outputs: Floats, work: Work, errors: Errors) -> Answers:
    plan, rows = work.plan, outputs.reshape(len(outputs), -1)
    # The logarithm of a probability may be minus infinity.
    may_be_logs = plan.top_k or plan.output_kind == "values"
    is_finite = np.isfinite(rows.max(axis=1)) if may_be_logs else np.isfinite(rows).all(axis=1)
    errors = dict.fromkeys(np.flatnonzero(~is_finite).tolist(), NOT_FINITE) | errors
    failed = list(errors)
    rows[failed] = 0
    classes, probabilities = likeliest(rows[:, : plan.classes], plan.output_kind, plan.top_k)
    classes[failed], probabilities[failed], rows[failed] = NO_CLASS, math.nan, math.nan
    kept = rows.reshape(outputs.shape) if plan.keeps_outputs else rows[:, :0].copy()
    by_row = {work.start + row: errors[row] for row in sorted(errors)}
    out_of_range = sum(reason is OUT_OF_RANGE for reason in errors.values())
    return Answers(work.start, kept, classes, probabilities, by_row, out_of_range)
