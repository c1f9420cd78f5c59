"""Changes to each key of a family's config class, found from the class and its code."""

import dataclasses
import inspect
import re
import sys

from tests.families import test_defaults, tiny
from tests.support import oracles
from tests.support.models import transformers

_GENERAL = transformers.PretrainedConfig().to_dict().keys() - {"tie_word_embeddings"}
_GENERAL |= {"allow_global_per_layer_attribute_access"}
_ACTIVATIONS = ("silu", "gelu", "relu", "gelu_pytorch_tanh", "gelu_new", "relu2")
# What scripts and other families' configs bring along, whether or not this class reads it.
FOREIGN = {
    "sliding_window": 4,
    "attention_bias": True,
    "hidden_act": "relu",
    "head_dim": 16,
    "norm_topk_prob": True,
    "attn_logit_softcapping": 0.5,
    "final_logit_softcapping": 0.5,
    "rope_traditional": True,
    "is_causal": False,
}
# Releases set these and their own code obeys them, so transformers is no judge.
_OVERLOOKED = {"mpt": ("attn_config.alibi", "attn_config.prefix_lm")}
_SHORT = {"factor": 4.0, "original_max_position_embeddings": 16}
_SCALINGS = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "dynamic": {"rope_type": "dynamic", "factor": 4.0},
    "llama3": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | _SHORT,
    "yarn": {"rope_type": "yarn"} | _SHORT,
    "yarn with betas": {"rope_type": "yarn", "beta_fast": 2.0, "beta_slow": 0.1} | _SHORT,
    "yarn with a gain": {"rope_type": "yarn", "attention_factor": 1.5} | _SHORT,
    "yarn with mscale": {"rope_type": "yarn", "mscale": 3.0, "mscale_all_dim": 1.5} | _SHORT,
    "half": {"partial_rotary_factor": 0.5},
}


def changes_of(config):
    """Return {label: keywords} for each other value of each key."""
    stated, code = config.to_dict(), _source_of(config)
    hints = {k: str(v) for c in type(config).__mro__ for k, v in inspect.get_annotations(c).items()}
    found = {}
    for key, value in stated.items():
        if key not in _GENERAL and not test_defaults.HARMLESS.search(key):
            for label, other in _others(key, value, hints.get(key, ""), code):
                found[label] = {key: other}
    absent = (key for key in FOREIGN if key not in stated and not hasattr(config, key))
    return found | {f"foreign {key}": {key: FOREIGN[key]} for key in absent}


def _source_of(config):
    modules = (
        type(config).__module__.replace("configuration_", p)
        for p in ("modeling_", "configuration_")
    )
    return "".join(inspect.getsource(sys.modules[name]) for name in modules if name in sys.modules)


def _others(key, value, hint, code):
    """Yield (label, value). A section is changed in one of its keys at a time."""
    if isinstance(value, dict):
        for inner, each in value.items():
            if inner not in ("rope_type", "type", "model_type", *_GENERAL):
                for label, other in _others(str(inner), each, "", code):
                    yield f"{key}.{label}", value | {inner: other}
        if "rope_theta" in value:
            replaced = (*_SCALINGS["yarn with betas"], "short_factor", "long_factor")
            plain = {k: v for k, v in value.items() if k not in replaced}
            for label, scaling in _SCALINGS.items():
                yield f"{key}: {label}", (plain if "rope_type" in scaling else value) | scaling
        return
    if not test_defaults.HARMLESS.search(key):
        for other in _values(key, value, hint, code):
            if other != value:
                yield f"{key}={other}", other


def _values(key, value, hint, code):
    optional = [None] if "None" in hint else []
    if isinstance(value, bool) or (value is None and "bool" in hint):
        return [not value]
    if re.search(r"eps(ilon)?$", key):
        return [0.05]
    if isinstance(value, str):
        if value in _ACTIVATIONS:
            return ["relu", "gelu" if value == "silu" else "silu"]
        return sorted(set(re.findall(rf'\b{re.escape(key)} [=!]= "(\w+)"', code)))
    if isinstance(value, list | tuple):
        return _lists(list(value))
    if value is None:
        return [0.5] if "float" in hint else [4] if re.match(r"int\b", hint) else []
    if isinstance(value, float):
        return [value / 50 if value > 20 else value * 1.7 or 0.3, *optional]
    if "per_tok" in key:  # twice as many would be all that the chosen groups have
        return [value + 1]
    return [value * 2 if 0 < value < 1024 else value // 64 or 1, *optional]


def _lists(items):
    if not items:
        return [[0]]
    if len(set(map(str, items))) > 1:
        return [items[::-1], [items[0]] * len(items)]
    numeric = type(items[0]) in (int, float)
    return [[items[0] * 2 or 1, *items[1:]]] if numeric else []


def _only_in_mlx(name, config):
    """Return another value for each setting of mlx-lm's class that transformers' class lacks."""
    kind = tiny.FAMILIES[name].spelling("mlx").name or name
    _, arguments = oracles.module("mlx_lm.utils")._get_classes({"model_type": kind})
    usual = {field.name: field.default for field in dataclasses.fields(arguments)}
    own = {
        k: v for k, v in usual.items() if type(v) in (bool, int, float) and not hasattr(config, k)
    }
    return {k: not v if type(v) is bool else v * 2 or 1 for k, v in own.items()}


def for_family(name, base, layout):
    tiny.class_of(name)  # so that its code is imported
    config = tiny.config_of(name, **base)
    config.allow_global_per_layer_attribute_access = True  # or `hasattr` raises
    foreign = _only_in_mlx(name, config) if layout == "mlx" else {}
    found = changes_of(config) | {f"foreign {key}": {key: v} for key, v in foreign.items()}
    return {k: change for k, change in found.items() if not k.startswith(_OVERLOOKED.get(name, ()))}
