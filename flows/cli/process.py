"""What a command may do to its own process, and a library may not."""

import atexit
import gc
import importlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType

# Imports make half a million objects that live to the end. Searching them for cycles is wasted.
YOUNG_OBJECTS = 200_000
START_UP_SECONDS = 2
# NumPy's and SciPy's threads otherwise spin for 2^28 cycles after they start, and after each call.
BLAS_SPIN_BITS = "20"
# It speaks only if its input closes without a line.
WATCH = 'trap "" INT TERM; read -r line || printf "%s\\n" "$0" >&2'


class OwnProcess:
    """Click's context has one if the command is all that this process runs."""

    def __init__(self) -> None:
        self._abrupt_code: int | None = None
        self._watcher: subprocess.Popen[bytes] | None = None
        self._is_device_unclaimed: Callable[[], bool] = lambda: False
        atexit.register(self._end)  # The first to be registered runs last.
        os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", BLAS_SPIN_BITS)
        sys.unraisablehook = _interrupt_again
        as_usual = threading.Timer(START_UP_SECONDS, gc.set_threshold, gc.get_threshold())
        as_usual.daemon = True
        gc.set_threshold(YOUNG_OBJECTS)
        as_usual.start()

    def open_device(self, choice: str) -> None:
        """In the background. A failure shows again in the job."""
        from gatewright.accel.cluster.in_process import start_early

        self._is_device_unclaimed = start_early(choice)

    def avoid_needless_imports(self) -> None:
        """Whatever really uses these modules still gets them.

        SciPy imports every part of NumPy. Arrow tries once to import pandas, to ask whether a
        value is pandas' own, and a command has no such values.
        """
        import numpy
        import pyarrow

        for name in ("f2py", "testing"):
            vars(numpy).setdefault(name, _ImportedOnUse(f"numpy.{name}"))
        sys.meta_path.insert(0, finder := _WithoutPandas())
        try:
            pyarrow.scalar(0)
        finally:
            sys.meta_path.remove(finder)

    def explain_sudden_end(self, message: str) -> None:
        """A process that crashes can say nothing, so a shell waits to say it."""
        with suppress(OSError):
            self._watcher = subprocess.Popen(
                ["/bin/sh", "-c", WATCH, message], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL
            )

    @property
    def has_hung_device(self) -> bool:
        from gatewright.accel.cluster.in_process import is_possible

        return not is_possible()

    def end(self, code: int) -> None:
        """A command that never came to use its device does not wait for it to open."""
        if self._is_device_unclaimed():
            self.end_abruptly(code)

    def end_abruptly(self, code: int) -> None:
        """For when a device may still be at work. The exit then does not wait for it."""
        from gatewright.accel.cluster.in_process import abandon_devices

        abandon_devices()
        self._abrupt_code = code

    def _end(self) -> None:
        gc.freeze()
        if self._watcher is not None:
            self._watcher.communicate(b"\n")
        if self._abrupt_code is not None:  # Unloading a runtime under its threads would crash.
            with suppress(OSError):
                sys.stdout.flush()
            os._exit(self._abrupt_code)


def _interrupt_again(lost: "sys.UnraisableHookArgs") -> None:
    """Python drops a Ctrl-C that arrives while a finaliser runs."""
    if issubclass(lost.exc_type, KeyboardInterrupt):
        threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGTERM)).start()
    else:
        sys.__unraisablehook__(lost)


class _ImportedOnUse(ModuleType):
    def __getattr__(self, name: str) -> object:
        return getattr(importlib.import_module(self.__name__), name)


class _WithoutPandas:
    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)
