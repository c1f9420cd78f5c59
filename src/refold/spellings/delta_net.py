"""What Qwen3-Next and its successors share, in each layout.

They have a gated delta net in most layers, gated attention in the others, and an MTP layer.
"""

from typing import Any

from refold.model.assumptions import Assumptions, wrong_if
from refold.model.config import Config, Facts
from refold.model.keys import ConfigKey, Keys, int_key, only_read
from refold.model.part import Part, Parts, Tower, When, of_kind
from refold.model.parts.attention import attention
from refold.model.parts.decoder import decoder
from refold.model.parts.norms import ATTN_NORM, MLP_NORM, rms_norms
from refold.model.parts.positions import FULL, full_every
from refold.model.parts.recurrent import GATED_DELTA_NET, LINEAR
from refold.model.rows import join, mapped, order, shaped, shared, stack
from refold.model.value_maps import NEGATIVE_EXP
from refold.spellings.assumptions import SMALL_EPS

_HEADS, _SIZE = "linear_num_value_heads", "linear_value_head_dim"

HF_ROWS = shared(
    {
        "model.layers.{layer}.self_attn.q_proj": join("q q_gate", per="head"),
        "model.layers.{layer}.linear_attn.in_proj_qkv": join("lin_q lin_k lin_v"),
        "model.layers.{layer}.linear_attn.in_proj_z": "lin_gate",
        "model.layers.{layer}.linear_attn.in_proj_b": "lin_beta",
        "model.layers.{layer}.linear_attn.in_proj_a": "lin_alpha",
        "model.layers.{layer}.linear_attn.conv1d": shaped(
            join("conv_q conv_k conv_v"), "... | 1 | kernel"
        ),
        "model.layers.{layer}.linear_attn.dt_bias{|}": "dt_bias",
        "model.layers.{layer}.linear_attn.A_log{|}": "a_log",
        "model.layers.{layer}.linear_attn.norm": "lin_norm",
        "model.layers.{layer}.linear_attn.out_proj": "lin_o",
        "mtp.pre_fc_norm_embedding": "next_embed_norm",
        "mtp.pre_fc_norm_hidden": "next_hidden_norm",
        "mtp.fc": "next_join",
        "mtp.norm": "next_final_norm",
    }
)
# The first releases fuse the experts of every layer but the MTP layer.
HF_HALF_FUSED_EXPERTS = shared(
    {
        "model.layers.{layer}.mlp.experts.gate_up_proj{|}": stack(join("expert_gate expert_up")),
        "model.layers.{layer}.mlp.experts.down_proj{|}": stack("expert_down"),
        "mtp.layers.{mtp}.mlp.experts.{expert}.gate_proj": "expert_gate",
        "mtp.layers.{mtp}.mlp.experts.{expert}.up_proj": "expert_up",
        "mtp.layers.{mtp}.mlp.experts.{expert}.down_proj": "expert_down",
    }
)
# llama.cpp repeats the whole run of key heads, where transformers repeats each in place.
GGUF_ROWS = shared(
    {
        "blk.{layer}.post_attention_norm": "mlp_norm",
        "blk.{layer}.attn_q": join("q q_gate", per="head"),
        "blk.{layer}.attn_qkv": order(join("lin_q lin_k lin_v"), "repeat key_head"),
        "blk.{layer}.attn_gate": order("lin_gate", "repeat key_head"),
        "blk.{layer}.ssm_beta": order("lin_beta", "repeat key_head"),
        "blk.{layer}.ssm_alpha": order("lin_alpha", "repeat key_head"),
        "blk.{layer}.ssm_conv1d": order(join("conv_q conv_k conv_v"), "repeat key_head"),
        "blk.{layer}.ssm_dt.bias{|}": order("dt_bias", "repeat key_head"),
        "blk.{layer}.ssm_a{|}": mapped(order("a_log", "repeat key_head"), NEGATIVE_EXP),
        "blk.{layer}.ssm_norm": "lin_norm",
        "blk.{layer}.ssm_out": order("lin_o", "repeat key_head"),
    }
)
GGUF_JOINED = shared(
    {
        "blk.{layer}.attn_qkv_gate": order(join("lin_q lin_k lin_v lin_gate"), "repeat key_head"),
        "blk.{layer}.ssm_beta_alpha": order(join("lin_beta lin_alpha"), "repeat key_head"),
    }
)
MLX_ROWS = shared(
    {
        "model.layers.{layer}.linear_attn.conv1d": shaped(
            join("conv_q conv_k conv_v"), "... | kernel | 1"
        )
    }
)
MEGATRON_ROWS = shared(
    {
        "decoder.layers.{layer}.self_attention.linear_qkv": join("q q_gate k v", per="group"),
        "decoder.layers.{layer}.self_attention.in_proj": join(
            "lin_q lin_k lin_v lin_gate lin_beta lin_alpha"
        ),
        "decoder.layers.{layer}.self_attention.conv1d": shaped(
            join("conv_q conv_k conv_v"), "... | 1 | kernel"
        ),
        "decoder.layers.{layer}.self_attention.dt_bias{|}": "dt_bias",
        "decoder.layers.{layer}.self_attention.A_log{|}": "a_log",
        "decoder.layers.{layer}.self_attention.out_norm": "lin_norm",
        "decoder.layers.{layer}.self_attention.out_proj": "lin_o",
    }
)


def _decode_listed_layers(recurrent: Any, facts: Facts) -> Config:
    layers = range(facts["num_hidden_layers"])
    return {"layer_types": [LINEAR if recurrent[layer] else FULL for layer in layers]}


SECTION_ORDER = "rope_section_order"  # which of an image's positions each section takes
GGUF_KEYS: Keys = {
    "rope.section_order": SECTION_ORDER,
    "ssm.conv_kernel": int_key("linear_conv_kernel_dim", required=True),
    "ssm.state_size": int_key("linear_key_head_dim", required=True),
    "ssm.group_count": int_key("linear_num_key_heads", required=True),
    "ssm.time_step_rank": int_key(_HEADS, required=True),
    "ssm.inner_size": ConfigKey(
        _SIZE,
        int,
        encode=lambda f: f[_SIZE] * f[_HEADS],
        decode=lambda n, f: {_SIZE: n // f[_HEADS]},
    ),
    # Only newer builds obey this list, so a model that needs it is not written.
    "attention.recurrent_layers": only_read(
        ConfigKey("layer_types", list, decode=_decode_listed_layers)
    ),
    "full_attention_interval": ConfigKey(
        "layer_types",
        int,
        4,
        encode=lambda facts: [*facts["layer_types"], FULL].index(FULL) + 1,
        decode=lambda period, facts: {"layer_types": full_every(period, dict(facts), LINEAR)},
    ),
}
GGUF_ASSUMES: Assumptions = {
    **SMALL_EPS,
    _SIZE: wrong_if(
        lambda facts: facts["linear_key_head_dim"] != facts[_SIZE],
        "needs linear key and value heads of one size, and these are not",
    ),
}


def tower(feed_forward: Parts) -> Tower:
    """Return the language model that has these parts in place of an MLP."""
    full = attention(qk_norm="shared", gate=True)
    return decoder(
        (ATTN_NORM, When(of_kind(LINEAR), GATED_DELTA_NET, full), MLP_NORM, feed_forward),
        norms=(rms_norms(offset=1.0), Part(restated=(SECTION_ORDER,))),
        mtp=("mtp_num_hidden_layers", (ATTN_NORM, full, MLP_NORM, feed_forward)),
    )


def list_layer_types(facts: Config) -> Config:
    return {"layer_types": full_every(facts["full_attention_interval"], facts, LINEAR)}
