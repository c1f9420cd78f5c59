import os

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support", "tests.families.checks", "tests.tokenizers.suite")

from tests.support import oracles  # noqa: E402

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run in parallel already
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def smollm():
    """The folder of a real, small Llama."""
    return oracles.hub_model(oracles.SMOLLM)


@pytest.fixture(scope="session")
def real():
    """The folder of real configs, indexes and small checkpoints."""
    return oracles.file(oracles.REAL)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny("qwen3", dtype="float32", hidden_size=256)`: a model's folder, to read only."""
    from tests.support import models

    made = {}

    def folder(family, **options):
        key = repr((family, sorted(options.items())))
        if key not in made:
            made[key] = models.save_tiny(tmp_path_factory.mktemp(family), family, **options)
        return made[key]

    return folder
