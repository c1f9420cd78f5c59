import pytest

from tests.vllm_judge import engine


@pytest.fixture(scope="session")
def vllm():
    with engine.started() as judge:
        yield judge
