"""Real releases at a small size, in the newer llama.cpp and in mlx-lm.

Each has every key of its real config and the names of its real index, with the MTP layers and
the buffers that transformers would not save. Only sizes are changed, and no head's.
"""

import copy
import re

import pytest

import refold
from refold.catalog.wrappers import is_wrapper
from tests.families import checks, tiny
from tests.families.newer import library
from tests.families.releases import real
from tests.families.releases.test_plans import CANNOT_HOLD
from tests.layouts.mlx import engine as mlx
from tests.support import models, oracles
from tests.support.models import torch, transformers

pytestmark = pytest.mark.slow

RELEASES = """
deepseek-v2-lite deepseek-v3-fp8 deepseek-v3.2 falcon-180b-chat gemma-2b gemma-3-27b-medgemma
gemma-4-26b-a4b gemma-4-e2b glm-5 gpt-oss-20b granite-3.1-1b-a400m granite-3.3-8b
granite-4-8b-dense-hybrid lfm2-1.2b llama-2-7b-chat llama-3.1-8b-bnb-int8 llama-4-scout
minimax-m2 mistral-devstral-small mixtral-8x7b-dolphin nemotron-3-nano-30b phi-2 phi-3-mini-merge
qwen2-vl-7b-ain qwen2.5-14b-cogito qwen2.5-vl-7b qwen3-1.7b qwen3-30b-a3b qwen3-next-80b
qwen3-vl-30b-a3b qwen3-vl-8b-retina qwen3.5-0.8b qwen3.5-35b-a3b smollm3-3b
deepseek-v4-flash gemma-4-31b-nvfp4 mimo-v2-flash mistral-small-4-mlx
""".split()  # noqa: SIM905
IDS = [(37 * i * i + 11 * i + 5) % 500 for i in range(24)]
LAYERS, HEADS = 6, 4
AT_MOST = {
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 16),
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), 600),
    **dict.fromkeys(("intermediate_size", "block_ff_dim", "ffn_hidden_size"), 160),
    **dict.fromkeys(("shared_expert_intermediate_size", "shared_intermediate_size"), 128),
    **dict.fromkeys(("moe_shared_expert_intermediate_size", "intermediate_size_mlp"), 128),
    **dict.fromkeys(("num_key_value_heads", "num_kv_heads", "linear_num_key_heads"), 2),
    "num_global_key_value_heads": 1,
    "linear_num_value_heads": 4,
    "moe_intermediate_size": 96,
    "q_lora_rank": 192,
    "o_groups": 2,
    "mamba_num_heads": 16,
}
# What the rules of `shrunk` do not settle.
CHANGES = {
    "granite-4-8b-dense-hybrid": {"mamba_n_heads": 16},
    "gemma-4-e2b": {"num_kv_shared_layers": 1},
    "lfm2-1.2b": {"full_attn_idxs": [2, 5], "block_dim": 256, "conv_dim": 256},
}


def shrunk(config):
    """Return a language model's config with few layers, heads, experts and tokens."""
    layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
    small = {key: min(config[key], most) for key, most in AT_MOST.items() if config.get(key)}
    for key, value in config.items():
        if isinstance(value, list | str) and len(value) == layers:
            small[key] = value[:LAYERS]
    if config.get("num_key_value_heads") == heads:
        small["num_key_value_heads"] = HEADS
    width = config["hidden_size"] * HEADS // heads // 32 * 32
    sizes = {"num_hidden_layers": LAYERS, "num_attention_heads": HEADS, "hidden_size": width}
    return with_few_tokens(config) | small | sizes


def with_few_tokens(config):
    ids = [key for key, value in config.items() if re.search("token_i", key) and value]
    return config | {key: 599 - number for number, key in enumerate(ids)}


def small_config(name):
    config = with_few_tokens(real.released(name)[0])
    config.pop("quantization_config", None)
    nested = "text_config" in config
    text = shrunk(config["text_config"] if nested else config) | CHANGES.get(name, {})
    config = config | {"text_config": text} if nested else text
    for key in ("vision_config", "audio_config"):
        if tower := config.get(key):
            depths = {depth: 1 for depth in ("depth", "num_hidden_layers") if depth in tower}
            config[key] = tower | depths
    return config


def patterns(names):
    return {re.sub(r"\.\d+\.", ".N.", name) for name in names}


def save(name, folder):
    """Save a small release, and return transformers' logits for it."""
    config, names = small_config(name), real.released(name)[1]
    kind, architecture = real.stock_class(config)
    stated = copy.deepcopy(config)
    del stated["model_type"]
    torch.manual_seed(0)
    model = getattr(transformers, architecture)(transformers.AutoConfig.for_model(kind, **stated))
    tiny.randomized(model).save_pretrained(folder)
    tensors = real.as_indexed(models.tensors(folder), names)
    extra = real.mtp_shapes(config, names, tensors)
    extra |= {n: (8,) for n in names or () if re.search(r"layers\.[0-5]\..*inv_freq", n)}
    tensors |= {name: torch.full(shape, 0.01).bfloat16() for name, shape in extra.items()}
    if "lm_head.weight" in (names or ()) and "lm_head.weight" not in tensors:
        tensors["lm_head.weight"] = model.get_input_embeddings().weight.detach().clone()
    if names and "quantization_config" not in real.released(name)[0]:
        assert patterns(tensors) == patterns(names)
    as_run = {}
    if kind == "gpt_oss":  # a harmless difference, which can tip a random router
        as_run["rope_parameters"] = model.config.rope_parameters | {"truncate": True}
    loaded = type(model).from_pretrained(folder, dtype=torch.float32, **as_run)
    models.save(folder, tensors, config)
    return config, models.logits(loaded, [IDS])[0]


@pytest.mark.parametrize("name", RELEASES)
def test_each_engine_computes_the_logits_of_transformers(name, tmp_path):
    oracles.file(library.JUDGE)
    config, expected = save(name, tmp_path / "hf")
    options = {"dtype": "f32", "text_only": is_wrapper(config)}
    refold.convert(tmp_path / "hf", tmp_path / "f32.gguf", **options)
    assert tiny.error(library.logits(tmp_path / "f32.gguf", IDS), expected) < checks.BOUND
    if (name, "mlx") not in CANNOT_HOLD:
        refold.convert(tmp_path / "hf", tmp_path / "mlx", to="mlx", **options)
        assert tiny.error(mlx.logits(mlx.load(tmp_path / "mlx"), IDS), expected) < checks.BOUND
