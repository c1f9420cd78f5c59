"""Each key of each family's config is changed in turn.

Where transformers' results move, the job is refused or the engine follows them. Where they do not,
neither do the engine's.
"""

import random
from collections import Counter

import pytest

from tests.families import tiny
from tests.families.newer import library
from tests.families.sweep import changes, judges
from tests.support import oracles

RIGHT = ("invalid", "refused", "mended", "followed", "ignored")


def pairs(*engines):
    return [(n, e) for n in tiny.FAMILIES for e in engines if judges.ENGINES[e].judges(n)]


def sweep(name, engine, work, choose=list):
    """Return the outcome of each change that `choose` takes, having checked that all are right."""
    judge = judges.ENGINES[engine]
    every = changes.for_family(name, judge.base(name), judge.layout)
    found = {
        label: judges.outcome(name, engine, label, change, work)
        for label, change in choose(list(every.items()))
    }
    wrong = [f"{label}: {result}" for label, result in found.items() if result not in RIGHT]
    assert not wrong, "\n".join(wrong)
    return found


@pytest.mark.parametrize(
    ("name", "engine"), random.Random(0).sample(pairs("llama.cpp", "mlx-lm"), 12)
)
def test_a_sample(name, engine, tmp_path):
    found = sweep(name, engine, tmp_path, lambda every: random.Random(name).sample(every, 4))
    assert set(found.values()) != {"invalid"}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "engine"), pairs("newer-llama.cpp", "mlx-lm"))
def test_every_key(name, engine, tmp_path, record_property):
    oracles.file(library.JUDGE)
    counts = Counter(sweep(name, engine, tmp_path).values())
    record_property("outcomes", dict(counts))
    assert counts["followed"] + counts["mended"] >= 4


def test_a_difference_that_refold_overlooks_is_found(monkeypatch, tmp_path):
    monkeypatch.setattr("refold.layouts.common.reconcile.find_unmended", lambda *_: [])
    change = {"hidden_act": "relu"}
    assert "off by" in judges.outcome("llama", "llama.cpp", "relu", change, tmp_path)
