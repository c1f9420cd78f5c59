"""From a config to everything that follows from it: defaults, sizes, and the tensors it implies."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from refold import limits
from refold.errors import RefoldError
from refold.model.config import Config, rope_type
from refold.model.family import Family
from refold.model.roles import (
    BIAS,
    DENSE_ROLES,
    EXPERT_ROLES,
    GLOBAL_ROLES,
    HEAD,
    SPARSE_ROLES,
    Axes,
    Geometry,
    Key,
)

SLIDING, FULL = "sliding_attention", "full_attention"
WINDOW_FACTS = ("sliding_window", "use_sliding_window", "max_window_layers", "layer_types")
SPECIAL_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")

_COUNTS = {
    "hidden_size": 2**24,
    "intermediate_size": 2**24,
    "vocab_size": 2**28,
    "num_hidden_layers": limits.LAYERS,
    "num_attention_heads": 2**16,
    "num_key_value_heads": 2**16,
    "head_dim": 2**16,
    "num_local_experts": limits.EXPERTS,
    "moe_intermediate_size": 2**24,
}
_SAME_ACTIVATION = {
    "gelu_new": "gelu_pytorch_tanh",
    "gelu_fast": "gelu_pytorch_tanh",
    "swish": "silu",
}
_ROPE_DEFAULTS: Mapping[str, Config] = {"yarn": {"beta_fast": 32, "beta_slow": 1, "truncate": True}}


def resolve(family: Family, config: Config) -> Config:
    """The config with every default and derived fact filled in, and checked."""
    facts = {**family.defaults, **config}
    facts |= {fact: config[key] for key, fact in family.aliases.items() if config.get(key)}
    for key in ("hidden_size", "num_attention_heads", "num_hidden_layers"):
        _check_count(facts, key)
    heads = facts["num_attention_heads"]
    facts["num_key_value_heads"] = facts.get("num_key_value_heads") or heads
    facts["head_dim"] = facts.get("head_dim") or facts["hidden_size"] // heads
    if family.sparse:
        facts.setdefault("moe_intermediate_size", facts["intermediate_size"])
    else:
        facts |= {"num_local_experts": 1, "moe_intermediate_size": 1}
    for key in _COUNTS:
        _check_count(facts, key)
    if heads % facts["num_key_value_heads"] or facts["head_dim"] % 2:
        raise RefoldError(
            f"The config cannot be right: {heads} heads of size {facts['head_dim']} with "
            f"{facts['num_key_value_heads']} key/value heads. Correct it, or use --set."
        )
    _check_kinds(family, facts)
    # A config may carry keys that this family's code never reads.
    facts |= {
        key: neutral
        for key, neutral in (("sliding_window", None), ("partial_rotary_factor", 1.0))
        if key not in family.defaults
    }
    if "layer_types" not in family.defaults:
        facts["layer_types"] = None
    if family.derive:
        facts |= family.derive(facts)
    if not facts["layer_types"]:
        kind = SLIDING if facts["sliding_window"] else FULL
        facts["layer_types"] = [kind] * facts["num_hidden_layers"]
    return facts


def sliding_except_every(period: int, facts: Config) -> list[str]:
    """Layer types in which each `period`-th layer sees the whole context."""
    layers = range(facts["num_hidden_layers"])
    return facts["layer_types"] or [SLIDING if (i + 1) % period else FULL for i in layers]


def _check_count(facts: Config, key: str) -> None:
    value = facts.get(key)
    if type(value) is not int or not 0 < value <= _COUNTS[key]:
        raise RefoldError(
            f"The config's {key} is {value!r:.60}, and should be a whole number from 1 to "
            f"{_COUNTS[key]:,}. Correct it, or use --set {key}=N."
        )


def _check_kinds(family: Family, facts: Config) -> None:
    """Each fact is of the kind that its default is."""
    kinds: dict[str, Any] = {"rope_scaling": {}, "layer_types": [], "sliding_window": 0}
    for key, default in family.defaults.items():
        example, value = kinds.get(key, default), facts[key]
        kind = int | float if isinstance(example, int | float) else type(example)
        may_be_null = key in kinds or key in family.maths or not isinstance(default, float | str)
        absurd = isinstance(value, int | float) and not abs(value) < 1e18  # NaN too
        if example is not None and (absurd or not isinstance(value, kind)):
            if value is None and may_be_null:
                continue
            raise RefoldError(
                f"The config's {key} is {value!r:.60}, which is not of the right kind. "
                f"Correct it, or use --set {key}=VALUE."
            )


def geometry(family: Family, facts: Config) -> Geometry:
    groups, dim = facts["num_key_value_heads"], facts["head_dim"]
    sizes = {
        "hidden": facts["hidden_size"],
        "vocab": facts["vocab_size"],
        "group": groups,
        "head": facts["num_attention_heads"] // groups,
        "dim": dim,
        "half": 2,
        "freq": dim // 2,
        "ff": facts["intermediate_size"],
        "expert": facts["num_local_experts"],
        "expert_ff": facts["moe_intermediate_size"],
    }
    return {role: Axes.parse(axes, sizes) for role, axes in family.roles.items()}


def is_sparse(family: Family, facts: Config, layer: int) -> bool:
    if not family.sparse or "decoder_sparse_step" not in family.defaults:
        return family.sparse
    dense = facts["mlp_only_layers"] or ()
    return layer not in dense and (layer + 1) % (facts["decoder_sparse_step"] or 1) == 0


def implied_keys(family: Family, facts: Config) -> Iterator[Key]:
    """Every tensor that a model of this config has. A tied head is not one."""

    def holding(switches: Mapping[str, str | bool]) -> set[str]:
        on = (roles for roles, key in switches.items() if key is True or facts.get(str(key)))
        return {role for roles in on for role in roles.split()}

    optional = {role for roles in family.optional for role in roles.split()}
    absent, biased = optional - holding(family.optional), holding(family.biases)
    layers, experts = facts["num_hidden_layers"], facts["num_local_experts"]
    if layers * experts > limits.TENSORS:
        raise RefoldError(f"The config implies more than the limit of {limits.TENSORS:,} tensors.")
    for layer in (None, *range(layers)):
        sparse = layer is not None and is_sparse(family, facts, layer)
        skipped = absent | (DENSE_ROLES if sparse else SPARSE_ROLES)
        for role in family.roles:
            if role in skipped or (role in GLOBAL_ROLES) != (layer is None):
                continue
            for expert in range(experts) if role in EXPERT_ROLES else (None,):
                key = Key(role, layer, expert)
                if key != HEAD or not facts["tie_word_embeddings"]:
                    yield key
                if role in biased:
                    yield key._replace(part=BIAS)


def maths(family: Family, facts: Config) -> Config:
    """The facts that change logits, in one spelling, so that two models can be compared by them."""
    keys = ["hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"]
    keys += ["head_dim", "vocab_size", "rope_theta", *family.maths]
    keys += [key for key in ("rms_norm_eps", "layer_norm_eps") if key in family.defaults]
    if not all(is_sparse(family, facts, i) for i in range(facts["num_hidden_layers"])):
        keys.append("intermediate_size")
    if family.sparse:
        keys += ["num_local_experts", "moe_intermediate_size", "num_experts_per_tok"]
    window = facts["sliding_window"] if SLIDING in facts["layer_types"] else None
    if window and window >= (facts["max_position_embeddings"] or math.inf):
        window = None
    rotated = int(facts["head_dim"] * facts["partial_rotary_factor"])
    return {key: facts.get(key) for key in keys} | {
        "hidden_act": _SAME_ACTIVATION.get(facts["hidden_act"], facts["hidden_act"]),
        "rope_scaling": _plain_rope_scaling(facts),
        "partial_rotary_factor": rotated / facts["head_dim"],
        "sliding_window": window,
        "layer_types": facts["layer_types"] if window and FULL in facts["layer_types"] else None,
    }


def _plain_rope_scaling(facts: Config) -> Config | None:
    scaling = facts["rope_scaling"]
    kind = rope_type(scaling)
    if kind == "default":
        return None
    plain = {**_ROPE_DEFAULTS.get(kind, {}), **scaling, "rope_type": kind}
    if "short_factor" in plain:  # Phi-3 has called this `su` and `yarn`
        plain = {key: plain.get(key) for key in ("short_factor", "long_factor", "attention_factor")}
        plain["rope_type"] = "longrope"
        plain["original_max_position_embeddings"] = facts.get("original_max_position_embeddings")
    return {key: value for key, value in plain.items() if key != "type" and value is not None}


def differences(a: Mapping[str, Any], b: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """(dotted key, in a, in b) for each key of both. Floats agree if they do as float32."""
    for key in (key for key in a if key in b):
        if isinstance(a[key], dict) and isinstance(b[key], dict):
            blank = dict.fromkeys([*a[key], *b[key]])
            for inner, *values in differences(blank | a[key], blank | b[key]):
                yield f"{key}.{inner}", values[0], values[1]
        elif not _agree(a[key], b[key]):
            yield key, a[key], b[key]


def _agree(a: Any, b: Any) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_agree, a, b))
    if isinstance(a, int | float) and isinstance(b, int | float) and float in (type(a), type(b)):
        return math.isclose(a, b, rel_tol=2e-7)
    return bool(a == b)
