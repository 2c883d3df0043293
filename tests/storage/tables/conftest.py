import pytest

from support.tables import Bench


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)
