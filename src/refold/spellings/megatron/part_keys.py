"""The arguments of the parts that only some families have: experts, and mixers of other kinds."""

from dataclasses import replace
from typing import Any

from refold.model.config import ABSENT, Config, Facts
from refold.model.keys import ConfigKey, int_key, only_read, written
from refold.model.parts import mamba
from refold.model.parts.positions import FULL
from refold.model.parts.recurrent import LINEAR
from refold.spellings.megatron.keys import (
    MODEL,
    ORIGINAL_CONTEXT,
    POSITIONS,
    WINDOWS,
    ArgumentKeys,
    all_but_each,
    each_layer,
    has,
    is_scaled,
    layers,
    layers_with,
    number,
    scaled,
    scaling,
    switch,
    unheld,
    usual,
)


def expert_count(*, sparse: bool) -> ArgumentKeys:
    key = ConfigKey(
        "num_moe_experts",
        int,
        nullable=True,
        encode=lambda facts: facts["num_local_experts"] if sparse else None,
        decode=lambda n, _: {"num_moe_experts": n} | ({"num_local_experts": n} if n else {}),
    )
    return {"num_moe_experts": key}


_BIASED = "moe_router_enable_expert_bias"
_SHARED, _SIZE = "moe_shared_expert_intermediate_size", "moe_intermediate_size"


def _sparse_layers(pattern: Any, facts: Facts) -> Config:
    sparse = each_layer(pattern, facts, lambda layer, period: layer % period == 0)
    return {
        "moe_layer_freq": sparse,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [layer for layer, on in enumerate(sparse) if not on],
        "first_k_dense_replace": [*sparse, True].index(True),
        "mlp_layer_types": ["sparse" if on else "dense" for on in sparse],
    }


def _shared_size(facts: Facts) -> Any:
    held = (roles.get("shared_up") for roles in facts[MODEL].geometry.by_layer.values())
    return next((role.axes.shape()[0] for role in held if role), ABSENT)


def _shared(size: int | None, facts: Facts) -> Config:
    if not size:
        return {_SHARED: 0, "n_shared_experts": 0}
    sizes = dict.fromkeys((_SHARED, "shared_expert_intermediate_size"), size)
    return sizes | {"n_shared_experts": size // facts["_expert_size"]}


def _or_one(fact: str, kind: type) -> ConfigKey:
    return ConfigKey(fact, nullable=True, decode=lambda value, _: {fact: kind(value or 1)})


def experts(size: str) -> ArgumentKeys:
    """Return the arguments of experts whose width is the fact `size`."""
    return {
        "moe_ffn_hidden_size": ConfigKey(
            _SIZE,
            int,
            older=("ffn_hidden_size",),
            decode=lambda n, _: {size: n, _SIZE: n, "_expert_size": n},
        ),
        "moe_router_topk": int_key("num_experts_per_tok"),
        "moe_router_score_function": ConfigKey("scoring_func", str),
        # A softmax over all experts, taken before the choice, is not normalised again.
        "moe_router_pre_softmax": ConfigKey(
            "norm_topk_prob",
            encode=lambda facts: not facts.get("norm_topk_prob"),
            decode=lambda on, f: {"norm_topk_prob": not on or f["scoring_func"] != "softmax"},
        ),
        "moe_layer_freq": ConfigKey(
            "moe_layer_freq",
            encode=lambda f: 1 if all(layers_with("router", f)) else layers_with("router", f),
            decode=_sparse_layers,
        ),
        "moe_router_topk_scaling_factor": _or_one("routed_scaling_factor", float),
        "moe_router_num_groups": _or_one("n_group", int),
        "moe_router_group_topk": replace(
            _or_one("topk_group", int), decode=lambda n, f: {"topk_group": int(n or f["n_group"])}
        ),
        _BIASED: ConfigKey(  # megatron-core has no such bias for softmax scores
            _BIASED,
            encode=has("selection_bias", ABSENT),
            decode=lambda on, f: (
                {_BIASED: on}
                | ({"scoring_func": "sigmoid"} if on and f["scoring_func"] == "softmax" else {})
            ),
        ),
        _SHARED: ConfigKey(_SHARED, int, nullable=True, encode=_shared_size, decode=_shared),
        **switch("moe_shared_expert_gate", has("shared_router", ABSENT)),
        "moe_router_load_balancing_type": only_read(
            ConfigKey("sinkhorn", decode=lambda kind, _: {"sinkhorn": kind == "sinkhorn"})
        ),
        **unheld("moe_apply_probs_on_input moe_mlp_glu_interleave_size moe_latent_size"),
    }


def _latent_yarn(factor: Any, facts: Facts) -> Config:
    if float(factor) == 1 or facts.get("_unscaled"):
        return {"rope_scaling": None, "_stretched": float(factor) != 1}
    return scaled("yarn", factor=float(factor))


def _mscale(all_dim: Any, facts: Facts) -> Config:
    """transformers obeys the two only together, and only under YaRN. Megatron always does."""
    both = {"mscale": facts.get("_mscale", 1.0), "mscale_all_dim": float(all_dim)}
    if facts.get("_scaling") and all(both.values()):
        return {f"rope_scaling.{key}": value for key, value in both.items()}
    odd = (facts.get("_stretched") and all_dim) or (facts.get("_scaling") and both["mscale"] != 1)
    return {"mscale_all_dim": bool(odd)}


def _latent_epsilon(epsilon: Any, facts: Facts) -> Config:
    """transformers gives the norms of the low ranks 1e-6. Megatron's default is the usual one."""
    return {"attention_latent_norm_epsilon": float(epsilon) not in (1e-6, facts["rms_norm_eps"])}


# Latent attention has arguments of its own for YaRN.
LATENT_ROTARY: ArgumentKeys = {
    **dict.fromkeys(POSITIONS, written(lambda _: ABSENT)),
    "position_embedding_type": written("rope"),
    "rope_scaling": written(False),
    "rope_type": ConfigKey(
        encode=lambda facts: "yarn" if is_scaled(facts, "yarn") else "rope",
        decode=lambda kind, _: {"_unscaled": kind != "yarn"},
    ),
    "rotary_scaling_factor": ConfigKey(
        "rope_scaling",
        encode=lambda f: f["rope_scaling"].get("factor") if is_scaled(f, "yarn") else 1.0,
        decode=_latent_yarn,
    ),
    ORIGINAL_CONTEXT: scaling("yarn", ORIGINAL_CONTEXT, 4096),
    "beta_fast": scaling("yarn", "beta_fast", 32.0),
    "beta_slow": scaling("yarn", "beta_slow", 1.0),
}
LATENT: ArgumentKeys = {
    "attention_latent_norm_epsilon": only_read(
        ConfigKey("attention_latent_norm_epsilon", decode=_latent_epsilon)
    ),
    "num_query_groups": ConfigKey(
        "num_key_value_heads",
        default=None,
        encode=lambda facts: facts["num_attention_heads"],
        decode=lambda _, facts: {"num_key_value_heads": facts["num_attention_heads"]},
    ),
    "kv_channels": written(lambda facts: facts["v_head_dim"]),
    "q_lora_rank": replace(int_key("q_lora_rank"), nullable=True),
    "kv_lora_rank": int_key("kv_lora_rank"),
    "qk_head_dim": int_key("qk_nope_head_dim"),
    "qk_pos_emb_head_dim": int_key("qk_rope_head_dim"),
    "v_head_dim": int_key("v_head_dim"),
    **LATENT_ROTARY,
    # Its own code pairs neighbours.
    "rotary_interleaved": ConfigKey(
        "rope_interleave", encode=lambda _: False, decode=lambda on, _: {"rope_interleave": not on}
    ),
    "mscale": replace(scaling("yarn", "mscale", 1.0), decode=number("_mscale").decode),
    "mscale_all_dim": replace(
        scaling("yarn", "mscale_all_dim", 0.0), fact="mscale_all_dim", decode=_mscale
    ),
}
DELTA_NET_SIZES = (
    *("linear_num_key_heads", "linear_key_head_dim"),
    *("linear_num_value_heads", "linear_value_head_dim", "linear_conv_kernel_dim"),
)
DELTA_NET: ArgumentKeys = {
    **unheld(" ".join(WINDOWS)),
    "linear_attention_freq": ConfigKey(
        "layer_types",
        encode=lambda facts: layers_with("lin_q", facts),
        decode=lambda pattern, f: {
            "layer_types": [LINEAR if on else FULL for on in each_layer(pattern, f, all_but_each)]
        },
    ),
    **{key: int_key(key) for key in DELTA_NET_SIZES},
}
INDEXER_SIZES: ArgumentKeys = {
    "dsa_indexer_n_heads": int_key("index_n_heads"),
    "dsa_indexer_head_dim": int_key("index_head_dim"),
    "dsa_indexer_topk": int_key("index_topk"),
    **usual(dsa_indexer_mode="standard", dsa_indexer_scoring_relu=True, dsa_indexer_kpool=1),
}


def _list_indexers(period: int, start: int, facts: Facts) -> list[int]:
    """Return which layers have an indexer: the first `start`, and then one in each period."""
    return [int(max(layer + 1 - max(start, 1), 0) % period == 0) for layer in layers(facts)]


def _find_schedule(facts: Facts) -> tuple[int, int]:
    """Return the period and the start that give a model's indexers, if any do."""
    held = layers_with("index_k", facts)
    start = [*held, 0].index(0)
    return (1, 0) if all(held) else ([*held[start:], 1].index(1) + 1, start)


def _decode_schedule(start: int, facts: Facts) -> Config:
    held = _list_indexers(facts.get("_period", 1), start, facts)
    return {"indexer_types": ["full" if on else "shared" for on in held]}


INDEXER: ArgumentKeys = {
    **INDEXER_SIZES,
    "dsa_indexer_rope_interleaved": ConfigKey("indexer_rope_interleave"),
    "dsa_indexer_k_norm_epsilon": written(1e-6),
    "dsa_indexer_topk_freq": ConfigKey(
        "indexer_types",
        int,
        encode=lambda facts: _find_schedule(facts)[0],
        decode=lambda period, _: {"_period": period or 1},
    ),
    "dsa_indexer_skip_topk_offset": ConfigKey(
        "indexer_types", int, encode=lambda f: _find_schedule(f)[1], decode=_decode_schedule
    ),
}
MAMBA: ArgumentKeys = {
    "mamba_state_dim": int_key(mamba.STATE),
    "mamba_head_dim": int_key(mamba.HEAD_SIZE),
    "mamba_num_groups": int_key(mamba.GROUPS),
    "mamba_num_heads": replace(
        int_key(mamba.HEADS),
        nullable=True,
        decode=lambda n, f: {mamba.HEADS: n or 2 * f["hidden_size"] // f[mamba.HEAD_SIZE]},
    ),
}
