"""Qwen2-MoE: routed experts, and a shared one with a gate of its own."""

from refold.spellings import (
    Config,
    Family,
    Spelling,
    gguf,
    hf,
    int_key,
    join,
    layer_keys,
    megatron,
    mlc,
    mlx,
    parts,
    shaped,
)


def _derive_windows(facts: Config) -> Config:
    window = facts["sliding_window"] if facts["use_sliding_window"] else None
    sliding = range(0, facts["max_window_layers"] if window else 0, 2)
    kinds = [
        parts.SLIDING if i in sliding else parts.FULL for i in range(facts["num_hidden_layers"])
    ]
    return {"sliding_window": window, "layer_types": facts["layer_types"] or kinds}


_HF_ROWS = (
    hf.DECODER
    | hf.ROUTER
    | {
        "model.layers.{layer}.mlp.shared_expert.gate_proj": "shared_gate",
        "model.layers.{layer}.mlp.shared_expert.up_proj": "shared_up",
        "model.layers.{layer}.mlp.shared_expert.down_proj": "shared_down",
        "model.layers.{layer}.mlp.shared_expert_gate": "shared_router",
    }
)

QWEN2_MOE = Family(
    name="qwen2_moe",
    architecture="Qwen2MoeForCausalLM",
    releases=("Qwen1.5-MoE", "Qwen2-57B-A14B"),
    tower=parts.decoder(
        parts.ATTN_NORM,
        parts.attention(),
        parts.MLP_NORM,
        parts.dense_between(
            (
                parts.experts(),
                (parts.shared_expert("shared_expert_intermediate_size"), parts.SHARED_WEIGHT),
            )
        ),
    ),
    defaults={
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "hidden_act": "silu",
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-06,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "num_key_value_heads": 16,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
        "layer_types": None,
        "qkv_bias": True,
        "shared_expert_intermediate_size": 5632,
        "moe_intermediate_size": 1408,
        "num_local_experts": 60,
        "num_experts_per_tok": 4,
        "norm_topk_prob": False,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    },
    biases={"q k v": "qkv_bias"},
    renamed={"num_local_experts": "num_local_experts", "num_experts": "num_local_experts"},
    derive=_derive_windows,
    layer_keys={
        "max_window_layers": layer_keys.leading,
        "mlp_only_layers": layer_keys.numbers,
        "decoder_sparse_step": layer_keys.period,
    },
    hf=Spelling(
        engine="models/qwen2_moe",
        rows=_HF_ROWS,
        forms=hf.EXPERT_FORMS,
    ),
    gguf=Spelling(
        name="qwen2moe",
        engine="src/models/qwen2moe.cpp",
        rows=gguf.DECODER
        | gguf.EXPERTS
        # llama-quantize leaves out the axis of length 1, which llama.cpp's converter writes.
        | {"blk.{layer}.ffn_gate_inp_shexp": shaped("shared_router", "hidden")},
        older=({"blk.{layer}.ffn_gate_inp_shexp": "shared_router"}, gguf.FUSED_EXPERTS),
        keys={
            **gguf.EXPERT_SIZES,
            "expert_shared_feed_forward_length": int_key("shared_expert_intermediate_size"),
        },
        assumes=gguf.EVEN_HEADS,
        head="stored",
    ),
    mlx=Spelling(
        engine="models/qwen2_moe.py",
        rows=_HF_ROWS | mlx.EXPERTS,
        assumes={
            **mlx.EVEN_HEADS,
            "qkv_bias": True,
            "norm_topk_prob": False,
            "decoder_sparse_step": 1,
            "mlp_only_layers": [],
            **mlx.NO_WINDOW,
        },
        head="stored",
    ),
    megatron=Spelling(
        engine="core/models/gpt/gpt_model.py",
        rows=megatron.DECODER | megatron.EXPERTS,
    ),
    mlc=Spelling(
        name="qwen2_moe",
        engine="model/qwen2_moe/qwen2_moe_model.py",
        rows=mlc.DECODER
        | mlc.EXPERTS
        | {
            "model.layers.{layer}.self_attn.c_attn": join("q k v"),
            "model.layers.{layer}.mlp.shared_expert.gate_up_proj": join("shared_gate shared_up"),
            "model.layers.{layer}.mlp.shared_expert.down_proj": "shared_down",
            "model.layers.{layer}.mlp.shared_expert_gate": "shared_router",
        },
        keys={
            **mlc.fields(
                "head_dim num_key_value_heads rms_norm_eps rope_theta hidden_act "
                "shared_expert_intermediate_size"
            ),
            **mlc.QWEN_EXPERTS,
        },
        head="stored",
    ),
)

FAMILIES = [QWEN2_MOE]
