"""The public `predict`."""

from typing import Any

from distributed import Client

from gatewright.flows.arguments import Path, as_model, shown, source_and_options
from gatewright.flows.options import Compute, checked
from gatewright.flows.prediction.stages import PredictRequest, PredictResult, run_prediction
from gatewright.flows.running import run_command
from gatewright.flows.training.result import TrainResult
from gatewright.storage.errors import InputError
from gatewright.storage.locations import Location
from gatewright.storage.tables.options import TRAINING_ONLY_OPTIONS


def predict(
    run: Path | TrainResult,
    data: Any,
    *,
    out: Path | None = None,
    labels: Any = None,
    device: str = "auto",
    workers: int | None = None,
    scheduler: str | None = None,
    tls: Path | None = None,
    client: Client | None = None,
    bitstream: Path | None = None,
    device_memory: int | str | None = None,
    overwrite: bool = False,
    track: bool | None = None,
    progress: bool = True,
    **reading: Any,
) -> PredictResult:
    """Apply a trained model: `predict(run, X)` or `predict("run", "new.csv", out="p.csv")`.

    `run` is a run folder or what `train` returned. `data` is read with the columns, classes and
    scaling of the training data; `reading` takes options for the file, such as `encoding`.
    Without `out`, the result holds the predictions. With labels, it holds an evaluation.
    """
    arguments = dict(locals())
    source, options = source_and_options(data, arguments)
    for name in TRAINING_ONLY_OPTIONS & reading.keys():
        raise InputError(f"The run already fixes {name}. Leave it out.")
    model, model_files = as_model(run)
    request = PredictRequest(
        model=model,
        data=source,
        out=None if out is None else Location(out),
        reading=options,
        compute=checked(Compute, arguments),
        overwrite=overwrite,
        model_files=model_files,
        client=client,
    )
    return run_command(
        "predict",
        lambda monitor: run_prediction(request, monitor),
        shown(arguments),
        track=track,
        progress=progress,
    )
