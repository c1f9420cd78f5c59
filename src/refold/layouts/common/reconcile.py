"""Right or refused: comparing a model with what its engine will make of the output.

Every layout that restates a config calls `reconcile`. Each difference is mended, harmless or
refused.
"""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from refold.basics.errors import RefoldError, listed
from refold.layouts.common.folding import FOLDED, Factors, find_factors
from refold.model.assumptions import Assumption, Assumptions, as_assumptions, assumed_facts
from refold.model.config import Config, rope_type
from refold.model.facts import differences, same_code
from refold.model.family import Family
from refold.model.model import Model
from refold.model.parts.decoder import CAUSAL
from refold.model.parts.positions import SLIDING, WINDOW_FACTS
from refold.model.roles import Key
from refold.model.traits import Trait
from refold.tensors.notes import Notes
from refold.tensors.tensor import Shape

CONTEXT = "max_position_embeddings"
BEYOND = "beyond_context_window"  # the key under which a JSON config keeps facts for the way back
_ORIGINAL = "original_max_position_embeddings"
_GELUS = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")
# The facts that bring back each part of the maths that configs state in several ways.
_STATED_BY = {
    "sliding_window": WINDOW_FACTS,
    "layer_types": WINDOW_FACTS,
    "rope_scaling": ("rope_scaling", _ORIGINAL),
}


class Difference(NamedTuple):
    key: str  # dotted, in the model's maths
    ours: Any
    theirs: Any

    @property
    def fact(self) -> str:
        return self.key.partition(".")[0]


@dataclass(frozen=True)
class Engine:
    """What runs a layout's files."""

    name: str  # as a sentence begins with it
    layout: str
    assumes: Assumptions = field(default_factory=dict)
    # Whether the file states a context, and has a place for the facts that a mend changes.
    keeps_facts: bool = True
    exact: tuple[
        str, ...
    ] = ()  # facts that the file states exactly, but reads back in another form


@dataclass(frozen=True)
class Reconciled:
    model: Model  # what the file must state. Its weights are still to be multiplied by `factors`
    factors: Factors
    kept: Config  # what it takes to read the source back from that file


def reconcile(
    model: Model, engine: Engine, read_back: Callable[[Model], Model], notes: Notes
) -> Reconciled:
    """Mend or refuse each difference between a model and what its engine would run.

    `read_back` gives the model that the file for a model would state, without any kept facts.
    """
    mends = check_conditions(model, engine, notes)
    run = as_run(model, read_back(model), engine)
    found = [Difference(*each) for each in differences(model.maths, run.maths)]
    if found and not same_code(model.known_family, run.known_family):
        raise RefoldError(
            f"The {engine.layout} layout cannot hold this model: it is a "
            f"{model.known_family.name}, whose {'; '.join(map(_in_words, found))}."
        )
    kept = _facts_to_keep(model, run, found, engine)
    stated = _within_reach(model, run, found, engine, notes)
    if stated is not model:
        kept |= {k: v for k, v in model.facts.items() if stated.facts.get(k) != v}
        run = as_run(stated, read_back(stated), engine)
    for each in find_unmended(stated, run, engine):
        assumption = _assumption_of(each, engine)
        if assumption.scales and engine.keeps_facts:
            mends.append(each.fact)
        else:
            _refuse(each, run, engine, notes)
    require_same_tensors(model, run, engine.layout)
    for name in mends:
        text = f"Scaled the weights to make up for {name}, which {engine.name} does not obey."
        notes.mended(name, f"{text} In 16 bits that rounds them.")
    factors = find_factors(engine.assumes, model, mends)
    if factors and not mends:
        text = f"Multiplied the weights by the config's multipliers, as {engine.name} needs."
        notes.mended("multipliers", f"{text} In 16 bits that rounds them.")
    return Reconciled(stated, factors, kept | ({FOLDED: mends} if mends else {}))


def check_conditions(model: Model, engine: Engine, notes: Notes, **more: Any) -> list[str]:
    """Refuse each kind of model that the engine gets wrong. Return those that scaling mends."""
    mends = []
    for name, each in find_broken(model, engine.assumes, **more).items():
        if each.scales:
            mends.append(name)
        elif each.mended_upstream:
            notes.caveat(name, f"{engine.name} {each.text}.")
        else:
            notes.refuse(name, f"{engine.name} {each.text}.")
    return mends


def find_broken(model: Model, assumes: Assumptions, **more: Any) -> dict[str, Assumption]:
    """Return the conditions that a model does not meet. They see `more` among its facts."""
    facts = model.facts | model.known_family.code | more
    return {n: a for n, a in as_assumptions(assumes).items() if a.broken and a.broken(facts)}


def as_run(model: Model, stated: Model, engine: Engine) -> Model:
    """Return what the engine makes of a file that was written from `model` and states `stated`."""
    family = stated.known_family
    if family.name != model.known_family.name:  # the file is that of a kin, as whom it was read
        return stated
    facts = assumed_facts(engine.assumes, stated.facts, family.defaults)
    assumptions = as_assumptions(engine.assumes)
    facts |= {name: model.facts[name] for name, each in assumptions.items() if each.unused}
    nested = {key: facts.pop(key) for key in list(facts) if "." in key}
    for key, value in nested.items():
        outer, _, inner = key.partition(".")
        if inner in (section := facts.get(outer) or stated.facts.get(outer) or {}):
            facts[outer] = section | {inner: value}
    changed = {key: value for key, value in facts.items() if stated.facts.get(key) != value}
    return stated.with_facts(**changed) if changed else stated


def find_unmended(model: Model, run: Model, engine: Engine) -> list[Difference]:
    """Return the differences that show within the context that `model` states."""
    context = model.facts.get(CONTEXT) or math.inf
    found = (Difference(*each) for each in differences(model.maths, run.maths))
    return [
        each
        for each in found
        if not _is_harmless(each, engine)
        and not (engine.keeps_facts and (_reach(each, model, run, engine) or 0) >= context)
    ]


def _assumption_of(difference: Difference, engine: Engine) -> Assumption:
    assumptions = as_assumptions(engine.assumes)
    return assumptions.get(difference.key) or assumptions.get(difference.fact) or Assumption()


def _is_harmless(difference: Difference, engine: Engine) -> bool:
    gelus = engine.keeps_facts and difference.ours in _GELUS and difference.theirs in _GELUS
    return gelus or difference.fact in engine.exact or _assumption_of(difference, engine).harmless


def _reach(difference: Difference, model: Model, run: Model, engine: Engine) -> int | None:
    """Return how many tokens a text may have before a difference shows; None if it always may."""
    if formula := _assumption_of(difference, engine).reach:
        return int(formula(model.facts))
    if difference.fact == "rope_scaling":  # dynamic scaling begins where the context ends
        scalings = (each.facts.get("rope_scaling") for each in (model, run))
        return (
            model.facts[CONTEXT] if [*map(rope_type, scalings)] == ["dynamic", "default"] else None
        )
    causal = model.maths.get(CAUSAL, True) and not model.facts.get("use_bidirectional_attention")
    windows = [size for each in (model, run) if (size := each.maths.get("sliding_window"))]
    is_window = difference.fact in ("sliding_window", "layer_types")
    return min(windows) if is_window and causal and windows else None


def _within_reach(
    model: Model, run: Model, found: list[Difference], engine: Engine, notes: Notes
) -> Model:
    """Return the model with the context within which no difference that has a reach shows."""
    context = model.facts.get(CONTEXT) or math.inf
    reaches = {
        "sliding_window" if each.fact == "layer_types" else each.fact: reach
        for each in found
        if engine.keeps_facts and (reach := _reach(each, model, run, engine)) and reach < context
    }
    mended = [
        reach
        for name, reach in reaches.items()
        if notes.mend(
            name,
            f"{engine.name} does not obey this model's {name}, so the context is stated as "
            f"{reach:,} tokens, within which that changes nothing.",
        )
    ]
    return with_context(model, min(mended)) if mended else model


def with_context(model: Model, context: int) -> Model:
    """Return a model that computes the same and states this context."""
    facts, scaling = model.facts, model.facts.get("rope_scaling") or {}
    pinned: Config = {}  # what the scaling would otherwise work out from the context
    if rope_type(model.maths.get("rope_scaling")) == "longrope":
        original = facts.get(_ORIGINAL) or scaling.get(_ORIGINAL) or facts[CONTEXT]
        pinned = {"factor": facts[CONTEXT] / original, _ORIGINAL: original}
    elif rope_type(scaling) == "yarn":
        pinned = {_ORIGINAL: facts[CONTEXT]}
    changes = (
        {"rope_scaling": pinned | {k: v for k, v in scaling.items() if v is not None}}
        if pinned
        else {}
    )
    return model.with_facts(**{CONTEXT: context}, **changes)


def _facts_to_keep(model: Model, run: Model, found: list[Difference], engine: Engine) -> Config:
    family = model.known_family
    names = {name for name, each in as_assumptions(engine.assumes).items() if each.kept}
    for each in found:
        others = (key for key in family.defaults if model.facts[key] != run.facts.get(key))
        names.update(_STATED_BY.get(each.fact, others))
    return {name: model.facts[name] for name in sorted(names) if name in family.defaults}


def restore_facts(stated: Config, kept: object, family: Family) -> Config:
    """Return a file's config with the facts that it kept for the way back."""
    known = {*family.known_facts, *WINDOW_FACTS, "rope_scaling", CONTEXT}
    own = kept.items() if isinstance(kept, dict) else ()
    return stated | {key: value for key, value in own if key in known}


def _refuse(difference: Difference, run: Model, engine: Engine, notes: Notes) -> None:
    name = (
        "sliding_window"
        if difference.fact == "layer_types" and run.maths.get("sliding_window")
        else difference.fact
    )
    text = f"{engine.name} would run another model: {_in_words(difference)}."
    if difference.key in run.guessed:
        text += f" The {engine.layout} layout has no place for it."
    notes.refuse(name, f"{text} {_assumption_of(difference, engine).remedy}".strip())


def _in_words(difference: Difference) -> str:
    return f"{difference.key} is {_shown(difference.ours)} and would be {_shown(difference.theirs)}"


def _shown(value: Any) -> str:
    if isinstance(value, list) and SLIDING in value:
        return f"{value.count(SLIDING)} sliding layers from layer {value.index(SLIDING)} on"
    return f"{json.dumps(value):.80}"


def require_same_tensors(model: Model, run: Model, layout: str) -> None:
    """Raise unless both have the same roles in the same shapes. No file could hold the others."""
    ours, theirs = (_shapes(each) for each in (model, run))
    if any(theirs.get(key, shape) != shape for key, shape in ours.items()):
        sizes = (
            {k: v for k, v in m.facts.items() if type(v) is int and k != CONTEXT}
            for m in (model, run)
        )
        if causes := [Difference(*each) for each in differences(*sizes) if None not in each]:
            cause = "; ".join(map(_in_words, causes))
            raise RefoldError(f"The {layout} layout cannot hold this model: {cause}.")
    if extra := sorted(str(key) for key, shape in ours.items() if theirs.get(key) != shape):
        raise RefoldError(f"The {layout} layout has no place for {listed(extra, 3)}.")
    if lacking := sorted(map(str, theirs.keys() - ours.keys())):
        raise RefoldError(
            f"The {layout} layout needs {listed(lacking, 3)}, which this model lacks."
        )


def _shapes(model: Model) -> dict[Key, Shape]:
    """Return the shape of each tensor that changes a logit. One expert stands for all."""
    keys = model.geometry.keys(
        without=Trait.MTP | Trait.OPTIONAL | Trait.AUXILIARY, one_expert=True
    )
    return {key: model.geometry.shape(key) for key in keys}
