"""Small jobs as whole commands, beside the scripts that people would write instead.

`train` on a 1,000-row CSV runs against pandas and scikit-learn, and `infer` on one photo against
Pillow and ONNX Runtime. The goal is 1.5 s for each of ours, with warm caches. The commands take
turns. With `--cold`, each starts with empty caches of kernels and networks, and its first run is
shown too. `--offline` takes only a ResNet-50 with random weights, and adds a folder of photos.

    python benchmarks/start_up.py [--photo FILE] [--runs 5] [--cold]
    python benchmarks/start_up.py --device gpu --offline --cold --runs 2
"""

import argparse
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import sklearn.datasets
from architectures import ARCHITECTURES
from huggingface_hub.constants import HF_HUB_CACHE

from gatewright.storage.models.loading import load_model
from gatewright.storage.models.onnx_export import to_onnx

MODELS = {"ResNet-18": "timm/resnet18.a1_in1k", "ResNet-50": "microsoft/resnet-50"}
ROWS, COLUMNS, PHOTOS = 1000, 20, 147
CACHES = ("XDG_CACHE_HOME", "POCL_CACHE_DIR", "CUDA_CACHE_PATH")
GATEWRIGHT = [sys.executable, "-P", "-m", "gatewright.flows.cli"]
SCIKIT_LEARN = """
import joblib, pandas
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

X = pandas.read_csv("table.csv")
y = X.pop("y")
model = make_pipeline(StandardScaler(), LogisticRegression()).fit(X, y)
joblib.dump(model, "model.joblib")
print(model.score(X, y))
"""
ONNX_RUNTIME = """
import sys, numpy, onnxruntime
from PIL import Image, ImageOps

session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
photo = Image.open(sys.argv[2]).convert("RGB")
photo = ImageOps.fit(photo, (256, 256), Image.Resampling.BICUBIC).crop((16, 16, 240, 240))
pixels = (numpy.asarray(photo) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
batch = pixels.transpose(2, 0, 1)[None].astype(numpy.float32)
scores = session.run(None, {session.get_inputs()[0].name: batch})[0]
numpy.savetxt("peer.csv", scores[0].argsort()[::-1][:5], "%d")
"""


def timed(command: list[str], folder: Path, env: dict[str, str]) -> tuple[float, float]:
    """Wall and processor seconds, those of its own subprocesses included."""

    def processor() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    began, used = time.perf_counter(), processor()
    ended = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    if ended.returncode:
        sys.exit(ended.stderr)
    return time.perf_counter() - began, processor() - used


def commands_in(folder: Path, photo: str, device: str, offline: bool) -> dict[str, list[str]]:
    X, y = sklearn.datasets.make_classification(ROWS, COLUMNS, n_redundant=0, random_state=0)
    header = ",".join([*(f"x{n}" for n in range(COLUMNS)), "y"])
    np.savetxt(folder / "table.csv", np.c_[X, y], "%.6g", ",", header=header, comments="")

    def ours(*arguments: str, out: str) -> list[str]:
        return [*GATEWRIGHT, *arguments, "--device", device, "--out", out, "--overwrite"]

    def peer(file: str) -> list[str]:
        return [sys.executable, "-c", ONNX_RUNTIME, file, photo]

    commands = {
        "gatewright train": ours("train", "table.csv", "--label", "y", out="run"),
        "pandas + scikit-learn": [sys.executable, "-c", SCIKIT_LEARN],
    }
    if offline:
        onnx.save(ARCHITECTURES["resnet50"](), file := str(folder / "random.onnx"))
        (folder / "photos").mkdir()
        for number in range(PHOTOS):
            shutil.copy(photo, folder / f"photos/{number}{Path(photo).suffix}")
        infer = "infer", file, "--preprocess", "imagenet"
        return commands | {
            "gatewright infer, ResNet-50": ours(*infer, photo, out="photo.csv"),
            "Pillow + ONNX Runtime, on the CPU": peer(file),
            f"gatewright infer, {PHOTOS} photos": ours(*infer, "photos", out="photos.csv"),
        }
    commands["gatewright train --help"] = [*GATEWRIGHT, "train", "--help"]
    commands["gatewright predict"] = ours("predict", "run", "table.csv", out="rows.csv")
    for name, source in MODELS.items():
        onnx.save(to_onnx(load_model(source)), file := str(folder / f"{name}.onnx"))
        commands[f"gatewright infer, {name}"] = ours("infer", source, photo, out="photo.csv")
        commands[f"  from its ONNX file, {name}"] = ours("infer", file, photo, out="photo.csv")
        commands[f"Pillow + ONNX Runtime, {name}"] = peer(file)
    return commands


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sample = Path(sklearn.datasets.__file__).parent / "images/china.jpg"
    parser.add_argument("--photo", type=Path, default=sample)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--cold", action="store_true")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--offline", action="store_true")
    given = parser.parse_args()

    # As after `pip install`, modules are compiled already.
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        commands = commands_in(folder, str(given.photo.absolute()), given.device, given.offline)

        def one_round() -> list[tuple[float, float]]:
            times = []
            for number, command in enumerate(commands.values()):
                own = dict.fromkeys(CACHES if given.cold else (), str(folder / f"cache-{number}"))
                times.append(timed(command, folder, env | own | {"HF_HUB_CACHE": HF_HUB_CACHE}))
            return times

        first, *rounds = (one_round() for _ in range(1 + given.runs))
        print(f"{'Median seconds':<36}{'wall':>7}{'CPU':>7}" + f"{'cold':>7}" * given.cold)
        for label, (cold, _), *warm in zip(commands, first, *rounds, strict=True):
            wall, cpu = map(statistics.median, zip(*warm, strict=True))
            print(f"{label:<36}{wall:7.2f}{cpu:7.2f}" + f"{cold:7.2f}" * given.cold)


if __name__ == "__main__":
    main()
