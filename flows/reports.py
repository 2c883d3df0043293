"""What a result shows, said once for the terminal, for `--json` and for Prefect's page."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from rich import filesize

from gatewright.flows.display.metrics import figure_facts, metric_values, metrics_table
from gatewright.flows.display.run import (
    DATA_NAMES,
    columns_table,
    outcome_facts,
    penalty_table,
    run_values,
)
from gatewright.flows.display.text import (
    Facts,
    Table,
    Values,
    count,
    effort,
    figure,
    first,
    percent,
    repairs,
    shape,
)

if TYPE_CHECKING:
    from gatewright.flows.display.coefficients import CoefficientTable
    from gatewright.flows.stages.inference.result import InferResult
    from gatewright.flows.stages.prediction.evaluation import Evaluation
    from gatewright.flows.stages.prediction.result import PredictResult
    from gatewright.flows.stages.quantization.result import QuantizeResult
    from gatewright.flows.stages.training.result import TrainResult
    from gatewright.flows.tools.exporting import ExportResult
    from gatewright.kernels.logistic.problem import Floats
    from gatewright.storage.penalty_path import PenaltyPath


@dataclass(frozen=True)
class Report:
    values: Values
    """What `--json` prints. It always has `warnings`."""
    headline: str
    facts: Facts
    tables: Sequence[Table] = ()
    evaluations: Mapping[str, "Evaluation"] = field(default_factory=dict)
    """By the name of their data. The last tells most, so it is shown class by class."""
    history: "Floats | None" = None
    coefficients: "CoefficientTable | None" = None
    penalty_path: "PenaltyPath | None" = None


def _shard(stored: Values) -> Report:
    if stored["kind"] == "image set":
        return Report(stored, f"{stored['images']:,} images", image_set_facts(stored))
    counts = zip(stored["classes"], map(count, stored["class_counts"]), strict=True)
    classes = Table("classes", "Rows of each class", ["Class", "Rows"], list(counts))
    headline = f"{stored['rows']:,} rows of {stored['features']:,} features"
    return Report(stored, headline, dataset_facts(stored), [classes])


def _train(result: "TrainResult") -> Report:
    from gatewright.flows.display.coefficients import sparsity_text
    from gatewright.storage import runs

    values, path = run_values(result._manifest) | {"out": result.out}, result.penalty_path
    files = {
        "Run folder": result.out,
        "Model": result.out and f"{result.out}/{runs.MODEL}",
        "Loss curve": result.out and f"{result.out}/{runs.LOSS_CURVE}",
        "Report": result.out and f"{result.out}/{runs.REPORT}",
    }
    workers = [
        (w.name + " (lost)" * w.lost, w.rows, w.seconds, w.device, w.host) for w in result._workers
    ]
    evaluations = {DATA_NAMES[split]: each for split, each in result._evaluations.items()}
    name, evaluation = list(evaluations.items())[-1]
    headline = f"{percent(evaluation.accuracy)} right on {name} data"
    tables = [
        metrics_table(evaluations),
        *([] if path is None else [penalty_table(path)]),
        columns_table(result._model.schema.columns.treatments()),
        _workers(workers),
    ]
    facts = outcome_facts(values) | {"Features": sparsity_text(result._model)} | files
    return Report(
        values, headline, facts, tables, evaluations, result.history, result.coefficients, path
    )


def _predict(result: "PredictResult") -> Report:
    counts = ("rows", "dropped_rows", "filled_cells", "unseen_levels")
    names = (*counts, "threshold", "devices", "seconds", "warnings", "out")
    values = {name: getattr(result, name) for name in names} | metric_values(result.evaluation)
    unseen = [f"{name} ({rows:,})" for name, rows in result.unseen_levels.items()]
    facts = {
        "Rows": count(result.rows),
        "Without a prediction": count(result.dropped_rows or None),
        "Filled cells": count(result.filled_cells or None),
        "Rows with a new level": first(unseen) if unseen else None,
        "Threshold": figure(result.threshold),
        "Accuracy": percent(result.accuracy),
        **figure_facts(values),
        **effort(values),
        "Output": result.out,
    }
    evaluations = {} if result.evaluation is None else {"labelled": result.evaluation}
    return Report(values, f"{result.rows:,} rows predicted", facts, evaluations=evaluations)


def _infer(result: "InferResult") -> Report:
    values, throughput = result.summary(), f"{result.images_per_second:,.0f} images/s"
    facts = {
        "Model": result.model,
        "Precision": None if result.precision == "float32" else result.precision,
        "Images": count(result.images),
        "Done by an earlier attempt": count(result.resumed or None),
        "Failed": count(result.failed),
        "Labelled": count(result.labelled or None),
        "Top-1 accuracy": percent(result.top1),
        "Top-5 accuracy": percent(result.top5),
        "Throughput": throughput,
        **effort(values),
        "Output": result.out,
    }
    samples = [
        (s.path, s.class_index if s.name is None else s.name, percent(s.probability))
        for s in result.samples
    ]
    failures = [(failure.path, failure.error) for failure in result.failures]
    answer = ["Image", "Class", "Probability"]
    tables = [
        Table("sample-predictions", "A few images, evenly spaced", answer, samples),
        Table("failed-files", "Unusable images", ["Image", "Error"], failures, result.failed),
        _workers([(w.worker, w.rows, w.busy_seconds, w.device, w.host) for w in result.workers]),
    ]
    headline = f"{result.images:,} images at {throughput}, {result.failed:,} failed"
    return Report(values, headline, facts, tables)


def _quantize(result: "QuantizeResult") -> Report:
    values, size = result.summary(), filesize.decimal(result.size_bytes)
    facts = quantization_facts(values) | effort(values) | {"Size": size, "Output": result.out}
    return Report(values, f"An 8-bit model of {size}", facts)


def _export(result: "ExportResult") -> Report:
    def table(key: str, tensors: Sequence[Any]) -> Table:
        rows = [(each.name, each.type, shape(each.shape)) for each in tensors]
        return Table(key, key.capitalize(), ["Name", "Type", "Shape"], rows)

    facts = {"Exported": result.out, "Opset": result.opset}
    tables = [table("inputs", result.inputs), table("outputs", result.outputs)]
    return Report(asdict(result), f"A model for {result.to}", facts, tables)


REPORTS: dict[str, Callable[[Any], Report]] = {
    "shard": _shard,
    "train": _train,
    "predict": _predict,
    "export": _export,
    "infer": _infer,
    "quantize": _quantize,
}


def dataset_facts(dataset: Values) -> Facts:
    counts = zip(dataset["classes"], dataset["class_counts"], strict=True)
    return {
        "Dataset": dataset["path"],
        "Rows": f"{dataset['rows']:,} in {dataset['shards']:,} shard(s)"
        + (", weighted" if dataset["weighted"] else ""),
        **repairs(dataset),
        "Grouped by": dataset["group"],
        "Features": f"{dataset['features']:,}, stored as {dataset['dtype']}",
        "Sparse": dataset["sparse"]
        and "{nonzeros:,} non-zero values in {used_features:,} features, of which "
        "{dense_features:,} are kept dense".format(**dataset["sparse"]),
        "Divided by": None if dataset["divide_by"] == 1 else f"{dataset['divide_by']:g}",
        "Classes": first([f"{label} ({rows:,})" for label, rows in counts]),
    }


def image_set_facts(images: Values) -> Facts:
    failed = f"{images['failed']:,}: {first(images['first_failures'])}"
    return {
        "Image set": images["path"],
        "Images": f"{images['images']:,} in {images['shards']:,} shard(s)",
        "Shape": shape(images["shape"]),
        "Framing": images["framing"],
        "Labelled": count(images["labelled"] or None),
        "Unusable": failed if images["failed"] else None,
    }


def quantization_facts(report: Values) -> Facts:
    """How close an 8-bit model is to the one that it was made from."""
    agreement = percent(report["agreement"])
    checked = f"{report['checked_images']:,} {'other' if report['held_out'] else 'calibration'}"
    worst = [f"{name} ({error:.1%})" for name, error in report["worst_layers"].items()]
    by_reason: dict[str, list[str]] = {}
    for name, reason in report["float_layers"].items():
        by_reason.setdefault(reason, []).append(name)
    floats = [f"{first(names)} ({reason})" for reason, names in by_reason.items()]
    return {
        "Calibration": f"{report['model']} on {report['calibration_images']:,} images",
        "Top-1 agreement": agreement and f"{agreement} with float32, on {checked} images",
        "Output error": percent(report["output_error"]),
        "Layers that lose most": ", ".join(worst) or None,
        "Left in float32": "; ".join(floats) or "nothing",
        "Arithmetic in float32": percent(report.get("float_share")) if floats else None,
    }


def _workers(workers: Sequence[tuple[str, int, float, str, str]]) -> Table:
    total = sum(seconds for _, _, seconds, _, _ in workers)
    rows = [
        [name, count(held), percent(seconds / total) if total else "-", f"{seconds:.2f}", *place]
        for name, held, seconds, *place in sorted(workers)
    ]
    header = ["Worker", "Rows", "Share of time", "Seconds", "Device", "Host"]
    return Table("workers", "Devices, rows and share of time", header, rows)
