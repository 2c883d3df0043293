import gc
import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from threadpoolctl import threadpool_limits

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Whatever this machine has been tuned to stays out of the tests.
os.environ["GATEWRIGHT_TUNING"] = str(Path(__file__).with_name("nothing-tuned"))
# Idle BLAS threads otherwise spin, on the core that the other test process needs.
os.environ["OPENBLAS_THREAD_TIMEOUT"] = "4"
# A shell ignores Ctrl-C for a job in the background, and so would all that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imports make a million objects that last, and each search for cycles would visit all."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_generate_tests(metafunc):
    """A test that takes `runtime` runs once on every OpenCL device of this machine."""
    if "runtime" in metafunc.fixturenames:
        from gatewright.accel.backends.opencl.devices import OpenCLDevice
        from gatewright.accel.devices import list_devices

        devices = [device for device in list_devices() if isinstance(device, OpenCLDevice)]
        # Each device compiles every kernel again, so `make test` takes one of each kind.
        firsts = {device.kind: device for device in reversed(devices)}.values()
        cases = [
            pytest.param(device, id=device.id, marks=() if device in firsts else pytest.mark.slow)
            for device in devices
        ]
        metafunc.parametrize("runtime", cases, indirect=True, scope="session")


@pytest.fixture(params=["momentum", pytest.param("lbfgs", marks=pytest.mark.slow), "newton"])
def solver(request, monkeypatch):
    """Small tables get Newton's steps. Without those, they take the steps that large ones do."""
    if request.param == "newton":
        return "momentum"
    monkeypatch.setattr("gatewright.flows.solvers.descent.NEWTON_OPERATIONS", 0)
    return request.param


@pytest.fixture(scope="session", autouse=True)
def settings_as_flags():
    """Tests quote messages as the command line words them, unless they ask for another wording."""
    from gatewright.storage.wording import Setting, wording

    with wording(Setting.as_flag):
        yield


@pytest.fixture(scope="session", autouse=True)
def one_blas_thread():
    """With another, each product would wait for the core that the other test process has."""
    import scipy.linalg  # noqa: F401 - it has a BLAS of its own

    with threadpool_limits(1, "blas"):
        yield


@pytest.fixture(scope="session")
def runtime(request):
    return request.param.open().runtime


@pytest.fixture(scope="session")
def public_data():
    """Other people's files with known answers, which are kept outside the repository."""
    folder = os.environ.get("GATEWRIGHT_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("GATEWRIGHT_TEST_DATA does not name the folder of public test files")
    return Path(folder)


@pytest.fixture
def processes(tmp_path):
    """Starts processes that end with the test."""
    from support.cluster import Processes

    started = Processes(tmp_path)
    yield started
    started.close()
