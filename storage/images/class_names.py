"""A model's class names: read from the files that they circulate in, and matched with labels."""

import ast
import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from gatewright.storage.errors import InputError
from gatewright.storage.locations import Location

WORDNET_ID = re.compile(r"n\d{8}")
IMAGENET_CLASSES = 1000
_WITH_WORDNET_ID = re.compile(r"(n\d{8})(?:[\s,;:]+(.+))?")
_NUMBERED = re.compile(r'"?(\d+)"?\s*[\s,;:|]\s*(.+)')
# NumPy's savetxt writes 7 as 7.000000000000000000e+00.
_NUMBER = re.compile(r"\+?\d+(\.\d*)?([eE][+-]?\d+)?", re.ASCII)
_NAME_HEADERS = ("name", "class_name", "display_name", "label", "class", "category")
_AMBIGUOUS = -1


@dataclass(frozen=True)
class Classes:
    count: int
    names: tuple[str, ...] | None = None
    wordnet_ids: tuple[str, ...] | None = None

    def match(self, labels: Iterable[str]) -> dict[str, int]:
        """The class of each label that names exactly one.

        All labels are read the same way, the one that fits most: "7" may be a name or an index.
        """
        distinct = sorted(set(labels))
        readings = (self._by_name(distinct), self._by_index(distinct), self._by_wordnet(distinct))
        return max(readings, key=len)

    def _by_name(self, labels: list[str]) -> dict[str, int]:
        names = list(enumerate(self.names or ()))
        exact = _unique((name, index) for index, name in names)
        loose = _unique((_plain(name), index) for index, name in names)
        synonyms = _unique((_plain(word), at) for at, name in names for word in name.split(","))
        similar = synonyms | loose
        found = {
            label: exact.get(label, similar.get(_plain(label), _AMBIGUOUS)) for label in labels
        }
        return {label: index for label, index in found.items() if index != _AMBIGUOUS}

    def _by_index(self, labels: list[str]) -> dict[str, int]:
        found = {label: _whole_number(label) for label in labels}
        return {label: at for label, at in found.items() if at is not None and at < self.count}

    def _by_wordnet(self, labels: list[str]) -> dict[str, int]:
        ids = {label: found[0] for label in labels if (found := WORDNET_ID.match(label))}
        order: Sequence[str] = self.wordnet_ids or ()
        if not order and len(set(ids.values())) == self.count == IMAGENET_CLASSES:
            order = sorted(set(ids.values()))  # ImageNet numbers its classes in this order.
        known = {wordnet_id: index for index, wordnet_id in enumerate(order)}
        return {label: known[found] for label, found in ids.items() if found in known}


def classes_from(names: Sequence[str], count: int, source: str) -> Classes:
    if len(names) != count:
        hint = " Remove any header or background line." if len(names) > count else ""
        raise InputError(
            f"{source} has {len(names):,} class names, but the model has {count:,} classes. "
            f"Give one name for each, in order.{hint}"
        )
    synsets = [found for name in names if (found := _WITH_WORDNET_ID.fullmatch(name))]
    if len(synsets) < count:
        return Classes(count, tuple(names))
    ids = tuple(synset[1] for synset in synsets)
    return Classes(count, tuple(_unquoted(synset[2] or synset[1]) for synset in synsets), ids)


def read_class_names(file: Location, count: int) -> Classes:
    """One name on each line, perhaps after its number or WordNet id; or a JSON list or object."""
    text = read_text(file).strip()
    is_structured = file.suffix == ".json" or (text[:1] + text[-1:] in ("{}", "[]"))
    if is_structured:
        names = _from_structure(text, file)
    else:
        names = _from_table(text, count) or _from_lines(text, file, count)
    return classes_from(names, count, str(file))


def read_text(file: Location) -> str:
    try:
        text = file.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise _not_utf8(file) from error
    if "\0" in text:
        raise _not_utf8(file)
    return re.sub(r"\r\n?", "\n", text)


def _not_utf8(file: Location) -> InputError:
    return InputError(f"{file} is not UTF-8 text. Save it as UTF-8.")


def _from_table(text: str, count: int) -> list[str] | None:
    """The column that a header calls the names, in the order of any column of class numbers."""
    for delimiter in "\t;,":
        cells = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        with suppress(csv.Error):
            rows = [[cell.strip() for cell in row] for row in cells if "".join(row).strip()]
            if len(rows) <= count or len({len(row) for row in rows[-count - 1 :]}) > 1:
                continue
            header, *body = rows[-count - 1 :]
            columns = dict(zip(map(str.lower, header), zip(*body, strict=True), strict=True))
            titled = [columns[title] for title in _NAME_HEADERS if title in columns]
            names = next((c for c in titled if _class_numbers(c) is None), None)
            if names is not None:
                numbers = next(filter(None, map(_class_numbers, columns.values())), range(count))
                return [name for _, name in sorted(zip(numbers, names, strict=True))]
    return None


def _class_numbers(texts: Sequence[str]) -> list[int] | None:
    """The numbers, if they count from 0 or 1 in some order."""
    numbers = [number for text in texts if (number := _whole_number(text)) is not None]
    counts = (list(range(first, first + len(texts))) for first in (0, 1))
    return numbers if sorted(numbers) in counts else None


def _whole_number(text: str) -> int | None:
    return int(float(text)) if _NUMBER.fullmatch(text) and float(text).is_integer() else None


def _from_lines(text: str, file: Location, count: int) -> list[str]:
    lines = [line for row in text.split("\n") if (line := row.strip().rstrip(",").strip())]
    if len(lines) == 1 and count > 1:
        return [cell.strip() for cell in next(csv.reader(lines, skipinitialspace=True))]
    numbered = [found for line in lines if (found := _NUMBERED.fullmatch(line))]
    numbers = sorted(int(found[1]) for found in numbered)
    # What else there is beside a full set of numbered lines is a title or a header.
    if numbers in (list(range(count)), list(range(1, count + 1))):
        return [_unquoted(found[2]) for found in sorted(numbered, key=lambda found: int(found[1]))]
    if len(numbered) == len(lines) == count and numbers[0] == 0:
        raise InputError(f"{file} skips or repeats a class number. Number from 0 to {count - 1}.")
    return [_unquoted(line) for line in lines]


def _from_structure(text: str, file: Location) -> list[str]:
    try:
        is_json = file.suffix == ".json"
        content = json.loads(text) if is_json else ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError) as error:
        raise InputError(f"{file} is not a valid list or object ({error}). Correct it.") from error
    if isinstance(content, dict):
        content = _in_order(content.get("id2label", content))
    # Keras pairs each name with its WordNet id.
    rows = content if isinstance(content, list) else [None]
    parts = [row if isinstance(row, list) else [row] for row in rows]
    if not all(isinstance(part, str | int) for row in parts for part in row):
        raise InputError(
            f"{file} holds no class names. Give a list of names, or an object that maps each "
            "class's number, from 0, to its name."
        )
    return [" ".join(map(str, row)) for row in parts]


def _in_order(names: Any) -> list[Any] | None:
    if not isinstance(names, dict):
        return None
    numbers = [str(number) for number in range(len(names))]
    for pairs in (names.items(), zip(names.values(), names, strict=True)):
        by_number = {str(number): name for number, name in pairs}
        if by_number.keys() == set(numbers):
            return [by_number[number] for number in numbers]
    return None


def _unquoted(text: str) -> str:
    if len(text) > 2 and text[0] == text[-1] == '"':
        return text[1:-1].replace('""', '"').strip()
    return text


def _plain(name: str) -> str:
    return " ".join(re.split(r"[\s_-]+", unicodedata.normalize("NFC", name).casefold())).strip()


def _unique(pairs: Iterable[tuple[str, int]]) -> dict[str, int]:
    table: dict[str, int] = {}
    for key, index in pairs:
        table[key] = index if table.get(key, index) == index else _AMBIGUOUS
    return table
