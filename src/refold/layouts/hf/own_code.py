"""Making an `hf` output load, where transformers has no class for its model."""

from dataclasses import replace

from refold.catalog import family_named, multimodal_of
from refold.catalog.towers import (
    TEXT_ONLY,
    described_towers,
    find_not_run,
    towers_of,
    with_towers,
    wrapper_for,
)
from refold.catalog.wrappers import is_wrapper, wrapper_in
from refold.containers.documents import Document
from refold.layouts.common.hf_model import HF
from refold.model.config import TIED
from refold.model.facts import SPECIAL_TOKENS, differences
from refold.model.model import Model
from refold.model.multimodal import WIDTH, Multimodal
from refold.storage.blob import Blob
from refold.tensors.notes import Notes
from refold.tokenizers.added_ids import find_ids

_NAME = "own_code"
_IDENTITY = ("architectures", "auto_map", "model_type")
_DERIVED = ("head_dim", "num_key_value_heads")


def make_loadable(model: Model, base: Model | None, notes: Notes) -> Model:
    """Return the model with its base's code, or else as a stock family that computes the same."""
    if model.wrapper and not _keeps_code(model):
        model = _with_loadable_wrapper(model, base, notes)
    family = model.family
    if not (family and family.own_code and family.spellings(HF)) or _keeps_code(model):
        return model
    if base and base.origin.layout == HF and base.family is family and not model.wrapper:
        return _with_code_of(base, model)
    kin = _as_kin(model)
    _note_outcome(family.name, kin.known_family.name if kin else None, notes)
    return kin or model


def _note_outcome(name: str, kin: str | None, notes: Notes) -> None:
    cause = f"transformers has no class for this {name} model"
    if kin:
        text = f"{cause}, so it became a {kin} model, which computes the same."
        notes.mended(_NAME, f"{text} To keep its own code, give a release with --base.")
    else:
        text = f"{cause}, and the source lacks its code."
        notes.refuse(_NAME, f"{text} Give the release that has it with --base.")


def _with_loadable_wrapper(model: Model, base: Model | None, notes: Notes) -> Model:
    """Do the same for the multimodal model around a language model."""
    assert model.wrapper
    for section in (section for section, names in find_not_run(model).items() if not names):
        text = f"A GGUF does not hold the part of this model that its {section} describes."
        notes.refuse(section, f"{text} Give the model that has it with --base. {TEXT_ONLY}")
    outer = model.wrapper.config
    kind = multimodal_of(outer)
    if not (kind and kind.own_code):
        return model
    offered = base.origin.config if base and base.origin.layout == HF else None
    if base and offered and multimodal_of(offered) is kind and _same_towers(outer, offered, model):
        wrapper = replace(wrapper_in(offered), from_base=True)
        return replace(model, wrapper=wrapper, files=model.files | _code_of(base))
    kin = multimodal_of({"model_type": kind.own_code.kin})
    stock = _in_wrapper(model, kin) if kin else None
    _note_outcome(kind.name, kind.own_code.kin if stock else None, notes)
    return stock or model


def _same_towers(ours: Document, theirs: Document, model: Model) -> bool:
    first, second = (described_towers(config, model) for config in (ours, theirs))
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and not any(
        any(differences(a.maths, b.maths)) for a, b in pairs
    )


def _in_wrapper(model: Model, kind: Multimodal) -> Model | None:
    """Return the model inside a stock wrapper, if that computes the same."""
    assert model.wrapper
    towers = []
    for tower, family in zip(towers_of(model), kind.towers, strict=True):
        facts = {key: tower.facts.get(key) for key in (*family.defaults, *family.switches, WIDTH)}
        towers.append(replace(tower, family=family, config=facts))
    outer, files = wrapper_for(
        towers, kind, model.files, find_ids(model.files, kind.tokens.values())
    )
    text = replace(model, extras={}, files=files, origin=replace(model.origin, config=None))
    return (
        with_towers(text, towers, kind, outer)
        if _same_towers(model.wrapper.config, outer, text)
        else None
    )


def _code_of(base: Model) -> dict[str, Blob]:
    return {name: blob for name, blob in base.files.items() if name.endswith(".py")}


def _keeps_code(model: Model) -> bool:
    """Return whether the output has the config of an `hf` folder, and so loads as that did."""
    stated = model.origin.config
    if model.wrapper:
        return model.wrapper.from_base or (model.origin.layout == HF and stated is not None)
    return model.origin.layout == HF and stated is not None and not is_wrapper(stated)


def _with_code_of(base: Model, model: Model) -> Model:
    """Return the model with the base's code.

    Every fact is stated, since the code may have other defaults than refold knows of.
    """
    family = model.known_family
    names = (*family.defaults, *family.switches, *family.renamed.values())
    facts = {key: model.facts[key] for key in names if model.facts.get(key) is not None}
    offered = {key: value for key, value in base.config.items() if key != "quantization_config"}
    identity = {key: offered[key] for key in _IDENTITY if key in offered}
    result = replace(
        model, config=offered | model.config | identity, files=model.files | _code_of(base)
    )
    return result.with_facts(
        **{key: model.facts.get(key) for key in offered if key in names} | facts
    )


def _as_kin(model: Model) -> Model | None:
    """Return the model in its stock kin, if that computes the same from the same tensors."""
    own_code = model.known_family.own_code
    family = own_code and own_code.kin and family_named(own_code.kin)
    if not (own_code and family):
        return None
    more = own_code.facts(model.facts)
    known = {*family.known_facts, *_DERIVED, *SPECIAL_TOKENS, TIED, "torch_dtype"}
    config = {key: value for key, value in (model.facts | more).items() if key in known}
    config = {key: v for key, v in config.items() if v is not None or key in family.defaults}
    kin = replace(
        model,
        family=family,
        config=config | {"model_type": family.name},
        origin=replace(model.origin, config=None),
    )
    differs = any(differences(model.maths, kin.maths))
    shapes = ({k: m.geometry.shape(k) for k in m.possible_keys()} for m in (model, kin))
    return None if differs or next(shapes) != next(shapes) else kin
