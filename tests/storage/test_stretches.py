"""Work that is shared among the cores."""

import functools
import threading

import numpy as np
import pytest

from gatewright.storage import stretches
from gatewright.storage.stretches import STRETCH_VALUES, on_cores, over_stretches


@pytest.fixture(autouse=True)
def several_cores(monkeypatch):
    monkeypatch.setattr(stretches, "CPU_COUNT", 3)
    monkeypatch.setattr(stretches, "_errands", functools.cache(stretches._errands.__wrapped__))


@pytest.mark.parametrize(("count", "values_each", "parts"), [(0, 1, 1), (7, 1e9, 7), (10**6, 2, 9)])
def test_stretches_cover_everything_once(count, values_each, parts):
    found = over_stretches(lambda part: range(part.start, part.stop), count, values_each)
    assert len(found) == parts
    assert [own.start for own in found] + [count] == [0] + [own.stop for own in found]
    assert max(map(len, found)) <= max(1, STRETCH_VALUES / values_each)


def test_other_threads_have_the_callers_error_state_and_may_share_out_more():
    together = threading.Barrier(3, timeout=60)

    def work(first):
        together.wait()
        return np.geterr()["divide"], on_cores(abs, [first, -1, -2])

    with np.errstate(divide="ignore"):
        assert on_cores(work, [3, 4, 5]) == [("ignore", [first, 1, 2]) for first in (3, 4, 5)]


def test_the_first_error_is_raised():
    with pytest.raises(ValueError, match="'b'"):
        on_cores(int, ["1", "b", "c", "4"])
