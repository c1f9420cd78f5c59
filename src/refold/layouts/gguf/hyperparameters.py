"""A model's facts as an architecture's keys, and what llama.cpp makes of those keys."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from refold.basics.errors import RefoldError
from refold.containers.gguf.keys import ARCHITECTURE, Section, all_typed, as_json, from_json
from refold.containers.gguf.values import Metadata
from refold.families import family_named
from refold.families.common import heads
from refold.families.common.gguf_architectures import (
    HEADLESS,
    Architecture,
    architectures_of,
    own_keys,
    shown_keys,
    stored_architecture,
)
from refold.layouts.common.resolve_config import describe, require_expressible
from refold.layouts.gguf import rope
from refold.layouts.gguf.constants import facts_in_constants, missing_constants
from refold.model.config import TIED, Config, rope_type
from refold.model.facts import differences, resolve
from refold.model.family import Family
from refold.model.job import Job
from refold.model.mapping.table import as_row, fill
from refold.model.model import Model
from refold.model.parts.positions import SLIDING, WINDOW_FACTS
from refold.model.roles import BIAS, WEIGHT, Key
from refold.tensors.notes import Notes
from refold.tensors.tensor import Tensors

KEPT = "refold.config"  # the facts that llama.cpp has no key for, as JSON
EMBEDDING = "token_embd.weight"

# Facts that llama.cpp's own converter drops: a difference in them warns, and in any other refuses.
# Each comes with the config keys that bring it back.
_TOLERATED: Mapping[str, tuple[str, ...]] = {
    "sliding_window": WINDOW_FACTS,
    "layer_types": WINDOW_FACTS,
    "rope_scaling": ("rope_scaling", "original_max_position_embeddings"),
}
# Keys that converters write for any model, and that llama.cpp obeys only where a table has them.
_HARMLESS = (
    *("vocab_size", "tensor_data_layout", "use_parallel_residual", "attention.causal"),
    *("attention.sliding_window", "attention.sliding_window_pattern", "attention.layer_norm_"),
    *("expert_feed_forward_length", "expert_shared_feed_forward_length", "attn_logit_softcapping"),
    *("ssm.", "pooling_type", "dense_2_feat_", "dense_3_feat_", "classifier.output_labels"),
    *("attention.key_length", "attention.head_count_kv", "rope.freq_base", "rope.dimension_count"),
)


def _tolerated(architecture: Architecture) -> dict[str, tuple[str, ...]]:
    return {**_TOLERATED, **{fact: (fact,) for fact in architecture.spelling.tolerated}}


def read_config(
    architecture: Architecture, metadata: Metadata, tensors: Tensors, job: Job
) -> tuple[Config, Config]:
    """Return the model's config, and the keys of the architecture that it does not account for."""
    run = _as_run(architecture, metadata, tensors, job.reads_values)
    kept, base = from_json(metadata, KEPT), job.base.described if job.base else None
    name = kept.get("model_type") or (base and base.family and base.family.name)
    kin = family_named(name) if name else None
    kin = kin and heads.variant(kin, heads.ending_of(architecture.family))
    config = dict(run)
    keepable = {key for keys in _tolerated(architecture).values() for key in keys}
    keepable.update(architecture.spelling.kept)
    for borrower in architectures_of(kin) if kin else ():
        if borrower.spelling.borrowed and borrower.name == architecture.name:
            config |= _identity(borrower.family)
            if base and "model_type" not in kept:
                config |= {key: base.facts[key] for key in borrower.spelling.kept}
            keepable.update(borrower.spelling.kept)
    config |= {key: value for key, value in kept.items() if key in keepable}
    return config, _untranslated(architecture, metadata, run)


def _identity(family: Family) -> Config:
    classes = {"architectures": [family.architecture]} if heads.ending_of(family) else {}
    return {"model_type": family.name, **classes}


def _untranslated(architecture: Architecture, metadata: Metadata, run: Config) -> Config:
    keys, table = own_keys(metadata), architecture.config
    known = table.names | rope.keys_read(run.get("rope_scaling"))
    strange = [k for k, v in keys.items() if v and k not in known and not k.startswith(_HARMLESS)]
    with suppress(RefoldError):  # it is reported later, unless --set corrects it
        strange += table.contradicted(keys, resolve(architecture.family, run).facts)
    return {f"{architecture.name}.{k}": keys[k] for k in strange if not rope.is_neutral(k, keys[k])}


def _as_run(
    architecture: Architecture, metadata: Metadata, tensors: Tensors, reads_values: bool
) -> Config:
    """The config of the model that llama.cpp runs."""
    family, keys = architecture.family, own_keys(metadata) | shown_keys(tensors)
    keys |= {"vocab_size": tensors[EMBEDDING].rows} if EMBEDDING in tensors else {}
    stated = architecture.config.read(keys, "The GGUF", family.defaults, f"{architecture.name}.")
    shown = architecture.spelling.shown(tensors) if architecture.spelling.shown else {}
    config = {**_identity(family), **stated, **shown}
    config |= facts_in_constants(architecture.spelling, tensors) if reads_values else {}
    if depth := family.tower.prediction_depth:
        config.setdefault(depth, 0)
    if "rope_scaling" in family.defaults:
        size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        pairs = (keys.get("rope.dimension_count") or size) // 2
        divisors = rope.read_divisors(tensors, pairs, reads_values)
        used = max(int(pairs * architecture.spelling.rotates), 1)
        divisors = {name: values[:used] for name, values in divisors.items()}
        scaling = rope.read_scaling(family, Section(metadata, architecture.name), divisors, config)
        more = config.get("rope_scaling")
        config["rope_scaling"] = (
            {"rope_type": "default", **more, **(scaling or {})} if more else scaling
        )
    return _switches(architecture, tensors, config[family.tower.depth]) | config


def _switches(architecture: Architecture, tensors: Tensors, layers: int) -> Config:
    """Biases and optional roles have no keys: the tensors show them."""
    family = architecture.family
    switches: Config = {}
    for part, by_roles in ((BIAS, family.biases), (WEIGHT, family.optional)):
        for roles, switch in by_roles.items():
            if isinstance(switch, str) and not switches.get(switch):
                switches[switch] = any(
                    fill(name, Key("", layer, 0, part), layers) in tensors
                    for name, row in architecture.table.items()
                    if as_row(row).roles[0] in roles.split()
                    for layer in range(layers)
                )
    return switches


def write_config(
    architecture: Architecture, model: Model, tensors: Tensors, layout: str, notes: Notes
) -> tuple[Metadata, Tensors]:
    """Return the keys, and the tensors made of facts. It refuses if they mean another model."""
    scaling, derived = rope.write_scaling(architecture, model)
    derived |= missing_constants(architecture.spelling, model, tensors)
    keys = architecture.config.values(model.facts)
    keys |= {rope.PREFIX + key: value for key, value in scaling.items()}
    metadata = all_typed({ARCHITECTURE: architecture.name})
    metadata |= all_typed(keys, f"{architecture.name}.")
    if heads.ending_of(architecture.family) == heads.NONE and architecture.spelling.head != "none":
        metadata |= all_typed({HEADLESS: True})
    read_as = stored_architecture(metadata, tensors)
    if read_as is None or not (read_as.family is model.family or architecture.spelling.borrowed):
        raise RefoldError(
            f"llama.cpp would not take a {architecture.name} GGUF of {model.layers} layers to be "
            f"a {model.known_family.name} model."
        )
    run = _as_run(read_as, metadata, tensors | derived, reads_values=True)
    kept = _kept_facts(model, describe(run, Job()), _tolerated(read_as), notes)
    tolerated = {key: value for key, value in kept.items() if key != "model_type"}
    kept |= {key: model.facts[key] for key in architecture.spelling.kept}
    if "model_type" in kept:  # what llama.cpp runs must be this model too, and not only come back
        beyond = {fact for fact, keys in _tolerated(read_as).items() if tolerated.keys() & keys}
        require_expressible(model, run, {TIED: False}, layout, notes, beyond)
    require_expressible(
        model, run | kept | _identity(model.known_family), {TIED: False}, layout, notes
    )
    return metadata | all_typed({KEPT: as_json(kept)}), derived


def _kept_facts(
    model: Model, run: Model, tolerated: Mapping[str, tuple[str, ...]], notes: Notes
) -> Config:
    """What it takes to read this model back, with a warning wherever llama.cpp will differ."""
    family, names = model.known_family, set[str]()
    in_tensors = rope_type(model.maths.get("rope_scaling")) in rope.IN_TENSORS
    for key, ours, theirs in differences(model.maths, run.maths):
        fact = key.partition(".")[0]
        names.update(tolerated.get(fact, ()))
        if fact in tolerated and not (fact == "rope_scaling" and in_tensors):
            notes.add(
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
