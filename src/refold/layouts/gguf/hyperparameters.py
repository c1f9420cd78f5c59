"""A model's facts as an architecture's keys, and what llama.cpp makes of those keys."""

import json
import math
from typing import Any

from refold import limits
from refold.containers.documents import Document
from refold.containers.gguf.keys import ARCHITECTURE, Section, all_typed, as_json, from_json
from refold.containers.gguf.values import Metadata, scalar
from refold.errors import RefoldError, listed
from refold.job import Job
from refold.layouts.common.resolve_config import describe, require_expressible
from refold.layouts.gguf import rope
from refold.layouts.gguf.architectures import WINDOW, Architecture, architecture_named
from refold.lazy.tensor import Tensors
from refold.mapping.table import as_row, fill
from refold.model.config import TIED, Config, rope_type
from refold.model.facts import FULL, SLIDING, WINDOW_FACTS, differences, sliding_except_every
from refold.model.model import Model
from refold.model.roles import BIAS, WEIGHT

KEPT = "refold.config"  # the facts that llama.cpp has no key for, as JSON

_REQUIRED = {
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
}
_EPSILONS = {
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_eps",
}
_GROUPS, _ROTATED = "attention.head_count_kv", "rope.dimension_count"
_KEY_SIZE, _VALUE_SIZE = "attention.key_length", "attention.value_length"
_PERIOD = "attention.sliding_window_pattern"

# Facts that llama.cpp's own converter drops: a difference in them warns, and in any other refuses.
# Each comes with the config keys that bring it back.
_TOLERATED = {
    "sliding_window": WINDOW_FACTS,
    "layer_types": WINDOW_FACTS,
    "rope_scaling": ("rope_scaling", "original_max_position_embeddings"),
    "query_pre_attn_scalar": ("query_pre_attn_scalar",),
    "norm_topk_prob": ("norm_topk_prob",),
}
_KEEPABLE = {"model_type", *(key for keys in _TOLERATED.values() for key in keys)}


def stored_architecture(metadata: Metadata) -> Architecture | None:
    """None if refold knows no family that computes what these keys describe."""
    name = scalar(metadata, ARCHITECTURE)
    section = Section(metadata, name)
    sparse, layers = bool(section.get("expert_count")), section.get("block_count")
    architecture = architecture_named(name, sparse=sparse, layers=layers)
    by_layer = (metadata.get(f"{name}.{key}") for key in (*_REQUIRED, _GROUPS))
    if any(value and value.items for value in by_layer) or not section.get(
        "attention.causal", True
    ):
        return None
    return architecture


def read_config(
    architecture: Architecture, metadata: Metadata, tensors: Tensors, job: Job
) -> Config:
    kept = {key: value for key, value in from_json(metadata, KEPT).items() if key in _KEEPABLE}
    base = job.base.described if job.base else None
    names = [family.name for family in architecture.also_holds]
    if base and base.family and base.family.name in names:
        kept.setdefault("model_type", base.family.name)
    if kept.get("model_type") not in names:
        kept["model_type"] = architecture.family.name
    return _as_run(architecture, metadata, tensors, job.reads_values) | kept


def _as_run(
    architecture: Architecture, metadata: Metadata, tensors: Tensors, reads_values: bool
) -> Config:
    """The config of the model that llama.cpp runs."""
    section, family = Section(metadata, architecture.name), architecture.family
    epsilons = {key: fact for key, fact in _EPSILONS.items() if fact in family.defaults}
    if missing := [f"{section.name}.{k}" for k in _REQUIRED if not section.number(k)]:
        raise RefoldError(f"The GGUF lacks {listed(missing)}. Give it with --set {missing[0]}=N.")
    config: Config = {fact: section.number(key) for key, fact in (_REQUIRED | epsilons).items()}
    heads, layers = config["num_attention_heads"], config["num_hidden_layers"]
    share = config["hidden_size"] // heads
    size = section.number(_KEY_SIZE, share)
    rotated = section.number(_ROTATED, size)
    embedding = tensors.get("token_embd.weight")
    config |= {
        "model_type": family.name,
        "vocab_size": embedding.rows if embedding else section.number("vocab_size"),
        "max_position_embeddings": section.number("context_length"),
        "num_key_value_heads": section.number(_GROUPS, heads),
        "head_dim": size if size != share or "head_dim" in family.defaults else None,
        "rope_theta": float(section.number("rope.freq_base", 10000)),
    }
    config = {fact: value for fact, value in config.items() if value is not None}
    for key, (fact, default) in architecture.keys.items():
        config[fact] = section.number(key) or default
    if "partial_rotary_factor" in family.defaults and 0 < rotated <= size:
        config["partial_rotary_factor"] = _fraction(rotated, size)
    elif rotated != size:
        raise RefoldError(
            f"The GGUF rotates {rotated} of a head's {size} values, which a {family.name} cannot."
        )
    if architecture.large_layers:
        config["query_pre_attn_scalar"] = share if layers == architecture.large_layers else size
    if architecture.window_period and type(layers) is int and layers <= limits.LAYERS:
        period = section.number(_PERIOD, architecture.window_period) or layers + 1
        config["layer_types"] = _layer_types(period if config["sliding_window"] else 1, layers)
        config["sliding_window"] = config["sliding_window"] or family.defaults["sliding_window"]
    divisors = rope.read_divisors(tensors, int(rotated) // 2, reads_values)
    config["rope_scaling"] = rope.read_scaling(architecture, section, divisors, config)
    return config | _switches(architecture, tensors) | dict(architecture.implied)


def _fraction(part: int, whole: int) -> float:
    """One that gives `part` back when it is multiplied by `whole` and rounded down."""
    return part / whole if int(part / whole * whole) == part else math.nextafter(part / whole, 1)


def _layer_types(period: int, layers: int) -> list[str]:
    return sliding_except_every(period, {"num_hidden_layers": layers, "layer_types": None})


def _switches(architecture: Architecture, tensors: Tensors) -> Config:
    """Biases and optional norms have no keys: the tensors of the first layer show them."""
    family, switches = architecture.family, {}
    for part, by_roles in ((BIAS, family.biases), (WEIGHT, family.optional)):
        for roles, switch in by_roles.items():
            if isinstance(switch, str):
                switches[switch] = any(
                    fill(name, part, 0, 0, 0) in tensors
                    for name, row in architecture.table.items()
                    if as_row(row).roles[0] in roles.split()
                )
    return switches


def write_config(
    architecture: Architecture, model: Model, tensors: Tensors, layout: str, job: Job
) -> tuple[Metadata, Tensors]:
    """The keys and the rope tensors. It is refused if they would mean another model."""
    scaling, divisors = rope.write_scaling(architecture, model)
    keys = _keys(architecture, model) | {rope.PREFIX + key: v for key, v in scaling.items()}
    metadata = all_typed({ARCHITECTURE: architecture.name})
    metadata |= all_typed(keys, f"{architecture.name}.")
    read_as = stored_architecture(metadata)
    if read_as is None or not read_as.holds(model.family):
        raise RefoldError(
            f"llama.cpp would not take a {architecture.name} GGUF of {model.layers} layers to be "
            f"a {model.known_family.name} model."
        )
    run = _as_run(architecture, metadata, tensors | divisors, reads_values=True)
    kept = _kept_facts(model, describe(run, Job()), job)
    require_expressible(model, run | kept, {TIED: False}, layout, job)
    return metadata | all_typed({KEPT: as_json(kept)}), divisors


def _keys(architecture: Architecture, model: Model) -> Document:
    facts, family = model.facts, model.known_family
    epsilons = {key: fact for key, fact in _EPSILONS.items() if fact in family.defaults}
    # Command-R's config gives its real context under another key.
    longest = facts.get("model_max_length") if architecture.qk_norm_layers else None
    keys = {key: facts[fact] for key, fact in (_REQUIRED | epsilons).items()}
    keys |= {
        "context_length": longest or facts["max_position_embeddings"] or 2048,
        "vocab_size": facts["vocab_size"],
        _GROUPS: facts["num_key_value_heads"],
        _KEY_SIZE: facts["head_dim"],
        _VALUE_SIZE: facts["head_dim"],
        _ROTATED: int(facts["head_dim"] * facts["partial_rotary_factor"]),
        "rope.freq_base": facts["rope_theta"],
        **{key: facts[fact] for key, (fact, _) in architecture.keys.items()},
    }
    if WINDOW in keys:
        keys[WINDOW] = keys[WINDOW] or 0
    kinds = facts["layer_types"]
    if architecture.window_period and kinds != _layer_types(architecture.window_period, len(kinds)):
        keys[_PERIOD] = [*kinds, FULL].index(FULL) + 1
    return keys


def _kept_facts(model: Model, run: Model, job: Job) -> Config:
    """What it takes to read this model back, with a warning wherever llama.cpp will differ."""
    family, names = model.known_family, set[str]()
    in_tensors = rope_type(model.maths["rope_scaling"]) in ("llama3", "longrope")
    for key, ours, theirs in differences(model.maths, run.maths):
        fact = key.partition(".")[0]
        names.update(_TOLERATED.get(fact, ()))
        if fact in _TOLERATED and not (fact == "rope_scaling" and in_tensors):
            job.notes.add(
                "warning",
                f"llama.cpp will run this model with {key} = {_shown(theirs)}, and its config "
                f"says {_shown(ours)}, so its logits can differ.",
            )
    kept = {"model_type": family.name} if family != run.family else {}
    names.update(WINDOW_FACTS if kept else ())
    return kept | {key: model.facts[key] for key in names if key in family.defaults}


def _shown(value: Any) -> str:
    if isinstance(value, list) and SLIDING in value:
        return f"{value.count(SLIDING)} sliding layers, the first being {value.index(SLIDING)}"
    return f"{json.dumps(value):.80}"
