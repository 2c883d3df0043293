"""Registers the deployments, then starts a process for each of their runs until SIGTERM."""

import asyncio
import os
import sys
from pathlib import Path

from prefect.deployments.runner import RunnerDeployment
from prefect.runner import Runner
from prefect.types.entrypoint import EntrypointType

from gatewright.flows.tracking.artifacts import as_markdown
from gatewright.flows.tracking.children import stop_with_parent
from gatewright.flows.tracking.deployed import FLOWS

POLL_SECONDS = 1


async def _serve(ready_descriptor: int) -> None:
    # Users' schedules stay as they are while the deployments are not served.
    runner = Runner(name="gatewright", query_seconds=POLL_SECONDS, pause_on_shutdown=False)
    for name, flow in FLOWS.items():
        summary = (flow.description or "").partition("\n")[0]
        description = (
            f"{summary}\n\n"
            "**Quick run** starts a sample job, and **Custom run** opens the form. "
            f"Relative paths start at {as_markdown(Path.cwd())}, where `gatewright serve` runs."
        )
        deployment = RunnerDeployment.from_flow(
            flow, name, description=description, entrypoint_type=EntrypointType.MODULE_PATH
        )
        await runner.aadd_deployment(deployment)
    os.write(ready_descriptor, b"ready")
    os.close(ready_descriptor)
    await runner.start()


if __name__ == "__main__":
    stop_with_parent()
    asyncio.run(_serve(int(sys.argv[1])))
