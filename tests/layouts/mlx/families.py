"""Which families mlx-lm judges, why not the others, and the tiny models that it can run."""

import re

from refold.catalog import all_families
from refold.model.spelling import Unsupported
from tests.families import tiny

_ALL = dict(sorted(all_families().items()))
JUDGED = [name for name, family in _ALL.items() if family.spellings("mlx")]
KNOWN_TO_MLX_LM = {n: f.mlx.reason for n, f in _ALL.items() if isinstance(f.mlx, Unsupported)}


def _reason(family):
    kin = family.alone and family.alone.family
    if kin and kin.name in JUDGED:
        return f"its language model is written as {kin.name}"
    return KNOWN_TO_MLX_LM.get(family.name, "mlx-lm has no code for it")


UNJUDGED = {name: _reason(family) for name, family in _ALL.items() if name not in JUDGED}

_EVEN = {"head_dim": 32}
_SLIDING, _FULL = "sliding_attention", "full_attention"
_FACTORS = [1.0 + i / 3 for i in range(8)]
_LONG = {"rope_type": "longrope", "rope_theta": 300.0, "original_max_position_embeddings": 384}
_LONG |= {"short_factor": _FACTORS, "long_factor": _FACTORS}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
_BASE = {"rope_type": "default", "rope_theta": 300.0}
# Where mlx-lm cannot run the tiny model of tests/families. refold mends or refuses that.
CONFIGS = {
    "mixtral": _EVEN,
    "phimoe": _EVEN | {"sliding_window": None},
    "granitemoe": {"intermediate_size": 192},
    **{name: {"layer_norm_epsilon": 1e-5} for name in ("mamba", "falcon_mamba")},
    "cohere2": {"layer_types": [_SLIDING, _FULL], "head_dim": 32},
    "gemma2": {"sliding_window": 384},
    "gemma3n_text": {"num_hidden_layers": 4, "layer_types": [_SLIDING, _FULL] * 2}
    | {"num_kv_shared_layers": 2, "activation_sparsity_pattern": [0.95, 0.95, 0.0, 0.0]},
    "laguna": {"rope_parameters": {_SLIDING: _BASE | {"rope_theta": 40.0}, _FULL: _BASE | _YARN}},
    "glm": {"rope_parameters": _BASE | {"partial_rotary_factor": 1.0}},
    "gpt2": {"n_inner": None},
    "gpt_neox": {"intermediate_size": 1024},
    "gpt_oss": {"rope_parameters": _BASE | _YARN},
    "jamba": {"num_experts_per_tok": 12},
    "granitemoehybrid": {"mamba_n_groups": 1},
    "llama4_text": {"num_experts_per_tok": 1},
    "mamba2": {"n_groups": 1, "layer_norm_epsilon": 1e-5},
    "minicpm3": {"rope_parameters": _LONG, "v_head_dim": 32, "tie_word_embeddings": False},
    "olmo3": {"rope_parameters": {_SLIDING: _BASE, _FULL: _BASE | _YARN}},
}
# mlx-lm converts only the names of these families' releases.
RELEASED_NAMES = {
    "gpt2": lambda name: name.removeprefix("transformer."),
    "kimi_linear": lambda name: re.sub(r"block_sparse_moe(?=\.\w+_proj)", "mlp", name),
    "llama4_text": lambda name: "language_model." + name,
    "minimax_m3_vl_text": lambda name: "language_model." + name,
}
RELEASED_FUSED, RELEASED_SPLIT = ("qwen3_5_moe_text",), ("minimax_m3_vl_text",)
# mlx-lm needs GPT-OSS in MXFP4, as test_moving.py gives it, and weights that Gemma 3n never runs.
NOT_AS_SAVED = ("gpt_oss", "gemma3n_text")


# mlx-lm has the exact GELU where transformers has the approximate one, or the reverse.
OTHER_GELU = ("gemma", "gpt_bigcode", "gpt_neox", "starcoder2")


CONFIGS |= tiny.listed("MLX")
