import sys

import pytest

from tests.support import oracles


@pytest.fixture(scope="module")
def sbert():
    """sentence-transformers. It lies apart, since what it needs would slow transformers' import."""
    path = str(oracles.file(oracles.ROOT / ".oracles" / "sentence-transformers"))
    sys.path.append(path)
    yield oracles.module("sentence_transformers")
    sys.path.remove(path)
