"""Mixers that keep a state in place of attention."""

from refold.basics.errors import RefoldError
from refold.model.config import Config
from refold.model.part import Part, count, of_kind, roles
from refold.model.traits import Trait

LINEAR = "linear_attention"  # among `layer_types`
recurs = of_kind((LINEAR, "mamba", "conv"))  # tests for a layer that has no attention
_KEYS, _VALUES, _HEADS = "key_head* key_dim", "key_head* repeat value_dim", "key_head* repeat"


def _repeats(facts: Config) -> int:
    values, keys = (count(facts, f"linear_num_{kind}_heads") for kind in ("value", "key"))
    if values % keys:
        raise RefoldError(
            f"The config cannot be right: {keys} linear key heads cannot share {values} value "
            "heads. Correct it, or use --set."
        )
    return values // keys


# `repeat` counts the value heads of one key head.
GATED_DELTA_NET = Part(
    roles(
        lin_q=f"{_KEYS} | hidden",
        lin_k=f"{_KEYS} | hidden",
        lin_v=f"{_VALUES} | hidden",
        lin_gate=f"{_VALUES} | hidden",
    )
    | roles(Trait.SENSITIVE, lin_beta=f"{_HEADS} | hidden", lin_alpha=f"{_HEADS} | hidden")
    | roles(
        Trait.FLOAT32,
        conv_q=f"{_KEYS} | kernel",
        conv_k=f"{_KEYS} | kernel",
        conv_v=f"{_VALUES} | kernel",
        dt_bias=_HEADS,
        a_log=_HEADS,
    )
    | roles(Trait.NORM | Trait.UNSHIFTED, lin_norm="value_dim")
    | roles(lin_o=f"hidden | {_VALUES}"),
    {
        "hidden": "hidden_size",
        "key_head": "linear_num_key_heads",
        "repeat": _repeats,
        "key_dim": "linear_key_head_dim",
        "value_dim": "linear_value_head_dim",
        "kernel": "linear_conv_kernel_dim",
    },
    ("linear_num_value_heads",),
)

# A convolution over a few positions, with a gate before it and another after it.
SHORT_CONVOLUTION = Part(
    roles(conv_in_gate="channel* | hidden", conv_out_gate="channel* | hidden")
    | roles(conv_in="channel* | hidden")
    | roles(Trait.FLOAT32, conv="channel* | kernel")
    | roles(conv_out="hidden | channel*"),
    {"hidden": "hidden_size", "channel": "hidden_size", "kernel": "conv_L_cache"},
)

# Kimi's delta attention. Each channel has its own decay, and both gates pass through a low rank.
_CHANNELS = "lin_head* lin_dim"
KIMI_DELTA = Part(
    # vLLM makes one matrix of these three, `decay_down` and `lin_beta`, so all stay in floats.
    roles(Trait.SENSITIVE, **dict.fromkeys("qkv", f"{_CHANNELS} | hidden"))
    | roles(Trait.FLOAT32, **{f"conv_{name}": f"{_CHANNELS} | kernel" for name in "qkv"})
    | roles(Trait.SENSITIVE, decay_down="rank | hidden", decay_up=f"{_CHANNELS} | rank")
    | roles(dt_bias=_CHANNELS, a_log="lin_head*")
    | roles(Trait.SENSITIVE, lin_beta="lin_head* | hidden")
    | roles(Trait.SENSITIVE, lin_gate_down="rank | hidden", lin_gate_up=f"{_CHANNELS} | rank")
    | roles(Trait.NORM, lin_norm="lin_dim")
    | roles(o=f"hidden | {_CHANNELS}"),
    {
        "hidden": "hidden_size",
        "lin_head": "linear_num_heads",
        "lin_dim": "linear_head_dim",
        "rank": "linear_head_dim",
        "kernel": "linear_conv_kernel_dim",
    },
)


# MiniMax's. Its state decays at a rate that follows from the numbers of the head and the layer.
_EACH_VALUE = "key_head* value_dim"
LIGHTNING = Part(
    roles(lin_q=f"{_KEYS} | hidden", lin_k=f"{_KEYS} | hidden")
    | roles(lin_v=f"{_EACH_VALUE} | hidden", lin_gate=f"{_EACH_VALUE} | hidden")
    | roles(Trait.NORM, lin_norm=_EACH_VALUE)
    | roles(lin_o=f"hidden | {_EACH_VALUE}"),
    {
        "hidden": "hidden_size",
        "key_head": "num_attention_heads",
        "key_dim": "head_dim",
        "value_dim": "head_dim",
    },
)
