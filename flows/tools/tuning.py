"""The tune command: what to tune, and on which devices."""

from collections.abc import Iterator
from functools import partial

from gatewright.accel.backend import INSTALL_EMULATOR, Ability, Device, Tuning
from gatewright.accel.devices import matching_devices
from gatewright.accel.engines import Limits
from gatewright.accel.worker.binding import bind
from gatewright.accel.worker.request import DeviceRequest, Seat
from gatewright.flows.options.checking import checked
from gatewright.flows.options.images import FramingOptions
from gatewright.flows.options.training import TrainSettings
from gatewright.flows.options.tuning import (
    DATASET_OPTIONS,
    MODEL_OPTIONS,
    SHAPE_OPTIONS,
    TuneOptions,
)
from gatewright.flows.progress import Monitor
from gatewright.flows.stages.inference.network import require_precision
from gatewright.flows.stages.training.plan import FitPlan
from gatewright.kernels.logistic.problem import (
    MAX_COEFFICIENTS,
    Problem,
    SparseShape,
    outputs_and_link,
)
from gatewright.kernels.network.graph import Network
from gatewright.storage.errors import InputError
from gatewright.storage.locations import Location
from gatewright.storage.models.loading import load_model
from gatewright.storage.tables.dataset import Dataset, is_dataset
from gatewright.storage.wording import setting


def run_tuning(
    target: str | None, options: TuneOptions, monitor: Monitor
) -> Iterator[tuple[Device, Tuning]]:
    """Tune each device for a dataset, a model or, with neither, the shape that `options` give."""
    work, rows = _work(target, options)
    for device in _devices(options.device):
        bound = bind(DeviceRequest(device.id), Seat())
        if isinstance(work, Problem):
            tune = partial(bound.accelerator.tune_gradient, work, rows)
        else:
            limits = Limits(bound.memory_bytes, options.batch_size)
            tune = partial(bound.accelerator.tune_network, work, limits)
        yield device, monitor.stage("tune", partial(tune, monitor.progress))


def _work(target: str | None, options: TuneOptions) -> tuple[Problem | Network, int | None]:
    if target is None:
        _refuse_others(options, SHAPE_OPTIONS, "a shape")
        return _problem(options), options.rows
    if is_dataset(Location(target)):
        _refuse_others(options, DATASET_OPTIONS, "a dataset")
        dataset = Dataset.open(target)
        dataset.require_trainable()
        problem = FitPlan.of(dataset, TrainSettings(loss=options.loss)).objective.problem
        return problem, options.rows or dataset.manifest.rows
    try:
        size = checked(FramingOptions, {"size": options.size}).input_size
        model = load_model(target, size=size)
    except InputError as error:
        error.add_note("`tune` takes a model, or a dataset that `shard` has written.")
        raise
    _refuse_others(options, MODEL_OPTIONS, "a model")
    require_precision(model, options.precision)
    return model.network.in_precision(options.precision), None


def _refuse_others(options: TuneOptions, allowed: set[str], what: str) -> None:
    for name in sorted(options.model_fields_set - allowed - {"device"}):
        raise InputError(f"{setting(name)} does not apply to {what}. Leave it out.")


def _problem(options: TuneOptions) -> Problem:
    features, (outputs, link) = options.features, outputs_and_link(options.classes, options.loss)
    if features * outputs > MAX_COEFFICIENTS:
        raise InputError(
            f"{features:,} features x {outputs:,} classes is past the limit of "
            f"{MAX_COEFFICIENTS:,} coefficients."
        )
    if options.nonzeros is None:
        return Problem(features, outputs, link, options.dtype, 1.0, is_moderate=True)
    _refuse_others(options, SHAPE_OPTIONS - {"dtype"}, "sparse rows")
    if options.nonzeros > features:
        raise InputError(
            f"{setting('nonzeros', options.nonzeros)} is more than "
            f"{setting('features', features)}. Lower it, or give more features."
        )
    return Problem(features, outputs, link, "float32", 1.0, sparse=SparseShape(0, options.nonzeros))


def _devices(choice: str) -> list[Device]:
    """One of each model and driver that `choice` names; for `auto`, the first that works."""
    named = matching_devices(choice)
    if choice == "auto":
        named = [bind(DeviceRequest(choice), Seat()).device]
    distinct: dict[tuple[str, str], Device] = {}
    for device in named:
        if Ability.TUNING not in device.abilities:
            remedy = INSTALL_EMULATOR if choice == "auto" else "Name a GPU or a CPU"
            raise InputError(f"{device} has no tiles to tune. {remedy}.")
        distinct.setdefault((device.name, device.runtime), device)
    return list(distinct.values())
