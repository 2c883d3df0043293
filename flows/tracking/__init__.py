"""Everything that speaks to Prefect: tracked runs, artifacts, the server and its deployments."""

import os

# Prefect decides on telemetry while it is being imported, so this cannot wait for a function.
os.environ.setdefault("DO_NOT_TRACK", "1")
