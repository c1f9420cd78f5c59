"""Making an `hf` output load, where transformers has no class for its model."""

from dataclasses import replace

from refold.catalog import family_named
from refold.catalog.wrappers import is_wrapper
from refold.layouts.common.hf_model import HF
from refold.model.config import TIED
from refold.model.facts import SPECIAL_TOKENS, differences
from refold.model.model import Model
from refold.tensors.notes import Notes

_NAME = "own_code"
_IDENTITY = ("architectures", "auto_map", "model_type")
_DERIVED = ("head_dim", "num_key_value_heads")


def make_loadable(model: Model, base: Model | None, notes: Notes) -> Model:
    """Return the model with its base's code, or else as a stock family that computes the same."""
    family = model.family
    if not (family and family.own_code and family.spellings(HF)) or _keeps_code(model):
        return model
    if base and base.origin.layout == HF and base.family is family and not model.wrapper:
        return _with_code_of(base, model)
    if kin := _as_kin(model):
        text = f"transformers has no class for a {family.name} model, so it became a "
        text += f"{kin.known_family.name} model, which computes the same."
        notes.mended(_NAME, f"{text} To keep its own code, give a release with --base.")
        return kin
    notes.refuse(
        _NAME,
        f"transformers has no class for this {family.name} model, and the source lacks its code. "
        "Give the release that has it with --base.",
    )
    return model


def _keeps_code(model: Model) -> bool:
    """Return whether the output has the config of an `hf` folder, and so loads as that did."""
    stated = model.origin.config
    if model.wrapper:
        return model.wrapper.from_base or (model.origin.layout == HF and stated is not None)
    return model.origin.layout == HF and stated is not None and not is_wrapper(stated)


def _with_code_of(base: Model, model: Model) -> Model:
    """Every fact is stated, since the code may have other defaults than refold knows of."""
    family = model.known_family
    names = (*family.defaults, *family.switches, *family.renamed.values())
    facts = {key: model.facts[key] for key in names if model.facts.get(key) is not None}
    offered = {key: value for key, value in base.config.items() if key != "quantization_config"}
    identity = {key: offered[key] for key in _IDENTITY if key in offered}
    code = {name: blob for name, blob in base.files.items() if name.endswith(".py")}
    result = replace(model, config=offered | model.config | identity, files=model.files | code)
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
