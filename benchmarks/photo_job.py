"""ResNet-50 over a folder of JPEG files to a table, as whole commands, beside PyTorch's scripts.

    python benchmarks/photo_job.py
    python benchmarks/photo_job.py --precisions float32 --peers nvjpeg pillow

The photos are synthetic and the weights random. Each command first runs on a few photos, which
fills the caches. The exit status is 1 if a table lacks rows, or the target is missed.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import onnx
from architectures import ARCHITECTURES
from photos import DISTINCT_PHOTOS, write_photos

TARGET = 2.5
FEW_PHOTOS = DISTINCT_PHOTOS
PEER = Path(__file__).with_name("photos_torch.py")


def seconds_of(command: list[object], photos: Path, table: Path) -> float:
    began = time.perf_counter()
    arguments = [str(each) for each in (*command, photos, "--out", table)]
    subprocess.run(arguments, check=True, stdout=subprocess.DEVNULL)
    seconds = time.perf_counter() - began
    if table.read_text().count(".jpg") != len(list(photos.iterdir())):
        sys.exit(f"The table of {' '.join(arguments)} lacks rows.")
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="gpu")
    parser.add_argument("--images", type=int, default=40_000)
    parser.add_argument("--precisions", nargs="+", default=["float32", "float16"])
    parser.add_argument("--peers", nargs="*", default=["nvjpeg"], choices=["nvjpeg", "pillow"])
    parser.add_argument("--only", choices=["warm-up", "timing"])
    parser.add_argument("--folder", type=Path, help="keeps the photos and the model for next time")
    settings = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = settings.folder or Path(scratch)
        folder.mkdir(exist_ok=True)
        model, table = folder / "resnet50.onnx", folder / "table.csv"
        few, photos = (folder / f"{count}-photos" for count in (FEW_PHOTOS, settings.images))
        if not model.exists():
            onnx.save(ARCHITECTURES["resnet50"](), model)
        for own, count in ((few, FEW_PHOTOS), (photos, settings.images)):
            if not own.exists():
                write_photos(own, count)
        sizes = [file.stat().st_size for file in few.iterdir()]
        print(f"{settings.images:,} JPEG files of {sum(sizes) / len(sizes) / 1e3:.0f} kB:")

        infer = [sys.executable, "-m", "gatewright.flows.cli", "infer", model, "--overwrite"]
        infer += ["--device", settings.device, "--preprocess", "imagenet"]
        options = {"float32": [], "float16": ["--precision", "float16"]}
        ours = {f"Gatewright, {p}": [*infer, *options[p]] for p in settings.precisions}
        peers = {f"PyTorch, float16, {d}": [sys.executable, PEER, d] for d in settings.peers}
        seconds = {}
        for name, command in (ours | peers).items():
            if settings.only != "timing":
                seconds_of(command, few, table)
            if settings.only != "warm-up":
                seconds[name] = seconds_of(command, photos, table)
                print(f"  {name:28}{seconds[name]:6.1f} s", flush=True)
    if not (peers and seconds):
        return 0
    ratios = {name: min(seconds[peer] for peer in peers) / seconds[name] for name in ours}
    for name, ratio in ratios.items():
        print(f"{name}: {ratio:.2f}x the best of PyTorch; the target is {TARGET}x")
    return 0 if min(ratios.values()) >= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
