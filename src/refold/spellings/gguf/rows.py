"""The tensor names that llama.cpp's architectures share."""

from refold.model.rows import interleaved, join, shared, stack

IN_KEY = "[{layer}]{|}"  # ends the name of a role that is one number in a key's array

# Rotary pairs lie half a head apart, as in transformers.
DECODER = shared(
    {
        "token_embd": "embed",
        "position_embd": "positions",
        "blk.{layer}.attn_norm": "attn_norm",
        "blk.{layer}.attn_q": "q",
        "blk.{layer}.attn_k": "k",
        "blk.{layer}.attn_v": "v",
        "blk.{layer}.attn_q_norm": "q_norm",
        "blk.{layer}.attn_k_norm": "k_norm",
        "blk.{layer}.attn_sinks": "sinks",
        "blk.{layer}.attn_output": "o",
        "blk.{layer}.post_attention_norm": "attn_out_norm",
        "blk.{layer}.ffn_norm": "mlp_norm",
        "blk.{layer}.ffn_gate": "gate",
        "blk.{layer}.ffn_up": "up",
        "blk.{layer}.ffn_down": "down",
        "blk.{layer}.post_ffw_norm": "mlp_out_norm",
        "output_norm": "final_norm",
        "output": "head",
        "cls.output": "score",
    }
)
INTERLEAVED_QK = shared(
    {
        "blk.{layer}.attn_q": interleaved("q"),
        "blk.{layer}.attn_k": interleaved("k"),
    }
)
FUSED_QKV = shared({"blk.{layer}.attn_qkv": join("q k v")})
FUSED_GATE_UP = shared({"blk.{layer}.ffn_up": join("gate up")})
MLP_NORM_AFTER_ATTENTION = shared({"blk.{layer}.post_attention_norm": "mlp_norm"})
EXPERTS = shared(
    {
        "blk.{layer}.ffn_gate_inp": "router",
        "blk.{layer}.exp_probs_b.bias{|}": "selection_bias",
        "blk.{layer}.ffn_gate_exps": stack("expert_gate"),
        "blk.{layer}.ffn_up_exps": stack("expert_up"),
        "blk.{layer}.ffn_down_exps": stack("expert_down"),
        "blk.{layer}.ffn_gate_shexp": "shared_gate",
        "blk.{layer}.ffn_up_shexp": "shared_up",
        "blk.{layer}.ffn_down_shexp": "shared_down",
    }
)
FUSED_EXPERTS = shared({"blk.{layer}.ffn_gate_up_exps": stack(join("expert_gate expert_up"))})
# What an MTP layer has besides the tensors of any other. It is numbered after the last.
MTP = shared(
    {
        "blk.{layer}.nextn.embed_tokens": "next_embed",
        "blk.{layer}.nextn.enorm": "next_embed_norm",
        "blk.{layer}.nextn.hnorm": "next_hidden_norm",
        "blk.{layer}.nextn.eh_proj": "next_join",
        "blk.{layer}.nextn.shared_head_norm": "next_final_norm",
        "blk.{layer}.nextn.shared_head_head": "next_head",
    }
)
NO_MTP_IN_9222 = "llama.cpp's build 9222 does not load a file that has them"
