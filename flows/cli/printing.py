"""Results on standard output."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import click
from rich import filesize
from rich.console import Console
from rich.table import Table
from rich.text import Text


def print_json(values: Mapping[str, Any]) -> None:
    click.echo(json.dumps(values, allow_nan=False))


def print_facts(facts: Mapping[str, Any]) -> None:
    """One aligned line for each fact that is not None."""
    shown = {name: value for name, value in facts.items() if value is not None}
    width = max(map(len, shown))
    for name, value in shown.items():
        click.echo(f"{name:<{width}}  {printable(value)}")


def print_table(
    header: Sequence[Any], rows: Iterable[Sequence[Any]], most: int | None = None
) -> None:
    listed = list(rows)
    table = Table(box=None, pad_edge=False, header_style="bold")
    for title in header:
        table.add_column(Text(printable(title)), overflow="fold")
    for row in listed[:most]:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console(file=sys.stdout, width=None if sys.stdout.isatty() else 1000).print(table)
    if most is not None and len(listed) > most:
        click.echo(f"... and {len(listed) - most:,} more; --json gives them all.")


def printable(value: Any) -> str:
    """Users' names may hold control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))


def counted(names: Iterable[str]) -> str:
    """`2 x a, b` for a, a, b."""
    listed = list(names)
    return ", ".join(
        name if listed.count(name) == 1 else f"{listed.count(name)} x {name}"
        for name in dict.fromkeys(listed)
    )


def size_text(size_bytes: int) -> str:
    return filesize.decimal(size_bytes)


def percent(share: float | None) -> str | None:
    return None if share is None else f"{share:.2%}"


def outcome_facts(outcome: Mapping[str, Any]) -> dict[str, Any]:
    """How a training run ended."""
    ending = "Converged" if outcome["converged"] else "Stopped"
    return {
        ending: f"after {outcome['iterations']:,} iterations: {outcome['stop_reason']}",
        "Objective": f"{outcome['objective']:.6g}",
        "Train accuracy": f"{percent(outcome['train_accuracy'])} of {outcome['rows']:,} rows",
        "Test accuracy": percent(outcome["test_accuracy"]),
        "Devices": counted(outcome["devices"]),
        "Time": f"{outcome['seconds']:.1f} s",
    }


def quantization_facts(report: Mapping[str, Any]) -> dict[str, Any]:
    """How close an 8-bit model is to the one that it was made from."""
    agreement = percent(report["agreement"])
    checked = f"{report['checked_images']:,} {'other' if report['held_out'] else 'calibration'}"
    worst = [f"{name} ({error:.1%})" for name, error in report["worst_layers"].items()]
    floats = [f"{name} ({reason})" for name, reason in report["float_layers"].items()]
    return {
        "Calibration": f"{report['model']} on {report['calibration_images']:,} images",
        "Top-1 agreement": agreement and f"{agreement} with float32, on {checked} images",
        "Output error": percent(report["output_error"]),
        "Layers that lose most": ", ".join(worst) or None,
        "Left in float32": ", ".join(floats) or "nothing",
    }
