"""What an opened OpenCL device may not hide, and what it may not print."""

import itertools
import json
import subprocess
import sys
import uuid

import numpy as np
import pyopencl as cl
import pytest

from gatewright.accel.backend import PROBE
from gatewright.accel.backends import icd
from gatewright.accel.backends.opencl.accelerator import OpenCLAccelerator
from gatewright.accel.backends.opencl.walsh import OpenCLWalsh
from gatewright.accel.devices import list_devices
from gatewright.kernels.logistic.known_answer import known_case
from gatewright.storage.errors import DeviceError
from gatewright.storage.host import CPU_COUNT, has_the_first_cores
from support.byte_networks import byte_images, one_layer
from support.gradients import sums_of
from support.network_cases import open_on
from support.oclgrind import oclgrind_log
from support.prerequisites import require


@pytest.fixture
def pocl():
    devices = [device for device in list_devices() if device.runtime.startswith("PoCL")]
    require(devices, "PoCL is not installed")
    return devices[0].open().runtime


def gradient(runtime):
    engine = OpenCLAccelerator(runtime, 1).open_gradient(PROBE)
    rows, parameters = known_case(PROBE)
    return lambda: sums_of(engine, [rows], parameters)


def network(runtime):
    layers = one_layer((3, 4, 4), "convolve", 4)
    engine, images = open_on(runtime, layers, batch_size=2), byte_images(layers, 3)
    return lambda: engine.run(images)


def walsh(runtime):
    return lambda: OpenCLWalsh(runtime).transform(np.ones(4096, np.float32))


@pytest.mark.parametrize(
    ("prepare", "function", "command"),
    [
        (gradient, "enqueue_nd_range_kernel", "launch"),
        (gradient, "enqueue_copy", "transfer"),
        (network, "enqueue_nd_range_kernel", "launch"),
        (network, "enqueue_copy", "transfer"),
        (walsh, "enqueue_nd_range_kernel", "launch"),
    ],
)
def test_whichever_command_fails_there_is_no_result(pocl, monkeypatch, prepare, function, command):
    """PoCL fails a command that waits for a failed event, and then goes on with its queue."""
    work, enqueue = prepare(pocl), getattr(cl, function)
    work()
    calls, doomed = itertools.count(), None

    def failing(queue, *arguments, **options):
        if next(calls) != doomed:
            return enqueue(queue, *arguments, **options)
        queue.finish()
        cause = cl.UserEvent(pocl.context)
        if function == "enqueue_copy":  # a copy that never happens
            event = cl.enqueue_marker(queue, wait_for=[cause])
        else:
            event = enqueue(queue, *arguments, wait_for=[cause])
        cause.set_status(cl.status_code.OUT_OF_RESOURCES)
        return event

    monkeypatch.setattr(cl, function, failing)
    work()
    count = next(calls)
    assert count > 0
    for doomed in range(count):  # noqa: B007
        calls = itertools.count()
        with pytest.raises(DeviceError, match=rf"cpu:\d .*(a {command} ended|clWaitForEvents)"):
            work()


def test_a_compiler_s_warnings_are_not_printed(runtime, capfd):
    never_cached = f"kernel void k{uuid.uuid4().hex}(void) {{}}"
    runtime.kernel(f"{never_cached}\n#warning harmless\nkernel void f(void) {{}}", "f")
    assert capfd.readouterr() == ("", "")


OVERSTATED = """
from dataclasses import replace

import pytest

from gatewright.accel.backends.opencl.accelerator import OpenCLAccelerator
from gatewright.kernels.logistic.problem import Problem
from gatewright.storage.errors import DeviceError
from gatewright.storage.host import CPU_COUNT, has_the_first_cores
from support.oclgrind import oclgrind_runtime
from gatewright.kernels.network.opencl.tiles import gpu_tiles

runtime = oclgrind_runtime()
honest = runtime.target
assert honest.proven_local_bytes == honest.local_bytes == 20 << 10

hopper = runtime.with_proven_local_memory(replace(honest, nvidia_architecture=90))
assert hopper.proven_local_bytes == 20 << 10
nearly = runtime.with_proven_local_memory(replace(honest, local_bytes=(20 << 10) + 4))
assert 19 << 10 < nearly.proven_local_bytes <= 20 << 10
with pytest.raises(DeviceError, match="local memory"):
    runtime.with_proven_local_memory(replace(honest, local_bytes=1 << 20))

problem = Problem(130, 3, "softmax", "float32", 1e3)
runtime.target = replace(honest, local_bytes=40 << 10, proven_local_bytes=0)
with pytest.raises(DeviceError, match="OUT_OF_RESOURCES"):
    OpenCLAccelerator(runtime, 1).open_gradient(problem)
runtime.target = runtime.with_proven_local_memory(runtime.target)
OpenCLAccelerator(runtime, 1).open_gradient(problem)
assert max(tile.local_bytes for tile in gpu_tiles(runtime.target)) <= 20 << 10
"""


def test_plans_keep_within_the_local_memory_that_a_device_enforces(tmp_path):
    assert oclgrind_log(OVERSTATED, tmp_path, local_bytes=20 << 10) == ""


SPARE = """
import pathlib
from gatewright.accel.devices import matching_devices

def is_loaded():
    return "libintelocl" in pathlib.Path("/proc/self/maps").read_text()

first, *_, spare = matching_devices("cpu")
first.open()
assert not is_loaded()
opened = spare.open()
opened.prove()
assert is_loaded() and (opened.device.id, opened.device.name) == (spare.id, spare.name)
assert opened.device.abilities == spare.abilities
"""


@pytest.mark.slow
def test_intels_runtime_is_loaded_beside_pocl_only_when_it_is_opened():
    require(icd.spare_runtime(), "PoCL or the [cpu] extra is not installed")
    ended = subprocess.run([sys.executable, "-c", SPARE], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr


@pytest.mark.slow
def test_pocl_keeps_to_the_cores_that_its_process_may_use(pocl):
    script = (
        "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\n"
        "from gatewright.accel.devices import list_devices\n"
        "print(list_devices('cpu')[0].compute_units)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1\n"


PINNED = """
import os
from gatewright.accel import devices
allowed = os.sched_getaffinity(0)
{before}
devices.list_devices("cpu")
masks = [os.sched_getaffinity(int(thread)) for thread in os.listdir("/proc/self/task")]
print(sorted(min(mask) for mask in masks if mask != allowed))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "before", ["", "devices.limit_cpu_threads(1)", "os.environ['POCL_AFFINITY'] = '0'"]
)
def test_pocl_pins_its_threads_only_if_it_has_one_for_every_core(pocl, before):
    pins = not before and CPU_COUNT > 1 and has_the_first_cores()
    printed = subprocess.check_output([sys.executable, "-c", PINNED.format(before=before)])
    assert json.loads(printed) == (list(range(CPU_COUNT)) if pins else [])
