"""Configs as nested dicts, under the keys of transformers 4."""

import copy
from collections.abc import Mapping
from typing import Any

Config = dict[str, Any]
ABSENT: Any = object()
TIED = "tie_word_embeddings"


def lookup(config: Mapping[str, Any], path: str, default: Any = None) -> Any:
    """The value at a dotted path such as `rope_scaling.factor`."""
    value: Any = config
    for key in path.split("."):
        if not isinstance(value, Mapping) or key not in value:
            return default
        value = value[key]
    return value


def updated(config: Mapping[str, Any], changes: Mapping[str, Any]) -> Config:
    """A copy with values set at dotted paths."""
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
    """transformers 5 reads both spellings; most other readers silently ignore the new one."""
    result = dict(config)
    if isinstance(result.get("dtype"), str):
        result["torch_dtype"] = result.pop("dtype")
    rope = result.pop("rope_parameters", None) or result.get("rope_scaling")
    if not isinstance(rope, dict):
        return result
    if isinstance(rope.get("full_attention"), dict):  # one set of parameters for each layer type
        if local := lookup(rope, "sliding_attention.rope_theta"):
            result["rope_local_base_freq"] = local
        rope = rope["full_attention"]
    scaling = dict(rope)
    for key in ("rope_theta", "partial_rotary_factor"):
        if key in scaling:
            result[key] = scaling.pop(key)
    if rope_type(scaling) != "default" or "mrope_section" in scaling:
        result["rope_scaling"] = scaling
    elif not result.get("rope_scaling") or result["rope_scaling"] is rope:
        result["rope_scaling"] = None
    return result


def rope_type(scaling: Mapping[str, Any] | None) -> str:
    kind = str((scaling or {}).get("rope_type") or (scaling or {}).get("type") or "default")
    return "default" if kind == "mrope" else kind  # sections only say which position a pair takes
