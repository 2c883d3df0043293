"""Top-1 agreement of float16 with float32, for pretrained networks on photographs.

    python benchmarks/float16_quality.py PHOTOS [MODEL ...] [--device gpu]

Each photograph counts by its centre and through random crops. Without a device, the float16 side is
a model of the rounding: ONNX Runtime computes in float32, with weights and activations rounded to
float16 wherever the kernels round them. It leaves out only the order and rounding of their sums.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from quantization_quality import MODELS, crops, peer_run, report

from gatewright.flows import Session
from gatewright.kernels.network.opencl.convolutions import multiplies_halves
from gatewright.kernels.network.opencl.half.storage import half_tensors
from gatewright.storage.models.loading import load_model
from gatewright.storage.models.model import Model
from gatewright.storage.models.onnx_export import to_onnx


def rounding_model(model: Model) -> onnx.ModelProto:
    network = model.network.in_precision("float16")
    layers = tuple(
        replace(layer, weights=layer.weights.astype(np.float16).astype(np.float32))
        if multiplies_halves(layer, network)
        else layer
        for layer in network.layers
    )
    exported = to_onnx(replace(model, network=replace(model.network, layers=layers)))
    # A layer's nodes are named `layer#1`, `layer#2` and so on, and the last gives its output.
    last = {node.output[0].rpartition("#")[0]: node.output[0] for node in exported.graph.node}
    nodes, rounded = [], {exported.graph.input[0].name, *(last[x] for x in half_tensors(network))}
    for node in exported.graph.node:
        for at, name in enumerate(node.input):
            if name in rounded:
                half, node.input[at] = f"half {len(nodes)}", f"rounded {len(nodes)}"
                steps = (name, half, np.float16), (half, node.input[at], np.float32)
                for source, result, dtype in steps:
                    kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
                    nodes.append(onnx.helper.make_node("Cast", [source], [result], to=kind))
        nodes.append(node)
    exported.graph.ClearField("node")
    exported.graph.node.extend(nodes)
    return exported


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("photos", type=Path)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--crops", type=int, default=1, help="of each photograph")
    parser.add_argument("--device", help="a GPU, for the kernels themselves")
    arguments = parser.parse_args()
    files = sorted(arguments.photos.iterdir())
    random = np.random.default_rng(0)
    images = np.concatenate([crops(files, 1, None), crops(files, arguments.crops, random)])
    print(f"{len(images)} crops of {len(files)} photographs.")
    for name in arguments.models:
        model = load_model(MODELS[name])
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(to_onnx(model), path := Path(folder, "model.onnx"))
            expected = peer_run(path, images)
            if arguments.device is None:
                onnx.save(rounding_model(model), path)
                scores = peer_run(path, images, as_written=True)
            else:
                with Session(device=arguments.device, track=False, progress=False) as session:
                    scores = session.load(path, precision="float16")(images)
        print(MODELS[name])
        report(arguments.device or "rounding model", scores, expected, len(files))


if __name__ == "__main__":
    main()
