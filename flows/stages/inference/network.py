"""The network that a job runs: read, cut where the options say, and put on the devices."""

from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from gatewright.accel.cluster.connection import Cluster
from gatewright.accel.cluster.pool import Pool
from gatewright.accel.worker.inference_task import InferencePlan, InferenceTask
from gatewright.flows.options.images import (
    ALL_OUTPUTS,
    FOLDERS,
    NO_LABELS,
    FramingOptions,
    NetworkOptions,
    Precision,
)
from gatewright.flows.options.quantization import Tolerance
from gatewright.flows.progress import Monitor
from gatewright.flows.resources import Resources
from gatewright.flows.stages.inference import labelling
from gatewright.kernels.network.graph import LARGEST_HALF, Convolution
from gatewright.kernels.network.head import is_flat
from gatewright.kernels.network.windows import AnyConvolution
from gatewright.storage.errors import InputError
from gatewright.storage.images import pipecnn_files
from gatewright.storage.images.answer_files import Reading
from gatewright.storage.images.class_names import Classes
from gatewright.storage.images.loader import Feeding
from gatewright.storage.images.sources import Place
from gatewright.storage.locations import Location
from gatewright.storage.models.cache import built_or_loaded
from gatewright.storage.models.model import Model
from gatewright.storage.wording import setting


@dataclass(frozen=True)
class PreparedNetwork:
    model: Model
    """Cut where the options say."""
    classes: Classes | None
    """None where the output is not a score for each class."""
    reading: Reading
    precision: Precision
    batch_size: int | None
    key: Hashable
    """Under this the workers keep it for later jobs. None if there will be none."""

    def __str__(self) -> str:
        return self.model.source + " in float16" * (self.precision == "float16")

    def pool(
        self, cluster: Cluster, feeding: Feeding, monitor: Monitor
    ) -> AbstractContextManager[Pool]:
        network = self.model.network.in_precision(self.precision)
        arguments = (network, feeding, cluster.request.memory_bytes, self.batch_size)
        return cluster.pool(InferenceTask, *arguments, listener=monitor, key=self.key)

    def plan(self, feeding: Feeding, top_k: int, *, keeps_outputs: bool) -> InferencePlan:
        classes, model = self.classes.count if self.classes else None, self.model
        top_k = min(top_k, classes or 0)
        return InferencePlan(
            feeding, model.output_kind, model.input_range, classes, top_k, keeps_outputs
        )


def inputs_of(*given: Any) -> list[Location]:
    """Those of a request's values that name a file or folder, which its output must spare."""
    return [Location(v) for v in given if isinstance(v, Place) and v not in (FOLDERS, NO_LABELS)]


def read_model(source: str, options: FramingOptions, resources: Resources) -> Model:
    if resources.is_lasting:
        return resources.models.load(source, options.input_size)
    return built_or_loaded(source, options.input_size)


def prepare_network(
    whole: Model, options: NetworkOptions, names: Any, monitor: Monitor, *, is_kept: bool
) -> PreparedNetwork:
    """`names` are class names in memory; a file of them is named in `options`."""
    for warning in whole.pipecnn.warnings if whole.pipecnn else ():
        monitor.warn(warning)
    _refuse_poor_quantization(whole)
    model, classes = whole, None
    names = options.class_names if names is None else names
    may_be_named = options.classifies or (options.features and is_flat(whole.network))
    if names is not None and may_be_named and not whole.is_classifier:
        labelling.model_classes(whole, names)
        model = whole.as_classifier()  # A name for each output says that the outputs are classes.
    if options.features:
        model = _features(model, monitor)
    elif options.layer is not None:
        model = model.cut_at(options.layer)
    elif options.outputs:
        model = _selected(model, options.outputs)
    elif model.is_classifier:
        classes = labelling.model_classes(
            model, pipecnn_files.class_names(model) if names is None else names
        )
    is_bytes = options.layer is None or options.layer in model.network.encodings
    gives_bytes = model.pipecnn is not None and not options.features and is_bytes
    computed = model.outputs if options.outputs else model.outputs[:1]
    reading = Reading(computed, bool(options.outputs), gives_bytes)
    # The whole model's digest is worked out once, and the layers that are left tell the cut.
    cut = tuple(layer.output for layer in model.network.layers)
    key = None
    if is_kept:
        # That digest leaves out what only the further outputs need.
        identity = model.fingerprint if options.outputs else whole.fingerprint
        key = (identity, cut, options.features, options.precision, options.batch_size)
    require_precision(model, options.precision)
    return PreparedNetwork(model, classes, reading, options.precision, options.batch_size, key)


def require_precision(model: Model, precision: Precision) -> None:
    if precision == "float32":
        return
    if model.network.encodings:
        raise InputError(
            f"{model.source} computes in 8 bits, and {setting('precision', 'float16')} is for "
            "float models. Leave it out."
        )
    for layer in model.network.layers:
        if isinstance(layer, Convolution) and (size := abs(layer.weights).max()) > LARGEST_HALF:
            raise InputError(
                f"{model.source}: the layer {layer.output!r} has a weight of size {size:.3g}, but "
                f"float16 ends at {LARGEST_HALF:,.0f}. Pass {setting('precision', 'float32')}."
            )


def _refuse_poor_quantization(model: Model) -> None:
    """A file of the first format was written whatever its report said, and states no limits."""
    if (report := model.quantization) is None:
        return
    agreement = report["agreement"] if model.is_classifier else None
    if shortfall := Tolerance.model_validate(report).shortfall(agreement, report["output_error"]):
        raise InputError(
            f"By its own report, {model.source} {shortfall}. Use the float32 model "
            f"{report['model']}, or run `gatewright quantize` again."
        )


def _selected(model: Model, names: Sequence[str]) -> Model:
    known = [output.name for output in model.outputs]
    is_all = ALL_OUTPUTS in names and ALL_OUTPUTS not in known
    try:
        return model.select(known if is_all else names)
    except InputError as error:
        raise InputError(f"{error.message} Choose with {setting('outputs')}.") from None


def _features(model: Model, monitor: Monitor) -> Model:
    features = model.features()
    kept = {layer.output for layer in features.network.layers}
    cut_off = [layer for layer in model.network.layers if layer.output not in kept]
    values = f"Features: {features.network.output_shape[0]:,} values"
    if head := next((c.output for c in cut_off if isinstance(c, AnyConvolution)), None):
        monitor.info(f"{values}, the input of the layer {head!r}.")
    else:
        monitor.info(f"{values}, the output of the model, which has no classifier.")
    return features
