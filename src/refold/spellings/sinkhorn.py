"""The names and keys of the models that have Sinkhorn's hyper-connections and clamp their MLPs."""

from collections.abc import Callable

from refold.model.config import Facts
from refold.model.keys import ConfigKey, Keys, computed, float_key, int_key

HF_ROWS = {
    "model.layers.{layer}.hc_attn_fn{|}": "hc_attn_mix",
    "model.layers.{layer}.hc_attn_base{|}": "hc_attn_base",
    "model.layers.{layer}.hc_attn_scale{|}": "hc_attn_scale",
    "model.layers.{layer}.hc_ffn_fn{|}": "hc_mlp_mix",
    "model.layers.{layer}.hc_ffn_base{|}": "hc_mlp_base",
    "model.layers.{layer}.hc_ffn_scale{|}": "hc_mlp_scale",
}
HF_IN_MEMORY = {
    "model.layers.{layer}.attn_hc.fn{|}": "hc_attn_mix",
    "model.layers.{layer}.attn_hc.base{|}": "hc_attn_base",
    "model.layers.{layer}.attn_hc.scale{|}": "hc_attn_scale",
    "model.layers.{layer}.ffn_hc.fn{|}": "hc_mlp_mix",
    "model.layers.{layer}.ffn_hc.base{|}": "hc_mlp_base",
    "model.layers.{layer}.ffn_hc.scale{|}": "hc_mlp_scale",
}
GGUF_ROWS = {
    "blk.{layer}.hc_attn_fn": "hc_attn_mix",
    "blk.{layer}.hc_attn_base": "hc_attn_base",
    "blk.{layer}.hc_attn_scale": "hc_attn_scale",
    "blk.{layer}.hc_ffn_fn": "hc_mlp_mix",
    "blk.{layer}.hc_ffn_base": "hc_mlp_base",
    "blk.{layer}.hc_ffn_scale": "hc_mlp_scale",
}

SWIGLU_LIMIT = "swiglu_limit"
CONNECTION_KEYS: Keys = {
    "hyper_connection.count": int_key("hc_mult", required=True),
    "hyper_connection.sinkhorn_iterations": int_key("hc_sinkhorn_iters", required=True),
    "hyper_connection.epsilon": float_key("hc_eps"),
}


def clamp_keys(blocks: Callable[[Facts], int]) -> Keys:
    """Return the keys that repeat a config's one limit for each of the file's blocks."""

    def limits(facts: Facts) -> list[float]:
        return [float(facts[SWIGLU_LIMIT])] * int(blocks(facts))

    routed = ConfigKey(
        SWIGLU_LIMIT,
        list,
        required=True,
        encode=limits,
        decode=lambda each, _: {SWIGLU_LIMIT: each[0]},
    )
    return {"swiglu_clamp_exp": routed, "swiglu_clamp_shexp": computed(limits, list)}
