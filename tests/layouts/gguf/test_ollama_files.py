"""GGUFs that Ollama's own converter wrote come back as the models that it was given."""

import json
from dataclasses import replace

import pytest

import refold
from tests.families import checks, tiny, wrapped
from tests.layouts.gguf import home_made
from tests.support import gpt_oss, llama_cpp, models
from tests.support.ollama import serving

WRAPPED = tiny.listed("WRAPPED")
_ROPE = {"rope_type": "default", "rope_theta": 3000.0}
_LINEAR = {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}
# Ollama takes the heads of a multimodal Gemma 3 from its depth, and its rope from the releases.
_GEMMA3 = {"num_hidden_layers": 34, "num_key_value_heads": 4, "max_position_embeddings": 131072}
_GEMMA3 |= {
    "rope_parameters": {"full_attention": _LINEAR, "sliding_attention": _ROPE | {"rope_theta": 1e4}}
}
_QWEN3_VL = {"head_dim": 128, "rope_parameters": _ROPE | {"mrope_section": [24, 20, 20]}}


def alone(name, **changes):
    return lambda folder: tiny.save(name, folder, **changes)


def whole(name, **changes):
    return replace(WRAPPED[name], text_changes=WRAPPED[name].text_changes | changes).save


def save_gpt_oss(folder):
    home_made.save_bpe(gpt_oss.save_mxfp4(folder, vocab_size=600))
    return folder


def flatten(config):
    flat = config.pop("text_config") | config
    return flat | {"rope_scaling": flat["rope_scaling"] | {"type": "mrope"}}


def in_text(**keys):
    return lambda config: config | {"text_config": config["text_config"] | keys}


def with_keys(**keys):
    return lambda config: config | keys


def name_gemma4s_keys(config):
    [full, *_] = config["text_config"]["per_layer_config"].values()
    keys = {"global_head_dim": full["head_dim"]}
    return in_text(**keys, num_global_key_value_heads=full.get("num_key_value_heads"))(config)


# How to save each, and what the config of its release has besides.
CASES = {
    "llama": (alone("llama"), dict),
    "cohere": (alone("cohere"), dict),
    "lfm2_moe": (alone("lfm2_moe"), dict),
    "olmo3": (alone("olmo3"), dict),
    "ministral3": (alone("ministral3"), dict),
    "glm4_moe_lite": (
        alone("glm4_moe_lite", n_group=1, topk_group=1),
        with_keys(first_k_dense_replace=2),
    ),
    "gpt_oss": (
        save_gpt_oss,
        lambda c: (
            c | {"experts_per_token": c["num_experts_per_tok"], "initial_context_length": 4096}
        ),
    ),
    "gemma3": (whole("gemma3", **_GEMMA3), dict),
    "gemma4": (whole("gemma4"), name_gemma4s_keys),
    "mistral3": (whole("mistral3"), dict),
    "qwen2_5_vl": (whole("qwen2_5_vl"), flatten),
    "qwen3_vl": (whole("qwen3_vl", **_QWEN3_VL), dict),
    "qwen3_5": (whole("qwen3_5"), dict),
    "qwen3_5_moe": (whole("qwen3_5_moe"), dict),
}
IN_CI = ("llama", "olmo3", "mistral3", "qwen3_5")


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("ollama")) as ollama:
        yield ollama


@pytest.mark.parametrize(
    "name", [n if n in IN_CI else pytest.param(n, marks=pytest.mark.slow) for n in CASES]
)
def test_it_comes_back_and_a_copy_changes_nothing(name, ollama, tmp_path):
    save, as_released = CASES[name]
    original, folder = save(tmp_path / "saved"), tmp_path / "hf"
    refold.convert(original, tmp_path / "flat", dtype="bf16")  # with the keys of transformers 4
    config = as_released(models.config_of(tmp_path / "flat"))
    refold.convert(original, folder)
    if name == "gemma3":
        WRAPPED[name].converter(folder)
    (folder / "config.json").write_text(json.dumps(config))
    path = ollama.convert(folder)

    refold.convert(path, tmp_path / "back", to="hf", accept=["tokenizer"])
    assert refold.diff(original, path).mismatches == []
    ids = list(range(3, 300, 23))
    expected = models.logits(wrapped.load(original), [ids])[0]
    back = wrapped.load(tmp_path / "back")
    assert tiny.error(models.logits(back, [ids])[0], expected) < 1e-3
    if name in WRAPPED:
        seen = (WRAPPED[name].embeddings(m, original) for m in (back, wrapped.load(original)))
        assert tiny.error(*seen) < 1e-3

    refold.convert(path, tmp_path / "copy.gguf", verify=True)
    assert llama_cpp.metadata(tmp_path / "copy.gguf") == llama_cpp.metadata(path)
    llama_cpp.assert_same_tensors(tmp_path / "copy.gguf", path)

    refold.convert(path, tmp_path / "text.gguf", text_only=True, dtype="f32", verify=True)
    ids, actual = llama_cpp.logits(tmp_path / "text.gguf", tiny.PROMPT)
    assert tiny.error(actual, models.logits(back, [ids])[0]) < checks.BOUND
