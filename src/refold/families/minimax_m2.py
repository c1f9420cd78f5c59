"""MiniMax-M2: experts in every layer, partial rotary, and norms on q and k across all heads."""

from refold.spellings import (
    Config,
    Family,
    Spelling,
    computed,
    gguf,
    hf,
    megatron,
    mlx,
    parts,
    stack,
    written,
)

_MIXTURE = (parts.SIGMOID_EXPERTS, parts.Part(code={"norm_topk_prob": True}))


def _derive_rotary_fraction(facts: Config) -> Config:
    size = facts["head_dim"]
    return {
        "partial_rotary_factor": facts["partial_rotary_factor"]
        or (facts.get("rotary_dim") or size) / size
    }


# The release's own code, vLLM and mlx-lm read the size in place of the fraction.
_ROTARY_SIZE = written(lambda facts: int(facts["head_dim"] * facts["partial_rotary_factor"]))

MINIMAX_M2 = Family(
    name="minimax_m2",
    architecture="MiniMaxM2ForCausalLM",
    releases=("MiniMax-M2",),
    tower=parts.decoder(
        parts.ATTN_NORM, parts.attention(qk_norm="all heads"), parts.MLP_NORM, _MIXTURE
    ),
    defaults={
        "vocab_size": 200064,
        "hidden_size": 3072,
        "intermediate_size": 1536,
        "num_hidden_layers": 62,
        "num_attention_heads": 48,
        "hidden_act": "silu",
        "max_position_embeddings": 196608,
        "rms_norm_eps": 1e-06,
        "rope_theta": 5000000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "partial_rotary_factor": None,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
    },
    derive=_derive_rotary_fraction,
    hf=Spelling(
        engine="models/minimax_m2",
        rows=hf.DECODER,
        forms={
            "split": {
                "model.layers.{layer}.block_sparse_moe.gate": "router",
                "model.layers.{layer}.block_sparse_moe.experts.{expert}.w1": "expert_gate",
                "model.layers.{layer}.block_sparse_moe.experts.{expert}.w3": "expert_up",
                "model.layers.{layer}.block_sparse_moe.experts.{expert}.w2": "expert_down",
                "model.layers.{layer}.block_sparse_moe.e_score_correction_bias{|}": "selection_bias",
            },
            "fused": hf.FUSED_EXPERTS
            | hf.ROUTER
            | {"model.layers.{layer}.mlp.e_score_correction_bias{|}": "selection_bias"},
        },
        # vLLM, models/minimax_m2.py, reads these.
        keys={
            "rotary_dim": _ROTARY_SIZE,
            "scoring_func": written("sigmoid"),
            "use_routing_bias": written(True),
        },
    ),
    gguf=Spelling(
        name="minimax-m2",
        engine="src/models/minimax-m2.cpp",
        rows=gguf.DECODER | gguf.EXPERTS,
        keys={
            **gguf.EXPERT_SIZES,
            "expert_feed_forward_length": computed(lambda facts: facts["intermediate_size"]),
            "expert_gating_func": computed(2),
        },
        head="stored",
    ),
    mlx=Spelling(
        engine="models/minimax.py",
        rows=hf.DECODER
        | {
            "model.layers.{layer}.block_sparse_moe.gate": "router",
            "model.layers.{layer}.block_sparse_moe.e_score_correction_bias{|}": "selection_bias",
            "model.layers.{layer}.block_sparse_moe.switch_mlp.gate_proj": stack("expert_gate"),
            "model.layers.{layer}.block_sparse_moe.switch_mlp.up_proj": stack("expert_up"),
            "model.layers.{layer}.block_sparse_moe.switch_mlp.down_proj": stack("expert_down"),
        },
        types={"router": mlx.EIGHT_BITS},
        keys={
            "shared_intermediate_size": written(0),
            "rotary_dim": _ROTARY_SIZE,
        },
        engine_keys={"use_qk_norm": True},
    ),
    megatron=Spelling(
        engine="Megatron-Bridge, models/minimax_m2/minimax_m2_provider.py",
        rows=megatron.DECODER | megatron.EXPERTS,
        forms={
            "slime": {
                "decoder.layers.{layer}.self_attention.q_norm": "q_norm",
                "decoder.layers.{layer}.self_attention.k_norm": "k_norm",
            }
        },
        keys={megatron.NORM_ACROSS_HEADS: written(True)},
        assumes={"qk_norm": "all heads"},
    ),
)

FAMILIES = [MINIMAX_M2]
