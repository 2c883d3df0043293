"""A network that stays on a session's devices, to be called like a function."""

import threading
import warnings
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from gatewright.accel.worker.inference_task import InferenceTask, Reply, Work
from gatewright.flows.progress import Monitor
from gatewright.flows.requests import LoadRequest
from gatewright.flows.resources import Resources
from gatewright.flows.stages.inference.dispatch import FIRST_PORTION, Dispatcher
from gatewright.flows.stages.inference.network import prepare_network, read_model
from gatewright.flows.stages.inference.preprocessing import plan_feed, review_traits
from gatewright.storage.errors import InputError
from gatewright.storage.images.answers import Answers
from gatewright.storage.images.arrays import ArraySet, with_first_axis
from gatewright.storage.images.feed import Feed
from gatewright.storage.images.given import GivenPictures, Picture, is_picture_list
from gatewright.storage.images.image_set import ImageSet
from gatewright.storage.images.loader import Feeding


class _PythonWarnings(Monitor):
    def show_warning(self, message: str) -> None:
        warnings.warn(message, stacklevel=1)


class LoadedNetwork:
    """What `Session.load` returns. Any number of threads may call it."""

    def __init__(self, request: LoadRequest, resources: Resources) -> None:
        _ = resources.cluster  # The devices start up while the model loads.
        self._resources, self._decoders = resources, resources.decoders
        self._options, self._monitor = request.preprocessing, _PythonWarnings()
        self._closed = threading.Event()
        resources.callback(self._closed.set)
        whole = read_model(request.model, self._options, resources)
        self._network = prepare_network(
            whole, request.settings, request.class_names, self._monitor, is_kept=True
        )
        self._model, classes = self._network.model, self._network.classes
        if self._options.changes() not in ({}, {"preprocess": "none"}):
            _ = self._picture_feed  # Options that do not fit the model are refused now.
        self.class_names: tuple[str, ...] | None = classes.names if classes else None
        """None if the model names no classes, or the output is not a score for each."""
        self.input_shape: tuple[int, ...] = self._model.network.input_shape
        """Of one tensor."""
        none, reading = self._outputs([]), self._network.reading
        self.output_shape: tuple[int, ...] = reading.first(none).shape[1:]
        """Of one row of the result, or of its first output."""
        self.output_shapes = {name: rows.shape[1:] for name, rows in reading.named(none).items()}
        """Of one row of each output that is computed."""
        with self._network.pool(self._resources.cluster, Feeding(), self._monitor) as pool:
            self.devices = sorted(member.device.description for member in pool.members())
            """Those that computed the last call's result; at first, those of all workers."""
            self._few = max(FIRST_PORTION, pool.call(InferenceTask.batch_size))

    def __repr__(self) -> str:
        place = "closed" if self._closed.is_set() else f"on {', '.join(self.devices)}"
        shapes = f"{self.input_shape} -> {self.output_shape}"
        return f"<LoadedNetwork {self._network}: {shapes}, {place}>"

    def __call__(self, images: Any) -> Any:
        """The outputs, with a row for each image: one image gives an array of one row.

        A network that was loaded with `outputs` gives a dictionary of such arrays, by name.

        `images` is a path or URL, a file's bytes or a Pillow image; a list of those, or of uint8
        pictures of any sizes; or an array, of uint8 pictures or of ready tensors. An unusable image
        raises `InputError`.
        """
        self._require_open()
        try:
            rows = self._outputs([images] if isinstance(images, Picture) else images)
        except Exception:
            self._require_open()  # Another thread may have closed the session meanwhile.
            raise
        reading = self._network.reading
        return reading.named(rows) if reading.by_name else reading.first(rows)

    def _outputs(self, given: Any) -> NDArray[Any]:
        if isinstance(given, Iterator):
            given = list(given)
        elif isinstance(given, np.ndarray) and given.dtype.kind in "OU" and given.ndim == 1:
            given = given.tolist()
        if isinstance(given, list | tuple) and not given:
            return np.empty((0, *self._model.network.output_shape), np.float32)
        if not is_picture_list(given):
            rows = ArraySet.in_memory(with_first_axis(given, self._model))
            feed = plan_feed(self._model, rows, self._options, self._monitor)
            return self._answer(rows, feed.feeding(self._model, rows))
        feed = self._picture_feed
        assert feed.framing is not None
        pictures = GivenPictures(given, feed.framing, self._decoders)
        outputs = self._answer(pictures, Feeding(scaling=feed.scaling(self._model.channels_last)))
        review_traits(pictures.traits, pictures, self._monitor)
        return outputs

    def _answer(self, images: ImageSet, feeding: Feeding) -> NDArray[Any]:
        plan, parts = self._network.plan(feeding, 1, keeps_outputs=True), []
        # A few images are read before the pool is entered, and go to one worker in one call.
        work = Work(plan, 0, images.reader(0)(images.count)) if images.count <= self._few else None
        # Entered for each call, the pool is whole again after a lost worker or an eviction.
        with self._network.pool(self._resources.cluster, feeding, self._monitor) as pool:
            if work is not None:
                reply = cast(Reply, pool.call(InferenceTask.infer, work))
                replies: Iterable[Answers] = [reply.answers]
            else:
                dispatcher = Dispatcher(pool, self._model.network, images, plan, self._monitor)
                replies = dispatcher.answers(first_portion=self._few)
            for answers in replies:
                for row, reason in answers.errors.items():
                    raise images.unusable(row, reason)
                parts.append(answers.outputs)
            self.devices = pool.devices
        return np.concatenate(parts)

    @cached_property
    def _picture_feed(self) -> Feed:
        return plan_feed(self._model, None, self._options, self._monitor)

    def _require_open(self) -> None:
        if self._closed.is_set():
            raise InputError(
                f"The session that loaded {self._model.source} is closed. Call the network inside "
                "the session's `with` block, or load it in a new session."
            ) from None
