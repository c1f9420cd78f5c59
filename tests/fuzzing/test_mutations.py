"""Seeded damage to each parser's input and to each config. Only RefoldError may come of it."""

import copy
import json
import random

import pytest

from tests.fuzzing import samples
from tests.fuzzing.exercise import FILLER, PARSERS, Sample

CONFIGS = [
    ("safetensors", "config.json"),
    ("gpt_oss", "config.json"),
    ("phi", "config.json"),
    ("gpt-oss", "config.json"),
    ("index", "model.safetensors.index.json"),
    ("meta", "params.json"),
    ("mistral", "params.json"),
    ("internlm2", "config.json"),
    ("mixformer", "config.json"),
    ("mlc", "mlc-chat-config.json"),
    ("mlc", "tensor-cache.json"),
    ("rtp-llm", "config.json"),
    ("rtp-llm", "model.safetensors.index.json"),
    ("codebook", "codebook.json"),
    ("peft", "adapter_config.json"),
]
ODD_VALUES = [None, True, -1, 0, 10**30, 0.5, float("nan"), "text", [], [[1]], {"a": 1}]
ODD_BYTES = [b"\x00", b"\xff", b"\x7f", b"\xff" * 8, b"\x00" * 7 + b"\x40", b"9" * 12, b"-", b"../"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return samples.build(tmp_path_factory.mktemp("samples"))


def mutated(data, places, chance):
    at = chance.choice(places)
    match chance.randrange(5):
        case 0:
            return data[:at]
        case 1:
            return data[:at] + data[at + chance.randint(1, 8) :]
        case 2:
            patch = bytes([data[at] ^ 1 << chance.randrange(8)])
        case 3:
            patch = data[chance.choice(places) :][: chance.randint(1, 8)]
        case _:
            patch = chance.choice(ODD_BYTES)
    return data[:at] + patch + data[at + len(patch) :]


@pytest.mark.parametrize("parser", PARSERS)
def test_damaged_bytes(root, parser):
    sample, chance = Sample(root / parser, PARSERS[parser]), random.Random(0)
    assert sample.read(sample.original)
    data = sample.original
    places = [
        at for at in range(len(data)) if data[at] != FILLER and any(data[max(0, at - 7) : at + 1])
    ]
    accepted = [
        sample.read(mutated(data, places, chance))
        for _ in range(300 if len(data) < 10_000 and parser not in samples.TEXTS else 100)
    ]
    assert not all(accepted) or parser == "card"  # a damaged card only warns


def paths(value, path=()):
    """Of a long list or table, the first few entries stand for the rest."""
    if isinstance(value, dict | list):
        keys = list(value) if isinstance(value, dict) else range(min(len(value), 1))
        for key in keys[: 2 if any("." in str(key) for key in keys) else None]:
            yield (*path, key)
            yield from paths(value[key], (*path, key))


@pytest.mark.parametrize(("name", "file"), CONFIGS)
def test_any_value_of_a_config_may_be_anything(root, name, file):
    sample, accepted = Sample(root / name, file), []
    assert sample.read(sample.original)
    original = json.loads(sample.original)
    for *parents, last in paths(original):
        for value in ODD_VALUES:
            holder = document = copy.deepcopy(original)
            for key in parents:
                holder = holder[key]
            holder[last] = value
            accepted.append(sample.read(json.dumps(document).encode()))
    assert not all(accepted)
