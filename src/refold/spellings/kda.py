"""Kimi's delta attention, which alternates with latent attention, in each layout."""

from refold.model.assumptions import Assumptions
from refold.model.config import Config, Facts
from refold.model.keys import Keys, int_key, written
from refold.model.parts.positions import FULL
from refold.model.parts.recurrent import LINEAR
from refold.model.rows import join, shaped, shared
from refold.spellings import latent
from refold.spellings.gguf.array_keys import KV_HEADS, by_block

HEADS, SIZE, KERNEL = "linear_num_heads", "linear_head_dim", "linear_conv_kernel_dim"
SECTION = "linear_attn_config"  # where releases state what transformers has flat keys for

HF_ROWS = shared(
    {
        "model.layers.{layer}.self_attn.f_a_proj": "decay_down",
        "model.layers.{layer}.self_attn.f_b_proj": "decay_up",
        "model.layers.{layer}.self_attn.dt_bias{|}": "dt_bias",
        "model.layers.{layer}.self_attn.b_proj": "lin_beta",
        "model.layers.{layer}.self_attn.g_a_proj": "lin_gate_down",
        "model.layers.{layer}.self_attn.g_b_proj": "lin_gate_up",
        "model.layers.{layer}.self_attn.q_conv1d": shaped("conv_q", "... | 1 | kernel"),
        "model.layers.{layer}.self_attn.k_conv1d": shaped("conv_k", "... | 1 | kernel"),
        "model.layers.{layer}.self_attn.v_conv1d": shaped("conv_v", "... | 1 | kernel"),
        "model.layers.{layer}.self_attn.o_norm": "lin_norm",
    }
)
# transformers renames these as it loads them, and trainers and adapters save them so.
HF_IN_MEMORY = shared(
    {
        "model.layers.{layer}.self_attn.forget_gate.f_a_proj": "decay_down",
        "model.layers.{layer}.self_attn.forget_gate.f_b_proj": "decay_up",
        "model.layers.{layer}.self_attn.forget_gate.dt_bias{|}": "dt_bias",
        "model.layers.{layer}.self_attn.conv1d": shaped(
            join("conv_q conv_k conv_v"), "... | 1 | kernel"
        ),
    }
)
GGUF_ROWS = shared(
    {
        "blk.{layer}.ssm_conv1d_q": shaped("conv_q", "... | 1 | kernel"),
        "blk.{layer}.ssm_conv1d_k": shaped("conv_k", "... | 1 | kernel"),
        "blk.{layer}.ssm_conv1d_v": shaped("conv_v", "... | 1 | kernel"),
        "blk.{layer}.ssm_f_a": "decay_down",
        "blk.{layer}.ssm_f_b": "decay_up",
        "blk.{layer}.ssm_dt.bias{|}": "dt_bias",
        "blk.{layer}.ssm_beta": "lin_beta",
        "blk.{layer}.ssm_g_a": "lin_gate_down",
        "blk.{layer}.ssm_g_b": "lin_gate_up",
        "blk.{layer}.ssm_norm": "lin_norm",
    }
)
# llama.cpp's converter writes a leading axis of length 1, which llama-quantize leaves out.
GGUF_LEADING_AXIS = shared(
    {
        "blk.{layer}.ssm_conv1d_q": shaped("conv_q", "1 | ... | 1 | kernel"),
        "blk.{layer}.ssm_conv1d_k": shaped("conv_k", "1 | ... | 1 | kernel"),
        "blk.{layer}.ssm_conv1d_v": shaped("conv_v", "1 | ... | 1 | kernel"),
    }
)

HF_KEYS: Keys = {"mla_use_nope": written(True)}  # for remote code, and vLLM


def _encode_heads(facts: Facts) -> list[int]:
    mtp_count = facts.get("num_nextn_predict_layers") or 0
    return [int(kind != LINEAR) for kind in facts["layer_types"]] + [1] * mtp_count


def _decode_layer_types(heads: list[int], _: Facts) -> Config:
    """Return the kinds of layers, also as the two lists from 1 that remote code and vLLM read."""
    return {
        "layer_types": [FULL if head else LINEAR for head in heads],
        f"{SECTION}.full_attn_layers": [n for n, head in enumerate(heads, 1) if head],
        f"{SECTION}.kda_layers": [n for n, head in enumerate(heads, 1) if not head],
    }


GGUF_KEYS: Keys = {
    **latent.GGUF_KEYS,
    "rope.scaling.yarn_log_multiplier": None,
    KV_HEADS: by_block(_encode_heads, _decode_layer_types),
    "ssm.conv_kernel": int_key(KERNEL, required=True),
    "kda.head_dim": int_key(SIZE, required=True),
}


GGUF_ASSUMES: Assumptions = {
    **latent.ALL_HEADS,
    HEADS: lambda facts: facts["num_attention_heads"],
}
