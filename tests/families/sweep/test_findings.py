"""One case of each kind of fault that the full sweep has found, since CI runs only a sample."""

import pytest

from tests.families.sweep import judges

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
BY_KIND = {
    "full_attention": YARN | {"rope_theta": 1e4, "attention_factor": 1.5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e2},
}
HALF_WHERE_FULL = {
    "full_attention": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e2, "partial_rotary_factor": 1.0},
}
LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}
ODD = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.85}
CASES = [
    ("afmoe", "mlx-lm", {"route_norm": False}, "ignored"),
    ("minicpm3", "mlx-lm", {"tie_word_embeddings": True, "dim_model_base": 64}, "followed"),
    ("laguna", "mlx-lm", {"rope_parameters": HALF_WHERE_FULL}, "followed"),
    ("granitemoe", "mlx-lm", {"attention_multiplier": None}, "followed"),
    ("qwen2_moe", "mlx-lm", {"rope_parameters": LINEAR | {"rope_type": "dynamic"}}, "mended"),
    ("llama", "mlx-lm", {"is_causal": False}, "refused"),
    ("mamba", "mlx-lm", {"is_causal": False}, "ignored"),
    ("gemma", "llama.cpp", {"use_bidirectional_attention": True}, "followed"),
    ("gemma3_text", "llama.cpp", {"rope_parameters": BY_KIND}, "refused"),
    ("deepseek_v3", "llama.cpp", {"rope_parameters": LINEAR}, "refused"),
    ("deepseek_v3", "llama.cpp", {"rms_norm_eps": 0.05}, "refused"),
    ("gpt_neox", "llama.cpp", {"rope_parameters": ODD}, "refused"),
    ("gpt_neox", "llama.cpp", {"head_dim": 16}, "refused"),
]


@pytest.mark.parametrize(("name", "engine", "change", "expected"), CASES)
def test_a_finding(name, engine, change, expected, tmp_path):
    assert judges.outcome(name, engine, "", change, tmp_path) == expected
