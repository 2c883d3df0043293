"""The answers of a run so far, kept beside its output until that is written.

The journal is a hidden folder: a manifest, and files of answers that are each written in one step
and named by their first row. Whatever moment a run is killed at, it holds the answers for the
first so many images.
"""

import glob
import time
import zipfile
from collections.abc import Iterator
from typing import Any

from gatewright.storage.errors import DamagedDataError
from gatewright.storage.images.answers import Answers
from gatewright.storage.images.records import Record, read_record
from gatewright.storage.locations import Location
from gatewright.storage.outputs import UNFINISHED, mark_unfinished, refuse_live_writer

MANIFEST = "gatewright-progress.json"
SAVE_SECONDS = 1.0
SAVE_BYTES = 16 << 20
REMEDY = "Pass --overwrite without --resume to start again"


class Header(Record):
    settings: dict[str, Any]
    """Everything that the answers depend on."""
    may_replace: bool
    """Whether a file in the output's place is the run's to replace."""
    devices: tuple[str, ...] = ()


class Journal:
    def __init__(self, output: Location) -> None:
        self.folder = output.parent / f".{output.name}.gatewright-progress"
        self._output = output
        self.rows = 0
        """How many images have their answers saved."""
        self._parts: list[Location] = []
        self._unsaved: list[Answers] = []
        self._saved_at = time.monotonic()

    def find(self) -> Header | None:
        """What an earlier run left, if it saved any answers. Raises if it is still running."""
        if not self.has_answers():
            return None
        return read_record(Header, self.folder / MANIFEST, REMEDY)

    def has_answers(self) -> bool:
        if (self.folder / UNFINISHED).exists():
            refuse_live_writer(self.folder)
        return (self.folder / MANIFEST).exists() and self._part(0).exists()

    def begin(self, header: Header) -> None:
        self.remove()
        self._claim()
        self.write_header(header)

    def take_over(self) -> Iterator[Answers]:
        """The saved answers, up to any file that a power cut has damaged."""
        self._claim()
        while (part := self._part(self.rows)).exists():
            try:
                answers = _read(part)
            except DamagedDataError:
                return
            self._parts.append(part)
            self.rows = answers.stop
            yield answers

    def write_header(self, header: Header) -> None:
        (self.folder / MANIFEST).write_bytes(header.to_bytes())

    def add(self, answers: Answers) -> None:
        self._unsaved.append(answers)
        is_large = sum(part.size_bytes for part in self._unsaved) > SAVE_BYTES
        if is_large or not self.rows or time.monotonic() - self._saved_at > SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        if self._unsaved:
            answers = Answers.joined(self._unsaved)
            part = self._part(answers.start)
            part.write_bytes(answers.to_bytes())
            self._parts.append(part)
            self.rows, self._unsaved, self._saved_at = answers.stop, [], time.monotonic()

    def read(self) -> Iterator[Answers]:
        return map(_read, self._parts)

    def release(self) -> None:
        """Leave what is saved for a later run, even if this one could not read it."""
        if self._part(0).exists():
            (self.folder / UNFINISHED).remove()
        else:
            self.remove()

    def remove(self) -> None:
        (self.folder / MANIFEST).remove()
        self.folder.remove()
        self.rows, self._parts, self._unsaved = 0, [], []

    def _claim(self) -> None:
        mark_unfinished(self.folder)
        # A run that was killed while it wrote the output has left half of one.
        if (output := self._output.local_path) is not None:
            for half in output.parent.glob(f".{glob.escape(output.name)}.????????.partial"):
                Location(half).remove()

    def _part(self, start: int) -> Location:
        return self.folder / f"{start:012}.npz"


def _read(part: Location) -> Answers:
    content = part.read_bytes()
    try:
        return Answers.from_bytes(content)
    except (ValueError, KeyError, EOFError, NotImplementedError, zipfile.BadZipFile) as error:
        raise DamagedDataError(f"{part} is damaged. Run again with --resume.") from error
