"""Mixers that keep a state in place of attention."""

from refold.errors import RefoldError
from refold.model.config import Config
from refold.model.part import Part, count, roles
from refold.model.traits import Trait

LINEAR = "linear_attention"  # among `layer_types`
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
