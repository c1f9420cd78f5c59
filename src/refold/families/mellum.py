"""JetBrains' Mellum 2: Qwen3-MoE with sliding layers that rotate on their own, and an MTP layer."""

from dataclasses import replace

from refold.spellings import (
    Config,
    Facts,
    Family,
    Spelling,
    bool_key,
    computed,
    gguf,
    hf,
    mlx,
    parts,
    rope_type,
    with_rope_by_layer_type,
)

_MTP_DEPTH, _MTP_KINDS = "num_nextn_predict_layers", "mtp_layer_types"
_BEFORE_MLP = (parts.ATTN_NORM, parts.attention(qk_norm="shared"), parts.MLP_NORM)


def _derive_facts(facts: Config) -> Config:
    count = facts[_MTP_DEPTH] or 0
    return {
        **parts.mlp_kinds(facts, 0),
        "layer_types": facts["layer_types"] or [parts.FULL] * facts["num_hidden_layers"],
        _MTP_KINDS: (facts[_MTP_KINDS] or [parts.SLIDING] * count)[:count],
    }


def _flag_sliding_blocks(facts: Facts) -> list[bool]:
    return [kind == parts.SLIDING for kind in (*facts["layer_types"], *facts[_MTP_KINDS])]


def _decode_sliding_blocks(pattern: list[bool] | int, facts: Facts) -> Config:
    """Return the kinds of layers, given a flag for each block or a period."""
    depth = facts["num_hidden_layers"]
    if isinstance(pattern, int):
        return {"layer_types": parts.full_every(pattern or depth + 1, dict(facts))}
    kinds = [parts.SLIDING if flag else parts.FULL for flag in pattern]
    return {"layer_types": kinds[:depth], _MTP_KINDS: kinds[depth:] or None}


def _scaling_in_mlx(facts: Facts) -> Config | None:
    """Return the scaling that mlx-lm gives the sliding layers: no linear one, and no own gain."""
    scaling = facts["rope_local_scaling"]
    if rope_type(scaling) in ("default", "linear"):
        return None
    return {key: v for key, v in scaling.items() if key not in ("attention_factor", "truncate")}


MELLUM = Family(
    name="mellum",
    architecture="MellumForCausalLM",
    releases=("Mellum 2",),
    tower=parts.decoder(
        _BEFORE_MLP,
        parts.LOCAL_ROTARY,
        parts.dense_where_listed(parts.experts()),
        mtp=(_MTP_DEPTH, (_BEFORE_MLP, parts.experts())),
    ),
    defaults={
        "vocab_size": 98304,
        "hidden_size": 2304,
        "intermediate_size": 7168,
        "num_hidden_layers": 28,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "hidden_act": "silu",
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-06,
        "rope_theta": 500000.0,
        "rope_scaling": None,
        "rope_local_base_freq": 10000.0,
        "rope_local_scaling": None,
        "tie_word_embeddings": False,
        "sliding_window": 1024,
        "layer_types": None,
        "mlp_layer_types": None,
        "moe_intermediate_size": 896,
        "num_local_experts": 64,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_nextn_predict_layers": None,
        "mtp_layer_types": None,
    },
    biases={"q k v o": "attention_bias"},
    renamed={"num_local_experts": "num_local_experts", "num_experts": "num_local_experts"},
    aliases={"num_mtp_layers": "num_nextn_predict_layers"},
    derive=_derive_facts,
    hf=Spelling(
        engine="models/mellum",
        rows=hf.DECODER
        | hf.ROUTER
        | hf.MTP
        | {
            "mtp.pre_fc_norm_embedding": "next_embed_norm",
            "mtp.pre_fc_norm_hidden": "next_hidden_norm",
            "mtp.fc": "next_join",
            "mtp.norm": "next_final_norm",
        },
        forms=hf.EXPERT_FORMS,
        mtp_prefix="mtp.layers.{mtp}.",
        respell=with_rope_by_layer_type,
    ),
    gguf=Spelling(
        engine="src/models/mellum.cpp",
        rows=gguf.DECODER | gguf.EXPERTS | gguf.MTP,
        keys={
            **gguf.EXPERT_SIZES,
            "expert_gating_func": computed(gguf.SOFTMAX),
            "expert_weights_norm": bool_key("norm_topk_prob", True),
            "attention.sliding_window_pattern": replace(
                gguf.SLIDING_LAYERS,
                required=False,
                default=4,
                encode=_flag_sliding_blocks,
                decode=_decode_sliding_blocks,
            ),
            "attention.sliding_window": gguf.WINDOW_IF_USED,
            "rope.freq_base_swa": gguf.SLIDING_BASE,
            "tokenizer.ggml.pre": gguf.pre_tokenizer("mellum2"),
        },
        assumes=gguf.ALL_SPARSE,
        head="stored",
    ),
    mlx=Spelling(
        engine="models/mellum.py",
        rows=hf.DECODER | hf.ROUTER | mlx.EXPERTS,
        types={"router": mlx.EIGHT_BITS},
        assumes={
            "attention_bias": False,
            **mlx.ALL_SPARSE,
            **mlx.A_FULL_LAYER,
            "rope_local_scaling": _scaling_in_mlx,
        },
        rope_scalings=("dynamic", "llama3", "yarn", "longrope"),
    ),
)

FAMILIES = [MELLUM]
