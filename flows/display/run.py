"""A training run as JSON, facts and tables. A fresh result and a stored run show the same."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from gatewright.flows.display.metrics import figure_facts, metric_values
from gatewright.flows.display.text import (
    Facts,
    Table,
    Values,
    count,
    effort,
    figure,
    percent,
    repairs,
)

if TYPE_CHECKING:
    from gatewright.storage.metrics import Metrics
    from gatewright.storage.penalty_path import PenaltyPath
    from gatewright.storage.runs import RunManifest
    from gatewright.storage.tables.schema import Schema

DATA_NAMES = {"train": "training", "validation": "validation", "test": "test"}


def run_values(manifest: "RunManifest") -> dict[str, Any]:
    stored: dict[Any, Metrics] = manifest.metrics
    values: dict[str, Any] = {}
    for split in DATA_NAMES:
        values |= metric_values(stored.get(split), f"{split}_")
    path = manifest.penalty_path
    return {
        **values,
        **manifest.outcome.model_dump(),
        "validation_rows": stored["validation"].rows if "validation" in stored else None,
        **{penalty: manifest.settings[penalty] for penalty in ("l2", "l1")},
        "threshold": manifest.threshold,
        "network": _network_values(manifest.data_schema),
        "penalty_path": path and asdict(path) | {"mean_losses": path.mean_losses},
    }


def _network_values(schema: "Schema") -> dict[str, Any] | None:
    if schema.network is None:
        return None
    origin = schema.network_origin
    return {
        **({"source": schema.network} if origin is None else origin.model_dump(mode="json")),
        "fingerprint": schema.network_fingerprint,
        "preprocessing": schema.network_preprocessing,
    }


def network_text(network: Values | None) -> str | None:
    if network is None:
        return None
    revision, layer = network.get("revision"), network.get("layer")
    parts = [
        network["source"],
        revision and f"revision {revision[:12]}",
        layer and f"layer {layer}",
        "float16" if network.get("precision") == "float16" else None,
    ]
    return ", ".join(filter(None, parts))


def named_metrics(manifest: "RunManifest") -> dict[str, "Metrics"]:
    """From the rows that the model knows best to those that it knows least."""
    return {DATA_NAMES[split]: metrics for split, metrics in manifest.metrics.items()}


def outcome_facts(run: Values) -> Facts:
    """How a training run ended, and how good its model is."""
    figures: dict[str, list[str]] = {}
    for split, name in DATA_NAMES.items():
        for title, shown in figure_facts(run, f"{split}_").items():
            figures.setdefault(title, []).extend([f"{shown} {name}"] if shown else [])
    return {
        **fit_facts(run),
        "Train accuracy": _of_rows(run["train_accuracy"], run["rows"]),
        "Validation accuracy": _of_rows(run["validation_accuracy"], run["validation_rows"]),
        "Test accuracy": percent(run["test_accuracy"]),
        **{title: ", ".join(shown) or None for title, shown in figures.items()},
        **repairs(run),
        **effort(run),
    }


def fit_facts(run: Values) -> Facts:
    ending, path = "Converged" if run["converged"] else "Stopped", run["penalty_path"]
    iterations = f"{run['iterations']:,} iteration{'s' * (run['iterations'] != 1)}"
    return {
        "Network": network_text(run["network"]),
        "Unusable images": count(run["failed_images"] or None),
        ending: f"after {iterations}: {run['stop_reason']}",
        "Objective": figure(run["objective"]),
        "Chosen penalty": path
        and f"{path['penalty']}={path['chosen']:.4g}, the best of {len(path['candidates'])} over "
        f"{len(path['fold_losses'][0])} folds",
        "Threshold": figure(run["threshold"]),
    }


def sparsity(features: int, nonzero: int) -> str:
    return f"{features:,}, of which {nonzero:,} have a coefficient"


def settings_text(settings: Values) -> str:
    return " ".join(
        f"{name}={value:g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in settings.items()
        if value is not None
    )


def columns_table(treatments: Values) -> Table:
    about = "What was done to each column that did not hold plain numbers"
    return Table("columns", about, ["Column", "Read as"], list(treatments.items()))


def penalty_table(path: "PenaltyPath") -> Table:
    entries = zip(path.candidates, path.mean_losses, path.std_errors, path.converged, strict=True)
    rows = []
    for penalty, loss, error, is_converged in entries:
        notes = ["chosen"] * (penalty == path.chosen) + ["cut short"] * (not is_converged)
        rows.append([f"{penalty:.4g}", f"{loss:.6g}", f"{error:.2g}", ", ".join(notes)])
    header = [f"Penalty ({path.penalty})", "Held-out loss", "Std. error", "Note"]
    return Table("penalties", "The candidates of cross-validation", header, rows)


def _of_rows(share: float | None, rows: int | None) -> str | None:
    return None if share is None else f"{percent(share)} of {rows:,} rows"
