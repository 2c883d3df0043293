"""The features of a set of images, computed once and then kept."""

from collections.abc import Callable

from gatewright.accel.version import VERSION
from gatewright.accel.worker.inference_task import NOT_FINITE, OUT_OF_RANGE
from gatewright.flows.display.text import counted
from gatewright.flows.progress import Monitor, Result
from gatewright.flows.resources import Resources
from gatewright.flows.stages.inference.job import Job
from gatewright.flows.stages.inference.running import into_file
from gatewright.storage.images.feature_cache import CachedFeatures
from gatewright.storage.images.image_set import EncodedSet
from gatewright.storage.images.runs import claim_run
from gatewright.storage.locations import Location
from gatewright.storage.tables.dataset import Dataset
from gatewright.storage.tables.image_features import read_image_rows


def features_of(job: Job, cache: Location, resources: Resources, monitor: Monitor) -> Dataset:
    """What `infer` writes for the job. An extraction that was stopped goes on."""
    images, network = job.images, job.network
    extraction = (network.model.fingerprint, network.precision, job.feed.record())
    kept = CachedFeatures.of(cache, images, extraction, VERSION)
    if (earlier := kept.finished()) and not _has_recovered_image(job, Dataset.open(kept.location)):
        devices = counted(earlier["devices"])
        monitor.info(f"Reusing the features of {images} in {kept.location}, made on {devices}.")
        for warning in earlier["warnings"]:
            monitor.warn(warning)
    else:
        kept.make_room()
        with claim_run(
            kept.location, (), of_features=True, resume=True, overwrite=True, resumes_unasked=True
        ) as run:
            into_file(job, run, resources, _Extracting(monitor))
        kept.remove_superseded()
        monitor.info(f"The features of {images} are kept for the next run in {kept.location}.")
    return Dataset.open(kept.location)


def _has_recovered_image(job: Job, dataset: Dataset) -> bool:
    """An unchanged file may have failed for want of a package, of memory or of a connection."""
    images, framing, rows = job.images, job.feed.framing, read_image_rows(dataset)
    if rows is None or framing is None or not isinstance(images, EncodedSet):
        return False
    unread = [row for row, why in rows.errors.items() if why not in (NOT_FINITE, OUT_OF_RANGE)]
    return images.can_read_any(unread, framing)


class _Extracting(Monitor):
    """Has only the extraction's own warnings, as they are stored with it."""

    def __init__(self, outer: Monitor) -> None:
        super().__init__()
        self._outer = outer

    def stage(self, name: str, work: Callable[[], Result]) -> Result:
        return self._outer.stage("features" if name == "infer" else name, work)

    def progress(self, done: int, total: int | None, note: str = "") -> None:
        self._outer.progress(done, total, note)

    def info(self, message: str) -> None:
        self._outer.info(message)

    def show_warning(self, message: str) -> None:
        self._outer.warn(message)
