"""Images a second in float32, beside ONNX Runtime and OpenVINO on a CPU and PyTorch on a GPU.

    python benchmarks/inference.py --device cpu resnet18 resnet50
    python benchmarks/inference.py --device gpu --batch-size 1 resnet50

Gatewright is timed from bytes in the host's memory to outputs in the host's memory. A peer is given
floats that are already on its device, and the better of two batch sizes. OpenVINO gets the better
of its latency and throughput modes too, and is held to float32, because some processors make it
choose bfloat16. PyTorch runs torchvision's model in eager mode with tf32 off. The exit status is 1
if answers differ or a target is missed.

Gatewright runs as it does for users. So on NVIDIA GPUs its linear layers use split operands on
tensor cores, and a transformer's last block skips the tokens that nothing reads.
docs/kernels.md describes both.
"""

import argparse
import copy
import functools
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from architectures import ARCHITECTURES, SIZE
from onnx import numpy_helper

from gatewright.accel.backends.opencl.accelerator import OpenCLAccelerator
from gatewright.accel.backends.opencl.runtime import Runtime
from gatewright.accel.devices import matching_devices
from gatewright.accel.engines import Limits
from gatewright.kernels.network.opencl.moves import PixelScaling
from gatewright.storage.models.loading import load_model

TOLERANCE = 1e-4
TARGET = 1
CPU_TARGETS = {"resnet50": 1.2, "mobilenet_v2": 1.2}
NETWORKS_WITH_TARGETS = (
    "resnet18",
    "resnet50",
    "vgg16",
    "mobilenet_v2",
    "efficientnet_b0",
    "convnext_tiny",
    "vit_b_16",
)
PEER_BATCH_SIZES = {"cpu": (1, 16), "gpu": (128, 256)}
IMAGES = {"cpu": 32, "gpu": 2048}
SCALING = PixelScaling((1 / 58.4, 1 / 57.1, 1 / 57.4), (-2.12, -2.04, -1.8), (0, 1, 2))
# Long enough for ONNX Runtime's threads to stop spinning before the next contender starts.
PAUSE_SECONDS = 0.1


class Peer(NamedTuple):
    name: str
    runs: dict[str, Callable[[], np.ndarray]]
    """By their settings."""


def by_batch_size(name: str, run: Callable[[int], np.ndarray], sizes: Iterable[int]) -> Peer:
    return Peer(name, {f"batch {size}": functools.partial(run, size) for size in sizes})


class OnnxRuntimePeer:
    def __init__(self, path: Path, images: np.ndarray, threads: int) -> None:
        import onnxruntime

        self.name = f"ONNX Runtime {onnxruntime.__version__}"
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self.session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        self.images = images

    def run(self, batch_size: int) -> np.ndarray:
        batches = np.split(self.images, range(batch_size, len(self.images), batch_size))
        return np.concatenate([self.session.run(None, {"images": batch})[0] for batch in batches])


def openvino_peer(
    path: Path, images: np.ndarray, threads: int, sizes: Iterable[int], **settings: str
) -> Peer:
    # Importing OpenVINO reports to its makers, unless this package cannot be found.
    sys.modules["openvino_telemetry"] = None
    import openvino

    core = openvino.Core()

    def prepare(mode: str, size: int) -> Callable[[], np.ndarray]:
        model, size = core.read_model(path), math.gcd(size, len(images))
        model.reshape([size, *images.shape[1:]])
        config = {"PERFORMANCE_HINT": mode.upper(), "INFERENCE_NUM_THREADS": threads, **settings}
        requests = openvino.AsyncInferQueue(core.compile_model(model, "CPU", config))
        batches, answers = np.split(images, len(images) // size), {}

        def keep(request: openvino.InferRequest, at: int) -> None:
            answers[at] = request.get_output_tensor().data.copy()

        def run() -> np.ndarray:
            for at, batch in enumerate(batches):
                requests.start_async(batch, at, share_inputs=True)
            requests.wait_all()
            return np.concatenate([answers.pop(at) for at in range(len(batches))])

        requests.set_callback(keep)
        return run

    # The throughput mode gives each core batches of its own.
    modes = [("latency", size) for size in sizes]
    modes += [("throughput", max(1, size // threads)) for size in sizes]
    runs = {f"batch {size}, for {mode}": prepare(mode, size) for mode, size in modes}
    return Peer(f"OpenVINO {openvino.__version__.partition('-')[0]}", runs)


def cpu_peers(
    path: Path, images: np.ndarray, threads: int, sizes: Iterable[int], **for_openvino: str
) -> list[Peer]:
    session = OnnxRuntimePeer(path, images, threads)
    return [
        by_batch_size(session.name, session.run, sizes),
        openvino_peer(path, images, threads, sizes, **for_openvino),
    ]


class TorchPeer:
    def __init__(self, architecture: str, model: onnx.ModelProto, images: np.ndarray) -> None:
        import torch
        import torchvision

        self.name = f"PyTorch {torch.__version__}"
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        torch.backends.cudnn.benchmark = True
        torch.set_grad_enabled(False)
        weights = {
            tensor.name: torch.tensor(numpy_helper.to_array(tensor))
            for tensor in model.graph.initializer
        }
        self.module = torchvision.models.get_model(architecture)
        self.module.load_state_dict(weights)
        self.module.eval().cuda()
        self.images = torch.from_numpy(images).cuda()

    def run(self, batch_size: int) -> np.ndarray:
        outputs = [self.module(batch) for batch in self.images.split(batch_size)]
        return np.concatenate([output.cpu().numpy() for output in outputs])

    def channels_last(self, kind: str) -> Peer:
        """In tf32 or fp16."""
        import torch

        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
        form = {"dtype": torch.half if kind == "fp16" else torch.float}
        form["memory_format"] = torch.channels_last
        other = copy.copy(self)
        other.module, other.images = copy.deepcopy(self.module).to(**form), self.images.to(**form)
        return by_batch_size(f"{self.name} {kind}", other.run, PEER_BATCH_SIZES["gpu"][-1:])


def median_seconds(contenders: list[Callable[[], object]], rounds: int) -> list[float]:
    """They take turns, so that a busy moment on the machine falls on all of them."""
    seconds: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds):
        for contender, record in zip(contenders, seconds, strict=True):
            time.sleep(PAUSE_SECONDS)
            start = time.perf_counter()
            contender()
            record.append(time.perf_counter() - start)
    return [statistics.median(record) for record in seconds]


def worst_error(ours: np.ndarray, peer: Peer) -> float:
    answers = np.stack([run() for run in peer.runs.values()]).astype(np.float64)
    return np.max(np.linalg.norm(ours - answers, axis=-1) / np.linalg.norm(answers, axis=-1))


def target_for(architecture: str, kind: str) -> float | None:
    if architecture not in NETWORKS_WITH_TARGETS:
        return None
    return CPU_TARGETS.get(architecture, TARGET) if kind == "cpu" else TARGET


def race(
    run: Callable[[], np.ndarray],
    peers: list[Peer],
    *,
    tolerance: float,
    target: float | None,
    rounds: int,
) -> bool:
    """Prints each side's rate. Whether the answers agree and the target is met against all."""
    ours = run()
    errors = [worst_error(ours, peer) for peer in peers]
    for peer, error in zip(peers, errors, strict=True):
        if not error <= tolerance:
            print(f"  an image's answer differs from {peer.name} by {error:.1e}")
            return False

    contenders = [run, *(each for peer in peers for each in peer.runs.values())]
    rates = iter(len(ours) / seconds for seconds in median_seconds(contenders, rounds))
    our_rate, are_met = next(rates), True
    print(f"  Gatewright {our_rate:,.1f} images/s")
    for peer, error in zip(peers, errors, strict=True):
        rate, settings = max((next(rates), settings) for settings in peer.runs)
        is_met = target is None or our_rate >= target * rate
        verdict = f" (target {target}x {'met' if is_met else 'MISSED'})" if target else ""
        are_met &= is_met
        print(
            f"  {peer.name} {rate:,.1f} at {settings}; {our_rate / rate:.2f}x{verdict}; "
            f"worst relative difference {error:.1e}",
            flush=True,
        )
    return are_met


def compare(architecture: str, runtime: Runtime, folder: Path, options: argparse.Namespace) -> bool:
    device, model = runtime.device, ARCHITECTURES[architecture]()
    path = folder / f"{architecture}.onnx"
    onnx.save(model, path)
    count = options.images or IMAGES[device.kind]
    pixels = np.random.default_rng(1).integers(0, 256, (count, SIZE, SIZE, 3), np.uint8)

    start = time.perf_counter()
    limits = Limits(device.memory_bytes // 2, options.batch_size)
    engine = OpenCLAccelerator(runtime).network_engine(load_model(path).network, limits)
    engine.run(pixels[:1], SCALING)
    start_up = time.perf_counter() - start

    images = np.ascontiguousarray(SCALING.apply(pixels))
    sizes = (options.batch_size,) if options.batch_size else PEER_BATCH_SIZES[device.kind]
    if device.kind == "gpu":
        module = TorchPeer(architecture, model, images)
        peers = [by_batch_size(module.name, module.run, sizes)]
    else:
        peers = cpu_peers(path, images, device.compute_units, sizes, INFERENCE_PRECISION_HINT="f32")

    print(f"{architecture} at batch {engine.batch_size}; file to first answer {start_up:.1f} s")
    is_met = race(
        lambda: engine.run(pixels, SCALING),
        peers,
        tolerance=TOLERANCE,
        target=None if options.batch_size else target_for(architecture, device.kind),
        rounds=options.rounds,
    )
    engine.close()
    return is_met


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("networks", nargs="*", help=f"any of {', '.join(ARCHITECTURES)}; or all")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--batch-size", type=int, help="for both sides; no target applies")
    parser.add_argument("--images", type=int, help="how many in each timed run")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.networks) - set(ARCHITECTURES):
        parser.error(f"no such network: {', '.join(sorted(unknown))}")

    runtime = matching_devices(options.device)[0].open().runtime
    print(f"{runtime.device}, {runtime.device.compute_units} compute units", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        results = [
            compare(name, runtime, Path(folder), options)
            for name in options.networks or ARCHITECTURES
        ]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
