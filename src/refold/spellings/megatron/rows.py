"""The tensors of megatron-core's `GPTModel`.

These tables have a module of its own for each norm and for each expert. Layers and experts are
numbered over the whole model, and tensors are whole. `names` has the other spellings.
"""

from refold.model.rows import join, shared

LAYER, MTP_LAYER = "decoder.layers.{layer}.", "mtp.layers.{mtp}.transformer_layer."

DECODER = shared(
    {
        "embedding.word_embeddings": "embed",
        "decoder.layers.{layer}.input_layernorm": "attn_norm",
        "decoder.layers.{layer}.self_attention.linear_qkv": join("q k v", per="group"),
        "decoder.layers.{layer}.self_attention.q_layernorm": "q_norm",
        "decoder.layers.{layer}.self_attention.k_layernorm": "k_norm",
        "decoder.layers.{layer}.self_attention.core_attention.softmax_offset{|}": "sinks",
        "decoder.layers.{layer}.self_attention.linear_proj": "o",
        "decoder.layers.{layer}.pre_mlp_layernorm": "mlp_norm",
        "decoder.layers.{layer}.mlp.linear_fc1": join("gate up"),
        "decoder.layers.{layer}.mlp.linear_fc2": "down",
        "decoder.final_layernorm": "final_norm",
        "output_layer": "head",
    }
)
EXPERTS = shared(
    {
        "decoder.layers.{layer}.mlp.router": "router",
        "decoder.layers.{layer}.mlp.router.expert_bias{|}": "selection_bias",
        "decoder.layers.{layer}.mlp.experts.local_experts.{expert}.linear_fc1": join(
            "expert_gate expert_up"
        ),
        "decoder.layers.{layer}.mlp.experts.local_experts.{expert}.linear_fc2": "expert_down",
        "decoder.layers.{layer}.mlp.shared_experts.linear_fc1": join("shared_gate shared_up"),
        "decoder.layers.{layer}.mlp.shared_experts.linear_fc2": "shared_down",
        "decoder.layers.{layer}.mlp.shared_experts.gate_weight{|}": "shared_router",
    }
)
# What an MTP layer has besides the tensors of any other.
MTP = shared(
    {
        "mtp.layers.{mtp}.enorm": "next_embed_norm",
        "mtp.layers.{mtp}.hnorm": "next_hidden_norm",
        "mtp.layers.{mtp}.eh_proj": "next_join",
        "mtp.layers.{mtp}.final_layernorm": "next_final_norm",
    }
)
