"""The towers, MTP layers, types and processor files that `--base` gives a run."""

import re
from dataclasses import replace

from refold.catalog.towers import find_not_run
from refold.catalog.wrappers import standing_alone
from refold.layouts.common.hf_model import HF
from refold.layouts.common.layout import Checkpoint
from refold.lora.stored_names import StoredNames
from refold.model.job import Job
from refold.model.layer_names import MTP_COUNTS, stated_count, tower_sections
from refold.model.model import Model
from refold.model.roles import EMBED, HEAD, Key
from refold.pipeline.frozen import (
    counts_differ,
    drops_from,
    find_lacking,
    note_copied,
    refuse_pruned,
)
from refold.pipeline.mtp import find_mtp_by_name, find_mtp_keys
from refold.quantize.releases.scheme import settings_in
from refold.tensors.codec import F32, F64
from refold.tensors.notes import Notes
from refold.tensors.tensor import Shape, Tensors

_PROCESSOR_FILE = re.compile(r"[^/]*processor[^/]*\.json")


def with_base_parts(model: Model, saved: Checkpoint, job: Job, *, towers: bool) -> Model:
    """Return a model with what it lacks of its base. `towers` says whether those are wanted."""
    described = job.base.described if job.base else None
    if described is None or model.refusal:
        return model
    towers = towers and bool(tower_sections(described.origin.config or {}))
    mtp_count = stated_count(described.config, MTP_COUNTS)
    # A quantized release would have to be decoded to take other tensors.
    may_lack = model.family and (towers or mtp_count) and not settings_in(model.config)
    narrows = job.options.dtype and Model(None, {}, extras=saved.ranks[0]).main_codec == F32
    base = job.base_with_weights() if may_lack or narrows else None
    if base and may_lack and _has_its_shapes(model, base) and not drops_from(base, saved):
        model = _with_towers(model, base, job.notes) if towers else model
        model = _with_mtp(model, base, job)
    if base and narrows and base.main_codec not in (F32, F64):
        model = _with_types(model, base)
    return _with_processor(model, described) if model.wrapper or not model.family else model


def _has_its_shapes(model: Model, base: Model) -> bool:
    """Return whether a model can be a run of this base. It may have added tokens."""

    def shapes(each: Model) -> dict[Key, Shape]:
        keys = (key for key in each.implied_keys() if key.role not in (EMBED.role, HEAD.role))
        return {key: each.geometry.shape(key) for key in keys}

    return base.family is not None and shapes(model) == shapes(base)


def _with_towers(model: Model, base: Model, notes: Notes) -> Model:
    offered = _without(base.towers, find_mtp_by_name(base))
    if not offered or base.origin.layout != HF:
        return model
    if model.wrapper and model.origin.metadata:
        return _with_parts_not_run(model, base, notes)
    whole = _inside(model, base)
    if whole is None:
        return model
    own = _without(whole.towers, find_mtp_by_name(whole))
    frozen = find_lacking(own, offered, lambda name: "tower" if name in offered else None)
    note_copied(frozen, notes)
    refuse_pruned(offered, frozen, notes)
    return replace(whole, extras=whole.extras | frozen)


def _with_parts_not_run(model: Model, base: Model, notes: Notes) -> Model:
    """Return a GGUF's model with the parts of its base that no mmproj file holds."""
    lacking = {section for section, names in find_not_run(model).items() if not names}
    offered = {
        n for section, names in find_not_run(base).items() if section in lacking for n in names
    }
    copied = {name: tensor for name, tensor in base.extras.items() if name in offered}
    note_copied(copied, notes)
    return replace(model, extras=model.extras | copied)


def _inside(model: Model, base: Model) -> Model | None:
    """Return the model inside its base's wrapper, or None if it does not belong there."""
    assert base.wrapper
    if model.wrapper:
        ours, theirs = model.wrapper.config, base.wrapper.config
        same = ours.get("model_type") == theirs.get("model_type")
        same = same and tower_sections(ours) == tower_sections(theirs)
        same = same and not counts_differ(ours, theirs)
        return model if same and model.origin.layout == HF else None
    if model.family is base.family:
        # A key that the run's config leaves out has its default, and not the base's value.
        config = {key: model.facts[key] for key in base.config if key in model.facts} | model.config
    elif _is_its_text_alone(model, base):
        config = base.config
    else:
        return None
    return replace(
        model,
        family=base.family,
        config={key: value for key, value in config.items() if key != "architectures"},
        wrapper=replace(base.wrapper, from_base=True),
        origin=replace(model.origin, config=None),
    )


def _is_its_text_alone(model: Model, base: Model) -> bool:
    alone = base.known_family.alone
    if alone is None or alone.family is not model.family:
        return False
    text = standing_alone(replace(base, wrapper=None), Notes())
    return (text.maths, text.geometry) == (model.maths, model.geometry)


def _with_mtp(model: Model, base: Model, job: Job) -> Model:
    counts = {key: base.config[key] for key in MTP_COUNTS if key in base.config}
    unwanted = any(job.fact_overrides.get(key, count) != count for key, count in counts.items())
    has_own = find_mtp_by_name(model) or find_mtp_keys(model)
    if unwanted or has_own or model.family is not base.family:
        return model
    whole, keys = model.with_facts(**counts), find_mtp_keys(base)
    named = find_mtp_by_name(base) if base.origin.layout == HF else []
    if not (keys or named) or any(whole.geometry.shape(k) != base.tensors[k].shape for k in keys):
        return model
    note_copied([*map(str, keys), *named], job.notes)
    return replace(
        whole,
        tensors=model.tensors | {key: base.tensors[key] for key in keys},
        extras=model.extras | {name: base.extras[name] for name in named},
        supplied=frozenset(named),
    )


def _with_types(model: Model, base: Model) -> Model:
    """Mark the tensors that the base keeps in F32, so that `--dtype` spares them."""
    if model.family is not base.family:
        return model
    keys = (key for key, t in base.tensors.items() if t.codec == F32 and key not in base.widened)
    own = StoredNames(model.extras)
    names = (own.find(name) for name, tensor in base.extras.items() if tensor.codec == F32)
    return replace(model, kept_in_f32=frozenset([*keys, *names]))


def _with_processor(model: Model, base: Model) -> Model:
    """Add all of the base's processor files or none, since each can override another."""
    if any(map(_PROCESSOR_FILE.fullmatch, model.files)):
        return model
    offered = {name: blob for name, blob in base.files.items() if _PROCESSOR_FILE.fullmatch(name)}
    return replace(model, files=model.files | offered)


def _without(tensors: Tensors, names: list[str]) -> Tensors:
    left_out = set(names)
    return {name: tensor for name, tensor in tensors.items() if name not in left_out}
