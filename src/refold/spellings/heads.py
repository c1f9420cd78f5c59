"""A family with another head. It is a family of its own, under the same name."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from refold.model.config import Config
from refold.model.family import LAYOUTS, Family, Head
from refold.model.keys import ConfigKey
from refold.model.model import Model
from refold.model.part import Part, Parts, every, map_parts
from refold.model.parts.heads import (
    LABELS,
    SEQUENCE_SCORES,
    TOKEN_SCORES,
    UNTIED,
    label_names,
    spell_labels,
)
from refold.model.rows import overlay, without
from refold.model.spelling import Spelling
from refold.model.traits import Trait
from refold.spellings.hf import root_of

NONE, SEQUENCE, TOKEN = "Model", "ForSequenceClassification", "ForTokenClassification"
_LANGUAGE_ENDING = re.compile(r"(ForCausalLM|LMHeadModel|ForMaskedLM)$")
_LABELS = ConfigKey(
    LABELS,
    list,
    [""],  # llama.cpp then expects one score
    encode=lambda facts: label_names(dict(facts)),
    decode=lambda names, _: spell_labels([str(n or f"LABEL_{i}") for i, n in enumerate(names)]),
)


def heads_of(family: Family) -> Sequence[Head]:
    """Return the heads that a family may have in place of its language head."""
    if own := family.heads:
        return own
    # The classes that transformers had before it shared this code have a name of their own.
    by_token = "score" if root_of(family) == "model." else "classifier"
    return (
        Head(NONE),
        Head(SEQUENCE, SEQUENCE_SCORES, {"score": "score"}),
        Head(
            TOKEN,
            TOKEN_SCORES,
            {by_token: "score"},
            {"score": "token_classification_bias"},
            {"token_classification_bias": True},
        ),
    )


@cache
def variants(family: Family) -> dict[str, Family]:
    """Return a family with each of its other heads, by the ending of transformers' class."""
    return {head.ending: _with_head(family, head) for head in heads_of(family)}


def variant_of_class(family: Family, stated: str) -> Family | None:
    """Return the family with the head of this class. Other code gives a class another name."""
    if stated in (family.architecture, *family.other_classes):
        return family
    if not family.heads and stated.endswith(("ForCausalLM", "LMHeadModel")):
        return family
    return next((each for each in variants(family).values() if each.architecture == stated), None)


def ending_of(family: Family) -> str | None:
    """Return which head a family has; None for its language head."""
    return family.head.ending if family.head else None


def variant(family: Family, ending: str | None) -> Family | None:
    """Return a family with this head in place of the one that it has, if there is such a class."""
    plain = family.plain or family
    return variants(plain).get(ending) if ending else plain


def with_variant(model: Model, family: Family, labels: list[str] | None = None) -> Model:
    """Return the model with another head, and with those of its tensors that still fit."""
    config: Config = model.config | {"architectures": [family.architecture]}
    if labels:
        config = {key: value for key, value in config.items() if key != LABELS} | spell_labels(
            labels
        )
    wrapper = model.wrapper if model.towers else None  # otherwise it is only a prefix
    buffers = model.buffers if family is model.family else {}  # their names go with the class
    result = replace(model, family=family, config=config, wrapper=wrapper, buffers=buffers)
    shapes = {key: result.geometry.shape(key) for key in result.possible_keys()}
    kept = {key: tensor for key, tensor in model.tensors.items() if shapes.get(key) == tensor.shape}
    return replace(result, tensors=kept, widened=model.widened.intersection(kept))


def head_roles(family: Family) -> set[str]:
    return family.roles_with(Trait.HEAD) - family.mtp_roles


def _with_head(family: Family, head: Head) -> Family:
    lost = head_roles(family)
    stem = _LANGUAGE_ENDING.sub("", family.architecture)
    stem += "Text" if family.name.endswith("_text") and not stem.endswith("Text") else ""
    kept = (
        (" ".join(r for r in rs.split() if r not in lost), on) for rs, on in family.biases.items()
    )
    ggufs = (_in_gguf(each, head) for each in family.spellings("gguf"))
    scores = head.rows and not family.alone
    last = map_parts(_unless_head, family.tower.last)
    gone = set(every(family.tower.last)) - set(every(last))
    idle = (*family.switches, *(key for part in gone for key in (*part.facts, *part.restated)))
    return replace(
        family,
        architecture=stem + head.ending,
        tower=replace(family.tower, last=(last, UNTIED, Part(restated=idle), head.parts)),
        defaults={**family.defaults, **head.defaults},
        biases={**{roles: on for roles, on in kept if roles}, **head.biases},
        gguf=tuple(filter(None, ggufs)),
        mlc=tuple(s for s in family.spellings("mlc") if (s.head, head.ending) == ("none", NONE)),
        megatron=tuple(map(_in_megatron, family.spellings("megatron") if scores else ())),
        **{layout: () for layout in LAYOUTS if layout not in ("hf", "gguf", "mlc", "megatron")},  # type: ignore[arg-type]
        dialects=(),
        alone=None,
        head=head,
        plain=family,
    )


def _unless_head(part: Part) -> Parts:
    return () if any(role.traits & Trait.HEAD for role in part.roles.values()) else part


def _in_gguf(spelling: Spelling, head: Head) -> Spelling | None:
    """Return a spelling with this head. llama.cpp runs any without one, and a few classifiers."""
    if head.ending == NONE:
        return spelling
    if head.ending != SEQUENCE or not spelling.classifier:
        return None
    return replace(
        spelling,
        keys={**spelling.keys, "classifier.output_labels": _LABELS},
        assumes={**spelling.assumes, **spelling.classifier.assumes},
    )


def _in_megatron(spelling: Spelling) -> Spelling:
    """Return a spelling with a value head, which trainers put in the language head's place."""
    return replace(
        spelling, rows=overlay(without(spelling.rows, "head"), {"output_layer": "score"})
    )
