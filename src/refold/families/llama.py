"""Llama, and the families that differ from it only in their config."""

from dataclasses import replace

from refold.model.family import Family

LLAMA = Family(
    name="llama",
    architecture="LlamaForCausalLM",
    block="llama",
    names={
        "model.embed_tokens": "embed",
        "model.layers.{layer}.input_layernorm": "attn_norm",
        "model.layers.{layer}.self_attn.q_proj": "q",
        "model.layers.{layer}.self_attn.k_proj": "k",
        "model.layers.{layer}.self_attn.v_proj": "v",
        "model.layers.{layer}.self_attn.o_proj": "o",
        "model.layers.{layer}.post_attention_layernorm": "mlp_norm",
        "model.layers.{layer}.mlp.gate_proj": "gate",
        "model.layers.{layer}.mlp.up_proj": "up",
        "model.layers.{layer}.mlp.down_proj": "down",
        "model.norm": "final_norm",
        "lm_head": "head",
    },
    defaults={
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
    },
    biases={"q k v o": "attention_bias", "gate up down": "mlp_bias"},
    aliases={"max_sequence_length": "max_position_embeddings"},
)

MISTRAL = replace(
    LLAMA,
    name="mistral",
    architecture="MistralForCausalLM",
    defaults={
        **LLAMA.defaults,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    },
    biases={},
)

BAICHUAN_ALIBI = replace(
    LLAMA,
    name="baichuan-alibi",
    architecture="BaichuanForCausalLM",
    block="llama-alibi",
    biases={},
    unloadable="Baichuan-13B has ALiBi instead of rotary positions, so it is not a Llama",
)

FAMILIES = [LLAMA, MISTRAL, BAICHUAN_ALIBI]
