"""Mamba: nothing but state spaces."""

from refold.spellings import Family, Spelling, gguf, mamba, parts, shaped

MAMBA = Family(
    name="mamba",
    architecture="MambaForCausalLM",
    releases=("Mamba",),
    tower=parts.decoder(parts.ALWAYS_CAUSAL, parts.ATTN_NORM, parts.MAMBA),
    defaults={
        "hidden_act": "silu",
        "rms_norm_eps": 1e-05,
        "vocab_size": 50280,
        "hidden_size": 768,
        "num_hidden_layers": 32,
        "tie_word_embeddings": True,
        "mamba_d_state": 16,
        "mamba_d_conv": 4,
        "mamba_expand": 2,
        "mamba_conv_bias": True,
        "mamba_dt_rank": None,
    },
    biases={
        "conv_x": "mamba_conv_bias",
        "ssm_dt_up": True,
        "ssm_x ssm_gate ssm_o": "use_bias",
    },
    renamed={
        "layer_norm_epsilon": "rms_norm_eps",
        "conv_kernel": "mamba_d_conv",
        "expand": "mamba_expand",
        "use_conv_bias": "mamba_conv_bias",
        "state_size": "mamba_d_state",
        "intermediate_size": "mamba_d_ssm",
        "time_step_rank": "mamba_dt_rank",
    },
    hf=Spelling(
        engine="models/mamba",
        rows=mamba.HF_BACKBONE | {"lm_head": "head"},
        older=({"backbone.embedding": "embed"},),
    ),
    gguf=Spelling(
        engine="src/models/mamba.cpp",
        claims=lambda k: not k.get("ssm.dt_b_c_rms"),
        rows=gguf.DECODER | mamba.GGUF_ROWS,
        keys={**mamba.GGUF_KEYS, **mamba.GGUF_NO_ATTENTION},
        assumes=mamba.GGUF_ASSUMES,
        biases="conv_x",
    ),
    mlx=Spelling(
        engine="models/mamba.py",
        rows=mamba.HF_BACKBONE
        | {
            "lm_head": "head",
            "backbone.layers.{layer}.mixer.conv1d": shaped("conv_x", "... | kernel | 1"),
        },
        engine_keys={"use_bcdt_rms": False},
        assumes={"rms_norm_eps": 1e-05},
    ),
)

FAMILIES = [MAMBA]
