"""The conformance test fails for a wrong table, and a forgotten fact is a refusal."""

from dataclasses import replace

import pytest

import refold
from refold.families import llama, mistral
from refold.model.rows import as_row
from refold.spellings.gguf.architectures import architectures_of
from tests.families import checks, tiny
from tests.manual import family_index
from tests.support import models

SWAPS = [
    ("llama", "gate", "up"),
    ("llama", "attn_norm", "mlp_norm"),
    ("gemma3_text", "q_norm", "k_norm"),
    ("gpt2", "k", "v"),
    ("deepseek_v3", "shared_gate", "shared_up"),
    ("deepseek_v3", "expert_gate", "expert_up"),
    ("qwen3_5_text", "lin_alpha", "lin_beta"),
    ("qwen3_5_text", "conv_q", "conv_k"),
]


@pytest.mark.parametrize(("name", "one", "other"), SWAPS)
def test_two_swapped_roles_of_one_shape_fail(monkeypatch, tmp_path, name, one, other):
    architecture, swap = architectures_of(tiny.FAMILIES[name])[0], {one: other, other: one}
    rows = {template: as_row(row) for template, row in architecture.table.items()}
    wrong = {
        t: replace(row, roles=tuple(swap.get(r, r) for r in row.roles)) for t, row in rows.items()
    }
    monkeypatch.setitem(architecture.__dict__, "table", wrong)
    folder = tiny.save(name, tmp_path / "hf")
    assert checks.llama_cpp_error(name, folder, tmp_path / "wrong.gguf") > 2 * checks.BOUND


@pytest.mark.parametrize("layout", ["meta", "gguf", "mlc", "megatron", "rtp-llm", "yi"])
def test_a_family_copied_from_llama_cannot_lose_its_own_facts(monkeypatch, tmp_path, layout):
    """Even when the spellings were copied with the rest."""
    copied = replace(llama.LLAMA, name="mistral", defaults={**llama.LLAMA.defaults, "gain": 1.0})
    monkeypatch.setattr(mistral, "FAMILIES", [copied])
    original = tiny.save("llama", tmp_path / "llama")
    config = models.config_of(original) | {"model_type": "mistral", "gain": 2.0}
    source = models.save(tmp_path / "copied", models.tensors(original), config)
    with pytest.raises(refold.RefoldError, match=r"gain is 2|cannot hold"):
        refold.convert(source, tmp_path / "out", to=layout)
    assert {"key": "gain", "a": 2.0, "b": None} in refold.diff(source, original).config


def test_the_index_lists_every_family_file():
    assert family_index.PAGE.read_text() == family_index.page(), "run scripts/generate"
