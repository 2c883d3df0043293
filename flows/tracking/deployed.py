"""The flows behind the four deployments. Each calls the public function of its name.

Their names and parameter names are public. Prefect makes a form of each signature and docstring.
"""

import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from prefect import get_run_logger
from prefect.context import FlowRunContext
from prefect.flows import Flow
from prefect.states import Failed
from pydantic import Field

from gatewright import flows as commands
from gatewright.flows.inference.options import ImageShardOptions, InferOptions, PreprocessOptions
from gatewright.flows.monitor import Monitor
from gatewright.flows.options import DEVICE_OPTIONS, Compute
from gatewright.flows.tracking.artifacts import publish
from gatewright.flows.tracking.flow_monitor import FlowMonitor
from gatewright.flows.tracking.flow_runs import Ending, as_flow, deployed_run
from gatewright.flows.tracking.forms import Values, filled, group, typed
from gatewright.flows.tracking.workplace import SAMPLE, Workplace
from gatewright.flows.training.settings import TrainSettings
from gatewright.storage import runs
from gatewright.storage.errors import GatewrightError
from gatewright.storage.locations import Location
from gatewright.storage.tables.options import TRAINING_ONLY_OPTIONS, ShardOptions
from gatewright.storage.tables.schema import INHERITED_OPTIONS

RETRY_NOTE = "The work so far is saved: Retry continues from there."

Required = Annotated[str, Field(min_length=1)]
Overwrite = Annotated[bool, Field(description="Replace an output that exists.")]
Resume = Annotated[bool, Field(description="Continue the stopped run that wrote to this output.")]
ComputeGroup = Annotated[Values, group(Compute), Field(description="Where the work runs.")]
ReadingGroup = Annotated[
    Values, group(ShardOptions), Field(description="How to read a table that is not yet a dataset.")
]
# Never changed, so it is safe as a default.
BLANK: Values = {}


def _deployed(function: Callable[..., Ending]) -> Flow[..., Ending]:
    @functools.wraps(function)
    def tidied(*values: Any, **named: Any) -> Ending:
        return function(*map(typed, values), **{name: typed(v) for name, v in named.items()})

    return as_flow(function.__name__, tidied)


@_deployed
def shard(
    source: Required = SAMPLE,
    dataset: str = "",
    overwrite: Overwrite = False,
    reading: ReadingGroup = BLANK,
    images: Annotated[Values, group(ImageShardOptions, without=ShardOptions.model_fields)] = BLANK,
    compute: Annotated[Values, group(Compute, without=DEVICE_OPTIONS)] = BLANK,
) -> Ending:
    """Store a table or images as zarr, so that they need not be read again.

    Args:
        source: Path or URL of delimited text, Parquet, LIBSVM, IDX or .npz, or of a folder of
            such parts or of images. The sample is 1,437 handwritten digits.
        dataset: The folder to write. Blank: a new one, which the run's summary names.
        images: The size at which image files are stored.
        compute: Where a large source of several parts is read.
    """

    def work(place: Workplace) -> object:
        return commands.shard(
            place.table(source),
            place.output(dataset, "dataset.zarr"),
            overwrite=overwrite or not dataset,
            track=True,
            **filled(reading, images, compute),
        )

    return _run("shard", work)


@_deployed
def train(
    data: Required = SAMPLE,
    test: str = "",
    test_labels: str = "",
    out: str = "",
    overwrite: Overwrite = False,
    resume: Resume = False,
    reading: ReadingGroup = BLANK,
    settings: Annotated[Values, group(TrainSettings)] = BLANK,
    compute: ComputeGroup = BLANK,
) -> Ending:
    """Fit a logistic regression.

    Args:
        data: Path or URL of a dataset, or of a table such as a CSV file. For a table with a
            header, name its label column under `reading`. The sample is 1,437 handwritten
            digits, with 360 more to test on.
        test: Data to measure the accuracy on. May be blank.
        test_labels: Labels of the test data, if they are kept apart.
        out: Folder for the model and its records. Blank: a new one, which the run's summary names.
        settings: The objective and how it is minimised. The defaults suit most data.
    """

    def work(place: Workplace) -> object:
        folder = place.output(out, "run")
        continues = place.is_retry and (Location(folder) / runs.CHECKPOINT).exists()
        held_out = place.table(test or (SAMPLE if data == SAMPLE else ""), held_out=True)
        return commands.train(
            place.table(data),
            out=folder,
            resume=continues or (resume and bool(out)),
            overwrite=not continues and (overwrite or not out),
            track=True,
            **filled({"test": held_out, "test_labels": test_labels}, settings, reading, compute),
        )

    return _run("train", work)


@_deployed
def predict(
    run: Required = SAMPLE,
    data: Required = SAMPLE,
    out: str = "",
    overwrite: Overwrite = False,
    reading: Annotated[
        Values, group(ShardOptions, without=TRAINING_ONLY_OPTIONS, inherited=INHERITED_OPTIONS)
    ] = BLANK,
    compute: ComputeGroup = BLANK,
) -> Ending:
    """Apply a trained model to a table.

    Args:
        run: The folder that a training run wrote; its summary names it. The sample is trained
            on handwritten digits first.
        data: Path or URL of a table or a dataset. The sample is 360 other digits.
        out: A .csv, .parquet or .npy to write. Blank: a new .csv, which the run's summary names.
        reading: Only needed if this file is written differently from the training data.
    """

    def work(place: Workplace) -> object:
        return commands.predict(
            place.trained_run(run),
            place.table(data, held_out=True),
            out=place.output(out, "predictions.csv"),
            overwrite=overwrite or not out,
            track=True,
            **filled(reading, compute),
        )

    return _run("predict", work)


@_deployed
def infer(
    model: Required = SAMPLE,
    images: Required = SAMPLE,
    out: str = "",
    overwrite: Overwrite = False,
    resume: Resume = False,
    settings: Annotated[Values, group(InferOptions)] = BLANK,
    preprocessing: Annotated[Values, group(PreprocessOptions)] = BLANK,
    compute: ComputeGroup = BLANK,
) -> Ending:
    """Run a convolutional network over a set of images.

    Args:
        model: An ONNX file, a Hugging Face id or a model's folder. The sample reads digits.
        images: A folder, a pattern, a file that lists images, or a stored set. The sample is 360
            handwritten digits.
        out: A .csv, .parquet or .npy to write, or a .zarr for features. Blank: a new one, which
            the run's summary names.
        settings: What is computed for each image.
        preprocessing: How pictures become the model's input. What is blank comes from the model.
    """

    def work(place: Workplace) -> object:
        options = filled(settings, preprocessing, compute)
        gives_features = options.get("features") or options.get("layer")
        return commands.infer(
            place.network(model),
            place.images(images),
            place.output(out, "features.zarr" if gives_features else "predictions.csv"),
            resume=resume or place.is_retry,
            overwrite=overwrite,
            track=True,
            **options,
        )

    return _run("infer", work)


FLOWS = {"shard": shard, "train": train, "predict": predict, "infer": infer}


def _run(command: str, work: Callable[[Workplace], object]) -> Ending:
    context, logger = FlowRunContext.get(), get_run_logger()
    assert context is not None
    assert context.flow_run is not None
    place = Workplace(command, context.flow_run)
    logger.info(f"Relative paths start at {Path.cwd()}. A blank output goes to {place.folder}.")
    monitor = FlowMonitor(Monitor())
    if samples := [name for name, value in (context.parameters or {}).items() if value == SAMPLE]:
        monitor.info(f"Using the sample digits as {' and '.join(samples)}.")
    token = deployed_run.set(monitor)
    try:
        with monitor.showing_progress():
            result = work(place)
    except GatewrightError as error:
        message = f"{error} {RETRY_NOTE}" if _is_resumable(error) else str(error)
        logger.error(message)
        # Prefect would follow that with a traceback of its own code.
        logging.getLogger("prefect.flow_runs").addFilter(
            lambda record: not (record.exc_info and str(record.exc_info[1]) == message)
        )
        return Failed(message=message)
    except BaseException as error:  # Cancel is one
        if _is_resumable(error):
            logger.info(RETRY_NOTE)
        raise
    finally:
        deployed_run.reset(token)
    publish(result)
    return None


def _is_resumable(error: BaseException) -> bool:
    """The stages add a note, worded for the command line, when they have saved their work."""
    return any("--resume" in note for note in getattr(error, "__notes__", []))
