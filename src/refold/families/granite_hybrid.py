"""Granite 4: Mamba2 in most layers, and a shared MLP that may have experts beside it."""

from dataclasses import replace

from refold.families.bamba import is_bamba
from refold.spellings import (
    Config,
    ConfigKey,
    Document,
    Facts,
    Family,
    Spelling,
    gguf,
    granite,
    hf,
    int_key,
    join,
    mamba,
    mlx,
    parts,
    shaped,
    stack,
    unused,
    written,
)


def _rotates(facts: Facts) -> bool:
    return bool(facts["position_embedding_type"] == "rope")


def _is_granite_3(facts: Config) -> bool:
    layers = range(facts["num_hidden_layers"])
    return _rotates(facts) and not any(
        parts.recurs(facts | {parts.LAYER: layer}) for layer in layers
    )


_WIDTH = replace(
    int_key("shared_intermediate_size", required=True),
    decode=lambda n, _: {"shared_intermediate_size": n, "intermediate_size": n},
)


def _is_granite_4(keys: Document) -> bool:
    return gguf.has_one_size(keys) and not is_bamba(keys)


_HF_ROWS = (
    hf.DECODER
    | mamba.HF_HYBRID_2
    | {
        "model.layers.{layer}.shared_mlp.input_linear": join("shared_gate shared_up"),
        "model.layers.{layer}.shared_mlp.output_linear": "shared_down",
        # Without experts the shared MLP is the only one, under the same names.
        "model.layers.{layer}.shared_mlp.input_linear.{weight|bias}": join("gate up"),
        "model.layers.{layer}.shared_mlp.output_linear.{weight|bias}": "down",
    }
)

GRANITE_HYBRID = Family(
    name="granitemoehybrid",
    architecture="GraniteMoeHybridForCausalLM",
    releases=("Granite 4",),
    tower=parts.decoder(
        (
            parts.ATTN_NORM,
            parts.When(
                parts.recurs,
                parts.MAMBA2,
                parts.attention(positions=parts.When(_rotates, parts.ROTARY)),
            ),
            parts.MLP_NORM,
        ),
        parts.When(
            "num_local_experts",
            (
                parts.experts(norm_topk_prob=True),
                parts.When(
                    "shared_intermediate_size", parts.shared_expert("shared_intermediate_size")
                ),
            ),
            parts.Varying(parts.mlp(), {"intermediate_size": "shared_intermediate_size"}),
        ),
    ),
    defaults={
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-06,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "embedding_multiplier": 1.0,
        "residual_multiplier": 1.0,
        "attention_multiplier": 1.0,
        "logits_scaling": 1.0,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "mamba_d_state": 256,
        "mamba_d_conv": 4,
        "mamba_expand": 2,
        "mamba_conv_bias": True,
        "mamba_n_heads": 128,
        "mamba_d_head": None,
        "mamba_n_groups": 1,
        "shared_intermediate_size": 1024,
        "position_embedding_type": None,
        "layer_types": None,
    },
    biases={
        "q k v o": "attention_bias",
        "conv_x conv_b conv_c": "mamba_conv_bias",
        "ssm_gate ssm_x ssm_b ssm_c ssm_dt": "mamba_proj_bias",
        "ssm_o": "mamba_proj_bias",
    },
    derive=lambda f: {"layer_types": f["layer_types"] or [parts.LINEAR] * f["num_hidden_layers"]},
    hf=Spelling(
        engine="models/granitemoehybrid",
        rows=_HF_ROWS,
        forms={
            "fused": {
                "model.layers.{layer}.block_sparse_moe.router.layer": "router",
                "model.layers.{layer}.block_sparse_moe.input_linear": stack(
                    join("expert_gate expert_up")
                ),
                "model.layers.{layer}.block_sparse_moe.output_linear": stack("expert_down"),
            },
        },
        older=(
            {
                "model.layers.{layer}.block_sparse_moe.router": "router",
                "model.layers.{layer}.block_sparse_moe.experts.gate_up_proj{|}": stack(
                    join("expert_gate expert_up")
                ),
                "model.layers.{layer}.block_sparse_moe.experts.down_proj{|}": stack("expert_down"),
            },
        ),
        state_dict="older",
    ),
    gguf=(
        Spelling(
            name="granite",
            engine="src/models/granite.cpp",
            when=lambda f: not f["num_local_experts"] and _is_granite_3(f),
            borrowed=True,
            rows=gguf.DECODER | gguf.EXPERTS | gguf.INTERLEAVED_QK,
            keys={**granite.GGUF_KEYS, "feed_forward_length": _WIDTH},
            assumes={
                "layer_types": unused(),
                "position_embedding_type": unused(),
                "shared_intermediate_size": unused(),
                "num_local_experts": unused(),
                "num_experts_per_tok": unused(),
                "mamba_n_heads": unused(),
            },
            biases="q k v o",
        ),
        Spelling(
            name="granitehybrid",
            engine="src/models/granite-hybrid.cpp",
            when=lambda f: not f["num_local_experts"],
            claims=lambda keys: _is_granite_4(keys) and not (keys.get("expert_count")),
            rows=gguf.DECODER | gguf.EXPERTS | mamba.GGUF_ROWS_2 | gguf.INTERLEAVED_QK,
            older=(mamba.GGUF_ONE_GROUP,),
            keys={
                **granite.GGUF_KEYS,
                "rope.scaling.finetuned": ConfigKey(
                    "position_embedding_type",
                    bool,
                    True,
                    encode=_rotates,
                    decode=lambda rotates, _: {
                        "position_embedding_type": "rope" if rotates else "nope"
                    },
                ),
                "feed_forward_length": _WIDTH,
                **mamba.GGUF_KEYS_2,
                **gguf.attention_layers(
                    lambda x, _: {"layer_types": ["attention" if a else "mamba" for a in x]}
                ),
            },
            assumes={
                "num_local_experts": 0,
                "num_experts_per_tok": 0,
                **mamba.GGUF_ASSUMES_2,
                **mamba.GGUF_TWICE_AS_WIDE,
            },
            biases="conv_x conv_b conv_c q k v o",
        ),
        Spelling(
            name="granitemoe",
            engine="src/models/granite-moe.cpp",
            when=lambda f: f["num_local_experts"] and _is_granite_3(f),
            borrowed=True,
            rows=gguf.DECODER | gguf.EXPERTS | gguf.INTERLEAVED_QK,
            keys={
                **granite.GGUF_KEYS,
                **gguf.EXPERT_COUNTS,
                "expert_shared_feed_forward_length": int_key("shared_intermediate_size", 0),
            },
            assumes={
                "layer_types": unused(),
                "position_embedding_type": unused(),
                "shared_intermediate_size": unused(),
                "num_local_experts": unused(),
                "num_experts_per_tok": unused(),
                "mamba_n_heads": unused(),
            },
            biases="q k v o",
        ),
        Spelling(
            name="granitehybrid",
            engine="src/models/granite-hybrid.cpp",
            when=lambda f: f["num_local_experts"],
            claims=lambda keys: _is_granite_4(keys) and bool(keys.get("expert_count")),
            rows=gguf.DECODER | gguf.EXPERTS | mamba.GGUF_ROWS_2 | gguf.INTERLEAVED_QK,
            older=(mamba.GGUF_ONE_GROUP,),
            keys={
                **granite.GGUF_KEYS,
                "rope.scaling.finetuned": ConfigKey(
                    "position_embedding_type",
                    bool,
                    True,
                    encode=_rotates,
                    decode=lambda rotates, _: {
                        "position_embedding_type": "rope" if rotates else "nope"
                    },
                ),
                **gguf.EXPERT_COUNTS,
                "expert_shared_feed_forward_length": int_key("shared_intermediate_size", 0),
                **mamba.GGUF_KEYS_2,
                **gguf.attention_layers(
                    lambda x, _: {"layer_types": ["attention" if a else "mamba" for a in x]}
                ),
            },
            assumes={**mamba.GGUF_ASSUMES_2, **mamba.GGUF_TWICE_AS_WIDE},
            biases="conv_x conv_b conv_c q k v o",
        ),
    ),
    mlx=Spelling(
        engine="models/granitemoehybrid.py",
        rows=_HF_ROWS
        | hf.DECODER
        | {
            "model.layers.{layer}.mamba.conv1d": shaped(
                join("conv_x conv_b conv_c"), "... | kernel | 1"
            ),
            "model.layers.{layer}.block_sparse_moe.router.layer": "router",
            "model.layers.{layer}.block_sparse_moe.switch_mlp.gate_proj": stack("expert_gate"),
            "model.layers.{layer}.block_sparse_moe.switch_mlp.up_proj": stack("expert_up"),
            "model.layers.{layer}.block_sparse_moe.switch_mlp.down_proj": stack("expert_down"),
        },
        types={"router": mlx.EIGHT_BITS},
        keys={
            "time_step_limit": written(mlx.time_step_limit),
            "layer_types": written(
                lambda facts: [
                    "attention" if kind in (parts.FULL, "attention") else "mamba"
                    for kind in facts["layer_types"]
                ]
            ),
            "position_embedding_type": written(
                lambda facts: facts["position_embedding_type"] or "nope"
            ),
            # Without experts, mlx-lm takes this for the size of the MLP, and transformers the other.
            "intermediate_size": written(
                lambda f: f[
                    "intermediate_size" if f["num_local_experts"] else "shared_intermediate_size"
                ]
            ),
            **granite.MLX_KEYS,
        },
        engine_keys={"mlp_bias": False},
        assumes={**mlx.EVEN_HEADS, **mlx.ONE_MAMBA_GROUP},
    ),
)

FAMILIES = [GRANITE_HYBRID]
