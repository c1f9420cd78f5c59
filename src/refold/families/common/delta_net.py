"""What Qwen3-Next and its successors share: a gated delta net in most layers, gated attention in
the others, and a prediction layer under `mtp`."""

from collections.abc import Callable
from typing import Any

from refold.families.common.gguf import MLP_NORM_AFTER_ATTENTION, Limit
from refold.families.common.gguf_keys import Keys
from refold.families.common.hf import FUSED_EXPERTS, LAYER, SPLIT_EXPERTS
from refold.model.config import Config
from refold.model.mapping.config_map import ConfigKey, Facts, only_read, whole
from refold.model.mapping.table import Row, Rows, Table, as_row, join, mapped, order, shaped
from refold.model.mapping.value_maps import NEGATIVE_EXP
from refold.model.part import Parts, Tower, When, of_kind
from refold.model.parts.attention import attention
from refold.model.parts.decoder import decoder
from refold.model.parts.norms import ATTN_NORM, MLP_NORM, rms_norms
from refold.model.parts.positions import FULL, full_every
from refold.model.parts.recurrent import GATED_DELTA_NET, LINEAR

_HEADS, _SIZE = "linear_num_value_heads", "linear_value_head_dim"
DEFAULTS: Facts = {
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "layer_types": None,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_num_key_heads": 16,
    _SIZE: 128,
    _HEADS: 32,
    "mtp_num_hidden_layers": 1,
}
BIASES = {"q q_gate k v o": "attention_bias"}
PREDICTION_PREFIX = "mtp.layers.{prediction}."
QKV, _CONV = join("lin_q lin_k lin_v"), join("conv_q conv_k conv_v")
_QUERY_AND_GATE = join("q q_gate", per="head")
HF_ROWS: Table = {
    "model.layers.{layer}.self_attn.q_proj": _QUERY_AND_GATE,
    "model.layers.{layer}.linear_attn.in_proj_qkv": QKV,
    "model.layers.{layer}.linear_attn.in_proj_z": "lin_gate",
    "model.layers.{layer}.linear_attn.in_proj_b": "lin_beta",
    "model.layers.{layer}.linear_attn.in_proj_a": "lin_alpha",
    "model.layers.{layer}.linear_attn.conv1d": shaped(_CONV, "... | 1 | kernel"),
    "model.layers.{layer}.linear_attn.dt_bias{|}": "dt_bias",
    "model.layers.{layer}.linear_attn.A_log{|}": "a_log",
    "model.layers.{layer}.linear_attn.norm": "lin_norm",
    "model.layers.{layer}.linear_attn.out_proj": "lin_o",
    "mtp.pre_fc_norm_embedding": "next_embed_norm",
    "mtp.pre_fc_norm_hidden": "next_hidden_norm",
    "mtp.fc": "next_join",
    "mtp.norm": "next_final_norm",
}


# The first releases fuse the experts of every layer but the prediction layer.
HALF_FUSED_EXPERTS = {**FUSED_EXPERTS} | {
    name.replace(LAYER, PREDICTION_PREFIX): row for name, row in SPLIT_EXPERTS.items()
}


def gguf_rows(arranged: Callable[[Row | str], Row] = as_row) -> Rows:
    """Return llama.cpp's rows, with `arranged` applied to each that has value heads."""
    return {
        **MLP_NORM_AFTER_ATTENTION,
        "blk.{layer}.attn_q": _QUERY_AND_GATE,
        "blk.{layer}.attn_qkv": arranged(QKV),
        "blk.{layer}.attn_gate": arranged("lin_gate"),
        "blk.{layer}.ssm_beta": arranged("lin_beta"),
        "blk.{layer}.ssm_alpha": arranged("lin_alpha"),
        "blk.{layer}.ssm_conv1d": arranged(_CONV),
        "blk.{layer}.ssm_dt.bias{|}": arranged("dt_bias"),
        "blk.{layer}.ssm_a{|}": mapped(arranged("a_log"), NEGATIVE_EXP),
        "blk.{layer}.ssm_norm": "lin_norm",
        "blk.{layer}.ssm_out": arranged("lin_o"),
    }


def tiled(row: Row | str) -> Row:
    """llama.cpp repeats the whole run of key heads, where transformers repeats each in place."""
    return order(row, "repeat key_head")


TILED_AND_JOINED: Table = {
    "blk.{layer}.attn_qkv_gate": tiled(join("lin_q lin_k lin_v lin_gate")),
    "blk.{layer}.ssm_beta_alpha": tiled(join("lin_beta lin_alpha")),
}


def _listed_layers(recurrent: Any, facts: Facts) -> Config:
    layers = range(facts["num_hidden_layers"])
    return {"layer_types": [LINEAR if recurrent[layer] else FULL for layer in layers]}


GGUF_KEYS: Keys = {
    "ssm.conv_kernel": whole("linear_conv_kernel_dim", required=True),
    "ssm.state_size": whole("linear_key_head_dim", required=True),
    "ssm.group_count": whole("linear_num_key_heads", required=True),
    "ssm.time_step_rank": whole(_HEADS, required=True),
    "ssm.inner_size": ConfigKey(
        _SIZE,
        int,
        encode=lambda f: f[_SIZE] * f[_HEADS],
        decode=lambda n, f: {_SIZE: n // f[_HEADS]},
    ),
    # Only newer builds obey this list, so a model that needs it is not written.
    "attention.recurrent_layers": only_read(ConfigKey("layer_types", list, decode=_listed_layers)),
    "full_attention_interval": ConfigKey(
        "layer_types",
        int,
        4,
        encode=lambda facts: [*facts["layer_types"], FULL].index(FULL) + 1,
        decode=lambda period, facts: {"layer_types": full_every(period, dict(facts), LINEAR)},
    ),
}
EQUAL_HEAD_SIZES = Limit(
    lambda facts: facts["linear_key_head_dim"] != facts[_SIZE],
    "needs linear key and value heads of one size, and these are not",
)


def tower(feed_forward: Parts) -> Tower:
    full = attention(qk_norm="shared", gate=True)
    return decoder(
        (ATTN_NORM, When(of_kind(LINEAR), GATED_DELTA_NET, full), MLP_NORM, feed_forward),
        norms=rms_norms(offset=1.0),
        prediction=("mtp_num_hidden_layers", (ATTN_NORM, full, MLP_NORM, feed_forward)),
    )


def layer_types(facts: Config) -> Config:
    return {"layer_types": full_every(facts["full_attention_interval"], facts, LINEAR)}
