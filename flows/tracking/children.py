"""Helper processes that never outlive their parent, however it ends."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import IO

Process = subprocess.Popen[bytes]


@contextmanager
def child_process(
    module: str,
    arguments: Sequence[str],
    environment: Mapping[str, str],
    *,
    grace_seconds: float,
    descriptors: Sequence[int] = (),
    output: IO[bytes] | None = None,
) -> Iterator[Process]:
    """Run a module that calls `stop_with_parent`. On leaving, it and its own children are gone."""
    process = subprocess.Popen(
        [sys.executable, "-m", module, *arguments],
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        # A safe path keeps the user's folder from shadowing our modules.
        env={**os.environ, "PYTHONSAFEPATH": "1", **environment},
        pass_fds=descriptors,
        # Ctrl-C is for the parent, which stops its children in the right order.
        start_new_session=True,
    )
    with process:
        try:
            yield process
        finally:
            try:
                process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(grace_seconds)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def stop_with_parent() -> None:
    """Receive SIGTERM when standard input closes, as it does if the parent is killed."""

    def watch() -> None:
        os.read(sys.stdin.fileno(), 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()
