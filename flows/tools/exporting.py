"""The export command."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from gatewright.flows.progress import Monitor
from gatewright.flows.requests import ExportRequest
from gatewright.flows.stages.sources import Path
from gatewright.flows.stages.training.result import as_model
from gatewright.storage.errors import InputError
from gatewright.storage.linear_exchange import inaccel_lines
from gatewright.storage.linear_model import LinearModel
from gatewright.storage.locations import Location
from gatewright.storage.outputs import FileOutput
from gatewright.storage.tables.options import MissingRule
from gatewright.storage.wording import setting

if TYPE_CHECKING:
    from gatewright.storage.models.model import Model
    from gatewright.storage.onnx_export.graph import Tensor

# Float32 rounding of a typical row may move a score this much before the answers count as wrong.
ROUNDING_LIMIT = 1e-3
# Protobuf holds 2 GiB, and the rest is for the graph.
MOST_WEIGHT_BYTES = 2**31 - 2**25


@dataclass(frozen=True)
class ExportResult:
    to: str
    out: str
    warnings: list[str]
    inputs: "list[Tensor]" = field(default_factory=list)
    """The `name`, `type` and `shape` of each input of an ONNX model."""
    outputs: "list[Tensor]" = field(default_factory=list)
    opset: int | None = None


Exported = tuple[Iterable[bytes], ExportResult]


class _Logging(Monitor):
    def show_warning(self, message: str) -> None:
        logging.getLogger(__name__).warning("Warning: %s", message)


def export(
    run: Any,
    *,
    to: Literal["onnx", "inaccel"] = "onnx",
    out: Path,
    threshold: float | None = None,
    missing: MissingRule | None = None,
    float64: bool = False,
    network: Path | None = None,
    head_only: bool = False,
    overwrite: bool = False,
) -> ExportResult:
    """Write a model for another tool: `export("run", to="onnx", out="model.onnx")`.

    `run` may also be what `train` returned, or a fitted estimator. An ONNX model of a table takes
    its raw columns by name; the result lists them. `threshold` and `missing` override the run's.
    A run of images is written with its network, unless `head_only`.
    """
    given = {"run": run, "to": to, "out": out, "threshold": threshold, "missing": missing}
    given |= {"network": network, "head_only": head_only}
    request = ExportRequest.of(given | {"float64": float64, "overwrite": overwrite})
    return run_export(request, _Logging())


def run_export(request: ExportRequest, monitor: Monitor) -> ExportResult:
    model, model_files = as_model(request.run)
    model = model.with_threshold(request.threshold).with_missing(request.missing)
    export_as = _as_onnx if request.to == "onnx" else _as_inaccel
    if model.schema.network_origin is not None and not request.head_only:
        backbone = _backbone(model, request, monitor)
        export_as, model_files = partial(_with_network, backbone), (*model_files, *backbone.files)
    elif request.network is not None:
        raise InputError(f"{setting('network')} is for a run of images. Leave it out.")
    with FileOutput(Location(request.out), overwrite=request.overwrite, sources=model_files) as out:
        content, result = export_as(model, request, monitor)
        with out.writing() as file:
            for part in content:
                file.write(part)
    return result


def _as_onnx(model: LinearModel, request: ExportRequest, _: Monitor) -> Exported:
    from gatewright.storage.onnx_export.pipeline import takes_matrix, to_onnx

    in_float32 = takes_matrix(model.schema) and not request.float64
    if in_float32 and (coarse := _too_coarse_in_float32(model)):
        doubles = setting("float64", True)
        raise InputError(f"{coarse} Export with {doubles}, and feed the model doubles.")
    if model.values.nbytes > MOST_WEIGHT_BYTES:
        raise InputError(
            f"The model's {model.values.size:,} coefficients are past the 2 GB that one ONNX file "
            f"holds. Train with {setting('l1')}, which leaves fewer, or score with `load`."
        )
    onnx = to_onnx(model, np.float64 if request.float64 else np.float32)
    return [onnx.content], ExportResult(
        "onnx", request.out, [], onnx.inputs, onnx.outputs, onnx.opset
    )


def _backbone(head: LinearModel, request: ExportRequest, monitor: Monitor) -> "Model":
    """With the preprocessing of training."""
    from gatewright.flows.stages.inference.backbone import Backbone
    from gatewright.kernels.network.graph import ByteLayer

    alone = f"Pass {setting('head_only', True)} for a model that takes the network's features."
    others = {
        setting("to", request.to): request.to != "onnx",
        setting("float64", True): request.float64,
        setting("missing"): request.missing,
    }
    for name in filter(others.get, others):
        raise InputError(f"{name} is not for a model that holds a network. {alone}")
    backbone = Backbone.of_run(head.schema, request.network)
    model = backbone.network.model
    if model.pipecnn or any(isinstance(layer, ByteLayer) for layer in model.network.layers):
        raise InputError(
            f"{model.source} computes in 8 bits, which ONNX would round differently. "
            f"Train with the float32 network to export both as one. {alone}"
        )
    weights = (getattr(layer, "weights", np.empty(0)) for layer in model.network.layers)
    if sum(each.nbytes for each in weights) > MOST_WEIGHT_BYTES:
        raise InputError(f"{model.source} is past the 2 GB that one ONNX file holds. {alone}")
    if backbone.network.precision == "float16":
        monitor.warn(
            "The run was trained on float16 features, and the model computes them in float32. "
            "Its scores may differ in the third digit."
        )
    if backbone.preprocessing.draft:
        monitor.warn(
            "The run decodes JPEG files in draft mode, which a model cannot state. For the very "
            "same answers, ask `infer` for that mode."
        )
    return model


def _with_network(
    backbone: "Model", head: LinearModel, request: ExportRequest, monitor: Monitor
) -> Exported:
    from gatewright.storage.onnx_export.classifier import to_onnx

    if coarse := _too_coarse_in_float32(head):
        monitor.warn(f"{coarse} Train with a larger penalty for answers closer to `predict`'s.")
    if head.threshold is not None:
        monitor.warn(
            f"The output `label` follows the threshold {head.threshold:g}. `infer` does not: it "
            "lists the classes by their probability."
        )
    onnx = to_onnx(backbone, head)
    result = ExportResult(
        "onnx", request.out, monitor.warnings, onnx.inputs, onnx.outputs, onnx.opset
    )
    return [onnx.content], result


def _as_inaccel(model: LinearModel, request: ExportRequest, monitor: Monitor) -> Exported:
    for name in ("float64", "missing"):
        if getattr(request, name):
            raise InputError(f"{setting(name)} goes with {setting('to', 'onnx')}.")
    classes = model.schema.classes
    if classes != list(range(len(classes))):
        monitor.warn(
            f"weights.out has no class names: its classes 0 to {len(classes) - 1} stand for "
            f"{classes[0]!r} to {classes[-1]!r}, in the order that `inspect` lists."
        )
    if model.threshold is not None:
        monitor.warn(
            "weights.out has no threshold: InAccel predicts the more likely class, and not the "
            f"second from {model.threshold:g} up."
        )
    if model.is_sparse:
        monitor.warn(
            f"weights.out has no sparse form: each line lists all {model.width:,} features, zeros "
            f"included. {setting('to', 'onnx')} keeps the model sparse."
        )
    if coarse := _too_coarse_in_float32(model):
        monitor.warn(f"{coarse} The file is exact, but InAccel computes in float32.")
    return inaccel_lines(model), ExportResult("inaccel", request.out, monitor.warnings)


def _too_coarse_in_float32(model: LinearModel) -> str | None:
    """Names the feature whose rounding moves the scores most, if that matters."""
    features = model.held_features
    typical_row = np.abs(np.nan_to_num(model.schema.fill()[features]))
    terms = np.abs(model.stored_unit_parameters()[:, :-1]) * typical_row
    rounding = terms.sum(axis=1).max() * np.finfo(np.float32).eps
    if rounding <= ROUNDING_LIMIT:
        return None
    name = model.schema.feature_names[int(features[terms.max(axis=0).argmax()])]
    return (
        f"The feature {name!r} is too large for float32 to keep its digits: "
        f"rounding moves a score by up to {rounding:.2g}."
    )
