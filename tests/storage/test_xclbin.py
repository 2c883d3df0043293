import struct

import numpy as np
import pytest

from gatewright.storage.errors import DamagedDataError, InputError
from gatewright.storage.locations import Location
from gatewright.storage.xclbin import Bank, read_xclbin
from support.xclbins import PLATFORM, inaccel_xclbin, own_xclbin

SECTION_COUNT_AT = 448


@pytest.fixture
def file(tmp_path):
    own_xclbin(tmp_path / "design.xclbin")
    return tmp_path / "design.xclbin"


def test_units_arguments_and_banks_are_read(tmp_path):
    bitstream = read_xclbin(Location(inaccel_xclbin(tmp_path / "a.xclbin", 3, target="hw_emu")))
    assert (bitstream.platform, bitstream.target) == (PLATFORM, "hw_emu")
    assert [unit.name for unit in bitstream.units] == [f"Gradients_{n}_1" for n in range(3)]
    last = bitstream.units[2]
    assert last.kernel == "Gradients_2"
    assert last.banks == (Bank("bank2", 16 << 30),)
    assert [port.is_buffer for port in last.ports] == [True] * 4 + [False] * 3
    assert last.ports[6] == ("chunkSize", False, 4, ())


def test_a_range_of_channels_is_several_banks(tmp_path):
    path = own_xclbin(tmp_path / "a.xclbin", 2, banks_each=4, bank_bytes=256 << 20)
    second = read_xclbin(Location(path)).units[1]
    assert second.ports[0].banks == tuple(Bank(f"bank{n}", 256 << 20) for n in range(4, 8))


def test_a_signature_after_the_end_is_allowed(file):
    units = read_xclbin(Location(file)).units
    file.write_bytes(file.read_bytes() + b"signature")
    assert read_xclbin(Location(file)).units == units


def test_missing_files_and_folders_are_named(tmp_path):
    with pytest.raises(InputError, match=r"none\.xclbin does not exist.*fpga build"):
        read_xclbin(Location(tmp_path / "none.xclbin"))
    with pytest.raises(InputError, match="is a folder"):
        read_xclbin(Location(tmp_path))


@pytest.mark.parametrize("content", [b"", b"PK\x03\x04 a kernel object", b"xclbin0\0" + bytes(999)])
def test_other_files_are_refused(file, content):
    file.write_bytes(content)
    with pytest.raises(InputError, match=r"design\.xclbin is not an xclbin"):
        read_xclbin(Location(file))


def test_truncation_anywhere_is_refused(file):
    whole = file.read_bytes()
    for length in [*range(1, len(whole), 97), len(whole) - 1]:
        file.write_bytes(whole[:length])
        with pytest.raises(DamagedDataError, match=rf"design\.xclbin is cut short.* {length:,} "):
            read_xclbin(Location(file))


@pytest.mark.parametrize(
    ("count", "fault"), [(3, "no EMBEDDED_METADATA"), (1 << 31, "section table is too short")]
)
def test_a_wrong_section_count_is_explained(file, count, fault):
    data = bytearray(file.read_bytes())
    struct.pack_into("<I", data, SECTION_COUNT_AT, count)
    file.write_bytes(data)
    with pytest.raises(DamagedDataError, match=fault):
        read_xclbin(Location(file))


def test_damage_never_gives_a_traceback(file):
    whole = np.frombuffer(file.read_bytes(), np.uint8)
    random = np.random.default_rng(0)
    refused = 0
    for _ in range(300):
        data = whole.copy()
        data[random.integers(304, len(data), 2)] = random.integers(0, 256, 2)
        file.write_bytes(data.tobytes())
        try:
            read_xclbin(Location(file))
        except InputError:
            refused += 1
    assert refused > 150
