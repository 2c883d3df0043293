"""The public `train`."""

from typing import Any, Literal

from distributed import Client

from gatewright.flows.arguments import Path, as_model, as_source, shown, source_and_options
from gatewright.flows.options import Compute, checked
from gatewright.flows.running import run_command
from gatewright.flows.training.result import TrainResult
from gatewright.flows.training.settings import (
    DEFAULT_TOL,
    Loss,
    Penalize,
    SolverName,
    TrainSettings,
)
from gatewright.flows.training.stages import TrainRequest, run_training
from gatewright.storage.locations import Location


def train(
    data: Any,
    labels: Any = None,
    *,
    out: Path | None = None,
    test: Any = None,
    test_labels: Any = None,
    sample_weight: Any = None,
    loss: Loss = "softmax",
    solver: SolverName = "momentum",
    l2: float | None = None,
    l1: float = 0.0,
    penalize: Penalize = "raw",
    class_weight: Literal["balanced"] | None = None,
    fit_intercept: bool = True,
    iterations: int | None = None,
    tol: float = DEFAULT_TOL,
    learning_rate: float | None = None,
    momentum: float | None = None,
    warm_start: Path | TrainResult | None = None,
    device: str = "auto",
    workers: int | None = None,
    scheduler: str | None = None,
    tls: Path | None = None,
    client: Client | None = None,
    bitstream: Path | None = None,
    device_memory: int | str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    track: bool | None = None,
    progress: bool = True,
    **reading: Any,
) -> TrainResult:
    """Fit a logistic regression: `train(X, y)` or `train("table.csv", label="y", out="run")`.

    `data` and `test` are each a dataset, a file, an array, a data frame or an `(X, y)` pair.
    `labels` and `test_labels` are arrays or files. `reading` takes the options of `shard`, such
    as `label` and `divide_by`. Without `out`, nothing is stored. The other arguments are the
    flags of `gatewright train`; `client` is a Dask client whose workers to use.
    """
    arguments = dict(locals())
    source, options = source_and_options(data, arguments)
    test_source, test_file = (None, test_labels) if test is None else as_source(test, test_labels)
    request = TrainRequest(
        data=source,
        out=None if out is None else Location(out),
        settings=checked(TrainSettings, arguments),
        compute=checked(Compute, arguments),
        reading=options,
        test=test_source,
        test_labels=test_file,
        warm_start=None if warm_start is None else as_model(warm_start)[0],
        resume=resume,
        overwrite=overwrite,
        client=client,
    )
    return run_command(
        "train",
        lambda monitor: run_training(request, monitor),
        shown(arguments),
        track=track,
        progress=progress,
    )
