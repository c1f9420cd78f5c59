"""Tiny models of the types whose results in MLC's own code are in cases.json."""

import zlib
from pathlib import Path

import numpy as np

from tests.families import tiny
from tests.support import models
from tests.support.models import torch

RECORDED = Path(__file__).with_suffix(".json")


def rope(**fields):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0} | fields}


def gemma_rope(base):
    bases = {"full_attention": base, "sliding_attention": 1e4}
    return {"rope_parameters": {k: rope(rope_theta=v)["rope_parameters"] for k, v in bases.items()}}


_LLAMA_3 = rope(
    rope_type="llama3",
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=32,
)
# Each has its family, and changes to the usual tiny config.
CASES = {
    "qwen3_moe": ("qwen3_moe", rope() | {"attention_bias": True}),
    "a router that MLC quantizes": (
        "qwen3_moe",
        {"num_experts": 260, "moe_intermediate_size": 32, "num_hidden_layers": 1}
        | {"tie_word_embeddings": True, "norm_topk_prob": False},
    ),
    "qwen2_moe": ("qwen2_moe", rope()),
    "mixtral": ("mixtral", _LLAMA_3 | {"tie_word_embeddings": True, "sliding_window": 20}),
    "olmo2": ("olmo2", _LLAMA_3),
    "ministral3": (
        "ministral3",
        rope(llama_4_scaling_beta=0.3, original_max_position_embeddings=20),
    ),
    "gemma3": (
        "gemma3_text",
        gemma_rope(1e4) | {"sliding_window": 20, "query_pre_attn_scalar": 30},
    ),
    "deepseek_v2": ("deepseek_v2", rope() | {"topk_method": "group_limited_greedy"}),
    "deepseek_v3": ("deepseek_v3", rope() | {"attention_bias": True}),
    "qwen3_5": (
        "qwen3_5_text",
        rope(partial_rotary_factor=0.25, mrope_section=[3, 3, 2], mrope_interleaved=True)
        | {"linear_value_head_dim": 24},
    ),
    "llama4": (
        "llama4_text",
        _LLAMA_3 | {"interleave_moe_layer_step": 1, "attention_chunk_size": 20, "floor_scale": 6},
    ),
    "llama4 without scaling": (
        "llama4_text",
        rope() | {"interleave_moe_layer_step": 1, "use_qk_norm": False},
    ),
    "bert": ("bert", {}),
}
FAMILIES = {family for family, _ in CASES.values()}


def save(case, folder, **changes):
    """Save it with values that are the same on every machine, and without a chat template."""
    family, settings = CASES[case]
    tensors = models.tensors(tiny.save(family, folder, **settings | changes))
    for name, tensor in tensors.items():
        steps = np.random.RandomState(zlib.crc32(name.encode())).randint(-100, 100, tensor.shape)
        is_one = "norm" in name.lower() and bool(tensor.float().mean() > 0.5)
        tensors[name] = (torch.from_numpy(steps) / 1024 + is_one).bfloat16()
    config = models.config_of(folder)
    for path in folder.iterdir():
        path.unlink()
    return models.save(folder, tensors, config)
