"""Phi 1 to 2 (a parallel block with biases and partial rotary), and Phi-3 (a fused Llama)."""

from dataclasses import replace

from refold.families.llama import LLAMA
from refold.mapping.table import join, overlay, without
from refold.model.family import Family

_NAMES = overlay(
    without(LLAMA.names, "mlp_norm gate"),
    {
        "model.layers.{layer}.self_attn.dense": "o",
        "model.layers.{layer}.self_attn.q_layernorm": "q_norm",
        "model.layers.{layer}.self_attn.k_layernorm": "k_norm",
        "model.layers.{layer}.mlp.fc1": "up",
        "model.layers.{layer}.mlp.fc2": "down",
        "model.final_layernorm": "final_norm",
    },
)

PHI = Family(
    name="phi",
    architecture="PhiForCausalLM",
    block="phi",
    names=_NAMES,
    older_names=(
        overlay(
            _NAMES, {"model.layers.{layer}.self_attn.query_key_value": join("q k v", per="group")}
        ),
    ),
    optional={"q_norm k_norm": "qk_layernorm"},
    defaults={
        "vocab_size": 51200,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 24,
        "num_attention_heads": 32,
        "hidden_act": "gelu_new",
        "max_position_embeddings": 2048,
        "layer_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "partial_rotary_factor": 0.5,
        "tie_word_embeddings": False,
    },
    biases={"attn_norm q k v q_norm k_norm o up down final_norm head": True},
)

PHI3 = replace(
    LLAMA,
    name="phi3",
    architecture="Phi3ForCausalLM",
    names=overlay(
        LLAMA.names,
        {
            "model.layers.{layer}.self_attn.qkv_proj": join("q k v"),
            "model.layers.{layer}.mlp.gate_up_proj": join("gate up"),
        },
    ),
    defaults={
        **LLAMA.defaults,
        "vocab_size": 32064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 1.0,
        "sliding_window": None,
    },
    biases={},
)

FAMILIES = [PHI, PHI3]
