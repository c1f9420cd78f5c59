"""LFM2 with experts."""

from refold.families.lfm2 import GGUF_CONVOLUTION, MIXER, list_layer_types
from refold.spellings import (
    Family,
    Spelling,
    computed,
    gguf,
    hf,
    int_key,
    join,
    layer_keys,
    mlx,
    parts,
    shaped,
    stack,
    wrong_if,
)

_HF_ROWS = hf.DECODER | {
    "model.layers.{layer}.operator_norm": "attn_norm",
    "model.layers.{layer}.conv.in_proj": join("conv_in_gate conv_out_gate conv_in"),
    "model.layers.{layer}.conv.conv": shaped("conv", "... | 1 | kernel"),
    "model.layers.{layer}.conv.out_proj": "conv_out",
    "model.layers.{layer}.self_attn.q_layernorm": "q_norm",
    "model.layers.{layer}.self_attn.k_layernorm": "k_norm",
    "model.layers.{layer}.self_attn.out_proj": "o",
    "model.layers.{layer}.ffn_norm": "mlp_norm",
    "model.layers.{layer}.feed_forward.w1": "gate",
    "model.layers.{layer}.feed_forward.w3": "up",
    "model.layers.{layer}.feed_forward.w2": "down",
    "model.layers.{layer}.feed_forward.gate": "router",
    "model.layers.{layer}.feed_forward.expert_bias{|}": "selection_bias",
    "model.embedding_norm": "final_norm",
}

LFM2_MOE = Family(
    name="lfm2_moe",
    architecture="Lfm2MoeForCausalLM",
    releases=("LFM2-8B-A1B",),
    tower=parts.decoder(
        MIXER,
        parts.dense_first(
            parts.experts(selection_bias=True, scoring_func="sigmoid"), "num_dense_layers"
        ),
    ),
    defaults={
        "vocab_size": 65536,
        "hidden_size": 2048,
        "intermediate_size": 7168,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 128000,
        "rms_norm_eps": 1e-05,
        "rope_theta": 1000000.0,
        "rope_scaling": None,
        "tie_word_embeddings": True,
        "num_key_value_heads": 8,
        "conv_L_cache": 3,
        "layer_types": None,
        "moe_intermediate_size": 1792,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "num_dense_layers": 2,
        "use_expert_bias": True,
        "routed_scaling_factor": 1.0,
        "norm_topk_prob": True,
    },
    biases={"conv_in_gate conv_out_gate conv_in conv conv_out": "conv_bias"},
    optional={"selection_bias": "use_expert_bias"},
    renamed={
        "norm_eps": "rms_norm_eps",
        "num_local_experts": "num_local_experts",
        "num_experts": "num_local_experts",
    },
    aliases={"tie_embedding": "tie_word_embeddings"},
    derive=list_layer_types,
    layer_keys={
        "num_dense_layers": layer_keys.leading,
        "full_attn_idxs": layer_keys.numbers,
    },
    hf=Spelling(
        engine="models/lfm2_moe",
        rows=_HF_ROWS,
        forms={
            "split": {
                "model.layers.{layer}.feed_forward.experts.{expert}.w1": "expert_gate",
                "model.layers.{layer}.feed_forward.experts.{expert}.w3": "expert_up",
                "model.layers.{layer}.feed_forward.experts.{expert}.w2": "expert_down",
            },
            "fused": {
                "model.layers.{layer}.feed_forward.experts.gate_up_proj{|}": stack(
                    join("expert_gate expert_up")
                ),
                "model.layers.{layer}.feed_forward.experts.down_proj{|}": stack("expert_down"),
            },
        },
    ),
    gguf=Spelling(
        name="lfm2moe",
        engine="src/models/lfm2moe.cpp",
        claims=lambda keys: gguf.has_one_size(keys) and not keys.get("attention.sliding_window"),
        rows=gguf.DECODER | gguf.EXPERTS | GGUF_CONVOLUTION | {"token_embd_norm": "final_norm"},
        keys={
            **gguf.attention_layers(
                lambda marks, _: {"layer_types": [parts.FULL if m else "conv" for m in marks]}
            ),
            "shortconv.l_cache": int_key("conv_L_cache", required=True),
            **gguf.EXPERT_SIZES,
            "expert_gating_func": computed(2),
            "leading_dense_block_count": int_key("num_dense_layers", 0),
        },
        assumes={
            **gguf.EVEN_HEADS,
            "use_expert_bias": wrong_if(
                lambda f: not f["use_expert_bias"], "needs an expert bias, and this model has none"
            ),
            **gguf.ONLY_CAUSAL,
        },
    ),
    mlx=Spelling(
        engine="models/lfm2_moe.py",
        rows=_HF_ROWS
        | {
            "model.layers.{layer}.conv.conv": shaped("conv", "... | kernel | 1"),
            "model.layers.{layer}.feed_forward.gate_proj": "gate",
            "model.layers.{layer}.feed_forward.up_proj": "up",
            "model.layers.{layer}.feed_forward.down_proj": "down",
            "model.layers.{layer}.feed_forward.switch_mlp.gate_proj": stack("expert_gate"),
            "model.layers.{layer}.feed_forward.switch_mlp.up_proj": stack("expert_up"),
            "model.layers.{layer}.feed_forward.switch_mlp.down_proj": stack("expert_down"),
        },
        types={"router": mlx.EIGHT_BITS},
        assumes=mlx.EVEN_HEADS,
        head="tied",
    ),
)

FAMILIES = [LFM2_MOE]
