"""Images as batches to score: their features are computed as they are needed, and not stored."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from gatewright.flows.display.text import first
from gatewright.flows.progress import Monitor
from gatewright.flows.requests import PredictRequest
from gatewright.flows.resources import Resources
from gatewright.flows.stages.inference.backbone import Backbone, no_recipe, require_as_trained
from gatewright.flows.stages.inference.labelling import find_labels
from gatewright.flows.stages.inference.network import inputs_of
from gatewright.flows.stages.inference.running import answers_of
from gatewright.flows.stages.inference.tally import Tally
from gatewright.flows.stages.sources import image_labels, with_labels
from gatewright.storage.errors import InputError
from gatewright.storage.images.answer_files import identity_columns
from gatewright.storage.images.image_set import Labels
from gatewright.storage.images.sources import open_images
from gatewright.storage.locations import Location
from gatewright.storage.tables.schema import Schema
from gatewright.storage.tables.scoring.batch import UNSEEN_CLASS, Batch, class_labels
from gatewright.storage.tables.spelling import Lookup, Spelling
from gatewright.storage.wording import setting


class ImageRows:
    def __init__(
        self, request: PredictRequest, schema: Schema, resources: Resources, monitor: Monitor
    ) -> None:
        if schema.network_origin is None:
            raise InputError(
                f"The run was trained on stored features of {schema.network}, so it takes "
                "features: `gatewright infer MODEL IMAGES --features --out new.zarr` makes them. "
                f"A run that is trained on images, with {setting('network')}, takes images."
            )
        if request.keep:
            raise InputError(
                f"{setting('keep')} is for tables: images are known by their paths. Leave it out."
            )
        self._resources, self._monitor, options = resources, monitor, request.images
        data, given = with_labels(request.data, image_labels(request.reading, request.labels))
        self._inputs, self._images = inputs_of(data, given), open_images(data, options.image_column)
        if schema.network_preprocessing is None and self._images.names is not None:
            raise no_recipe(self._images)
        self._classes = Lookup(schema.classes, Spelling(".", "keep"))
        self._indices: dict[str, int] = {}
        self._labels = self._true_labels(given)

        _ = resources.cluster  # Local workers start up while the network loads.
        backbone = Backbone.of_run(
            schema, request.network, resources, options.batch_size, options.precision
        )
        decoding = options.model_dump(include={"draft", "bit_depth"}, exclude_none=True)
        preprocessing = backbone.preprocessing.model_copy(update=decoding)
        job = replace(backbone, preprocessing=preprocessing).job(self._images, monitor)
        require_as_trained(job, schema.network_preprocessing)
        monitor.info(f"Network: {job.network}. Preprocessing: {job.feed}.")
        job.shown_labels = self._labels
        self._tally = Tally(job, monitor)

    def files(self) -> list[Location]:
        model = self._tally.job.network.model
        archives = self._images.locations() if self._images.annotations else ()
        return [*self._inputs, *model.files, *archives]

    @property
    def devices(self) -> list[str]:
        return [share.device for share in self._tally.workers]

    def batches(self) -> Generator[Batch, None, None]:
        images, form, why = self._images, self._tally.job.form, ""
        with closing(answers_of(self._tally, self._resources, self._monitor)) as parts:
            for answers in parts:
                errors = answers.error_column()
                if answers.errors and not why:
                    why = f"an unusable image, {images.first_failure(answers.errors)}"
                yield Batch(
                    np.nan_to_num(answers.outputs.reshape(len(answers), -1)),
                    *self._truth(answers.start, answers.stop),
                    dropped=np.array([error is not None for error in errors]),
                    why_dropped=why,
                    image_columns=identity_columns(form, answers),
                    errors=errors,
                )

    def _true_labels(self, given: Any) -> Labels | None:
        """Folders may be years or places, so only labels that were asked for must be classes."""
        labels, source = find_labels(self._images, given)
        distinct = sorted({label for label in labels or () if label is not None})
        self._indices = {name: self._classes.index(name, str(self._images)) for name in distinct}
        if labels is None or set(self._indices.values()) - {UNSEEN_CLASS}:
            return labels
        known = first([repr(label) for label in self._classes.known])
        problem = (
            f"({first(list(map(repr, distinct)))}) are not among the model's classes ({known})"
        )
        if source is not None:
            raise InputError(f"{source}: the labels {problem}. Spell them as in training.")
        if distinct:
            kind = "folders" if self._images.annotations is None else "labels"
            self._monitor.info(f"No metrics: the {kind} of {self._images} {problem}.")
        return None

    def _truth(self, start: int, stop: int) -> tuple[Any, Any]:
        if self._labels is None:
            return None, None
        labels = self._labels[start:stop]
        codes = {name: at for at, name in enumerate({label for label in labels if label})}
        rows = np.array([codes.get(label or "", -1) for label in labels], np.int32)
        return class_labels(list(codes), [self._indices[n] for n in codes], rows, self._classes)
