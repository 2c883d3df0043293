"""Everything about an inference run that is settled before any image is read."""

import math
import time
from dataclasses import dataclass
from typing import Any

from gatewright.accel.worker.inference_task import InferencePlan
from gatewright.flows.options.images import ALL_OUTPUTS, NO_LABELS, InferOptions
from gatewright.flows.progress import Monitor
from gatewright.flows.requests import InferRequest
from gatewright.flows.resources import Resources
from gatewright.flows.stages.inference import labelling
from gatewright.flows.stages.inference.network import PreparedNetwork, prepare_network, read_model
from gatewright.flows.stages.inference.preprocessing import announced_feed
from gatewright.kernels.network.head import is_flat
from gatewright.storage.errors import InputError
from gatewright.storage.images import pipecnn_files
from gatewright.storage.images.answer_files import AnswerForm
from gatewright.storage.images.feed import Feed
from gatewright.storage.images.framing import size_text
from gatewright.storage.images.image_set import ImageSet, Labels, digest
from gatewright.storage.images.runs import RunSettings
from gatewright.storage.images.sources import open_images
from gatewright.storage.locations import Location
from gatewright.storage.models.loading import is_pipecnn_folder
from gatewright.storage.models.model import Model
from gatewright.storage.wording import setting

# A table with more columns than a spreadsheet has is of no use to anyone.
MAX_TABLE_COLUMNS = 16_000
TABLE_ENDINGS = (".csv", ".parquet")


@dataclass
class Job:
    network: PreparedNetwork
    images: ImageSet
    options: InferOptions
    feed: Feed
    began: float
    keeps_outputs: bool = True
    truth: labelling.Truth | None = None
    labels: Labels | None = None
    """To train on the features with."""
    shown_labels: Labels | None = None
    """For the output's column."""
    expectation: pipecnn_files.Expectation | None = None

    @property
    def top_k(self) -> int:
        return min(self.options.top_k, self.network.classes.count) if self.network.classes else 0

    def plan(self) -> InferencePlan:
        feeding = self.feed.feeding(self.network.model, self.images)
        top_k = max(self.top_k, labelling.TOP)
        return self.network.plan(feeding, top_k, keeps_outputs=self.keeps_outputs)

    @property
    def form(self) -> AnswerForm:
        network = self.network
        return AnswerForm(
            self.images,
            network.classes,
            self.top_k,
            self.shown_labels,
            self.labels is not None,
            network.reading,
        )

    def settings(self) -> RunSettings:
        images, model, classes = self.images, self.network.model, self.network.classes
        reading = self.network.reading
        return RunSettings(
            features=self.options.features,
            layer=self.options.layer,
            outputs=[o.name for o in reading.outputs] if reading.by_name else None,
            model=model.fingerprint,
            precision=self.network.precision,
            images=images.count,
            image_names=digest(images.names or ()),
            image_content=images.fingerprint(),
            top_k=self.top_k,
            multi_label=model.output_kind == "multi_label_logits" or None,
            class_names=digest((classes and classes.names) or ()),
            labels=digest(self.shown_labels or (() if self.truth is None else self.truth.tolist())),
            expect=digest([self.expectation.values.tobytes()]) if self.expectation else None,
            **(self.feed.record() or {}),
        )

    def provenance(self, failed: int) -> dict[str, Any]:
        """What a zarr output says of its origin."""
        return {
            "model": self.network.model.source,
            "model_fingerprint": self.network.model.fingerprint,
            "precision": self.network.precision,
            "layer": self.options.layer or "features",
            "source": str(self.images),
            "preprocessing": self.feed.record(),
            "images": self.images.count,
            "failed": failed,
        }


def prepare_job(request: InferRequest, resources: Resources, monitor: Monitor) -> Job:
    began, options = time.perf_counter(), request.settings
    whole, images = _open(request, resources)
    ending = None if request.out is None else Location(request.out).suffix
    labels = options.labels if request.labels is None else request.labels
    if options.classifies and options.class_names is None and request.class_names is None:
        outputs = _usual_outputs(whole, ending, monitor)
        options = options.model_copy(update={"outputs": outputs})
    if options.classifies and ending == ".zarr":
        raise InputError(
            f"{request.out} would be a dataset of features. Add {setting('features', True)}, or "
            f"write a .csv. For the model's own output, pass {setting('outputs', ALL_OUTPUTS)}."
        )
    network = prepare_network(
        whole, options, request.class_names, monitor, is_kept=resources.is_lasting
    )
    model = network.model
    feed = announced_feed(model, images, request.preprocessing, monitor)
    job = Job(network, images, options, feed, began)
    if options.expect is not None:
        job.expectation = pipecnn_files.Expectation.read(
            Location(options.expect), model, images.count
        )
    is_table = ending in TABLE_ENDINGS
    if images.annotations is not None or (options.outputs and labels is not None):
        job.shown_labels = labelling.find_labels(images, labels)[0]
    if network.classes is not None:
        job.truth = labelling.true_classes(images, labels, network.classes, monitor)
        job.keeps_outputs = not is_table or job.expectation is not None
        return job
    if options.outputs:
        _review_names(job.form, ending, monitor)
        is_table = ending == ".csv"
    elif options.classifies:
        _review_output(model, is_table, labels is not None and options.labels != NO_LABELS, monitor)
    elif ending != ".npy":
        job.labels = labelling.training_labels(images, labels, monitor)
        job.shown_labels = job.shown_labels or job.labels
    if is_table and (columns := math.prod(model.network.output_shape)) > MAX_TABLE_COLUMNS:
        raise InputError(
            f"The output has {columns:,} values for each image, past the limit of "
            f"{MAX_TABLE_COLUMNS:,} columns in a table. "
            f"Write it with {setting('out', 'FILE.zarr' if options.outputs else 'FILE.npy')}."
        )
    return job


def _usual_outputs(model: Model, ending: str | None, monitor: Monitor) -> tuple[str, ...]:
    """Those that are given by name unasked. A table takes a first row of floats as it is."""
    names = tuple(output.name for output in model.outputs)
    is_row = is_flat(model.network) and model.output_kind != "values"
    is_first_alone = {
        None: model.is_classifier,
        ".npy": True,
        ".csv": model.output_kind != "values",
        ".parquet": is_row,
    }
    if is_first_alone.get(ending, False):
        if any(output.refusal is None for output in model.outputs[1:]):
            monitor.warn(
                f"{model.source} has the outputs {', '.join(names)}, and only the first is used. "
                f"To get them by name, pass {setting('outputs', ALL_OUTPUTS)}."
            )
        return ()
    if len(names) == 1:
        return () if is_row or ending is None else names
    if ending is not None:
        return names
    for output in model.outputs:
        if output.refusal is not None:
            monitor.warn(f"The output {output.name!r} is left out. {output.refusal}")
    return tuple(output.name for output in model.outputs if output.refusal is None)


def _review_names(form: AnswerForm, ending: str | None, monitor: Monitor) -> None:
    outputs = form.reading.outputs
    if ending == ".npy" and len(outputs) > 1:
        raise InputError(
            f"A .npy file holds one output. Write {setting('out', 'FILE.zarr')} or a .parquet, or "
            f"choose one, as in {setting('outputs', outputs[0].name)}."
        )
    shown = (f"{o.name} ({' '.join([size_text(o.shape), o.dtype]).strip()})" for o in outputs)
    monitor.info(f"Outputs: {', '.join(shown)}.")
    for name, stored in form.stored_names(ending or "").items():
        if stored != name and ending not in (None, ".npy"):
            monitor.warn(f"The output {name!r} is stored as {stored!r}, as its name is not free.")


def _open(request: InferRequest, resources: Resources) -> tuple[Model, ImageSet]:
    """Missing images are named before a model is loaded, unless only it knows their shape."""
    raw = (
        pipecnn_files.raw_files(request.images)
        if is_pipecnn_folder(Location(request.model))
        else []
    )
    images = None if raw else open_images(request.images, request.settings.image_column)
    model = read_model(request.model, request.preprocessing, resources)
    return model, images or pipecnn_files.read_raw_images(raw, model)


def _review_output(model: Model, is_table: bool, has_labels: bool, monitor: Monitor) -> None:
    """For a model that gives no class scores, when no other output was asked for."""
    if is_table or has_labels:
        labelling.require_flat(model)
        model.require_known_output()
    if not is_flat(model.network):
        return
    if model.output_kind == "unknown":
        finding = f"The layers of {model.source} do not show that it ends in a classifier"
    elif model.output_kind == "embedding":
        finding = f"{model.source} has no classifier, and its output is an embedding"
    else:
        finding = f"{model.source} predicts numbers, not classes"
    remedy = f"If the outputs are class scores, give {setting('class_names')}."
    if has_labels:
        raise InputError(
            f"{finding}, so there is nothing to compare labels with. Leave them out, or add "
            f"{setting('features', True)} to store them with the embedding. {remedy}"
        )
    monitor.warn(f"{finding}, so the values are given as they are, without classes. {remedy}")
