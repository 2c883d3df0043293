"""An inference run on disk: its journal, its output, and the record that says what made it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from gatewright.storage.errors import (
    DamagedDataError,
    GatewrightError,
    InputError,
    OutputExistsError,
    note_saved_work,
)
from gatewright.storage.images.answer_files import AnswerForm, output_at, write_output
from gatewright.storage.images.answers import Answers
from gatewright.storage.images.image_set import ImageSet, stamp_of
from gatewright.storage.images.journal import REMEDY, Header, Journal
from gatewright.storage.images.named_outputs import OUTPUTS
from gatewright.storage.images.records import Record, read_record
from gatewright.storage.layouts import DATASET
from gatewright.storage.locations import Location
from gatewright.storage.outputs import FileOutput, FolderOutput
from gatewright.storage.wording import setting

RECORD_ENDING = ".gatewright.json"
_SCORES = {True: "multi-label (a sigmoid for each class)", None: "single-label (a softmax)"}


class UnsuitableImagesError(InputError):
    """Resuming would meet the same images, so no answers are kept."""


class RunSettings(BaseModel):
    """What the output depends on; devices and batch sizes may change.

    The preprocessing comes as further fields. A description says that its field has changed.
    """

    model_config = ConfigDict(extra="allow")

    features: bool
    layer: str | None
    outputs: list[str] | None = Field(description=f"it had other {setting('outputs')}")
    model: str = Field(description="it had another model")
    precision: str
    images: int = Field(description="it had {earlier} images, not {now}")
    image_names: str = Field(description="its images had other names or another order")
    image_content: str = Field(description="an image's content, size or time has changed since")
    top_k: int
    multi_label: bool | None = Field(description="its scores were {earlier}, and are now {now}")
    class_names: str = Field(description="it had other class names")
    labels: str = Field(description="it had other labels")
    expect: str | None = Field(description=f"it had another {setting('expect')}")


class RunRecord(Record):
    """Lies beside a finished output, and says what made it."""

    result: dict[str, Any]
    settings: dict[str, Any]
    output_stamp: str


class StoredRun:
    """Answers go to a journal, and the output is written from it once all are there."""

    def __init__(
        self, output: FileOutput | FolderOutput, *, of_features: bool, resume: bool, overwrite: bool
    ) -> None:
        self._of_features = of_features
        self._out, self.output = output.target, output
        self._journal = Journal(output)
        self._record = self._out.parent / f"{self._out.name}{RECORD_ENDING}"
        if not (resume or overwrite) and self._journal.has_answers():
            raise OutputExistsError(
                f"A stopped run has done part of {self._out}. Pass {setting('resume', True)} to "
                f"continue it, or {setting('overwrite', True)} to start again."
            )
        self._stopped = self._journal.find() if resume else None
        self._finished = self._find_record() if resume and not self._stopped else None
        may_replace = overwrite or bool(self._stopped and self._stopped.may_replace)
        if not may_replace and self._finished is None:
            output.keep_existing()
        self._header = Header(settings={}, may_replace=may_replace)
        self._is_open = False

    def finished_summary(self, settings: RunSettings, images: ImageSet) -> dict[str, Any] | None:
        """The result of the same run, if it had ended. Raises if an earlier run was another."""
        self._header.settings = settings.model_dump()
        earlier = self._stopped or self._finished
        change = earlier and _first_change(images, earlier.settings, self._header.settings)
        if change and (self._stopped or not self._header.may_replace):
            raise InputError(
                f"Cannot resume the run for {self._out}: {change}. Undo that. {REMEDY}."
            )
        if change or self._finished is None:
            return None
        self._journal.remove()
        return self._finished.result

    def saved_answers(self) -> Iterable[Answers]:
        self._is_open = True
        if self._stopped is None:
            self._journal.begin(self._header)
            return ()
        self._header.devices = self._stopped.devices
        return self._journal.take_over()

    def add(self, answers: Answers, devices: list[str]) -> None:
        if new := sorted(set(devices) - set(self._header.devices)):
            self._header.devices = (*self._header.devices, *new)
            self._journal.write_header(self._header)
        self._journal.add(answers)

    @property
    def devices(self) -> tuple[str, ...]:
        """Of this run and of those that it continues."""
        return self._header.devices

    def record(self, summary: dict[str, Any]) -> None:
        """The last step, after `write`."""
        settings = self._header.settings
        record = RunRecord(result=summary, settings=settings, output_stamp=self._stamp())
        self._record.write_bytes(record.to_bytes())
        self._journal.remove()

    def stop(self, error: BaseException, *, resumes_unasked: bool) -> None:
        """Keep what a later run can use."""
        if not self._is_open:
            return
        if isinstance(error, UnsuitableImagesError):
            self._journal.remove()
            return
        for step in (self._journal.save, self._journal.release):
            with suppress(GatewrightError):  # The disk may be what failed.
                step()
        if rows := self._journal.rows:
            done = f"{rows:,} of {self._header.settings['images']:,} images are done."
            note_saved_work(error, done, resumes_unasked=resumes_unasked)

    def write(self, form: AnswerForm, provenance: dict[str, Any]) -> None:
        self._journal.save()
        self.output.confirm()
        # From here on the output may exist, and a run that resumes must be free to write it again.
        self._journal.write_header(self._header.model_copy(update={"may_replace": True}))
        try:
            self._record.remove_file()
            write_output(form, self._journal.read, self.output, provenance)
        except BaseException:
            # What lies there by the time that the run resumes will be another command's result.
            with suppress(GatewrightError):
                if not self.output.exists():
                    self._journal.write_header(self._header)
            raise

    def _stamp(self) -> str:
        if self._out.suffix != ".zarr":
            return stamp_of(self._out)
        return stamp_of(self._out / (DATASET if self._of_features else OUTPUTS).manifest)

    def _find_record(self) -> RunRecord | None:
        if self._record.exists() and self._out.exists():
            with suppress(DamagedDataError):
                record = read_record(RunRecord, self._record, REMEDY)
                return record if record.output_stamp == self._stamp() else None
        return None


@contextmanager
def claim_run(
    out: Location,
    sources: Sequence[Location],
    *,
    of_features: bool,
    resume: bool,
    overwrite: bool,
    resumes_unasked: bool = False,
) -> Iterator[StoredRun]:
    """Claims the output, and checks at once that the run may write there."""
    with output_at(out, sources, of_features=of_features) as output:
        run = StoredRun(output, of_features=of_features, resume=resume, overwrite=overwrite)
        try:
            yield run
        except BaseException as error:
            run.stop(error, resumes_unasked=resumes_unasked)
            raise


def _first_change(images: ImageSet, earlier: dict[str, Any], now: dict[str, Any]) -> str | None:
    earlier = {"precision": "float32"} | earlier
    # A run that names no background dropped alpha. For opaque images, any would have done.
    if "background" in now.keys() - earlier.keys() and not images.shows_background():
        earlier = earlier | {"background": now["background"]}
    for name in now | earlier:
        before, after = earlier.get(name), now.get(name)
        if before != after:
            if name == "multi_label":
                before, after = _SCORES[before], _SCORES[after]
            field = RunSettings.model_fields.get(name)
            change = (
                field and field.description
            ) or f"it had {setting(name)} {{earlier}}, not {{now}}"
            return change.format(earlier=before, now=after)
    return None
