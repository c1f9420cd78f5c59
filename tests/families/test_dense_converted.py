"""refold reads the GGUFs that llama.cpp's converter writes of the dense families."""

import json
from unittest import mock

import pytest

import refold
from tests.families import tiny
from tests.families.settings.dense import CONFIGS, LLAMA_3
from tests.support import llama_cpp, models
from tests.support.models import torch

PLAIN = {"rope_parameters": None}
# The converter drops or assumes some facts, so these models have the ones that releases have.
CHANGES = {
    "olmo3": {"rope_parameters": None, "num_hidden_layers": 4, "layer_types": None},
    "cohere2": {"num_hidden_layers": 4, "layer_types": None},
    "exaone4": {"rope_parameters": LLAMA_3 | {"original_max_position_embeddings": 8192}},
    "gpt_neox": PLAIN,
    "glm": PLAIN | {"rms_norm_eps": 1e-5},
    "gemma4_text": {"vocab_size": 496, "vocab_size_per_layer_input": 496},  # the tokenizer has more
    "hunyuan_v1_dense": {
        "max_position_embeddings": 32768,
        "rope_parameters": {"rope_type": "dynamic", "factor": 1.0, "alpha": 1000.0},
    },
    "stablelm": {"qk_layernorm": False},  # it stops at the norms of each head
    "falcon": PLAIN | {"ffn_hidden_size": 1024},
    "gpt_bigcode": {"n_inner": None},
    "gpt2": {"n_inner": None, "n_ctx": 384},
    "mpt": {"layer_norm_epsilon": 1e-5},
}
# It also reads only the keys that releases have.
RELEASED_KEYS = {
    "gemma4_text": {
        "architectures": ["Gemma4ForConditionalGeneration"],
        "global_head_dim": 32,
        "num_global_key_value_heads": 2,
    },
    "ministral3": {"architectures": ["Mistral3ForConditionalGeneration"]},
    "mpt": {"architectures": ["MPTForCausalLM"]},
    "olmo3": {"rope_theta": 500000.0},
    "cohere2": {"rotary_pct": 1.0},
    "gpt_neox": {"rotary_pct": 0.25},
    "stablelm": {"partial_rotary_factor": 0.25},
    "nemotron": {"partial_rotary_factor": 0.5},
}
# The converter takes the BitNets of another class.
NAMES = sorted({*CONFIGS, "gpt_bigcode", "gpt2"} - {"bitnet"})


def converted(folder, path, keys):
    """Its tokenizer is left out, since several classes know only their own."""
    config, module = models.config_of(folder), llama_cpp.script("convert_hf_to_gguf")
    (folder / "config.json").write_text(json.dumps(config | keys))
    converter = module.ModelBase.from_model_architecture((config | keys)["architectures"][0])
    with mock.patch.object(converter, "set_vocab", lambda _: None):
        llama_cpp.convert(folder, path, "f32", pre="llama-bpe", raw_config=True)
    (folder / "config.json").write_text(json.dumps(config))
    return path


@pytest.mark.parametrize("name", NAMES)
def test_it_becomes_the_model_that_it_was_made_of(tmp_path, name):
    folder = tiny.save(name, tmp_path / "hf", **CHANGES.get(name, {}))
    theirs = converted(folder, tmp_path / "theirs.gguf", RELEASED_KEYS.get(name, {}))
    assert refold.convert(theirs, tmp_path / "back").family == name
    back, original = (tiny.load(name, f) for f in (tmp_path / "back", folder))
    torch.testing.assert_close(back.state_dict(), original.state_dict(), rtol=0, atol=1e-7)
    torch.testing.assert_close(models.logits(back), models.logits(original), rtol=0, atol=1e-4)
