"""Configs as nested dicts, under the keys of transformers 4."""

import copy
from collections.abc import Mapping
from typing import Any

Config = dict[str, Any]
Facts = Mapping[str, Any]
ABSENT: Any = object()
TIED = "tie_word_embeddings"
_FRACTION = "partial_rotary_factor"
# Each rope fact, and its name for the layers with a sliding window where they have their own.
LOCAL_ROPE = {
    "rope_theta": "rope_local_base_freq",
    "rope_scaling": "rope_local_scaling",
    _FRACTION: "rope_local_rotary_factor",
}
_BESIDE_SCALING = {"mrope_section", "llama_4_scaling_beta"}  # these matter under any rope type


def lookup(config: Mapping[str, Any], path: str, default: Any = None) -> Any:
    """Return the value at a dotted path such as `rope_scaling.factor`."""
    value: Any = config
    for key in path.split("."):
        if not isinstance(value, Mapping) or key not in value:
            return default
        value = value[key]
    return value


def with_changes(config: Mapping[str, Any], changes: Mapping[str, Any]) -> Config:
    """Return a copy with values set at dotted paths."""
    result = copy.deepcopy(dict(config))
    for path, value in changes.items():
        *parents, last = path.split(".")
        holder = result
        for key in parents:
            if not isinstance(holder.get(key), dict):
                holder[key] = {}
            holder = holder[key]
        holder[last] = value
    return result


def with_version_4_keys(config: Mapping[str, Any]) -> Config:
    """Return a config with the flat keys, which transformers 5 reads too and others need."""
    result = dict(config)
    if isinstance(result.get("dtype"), str):
        result["torch_dtype"] = result.pop("dtype")
    rope = result.pop("rope_parameters", None) or result.get("rope_scaling")
    if not isinstance(rope, dict):
        return result
    sliding = None
    if isinstance(rope.get("full_attention"), dict):  # one set of parameters for each layer type
        rope, sliding = rope["full_attention"], rope.get("sliding_attention")
    elif isinstance(rope.get("sliding_attention"), dict) and rope.get("full_attention", 0) is None:
        rope = rope["sliding_attention"]  # only those layers rotate
    elif any(isinstance(each, dict) for each in rope.values()):
        return result | {"rope_parameters": rope}  # only its family knows what these sets are for
    flat = _flat_rope(rope)
    if isinstance(sliding, dict):
        result |= _local_rope(_flat_rope(sliding), flat)
    if not result.get("rope_scaling") or result["rope_scaling"] is rope:
        flat.setdefault("rope_scaling", None)
    return result | flat


def _flat_rope(parameters: Mapping[str, Any]) -> Config:
    """Return one set of rope parameters as the keys `rope_theta`, `rope_scaling` and so on."""
    scaling = dict(parameters)
    # The fraction of `proportional` stops some frequencies. It does not shorten what rotates.
    own = ("rope_theta",) if rope_type(scaling) == "proportional" else ("rope_theta", _FRACTION)
    flat = {key: scaling.pop(key) for key in own if key in scaling}
    matters = rope_type(scaling) != "default" or scaling.keys() & _BESIDE_SCALING
    return flat | ({"rope_scaling": scaling} if matters else {})


def _local_rope(sliding: Config, full: Config) -> Config:
    """Return the facts of the sliding layers. Their fraction is stated only if it is their own."""
    local = {LOCAL_ROPE[key]: value for key, value in sliding.items() if value and key != _FRACTION}
    fraction = sliding.get(_FRACTION, 1.0)
    return local | (
        {} if fraction == full.get(_FRACTION, 1.0) else {LOCAL_ROPE[_FRACTION]: fraction}
    )


def with_rope_by_layer_type(config: Config, facts: Mapping[str, Any]) -> Config:
    """Return a config whose rope facts are spelled for a class that has no flat keys for them."""
    full = {key: facts.get(key) for key in LOCAL_ROPE}
    sliding = {key: facts.get(local) for key, local in LOCAL_ROPE.items()}
    sliding |= {key: sliding[key] or full[key] for key in ("rope_theta", _FRACTION)}
    nested = {"full_attention": _nested_rope(full), "sliding_attention": _nested_rope(sliding)}
    flat = {*LOCAL_ROPE, *LOCAL_ROPE.values()}
    return {k: v for k, v in config.items() if k not in flat} | {"rope_parameters": nested}


def with_rope_parameters(config: Config, facts: Mapping[str, Any]) -> Config:
    """Return a config with one set of `rope_parameters`, for a class that ignores the flat keys."""
    return config | {"rope_parameters": _nested_rope({key: facts.get(key) for key in LOCAL_ROPE})}


def with_local_scaling(config: Config, facts: Mapping[str, Any]) -> Config:
    """Spell them by layer type, for a class with flat keys for all but the sliding scaling."""
    return with_rope_by_layer_type(config, facts) if facts["rope_local_scaling"] else config


def _nested_rope(flat: Config) -> Config:
    scaling = flat["rope_scaling"] or {}
    fraction = {} if flat[_FRACTION] in (None, 1) else {_FRACTION: flat[_FRACTION]}
    return scaling | fraction | {"rope_type": rope_type(scaling), "rope_theta": flat["rope_theta"]}


def rope_type(scaling: Mapping[str, Any] | None) -> str:
    kind = str((scaling or {}).get("rope_type") or (scaling or {}).get("type") or "default")
    return "default" if kind == "mrope" else kind  # sections only say which position a pair takes
