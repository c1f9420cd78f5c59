"""Parsing tokenizer.json in batches gives what json gives."""

import json
import tracemalloc

import pytest

from refold import RefoldError
from refold.storage.blob import Blob
from refold.tokenizers.tokenizer_json import TokenizerJson

AWKWARD = ['"', "\\", '\\"', "]", "}", '"merges": [', "vocab", "merges", "🦙", "\n", ","]


def definition(count, joined=False):
    tokens = [*AWKWARD, *(f"t{number}" for number in range(count))]
    merges = [f"{token} x" if joined else [token, "x"] for token in tokens]
    model = {"vocab": {token: number for number, token in enumerate(tokens)}, "merges": merges}
    return {"added_tokens": [{"content": '"vocab": {'}], "model": model, "decoder": None}


@pytest.mark.parametrize("joined", [True, False])
@pytest.mark.parametrize(
    ("style", "encoding"),
    [
        ({"indent": 2, "ensure_ascii": False}, "utf-8"),
        ({"separators": (",", ":"), "sort_keys": True}, "utf-8-sig"),
        ({}, "utf-16"),
    ],
)
def test_any_way_of_saving_reads_alike(joined, style, encoding):
    whole = definition(5000, joined)
    file = TokenizerJson(Blob.holding(json.dumps(whole, **style).encode(encoding)))
    assert {k: v for part in file.batches("vocab") for k, v in part.items()} == whole["model"][
        "vocab"
    ]
    assert list(file.merges()) == definition(5000, joined=True)["model"]["merges"]
    assert file.merge_count == len(whole["model"]["merges"])
    assert file.outline["added_tokens"] == whole["added_tokens"]


def test_a_damaged_file_is_refused():
    data = json.dumps(definition(5000)).encode()
    for damaged in (data[:-9000], data.replace(b'["t3000"', b'["t\\q"')):
        with pytest.raises(RefoldError, match="not valid JSON"):
            list(TokenizerJson(Blob.holding(damaged)).merges())


def test_the_lists_are_never_whole_in_memory():
    blob = Blob.holding(json.dumps(definition(60000), indent=2, ensure_ascii=False).encode())
    tracemalloc.start()
    try:
        assert sum(1 for _ in TokenizerJson(blob).merges()) > 60000
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3 * blob.size  # json.loads takes ten times the size
