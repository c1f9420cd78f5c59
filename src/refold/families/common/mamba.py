"""The names and keys that the families with Mamba or Mamba2 layers share."""

from collections.abc import Mapping

from refold.families.common.gguf import InGguf, Limit
from refold.families.common.gguf_keys import Keys
from refold.model.family import Switches
from refold.model.mapping.config_map import ConfigKey, Facts, whole
from refold.model.mapping.table import Table, join, mapped, shaped, under
from refold.model.mapping.value_maps import NEGATIVE_EXP
from refold.model.parts.mamba import CONV_BIAS, GROUPS, HEAD_SIZE, HEADS, INNER, KERNEL, RANK, STATE

DEFAULTS: Facts = {STATE: 16, KERNEL: 4, "mamba_expand": 2, CONV_BIAS: True, RANK: None}
DEFAULTS_2: Facts = {STATE: 256, KERNEL: 4, "mamba_expand": 2, CONV_BIAS: True}
DEFAULTS_2 = {**DEFAULTS_2, HEADS: 128, HEAD_SIZE: None, GROUPS: 1}
# The keys of the classes that began as Mamba's own, and the facts that they state.
RENAMED: Mapping[str, str] = {
    "layer_norm_epsilon": "rms_norm_eps",
    "conv_kernel": KERNEL,
    "expand": "mamba_expand",
    "use_conv_bias": CONV_BIAS,
}

_IN, _SELECTION = join("ssm_x ssm_gate"), join("ssm_dt ssm_b ssm_c")
_IN_2, _CONV_2 = join("ssm_gate ssm_x ssm_b ssm_c ssm_dt"), join("conv_x conv_b conv_c")
MIXER: Table = {
    "in_proj": _IN,
    "conv1d": shaped("conv_x", "... | 1 | kernel"),
    "x_proj": _SELECTION,
    "dt_layernorm": "ssm_dt_norm",
    "b_layernorm": "ssm_b_norm",
    "c_layernorm": "ssm_c_norm",
    "dt_proj": "ssm_dt_up",
    "A_log{|}": "a_log",
    "D{|}": "ssm_skip",
    "out_proj": "ssm_o",
}
MIXER_2: Table = {
    "in_proj": _IN_2,
    "conv1d": shaped(_CONV_2, "... | 1 | kernel"),
    "dt_bias{|}": "dt_bias",
    "A_log{|}": "a_log",
    "D{|}": "ssm_skip",
    "norm": "ssm_norm",
    "out_proj": "ssm_o",
}
# Jamba's names around the mixer, which Bamba and Falcon-H1 took over.
JAMBA_ROWS: Table = {
    "model.layers.{layer}.pre_ff_layernorm": "mlp_norm",
    "model.layers.{layer}.feed_forward.gate_proj": "gate",
    "model.layers.{layer}.feed_forward.up_proj": "up",
    "model.layers.{layer}.feed_forward.down_proj": "down",
    "model.final_layernorm": "final_norm",
}


def backbone(mixer: Table, root: str = "backbone") -> Table:
    """Return the rows of a model whose every layer is one norm and one mixer."""
    rows = {"embeddings": "embed", "layers.{layer}.norm": "attn_norm", "norm_f": "final_norm"}
    return under(f"{root}.", {**rows, **under("layers.{layer}.mixer.", mixer)})


def biases(projections: str) -> Switches:
    """Return a Mamba layer's biases. The fact `projections` switches those of the two ends."""
    return {"conv_x": CONV_BIAS, "ssm_dt_up": True, "ssm_x ssm_gate ssm_o": projections}


def biases_2(inward: str, outward: str | None = None) -> Switches:
    convolution = {" ".join(_CONV_2.roles): CONV_BIAS}
    return convolution | {" ".join(_IN_2.roles): inward, "ssm_o": outward or inward}


_KEYS: Keys = {
    "ssm.conv_kernel": whole(KERNEL, required=True),
    "ssm.state_size": whole(STATE, required=True),
}
_NEEDS_BIAS = Limit(
    lambda facts: not facts[CONV_BIAS], "needs a bias on the convolution, and this model has none"
)
_TWICE = "needs Mamba layers twice as wide as the hidden size, and these are not"
TWICE_AS_WIDE = Limit(lambda f: f[HEADS] * f[HEAD_SIZE] != 2 * f["hidden_size"], _TWICE)
GGUF = InGguf(
    "mamba",
    {
        "blk.{layer}.ssm_in": _IN,
        "blk.{layer}.ssm_conv1d": "conv_x",
        "blk.{layer}.ssm_x": _SELECTION,
        "blk.{layer}.ssm_dt_norm": "ssm_dt_norm",
        "blk.{layer}.ssm_b_norm": "ssm_b_norm",
        "blk.{layer}.ssm_c_norm": "ssm_c_norm",
        "blk.{layer}.ssm_dt": "ssm_dt_up",
        "blk.{layer}.ssm_a{|}": mapped("a_log", NEGATIVE_EXP),
        "blk.{layer}.ssm_d{|}": "ssm_skip",
        "blk.{layer}.ssm_out": "ssm_o",
    },
    {
        **_KEYS,
        "ssm.inner_size": whole(INNER, required=True),
        "ssm.time_step_rank": whole(RANK, required=True),
    },
    biases="conv_x",
    limits=(_NEEDS_BIAS, Limit(lambda f: f[INNER] != 2 * f["hidden_size"], _TWICE)),
)
GGUF_2 = InGguf(
    "mamba2",
    {
        "blk.{layer}.ssm_in": _IN_2,
        "blk.{layer}.ssm_conv1d": _CONV_2,
        "blk.{layer}.ssm_dt.bias{|}": "dt_bias",
        "blk.{layer}.ssm_a{|}": mapped(shaped("a_log", "... | 1"), NEGATIVE_EXP),
        "blk.{layer}.ssm_d{|}": shaped("ssm_skip", "... | 1"),
        "blk.{layer}.ssm_norm": shaped("ssm_norm", "ssm_group | ..."),
        "blk.{layer}.ssm_out": "ssm_o",
    },
    {
        **_KEYS,
        "ssm.group_count": whole(GROUPS, required=True),
        "ssm.time_step_rank": whole(HEADS, required=True),
        "ssm.inner_size": ConfigKey(
            HEAD_SIZE,
            int,
            required=True,
            encode=lambda f: f[HEADS] * f[HEAD_SIZE],
            decode=lambda inner, f: {HEAD_SIZE: inner // f[HEADS]},
        ),
    },
    older=({"blk.{layer}.ssm_norm": "ssm_norm"},),  # llama-quantize leaves out a lone group's axis
    biases=" ".join(_CONV_2.roles),
    limits=(
        _NEEDS_BIAS,
        Limit(
            lambda f: f[HEADS] * f[HEAD_SIZE] % f[STATE],
            "needs Mamba layers whose width is a multiple of their state size, and this is not",
        ),
    ),
)
