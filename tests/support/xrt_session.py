"""Drives the host code on XRT for each xclbin named, and prints what it did as JSON."""

import json
import sys

import numpy as np

from gatewright.accel.backends.fpga.card import engine_on, kernels_of, pipelines_of
from gatewright.accel.backends.fpga.interfaces import holds_pipeline
from gatewright.accel.backends.fpga.network_engine import FpgaNetworkEngine
from gatewright.accel.devices import matching_devices
from gatewright.kernels.hls.convolution_program import Program
from gatewright.kernels.logistic.cases import hard_case
from gatewright.kernels.target import page_aligned
from gatewright.storage.errors import DeviceError
from support.byte_networks import byte_images, pipecnn_network
from support.gradients import split_rows


def failure_of(work):
    try:
        work()
    except DeviceError as error:
        return str(error)
    return None


def survives_the_bank(unit):
    """Two writes at an offset, as when shards share a buffer, and a read at another."""
    values = np.arange(5000, dtype=np.int32)
    buffer, back = unit.allocate(0, values.nbytes), page_aligned((4000,), np.int32)
    unit.write(buffer, values[:1234])
    unit.write(buffer, values[1234:], 4 * 1234)
    unit.read(buffer, back, 4 * 777)
    unit.finish()
    return bool(np.array_equal(back, values[777:4777]))


def launch_on_a_neighbours_bank(units):
    ports = units[0].layout.ports
    arguments = [
        units[0].allocate(number, 4096) if port.is_buffer else np.int32(1)
        for number, port in enumerate(ports)
    ]
    units[0].launch(*arguments)
    units[0].finish()
    units[1].launch(*arguments)
    units[1].finish()


def pipeline_session(device):
    kernels, network = pipelines_of(device.bitstream), pipecnn_network()
    units = device.open().open_units(kernels)
    engine = FpgaNetworkEngine(Program(network, kernels.design), units, batch_size=5)
    return {
        "work": failure_of(lambda: engine.run(byte_images(network, 7))),
        "round_trips": [survives_the_bank(unit) for unit in units],
        "crossing": len(units) > 1 and failure_of(lambda: launch_on_a_neighbours_bank(units)),
        "proof": failure_of(lambda: device.open().open_network(network, memory_bytes=1 << 28)),
    }


def session(path):
    (device,) = matching_devices("fpga", path)
    if holds_pipeline(device.bitstream):
        return pipeline_session(device)
    kernels = kernels_of(device.bitstream)
    units = device.open().open_units(kernels)
    problem, rows, parameters = hard_case(9001, 37, 3, "sigmoid", "uint8", weighted=False)
    engine = engine_on(units, kernels, problem)
    shards = split_rows(rows, 2100)
    handles = engine.load([len(shard.labels) for shard in shards], shards)
    return {
        "device": str(device),
        "busy_units": sorted({handle.unit for handle in handles}),
        "work": [failure_of(lambda: engine.sums(handles, parameters)) for _ in range(3)],
        "round_trips": [survives_the_bank(unit) for unit in units],
        "crossing": len(units) > 1 and failure_of(lambda: launch_on_a_neighbours_bank(units)),
        "proof": failure_of(lambda: device.open(1).open_gradient(problem)),
    }


if __name__ == "__main__":
    print(json.dumps([session(path) for path in sys.argv[1:]]))
