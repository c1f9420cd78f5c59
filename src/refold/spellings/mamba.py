"""Mamba and Mamba2 layers, in each layout."""

from refold.model.assumptions import Assumptions, wrong_if
from refold.model.keys import ConfigKey, Keys, int_key, written
from refold.model.parts.mamba import CONV_BIAS, GROUPS, HEAD_SIZE, HEADS, INNER, KERNEL, RANK, STATE
from refold.model.rows import join, mapped, shaped, shared, stored
from refold.model.value_maps import NEGATIVE_EXP

# In a model whose every layer is one norm and one mixer.
HF_BACKBONE = shared(
    {
        "backbone.embeddings": "embed",
        "backbone.layers.{layer}.norm": "attn_norm",
        "backbone.norm_f": "final_norm",
        "backbone.layers.{layer}.mixer.in_proj": join("ssm_x ssm_gate"),
        "backbone.layers.{layer}.mixer.conv1d": shaped("conv_x", "... | 1 | kernel"),
        "backbone.layers.{layer}.mixer.x_proj": join("ssm_dt ssm_b ssm_c"),
        "backbone.layers.{layer}.mixer.dt_proj": "ssm_dt_up",
        "backbone.layers.{layer}.mixer.A_log{|}": "a_log",
        "backbone.layers.{layer}.mixer.D{|}": "ssm_skip",
        "backbone.layers.{layer}.mixer.out_proj": "ssm_o",
    }
)
HF_BACKBONE_2 = shared(
    {
        "backbone.embeddings": "embed",
        "backbone.layers.{layer}.norm": "attn_norm",
        "backbone.norm_f": "final_norm",
        "backbone.layers.{layer}.mixer.in_proj": join("ssm_gate ssm_x ssm_b ssm_c ssm_dt"),
        "backbone.layers.{layer}.mixer.conv1d": shaped(
            join("conv_x conv_b conv_c"), "... | 1 | kernel"
        ),
        "backbone.layers.{layer}.mixer.dt_bias{|}": "dt_bias",
        "backbone.layers.{layer}.mixer.A_log{|}": "a_log",
        "backbone.layers.{layer}.mixer.D{|}": "ssm_skip",
        "backbone.layers.{layer}.mixer.norm": "ssm_norm",
        "backbone.layers.{layer}.mixer.out_proj": "ssm_o",
    }
)
# In a hybrid. Bamba and Falcon-H1 took over Jamba's names around the mixer.
HF_JAMBA = shared(
    {
        "model.layers.{layer}.pre_ff_layernorm": "mlp_norm",
        "model.layers.{layer}.feed_forward.gate_proj": "gate",
        "model.layers.{layer}.feed_forward.up_proj": "up",
        "model.layers.{layer}.feed_forward.down_proj": "down",
        "model.final_layernorm": "final_norm",
    }
)
HF_HYBRID_2 = shared(
    {
        "model.layers.{layer}.mamba.in_proj": join("ssm_gate ssm_x ssm_b ssm_c ssm_dt"),
        "model.layers.{layer}.mamba.conv1d": shaped(
            join("conv_x conv_b conv_c"), "... | 1 | kernel"
        ),
        "model.layers.{layer}.mamba.dt_bias{|}": "dt_bias",
        "model.layers.{layer}.mamba.A_log{|}": "a_log",
        "model.layers.{layer}.mamba.D{|}": "ssm_skip",
        "model.layers.{layer}.mamba.norm": "ssm_norm",
        "model.layers.{layer}.mamba.out_proj": "ssm_o",
    }
)
GGUF_ROWS = shared(
    {
        "blk.{layer}.ssm_in": join("ssm_x ssm_gate"),
        "blk.{layer}.ssm_conv1d": "conv_x",
        "blk.{layer}.ssm_x": join("ssm_dt ssm_b ssm_c"),
        "blk.{layer}.ssm_dt_norm": "ssm_dt_norm",
        "blk.{layer}.ssm_b_norm": "ssm_b_norm",
        "blk.{layer}.ssm_c_norm": "ssm_c_norm",
        "blk.{layer}.ssm_dt": "ssm_dt_up",
        "blk.{layer}.ssm_a{|}": mapped("a_log", NEGATIVE_EXP),
        "blk.{layer}.ssm_d{|}": "ssm_skip",
        "blk.{layer}.ssm_out": "ssm_o",
    }
)
GGUF_ROWS_2 = shared(
    {
        "blk.{layer}.ssm_in": join("ssm_gate ssm_x ssm_b ssm_c ssm_dt"),
        "blk.{layer}.ssm_conv1d": join("conv_x conv_b conv_c"),
        "blk.{layer}.ssm_dt.bias{|}": "dt_bias",
        "blk.{layer}.ssm_a{|}": mapped(stored("a_log", "... | 1"), NEGATIVE_EXP),
        "blk.{layer}.ssm_d{|}": stored("ssm_skip", "... | 1"),
        "blk.{layer}.ssm_norm": shaped("ssm_norm", "ssm_group | ..."),
        "blk.{layer}.ssm_out": "ssm_o",
    }
)
GGUF_ONE_GROUP = shared(
    {"blk.{layer}.ssm_norm": "ssm_norm"}
)  # llama-quantize leaves out a lone group's axis

_KEYS: Keys = {
    "ssm.conv_kernel": int_key(KERNEL, required=True),
    "ssm.state_size": int_key(STATE, required=True),
}
GGUF_KEYS: Keys = {
    **_KEYS,
    "ssm.inner_size": int_key(INNER, required=True),
    "ssm.time_step_rank": int_key(RANK, required=True),
}
GGUF_KEYS_2: Keys = {
    **_KEYS,
    "ssm.group_count": int_key(GROUPS, required=True),
    "ssm.time_step_rank": int_key(HEADS, required=True),
    "ssm.inner_size": ConfigKey(
        HEAD_SIZE,
        int,
        required=True,
        encode=lambda facts: facts[HEADS] * facts[HEAD_SIZE],
        decode=lambda inner, facts: {HEAD_SIZE: inner // facts[HEADS]},
    ),
}
GGUF_NO_ATTENTION: Keys = {
    "context_length": written(2**20),
    "attention.value_length": None,
    "feed_forward_length": written(0),
    "attention.head_count": written(0),
}

# llama.cpp, src/models/mamba-base.cpp.
_TWICE = "needs Mamba layers twice as wide as the hidden size, and these are not"
_CONV_BIAS = wrong_if(
    lambda facts: not facts[CONV_BIAS], "needs a bias on the convolution, and this model has none"
)
GGUF_ASSUMES: Assumptions = {
    CONV_BIAS: _CONV_BIAS,
    "mamba_expand": wrong_if(lambda facts: facts[INNER] != 2 * facts["hidden_size"], _TWICE),
}
GGUF_ASSUMES_2: Assumptions = {
    CONV_BIAS: _CONV_BIAS,
    STATE: wrong_if(
        lambda facts: facts[HEADS] * facts[HEAD_SIZE] % facts[STATE],
        "needs Mamba layers whose width is a multiple of their state size, and this is not",
    ),
}
GGUF_TWICE_AS_WIDE: Assumptions = {
    "mamba_expand": wrong_if(lambda f: f[HEADS] * f[HEAD_SIZE] != 2 * f["hidden_size"], _TWICE)
}
