"""Command-line flags made from option models, so that each option is described once."""

import types
import typing
from collections.abc import Callable, Container
from typing import Any, Literal, TypeVar

import click
from pydantic import BaseModel
from pydantic.fields import FieldInfo

Command = TypeVar("Command", bound=Callable[..., Any])

json_flag = click.option(
    "--json", "as_json", is_flag=True, help="Print one JSON object on standard output."
)
overwrite_flag = click.option("--overwrite", is_flag=True, help="Replace an existing output.")
track_flag = click.option(
    "--track/--no-track",
    default=None,
    help="Run as a Prefect flow. Default: only when a Prefect API is configured.",
)


def flags_from(
    *models: type[BaseModel], without: Container[str] = (), inherited: Container[str] = ()
) -> Callable[[Command], Command]:
    """One flag for each field. A flag that is not given arrives as None.

    The `inherited` fields take their defaults from a trained run.
    """

    def decorate(command: Command) -> Command:
        fields = [item for model in models for item in model.model_fields.items()]
        for name, field in reversed(fields):
            if name not in without:
                command = _flag(name, field, name in inherited)(command)
        return command

    return decorate


def given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value not in (None, ())}


def _flag(name: str, field: FieldInfo, is_inherited: bool) -> Callable[[Command], Command]:
    flag = name.replace("_", "-")
    text = field.description or ""
    if is_inherited:
        text += " Default: as in training."
    elif field.default not in (None, False, ()):
        shown = " ".join(field.default) if isinstance(field.default, tuple) else field.default
        text += f" Default: '{shown}'" if shown == "." else f" Default: {shown}."
    kind = _without_none(field.annotation)
    if kind is bool:
        return click.option(f"--{flag}/--no-{flag}", name, default=None, help=text)
    if typing.get_origin(kind) is tuple:
        return click.option(f"--{flag}", name, multiple=True, help=f"{text} Repeatable.")
    if typing.get_origin(kind) is Literal:
        return click.option(f"--{flag}", name, type=click.Choice(typing.get_args(kind)), help=text)
    return click.option(f"--{flag}", name, type=kind if kind in (int, float) else str, help=text)


def _without_none(annotation: Any) -> Any:
    if typing.get_origin(annotation) not in (typing.Union, types.UnionType):
        return annotation
    kinds = [kind for kind in typing.get_args(annotation) if kind is not type(None)]
    return kinds[0] if len(kinds) == 1 else str
