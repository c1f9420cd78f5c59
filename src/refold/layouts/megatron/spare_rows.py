"""`linear_qkv` has rows for keys and values even in a layer that does without some of them."""

from dataclasses import replace
from functools import cache

from refold.model.family import Family
from refold.model.model import Model
from refold.model.part import Part, every, map_parts
from refold.model.roles import Key
from refold.model.traits import Trait
from refold.tensors.leaves import Zeros

FILLED = "filled_with_zeros"  # among refold's own arguments: whether the source lacked idle keys
_MAY_IDLE = ("k", "v", "k_norm")


def with_place_for_values(model: Model) -> Model:
    """Return a model whose geometry has `v` in each layer that has `k`."""
    family = _family_with_values(model.known_family)
    return model if family is model.family else replace(model, family=family)


def fill_spare_rows(model: Model) -> tuple[Model, bool]:
    """Return a model with all that Megatron stores, and whether zeros stand for any of it.

    Where keys serve as values, they are stored twice, as Megatron-Bridge has them.
    """
    whole = with_place_for_values(model)
    if whole is model:
        return model, False
    tensors, has_zeros = dict(model.tensors), False
    for key in _attention_keys(whole):
        if key not in tensors:
            copy = tensors.get(key._replace(role="k")) if key.role == "v" else None
            tensors[key] = copy or Zeros(whole.geometry.shape(key), model.dtype)
            has_zeros = has_zeros or copy is None
    return replace(whole, tensors=tensors), has_zeros


def drop_spare_rows(whole: Model, family: Family, *, has_zeros: bool) -> Model:
    """The inverse of `fill_spare_rows`."""
    if whole.family is family:
        return whole
    model = replace(whole, family=family)
    spare = {
        key
        for key in _attention_keys(whole)
        if not model.geometry.get(key) or (has_zeros and Trait.OPTIONAL in model.traits(key))
    }
    return replace(model, tensors={k: t for k, t in whole.tensors.items() if k not in spare})


def _attention_keys(model: Model) -> list[Key]:
    return [key for key in model.geometry.keys(without=Trait.EXPERT) if key.role in _MAY_IDLE]


def _lacks_values(part: Part) -> bool:
    return "k" in part.roles and "v" not in part.roles


@cache
def _family_with_values(family: Family) -> Family:
    if not any(map(_lacks_values, every(family.tower.layer))):
        return family
    layer = map_parts(_add_values, family.tower.layer)
    return replace(family, tower=replace(family.tower, layer=layer))


def _add_values(part: Part) -> Part:
    return (
        replace(part, roles={**part.roles, "v": part.roles["k"]}) if _lacks_values(part) else part
    )
