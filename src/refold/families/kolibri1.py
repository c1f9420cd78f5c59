"""Aleph Alpha's Kolibri 1: four norms, and rotary positions only in the sliding layers.

Its router adds the selection bias to the logits, where DeepSeek's adds it to their sigmoids.
"""

from refold.families.exaone4 import POSITIONS
from refold.spellings import Family, Spelling, bool_key, computed, gguf, hf, int_key, parts

KOLIBRI1 = Family(
    name="kolibri1",
    architecture="Kolibri1ForCausalLM",
    releases=("Kolibri 1",),
    tower=parts.decoder(
        parts.ATTN_NORM,
        parts.attention(qk_norm="shared", positions=POSITIONS),
        parts.ATTN_OUT_NORM,
        parts.MLP_NORM,
        parts.experts(selection_bias=True, scoring_func="sigmoid after selection"),
        parts.shared_expert("shared_expert_intermediate_size"),
        parts.MLP_OUT_NORM,
    ),
    defaults={
        "vocab_size": 128000,
        "hidden_size": 2560,
        "num_hidden_layers": 50,
        "num_attention_heads": 48,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "hidden_act": "silu",
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-06,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "sliding_window": 513,
        "layer_types": None,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "num_local_experts": 384,
        "num_experts_per_tok": 6,
        "norm_topk_prob": False,
    },
    renamed={"num_local_experts": "num_local_experts", "num_experts": "num_local_experts"},
    derive=lambda facts: {"layer_types": parts.full_every(5, facts)},
    hf=Spelling(
        engine="models/kolibri1",
        rows=hf.DECODER
        | hf.ROUTER
        | hf.SHARED_EXPERTS
        | {
            "model.layers.{layer}.post_attn_norm": "attn_out_norm",
            "model.layers.{layer}.moe.router.expert_bias{|}": "selection_bias",
            "model.layers.{layer}.post_ffn_norm": "mlp_out_norm",
        },
        forms=hf.EXPERT_FORMS,
        older=(
            {
                "model.layers.{layer}.post_self_attn_layernorm": "attn_out_norm",
                "model.layers.{layer}.mlp.gate.e_score_correction_bias{|}": "selection_bias",
                "model.layers.{layer}.post_mlp_layernorm": "mlp_out_norm",
            },
        ),
        state_dict="older",
    ),
    gguf=Spelling(
        engine="src/models/kolibri1.cpp",
        rows=gguf.DECODER | gguf.EXPERTS,
        keys={
            **gguf.EXPERT_SIZES,
            **gguf.NO_MLP,
            "expert_gating_func": computed(gguf.SIGMOID),
            "expert_weights_norm": bool_key("norm_topk_prob"),
            "expert_shared_count": computed(1),
            "expert_shared_feed_forward_length": int_key(
                "shared_expert_intermediate_size", required=True
            ),
            "attention.sliding_window": gguf.WINDOW,
            "attention.sliding_window_pattern": gguf.SLIDING_LAYERS,
        },
        assumes=gguf.A_SLIDING_LAYER,
        head="stored",
    ),
)

FAMILIES = [KOLIBRI1]
