"""Sharding speed beside plain readers and writers, and peak memory on a large CSV file.

python benchmarks/sharding.py                  speed
python benchmarks/sharding.py --tables         embeddings in Parquet, and a workbook
python benchmarks/sharding.py --sparse         20 million non-zeros; the goal is 0.5 s
python benchmarks/sharding.py --parts text     text or libsvm parts, with and without workers
python benchmarks/sharding.py --gigabytes 5    memory; needs three times that much free disk
"""

import argparse
import io
import multiprocessing
import resource
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import zarr
from scipy import sparse
from sklearn.datasets import dump_svmlight_file
from sparse_data import sparse_examples

from gatewright.flows import shard
from gatewright.flows.stages.sharding import BYTES_TO_START_WORKERS, READING_COST
from gatewright.storage.host import CPU_COUNT
from gatewright.storage.tables.dataset import MANIFEST, Dataset
from gatewright.storage.tables.matrices import as_csr
from gatewright.storage.tables.options import DEFAULT_OPTIONS, ShardOptions
from gatewright.storage.tables.readers.arrays import Arrays, Source
from gatewright.storage.tables.writing.sharding import write_dataset

MEMORY_TARGET_GB = 1.5
PARTS = 8


def check_stored(dataset: Dataset, rows: np.ndarray | sparse.csr_array) -> None:
    shards = [dataset.read_shard(at).rows for at in range(dataset.shard_count)]
    if isinstance(rows, np.ndarray):
        np.testing.assert_array_equal(np.concatenate(shards), rows)
    else:
        assert (sparse.vstack([*map(as_csr, shards)]) != rows).nnz == 0


def compare(
    title: str,
    source: Source,
    rows: np.ndarray | sparse.csr_array,
    peer_name: str,
    peer: Callable[[Path], object],
    options: ShardOptions = DEFAULT_OPTIONS,
) -> None:
    """The best of three interleaved runs, after checking what was stored."""
    ours, theirs = [], []
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "output"
        write = partial(write_dataset, source, options=options)
        check_stored(write(output), rows)
        for _ in range(3):
            for seconds, run in ((ours, write), (theirs, peer)):
                shutil.rmtree(output)
                start = time.perf_counter()
                run(output)
                seconds.append(time.perf_counter() - start)
    print(f"{title:34} {min(ours):5.2f} s    {peer_name}: {min(theirs):5.2f} s")


def save_with_zarr(rows: np.ndarray, output: Path) -> None:
    zarr.create_array(output, data=rows, chunks=(3584, rows.shape[1]))


def save_with_scipy(rows: sparse.csr_array, output: Path) -> None:
    output.mkdir()
    sparse.save_npz(output / "rows.npz", rows, compressed=False)


def convert_with_pandas(file: Path, output: Path) -> None:
    save_with_zarr(pd.read_csv(file, header=None).to_numpy(), output)


def csv_bytes(labels: np.ndarray, rows: np.ndarray) -> bytes:
    text = io.BytesIO()
    np.savetxt(text, np.column_stack([labels, rows]), fmt="%.8g", delimiter=",")
    return text.getvalue()


def measure_speed() -> None:
    random = np.random.default_rng(0)
    pixels = random.integers(0, 256, (60_000, 784), dtype=np.uint8)
    labels = random.integers(0, 10, len(pixels))
    for rows in (pixels, pixels / np.float32(255), pixels / 255):
        title = f"arrays, 60,000 x 784 {rows.dtype}"
        compare(title, Arrays(rows, labels), rows, "zarr alone", partial(save_with_zarr, rows))
    narrow = random.normal(size=(60_000, 10)).round(4)
    for rows, repeats in ((pixels[:1000], 15), (narrow, 10)):
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder) / "table.csv"
            megabytes = file.write_bytes(csv_bytes(labels[: len(rows)], rows) * repeats) / 1e6
            title = f"CSV, {rows.shape[1]} features, {megabytes:.0f} MB"
            peer = partial(convert_with_pandas, file)
            compare(title, file, np.tile(rows, (repeats, 1)), "pandas and zarr", peer)


def measure_sparse() -> None:
    for values, tfidf in (("ones", False), ("TF-IDF", True)):
        rows, labels = sparse_examples(200_000, tfidf=tfidf)
        title, peer = f"200,000 x 2^20, 100 a row, {values}", partial(save_with_scipy, rows)
        compare(title, Arrays(rows, labels), rows, "save_npz, uncompressed", peer)


def measure_tables(count: int) -> None:
    random, options = np.random.default_rng(0), ShardOptions(label="y")
    vectors = random.standard_normal((count, 768), dtype=np.float32)
    age, labels = random.integers(18, 90, count), random.integers(0, 2, count)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "table"

        def from_parquet(output: Path) -> None:
            table = pq.read_table(file)
            matrix = table["emb"].combine_chunks().flatten().to_numpy().reshape(count, -1)
            save_with_zarr(np.column_stack([np.float32(table["age"]), matrix]), output)

        def from_workbook(output: Path) -> None:
            save_with_zarr(pd.read_excel(file, engine="calamine").to_numpy(), output)

        lists = pa.FixedSizeListArray.from_arrays(vectors.ravel(), 768).cast(pa.list_(pa.float32()))
        pq.write_table(pa.table({"age": age, "emb": lists, "y": labels}), file)
        rows, title = np.column_stack([np.float32(age), vectors]), f"Parquet, {count:,} x 768"
        compare(title, file, rows, "pyarrow and zarr", from_parquet, options)
        rows = random.normal(size=(count // 4, 20)).round(2)
        frame = pd.DataFrame(rows).add_prefix("x").assign(y=labels[: len(rows)])
        with file.open("wb") as stream:
            frame.to_excel(stream, index=False, engine="openpyxl")
        title = f"xlsx, {len(rows):,} x 20"
        compare(title, file, rows, "pandas, calamine and zarr", from_workbook, options)


def libsvm_bytes(labels: np.ndarray, rows: np.ndarray) -> bytes:
    text = io.BytesIO()
    dump_svmlight_file(rows, labels, text, zero_based=False)
    return text.getvalue()


def measure_parts(kind: str, rounds: int) -> None:
    """The smallest source that starts workers. Their start is part of the time."""
    random = np.random.default_rng(0)
    rows = random.normal(size=(2000, 100)).round(6)
    content = {"text": csv_bytes, "libsvm": libsvm_bytes}[kind](random.integers(0, 10, 2000), rows)
    repeats = int(BYTES_TO_START_WORKERS / READING_COST[kind] / PARTS / len(content)) + 1
    seconds: dict[int, list[float]] = {1: [], min(CPU_COUNT, PARTS): []}
    manifests = set()
    with tempfile.TemporaryDirectory() as folder:
        parts, output = Path(folder) / "parts", Path(folder) / "output"
        parts.mkdir()
        for number in range(PARTS):
            (parts / f"part-{number}").write_bytes(content * repeats)
        for workers in [*seconds] * rounds:
            start = time.perf_counter()
            shard(parts, output, workers=workers, track=False, progress=False)
            seconds[workers].append(time.perf_counter() - start)
            np.testing.assert_array_equal(Dataset.open(output).read_shard(0).rows[:2000], rows)
            manifests.add((output / MANIFEST).read_bytes())
            shutil.rmtree(output)
    assert len(manifests) == 1, "the checksums or the statistics differ"
    (_, alone), (workers, shared) = seconds.items()
    title = f"{PARTS} {kind} parts, {PARTS * repeats * len(content) / 1e6:.0f} MB"
    print(f"{title:34} {min(shared):5.2f} s on {workers} workers    serial: {min(alone):5.2f} s")


def shard_and_report_memory(file: Path, output: Path) -> float:
    write_dataset(file, output)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def measure_memory(gigabytes: float) -> None:
    random = np.random.default_rng(0)
    rows = random.normal(size=(10_000, 100)).round(6)
    content = csv_bytes(random.integers(0, 10, len(rows)), rows)
    repeats = int(gigabytes * 1e9 / len(content)) + 1
    with tempfile.TemporaryDirectory() as folder:
        file, output = Path(folder) / "large.csv", Path(folder) / "large.zarr"
        with file.open("wb") as stream:
            stream.writelines([content] * repeats)
        start = time.perf_counter()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            peak = process.submit(shard_and_report_memory, file, output).result()
        seconds = time.perf_counter() - start
        dataset = Dataset.open(output)
        assert dataset.manifest.rows == len(rows) * repeats
        np.testing.assert_allclose(dataset.manifest.statistics.mean, rows.mean(axis=0), atol=1e-12)
        np.testing.assert_array_equal(
            dataset.read_shard(dataset.shard_count - 1).rows[-1], rows[-1]
        )
    size = len(content) * repeats / 1e9
    print(f"{size:.2f} GB of CSV in {seconds:.0f} s")
    print(f"peak memory {peak:.2f} GB (target: under {MEMORY_TARGET_GB} GB)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, help="measure memory on a CSV of this size")
    parser.add_argument("--parts", choices=["text", "libsvm"], help="measure a folder of parts")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each way, with --parts")
    parser.add_argument("--tables", type=int, nargs="?", const=100_000, metavar="ROWS")
    parser.add_argument("--sparse", action="store_true", help="measure a SciPy matrix")
    arguments = parser.parse_args()
    if arguments.gigabytes:
        measure_memory(arguments.gigabytes)
    elif arguments.tables:
        measure_tables(arguments.tables)
    elif arguments.sparse:
        measure_sparse()
    elif arguments.parts:
        measure_parts(arguments.parts, arguments.rounds)
    else:
        measure_speed()
