"""Top-1 agreement with float32 after quantising, beside ONNX Runtime's static quantiser.

    python benchmarks/quantization_quality.py PHOTOS [MODEL ...] [--qdq]

PHOTOS is a folder of photographs. Every third one calibrates, through random crops. The others
evaluate, each by its centre and through random crops. Both quantisers see the same tensors, and
both are compared with ONNX Runtime's float32 answers. The peer has per-channel int8 weights and
uint8 activations. The exit status is 1 if Gatewright is behind, or below 95 % for a depthwise
network.

With --qdq, the files that the peer writes are run by both, and the differences are printed.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from PIL import Image

from gatewright.flows import Session
from gatewright.flows.stages.quantization.calibration import choose
from gatewright.kernels.network import graph
from gatewright.storage.models.loading import load_model
from gatewright.storage.models.onnx_export import to_onnx

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.qdq import FORMS, peer_quantize, steps_from_peer

DEPTHWISE = {
    "mobilenetv2": "timm/mobilenetv2_100.ra_in1k",
    "mobilenetv3-large": "timm/mobilenetv3_large_100.ra_in1k",
    "mobilenetv3-small": "timm/mobilenetv3_small_100.lamb_in1k",
    "efficientnet-b0": "timm/efficientnet_b0.ra_in1k",
}
MODELS = DEPTHWISE | {"resnet18": "timm/resnet18.a1_in1k", "resnet50": "microsoft/resnet-50"}
SIDE = 224
CENTRE = 0.875
MEAN, STD = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
GOAL = 0.95
BATCH = 4
# The peer's files are only compared with themselves, so a few images may calibrate them.
QDQ_CALIBRATION = 16


def crops(files: list[Path], each: int, random: np.random.Generator | None) -> np.ndarray:
    """Squares of half to all of the shorter side, half of them mirrored; or else the centre."""
    pictures = []
    for file in files:
        photo = Image.open(file).convert("RGB")
        photo.thumbnail((1024, 1024))
        for _ in range(each):
            side = (random.uniform(0.5, 1) if random else CENTRE) * min(photo.size)
            left, top = ((random.uniform() if random else 0.5) * (n - side) for n in photo.size)
            box = (left, top, left + side, top + side)
            pixels = np.asarray(photo.resize((SIDE, SIDE), Image.Resampling.BICUBIC, box))
            pictures.append(pixels[:, ::-1] if random and random.integers(2) else pixels)
    values = (np.array(pictures, np.float32) / 255 - MEAN) / STD
    return np.ascontiguousarray(values.transpose(0, 3, 1, 2))


def peer_run(model: Path, images: np.ndarray, *, as_written: bool = False) -> np.ndarray:
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if as_written:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    batches, name = np.split(images, range(BATCH, len(images), BATCH)), session.get_inputs()[0].name
    return np.concatenate([session.run(None, {name: batch})[0] for batch in batches])


def report(name: str, scores: np.ndarray, expected: np.ndarray, centres: int) -> float:
    agrees = scores.argmax(axis=1) == expected.argmax(axis=1)
    error = np.linalg.norm(scores - expected) / np.linalg.norm(expected)
    print(
        f"  {name:<34} top-1 agreement {agrees.mean():.1%} ({agrees[:centres].mean():.1%} on the "
        f"centres), output error {error:.2%}",
        flush=True,
    )
    return float(agrees.mean())


def compare_quantizers(
    session: Session,
    model: Path,
    given: np.ndarray,
    evaluation: np.ndarray,
    centres: int,
    **options,
) -> tuple[float, float]:
    ours = model.with_suffix(".int8")
    result = session.quantize(model, given, ours, max_images=len(given), **options)
    expected = peer_run(model, evaluation)
    scores = session.infer(ours, evaluation).predictions.outputs
    own = report(f"Gatewright, {result.float_share:.1%} in float32", scores, expected, centres)
    calibration = given[choose(len(given), len(given))[0]]
    scores = peer_run(peer_quantize(model, calibration, model.with_suffix(".qdq")), evaluation)
    return own, report(f"ONNX Runtime {onnxruntime.__version__}", scores, expected, centres)


def compare_runtimes(session: Session, model: Path, given: np.ndarray, images: np.ndarray) -> bool:
    is_near, calibration = True, given[:: len(given) // QDQ_CALIBRATION]
    for number, form in enumerate(FORMS):
        path = peer_quantize(model, calibration, model.with_suffix(f".{number}.onnx"), form)
        network = load_model(path).network
        steps = np.concatenate([*steps_from_peer(path, network, images[0]).values()], axis=None)
        floats = sum(isinstance(layer, graph.Convolution) for layer in network.layers)
        print(
            f" {form}: {floats} convolutions in float32. Layer by layer, {np.mean(steps != 0):.2%} "
            f"of the bytes differ, by at most {np.abs(steps).max()}."
        )
        is_near &= np.abs(steps).max() <= 1
        written = peer_run(path, images, as_written=True)
        report("Gatewright", session.infer(path, images).predictions.outputs, written, len(images))
        report("ONNX Runtime's own 8-bit kernels", peer_run(path, images), written, len(images))
    return is_near


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("photos", type=Path)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--crops", type=int, default=4, help="of each photograph that evaluates")
    parser.add_argument("--max-float-share", type=float)
    parser.add_argument("--qdq", action="store_true")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    share = arguments.max_float_share
    options = {} if share is None else {"max_float_share": share}
    files = sorted(arguments.photos.iterdir())
    calibrating = files[::3]
    evaluating = [file for file in files if file not in calibrating]
    random = np.random.default_rng(0)
    given, centres = crops(calibrating, 4, random), crops(evaluating, 1, None)
    evaluation = np.concatenate([centres, crops(evaluating, arguments.crops, random)])
    print(f"{len(calibrating)} photographs calibrate and {len(evaluating)} others evaluate.")
    met = []
    with (
        tempfile.TemporaryDirectory() as folder,
        Session(device=arguments.device, track=False, progress=False) as session,
    ):
        for name in arguments.models:
            model = Path(folder, f"{name}.onnx")
            onnx.save(to_onnx(load_model(MODELS[name])), model)
            print(MODELS[name], flush=True)
            if arguments.qdq:
                met.append(compare_runtimes(session, model, given, centres))
                continue
            own, peer = compare_quantizers(
                session, model, given, evaluation, len(centres), **options
            )
            met.append(own >= max(peer, GOAL * (name in DEPTHWISE)))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
