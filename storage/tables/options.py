"""What a user can say about a source. Cheap to import, because the command line needs it."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from gatewright.storage.errors import InputError
from gatewright.storage.wording import setting

Format = Literal["text", "dat", "libsvm", "parquet", "workbook", "idx", "npz", "npy"]
DateOrder = Literal["dmy", "mdy", "ymd"]
DecimalMark = Literal[".", ","]
LetterCase = Literal["ignore", "keep"]
MissingRule = Literal["error", "drop", "mean"]

DELIMITER_NAMES = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "space": " "}
MISSING_MARKERS = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "?")


class ShardOptions(BaseModel):
    """How to read a source and cut it into shards."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    label: str | None = Field(
        default=None, description="Label column: its name, or its position from 1 without a header."
    )
    labels: str | None = Field(
        default=None,
        description="File that holds the labels: IDX, .npy, or one on each line. For images, "
        "also a path and a label on each line, or an archive's column.",
    )
    shard_rows: int | None = Field(
        default=None, ge=1, description="Rows in a shard. By default it follows from the data."
    )
    dense: bool = Field(
        default=False, description="Keep rows and the model dense, however many values are zero."
    )
    divide_by: float | None = Field(
        default=None, gt=0, allow_inf_nan=False, description="Divide every feature by this."
    )
    ignore: tuple[str, ...] = Field(default=(), description="Columns to leave out.")
    categorical: tuple[str, ...] = Field(
        default=(), description="Columns to one-hot encode, besides those that hold only text."
    )
    numeric: tuple[str, ...] = Field(
        default=(), description="Columns to read as numbers, though they look like codes."
    )
    text: tuple[str, ...] = Field(
        default=(), description="Columns of free text, whose words are hashed and counted."
    )
    hash: tuple[str, ...] = Field(
        default=(), description="Columns of ids to hash, where new ones keep appearing."
    )
    buckets: int = Field(
        default=2**20, ge=2, le=2**24, description="Features for each text or hashed column."
    )
    min_level_count: int = Field(
        default=1, ge=1, description="Pool a column's levels that have fewer rows than this."
    )
    letter_case: LetterCase | None = Field(
        default=None,
        description="Whether letter case tells levels and labels apart. Unless told, words such "
        "as East and EAST are one, and short codes such as a and A stop the command.",
    )
    weight: str | None = Field(default=None, description="Column of row weights.")
    group: str | None = Field(
        default=None,
        description="Column, such as a customer's id, whose rows stay together when rows are held "
        "out. It is no feature.",
    )
    missing: MissingRule = Field(
        default="error", description="On a missing cell: stop, drop the row, or use the mean."
    )
    missing_markers: tuple[str, ...] = Field(
        default=MISSING_MARKERS, description="Texts that mean a missing cell, besides an empty one."
    )
    encoding: str = Field(default="utf-8", description="Encoding of a text file.")
    delimiter: str | None = Field(
        default=None, description="One character, 'tab' or 'space'. By default it is recognised."
    )
    quotes: bool | None = Field(
        default=None,
        description="Whether double quotes enclose cells, or are text. Usually recognised.",
    )
    decimal: DecimalMark | None = Field(
        default=None, description="Decimal mark of numbers in text. Usually recognised."
    )
    date_order: DateOrder | None = Field(
        default=None,
        description="Order of day, month and year in dates such as 01/02/2026. By default the "
        "column must show it.",
    )
    last_year: int | None = Field(
        default=None,
        ge=100,
        le=9999,
        description="The latest year that a two-digit year can mean. Unless told, 69 is 1969, 40 "
        "is 2040, and those between stop the command.",
    )
    header: bool | None = Field(
        default=None, description="Whether the first row names the columns. Usually recognised."
    )
    skip_rows: int = Field(
        default=0, ge=0, description="Lines to skip at the top of a text file or sheet."
    )
    sheet: str | None = Field(
        default=None, description="Sheet of a workbook: its name, or its position from 1."
    )
    format: Format | None = Field(
        default=None, description="Kind of file. By default it is recognised from the content."
    )

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            first = error.errors()[0]
            cause = first["msg"].removeprefix("Value error, ")
            flag = setting(str(first["loc"][0]))
            raise InputError(f"{flag} cannot be {first['input']!r}. {cause}.") from None

    @property
    def gap_texts(self) -> set[str]:
        """What a missing cell is, once the spaces around it are gone."""
        return {"", *map(str.strip, self.missing_markers)}

    @property
    def column_names(self) -> set[str]:
        """All that the options mention."""
        single = filter(None, (self.label, self.weight, self.group))
        several = (*self.ignore, *self.categorical, *self.numeric, *self.text, *self.hash)
        return {*single, *several} - {""}

    def given(self) -> list[str]:
        """The options that differ from their defaults, marked for a message."""
        return [setting(name) for name in self.model_dump(exclude_defaults=True)]

    @field_validator(
        "ignore", "categorical", "numeric", "text", "hash", "missing_markers", mode="before"
    )
    @classmethod
    def _accept_one(cls, value: object) -> object:
        return (value,) if isinstance(value, str | int) else value

    @field_validator("labels", mode="before")
    @classmethod
    def _accept_path(cls, value: object) -> str | None:
        return None if value is None else str(value)

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, value: str) -> str:
        try:
            "a".encode(value)
        except LookupError:
            raise ValueError("Name an encoding such as utf-8, cp1252 or utf-16") from None
        return value

    @field_validator("delimiter")
    @classmethod
    def _one_character(cls, value: str | None) -> str | None:
        if value is None:
            return None
        value = DELIMITER_NAMES.get(value, value)
        if len(value) != 1 or not value.isascii() or value in '"\r\n\0':
            raise ValueError("Give one ASCII character, 'tab' or 'space'")
        return value


DEFAULT_OPTIONS = ShardOptions()
# Options that describe the values. The others describe one file, and the next may differ.
INHERITED_OPTIONS = {
    "missing",
    "missing_markers",
    "encoding",
    "decimal",
    "date_order",
    "last_year",
    "header",
    "letter_case",
}
# These decide what the features are, so a trained model fixes them for further data.
TRAINING_ONLY_OPTIONS = frozenset(
    {
        "shard_rows",
        "dense",
        "divide_by",
        "ignore",
        "categorical",
        "numeric",
        "text",
        "hash",
        "buckets",
        "min_level_count",
        "weight",
        "group",
    }
)
