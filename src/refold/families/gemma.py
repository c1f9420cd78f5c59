"""Gemma 1, 2 and 3: norms that multiply by 1 + w, a scaled embedding, and GELU."""

from dataclasses import replace

from refold.families.llama import LLAMA
from refold.model.facts import sliding_except_every

_TANH_GELU = "gelu_pytorch_tanh"

GEMMA = replace(
    LLAMA,
    name="gemma",
    architecture="GemmaForCausalLM",
    block="gemma",
    defaults={
        **LLAMA.defaults,
        "vocab_size": 256000,
        "hidden_size": 3072,
        "intermediate_size": 24576,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "head_dim": 256,
        "hidden_act": _TANH_GELU,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
    },
    biases={"q k v o": "attention_bias"},
    # The released configs say `gelu` and mean the approximation.
    derive=lambda facts: {"hidden_act": _TANH_GELU} if facts["hidden_act"] == "gelu" else {},
    norm_offset=1.0,
)

GEMMA2 = replace(
    GEMMA,
    name="gemma2",
    architecture="Gemma2ForCausalLM",
    block="gemma2",
    names={
        **LLAMA.names,
        "model.layers.{layer}.post_attention_layernorm": "attn_out_norm",
        "model.layers.{layer}.pre_feedforward_layernorm": "mlp_norm",
        "model.layers.{layer}.post_feedforward_layernorm": "mlp_out_norm",
    },
    defaults={
        **GEMMA.defaults,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "hidden_activation": _TANH_GELU,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "layer_types": None,
        "final_logit_softcapping": 30.0,
        "attn_logit_softcapping": 50.0,
    },
    derive=lambda facts: {
        "hidden_act": facts["hidden_activation"],
        "layer_types": sliding_except_every(facts.get("sliding_window_pattern") or 2, facts),
    },
    maths=("query_pre_attn_scalar", "final_logit_softcapping", "attn_logit_softcapping"),
)

GEMMA3 = replace(
    GEMMA2,
    name="gemma3_text",
    architecture="Gemma3ForCausalLM",
    block="gemma3",
    names={
        **GEMMA2.names,
        "model.layers.{layer}.self_attn.q_norm": "q_norm",
        "model.layers.{layer}.self_attn.k_norm": "k_norm",
    },
    defaults={
        **GEMMA2.defaults,
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "rope_local_base_freq": 10000.0,
        "sliding_window_pattern": 6,
        "final_logit_softcapping": None,
        "attn_logit_softcapping": None,
        "use_bidirectional_attention": False,
    },
    maths=(*GEMMA2.maths, "rope_local_base_freq", "use_bidirectional_attention"),
)

FAMILIES = [GEMMA, GEMMA2, GEMMA3]
