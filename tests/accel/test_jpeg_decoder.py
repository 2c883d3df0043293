"""JPEG files on a device: Pillow's very pixels, or else Pillow itself."""

import io
import shutil
import threading
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from gatewright.accel.backend import Ability
from gatewright.accel.backends.opencl import jpeg_decoder
from gatewright.accel.backends.opencl.accelerator import OpenCLAccelerator
from gatewright.accel.backends.opencl.jpeg_decoder import OpenCLJpegDecoder, OpenCLPictures
from gatewright.accel.threads import in_thread
from gatewright.accel.verify import SUITES
from gatewright.accel.worker.binding import BoundDevice
from gatewright.accel.worker.inference_task import (
    JPEG_BYTES,
    OUT_OF_RANGE,
    InferencePlan,
    InferenceTask,
    Work,
)
from gatewright.kernels.network.opencl.moves import PixelScaling
from gatewright.kernels.network.quantization.input_range import InputRange
from gatewright.storage.images import loader, pictures
from gatewright.storage.images.baseline_jpeg import packed
from gatewright.storage.images.framing import Framing
from gatewright.storage.images.loader import Feeding, Loader
from gatewright.storage.images.portions import Encoded
from gatewright.storage.images.sources import open_images
from gatewright.storage.models.loading import load_model
from support.images import SIDE, TinyModel, encoded, noise
from support.jpegs import CROP, SCAN, damaged, jpeg, left_to_pillow, varied
from support.oclgrind import oclgrind_log

FRAMING = Framing(CROP, 32)
MEMORY_BYTES = 32 << 20


@pytest.fixture(scope="module")
def decoder(runtime):
    return OpenCLJpegDecoder(runtime, MEMORY_BYTES)


def without_the_scans_end(file):
    """Pillow makes the rest grey, and says nothing."""
    return file[:-40] + file[-2:]


def with_huge_steps(file):
    at = file.index(b"\xff\xdb") + 5
    return file[:at] + b"\xff" * 64 + file[at + 64 :]


def mixed_files():
    files = [jpeg(number, 30 + number, 70 - number) for number in range(40)]
    files[0] = files[1] = files[20] = encoded(noise(0, 40, 40), "PNG")
    files[5] = jpeg(5, progressive=True)
    files[6] = files[6][:-300]
    files[7] = without_the_scans_end(files[7])
    files[8] = b""
    files[9] = encoded(np.full((40, 40, 3), 255, np.uint8), "JPEG")
    files[39] = jpeg(39, 400, 500)
    return files


def test_every_usual_kind_of_file_gets_pillows_pixels(decoder):
    assert left_to_pillow(decoder, varied(90)) == []


@pytest.mark.slow
def test_long_scans_fall_into_step_even_across_flat_parts(runtime, monkeypatch):
    monkeypatch.setattr(jpeg_decoder, "PIECES", 64)  # so that they are as long as a large photo's
    decoder = OpenCLJpegDecoder(runtime, MEMORY_BYTES)
    pixels = noise(0, 600, 800)
    pixels[100:500] = 255
    files = [encoded(pixels, "JPEG", quality=quality) for quality in (30, 100)]
    files += [jpeg(1, 900, 1200, quality=95, restart_marker_rows=rows) for rows in (0, 2)]
    assert left_to_pillow(decoder, [(file, FRAMING) for file in files]) == []


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_damaged_file_gets_pillows_pixels_or_is_left_to_it(decoder):
    assert 60 < len(left_to_pillow(decoder, damaged(200))) < 180


def test_the_device_refuses_a_short_scan_and_values_that_could_overflow(decoder):
    sound = jpeg(0, quality=100)
    files = [sound, without_the_scans_end(sound), with_huge_steps(sound)]
    assert all(packed(io.BytesIO(file), FRAMING) for file in files)
    assert left_to_pillow(decoder, [(file, FRAMING) for file in files]) == [1, 2]


def test_unusual_files_never_reach_the_device():
    sound = jpeg(0, restart_marker_blocks=2)
    header, scan = sound.split(SCAN)
    unusual = {
        "progressive": jpeg(0, progressive=True),
        "CMYK": jpeg(0, mode="CMYK"),
        "RGB": jpeg(0, keep_rgb=True),
        "narrow": jpeg(0, width=4),
        "strip": jpeg(0, height=600, width=5),
        "cut short": sound[:-2],
        "restarts out of order": header + SCAN + scan.replace(b"\xff\xd1", b"\xff\xd2"),
    }
    assert packed(io.BytesIO(sound), FRAMING)
    assert not packed(io.BytesIO(sound), Framing(CROP, 10))  # The crop is padded.
    assert [name for name, file in unusual.items() if packed(io.BytesIO(file), FRAMING)] == []
    framings = [
        replace(FRAMING, draft=True),
        Framing(CROP, 32, "lanczos"),
        Framing(CROP, 32, channels=1),
    ]
    assert not any(Feeding(framing, images=1000).suits_jpeg_decoder for framing in framings)


def test_the_decoder_is_not_used_beside_a_pillow_that_gives_other_pixels(runtime, monkeypatch):
    accelerator = OpenCLAccelerator(runtime)
    assert accelerator.open_jpeg_decoder(MEMORY_BYTES) is not None
    monkeypatch.setitem(pictures._TO_UPRIGHT, 3, Image.Transpose.FLIP_LEFT_RIGHT)
    assert accelerator.open_jpeg_decoder(MEMORY_BYTES) is None
    assert not any(check.measure().passed for check in SUITES[Ability.JPEG](accelerator))


@pytest.mark.slow
@pytest.mark.parametrize("source", ["folder", "files.zip"])
def test_a_mixed_portion_loads_alike_in_little_memory(runtime, tmp_path, monkeypatch, source):
    (tmp_path / "folder").mkdir()
    for number, file in enumerate(mixed_files()):
        (tmp_path / "folder" / f"{number:02}.jpg").write_bytes(file)
    shutil.make_archive(tmp_path / "files", "zip", tmp_path / "folder")
    monkeypatch.setattr(loader, "PACKED_BYTES", 60_000)
    monkeypatch.setattr(jpeg_decoder, "PIECE_WORDS", 3000)
    portion, feeding = open_images(tmp_path / source).reader(0)(40), Feeding(FRAMING, images=128)
    with closing(Loader(cores=2)) as own:
        expected = own.load(portion, feeding)
        loaded = own.load(portion, feeding, OpenCLJpegDecoder(runtime, 200_000))
    pixels = loaded.values.pick(np.arange(CROP[0] * CROP[1]))
    assert np.array_equal(pixels.reshape(expected.values.shape), expected.values)
    assert loaded.errors == expected.errors
    assert len(loaded.errors) == 2


@pytest.mark.slow
def test_a_network_answers_alike_whoever_decodes(runtime, tmp_path):
    network = load_model(TinyModel(tmp_path / "tiny.onnx").path).network
    scaling = PixelScaling((1 / 255,) * 3, (0.0,) * 3, (0, 1, 2))
    feeding = Feeding(Framing((SIDE, SIDE), 10), scaling, images=40)
    plan = InferencePlan(feeding, "logits", InputRange(0, 0.7), None, 3, keeps_outputs=True)

    def answers(abilities, memory_bytes):
        accelerator = OpenCLAccelerator(runtime)
        accelerator.device = replace(runtime.device, abilities=abilities)
        bound = BoundDevice(accelerator, memory_bytes)
        with closing(InferenceTask(bound, network, feeding, None, batch_size=6)) as task:
            work, loaded = task.before_infer(Work(plan, 0, Encoded(mixed_files()))).result()
            return type(loaded.values), task.infer(work, loaded).result().answers

    kind, expected = answers(frozenset(Ability) - {Ability.JPEG}, 8 << 30)
    assert kind is answers(frozenset(Ability), 1 << 30)[0] is np.ndarray
    kind, found = answers(frozenset(Ability), 8 << 30)
    assert kind is OpenCLPictures
    assert np.array_equal(found.outputs, expected.outputs, equal_nan=True)
    assert found.errors == expected.errors
    assert found.errors[9] == OUT_OF_RANGE


@pytest.mark.slow
def test_a_kept_network_opens_its_decoder_late_and_in_threads_that_the_exit_skips(
    runtime, tmp_path, monkeypatch
):
    """Idle decoders would fill a card's budget, and a hung one would outlast Ctrl-C."""
    threads, decode = [], OpenCLJpegDecoder.decode

    def noting(*arguments):
        threads.append(threading.current_thread().name)
        return decode(*arguments)

    monkeypatch.setattr(OpenCLJpegDecoder, "decode", noting)
    network = load_model(TinyModel(tmp_path / "tiny.onnx").path).network
    scaling = PixelScaling((1.0,) * 3, (0.0,) * 3, (0, 1, 2))
    feeding = Feeding(Framing((SIDE, SIDE), 10), scaling, images=40)
    work = Work(InferencePlan(feeding, "logits", None, None, 1, False), 0, Encoded([jpeg(0)]))
    bound = BoundDevice(OpenCLAccelerator(runtime), 8 << 30)
    bound.accelerator.device = replace(runtime.device, abilities=frozenset(Ability))
    with closing(InferenceTask(bound, network, Feeding(), None, batch_size=6)) as task:
        assert bound.held[task] < 1 << 20
        task.infer(*task.before_infer(work).result()).result()
        assert bound.held[task] > JPEG_BYTES
    assert threads == [in_thread(threading.current_thread).result().name] * 2


@pytest.mark.slow
def test_no_bytes_make_the_kernels_stray_or_race(tmp_path):
    code = """
from gatewright.accel.backends.opencl import jpeg_decoder
from support.jpegs import damaged, left_to_pillow, varied
from support.oclgrind import oclgrind_runtime

jpeg_decoder.PIECES, jpeg_decoder.GROUP_ITEMS, jpeg_decoder.GROUPS_PER_UNIT = 8, 16, 1
decoder = jpeg_decoder.OpenCLJpegDecoder(oclgrind_runtime(), 1 << 20)
assert left_to_pillow(decoder, varied(3, largest=50)) == []
assert left_to_pillow(decoder, damaged(16, largest=40))
"""
    assert oclgrind_log(code, tmp_path) == ""
