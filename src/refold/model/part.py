"""What a family is made of: parts, and a schedule that says which each layer has."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from refold.basics.errors import RefoldError
from refold.model.config import Config
from refold.model.roles import Pattern
from refold.model.traits import Trait

LAYER = "layer"  # a schedule finds the number of the layer among the facts, under this key
EXPERT_AXIS = "expert"  # its size is the number of copies of a role that each expert has
_LARGEST_AXIS = 2**28

Size = str | int | Callable[[Config], int]  # a fact's name, a number, or a formula
Formula = Callable[[Config], Any]


def roles(traits: Trait = Trait.NONE, /, **patterns: str) -> dict[str, Pattern]:
    """Declare roles that share these traits, each by its axes: `outputs | inputs`."""
    return {name: Pattern.parse(text, traits) for name, text in patterns.items()}


def count(facts: Config, key: str, most: int = _LARGEST_AXIS) -> int:
    """Return a fact that must be a positive whole number."""
    value = facts.get(key)
    if type(value) is not int or not 0 < value <= most:
        raise RefoldError(
            f"The config's {key} is {value!r:.60}, and should be a whole number from 1 to "
            f"{most:,}. Correct it, or use --set {key}=N."
        )
    return value


@dataclass(frozen=True, eq=False)
class Part:
    """Some roles, the facts that size them, and all else that decides what they compute."""

    roles: Mapping[str, Pattern] = field(default_factory=dict)
    axes: Mapping[str, Size] = field(default_factory=dict)
    facts: tuple[str, ...] = ()  # those that change its result, besides the sizes of its axes
    code: Mapping[str, Any] = field(default_factory=dict)  # what it does whatever the config says
    # Facts that it obeys only in a family that lists them, with their values in any other.
    neutral: Mapping[str, Any] = field(default_factory=dict)
    unread: tuple[str, ...] = ()  # facts that `derive` gives, unless the family lists them
    derive: Callable[[Config], Config] | None = None  # fills in the facts that a config leaves out
    # Gives its facts in one spelling, in place of the `restated` ones that say the same in several.
    restate: Callable[[Config], Config] | None = None
    restated: tuple[str, ...] = ()
    label: Formula | None = None  # gives what `{label}` stands for in the names of its roles

    @property
    def compared(self) -> tuple[str, ...]:
        return (*(size for size in self.axes.values() if isinstance(size, str)), *self.facts)

    def sizes(self, facts: Config) -> dict[str, int]:
        sizes = {}
        for axis, size in self.axes.items():
            if isinstance(size, str):
                sizes[axis] = count(facts, size)
            else:
                name = f"size of the {axis} axis"
                sizes[axis] = size if isinstance(size, int) else count({name: size(facts)}, name)
        return sizes

    def maths(self, facts: Config) -> Config:
        """Return all that decides what this part computes, apart from its weights."""
        stated = {key: facts.get(key) for key in self.compared}
        return {**stated, **self.code, **(self.restate(facts) if self.restate else {})}


def usually(**values: Any) -> Part:
    """Facts that show in the maths only with another value, so that a kin may lack them."""

    def unusual(facts: Config) -> Config:
        return {key: facts[key] for key, value in values.items() if facts.get(key, value) != value}

    return Part(restate=unusual, restated=tuple(values))


@dataclass(frozen=True, eq=False)
class When:
    """One choice of parts or another. `test` is a fact's name, or a formula."""

    test: str | Formula
    then: Parts
    otherwise: Parts = ()


@dataclass(frozen=True, eq=False)
class Varying:
    """Parts that see other values for some facts, which may depend on the layer."""

    parts: Parts
    facts: Mapping[str, str | Formula]  # each by another fact's name, or by a formula


Parts = Part | When | Varying | tuple["Parts", ...]


def evaluate(formula: str | Formula, facts: Config) -> Any:
    return facts.get(formula) if isinstance(formula, str) else formula(facts)


def choose_parts(parts: Parts, facts: Config) -> Iterator[tuple[Part, Config]]:
    """Yield the parts that one layer has, each with the facts as it sees them."""
    if isinstance(parts, Part):
        yield parts, facts
    elif isinstance(parts, When):
        yield from choose_parts(
            parts.then if evaluate(parts.test, facts) else parts.otherwise, facts
        )
    elif isinstance(parts, Varying):
        changes = {key: evaluate(formula, facts) for key, formula in parts.facts.items()}
        yield from choose_parts(parts.parts, facts | changes)
    else:
        for each in parts:
            yield from choose_parts(each, facts)


def every(parts: Parts) -> Iterator[Part]:
    """Yield the parts that any layer may have."""
    if isinstance(parts, Part):
        yield parts
    elif isinstance(parts, When):
        yield from every((parts.then, parts.otherwise))
    elif isinstance(parts, Varying):
        yield from every(parts.parts)
    else:
        for each in parts:
            yield from every(each)


def map_parts(change: Callable[[Part], Parts], parts: Parts) -> Parts:
    """Return the same schedule, with what `change` makes of each part."""
    if isinstance(parts, Part):
        return change(parts)
    if isinstance(parts, When):
        return When(parts.test, map_parts(change, parts.then), map_parts(change, parts.otherwise))
    if isinstance(parts, Varying):
        return Varying(map_parts(change, parts.parts), parts.facts)
    return tuple(map_parts(change, each) for each in parts)


def labelled(label: Formula, parts: Parts) -> Parts:
    """Return parts that a layout may number otherwise than by their layer, such as by stages."""
    return map_parts(lambda part: replace(part, label=label), parts)


def first(key: str) -> Formula:
    """Test for one of the leading layers, of which the fact `key` gives the number."""
    return lambda facts: facts[LAYER] < (facts[key] or 0)


def of_kind(kinds: str | Collection[str], key: str = "layer_types") -> Formula:
    """Test for a layer that the list `key` gives one of these kinds."""
    wanted = (kinds,) if isinstance(kinds, str) else kinds
    return lambda facts: facts[key][facts[LAYER]] in wanted


@dataclass(frozen=True, eq=False)
class Tower:
    """The parts before the layers, in each layer, and after them."""

    first: Parts
    layer: Parts
    last: Parts
    depth: str = "num_hidden_layers"
    # MTP layers. They are numbered after the last layer.
    mtp: Parts = ()
    mtp_depth: str | None = None
