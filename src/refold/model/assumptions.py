"""What an engine assumes of a model, whatever its file says.

A spelling lists these by name. A plain value, or a formula of the facts, is what the engine takes
the fact of that name to be. The functions here state the other kinds.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from refold.model.config import ABSENT, Config, Facts
from refold.model.part import Formula

# A factor for the weights of each role, or of each (role, layer).
Scales = Callable[[Config], Mapping[Any, float]]
DEFAULT: Any = object()  # as a value: the default of transformers' config class


@dataclass(frozen=True)
class Assumption:
    value: Any = ABSENT
    # A kind of model that it gets wrong, and words for that which follow the engine's name.
    broken: Formula | None = None
    text: str = ""
    # The mends: weights to scale, facts to state instead, or a context within which all is well.
    scales: Scales | None = None
    instead: Facts | None = None
    reach: Formula | None = None
    harmless: bool = False  # docs/reference/differences.md has the measured effect
    mended_upstream: bool = False  # only older builds of the engine are wrong
    unused: bool = False  # the fact changes nothing that the engine computes
    remedy: str = ""  # a sentence on what works, for the refusal
    kept: bool = False  # the file keeps the fact for the way back, even where it agrees


Assumptions = Mapping[str, Any]


def wrong_if(
    test: Formula, text: str, *, scales: Scales | None = None, instead: Facts | None = None
) -> Assumption:
    """State a kind of model that the engine miscomputes or will not load, and any mend for it."""
    return Assumption(broken=test, text=text, scales=scales, instead=instead)


def folded(value: Any, scales: Scales) -> Assumption:
    """State a fixed value. Where a model has another, `scales` makes up for it in the weights."""
    return Assumption(value, scales=scales)


def in_weights(scales: Scales) -> Assumption:
    """State multipliers that the engine always expects to find in the weights."""
    return Assumption(scales=scales)


def within(value: Any, reach: Formula) -> Assumption:
    """State a fixed value. Another makes no difference within `reach` tokens."""
    return Assumption(value, reach=reach)


def harmless(value: Any) -> Assumption:
    """State a fixed value. Another changes the logits less than rounding to Q8_0 does."""
    return Assumption(value, harmless=True)


def unused(value: Any = ABSENT) -> Assumption:
    """State a fact that only the way back needs. A file that lacks it is read with `value`."""
    return Assumption(value, unused=True, kept=True)


def wrong_in_older_builds(test: Formula, text: str) -> Assumption:
    """State a kind of model that only the engine's newer builds get right."""
    return Assumption(broken=test, text=text, mended_upstream=True)


def as_assumptions(assumes: Assumptions) -> dict[str, Assumption]:
    return {n: a if isinstance(a, Assumption) else Assumption(a) for n, a in assumes.items()}


def assumed_facts(assumes: Assumptions, facts: Any, defaults: Facts | None = None) -> Config:
    """Return the values that an engine gives to facts. Without `defaults`, those are left out."""
    found = {}
    for name, assumption in as_assumptions(assumes).items():
        value = assumption.value
        if value is DEFAULT:
            value = ABSENT if defaults is None else defaults.get(name)
        if value is not ABSENT:
            found[name] = value(facts) if callable(value) else value
    return found
