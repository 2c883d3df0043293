import errno
import os
import pickle
import socket
import uuid

import pytest

from gatewright.storage.errors import InputError, OutputExistsError, RunError
from gatewright.storage.locations import Location
from gatewright.storage.outputs import UNFINISHED, check_output_file, writing_folder


@pytest.fixture(params=["local", "object store"])
def root(request, tmp_path):
    return Location(tmp_path if request.param == "local" else f"memory://{uuid.uuid4().hex}")


def write_output(target, content, *, fail=False, overwrite=False, sources=()):
    rule = {"manifest": "thing.json", "kind": "thing", "overwrite": overwrite, "sources": sources}
    with writing_folder(target, **rule) as folder:
        (folder / f"parts/{content}").write_bytes(b"part")
        if fail:
            raise KeyboardInterrupt
        (folder / "thing.json").write_bytes(content.encode())


def names(folder):
    return [file.name for file in folder.files()]


def test_a_relative_path_reopens_from_anywhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = Location("a") / "b [1].txt"
    file.write_bytes(b"kept")
    monkeypatch.chdir("/")
    assert Location(str(file)).read_bytes() == b"kept"
    assert pickle.loads(pickle.dumps(file)) == file


def test_a_failed_write_keeps_the_old_file(root):
    file = root / "table.csv"
    file.write_bytes(b"old")

    def fill_the_disk():
        with file.writing() as handle:
            handle.write(b"new")
            raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(RunError, match=r"table\.csv: the disk is full"):
        fill_the_disk()
    assert file.read_bytes() == b"old"
    assert names(root) == ["table.csv"]


def test_a_missing_file_is_named(root):
    with pytest.raises(InputError, match=r"absent\.csv: no such file"):
        (root / "absent.csv").read_bytes()


def test_an_output_is_replaced_only_on_request_and_only_by_a_whole_one(root):
    write_output(root / "out", "first")
    with pytest.raises(OutputExistsError, match="--overwrite"):
        write_output(root / "out", "second")
    with pytest.raises(KeyboardInterrupt):
        write_output(root / "out", "second", overwrite=True, fail=True)
    assert names(root) == ["first", "thing.json"]
    write_output(root / "out", "third", overwrite=True)
    assert names(root) == ["third", "thing.json"]
    assert (root / "out/thing.json").read_bytes() == b"third"


def test_an_interrupted_output_leaves_nothing(root):
    with pytest.raises(KeyboardInterrupt):
        write_output(root / "out", "first", fail=True)
    assert not (root / "out").exists()


def test_other_folders_and_sources_are_never_overwritten(root):
    (root / "photos/cat.jpg").write_bytes(b"cat")
    with pytest.raises(OutputExistsError, match="not a Gatewright thing"):
        write_output(root / "photos", "first", overwrite=True)
    write_output(root / "out", "first")
    source = root / "out/parts/first"
    with pytest.raises(InputError, match="would destroy the input"):
        write_output(root / "out", "second", overwrite=True, sources=[source])
    with pytest.raises(InputError, match="would destroy the input"):
        check_output_file(source, overwrite=True, sources=[source])
    assert names(root) == ["first", "thing.json", "cat.jpg"]


def test_a_folder_that_another_process_is_writing_is_left_alone(root):
    (root / "out" / UNFINISHED).write_bytes(f"{socket.gethostname()} {os.getppid()}".encode())
    with pytest.raises(OutputExistsError, match="being written by process"):
        write_output(root / "out", "first", overwrite=True)
