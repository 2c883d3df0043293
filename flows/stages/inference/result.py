"""What `infer` returns."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from gatewright.storage.images.answer_files import Predictions as Predictions


@dataclass(frozen=True)
class WorkerShare:
    worker: str
    host: str
    device: str
    rows: int
    busy_seconds: float
    """On the device."""
    decode_seconds: float
    """With all the worker's decoders busy."""


@dataclass(frozen=True)
class Sample:
    """An image's likeliest class."""

    path: str
    class_index: int
    name: str | None
    probability: float


@dataclass(frozen=True)
class Failure:
    path: str
    error: str


@dataclass(frozen=True, kw_only=True)
class InferResult:
    images: int
    failed: int
    devices: list[str]
    seconds: float
    top1: float | None = None
    """The share of right answers among the `labelled` images."""
    top5: float | None = None
    labelled: int = 0
    """Images that have a label and could be read."""
    images_per_second: float
    """From the moment that the workers were ready until the output was written."""
    resumed: int = 0
    """Images that an earlier run had done."""
    mismatch: str | None = None
    """How the output differs from the file given as `expect`."""
    model: str
    precision: str = "float32"
    """That of the model's float layers."""
    preprocessing: dict[str, Any] | None
    out: str | None
    samples: list[Sample] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    """The first few."""
    workers: list[WorkerShare] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    predictions: Predictions | None = field(default=None, repr=False)
    """Only when no `out` was given."""

    @classmethod
    def from_summary(cls, values: dict[str, Any]) -> Self:
        kinds = {"samples": Sample, "failures": Failure, "workers": WorkerShare}
        lists = {name: [kind(**entry) for entry in values[name]] for name, kind in kinds.items()}
        fields: dict[str, Any] = values | lists
        return cls(**fields)

    def summary(self) -> dict[str, Any]:
        """What `--json` prints."""
        absent = {"predictions"} if self.labelled else {"predictions", "top1", "top5", "labelled"}
        values = asdict(replace(self, predictions=None))
        return {name: value for name, value in values.items() if name not in absent}
