import pytest

from tests.release.jobs import Outputs


@pytest.fixture(scope="session")
def outputs(tmp_path_factory):
    return Outputs(tmp_path_factory.mktemp("release"))
