"""`--layers`: from a model to one with only some of its layers, renumbered."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from refold.basics.errors import RefoldError
from refold.layouts.common.hf_model import HF, HfOrigin
from refold.layouts.gguf.reading import GgufOrigin
from refold.model.config import Config
from refold.model.facts import differences
from refold.model.layer_names import decoder_stacks, stacks_of, stated_layers, text_config
from refold.model.model import Model, Origin
from refold.model.options import Layers
from refold.model.part import LAYER, choose_parts
from refold.model.roles import Key
from refold.pipeline.layer_cuts import (
    changed_keys,
    cut_config,
    cut_gguf,
    cut_tensors,
    gguf_layers,
    numbered_layers,
    renumber_layers,
    require_layers,
)
from refold.tensors.notes import Notes
from refold.tensors.tensor import Tensors

_Value = TypeVar("_Value")
_OVER_THE_DEPTH = ("scale_depth",)  # factors that the model divides by the root of its depth


def layer_count(model: Model) -> int | None:
    if model.family:
        return model.layers
    if model.origin.metadata is not None:
        return gguf_layers(model.origin.metadata)
    return stated_layers(text_config(model.config)) or numbered_layers(model.extras)


def keep_layers(model: Model, kept: Layers, notes: Notes) -> Model:
    """Return the model with these layers, no MTP layers, and a config to match."""
    count = require_layers(kept, layer_count(model))
    notes.add("lossy", f"Kept {len(kept)} of {count} layers, so this is a model for debugging.")
    if key := next((key for key in _OVER_THE_DEPTH if model.config.get(key)), None):
        text = f"With {key}, what each layer adds grows as the layers get fewer."
        notes.add("warning", text)
    if model.family:
        cut = _by_roles(model, kept, count)
        if lost := _lost_kinds(model, cut):
            text = f"--layers keeps no {lost} layer. llama.cpp may abort without one of each kind."
            notes.add("warning", text)
        return cut
    if kept != tuple(range(len(kept))):
        notes.caveat(
            "layer_numbers",
            "refold does not know this architecture. If its code treats a layer by its number, "
            "the renumbered layers will compute something else.",
        )
    config, extras = cut_config(model.config, kept, count), cut_tensors(model.extras, kept)
    return replace(model, config=config, extras=extras, origin=_origin(model.origin, kept, count))


def _lost_kinds(model: Model, cut: Model) -> str:
    before, after = (set(each.facts.get("layer_types") or ()) for each in (model, cut))
    return " or ".join(sorted(map(str, before - after)))


def keep_roles(by_key: Mapping[Key, _Value], kept: Layers) -> dict[Key, _Value]:
    places = {None: None} | {old: new for new, old in enumerate(kept)}
    return {
        key._replace(layer=places[key.layer]): value
        for key, value in by_key.items()
        if key.layer in places
    }


def _by_roles(model: Model, kept: Layers, count: int) -> Model:
    # A default that speaks of layers, such as a pattern of windows, must now be stated.
    facts = {key: model.facts[key] for key in model.known_family.defaults}
    changes = changed_keys(model.config | facts, count, kept)
    changes = {key: value for key, value in changes.items() if value != model.facts.get(key)}
    extras = _by_names(model.extras, kept)
    wrapper = model.wrapper
    if wrapper and stated_layers(text_config(wrapper.config)):
        wrapper = replace(wrapper, config=cut_config(wrapper.config, kept, count))
    cut = replace(
        model.with_facts(**changes),
        tensors=keep_roles(model.tensors, kept),
        widened=frozenset(keep_roles(dict.fromkeys(model.widened), kept)),
        extras=extras,
        strays=tuple(name for name in extras if name not in model.towers),
        buffers=_by_names(model.buffers, kept),
        untranslated=model.untranslated | changed_keys(model.untranslated, count, kept),
        wrapper=wrapper,
        origin=_origin(model.origin, kept, count),
    )
    for new, old in enumerate(kept):
        same_roles = cut.geometry.by_layer[new] == model.geometry.by_layer[old]
        if not same_roles or any(differences(_maths_of(cut, new), _maths_of(model, old))):
            raise RefoldError(
                f"--layers: a {model.known_family.name} config cannot give layer {new} the parts "
                f"of layer {old}. Choose layers that keep their kinds in order, such as 0-{old}."
            )
    return cut


def _maths_of(model: Model, layer: int) -> Config:
    """Return what one layer computes, so that a fact which the cut did not follow is a refusal."""
    maths: Config = {}
    for part, facts in choose_parts(model.known_family.tower.layer, model.facts | {LAYER: layer}):
        maths |= part.maths(facts)
    kinds = model.facts.get("layer_types")  # a window is stated for the whole model
    return maths | {"sliding_window": None, "layer_types": kinds and kinds[layer]}


def _by_names(tensors: Tensors, kept: Layers) -> Tensors:
    """Tensors without a role, of which those in the decoder's layers follow their layer."""
    stacks = decoder_stacks(stacks_of(tensors))
    return renumber_layers(tensors, stacks[0].prefix if stacks else "\0", kept)


def _origin(origin: Origin, kept: Layers, count: int) -> Origin:
    """Return what a copy would take over from the source, cut likewise."""
    if isinstance(origin, GgufOrigin) and origin.gguf:
        gguf = cut_gguf(origin.gguf, kept)
        return replace(origin, gguf=gguf, metadata=gguf.metadata)
    if isinstance(origin, HfOrigin) and (release := origin.release):
        stored, unpacked = (cut_tensors(t, kept) for t in (release.stored, release.unpacked))
        origin = replace(origin, release=replace(release, stored=stored, unpacked=unpacked))
    if origin.layout == HF and origin.config:
        return replace(origin, config=cut_config(origin.config, kept, count))
    return origin
