"""Quantizing straight to a codebook folder."""

from collections import Counter

import numpy as np
import pytest

import refold
from refold.tensors.codecs.ggml import types
from refold.write import plan
from tests.layouts.codebook.test_precision import decoded
from tests.support import libggml, llama_cpp

TYPES = {"gate": "IQ3_S", "up": "IQ4_XS", "down": "IQ3_XXS"}


@pytest.mark.parametrize("tile_bytes", [plan.TILE_BYTES, 100_000])
def test_each_block_is_encoded_once(
    tile_bytes, teacher, teacher_gguf, precision, tmp_path, monkeypatch
):
    calls, encode_blocks = [], types.encode_blocks

    def counted(name, values, *importance):
        calls.append(Counter({name: values.size}))
        return encode_blocks(name, values, *importance)

    monkeypatch.setattr(types, "encode_blocks", counted)
    monkeypatch.setattr(plan, "TILE_BYTES", tile_bytes)
    rules = (f'{{name: "blk.1.ffn_{part}_exps.*", type: {kind}}}' for part, kind in TYPES.items())
    refold.convert(teacher, tmp_path / "student", to="codebook", precision=precision(*rules))
    assert sum(calls, Counter()) == dict.fromkeys(TYPES.values(), 12 * 256 * 512)

    refold.convert(tmp_path / "student", tmp_path / "student.gguf")
    written = llama_cpp.tensors(tmp_path / "student.gguf")
    for part, kind in TYPES.items():
        name = f"blk.1.ffn_{part}_exps.weight"
        values = decoded(teacher_gguf, name)[1]
        rows = values.reshape(-1, values.shape[-1])
        blocks = np.frombuffer(written[name][2], np.uint8).reshape(len(rows), -1)
        assert np.array_equal(blocks[::37], libggml.quantize(kind, rows[::37]))
