"""What a model must remember of its training data to read further data the same way."""

from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, JsonValue

from gatewright.storage.tables.conversion import MARK_WORDS, Conversion
from gatewright.storage.tables.means import Fill, Means
from gatewright.storage.tables.options import (
    DEFAULT_OPTIONS,
    DecimalMark,
    LetterCase,
    MissingRule,
    ShardOptions,
)
from gatewright.storage.tables.runs import Names, Numbered, Positions, StoredNames, StoredPositions

Label = bool | int | str
Level = bool | int | float | str

SHOWN_COLUMNS = 30


class Hashed(BaseModel):
    """A column whose words, or whose whole cells, are counted in buckets: a feature for each."""

    model_config = ConfigDict(frozen=True)

    kind: Literal["text", "id"]
    buckets: int
    # By bucket, something that fell into it.
    examples: dict[int, str] = {}

    def description(self) -> str:
        what = "words, counted in" if self.kind == "text" else "ids, hashed into"
        return f"{what} {self.buckets:,} buckets"


class SourceColumns(BaseModel):
    """The columns of a source, and which of them became features. Positions count from 0."""

    model_config = ConfigDict(frozen=True)

    names: StoredNames
    # False when the source had no names of its own, so that only positions can be matched.
    named: bool
    inputs: StoredPositions
    label: int | None = None
    # Row names and empty columns, which the same rows in another file may not have.
    unused: list[int] = []
    # The levels of each one-hot column. The first has no feature: it is the reference.
    levels: dict[int, list[Level]] = {}
    # The width of each column of vectors. Its elements are the columns that follow it.
    vectors: dict[int, int] = {}
    # The rare levels of a column, which its last level stands for.
    pooled: dict[int, list[Level]] = {}
    # Of the columns that did not hold plain numbers. None in format version 1, which read no other.
    conversions: dict[int, Conversion] | None = None
    # Plain numbers that a workbook showed as percentages, so that a text file may have 40% for 0.4.
    percentages: list[int] = []
    # The decimal mark of the plain numbers, if they were text and it is known.
    decimal: DecimalMark | None = None
    hashed: dict[int, Hashed] = {}

    @property
    def numeric(self) -> Positions:
        """The inputs that give one feature each."""
        return Positions(self.inputs).without([*self.levels, *self.hashed])

    def name(self, position: int) -> str:
        """Unnamed columns are numbered without the label, as in an array of the same rows."""
        after_label = not self.named and self.label is not None and position > self.label
        return self.names[position - after_label]

    def stretches(self) -> Iterator[Positions | int]:
        """The inputs in order: each one-hot or hashed one alone, and the numeric ones between."""
        inputs, start = Positions(self.inputs), 0
        others = np.array(inputs.among([*self.levels, *self.hashed]), dtype=np.intp)
        for at in inputs.find(others).tolist() if len(others) else ():
            yield inputs[start:at]
            yield inputs[at]
            start = at + 1
        yield inputs[start:]

    def names_of(self, positions: Sequence[int]) -> Names:
        """The `name` of each."""
        parts: list[str | Numbered] = []
        last = len(self.names) if self.named or self.label is None else self.label
        for run in Positions(positions).runs:
            middle = min(max(run.start, last + 1), run.stop)
            parts += Names(self.names[run.start : middle]).parts
            parts += Names(self.names[max(middle - 1, 0) : run.stop - 1]).parts
        return Names(parts)

    def feature_names(self) -> Names:
        parts: list[str | Numbered] = []
        for each in self.stretches():
            if isinstance(each, Positions):
                parts += self.names_of(each).parts
            elif hashed := self.hashed.get(each):
                parts.append(
                    Numbered(f"{self.name(each)}#", 0, hashed.buckets, "", hashed.examples)
                )
            else:
                name = self.name(each)
                parts += [f"{name}={level}" for level in self.levels[each][1:]]
        return Names(parts)

    def level_indices(self, position: int) -> dict[Level, int]:
        """Each value that training saw in a one-hot column, with its place among the `levels`."""
        levels, rare = self.levels[position], self.pooled.get(position, [])
        own = levels[:-1] if rare else levels
        return {level: at for at, level in enumerate(own)} | dict.fromkeys(rare, len(own))

    def unseen_is_missing(self, rule: MissingRule) -> bool:
        """Whether a new level counts as a missing cell, as it did in format version 1."""
        return self.conversions is None and rule != "error"

    def treatments(self) -> dict[str, str]:
        """What was done to each column that did not hold plain numbers, by its name."""
        done = {at: each.description() for at, each in (self.conversions or {}).items()}
        done |= dict.fromkeys(self.percentages, Conversion(kind="percent").description())
        done |= {at: each.description() for at, each in self.hashed.items()}
        for at, levels in self.levels.items():
            done[at] = f"{len(levels):,} level(s), one-hot encoded against {levels[0]!r}"
            if at in self.pooled:
                done[at] += f", with {len(self.pooled[at]):,} rare one(s) pooled as {levels[-1]!r}"
        return {self.name(at): done[at] for at in sorted(done)}

    def summary(self) -> list[str]:
        """The `treatments`, as a few lines to show."""
        done = self.treatments()
        lines = [f"Read {name!r} as {what}." for name, what in list(done.items())[:SHOWN_COLUMNS]]
        if len(done) > SHOWN_COLUMNS:
            lines.append(f"`gatewright inspect` lists {len(done) - SHOWN_COLUMNS:,} more columns.")
        if self.decimal == ",":
            lines.append(f"Read plain numbers with {MARK_WORDS[self.decimal]}.")
        return lines


class NetworkOrigin(BaseModel):
    """How to load the network of a run that was trained on images."""

    model_config = ConfigDict(frozen=True)

    # An absolute path, a URL, or a Hugging Face id with its commit.
    source: str
    revision: str | None
    # Where the features are, unless they are the input of the network's own classifier.
    layer: str | None
    # The input size, if one was asked for.
    size: tuple[int, int] | None
    precision: Literal["float32", "float16"] = "float32"


class Schema(BaseModel):
    """`classes` and `feature_names` are enough for data that is matched by position."""

    model_config = ConfigDict(frozen=True)

    classes: list[Label]
    feature_names: StoredNames
    divide_by: float = 1.0
    source: SourceColumns | None = None
    options: ShardOptions = DEFAULT_OPTIONS
    letter_case: LetterCase | None = None
    # What stands in for a missing value of each feature, in stored units.
    means: list[float] | Means | None = None
    # Whether rows of these features are `SparseRows`.
    is_sparse: bool = False
    # The LIBSVM index of the first feature, 0 or 1.
    first_index: int | None = None
    # Whether the feature next to the label column usually holds a value that is also a class.
    feature_resembles_labels: bool = True
    # For features that a network computed: its name, and a digest of the layers that made them.
    network: str | None = None
    network_fingerprint: str | None = None
    # How the pictures were prepared for it. None if that is not known.
    network_preprocessing: dict[str, JsonValue] | None = None
    # None if the features were given, and the model therefore takes features.
    network_origin: NetworkOrigin | None = None

    @property
    def columns(self) -> SourceColumns:
        if self.source is not None:
            return self.source
        inputs = Positions(range(len(self.feature_names)))
        return SourceColumns(names=self.feature_names, named=False, inputs=inputs)

    def fill(self, *, needed: bool = True) -> Fill:
        """The `means`, to be indexed by features. They are not `needed` for rows to be dropped."""
        if not needed or not self.means:
            return Means.of(np.zeros(0, np.intp), np.zeros(0))
        return self.means if isinstance(self.means, Means) else np.array(self.means)

    def with_columns(self, columns: SourceColumns, *, is_sparse: bool) -> "Schema":
        """Dense data lists its columns and features one by one."""
        names: Sequence[str] = columns.feature_names()
        if not is_sparse:
            listed = {"names": list(columns.names), "inputs": list(columns.inputs)}
            columns, names = columns.model_copy(update=listed), list(names)
        changes = {"source": columns, "feature_names": names, "is_sparse": is_sparse}
        return self.model_copy(update=changes)
