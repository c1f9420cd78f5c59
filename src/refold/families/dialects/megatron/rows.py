"""The tensors of megatron-core's `GPTModel`, part by part.

These tables have a module of its own for each norm and for each expert. Layers and experts are
numbered over the whole model, and tensors are whole. `names` has the other spellings.
"""

from collections.abc import Mapping

from refold.model.mapping.table import Rows, Table, join, shaped, under

LAYER, PREDICTION_LAYER = "decoder.layers.{layer}.", "mtp.layers.{prediction}.transformer_layer."

ENDS: Table = {
    "embedding.word_embeddings": "embed",
    "decoder.final_layernorm": "final_norm",
    "output_layer": "head",
    "mtp.layers.{prediction}.enorm": "next_embed_norm",
    "mtp.layers.{prediction}.hnorm": "next_hidden_norm",
    "mtp.layers.{prediction}.eh_proj": "next_join",
    "mtp.layers.{prediction}.final_layernorm": "next_final_norm",
}
# The rest lie in a layer.
USUAL: Table = {
    "input_layernorm": "attn_norm",
    "self_attention.linear_qkv": join("q k v", per="group"),
    "self_attention.q_layernorm": "q_norm",
    "self_attention.k_layernorm": "k_norm",
    "self_attention.core_attention.softmax_offset{|}": "sinks",
    "self_attention.linear_proj": "o",
    "self_attention.in_proj": join("lin_q lin_k lin_v lin_gate lin_beta lin_alpha"),
    "self_attention.conv1d": shaped(join("conv_q conv_k conv_v"), "... | 1 | kernel"),
    "self_attention.dt_bias{|}": "dt_bias",
    "self_attention.A_log{|}": "a_log",
    "self_attention.out_norm": "lin_norm",
    "self_attention.out_proj": "lin_o",
    "pre_mlp_layernorm": "mlp_norm",
    "mlp.linear_fc1": join("gate up"),
    "mlp.linear_fc2": "down",
    "mlp.router": "router",
    "mlp.router.expert_bias{|}": "selection_bias",
    "mlp.experts.local_experts.{expert}.linear_fc1": join("expert_gate expert_up"),
    "mlp.experts.local_experts.{expert}.linear_fc2": "expert_down",
    "mlp.shared_experts.linear_fc1": join("shared_gate shared_up"),
    "mlp.shared_experts.linear_fc2": "shared_down",
    "mlp.shared_experts.gate_weight{|}": "shared_router",
}
# Rows that take the place of the usual ones in a family that has this role.
WITH_ROLE: Mapping[str, Table] = {
    "q_gate": {"self_attention.linear_qkv": join("q q_gate k v", per="group")},
    "kv_down": {
        "self_attention.linear_q_proj": "q",
        "self_attention.linear_q_down_proj": "q_down",
        "self_attention.q_layernorm": "q_down_norm",
        "self_attention.linear_q_up_proj": "q_up",
        "self_attention.linear_kv_down_proj": join("kv_down k_rope"),
        "self_attention.kv_layernorm": "kv_down_norm",
        "self_attention.linear_kv_up_proj": join("k_up v_up", per="head"),
    },
}


def in_layers(rows: Table) -> Rows:
    """Return these rows for the model's layers and for its prediction layers."""
    return under(LAYER, rows) | under(PREDICTION_LAYER, rows)
