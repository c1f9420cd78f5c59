"""megatron-core's arguments against the facts of a model: one map, with no direction.

Formulas see a model's facts, what its code fixes, and the model itself under `MODEL`. An argument
that no config states, such as `qk_layernorm`, is a fact under its own name. A run suits a family
if each such fact is the same as in the arguments that would be written for it.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from refold.basics import limits
from refold.model.config import ABSENT, TIED, Config, Facts, lookup, rope_type
from refold.model.keys import ConfigKey, int_key, only_read, written
from refold.model.layer_names import MTP_COUNTS
from refold.model.part import count
from refold.model.parts.positions import FULL, SLIDING
from refold.model.roles import Key
from refold.spellings.megatron.cuts import NORM_ACROSS_HEADS

ArgumentKeys = dict[str, ConfigKey]
MODEL = "_model"
CONTEXT, ORIGINAL_CONTEXT = "max_position_embeddings", "original_max_position_embeddings"
# The facts that are not zero or false when no argument states them.
PLAIN: Facts = {
    "mcore_gpt": True,
    "partial_rotary_factor": 1.0,
    "scoring_func": "softmax",
    "routed_scaling_factor": 1.0,
    "n_group": 1,
    "topk_group": 1,
}
_VARIANTS = {"lin_q": "gated_delta_net", "index_k": "dsa", "o_down": "dsv4_hybrid"}  # by a role
_OWN_SWITCH = {"q", "q_gate", "k", "v", "conv_x", "conv_b", "conv_c"}  # for their biases
_QK_NORMS = ("q_norm", "kv_down_norm", "kv_norm")
_QUICK_GELU, _ALPHA = "quick_gelu", "swiglu_alpha"


def number(fact: str) -> ConfigKey:
    """It may be stored as text, since YAML 1.1 takes 1e-5 for that."""
    return ConfigKey(fact, decode=lambda value, _: {fact: float(value)})


def switch(key: str, formula: Callable[[Facts], Any]) -> ArgumentKeys:
    """An argument that follows from the model's parts."""
    return {key: ConfigKey(key, encode=formula)}


def has(role: str, otherwise: Any = False, then: Any = True) -> Callable[[Facts], Any]:
    return lambda facts: then if facts[MODEL].geometry.has(role) else otherwise


def unheld(keys: str) -> ArgumentKeys:
    """Arguments that change what a run computes in a way that no family does."""
    return {key: only_read(key) for key in keys.split()}


def usual(**defaults: Any) -> ArgumentKeys:
    """Arguments that change what a run computes unless they have these, their default values."""

    def unusual(key: str, default: Any) -> ConfigKey:
        return only_read(ConfigKey(key, decode=lambda value, _: {key: value != default}))

    return {key: unusual(key, default) for key, default in defaults.items()}


def layers(facts: Facts) -> range:
    return range(count(dict(facts), "num_hidden_layers", limits.LAYERS))


def layers_with(role: str, facts: Facts) -> list[int]:
    return [int(facts[MODEL].geometry.get(Key(role, n)) is not None) for n in layers(facts)]


def each_layer(pattern: Any, facts: Facts, on: Callable[[int, int], bool]) -> list[bool]:
    """Return a switch for each layer, from a list of them or from a period."""
    if type(pattern) is int:
        return [on(layer, pattern) for layer in layers(facts)]
    return [bool(each) for each, _ in zip(pattern, layers(facts), strict=True)]


def all_but_each(layer: int, period: int) -> bool:
    return (layer + 1) % period != 0


def biased_roles(facts: Facts) -> set[str]:
    """Return the linear layers that have a bias."""
    by_layer = facts[MODEL].geometry.by_layer
    in_layers = (roles for layer, roles in by_layer.items() if layer is not None)
    held = (each for roles in in_layers for each in roles.items())
    return {name for name, role in held if role.biased and role.axes.inputs}


SIZES: ArgumentKeys = {
    "num_layers": int_key("num_hidden_layers"),
    "hidden_size": int_key("hidden_size"),
    "ffn_hidden_size": int_key("intermediate_size"),
    "num_attention_heads": int_key("num_attention_heads"),
    "num_query_groups": replace(
        int_key("num_key_value_heads"),
        nullable=True,
        decode=lambda n, f: {"num_key_value_heads": n or f["num_attention_heads"]},
    ),
    "kv_channels": replace(
        int_key("head_dim"),
        nullable=True,
        decode=lambda n, f: {"head_dim": n or f["hidden_size"] // f["num_attention_heads"]},
    ),
    CONTEXT: int_key(CONTEXT),
    "layernorm_epsilon": number("rms_norm_eps"),
    "rotary_base": number("rope_theta"),
    "vocab_size": int_key("vocab_size"),
    "seq_length": written(lambda facts: facts[CONTEXT]),
    "share_embeddings_and_output_weights": ConfigKey(
        TIED, encode=lambda facts: bool(facts[TIED]), decode=lambda tied, _: {TIED: bool(tied)}
    ),
}


def activation(name: str, meaning: str) -> ArgumentKeys:
    """The argument for this one activation, or for GPT-OSS's form of SwiGLU."""
    key = ConfigKey(
        "activation_func",
        encode=lambda facts: _QUICK_GELU if _ALPHA in facts else name,
        decode=lambda saved, _: {
            "activation_func": saved,
            "hidden_act": meaning,
            _ALPHA: 1.702 if saved == _QUICK_GELU else None,
        },
    )
    return {"activation_func": key}


LAYERS: ArgumentKeys = {
    **switch("normalization", lambda _: "RMSNorm"),
    **switch("gated_linear_unit", lambda f: has("gate")(f) or has("expert_gate")(f)),
    **activation("silu", "silu"),
    "activation_func_clamp_value": ConfigKey(
        "swiglu_limit",
        nullable=True,
        encode=lambda facts: facts.get("swiglu_limit") if _ALPHA in facts else None,
        decode=lambda limit, _: {"swiglu_limit": limit and float(limit)},
    ),
    **switch("glu_linear_offset", lambda facts: float(_ALPHA in facts)),
    **switch("softmax_type", has("sinks", "vanilla", "learnable")),
    **switch("qk_layernorm", lambda f: any(has(role)(f) for role in _QK_NORMS)),
    **switch("add_qkv_bias", lambda facts: "q" in biased_roles(facts)),
    # A model may lack some of the biases that this gives, since they start at zero.
    "add_bias_linear": ConfigKey(
        "add_bias_linear",
        encode=lambda facts: bool(biased_roles(facts) - _OWN_SWITCH),
        decode=lambda on, _: {} if on else {"add_bias_linear": False},
    ),
}


def scaling(kind: str, fact: str, default: Any) -> ConfigKey:
    """A parameter of one kind of rotary scaling, with Megatron's default."""
    path = f"rope_scaling.{fact}"
    return ConfigKey(
        path,
        default=default,
        encode=lambda f: lookup(f, path, default) if is_scaled(f, kind) else ABSENT,
        decode=lambda value, f: {path: type(default)(value)} if f.get("_scaling") == kind else {},
    )


def is_scaled(facts: Facts, kind: str) -> bool:
    return rope_type(facts["rope_scaling"]) == kind


def scaled(kind: str, **parameters: Any) -> Config:
    return {"rope_scaling": {"rope_type": kind, **parameters}, "_scaling": kind}


def _llama_3(on: Any, facts: Facts) -> Config:
    # Under YaRN without its factor, the training script held the values.
    return {} if facts.get("_yarn") else scaled("llama3") if on else {"rope_scaling": None}


def _interpolation(factor: Any, facts: Facts) -> Config:
    if float(factor) == 1:
        return {}
    if facts.get("_yarn") or facts.get("_scaling"):
        return {"seq_len_interpolation_factor": factor}  # no family scales twice
    return scaled("linear", factor=float(factor))


def _usual_under_yarn(key: str, plain: float) -> ArgumentKeys:
    row = ConfigKey(key, decode=lambda value, facts: {key: facts.get("_yarn") and value != plain})
    return {key: only_read(row)}


POSITIONS: ArgumentKeys = {
    "position_embedding_type": ConfigKey(
        "position_embedding_type",
        encode=lambda facts: "yarn" if is_scaled(facts, "yarn") else "rope",
        decode=lambda kind, _: {
            "position_embedding_type": "rope" if kind in ("yarn", "mrope") else kind,
            "_yarn": kind == "yarn",
        },
    ),
    "rope_scaling": ConfigKey(
        "rope_scaling", nullable=True, encode=lambda f: is_scaled(f, "llama3"), decode=_llama_3
    ),
    "seq_len_interpolation_factor": ConfigKey(
        "seq_len_interpolation_factor",
        encode=lambda f: f["rope_scaling"].get("factor") if is_scaled(f, "linear") else None,
        decode=_interpolation,
    ),
    "rope_scaling_factor": scaling("llama3", "factor", 8.0),
    "low_freq_factor": only_read(scaling("llama3", "low_freq_factor", 1.0)),
    "high_freq_factor": only_read(scaling("llama3", "high_freq_factor", 4.0)),
    "old_context_len": only_read(scaling("llama3", ORIGINAL_CONTEXT, 8192)),
    "yarn_rotary_scaling_factor": replace(
        scaling("yarn", "factor", 1.0),
        default=ABSENT,
        decode=lambda factor, f: scaled("yarn", factor=float(factor)) if f.get("_yarn") else {},
    ),
    "yarn_original_max_position_embeddings": scaling("yarn", ORIGINAL_CONTEXT, 4096),
    "yarn_beta_fast": scaling("yarn", "beta_fast", 32.0),
    "yarn_beta_slow": scaling("yarn", "beta_slow", 1.0),
    "yarn_correction_range_round_to_int": scaling("yarn", "truncate", True),
    **_usual_under_yarn("yarn_mscale", 1),
    **_usual_under_yarn("yarn_mscale_all_dim", 0),
}


def _window(size: Any, facts: Facts) -> Config:
    """Megatron counts the tokens to the left, and transformers counts the present one too."""
    left, _ = size or (-1, 0)
    window = int(left) + 1 if left >= 0 else None
    kinds = [SLIDING if window else FULL for _ in layers(facts)]
    return {"sliding_window": window, "use_sliding_window": bool(window), "layer_types": kinds}


def _sliding(facts: Facts) -> list[int]:
    return [int(kind == SLIDING and bool(facts["sliding_window"])) for kind in facts["layer_types"]]


def _sliding_layers(pattern: Any, facts: Facts) -> Config:
    switches = each_layer(pattern, facts, all_but_each)
    windowed = facts.get("sliding_window")
    return {"layer_types": [SLIDING if on and windowed else FULL for on in switches]}


WINDOWS: ArgumentKeys = {
    "window_size": ConfigKey(
        "sliding_window",
        nullable=True,
        encode=lambda f: (int(f["sliding_window"]) - 1, 0) if any(_sliding(f)) else None,
        decode=_window,
    ),
    "window_attn_skip_freq": ConfigKey(
        "layer_types",
        encode=lambda facts: _sliding(facts) if len({*_sliding(facts)}) > 1 else None,
        decode=_sliding_layers,
    ),
}


def _decode_bases(bases: Any, _: Facts) -> Config:
    return dict(zip(("rope_local_base_freq", "rope_theta"), map(float, bases), strict=True))


def _decode_cycle(pattern: Any, facts: Facts) -> Config:
    """The pattern names each layer's kind, or counts the sliding and full layers of a cycle."""
    if isinstance(pattern[0], str):
        return {"layer_types": [kind for kind, _ in zip(pattern, layers(facts), strict=True)]}
    local, period = pattern[0], sum(pattern)
    return {"layer_types": [SLIDING if n % period < local else FULL for n in layers(facts)]}


# Megatron-Bridge's, for families whose sliding layers have a rotary base of their own.
TWO_BASES: ArgumentKeys = {
    "rotary_base": ConfigKey(
        "rope_theta",
        encode=lambda facts: (facts.get("rope_local_base_freq"), facts["rope_theta"]),
        decode=_decode_bases,
    ),
    "window_size": int_key("sliding_window"),
    **unheld("seq_len_interpolation_factor window_attn_skip_freq"),
}
LAYER_CYCLE: ArgumentKeys = {
    "interleaved_attn_pattern": ConfigKey("layer_types", decode=_decode_cycle)
}
# refold's own argument, for a family whose `torch_dist` stacks sliding and full attention apart.
STACKS_BY_KIND = "sliding_attention_stacks_apart"
TWO_STACKS: ArgumentKeys = {STACKS_BY_KIND: written(_sliding)}


def _mtp_layers(facts: Facts) -> Any:
    depth = facts[MODEL].known_family.tower.mtp_depth
    return (facts.get(depth) or None) if depth else ABSENT


def _one_mtp_layer(repeated: Any, facts: Facts) -> Config:
    """A run that predicts several tokens with one layer stores one."""
    stores_one = repeated and facts.get("mtp_num_layers")
    return dict.fromkeys(("mtp_num_layers", *MTP_COUNTS), 1) if stores_one else {}


def _rotary_share(facts: Facts) -> Any:
    plain = facts[MODEL].known_family.defaults.get("partial_rotary_factor", 1)
    return (
        ABSENT if facts["partial_rotary_factor"] == plain == 1 else facts["partial_rotary_factor"]
    )


# These are written only for a model that needs them.
OTHERS: ArgumentKeys = {
    "rotary_percent": replace(number("partial_rotary_factor"), encode=_rotary_share),
    "mrope_section": ConfigKey(
        "mrope_section",
        encode=lambda facts: lookup(facts, "rope_scaling.mrope_section", ABSENT),
        decode=lambda sizes, _: {
            key: list(map(int, sizes)) for key in ("mrope_section", "rope_scaling.mrope_section")
        },
    ),
    # A table can follow these two switches, unless the family's code needs the first.
    "rotary_interleaved": ConfigKey(
        "rope_interleave",
        decode=lambda on, facts: {"rope_interleave": bool(on and facts.get("rope_interleave"))},
    ),
    "layernorm_zero_centered_gamma": ConfigKey(
        "norm_offset",
        encode=lambda facts: True if facts.get("norm_offset") else ABSENT,
        decode=lambda _, facts: {"norm_offset": facts.get("norm_offset")},
    ),
    **switch("attention_output_gate", has("q_gate", ABSENT)),
    **switch("multi_latent_attention", has("kv_down", ABSENT)),
    "experimental_attention_variant": ConfigKey(
        "experimental_attention_variant",
        nullable=True,
        encode=lambda f: next((v for r, v in _VARIANTS.items() if has(r)(f)), ABSENT),
        decode=lambda name, _: {
            "experimental_attention_variant": "gated_delta_net" if name == "gdn" else name
        },
    ),
    "mtp_num_layers": ConfigKey(
        "mtp_num_layers",
        int,
        nullable=True,
        encode=_mtp_layers,
        decode=lambda n, _: dict.fromkeys(("mtp_num_layers", *MTP_COUNTS), n or 0),
    ),
    "mtp_use_repeated_layer": only_read(ConfigKey("mtp_num_layers", decode=_one_mtp_layer)),
    **unheld("mcore_gpt use_legacy_models megatron_legacy no_rope_freq qk_l2_norm use_mup"),
    **unheld("apply_residual_connection_post_layernorm softmax_scale enable_mhc_connections"),
    **unheld("post_self_attn_layernorm post_mlp_layernorm hybrid_layer_pattern"),
    **unheld("attn_logit_softcapping activation_func_tanh_clamp_scale moe_shortcut_connection"),
    **unheld("moe_shared_expert_glu_interleave_size moe_num_hash_layers"),
    **unheld(NORM_ACROSS_HEADS),
}
