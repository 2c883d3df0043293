"""What is known of a run's answers so far. It does not grow with their number."""

import time
from collections.abc import Iterable

from gatewright.flows.progress import Monitor
from gatewright.flows.stages.inference.job import Job
from gatewright.flows.stages.inference.labelling import TOP, Truth
from gatewright.flows.stages.inference.result import Failure, InferResult, Sample, WorkerShare
from gatewright.storage.images.answers import NO_CLASS, Answers
from gatewright.storage.images.portions import Errors
from gatewright.storage.images.runs import UnsuitableImagesError
from gatewright.storage.locations import Location
from gatewright.storage.wording import setting

MOST_SAMPLES = 10
MOST_FAILURES = 50
# So many images may be out of range in any set, if they are no more than half of it.
FEW_OUT_OF_RANGE = 3
# With fewer images than this, a score no better than guessing may be bad luck.
ENOUGH_TO_DOUBT = 20


class Tally:
    def __init__(self, job: Job, monitor: Monitor) -> None:
        self.job, self._monitor = job, monitor
        self.done = self.failed = self._resumed = self._out_of_range = 0
        self._labelled = self._top1 = self._top5 = 0
        self.workers: list[WorkerShare] = []
        self._samples: list[Sample] = []
        self._first_errors: Errors = {}
        self.start_clock()

    def start_clock(self) -> None:
        self._ready_at = time.perf_counter()

    def rate(self) -> float:
        return (self.done - self._resumed) / (time.perf_counter() - self._ready_at)

    def resume(self, saved: Iterable[Answers]) -> None:
        for answers in saved:
            self.add(answers)
        if self.done:
            self._resumed = self.done
            self._monitor.info(f"Resuming after {self.done:,} of {self.job.images.count:,} images.")

    def add(self, answers: Answers) -> None:
        self.done = answers.stop
        self.failed += len(answers.errors)
        self._out_of_range += answers.out_of_range
        room = MOST_FAILURES - len(self._first_errors)
        self._first_errors.update(list(answers.errors.items())[:room])
        self._refuse_unsuitable_images()
        self._sample(answers)
        if self.job.truth is not None:
            self._score(answers, self.job.truth[answers.start : answers.stop])
        if self.job.expectation is not None:
            self.job.expectation.add(answers)

    def result(self, out: Location | None, earlier_devices: Iterable[str] = ()) -> InferResult:
        job, labelled, expectation = self.job, self._labelled, self.job.expectation
        self._warn(out)
        if expectation is not None and not expectation.differing:
            self._monitor.info(expectation.verdict())
        devices = sorted(share.device for share in self.workers)
        return InferResult(
            images=job.images.count,
            failed=self.failed,
            devices=devices + [device for device in earlier_devices if device not in devices],
            seconds=time.perf_counter() - job.began,
            top1=self._top1 / labelled if labelled else None,
            top5=self._top5 / labelled if labelled else None,
            labelled=labelled,
            images_per_second=self.rate(),
            resumed=self._resumed,
            mismatch=expectation.verdict() if expectation and expectation.differing else None,
            model=job.network.model.source,
            precision=job.network.precision,
            preprocessing=job.feed.record(),
            out=None if out is None else str(out),
            samples=self._samples,
            failures=[Failure(job.images.path(n), why) for n, why in self._first_errors.items()],
            workers=self.workers,
            warnings=list(self._monitor.warnings),
        )

    def _score(self, answers: Answers, truth: Truth) -> None:
        """Only labelled images that could be read count."""
        counts = (truth != NO_CLASS) & (answers.classes[:, 0] != NO_CLASS)
        hits = answers.classes[counts, :TOP] == truth[counts, None]
        self._labelled += len(hits)
        self._top1 += int(hits[:, 0].sum())
        self._top5 += int(hits.sum())

    def _sample(self, answers: Answers) -> None:
        images, classes = self.job.images, self.job.network.classes
        step = -(-images.count // MOST_SAMPLES)
        for row in range(-(-answers.start // step) * step, answers.stop, step):
            if classes is not None and row not in answers.errors:
                index = int(answers.classes[row - answers.start, 0])
                chance = float(answers.probabilities[row - answers.start, 0])
                name = classes.names[index] if classes.names else None
                self._samples.append(Sample(images.path(row), index, name, chance))

    def _refuse_unsuitable_images(self) -> None:
        """Both counts only grow, so it does not matter how the images come in portions."""
        images, count = self.job.images, self.job.images.count
        most = min(max(FEW_OUT_OF_RANGE, count // 10), count // 2)
        if self._out_of_range > most:
            raise UnsuitableImagesError(
                f"The inputs from {images} are far outside the calibrated range of "
                f"{self.job.network.model.source}, so its answers would be wrong (more than "
                f"{most:,} of {count:,} images). Check the preprocessing, run `gatewright "
                "quantize` again on images like these, or use the float32 model."
            )
        if self.failed == count:
            raise UnsuitableImagesError(images.none_usable(self._first_errors, count))

    def _warn(self, out: Location | None) -> None:
        images, network = self.job.images, self.job.network
        if self.failed:
            where = "The column `error` says why"
            if out is None or out.suffix == ".npy":
                where = f"Their rows hold {0 if network.reading.gives_bytes else 'NaN'}"
            elif out.suffix == ".zarr" and not network.reading.by_name:
                where = f"The dataset leaves them out, and {out / 'images.csv'} names them"
            self._monitor.warn(
                f"{self.failed:,} of {images.count:,} images could not be used, "
                f"{images.first_failure(self._first_errors)}. {where}."
            )
        is_chance = network.classes and self._top1 * network.classes.count <= 1.5 * self._labelled
        if is_chance and self._labelled >= ENOUGH_TO_DOUBT:
            self._monitor.warn(
                f"Only {self._top1:,} of {self._labelled:,} answers match their labels, about as "
                "many as by guessing. Check the preprocessing, and that labels number the classes "
                "as the model does. If the folders are not classes, pass "
                f"{setting('labels', 'none')}."
            )
