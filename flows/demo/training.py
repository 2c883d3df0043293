"""The demo's first half: logistic regression on the digits."""

from pathlib import Path

from gatewright.flows.demo.digits import write_digit_tables
from gatewright.flows.monitor import Monitor
from gatewright.flows.options import Compute
from gatewright.flows.training.result import TrainResult
from gatewright.flows.training.settings import TrainSettings
from gatewright.flows.training.stages import TrainRequest, run_training
from gatewright.storage.locations import Location
from gatewright.storage.tables.options import ShardOptions

# Small shards give every worker a share of these few rows.
READING = ShardOptions(divide_by=16, shard_rows=256)


def run_training_demo(folder: Path, monitor: Monitor, compute: Compute) -> TrainResult:
    """Writes the two tables and `digits-run/` into `folder`, replacing earlier ones."""
    training, test = write_digit_tables(folder)
    request = TrainRequest(
        data=training,
        out=Location(folder / "digits-run"),
        settings=TrainSettings(),
        compute=compute,
        reading=READING,
        test=test,
        overwrite=True,
    )
    return run_training(request, monitor)
