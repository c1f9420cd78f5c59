"""From a config to everything that follows from it: facts, roles, and what the model computes."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from refold.basics import limits
from refold.basics.errors import RefoldError
from refold.model.config import Config, lookup
from refold.model.family import Family, Switches
from refold.model.part import EXPERT_AXIS, LAYER, Parts, choose_parts, count
from refold.model.roles import Geometry, Role
from refold.model.traits import Trait

SPECIAL_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")
_HARMLESS = ("max_position_embeddings",)  # unless a part says that it matters
_NULLABLE: Mapping[str, Any] = {"rope_scaling": {}, "layer_types": [], "sliding_window": 0}


@dataclass(frozen=True)
class Resolved:
    facts: Config  # the config, with every default and derived fact filled in
    geometry: Geometry
    maths: Config  # all that changes logits apart from the weights, in one spelling


class _Watched(dict[str, Any]):
    """Facts that remember which of them a formula has read, and so accounted for."""

    def __init__(self, facts: Config, read: set[str]) -> None:
        super().__init__(facts)
        self.read = read

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        return super().get(key, default)


def resolve(family: Family, config: Config) -> Resolved:
    """Check a config, and work out what model it describes."""
    try:
        return _Resolver(family, config).resolved()
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
        raise RefoldError(
            f"The config cannot be that of a {family.name} model ({error!r:.120}). "
            "Correct it, or use --set."
        ) from error


class _Resolver:
    def __init__(self, family: Family, config: Config) -> None:
        self.family = family
        self.accounted: set[str] = set()
        self.facts = self._complete(config)
        self.by_layer: dict[int | None, dict[str, Role]] = {}
        self.stated: dict[str, list[Any]] = {}
        optional = {role for roles in family.optional for role in roles.split()}
        self.absent = optional - self._switched_on(family.optional)
        self.biased = self._switched_on(family.biases)

    def _complete(self, config: Config) -> Config:
        family = self.family
        facts = {**family.defaults, **config}
        for key, fact in family.synonyms.items():
            if (value := lookup(config, key)) is not None:
                facts[fact] = value
            elif key in family.renamed and key in config and family.defaults.get(fact, 0) is None:
                facts[fact] = None  # its class works this out, whatever the other key says
        count(facts, family.tower.depth, limits.LAYERS)
        _check_kinds(family, facts)
        for part in family.parts:  # a config may carry keys that this family's code never reads
            facts |= {key: v for key, v in part.neutral.items() if key not in family.defaults}
            for key in set(part.unread) - {*family.defaults, *family.synonyms.values()}:
                facts.pop(key, None)
        if family.derive:
            derived = family.derive(_Watched(facts, self.accounted))
            self.accounted -= derived.keys()
            facts |= derived
        for part in family.parts:
            facts |= part.derive(facts) if part.derive else {}
        return facts

    def _switched_on(self, switches: Switches) -> set[str]:
        on = (roles for roles, key in switches.items() if key is True or self.facts.get(str(key)))
        return {role for roles in on for role in roles.split()}

    def resolved(self) -> Resolved:
        tower, facts = self.family.tower, self.facts
        layers = count(facts, tower.depth, limits.LAYERS)  # again, since `derive` may give it
        self.stated[tower.depth] = [layers]
        self._add(tower.first, None, 0)
        self._add(tower.last, None, 2)
        for layer in range(layers):
            self._add(tower.layer, layer, 1)
        if tower.mtp_depth and facts.get(tower.mtp_depth):
            for layer in range(count(facts, tower.mtp_depth, limits.LAYERS)):
                self._add(tower.mtp, layers + layer, 1, Trait.MTP)
        geometry = Geometry(self.by_layer)
        if geometry.tensor_count > limits.TENSORS:
            raise RefoldError(
                f"The config implies more than the limit of {limits.TENSORS:,} tensors."
            )
        return Resolved(facts, geometry, self._maths())

    def _add(self, parts: Parts, layer: int | None, stage: int, more: Trait = Trait.NONE) -> None:
        held = self.by_layer.setdefault(layer, {})
        stated: Config = {}
        for part, facts in choose_parts(
            parts, _Watched(self.facts | {LAYER: layer}, self.accounted)
        ):
            unwatched = dict(facts)
            sizes = part.sizes(unwatched)
            stated |= part.maths(unwatched)
            for name, pattern in part.roles.items():
                if name not in self.absent:
                    copied = pattern.traits & (Trait.EXPERT | Trait.NUMBERED)
                    experts = sizes[EXPERT_AXIS] if copied else 0
                    traits, place = pattern.traits | more, (stage, len(held))
                    held[name] = Role(
                        pattern.sized(sizes),
                        pattern.cut,
                        traits,
                        experts,
                        name in self.biased,
                        place,
                        str(part.label(unwatched)) if part.label else "",
                    )
        if not more:
            for key, value in stated.items():
                self.stated.setdefault(key, []).append(value)

    def _maths(self) -> Config:
        """Return all that changes the logits. A fact that differs between layers is a list."""
        unexplained = (key for key in _list_unexplained(self.family) if key not in self.accounted)
        return {key: self.facts[key] for key in unexplained} | {
            key: values[0] if values.count(values[0]) == len(values) else values
            for key, values in self.stated.items()
        }


@cache
def _list_unexplained(family: Family) -> list[str]:
    """Return the defaults that no part accounts for."""
    explained = {key for part in family.parts for key in (*part.compared, *part.restated)}
    explained |= {*family.switches, *_HARMLESS, str(family.tower.mtp_depth)}
    return [key for key in family.defaults if key not in explained]


def _check_kinds(family: Family, facts: Config) -> None:
    """Refuse a fact that is not of the kind that its default is."""
    nullable = {*_NULLABLE, *_list_unexplained(family)}
    for key, default in family.defaults.items():
        example, value = _NULLABLE.get(key, default), facts[key]
        kind = int | float if isinstance(example, int | float) else type(example)
        absurd = isinstance(value, int | float) and not abs(value) < 1e18  # NaN too
        if example is not None and (absurd or not isinstance(value, kind)):
            if value is None and (key in nullable or not isinstance(default, float | str)):
                continue
            wanted = "a whole number" if type(example) is int else "of the right kind"
            raise RefoldError(
                f"The config's {key} is {value!r:.60}, which is not {wanted}. "
                f"Correct it, or use --set {key}=VALUE."
            )


def same_code(a: Family, b: Family) -> bool:
    """Return whether two families compute the same from the same roles and facts."""
    if a is b:  # a tower's defaults alone do not resolve
        return True
    ours, theirs = (resolve(family, {}).maths for family in (a, b))
    fixed = a.code.keys() & b.code.keys()
    return ours.keys() == theirs.keys() and all(a.code[key] == b.code[key] for key in fixed)


def differences(a: Mapping[str, Any], b: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Yield (dotted key, in a, in b) wherever they differ, or only one has a value.

    Floats agree if they do as float32.
    """
    for key in dict.fromkeys([*a, *b]):
        ours, theirs = a.get(key), b.get(key)
        if isinstance(ours, dict) and isinstance(theirs, dict):
            for inner, *values in differences(ours, theirs):
                yield f"{key}.{inner}", values[0], values[1]
        elif not _agree(ours, theirs):
            yield key, ours, theirs


def _agree(a: Any, b: Any) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_agree, a, b))
    if isinstance(a, int | float) and isinstance(b, int | float) and float in (type(a), type(b)):
        return math.isclose(a, b, rel_tol=2e-7)
    return bool(a == b)
