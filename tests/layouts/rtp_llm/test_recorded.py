"""Against the tensors that RTP-LLM v0.2.0's own loader made of the same models."""

import hashlib
import json
import re

import pytest

import refold
from tests.support import oracles

RECORDED = oracles.REAL.parent / "recorded" / "rtp-llm"
MODELS = ("gemma", "llama", "llama-kv1", "llama-tied", "mistral", "qwen2", "qwen3")


def described(tensor):
    digest = hashlib.md5(tensor.packed.tobytes()).hexdigest()
    return {"shape": list(tensor.shape), "dtype": tensor.dtype.name, "md5": digest}


@pytest.mark.parametrize("name", MODELS)
def test_each_rank_holds_what_the_loader_made(name):
    source = oracles.file(RECORDED / name)
    recorded = json.loads((source / "expected.json").read_text())["tp"]
    assert recorded.keys() == {"1", "2", "4"}
    for ranks in recorded.values():
        for rank, expected in enumerate(ranks):
            ours = refold.open(source, to="rtp-llm", tp=len(ranks), rank=rank)
            names = {key: re.sub(r"^rank\w+\.(layers|global)\.", "", key) for key in ours}
            assert {names[key]: described(ours[key]) for key in ours} == expected


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_what_its_converter_wrote_is_read(name):
    theirs = oracles.file(RECORDED / f"{name}-converted-tp2")
    assert refold.diff(RECORDED / name, theirs).verdict == "identical"
