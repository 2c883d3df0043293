"""Images a second in 8 bits, beside ONNX Runtime and OpenVINO on a CPU and PyTorch on a GPU.

    python benchmarks/inference_int8.py --device cpu resnet18 resnet50
    python benchmarks/inference_int8.py --device gpu

Gatewright is timed from bytes in the host's memory to outputs in the host's memory. A peer is given
floats that are already on its device. Both CPU peers run ONNX Runtime's static, per-channel
quantisation of the same model, with the settings that inference.py tries. Without VNNI their sums
saturate, so there they get 7-bit weights, as their manuals advise. PyTorch runs torchvision's model
in eager mode with channels last, in tf32 and in fp16. The exit status is 1 if answers differ or a
target is missed.
"""

import argparse
import logging
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
from architectures import ARCHITECTURES, SIZE
from inference import (
    IMAGES,
    NETWORKS_WITH_TARGETS,
    PEER_BATCH_SIZES,
    SCALING,
    Peer,
    TorchPeer,
    cpu_peers,
    race,
    target_for,
)

from gatewright.accel.backends.opencl.accelerator import OpenCLAccelerator
from gatewright.accel.backends.opencl.runtime import PROCESSORS, Runtime
from gatewright.accel.devices import matching_devices
from gatewright.kernels.network.quantization.in_numpy import quantize_in_numpy
from gatewright.kernels.network.reference import run_network
from gatewright.storage.models.loading import load_model

CALIBRATION_IMAGES = 2
# Rounding to 8 bits moves these networks' outputs by a few percent; a fault moves them entirely.
TOLERANCE = 0.15


def quantized_peers(
    model: onnx.ModelProto, folder: Path, images: np.ndarray, threads: int
) -> list[Peer]:
    from onnxruntime import quantization

    path = folder / "peer.onnx"
    onnx.save(model, path)
    quantization.quant_pre_process(path, path, skip_symbolic_shape=True)
    batches = iter([{"images": images[:CALIBRATION_IMAGES]}])
    quantization.quantize_static(
        path,
        path,
        SimpleNamespace(get_next=lambda: next(batches, None)),
        per_channel=True,
        reduce_range="vnni" not in PROCESSORS.read_text(),
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
    )
    return cpu_peers(path, images, threads, PEER_BATCH_SIZES["cpu"])


def compare(
    architecture: str, runtime: Runtime, pixels: np.ndarray, images: np.ndarray, rounds: int
) -> bool:
    device, model = runtime.device, ARCHITECTURES[architecture]()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        onnx.save(model, folder / "model.onnx")
        network = load_model(folder / "model.onnx").network
        if device.kind == "gpu":
            torch = TorchPeer(architecture, model, images)
            peers = [torch.channels_last(kind) for kind in ("tf32", "fp16")]
        else:
            peers = quantized_peers(model, folder, images, device.compute_units)
    network = quantize_in_numpy(network, images[:CALIBRATION_IMAGES])

    start = time.perf_counter()
    engine = OpenCLAccelerator(runtime).open_network(network, memory_bytes=device.memory_bytes // 2)
    engine.run(pixels[:1], SCALING)
    start_up = time.perf_counter() - start

    ours, ends = engine.run(pixels, SCALING), [0, -1]
    if not np.array_equal(ours[ends], run_network(network, images[ends])):
        print(f"{architecture}: the output is not exactly the NumPy reference's")
        return False

    print(f"{architecture} at batch {engine.batch_size}; opening to first answer {start_up:.1f} s")
    are_met = race(
        lambda: engine.run(pixels, SCALING),
        peers,
        tolerance=TOLERANCE,
        target=target_for(architecture, device.kind),
        rounds=rounds,
    )
    engine.close()
    return are_met


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("networks", nargs="*", help=f"any of {', '.join(ARCHITECTURES)}")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--images", type=int, help="how many in each timed run")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.networks) - set(ARCHITECTURES):
        parser.error(f"no such network: {', '.join(sorted(unknown))}")
    # ONNX Runtime's quantiser gives advice through the root logger.
    logging.basicConfig(level=logging.ERROR)

    runtime = matching_devices(options.device)[0].open().runtime
    device = runtime.device
    print(f"{device}, {device.compute_units} compute units", flush=True)
    shape = (options.images or IMAGES[device.kind], SIZE, SIZE, 3)
    pixels = np.random.default_rng(1).integers(0, 256, shape, np.uint8)
    images = np.ascontiguousarray(SCALING.apply(pixels))
    results = [
        compare(name, runtime, pixels, images, options.rounds)
        for name in options.networks or NETWORKS_WITH_TARGETS
    ]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
