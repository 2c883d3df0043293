"""From a folder of photos to a table: throughput, memory and start-up of `gatewright infer`.

    python benchmarks/image_pipeline.py --device gpu
    python benchmarks/image_pipeline.py --device cpu --network resnet18 overlap

The photos are synthetic and the weights random, so nothing is downloaded. `overlap` times each
stage alone, and then the whole pipeline from the moment that its device is ready. Decoding alone
is plain Pillow on every core, in processes or threads, whichever is faster. On a CPU the stages
share the cores, so their times add up. A GPU decodes by itself, so only its network's rate counts.
The exit status is 1 if answers differ or a target is missed.
"""

import argparse
import csv
import multiprocessing
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from collections import Counter
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import PIL
import psutil
from architectures import ARCHITECTURES, SIZE, Writer
from dask.system import CPU_COUNT
from photos import DISTINCT_PHOTOS, write_photos
from PIL import Image

from gatewright.flows import Session, infer

RESIZED, CROP = (341, 256), (58, 16, 58 + SIZE, 16 + SIZE)
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
OVERLAP_TARGET = 0.8
ARCHIVE_TARGET = 0.85
MEMORY_COUNTS = (10_000, 100_000)
MEMORY_GROWTH_TARGET = 1.15
START_TARGETS = {"first": 60, "cached": 8}
CACHE_VARIABLES = ("POCL_CACHE_DIR", "XDG_CACHE_HOME", "CUDA_CACHE_PATH")


def light_network() -> onnx.ModelProto:
    """Next to no arithmetic, so that decoding is the bottleneck on a CPU as it is on a GPU."""
    net = Writer()
    return net.model(net.classifier(net.convolution("images", "only", 16, 3, stride=16), "fc"))


NETWORKS = {**ARCHITECTURES, "light": light_network}


def decode(file: Path) -> np.ndarray:
    with Image.open(file) as picture:
        return np.asarray(picture.resize(RESIZED, Image.Resampling.BILINEAR).crop(CROP))


def decode_all(files: list[Path]) -> int:
    return len(np.stack([decode(file) for file in files]))


def decoding_rate(executor: Executor, files: list[Path]) -> float:
    parts = [files[start : start + 16] for start in range(0, len(files), 16)]
    began = time.perf_counter()
    return sum(executor.map(decode_all, parts)) / (time.perf_counter() - began)


def overlap(model: Path, folder: Path, settings: argparse.Namespace) -> bool:
    from gatewright.accel.devices import matching_devices
    from gatewright.kernels.network.opencl.moves import PixelScaling
    from gatewright.storage.models.loading import load_model

    device = matching_devices(settings.device)[0]
    engine = device.open().open_network(load_model(model).network, memory_bytes=4 << 30)
    offsets = tuple(-mean / std for mean, std in zip(MEAN, STD, strict=True))
    scaling = PixelScaling(tuple(1 / 255 / std for std in STD), offsets, (0, 1, 2))
    count = settings.images or (40_000 if device.kind == "gpu" else 640)
    files = write_photos(folder / "photos", count, ((500, 375),))
    pixels = np.stack([decode(file) for file in files[:DISTINCT_PHOTOS]])
    powers = np.exp((logits := engine.run(pixels, scaling)) - logits.max(axis=1, keepdims=True))
    expected = np.resize(1 / powers.sum(axis=1), count), np.resize(logits.argmax(axis=1), count)
    batches = np.resize(pixels, (max(128, 8 * engine.batch_size), *pixels.shape[1:]))

    def device_rate() -> float:
        began = time.perf_counter()
        return len(engine.run(batches, scaling)) / (time.perf_counter() - began)

    rates: dict[str, list[float]] = {}
    ratios = []
    sample = files[: 200 * CPU_COUNT]
    context = multiprocessing.get_context("spawn")
    with (
        ProcessPoolExecutor(CPU_COUNT, context) as processes,
        ThreadPoolExecutor(CPU_COUNT) as threads,
    ):
        decoding_rate(processes, sample)
        for _ in range(settings.repeats):
            in_processes, in_threads = (decoding_rate(way, sample) for way in (processes, threads))
            decoding, computing = max(in_processes, in_threads), device_rate()
            shared = 1 / (1 / decoding + 1 / computing)
            allowed = computing if device.kind == "gpu" else shared
            options = {"device": device.id, "overwrite": True, "track": False, "progress": False}
            result = infer(
                model, files[0].parent, folder / "out.csv", preprocess="imagenet", **options
            )
            if not table_matches(folder / "out.csv", *expected):
                print("The table differs from the two stages run one after the other.")
                return False
            ratios.append(result.images_per_second / allowed)
            for name, rate in {
                "decoding alone, in processes": in_processes,
                "decoding alone, in threads": in_threads,
                "device alone": computing,
                "what the stages allow": allowed,
                "folder to table": result.images_per_second,
                "folder to table, with start-up": count / result.seconds,
            }.items():
                rates.setdefault(name, []).append(rate)
    kilobytes = files[0].stat().st_size / 1000
    print(f"{count:,} JPEG files of 500 x 375 ({kilobytes:.0f} kB) on {device}, in images/s:")
    for name, values in rates.items():
        print(f"  {name:32}{statistics.median(values):8,.0f}")
    return verdict(
        f"{statistics.median(ratios):.0%} of what the stages allow "
        f"({min(ratios):.0%} to {max(ratios):.0%} in {len(ratios)} runs)",
        statistics.median(ratios) >= OVERLAP_TARGET,
    )


def table_matches(table: Path, chances: np.ndarray, classes: np.ndarray) -> bool:
    with table.open(newline="") as file:
        rows = np.array([(row["class_1"], row["p_1"]) for row in csv.DictReader(file)], float)
    return np.array_equal(rows[:, 0], classes) and np.allclose(rows[:, 1], chances, rtol=1e-4)


def command(model: Path, images: Path, device: str, *options: str) -> list[str]:
    program = [sys.executable, "-m", "gatewright.flows.cli", "infer", str(model), str(images)]
    out = str(images.with_suffix(".csv"))
    return [*program, "--out", out, "--device", device, "--overwrite", "--no-track", *options]


def peak_memory(arguments: list[str]) -> Counter[str]:
    """The most resident bytes that each kind of process has, with those of one kind added up."""
    peaks: Counter[str] = Counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with psutil.Popen(arguments, **quiet) as driver:
        while driver.poll() is None:
            with suppress(psutil.Error):
                kinds = {"driver": [driver], "other processes": driver.children(recursive=True)}
                sizes = {k: sum(p.memory_info().rss for p in kinds[k]) for k in kinds}
                peaks |= Counter(sizes)
            time.sleep(0.05)
    if driver.returncode:
        raise subprocess.CalledProcessError(driver.returncode, arguments)
    return peaks


def memory(_: Path, folder: Path, settings: argparse.Namespace) -> bool:
    from gatewright.flows.demo.digits import demo_network

    print("Peak resident memory in MB, with the demo's network:")
    totals = []
    for count in (1, *MEMORY_COUNTS):
        write_photos(folder / f"small-{count}", count, ((32, 32),))
        peaks = peak_memory(command(demo_network(), folder / f"small-{count}", settings.device))
        # The first run only fills the kernel cache, because a compiler takes memory too.
        if count > 1:
            totals.append(peaks.total())
            shown = ", ".join(f"{kind} {size / 1e6:,.0f}" for kind, size in peaks.items())
            print(f"  {count:>7,} images: {shown}; {totals[-1] / 1e6:,.0f} in all")
    growth = totals[1] / totals[0]
    return verdict(
        f"{growth:.2f} times as much for ten times the images", growth <= MEMORY_GROWTH_TARGET
    )


def start(model: Path, folder: Path, settings: argparse.Namespace) -> bool:
    write_photos(folder / "one", 1)
    arguments = command(model, folder / "one", settings.device, "--preprocess", "imagenet")
    caches = {name: str(folder / "cache" / name) for name in CACHE_VARIABLES}
    seconds = []
    for _ in range(1 + settings.repeats):
        began = time.perf_counter()
        subprocess.run(arguments, env=os.environ | caches, check=True, capture_output=True)
        seconds.append(time.perf_counter() - began)
    print("The whole command on one photo:")
    taken = {"first": seconds[0], "cached": statistics.median(seconds[1:])}
    met = [
        verdict(f"{run} run {taken[run]:.1f} s", taken[run] < START_TARGETS[run]) for run in taken
    ]
    return all(met)


def write_archives(files: list[Path], folder: Path) -> list[Path]:
    import pyarrow as pa
    import pyarrow.parquet

    paths = [folder / f"photos.{ending}" for ending in ("tar", "tar.gz", "zip", "parquet")]
    for path, mode, settings in [(paths[0], "w", {}), (paths[1], "w:gz", {"compresslevel": 1})]:
        with tarfile.open(path, mode, dereference=True, **settings) as archive:
            archive.add(files[0].parent, ".")
    with zipfile.ZipFile(paths[2], "w") as archive:
        for file in files:
            archive.write(file, file.name)
    table = pa.table({"image": [{"bytes": file.read_bytes(), "path": file.name} for file in files]})
    pyarrow.parquet.write_table(table, paths[3], row_group_size=100, use_dictionary=False)
    return paths


def archives(model: Path, folder: Path, settings: argparse.Namespace) -> bool:
    files = write_photos(folder / "loose", settings.images or 640)
    sources = [folder / "loose", *write_archives(files, folder)]
    seconds: dict[Path, list[float]] = {source: [] for source in sources}
    tables = set()
    with Session(device=settings.device, track=False, progress=False) as session:
        for source in [sources[0], *sources * settings.repeats]:
            out = folder / "archived.csv"
            result = session.infer(model, source, out, preprocess="imagenet", overwrite=True)
            seconds[source].append(result.seconds)
            with out.open(newline="") as file:
                tables.add(tuple((row["path"], row["p_1"]) for row in csv.DictReader(file)))
    del seconds[sources[0]][0]  # That run compiled the network.
    rates = {source: len(files) / statistics.median(seconds[source]) for source in sources}
    print(f"{len(files):,} photos, listing included, in images/s:")
    for source, rate in rates.items():
        print(f"  {source.name:32}{rate:8,.0f}")
    # A compressed tar is decompressed twice, whatever reads it.
    share = min(rate for s, rate in rates.items() if s.suffix != ".gz") / rates[sources[0]]
    is_alike = verdict("the same answers from every form", len(tables) == 1)
    return verdict(f"at least {share:.0%} of the folder's", share >= ARCHIVE_TARGET) and is_alike


def verdict(finding: str, is_met: bool) -> bool:
    print(f"  {finding}: target {'met' if is_met else 'MISSED'}", flush=True)
    return is_met


def main() -> int:
    parts = {"overlap": overlap, "memory": memory, "start": start, "archives": archives}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; default: all")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--network", default="resnet50", choices=NETWORKS)
    parser.add_argument("--images", type=int, help="default: 640; for overlap on a GPU, 40,000")
    parser.add_argument("--repeats", type=int, default=3)
    settings = parser.parse_args()
    if unknown := set(settings.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()}")
    print(f"{settings.network}, {CPU_COUNT} cores, Pillow {PIL.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder) / "model.onnx"
        onnx.save(NETWORKS[settings.network](), model)
        met = [parts[part](model, Path(folder), settings) for part in settings.parts or parts]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
