import pytest

from gatewright.storage.errors import InputError
from gatewright.storage.linear_exchange import read_inaccel_weights
from gatewright.storage.locations import Location

CLEAN = "".join(f"{line}{',0' * 15}\n" for line in ("0.5,-1,2", "3,4e-2,5", "6,7,8"))


def read(tmp_path, content):
    file = Location(tmp_path / "weights.out")
    file.write_bytes(content.encode())
    return read_inaccel_weights(file)


@pytest.mark.parametrize(
    ("start", "ending"), [("", "\n"), ("\ufeff", "\r\n"), ("", "\r"), ("\n", ", \n\n")]
)
def test_any_line_ending_gives_the_same_weights(tmp_path, start, ending):
    model = read(tmp_path, start + CLEAN.replace("\n", ending))
    assert model.coef.tolist() == [[0.5, -1], [3, 0.04], [6, 7]]
    assert model.intercept.tolist() == [2, 5, 8]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.replace("0.5", "#DIV/0!"), "#DIV/0!"),
        (CLEAN.replace(",", ";"), "0.5;-1;2.*comma-separated"),
        (CLEAN.replace("0.5", "nan"), "not finite"),
        (CLEAN[:-5], "number of columns"),
        ("", "2 or more lines"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, content, cause):
    with pytest.raises(InputError, match=rf"weights\.out.*{cause}"):
        read(tmp_path, content)
