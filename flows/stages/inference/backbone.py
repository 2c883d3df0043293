"""The network in front of a classifier: chosen for training, and found again for its run."""

import time
from dataclasses import dataclass, replace
from typing import Any, Self

from gatewright.flows.options.images import (
    BackboneOptions,
    InferOptions,
    Precision,
    PreprocessOptions,
)
from gatewright.flows.progress import Monitor
from gatewright.flows.resources import Resources
from gatewright.flows.stages.inference.job import Job
from gatewright.flows.stages.inference.network import PreparedNetwork, prepare_network, read_model
from gatewright.flows.stages.inference.preprocessing import plan_feed, report_left_out
from gatewright.storage.errors import InputError
from gatewright.storage.images.framing import NO_BACKGROUND
from gatewright.storage.images.image_set import ImageSet
from gatewright.storage.locations import Location
from gatewright.storage.models.cache import built_or_loaded
from gatewright.storage.models.model import Model
from gatewright.storage.models.preprocessing import Preprocessing
from gatewright.storage.tables.image_features import preprocessing_differences
from gatewright.storage.tables.schema import NetworkOrigin, Schema
from gatewright.storage.wording import setting


@dataclass(frozen=True)
class Backbone:
    network: PreparedNetwork
    origin: NetworkOrigin
    preprocessing: PreprocessOptions
    """What differs from the recipe of the network's model."""

    @classmethod
    def named(
        cls,
        source: str,
        options: BackboneOptions,
        preprocessing: PreprocessOptions,
        resources: Resources,
        monitor: Monitor,
        *,
        is_kept: bool,
    ) -> Self:
        whole = read_model(source, preprocessing, resources)
        if options.layer is None and whole.output_kind == "unknown":
            raise InputError(
                f"The output of {source} may be class scores or an embedding. Say where the "
                f"features are with {setting('layer')}; `gatewright inspect {source}` lists the "
                f"layers, of which {whole.network.output!r} is the last."
            )
        origin = NetworkOrigin(
            source=source if whole.revision else str(Location(source)),
            revision=whole.revision,
            layer=options.layer,
            size=preprocessing.input_size,
            precision=options.precision,
        )
        cut = _cut(origin, options.batch_size)
        return cls(
            prepare_network(whole, cut, None, monitor, is_kept=is_kept), origin, preprocessing
        )

    @classmethod
    def of_run(
        cls,
        schema: Schema,
        place: str | None,
        resources: Resources | None = None,
        batch_size: int | None = None,
        precision: Precision | None = None,
    ) -> Self:
        """As it was in training, whatever recipe its files state by now. `place` is a new one."""
        origin, is_kept = schema.network_origin, resources is not None and resources.is_lasting
        assert origin is not None
        origin = origin.model_copy(update={"precision": precision or origin.precision})
        source = place or origin.source
        revision = origin.revision if source == origin.source else None
        elsewhere = f"If it has moved, say where it is with {setting('network')}."
        if place is None and revision is None and not Location(source).exists():
            raise InputError(f"The run's network, {source}, is no longer there. {elsewhere}")
        load = resources.models.load if resources is not None and is_kept else built_or_loaded
        whole, preprocessing = _as_recorded(
            load(source, size=origin.size, revision=revision), schema.network_preprocessing
        )
        network = prepare_network(whole, _cut(origin, batch_size), None, Monitor(), is_kept=is_kept)
        if network.model.fingerprint != schema.network_fingerprint:
            raise InputError(
                f"{source} {'has changed, and ' * (place is None)}is not the network that the run "
                f"was trained with: it has other layers or weights. Name that one with "
                f"{setting('network')}, or train again."
            )
        return cls(network, origin, preprocessing)

    def job(self, images: ImageSet, monitor: Monitor) -> Job:
        """That of `infer` for these images' features, without labels."""
        feed = plan_feed(self.network.model, images, self.preprocessing, monitor)
        report_left_out(images, monitor)
        options = _cut(self.origin, self.network.batch_size)
        return Job(self.network, images, options, feed, time.perf_counter())


def require_as_trained(job: Job, trained: dict[str, Any] | None) -> None:
    """Ready tensors are the caller's to prepare."""
    if (here := job.feed.record()) is None:
        return
    if trained is None:
        raise no_recipe(job.images)
    if differences := preprocessing_differences(here, trained):
        raise InputError(
            f"{job.images} cannot be prepared as the training images were: {differences}. "
            "Give the image files themselves."
        )


def no_recipe(images: ImageSet) -> InputError:
    return InputError(
        "The training images were ready tensors, so nothing says how to prepare the pictures "
        f"of {images}. Give tensors like those."
    )


def _cut(origin: NetworkOrigin, batch_size: int | None) -> InferOptions:
    return InferOptions(
        features=origin.layer is None,
        layer=origin.layer,
        precision=origin.precision,
        batch_size=batch_size,
    )


def _as_recorded(model: Model, record: dict[str, Any] | None) -> tuple[Model, PreprocessOptions]:
    if record is None:
        return replace(model, preprocessing=None), PreprocessOptions()
    colours: dict[str, Any] = {
        "background": record["background"] or NO_BACKGROUND,
        "bit_depth": record["bit_depth"],
    }
    if "mean_image" in record:  # PipeCNN prepares pictures in its own way.
        return model, PreprocessOptions(draft=record["draft"], **colours)
    recipe = Preprocessing(**{n: record[n] for n in Preprocessing.model_fields} | colours)
    options = PreprocessOptions(draft=record["draft"])
    return replace(model, preprocessing=recipe, pipecnn=None), options
