"""Qwen3.5: a gated delta net in three layers of four, and gated attention in the others."""

from refold.families.common.defaults import defaults
from refold.families.common.gguf import MLP_NORM_AFTER_ATTENTION, InGguf, Limit
from refold.families.common.gguf_keys import Keys, rope_sections
from refold.families.common.hf import ATTENTION_BIAS, InHf
from refold.mapping.config_map import ConfigKey, whole
from refold.mapping.table import Row, Table, join, mapped, order, shaped
from refold.mapping.value_maps import NEGATIVE_EXP
from refold.model.config import Config
from refold.model.family import Family
from refold.model.part import Parts, Tower, When, of_kind
from refold.model.parts.attention import attention
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import mlp
from refold.model.parts.norms import ATTN_NORM, MLP_NORM, rms_norms
from refold.model.parts.positions import FULL, full_every
from refold.model.parts.recurrent import GATED_DELTA_NET, LINEAR

_QKV, _CONV = join("lin_q lin_k lin_v"), join("conv_q conv_k conv_v")
_QUERY_AND_GATE = join("q q_gate", per="head")
HF_ROWS: Table = {
    "model.layers.{layer}.self_attn.q_proj": _QUERY_AND_GATE,
    "model.layers.{layer}.linear_attn.in_proj_qkv": _QKV,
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


def _tiled(row: Row | str) -> Row:
    """llama.cpp repeats the whole run of key heads, where transformers repeats each in place."""
    return order(row, "repeat key_head")


GGUF_ROWS: Table = {
    **MLP_NORM_AFTER_ATTENTION,
    "blk.{layer}.attn_q": _QUERY_AND_GATE,
    "blk.{layer}.attn_qkv": _tiled(_QKV),
    "blk.{layer}.attn_gate": _tiled("lin_gate"),
    "blk.{layer}.ssm_beta": _tiled("lin_beta"),
    "blk.{layer}.ssm_alpha": _tiled("lin_alpha"),
    "blk.{layer}.ssm_conv1d": _tiled(_CONV),
    "blk.{layer}.ssm_dt.bias{|}": _tiled("dt_bias"),
    "blk.{layer}.ssm_a{|}": mapped(_tiled("a_log"), NEGATIVE_EXP),
    "blk.{layer}.ssm_norm": "lin_norm",
    "blk.{layer}.ssm_out": _tiled("lin_o"),
}
_JOINED: Table = {
    "blk.{layer}.attn_qkv_gate": _tiled(join("lin_q lin_k lin_v lin_gate")),
    "blk.{layer}.ssm_beta_alpha": _tiled(join("lin_beta lin_alpha")),
}
_HEADS, _SIZE = "linear_num_value_heads", "linear_value_head_dim"
DELTA_NET_KEYS: Keys = {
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
    "full_attention_interval": ConfigKey(
        "layer_types",
        int,
        4,
        encode=lambda facts: [*facts["layer_types"], FULL].index(FULL) + 1,
        decode=lambda period, facts: {"layer_types": full_every(period, dict(facts), LINEAR)},
    ),
}
GGUF = InGguf(
    "qwen35",
    GGUF_ROWS,
    {**DELTA_NET_KEYS, "rope.dimension_sections": rope_sections(interleaved=True)},
    older=(_JOINED,),
    limits=(
        Limit(
            lambda facts: facts["linear_key_head_dim"] != facts[_SIZE],
            "needs linear key and value heads of one size, and these are not",
        ),
    ),
)


def tower(feed_forward: Parts) -> Tower:
    full = attention(qk_norm="shared", gate=True)
    return decoder(
        (ATTN_NORM, When(of_kind(LINEAR), GATED_DELTA_NET, full), MLP_NORM, feed_forward),
        norms=rms_norms(offset=1.0),
        prediction=("mtp_num_hidden_layers", (ATTN_NORM, full, MLP_NORM, feed_forward)),
    )


def _derived(facts: Config) -> Config:
    return {
        "layer_types": full_every(facts["full_attention_interval"], facts, LINEAR),
        "rope_scaling": {"mrope_section": [11, 11, 10], **(facts["rope_scaling"] or {})},
    }


QWEN3_5 = Family(
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    tower(mlp()),
    defaults(vocab=248320, ff=12288, heads=16, kv_heads=4, head_dim=256, context=32768)
    | {"partial_rotary_factor": 0.25, "layer_types": None, "full_attention_interval": 4}
    | {"linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_num_key_heads": 16}
    | {_SIZE: 128, _HEADS: 32, "mtp_num_hidden_layers": 1},
    (InHf(HF_ROWS, prediction_prefix="mtp.layers.{prediction}."), GGUF),
    biases={**ATTENTION_BIAS, "q_gate": "attention_bias"},
    derive=_derived,
)

FAMILIES = [QWEN3_5]
