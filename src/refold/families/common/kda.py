"""What the families share that mix Kimi's delta attention with latent attention."""

from collections.abc import Mapping

from refold.families.common.gguf import BLOCK, Limit
from refold.families.common.gguf_keys import Keys
from refold.families.common.gguf_layers import KV_HEADS
from refold.families.common.hf import ATTENTION
from refold.families.common.latent import LATENT_KEYS
from refold.families.common.mixtures import by_block
from refold.model.config import Config
from refold.model.mapping.config_map import Facts, whole
from refold.model.mapping.table import Row, Rows, Table, join, mapped, shaped, under
from refold.model.mapping.value_maps import NEGATIVE_EXP
from refold.model.parts.positions import FULL
from refold.model.parts.recurrent import LINEAR

HEADS, SIZE, KERNEL = "linear_num_heads", "linear_head_dim", "linear_conv_kernel_dim"
SECTION = "linear_attn_config"  # where releases state what transformers has flat keys for
RENAMED: Mapping[str, str] = {
    f"{SECTION}.num_heads": HEADS,
    f"{SECTION}.head_dim": SIZE,
    f"{SECTION}.short_conv_kernel_size": KERNEL,
}
_DEPTHWISE = "... | 1 | kernel"


def _decay(a_log: Row | str) -> Rows:
    return {"f_a_proj": "decay_down", "f_b_proj": "decay_up", "dt_bias{|}": "dt_bias"} | {
        "A_log{|}": a_log
    }


def hf_rows(a_log: Row | str) -> Rows:
    """Return the rows of the releases. Families differ in the shape of `a_log`."""
    gates = {"b_proj": "lin_beta", "g_a_proj": "lin_gate_down", "g_b_proj": "lin_gate_up"}
    convolutions = {f"{name}_conv1d": shaped(f"conv_{name}", _DEPTHWISE) for name in "qkv"}
    return under(ATTENTION, {**_decay(a_log), **gates, **convolutions, "o_norm": "lin_norm"})


def rows_in_memory(a_log: Row | str) -> Rows:
    """Return the rows that transformers renames on loading, as trainers and adapters save them."""
    joined = {"conv1d": shaped(join("conv_q conv_k conv_v"), _DEPTHWISE)}
    return under(ATTENTION, under("forget_gate.", _decay(a_log)) | joined)


def _convolutions(pattern: str) -> Rows:
    return {f"{BLOCK}ssm_conv1d_{name}": shaped(f"conv_{name}", pattern) for name in "qkv"}


def gguf_rows(a_log: Row | str, leading: str = "") -> Table:
    """Return llama.cpp's rows. `leading` comes before the shape of each convolution."""
    return _convolutions(leading + _DEPTHWISE) | {
        "blk.{layer}.ssm_f_a": "decay_down",
        "blk.{layer}.ssm_f_b": "decay_up",
        "blk.{layer}.ssm_dt.bias{|}": "dt_bias",
        "blk.{layer}.ssm_a{|}": mapped(a_log, NEGATIVE_EXP),
        "blk.{layer}.ssm_beta": "lin_beta",
        "blk.{layer}.ssm_g_a": "lin_gate_down",
        "blk.{layer}.ssm_g_b": "lin_gate_up",
        "blk.{layer}.ssm_norm": "lin_norm",
    }


def _heads(facts: Facts) -> list[int]:
    predicting = facts.get("num_nextn_predict_layers") or 0
    return [int(kind != LINEAR) for kind in facts["layer_types"]] + [1] * predicting


def _layer_types(heads: list[int], _: Facts) -> Config:
    """Remote code and vLLM read only the two lists of numbers, which count from 1."""
    return {
        "layer_types": [FULL if head else LINEAR for head in heads],
        f"{SECTION}.full_attn_layers": [n for n, head in enumerate(heads, 1) if head],
        f"{SECTION}.kda_layers": [n for n, head in enumerate(heads, 1) if not head],
    }


GGUF_KEYS: Keys = {
    **LATENT_KEYS,
    "rope.scaling.yarn_log_multiplier": None,
    KV_HEADS: by_block(_heads, _layer_types),
    "ssm.conv_kernel": whole(KERNEL, required=True),
    "kda.head_dim": whole(SIZE, required=True),
}
IMPLIED: Facts = {
    **dict.fromkeys((HEADS, "num_key_value_heads"), lambda facts: facts["num_attention_heads"]),
    "mla_use_nope": True,  # for remote code, and vLLM
}
EQUAL_HEADS = Limit(
    lambda facts: facts[HEADS] != facts["num_attention_heads"],
    "needs as many heads in linear attention as in latent attention, and these differ",
)
