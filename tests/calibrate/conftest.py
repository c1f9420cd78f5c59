import functools

import pytest

from refold.engines import worker_process
from tests.families import tiny
from tests.support import worker


@pytest.fixture(autouse=True)
def warm_worker(request, monkeypatch):
    if "own_process" not in request.fixturenames:
        monkeypatch.setattr(worker_process, "_starting", worker.in_a_thread)


@pytest.fixture
def own_process():
    """Asking for this leaves the worker in a process of its own."""


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    (path := tmp_path_factory.mktemp("text") / "sample.txt").write_text(worker.prose(), "utf-8")
    return path


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """`model("llama", num_hidden_layers=3)`: a tiny model with a tokenizer, to read only."""

    @functools.cache
    def save(name, **changes):
        return tiny.save(name, tmp_path_factory.mktemp(name), **changes)

    return save


@pytest.fixture
def judged(monkeypatch):
    """The list that gets the held-back ids on which a report's figures are measured."""
    from refold.engines.worker import sequential

    found, measure = [], sequential._agreement

    def recording(network, sources, runs):
        found[:] = [run.ids.cpu() for run in sources]
        return measure(network, sources, runs)

    monkeypatch.setattr(sequential, "_agreement", recording)
    return found
