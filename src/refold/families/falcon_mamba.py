"""Falcon Mamba: Mamba, with norms that have no weights on the step, B and C."""

from refold.spellings import Family, Spelling, computed, gguf, mamba, parts, shaped

FALCON_MAMBA = Family(
    name="falcon_mamba",
    architecture="FalconMambaForCausalLM",
    releases=("Falcon Mamba",),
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
        "mixer_rms_eps": 1e-06,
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
        engine="models/falcon_mamba",
        rows=mamba.HF_BACKBONE | {"lm_head": "head"},
        older=({"backbone.embedding": "embed"},),
    ),
    gguf=Spelling(
        name="mamba",
        engine="src/models/mamba.cpp",
        claims=lambda keys: bool(keys.get("ssm.dt_b_c_rms")),
        rows=gguf.DECODER | mamba.GGUF_ROWS,
        keys={
            **mamba.GGUF_KEYS,
            **mamba.GGUF_NO_ATTENTION,
            "ssm.dt_b_c_rms": computed(True, bool),
        },
        assumes={
            "mixer_rms_eps": lambda facts: facts["rms_norm_eps"],
            **mamba.GGUF_ASSUMES,
        },
        biases="conv_x",
    ),
    mlx=Spelling(
        engine="models/mamba.py",
        rows=mamba.HF_BACKBONE
        | {
            "lm_head": "head",
            "backbone.layers.{layer}.mixer.conv1d": shaped("conv_x", "... | kernel | 1"),
        },
        assumes={"rms_norm_eps": 1e-05},
    ),
)

FAMILIES = [FALCON_MAMBA]
