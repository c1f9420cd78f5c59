"""The facts that change the maths, where both sides state them."""

from collections.abc import Iterator
from typing import Any

from refold.model.facts import SPECIAL_TOKENS, differences
from refold.model.model import Model

Difference = tuple[str, Any, Any]  # key, in a, in b

_OF_THE_WINDOW = ("sliding_window", "layer_types")


def differing_facts(a: Model, b: Model) -> list[Difference]:
    if not (a.family and b.family):
        kinds = [model.config.get("model_type") for model in (a, b)]
        both = all(kinds) and a.origin.layout == b.origin.layout
        return list(_of_unknown_models(a, b)) if both else []
    found = list(differences(a.maths, b.maths))
    if not list(differences(*({key: m.facts[key] for key in _OF_THE_WINDOW} for m in (a, b)))):
        # A window counts as none once it spans the context, whose length changes no logit.
        found = [difference for difference in found if difference[0] not in _OF_THE_WINDOW]
    if a.family.block != b.family.block:
        found.insert(0, ("model_type", a.family.name, b.family.name))
    return [difference for difference in found if stated_by_both(difference[0], a, b)]


def stated_by_both(key: str, a: Model, b: Model) -> bool:
    return {key, key.partition(".")[0]}.isdisjoint(a.guessed | b.guessed)


def differing_tokens(a: Model, b: Model) -> Iterator[Difference]:
    """Some layouts keep one id of a list, so one id agrees with a list that holds it."""
    for key in SPECIAL_TOKENS:
        ours, theirs = (_ids(model.config.get(key)) for model in (a, b))
        kept_one = min(len(ours), len(theirs)) == 1 and not ours.isdisjoint(theirs)
        if ours and theirs and ours != theirs and not kept_one and stated_by_both(key, a, b):
            yield key, a.config[key], b.config[key]


def _ids(value: object) -> set[int]:
    values = value if isinstance(value, list) else [value]
    return {number for number in values if isinstance(number, int) and number >= 0}


def _of_unknown_models(a: Model, b: Model) -> Iterator[Difference]:
    """Their configs mean nothing here, apart from keys that mean the same in all."""
    marks = ("model_type", "rope", "rotary", "_eps", "head", "vocab", "_act", "window", "expert")
    ours, theirs = (
        {key: value for key, value in model.config.items() if any(mark in key for mark in marks)}
        for model in (a, b)
    )
    return differences(ours, theirs)
