"""Critics and reward models, whose `output_layer` has a row for each label."""

from collections.abc import Iterable, Mapping
from typing import Any

from refold.model.config import Config
from refold.model.model import Model
from refold.model.parts.heads import label_names, spell_labels
from refold.spellings import heads
from refold.spellings.megatron import names
from refold.spellings.megatron.cuts import LABELS
from refold.tensors.tensor import Tensors

OWN_KEY, _NAMES = "head", "labels"  # among refold's own arguments
_BIAS = "output_layer.bias"  # which a language head never has


def count_labels(ranks: Iterable[Tensors], args: Mapping[str, Any]) -> int | None:
    """Return the rows of a run's value head; None if it has a language head."""
    held = {
        names.strip_prefixes(name): tensor
        for stored in ranks
        for name, tensor in stored.items()
        if "output_layer." in name
    }
    head = held.get(names.OUTPUT)
    if head is None or len(head.shape) != 2:
        return None
    return head.rows if _BIAS in held or head.rows in (1, args.get(LABELS)) else None


def describe_head(model: Model) -> dict[str, Any]:
    """Return what Megatron cannot state of a model's value head."""
    ending = heads.ending_of(model.known_family)
    return {OWN_KEY: ending, _NAMES: label_names(model.facts)} if ending else {}


def choose_ending(stored: Iterable[str], own: Mapping[str, Any], base: Model | None) -> str:
    """Return the class of a run's value head. Trainers score each token with it."""
    stated = own.get(OWN_KEY) or (base and heads.ending_of(base.known_family))
    return heads.SEQUENCE if stated == heads.SEQUENCE and _BIAS not in stored else heads.TOKEN


def state_head(
    labels: int, ending: str, stored: Iterable[str], own: Mapping[str, Any], base: Model | None
) -> Config:
    """Return the keys with which a config states this value head."""
    titles = own.get(_NAMES) or (label_names(base.facts) if base and LABELS in base.facts else None)
    if not isinstance(titles, list) or len(titles) != labels:
        titles = label_names({LABELS: labels})
    bias = {"token_classification_bias": _BIAS in stored} if ending == heads.TOKEN else {}
    return spell_labels(list(map(str, titles))) | bias
