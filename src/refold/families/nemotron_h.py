"""Nemotron-H: each layer is one mixer, be it Mamba2, attention, an MLP or experts."""

from collections.abc import Callable
from dataclasses import replace

from refold.spellings import (
    Config,
    ConfigKey,
    Facts,
    Family,
    Keys,
    Rows,
    Spelling,
    float_key,
    gguf,
    hf,
    int_key,
    join,
    mamba,
    megatron,
    mlx,
    parts,
    shaped,
    stack,
    written,
    wrong_if,
    zero_is,
)

_ROUTED = parts.experts(gated=False, selection_bias=True, scoring_func="sigmoid")
_ROUTING = ("routed_scaling_factor", "n_group", "topk_group", "norm_topk_prob")
_EXPERTS = replace(_ROUTED, facts=(*_ROUTED.facts, *_ROUTING))
_KINDS = {"M": parts.LINEAR, "*": parts.FULL, "-": "mlp", "E": "moe"}
_ATTENTION = (parts.FULL, "attention")
_MIXTURE = (
    parts.When("moe_latent_size", parts.in_latent_space(_EXPERTS, "moe_latent_size"), _EXPERTS),
    parts.shared_expert("moe_shared_expert_intermediate_size", gated=False),
)


def _derive_facts(facts: Config) -> Config:
    kinds = facts["layer_types"] or [
        _KINDS[letter] for letter in facts["hybrid_override_pattern"] or "ME*-"
    ]
    return {"layer_types": kinds, "num_hidden_layers": len(kinds), "hybrid_override_pattern": None}


def _layer_keys(letter: str, width: str) -> Keys:
    """Return the two sizes for each layer. llama.cpp tells a layer's kind by which is 0."""

    def decode_widths(sizes: list[int], _: Facts) -> Config:
        return {"_widths": sizes} | ({width: max(sizes)} if any(sizes) else {})

    def decode_kinds(heads: list[int], facts: Facts) -> Config:
        layers = zip(facts["_widths"], heads, strict=True)
        pattern = "".join(letter if wide else "*" if kv else "M" for wide, kv in layers)
        kv_heads = max(heads) or facts["num_attention_heads"]
        return {"hybrid_override_pattern": pattern, "num_key_value_heads": kv_heads}

    def list_sizes(fact: str, *kinds: str) -> Callable[[Facts], list[int]]:
        """Return a formula for a size in each layer.

        An MTP layer has both attention and experts.
        """
        return lambda f: (
            [f[fact] if kind in kinds else 0 for kind in f["layer_types"]]
            + [f[fact]] * (f["num_nextn_predict_layers"] or 0)
        )

    return {
        "feed_forward_length": gguf.by_block(list_sizes(width, _KINDS[letter]), decode_widths),
        "attention.head_count_kv": gguf.by_block(
            list_sizes("num_key_value_heads", *_ATTENTION), decode_kinds
        ),
    }


def _encode_pattern(facts: Facts) -> str:
    letters = {kind: letter for letter, kind in _KINDS.items()} | {"mamba": "M", "attention": "*"}
    layers = "".join(letters[kind] for kind in facts["layer_types"])
    return layers + "/*E" * (facts["num_nextn_predict_layers"] or 0)


_OTHER_KEYS: Keys = {
    "rope.scaling.finetuned": written(False),
    # Build 9222 reads the first of these, and newer builds only the second.
    "attention.layer_norm_rms_epsilon": float_key(
        "rms_norm_eps", older=("attention.layer_norm_epsilon",)
    ),
    "attention.layer_norm_epsilon": written(lambda facts: float(facts["rms_norm_eps"])),
}

_MEGATRON_KEYS: Keys = {
    **megatron.activation("squared_relu", "relu2"),
    **dict.fromkeys((*megatron.POSITIONS, *megatron.WINDOWS, "rotary_base", "rotary_percent")),
    **megatron.switch("position_embedding_type", lambda _: "none"),
    "rope_scaling": written(False),
    "hybrid_layer_pattern": ConfigKey(
        "layer_types",
        encode=_encode_pattern,
        decode=lambda text, _: {"layer_types": [_KINDS[k] for k in megatron.main_pattern(text)]},
    ),
}
# megatron-core, core/ssm/mamba_mixer.py
_MEGATRON_ASSUMES = {
    "mamba_d_conv": 4,
    "mamba_conv_bias": True,
    "use_bias": False,
    "rms_norm_eps": wrong_if(
        lambda facts: facts["rms_norm_eps"] != 1e-5,
        "gives the norm inside Mamba an epsilon of 1e-5",
    ),
}


# The one MTP layer is stored as two: attention, and then experts.
_MTP_ROWS = {
    "mtp.layers.{mtp}.enorm": "next_embed_norm",
    "mtp.layers.{mtp}.hnorm": "next_hidden_norm",
    "mtp.layers.{mtp}.eh_proj": "next_join",
    "mtp.layers.{mtp}.norm": "attn_norm",
    "mtp.layers.{mtp}.mixer.q_proj": "q",
    "mtp.layers.{mtp}.mixer.k_proj": "k",
    "mtp.layers.{mtp}.mixer.v_proj": "v",
    "mtp.layers.{mtp}.mixer.o_proj": "o",
    "mtp.layers.{mtp+1}.norm": "mlp_norm",
    "mtp.layers.{mtp+1}.final_layernorm": "next_final_norm",
    "mtp.layers.{mtp+1}.mixer.gate": "router",
    "mtp.layers.{mtp+1}.mixer.gate.e_score_correction_bias{|}": "selection_bias",
    "mtp.layers.{mtp+1}.mixer.fc1_latent_proj": "latent_down",
    "mtp.layers.{mtp+1}.mixer.fc2_latent_proj": "latent_up",
    "mtp.layers.{mtp+1}.mixer.shared_experts.up_proj": "shared_up",
    "mtp.layers.{mtp+1}.mixer.shared_experts.down_proj": "shared_down",
}
# All but the experts, where the names start with `model` in place of `backbone`.
_UNDER_MODEL = Rows(
    {
        "model.embeddings": "embed",
        "model.layers.{layer}.norm": "attn_norm",
        "model.norm_f": "final_norm",
        "model.layers.{layer}.mixer.in_proj": join("ssm_gate ssm_x ssm_b ssm_c ssm_dt"),
        "model.layers.{layer}.mixer.conv1d": shaped(
            join("conv_x conv_b conv_c"), "... | 1 | kernel"
        ),
        "model.layers.{layer}.mixer.dt_bias{|}": "dt_bias",
        "model.layers.{layer}.mixer.A_log{|}": "a_log",
        "model.layers.{layer}.mixer.D{|}": "ssm_skip",
        "model.layers.{layer}.mixer.norm": "ssm_norm",
        "model.layers.{layer}.mixer.out_proj": "ssm_o",
        "model.layers.{layer}.mixer.q_proj": "q",
        "model.layers.{layer}.mixer.k_proj": "k",
        "model.layers.{layer}.mixer.v_proj": "v",
        "model.layers.{layer}.mixer.o_proj": "o",
        "model.layers.{layer}.mixer.up_proj": "up",
        "model.layers.{layer}.mixer.down_proj": "down",
        "model.layers.{layer}.mixer.gate": "router",
        "model.layers.{layer}.mixer.gate.e_score_correction_bias{|}": "selection_bias",
        "model.layers.{layer}.mixer.fc1_latent_proj": "latent_down",
        "model.layers.{layer}.mixer.fc2_latent_proj": "latent_up",
        "model.layers.{layer}.mixer.shared_experts.up_proj": "shared_up",
        "model.layers.{layer}.mixer.shared_experts.down_proj": "shared_down",
        **_MTP_ROWS,
    }
)

NEMOTRON_H = Family(
    name="nemotron_h",
    architecture="NemotronHForCausalLM",
    releases=("Nemotron-H", "Nemotron 3"),
    tower=parts.decoder(
        (
            parts.ATTN_NORM,
            parts.When(
                parts.recurs,
                parts.MAMBA2,
                parts.When(
                    parts.of_kind(_ATTENTION),
                    parts.attention(positions=()),
                    parts.When(parts.of_kind("moe"), _MIXTURE, parts.mlp(gated=False)),
                ),
            ),
        ),
        mtp=(
            "num_nextn_predict_layers",
            (parts.ATTN_NORM, parts.attention(positions=()), parts.MLP_NORM, _MIXTURE),
        ),
    ),
    defaults={
        "vocab_size": 131072,
        "hidden_size": 4096,
        "intermediate_size": 21504,
        "num_hidden_layers": 4,
        "num_attention_heads": 32,
        "hidden_act": "relu2",
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-05,
        "tie_word_embeddings": False,
        "mamba_d_state": 128,
        "mamba_d_conv": 4,
        "mamba_expand": 2,
        "mamba_conv_bias": True,
        "mamba_n_heads": 128,
        "mamba_d_head": 64,
        "mamba_n_groups": 8,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "routed_scaling_factor": 1.0,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 7688,
        "num_nextn_predict_layers": 0,
        "mamba_hidden_act": "silu",
        "layer_types": None,
        "hybrid_override_pattern": None,
        "moe_shared_expert_intermediate_size": 7688,
        "moe_latent_size": None,
    },
    biases={
        "up down shared_up shared_down latent_down latent_up": "mlp_bias",
        "conv_x conv_b conv_c": "mamba_conv_bias",
        "ssm_gate ssm_x ssm_b ssm_c ssm_dt": "use_bias",
        "ssm_o": "use_bias",
    },
    renamed={
        "layer_norm_epsilon": "rms_norm_eps",
        "conv_kernel": "mamba_d_conv",
        "expand": "mamba_expand",
        "use_conv_bias": "mamba_conv_bias",
        "layers_block_type": "layer_types",
        "mlp_hidden_act": "hidden_act",
        "mamba_num_heads": "mamba_n_heads",
        "mamba_head_dim": "mamba_d_head",
        "n_groups": "mamba_n_groups",
        "ssm_state_size": "mamba_d_state",
        "n_routed_experts": "num_local_experts",
    },
    aliases={"attention_head_dim": "head_dim"},
    derive=_derive_facts,
    hf=Spelling(
        engine="models/nemotron_h",
        rows=mamba.HF_BACKBONE_2
        | hf.MTP
        | {
            "lm_head": "head",
            "backbone.layers.{layer}.norm": "attn_norm",
            "backbone.layers.{layer}.mixer.q_proj": "q",
            "backbone.layers.{layer}.mixer.k_proj": "k",
            "backbone.layers.{layer}.mixer.v_proj": "v",
            "backbone.layers.{layer}.mixer.o_proj": "o",
            "backbone.layers.{layer}.mixer.up_proj": "up",
            "backbone.layers.{layer}.mixer.down_proj": "down",
            "backbone.layers.{layer}.mixer.gate": "router",
            "backbone.layers.{layer}.mixer.gate.e_score_correction_bias{|}": "selection_bias",
            "backbone.layers.{layer}.mixer.fc1_latent_proj": "latent_down",
            "backbone.layers.{layer}.mixer.fc2_latent_proj": "latent_up",
            "backbone.layers.{layer}.mixer.shared_experts.up_proj": "shared_up",
            "backbone.layers.{layer}.mixer.shared_experts.down_proj": "shared_down",
            **_MTP_ROWS,
        },
        forms={
            "split": {
                "backbone.layers.{layer}.mixer.experts.{expert}.up_proj": "expert_up",
                "backbone.layers.{layer}.mixer.experts.{expert}.down_proj": "expert_down",
                "mtp.layers.{mtp+1}.mixer.experts.{expert}.up_proj": "expert_up",
                "mtp.layers.{mtp+1}.mixer.experts.{expert}.down_proj": "expert_down",
            },
            "fused": {
                "backbone.layers.{layer}.mixer.experts.up_proj{|}": stack("expert_up"),
                "backbone.layers.{layer}.mixer.experts.down_proj{|}": stack("expert_down"),
                "mtp.layers.{mtp+1}.mixer.experts.up_proj{|}": stack("expert_up"),
                "mtp.layers.{mtp+1}.mixer.experts.down_proj{|}": stack("expert_down"),
            },
        },
        older=(
            _UNDER_MODEL
            | {
                "model.layers.{layer}.mixer.experts.{expert}.up_proj": "expert_up",
                "model.layers.{layer}.mixer.experts.{expert}.down_proj": "expert_down",
                "mtp.layers.{mtp+1}.mixer.experts.{expert}.up_proj": "expert_up",
                "mtp.layers.{mtp+1}.mixer.experts.{expert}.down_proj": "expert_down",
            },
            _UNDER_MODEL
            | {
                "model.layers.{layer}.mixer.experts.up_proj{|}": stack("expert_up"),
                "model.layers.{layer}.mixer.experts.down_proj{|}": stack("expert_down"),
                "mtp.layers.{mtp+1}.mixer.experts.up_proj{|}": stack("expert_up"),
                "mtp.layers.{mtp+1}.mixer.experts.down_proj{|}": stack("expert_down"),
            },
        ),
        state_dict="older",
    ),
    gguf=(
        Spelling(
            engine="src/models/nemotron-h.cpp",
            when=lambda facts: "moe" not in facts["layer_types"],
            claims=gguf.has_one_size,
            rows=gguf.DECODER
            | mamba.GGUF_ROWS_2
            | gguf.EXPERTS
            | gguf.INTERLEAVED_QK
            | gguf.MLP_NORM_AFTER_ATTENTION
            | {
                "blk.{layer}.ffn_latent_down": "latent_down",
                "blk.{layer}.ffn_latent_up": "latent_up",
            },
            older=(mamba.GGUF_ONE_GROUP,),
            mtp_if_asked=gguf.NO_MTP_IN_9222,
            keys={**mamba.GGUF_KEYS_2, **_layer_keys("-", "intermediate_size"), **_OTHER_KEYS},
            assumes={
                **mamba.GGUF_ASSUMES_2,
                "layer_types": wrong_if(
                    lambda facts: {"moe", "mlp"} <= set(facts["layer_types"]),
                    "has MLPs or experts, and this model has both",
                ),
            },
            biases="conv_x conv_b conv_c up down",
        ),
        Spelling(
            name="nemotron_h_moe",
            engine="src/models/nemotron-h-moe.cpp",
            when=lambda facts: "moe" in facts["layer_types"],
            claims=gguf.has_one_size,
            rows=gguf.DECODER
            | gguf.MTP
            | mamba.GGUF_ROWS_2
            | gguf.EXPERTS
            | gguf.INTERLEAVED_QK
            | gguf.MLP_NORM_AFTER_ATTENTION
            | {
                "blk.{layer}.ffn_latent_down": "latent_down",
                "blk.{layer}.ffn_latent_up": "latent_up",
            },
            older=(mamba.GGUF_ONE_GROUP,),
            mtp_if_asked=gguf.NO_MTP_IN_9222,
            keys={
                **mamba.GGUF_KEYS_2,
                **_layer_keys("E", "moe_intermediate_size"),
                **_OTHER_KEYS,
                **gguf.EXPERT_SIZES,
                **gguf.ROUTING,
                "expert_shared_count": written(1),
                "expert_shared_feed_forward_length": int_key(
                    "moe_shared_expert_intermediate_size", required=True
                ),
                "moe_latent_size": zero_is(None, int_key("moe_latent_size")),
            },
            assumes={
                **mamba.GGUF_ASSUMES_2,
                "layer_types": wrong_if(
                    lambda facts: {"moe", "mlp"} <= set(facts["layer_types"]),
                    "has MLPs or experts, and this model has both",
                ),
                **gguf.SOME_GROUPS,
            },
            biases="conv_x conv_b conv_c up down",
        ),
    ),
    mlx=Spelling(
        engine="models/nemotron_h.py",
        rows=mamba.HF_BACKBONE_2
        | {
            "lm_head": "head",
            "backbone.layers.{layer}.mixer.conv1d": shaped(
                join("conv_x conv_b conv_c"), "... | kernel | 1"
            ),
            "backbone.layers.{layer}.mixer.q_proj": "q",
            "backbone.layers.{layer}.mixer.k_proj": "k",
            "backbone.layers.{layer}.mixer.v_proj": "v",
            "backbone.layers.{layer}.mixer.o_proj": "o",
            "backbone.layers.{layer}.mixer.up_proj": "up",
            "backbone.layers.{layer}.mixer.down_proj": "down",
            "backbone.layers.{layer}.mixer.gate": "router",
            "backbone.layers.{layer}.mixer.gate.e_score_correction_bias{|}": "selection_bias",
            "backbone.layers.{layer}.mixer.fc1_latent_proj": "latent_down",
            "backbone.layers.{layer}.mixer.fc2_latent_proj": "latent_up",
            "backbone.layers.{layer}.mixer.shared_experts.up_proj": "shared_up",
            "backbone.layers.{layer}.mixer.shared_experts.down_proj": "shared_down",
            "backbone.layers.{layer}.mixer.switch_mlp.fc1": stack("expert_up"),
            "backbone.layers.{layer}.mixer.switch_mlp.fc2": stack("expert_down"),
        },
        types={"router": mlx.FLOAT},
        keys={
            "attention_bias": written(False),
            "mamba_proj_bias": written(lambda f: bool(f.get("use_bias"))),
        },
        head="stored",
    ),
    megatron=(
        Spelling(
            engine=megatron.HYBRID_MODEL,
            when=lambda facts: "moe" not in facts["layer_types"],
            rows=megatron.DECODER
            | megatron.MAMBA
            | {"decoder.layers.{layer}.mlp.linear_fc1": "up"},
            keys=_MEGATRON_KEYS,
            assumes=_MEGATRON_ASSUMES,
        ),
        Spelling(
            engine=megatron.HYBRID_MODEL,
            rows=megatron.DECODER
            | megatron.MAMBA
            | megatron.EXPERTS
            | megatron.MTP
            | {
                "decoder.layers.{layer}.mlp.linear_fc1": "up",
                "decoder.layers.{layer}.mlp.experts.local_experts.{expert}.linear_fc1": "expert_up",
                "decoder.layers.{layer}.mlp.shared_experts.linear_fc1": "shared_up",
                "decoder.layers.{layer}.mlp.fc1_latent_proj": "latent_down",
                "decoder.layers.{layer}.mlp.fc2_latent_proj": "latent_up",
            },
            keys={
                **_MEGATRON_KEYS,
                "moe_layer_freq": None,
                "moe_latent_size": replace(int_key("moe_latent_size"), nullable=True),
            },
            assumes=_MEGATRON_ASSUMES,
        ),
    ),
)

FAMILIES = [NEMOTRON_H]
