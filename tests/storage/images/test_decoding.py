"""Decoder processes, temporary shards and stored image sets."""

import json
import os
import shutil
import signal
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest
import zarr

from gatewright.storage.errors import DamagedDataError, InputError, RunError
from gatewright.storage.images import decoders
from gatewright.storage.images.framing import Framing
from gatewright.storage.images.image_set import FileSet
from gatewright.storage.images.loader import Feeding, Loader
from gatewright.storage.images.sources import open_images
from gatewright.storage.images.stored import MANIFEST, describe_image_set, write_image_set
from gatewright.storage.locations import Location
from support.images import is_gone, noise, wait_until, write_images

FRAMING = Framing((8, 8), (8, 8))
FIXTURE = Path(__file__).parents[2] / "fixtures" / "images-v1.zarr"
# Imported by every Python process that has it on its path.
FAULTY_CODEC = """
import os, signal, sys, time
def misbehave(event, arguments):
    if event == "open" and str(arguments[0]).endswith({ending!r}):
        {fault}
sys.addaudithook(misbehave)
"""


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    return tmp_path / "scratch"


def load(loader, images, start, count, feeding=None):
    feeding = feeding or Feeding(FRAMING if isinstance(images, FileSet) else None)
    return loader.load(images.reader(start)(count), feeding)


def decoder_processes():
    children = psutil.Process().children()
    return [c for c in children if not is_gone(c) and "decoder_process" in " ".join(c.cmdline())]


def test_large_files_get_more_decoders(tmp_path):
    for number in range(3):
        with (tmp_path / f"{number}.jpg").open("wb") as file:
            file.truncate(9 << 20)
    images = open_images(tmp_path)
    with closing(Loader(cores=2)) as loader:
        loader.start_decoders(Feeding(FRAMING, images=images.count))
        assert loader._decoders.count == 1
        loader.start_decoders(Feeding(FRAMING, images=images.count, file_bytes=images.file_bytes()))
        assert loader._decoders.count == 2


def test_decoders_keep_each_image_in_its_row_and_leave_nothing(tmp_path, scratch):
    folder = tmp_path / "photos"
    pixels = write_images(folder, 130)
    images = open_images(folder)
    (folder / "00003.png").write_bytes(b"")
    (folder / "00070.png").unlink()
    (folder / "00071.png").unlink()
    os.mkfifo(folder / "00071.png")
    loader, feeding = Loader(cores=2), Feeding(FRAMING, None, images.witnesses(), images=130)
    try:
        loaded = load(loader, images, 0, 130, feeding)
        assert loaded.errors == {
            3: "the file is empty",
            70: "cannot be read (no such file)",
            71: "not an ordinary file",
        }
        pixels[list(loaded.errors)] = 0
        assert np.array_equal(loaded.values, pixels)
        assert list(scratch.glob("*/*")) == []

        first, _ = decoder_processes()
        first.kill()
        wait_until(lambda: is_gone(first))
        assert np.array_equal(load(loader, images, 100, 30, feeding).values, pixels[100:])

        folder.rename(tmp_path / "unmounted")
        with pytest.raises(RunError, match="can no longer see"):
            load(loader, images, 0, 10, feeding)
        with pytest.raises(RunError, match="cannot see"):
            load(Loader(cores=1), images, 0, 10, feeding)
    finally:
        loader.close()
    assert decoder_processes() == []
    assert list(scratch.iterdir()) == []


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(decoders, "FROZEN_SECONDS", 0.2)
    monkeypatch.setattr(decoders, "LAST_CHANCE_SECONDS", 1.5)
    monkeypatch.setattr(decoders, "WATCH_SECONDS", 0.02)
    monkeypatch.setattr(decoders, "CPU_SECONDS", 1.0)


@pytest.fixture
def load_with_fault(tmp_path, monkeypatch, impatient):
    def run(fault, ending="00002.png"):
        pixels = write_images(tmp_path / "photos", 4)
        (tmp_path / "sitecustomize.py").write_text(FAULTY_CODEC.format(fault=fault, ending=ending))
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        loader = Loader(cores=1)
        try:
            return load(loader, open_images(tmp_path / "photos"), 0, 4), pixels
        finally:
            loader.close()

    return run


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "crashes the decoder"),
        pytest.param("time.sleep(1000)", "freezes the decoder", marks=pytest.mark.slow),
        pytest.param("while True: pass", "freezes the decoder", marks=pytest.mark.slow),
    ],
)
def test_only_the_file_that_stops_a_decoder_gets_an_error(load_with_fault, fault, cause):
    loaded, pixels = load_with_fault(fault)
    assert list(loaded.errors) == [2]
    assert cause in loaded.errors[2]
    assert np.array_equal(loaded.values[[0, 1, 3]], pixels[[0, 1, 3]])


@pytest.mark.slow
def test_a_file_that_is_only_slow_to_arrive_gets_its_answer(load_with_fault):
    loaded, pixels = load_with_fault("time.sleep(0.5)")
    assert not loaded.errors
    assert np.array_equal(loaded.values, pixels)


@pytest.mark.slow
def test_a_disk_that_hangs_stops_the_work_and_is_named(load_with_fault):
    with pytest.raises(RunError, match=r"00002.png freezes the decoder.*Check the disk"):
        load_with_fault("time.sleep(1000)", ".png")


def test_a_frozen_decoder_is_replaced(tmp_path, impatient):
    pixels = write_images(tmp_path, 4)
    loader = Loader(cores=1)
    try:
        loader.start_decoders(Feeding(FRAMING))
        (frozen,) = wait_until(decoder_processes)
        frozen.send_signal(signal.SIGSTOP)
        loaded = load(loader, open_images(tmp_path), 0, 4)
        assert is_gone(frozen)
    finally:
        loader.close()
    assert not loaded.errors
    assert np.array_equal(loaded.values, pixels)


def test_a_stored_set_is_plain_zarr_and_is_read_from_any_row(tmp_path):
    pixels = write_images(tmp_path / "photos", 11)
    (tmp_path / "photos" / "00005.png").write_text("text")
    pixels[5] = 0
    target = Location(tmp_path / "set.zarr")
    write_image_set(open_images(tmp_path / "photos"), target, FRAMING, shard_rows=4, cores=1)
    assert np.array_equal(zarr.open(str(target), mode="r")["pixels"][:], pixels)
    loaded = load(Loader(cores=1), open_images(target), 3, 8)
    assert np.array_equal(loaded.values, pixels[3:])
    assert loaded.errors == {2: "not an image of a supported format"}


def test_format_version_1_stays_readable():
    images = open_images(FIXTURE)
    assert images.names == ["cat/0.png", "cat/1.png", "dog/2.png"]
    loaded = load(Loader(cores=1), images, 0, 3)
    assert np.array_equal(loaded.values[::2], [noise(0), noise(2)])
    assert list(loaded.errors) == [1]
    described = describe_image_set(FIXTURE)
    assert (described["images"], described["failed"], described["shape"]) == (3, 1, [8, 8, 3])


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize("damage", [Path.unlink, flip_a_bit])
@pytest.mark.parametrize("name", ["pixels/c/1/0/0/0", "pixels/zarr.json", "index.json", MANIFEST])
def test_damage_to_a_stored_set_is_noticed(tmp_path, name, damage):
    copy = shutil.copytree(FIXTURE, tmp_path / "set.zarr")
    if name.endswith(".json") and damage is flip_a_bit:
        (copy / name).write_bytes((copy / name).read_bytes()[:-9])
    else:
        damage(copy / name)
    with pytest.raises(DamagedDataError, match="gatewright shard"):
        load(Loader(cores=1), open_images(copy), 0, 3)


def test_a_newer_stored_set_is_refused(tmp_path):
    copy = shutil.copytree(FIXTURE, tmp_path / "set.zarr")
    (copy / MANIFEST).write_text(json.dumps({"format_version": 2}))
    with pytest.raises(InputError, match=r"format version 2.*Upgrade"):
        open_images(copy)
