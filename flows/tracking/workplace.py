"""Where a deployment's run writes by default, and the sample files that it may ask for."""

from pathlib import Path

from prefect.client.schemas.objects import FlowRun

from gatewright.flows.demo.digits import write_digit_tables
from gatewright.flows.demo.inference import demo_network, write_digit_images
from gatewright.flows.training.api import train
from gatewright.storage import runs
from gatewright.storage.locations import Location

SAMPLE = "sample:digits"
RUNS_FOLDER = "gatewright-runs"


class Workplace:
    """A folder that belongs to one flow run. A retry of the run gets the same one."""

    def __init__(self, command: str, flow_run: FlowRun) -> None:
        assert flow_run.created is not None
        # An id begins with the time, so its end is what tells runs apart.
        name = f"{command}-{flow_run.created:%Y%m%d}-{flow_run.id.hex[-12:]}"
        self.folder = Path(RUNS_FOLDER, name).absolute()
        self.is_retry = flow_run.run_count > 1

    def output(self, given: str, default_name: str) -> str:
        return given or str(self.folder / default_name)

    def table(self, given: str, *, held_out: bool = False) -> str:
        if given != SAMPLE:
            return given
        training, test = write_digit_tables(self.folder / "sample")
        return str(test if held_out else training)

    def trained_run(self, given: str) -> str:
        if given != SAMPLE:
            return given
        run = self.folder / "sample" / "run"
        if not (run / runs.MANIFEST).exists():
            train(self.table(SAMPLE), out=run, overwrite=True, track=True)
        return str(run)

    def network(self, given: str) -> str:
        return str(demo_network()) if given == SAMPLE else given

    def images(self, given: str) -> str:
        """Written only once, because a run refuses to resume if its images have changed."""
        if given != SAMPLE:
            return given
        folder = self.folder / "sample" / "images"
        if not folder.exists():
            Location(write_digit_images(folder.with_name("unfinished"))).move_to(Location(folder))
        return str(folder)
