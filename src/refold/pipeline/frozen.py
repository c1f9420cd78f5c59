"""Tensors that a run did not save, found by their names in `--base`, for any architecture."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial

from refold.basics.errors import RefoldError, listed
from refold.layouts.common.hf_folder import DTYPE_KEYS, restate_types
from refold.layouts.common.hf_model import HF, HfOrigin
from refold.layouts.common.layout import Checkpoint
from refold.layouts.common.resolve_config import overridden_in_place
from refold.lora.stored_names import StoredNames
from refold.model.config import TIED, Config
from refold.model.job import Job
from refold.model.layer_names import (
    MTP_COUNTS,
    MTP_NAME,
    TEXT_SECTIONS,
    stacks_of,
    stated_layers,
    text_config,
    tower_sections,
)
from refold.model.mapping.assembly import DERIVED_BUFFERS, disassemble, with_the_rest
from refold.model.model import Model
from refold.model.traits import Trait, is_numbered, layer_in_name, traits_by_name
from refold.pipeline.selecting import explain_collision
from refold.quantize.releases.scheme import settings_in
from refold.spellings.hf import hf_table
from refold.tensors.notes import Notes
from refold.tensors.tensor import Tensors

_TABLE = re.compile(r"(head|decoder|output|shared|wte|embed_tokens|word_embeddings)\.weight$")
_TIED_HEAD = "lm_head.weight"  # a run saves it, where a release does not
_COUNT = re.compile(r"(n|num)_\w*(layers?|experts)|depth")


def note_copied(names: Iterable[str], notes: Notes) -> None:
    for name in names:
        notes.add("warning", "Copied from the base, as the run did not save them", name)


def fill_from_base(saved: Checkpoint, job: Job) -> Checkpoint | None:
    """Return an `hf` checkpoint with its base's other tensors and class, or None if it has all."""
    described = job.base.described if job.base else None
    if not described or described.origin.layout != HF or not described.origin.config:
        return None
    config = _config_within(saved.config, described.origin.config)
    if config is None or counts_differ(overridden_in_place(config, job.fact_overrides), config):
        return None
    base = job.base_with_weights()
    if base is None or drops_from(base, saved):
        return None
    state = saved.weights.training_state if saved.weights else ()
    own = {name: tensor for name, tensor in saved.ranks[0].items() if name not in state}
    offered = _as_transformers_saves(base)
    places = _places(own, offered)
    _require_one_model(places, job.options.entry)
    part_of = partial(_part_of, stated_layers(text_config(config)))
    frozen = find_lacking(own, offered, part_of)
    frozen = _without_ties(frozen, own, text_config(config) | config)
    if not places or not (frozen or (saved.config is None and len(places) == len(own))):
        return None
    note_copied(frozen, job.notes)
    refuse_pruned({n: t for n, t in offered.items() if part_of(n) != "mtp"}, frozen, job.notes)
    renamed = {places.get(name, name): tensor for name, tensor in saved.ranks[0].items()}
    return replace(saved, ranks=[renamed | frozen], config=config)


def refuse_pruned(whole: Tensors, frozen: Collection[str], notes: Notes) -> None:
    """Refuse to fill whole layers of a stack that may have been pruned, and not frozen.

    A run that saves only what it trained shows that by having the last layer, which renumbering
    would have taken away, and by lacking more than whole layers.
    """
    stacks = stacks_of(whole)
    absent = {
        stack.prefix: [
            layer
            for layer, held in stack.layers.items()
            if all(f"{stack.prefix}{layer}.{name}" in frozen for name in held)
        ]
        for stack in stacks
    }
    for stack in stacks:
        layers, kept = absent[stack.prefix], len(stack.layers) - len(absent[stack.prefix])
        is_partial = sum(n in whole for n in frozen) > sum(len(stack.layers[n]) for n in layers)
        if layers and kept and (max(stack.layers) in layers or not is_partial):
            names = listed(f"{stack.prefix}{layer}" for layer in sorted(layers))
            notes.refuse(
                "frozen_layers",
                f"The checkpoint has no tensor of {names}, which would be copied from the base. "
                f"That is right only if the run froze them. If it pruned them, give a config with "
                f"its own number of layers, as in --set num_hidden_layers={kept}.",
            )


def find_lacking(own: Tensors, offered: Tensors, part_of: Callable[[str], str | None]) -> Tensors:
    """Return the offered tensors that a run lacks.

    A tensor of the run that is not offered may hold offered ones in another form, as fused experts
    do. Then only whole parts are returned, such as a tower, of which the run has nothing.
    """
    places = _places(own, offered)
    for name, place in places.items():
        start = 0 if is_numbered(place) else 1  # outside the layers, tokens may have been added
        if own[name].shape[start:] != offered[place].shape[start:]:
            return {}
    held = set(places.values())
    absent = {name: tensor for name, tensor in offered.items() if name not in held}
    if all(n in places or n.endswith((*DERIVED_BUFFERS, _TIED_HEAD)) for n in own):
        return absent
    begun = {None, *map(part_of, held), *(_part_of(None, name) for name in own)}
    return {name: tensor for name, tensor in absent.items() if part_of(name) not in begun}


def drops_from(base: Model, saved: Checkpoint) -> bool:
    """Return whether `--drop` named tensors of the base, which must not bring them back."""
    dropped = saved.weights.dropped if saved.weights else {}
    return bool(dropped and _places(dropped, _as_transformers_saves(base)))


def _places(names: Iterable[str], offered: Tensors) -> dict[str, str]:
    """Map names to those of the offered tensors, which another transformers may have saved."""
    stored = StoredNames(offered)
    places = {name: str(stored.find(name)) for name in names}
    return {name: place for name, place in places.items() if place in offered}


def _require_one_model(places: Mapping[str, str], entry: str | None) -> None:
    first: dict[str, str] = {}
    for name, place in places.items():
        if first.setdefault(place, name) != name:
            raise RefoldError(explain_collision(first[place], name, entry))


def _part_of(layers: int | None, name: str) -> str | None:
    if Trait.OTHER_TOWER in traits_by_name(name, ()):
        return "tower"
    beyond = layers and (layer_in_name(name) or 0) >= layers
    return "mtp" if beyond or MTP_NAME.search(name) else None


def _as_transformers_saves(base: Model) -> Tensors:
    """Return the base's tensors, decoded, under the names that transformers saves."""
    if base.family is None or not isinstance(base.origin, HfOrigin):
        return base.extras
    [entries] = disassemble(base, hf_table(base.family, base.origin.expert_form), HF)
    return {entry.name: entry.tensor for entry in with_the_rest(entries, base, False)}


def _config_within(own: Config | None, base: Config) -> Config | None:
    """Return the config of a run that has its base's tensors, or None if it is another model."""
    whole = {
        key: value for key, value in restate_types(base, None).items() if key not in DTYPE_KEYS
    }
    if own is None:
        return whole
    theirs = text_config(base)
    if settings_in(own) or counts_differ(own, base):
        return None
    if own.get("model_type") == base.get("model_type"):
        other_class = own.get("architectures") not in (None, base.get("architectures"))
        return None if other_class else own
    sections = [key for key in TEXT_SECTIONS if isinstance(base.get(key), dict)]
    if not sections or own.get("model_type") != theirs.get("model_type"):
        return None
    shared = {key: own[key] for key in (TIED, *DTYPE_KEYS) if key in own}
    return whole | shared | {sections[0]: {k: v for k, v in own.items() if k != "architectures"}}


def counts_differ(own: Config, base: Config) -> bool:
    """Return whether two configs give different numbers of layers or experts, in any tower."""
    pairs = [(text_config(own), text_config(base))]
    pairs += [(own[key], base[key]) for key in tower_sections(own) if key in tower_sections(base)]
    return any(
        ours[key] != theirs.get(key, ours[key])
        for ours, theirs in pairs
        for key in ours
        if _COUNT.fullmatch(key) and key not in MTP_COUNTS
    )


def _without_ties(frozen: Tensors, own: Tensors, config: Config) -> Tensors:
    """Leave out what may be the base's second copy of an embedding that the run has trained."""
    if config.get(TIED) is False:
        return frozen
    layers = stated_layers(config)

    def is_table(name: str) -> bool:
        return bool(_TABLE.search(name)) and not _part_of(layers, name)

    widths = {tensor.shape[1:] for name, tensor in own.items() if is_table(name)}
    return {n: t for n, t in frozen.items() if not (is_table(n) and t.shape[1:] in widths)}
