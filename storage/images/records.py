"""Small JSON files that carry a format version."""

import json
from typing import TypeVar

from pydantic import BaseModel

from gatewright.storage.errors import DamagedDataError, InputError
from gatewright.storage.locations import Location

FORMAT_VERSION = 1


class Record(BaseModel):
    format_version: int = FORMAT_VERSION

    def to_bytes(self) -> bytes:
        # The standard library's writer escapes the surrogates of a name that is not UTF-8.
        return json.dumps(self.model_dump(), indent=1).encode()


Kind = TypeVar("Kind", bound=Record)


def read_record(kind: type[Kind], file: Location, remedy: str) -> Kind:
    content = file.read_bytes()
    try:
        values = json.loads(content)
        version = Record.model_validate(values).format_version
        if version <= FORMAT_VERSION:
            return kind.model_validate(values)
    except ValueError as error:
        raise DamagedDataError(f"{file} is damaged. {remedy}.") from error
    raise InputError(
        f"{file} has format version {version}, and this Gatewright reads up to {FORMAT_VERSION}. "
        "Upgrade Gatewright."
    )
