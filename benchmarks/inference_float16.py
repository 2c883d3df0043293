"""Images a second in float16, beside PyTorch's float16 and Gatewright's own float32, on a GPU.

    python benchmarks/inference_float16.py
    python benchmarks/inference_float16.py resnet18 vit_b_16

Gatewright is timed from bytes in the host's memory to outputs in the host's memory. PyTorch is
given halves that are already on the device, and runs torchvision's model in eager mode with
channels last and cudnn.benchmark. The exit status is 1 if answers differ, if float16 is slower than
float32, or if PyTorch is ahead on ResNet-50.
"""

import argparse
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
from architectures import ARCHITECTURES, SIZE
from inference import IMAGES, SCALING, TARGET, Peer, TorchPeer, race

from gatewright.accel.backend import Accelerator
from gatewright.accel.devices import matching_devices
from gatewright.storage.models.loading import load_model

# Rounding to float16 moves these networks' outputs by about 1e-3; a fault moves them entirely.
TOLERANCE = 1e-2
WITH_TARGET = "resnet50"
DISTINCT_IMAGES = 256


def compare(architecture: str, gpu: Accelerator, options: argparse.Namespace) -> bool:
    model = ARCHITECTURES[architecture]()
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder, "model.onnx"))
        network = load_model(path).network
    distinct = np.random.default_rng(1).integers(0, 256, (DISTINCT_IMAGES, SIZE, SIZE, 3), np.uint8)
    order = np.arange(options.images) % DISTINCT_IMAGES
    pixels, room = distinct[order], gpu.device.memory_bytes // 4
    torch = TorchPeer(architecture, model, np.ascontiguousarray(SCALING.apply(distinct)))
    torch.images = torch.images[order]

    with (
        closing(gpu.open_network(network.in_precision("float16"), memory_bytes=room)) as half,
        closing(gpu.open_network(network, memory_bytes=room)) as single,
    ):
        print(f"{architecture} at batch {half.batch_size}", flush=True)
        runs = {f"batch {single.batch_size}": lambda: single.run(pixels, SCALING)}
        targets = (
            (torch.channels_last("fp16"), TARGET if architecture == WITH_TARGET else None),
            (Peer("Gatewright in float32", runs), TARGET),
        )
        settings = {"tolerance": TOLERANCE, "rounds": options.rounds}
        are_met = [
            race(lambda: half.run(pixels, SCALING), [peer], target=target, **settings)
            for peer, target in targets
        ]
    return all(are_met)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("networks", nargs="*", help=f"any of {', '.join(ARCHITECTURES)}")
    parser.add_argument("--device", default="gpu")
    parser.add_argument("--images", type=int, default=2 * IMAGES["gpu"], help="in each timed run")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.networks) - set(ARCHITECTURES):
        parser.error(f"no such network: {', '.join(sorted(unknown))}")

    gpu = matching_devices(options.device)[0].open()
    print(f"{gpu.device}, {gpu.device.compute_units} compute units", flush=True)
    results = [compare(name, gpu, options) for name in options.networks or [WITH_TARGET]]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
