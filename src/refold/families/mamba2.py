"""Mamba2: state spaces with heads."""

import math

from refold.spellings import Family, Spelling, gguf, hf, join, mamba, mlx, parts, shaped, written

MAMBA2 = Family(
    name="mamba2",
    architecture="Mamba2ForCausalLM",
    releases=("Mamba2", "Codestral Mamba"),
    tower=parts.decoder(parts.ALWAYS_CAUSAL, parts.ATTN_NORM, parts.MAMBA2),
    defaults={
        "hidden_act": "silu",
        "rms_norm_eps": 1e-05,
        "vocab_size": 32768,
        "hidden_size": 4096,
        "num_hidden_layers": 64,
        "tie_word_embeddings": False,
        "mamba_d_state": 128,
        "mamba_d_conv": 4,
        "mamba_expand": 2,
        "mamba_conv_bias": True,
        "mamba_n_heads": 128,
        "mamba_d_head": 64,
        "mamba_n_groups": 8,
    },
    biases={
        "conv_x conv_b conv_c": "mamba_conv_bias",
        "ssm_gate ssm_x ssm_b ssm_c ssm_dt": "use_bias",
        "ssm_o": "use_bias",
    },
    renamed={
        "layer_norm_epsilon": "rms_norm_eps",
        "conv_kernel": "mamba_d_conv",
        "expand": "mamba_expand",
        "use_conv_bias": "mamba_conv_bias",
        "state_size": "mamba_d_state",
        "num_heads": "mamba_n_heads",
        "head_dim": "mamba_d_head",
        "n_groups": "mamba_n_groups",
    },
    hf=Spelling(
        engine="models/mamba2",
        stops_at={"transformers": hf.PACKED},
        rows=mamba.HF_BACKBONE_2 | {"lm_head": "head"},
        older=({"backbone.embedding": "embed"},),
    ),
    gguf=Spelling(
        engine="src/models/mamba2.cpp",
        rows=gguf.DECODER | mamba.GGUF_ROWS_2,
        older=(mamba.GGUF_ONE_GROUP,),
        keys={
            **mamba.GGUF_KEYS_2,
            **mamba.GGUF_NO_ATTENTION,
            # Build 9222 takes the number of Mamba heads from here, though its converter writes 0.
            "attention.head_count": written(lambda f: f["mamba_n_heads"]),
        },
        assumes={**mamba.GGUF_ASSUMES_2, **mamba.GGUF_TWICE_AS_WIDE},
        biases="conv_x conv_b conv_c",
    ),
    mlx=Spelling(
        engine="models/mamba2.py",
        rows=mamba.HF_BACKBONE_2
        | {
            "lm_head": "head",
            "backbone.layers.{layer}.mixer.conv1d": shaped(
                join("conv_x conv_b conv_c"), "... | kernel | 1"
            ),
        },
        keys={
            "time_step_limit": written(mlx.time_step_limit),
            "intermediate_size": written(
                lambda facts: facts["mamba_n_heads"] * facts["mamba_d_head"]
            ),
            "time_step_rank": written(lambda facts: math.ceil(facts["hidden_size"] / 16)),
        },
        assumes={"rms_norm_eps": 1e-05, **mlx.ONE_MAMBA_GROUP},
    ),
)

FAMILIES = [MAMBA2]
