"""Results on standard output."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import click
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


def print_table(header: Sequence[Any], rows: Iterable[Sequence[Any]]) -> None:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for title in header:
        table.add_column(Text(printable(title)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console(file=sys.stdout, width=None if sys.stdout.isatty() else 1000).print(table)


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
