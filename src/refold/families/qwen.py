"""Qwen2 (biases on q, k and v), Qwen3 (norms on q and k) and Qwen3-MoE."""

from dataclasses import replace

from refold.families.llama import LLAMA
from refold.families.mixtral import FUSED_EXPERTS
from refold.model.config import Config
from refold.model.facts import FULL, SLIDING


def _windows(facts: Config) -> Config:
    window = facts["sliding_window"] if facts["use_sliding_window"] else None
    first = facts.get("max_window_layers") or 0
    kinds = [SLIDING if window and i >= first else FULL for i in range(facts["num_hidden_layers"])]
    return {"sliding_window": window, "layer_types": facts["layer_types"] or kinds}


_DEFAULTS = {
    **LLAMA.defaults,
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
}

QWEN2 = replace(
    LLAMA,
    name="qwen2",
    architecture="Qwen2ForCausalLM",
    defaults={**_DEFAULTS, "max_window_layers": 28, "layer_types": None},
    biases={"q k v": True},
    derive=_windows,
)

QWEN3 = replace(
    QWEN2,
    name="qwen3",
    architecture="Qwen3ForCausalLM",
    names={
        **LLAMA.names,
        "model.layers.{layer}.self_attn.q_norm": "q_norm",
        "model.layers.{layer}.self_attn.k_norm": "k_norm",
    },
    defaults={**QWEN2.defaults, "head_dim": 128},
    biases={"q k v o": "attention_bias"},
)

QWEN3_MOE = replace(
    QWEN3,
    name="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    block="qwen3-moe",
    expert_forms={
        "split": {
            "model.layers.{layer}.mlp.gate": "router",
            "model.layers.{layer}.mlp.experts.{expert}.gate_proj": "expert_gate",
            "model.layers.{layer}.mlp.experts.{expert}.up_proj": "expert_up",
            "model.layers.{layer}.mlp.experts.{expert}.down_proj": "expert_down",
        },
        "fused": FUSED_EXPERTS,
    },
    defaults={
        **_DEFAULTS,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "moe_intermediate_size": 768,
        "num_local_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    },
    aliases={"num_experts": "num_local_experts"},
    derive=lambda facts: _windows(facts | {"max_window_layers": 0}),
    maths=("norm_topk_prob",),
)

FAMILIES = [QWEN2, QWEN3, QWEN3_MOE]
