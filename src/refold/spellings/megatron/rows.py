"""The tensors of megatron-core's `GPTModel`.

These tables have a module of its own for each norm and for each expert. Layers and experts are
numbered over the whole model, and tensors are whole. `names` has the other spellings.
"""

from refold.model.rows import join, shaped, shared
from refold.model.spelling import Spelling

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
INDEXER = shared(
    {
        "decoder.layers.{layer}.self_attention.core_attention.indexer.linear_wq_b": "index_q",
        "decoder.layers.{layer}.self_attention.core_attention.indexer.linear_wk": "index_k",
        "decoder.layers.{layer}.self_attention.core_attention.indexer.k_norm": "index_k_norm",
        "decoder.layers.{layer}.self_attention.core_attention.indexer.linear_weights_proj": (
            "index_weights"
        ),
    }
)
SLIME_INDEXER = shared(
    {
        "decoder.layers.{layer}.self_attention.wq_b": "index_q",
        "decoder.layers.{layer}.self_attention.wk": "index_k",
        "decoder.layers.{layer}.self_attention.k_norm": "index_k_norm",
        "decoder.layers.{layer}.self_attention.weights_proj": "index_weights",
    }
)
MAMBA = shared(
    {
        "decoder.layers.{layer}.mixer.in_proj": join("ssm_gate ssm_x ssm_b ssm_c ssm_dt"),
        "decoder.layers.{layer}.mixer.conv1d": shaped(
            join("conv_x conv_b conv_c"), "... | 1 | kernel"
        ),
        "decoder.layers.{layer}.mixer.dt_bias{|}": "dt_bias",
        "decoder.layers.{layer}.mixer.A_log{|}": "a_log",
        "decoder.layers.{layer}.mixer.D{|}": "ssm_skip",
        "decoder.layers.{layer}.mixer.norm": "ssm_norm",
        "decoder.layers.{layer}.mixer.out_proj": "ssm_o",
    }
)


def own_module(engine: str) -> Spelling:
    """Return the spelling of a tower that is transformers' own module, whole on every rank."""
    return Spelling(engine=f"Megatron-Bridge, models/{engine}", rows={})
