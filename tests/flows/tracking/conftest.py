import pytest

from support.prefect_service import PASSWORD, environment, serving


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    """One `gatewright serve` for all these tests, because a Prefect server is slow to start."""
    folder = tmp_path_factory.mktemp("serve")
    env = environment(tmp_path_factory.mktemp("prefect"), PREFECT_API_AUTH_STRING=PASSWORD)
    with serving(folder, env, "--port", "0") as started:
        yield started
