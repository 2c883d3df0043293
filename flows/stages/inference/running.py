"""A prepared job on the workers: its answers one after another, in memory, or in a file."""

import importlib
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace

from gatewright.flows.progress import Monitor
from gatewright.flows.resources import Resources
from gatewright.flows.stages.inference.dispatch import Dispatcher
from gatewright.flows.stages.inference.job import Job
from gatewright.flows.stages.inference.result import InferResult
from gatewright.flows.stages.inference.tally import Tally
from gatewright.storage.images.answers import Answers
from gatewright.storage.images.runs import StoredRun


def in_memory(job: Job, resources: Resources, monitor: Monitor) -> InferResult:
    tally = Tally(job, monitor)
    parts = monitor.stage("infer", lambda: list(answers_of(tally, resources, monitor)))
    return replace(tally.result(None), predictions=job.form.in_memory(Answers.joined(parts)))


def into_file(job: Job, run: StoredRun, resources: Resources, monitor: Monitor) -> InferResult:
    run.output.spare(job.network.model.files)
    if (summary := run.finished_summary(job.settings(), job.images)) is not None:
        monitor.info(f"{run.output.target} is already complete.")
        for warning in summary["warnings"]:
            monitor.warn(warning)
        return InferResult.from_summary(summary | {"warnings": list(monitor.warnings)})
    tally = Tally(job, monitor)
    tally.resume(run.saved_answers())

    def infer() -> None:
        with closing(answers_of(tally, resources, monitor, run)) as parts:
            next(parts)
            # `write` needs it, and until then this thread only waits for the devices.
            importlib.import_module("gatewright.storage.prediction_table")
            for _ in parts:
                pass

    if tally.done < job.images.count:
        monitor.stage("infer", infer)
    monitor.stage("write", lambda: run.write(job.form, job.provenance(tally.failed)))
    result = tally.result(run.output.target, run.devices)
    run.record(result.summary())
    return result


def answers_of(
    tally: Tally, resources: Resources, monitor: Monitor, run: StoredRun | None = None
) -> Generator[Answers, None, None]:
    """For the images that the tally lacks, in order. Each goes to the `run`'s journal first."""
    job = tally.job
    plan = job.plan()
    monitor.progress(tally.done, job.images.count, "starting the devices")
    with job.network.pool(resources.cluster, plan.feeding, monitor) as pool:
        tally.start_clock()
        dispatcher = Dispatcher(pool, job.network.model.network, job.images, plan, monitor)
        for answers in dispatcher.answers(start=tally.done):
            answers = answers.worded()
            if run is not None:
                run.add(answers, pool.devices)
            tally.add(answers)
            note = f"{tally.done:,} of {job.images.count:,}, {tally.rate():,.0f} images/s"
            monitor.progress(tally.done, job.images.count, note)
            yield answers
        tally.workers = dispatcher.shares()
