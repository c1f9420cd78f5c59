"""Precision maps: ordered rules that choose a type for each tensor."""

from collections.abc import Sequence
from typing import NamedTuple

from refold.basics.errors import RefoldError, listed
from refold.containers.documents import Document, read_yaml
from refold.containers.versions import require_version
from refold.model.mapping.assembly import Entry
from refold.model.roles import WEIGHT
from refold.model.traits import Trait, layer_in_name
from refold.quantize.precision_rules import EXPERTS, OTHER, Choice, Rule, parse_rule
from refold.storage.locate import Location, locate
from refold.tensors.codec import FLOATS, Codec
from refold.tensors.notes import Notes

VERSION = 1
_MOST_RULES = 10_000


class _Subject(NamedTuple):
    """A part of a stored tensor, as rules see it."""

    role: str | None  # None for a bias, and in an architecture that refold does not know
    layer: int | None
    group: str
    small: bool  # a norm, a bias, a router: not one of the weight matrices


class PrecisionMap:
    def __init__(self, file: str, rules: Sequence[Rule], written: Document) -> None:
        self.file, self.rules, self._written = file, rules, written
        self._matched: set[Rule] = set()
        self._obeyed: set[Rule] = set()

    def choose(self, entry: Entry) -> Codec | None:
        """The type of the first rule that matches; the tensor's own for `keep`."""
        choice = self._choice(entry)
        return choice.codec_for(entry.tensor) if choice else None

    def estimates_importance(self, entry: Entry) -> bool:
        choice = self._choice(entry)
        return choice is not None and choice.estimates_importance

    def _choice(self, entry: Entry) -> Choice | None:
        tensor = entry.tensor
        if not tensor.codec.quantized and tensor.codec not in FLOATS:
            return None
        firsts = {subject: self._first(entry.name, subject) for subject in _subjects(entry)}
        choices = {rule.choice if rule else None for rule in firsts.values()}
        if len(choices) > 1:
            roles = [subject.role for subject in firsts]
            raise RefoldError(
                f"{entry.name} holds {listed(roles)} in one tensor, and {self.file} does not give "
                "them one type. Put them in one rule."
            )
        [choice] = choices
        if choice and not choice.codec and tensor.codec.quantized and tensor.planes() is None:
            raise RefoldError(
                f"{entry.name}: {self.file} says to keep it as {tensor.codec.name}, but this "
                "target cuts across its blocks or joins it with another type. Give it a type."
            )
        return choice

    def document(self) -> Document:
        return self._written

    def require_all_used(self, notes: Notes) -> None:
        if idle := [rule.label for rule in self.rules if rule not in self._matched]:
            raise RefoldError(
                f"{self.file}: {listed(idle)} matches no tensor. Names are the target's, which "
                "--dry-run lists. Norms, biases and routers match only a rule that gives their "
                "role or name, with a float type."
            )
        for rule in self.rules:
            if rule not in self._obeyed:
                text = f"{self.file}: {rule.label} has no effect, since earlier rules come first."
                notes.add("warning", text)

    def _first(self, name: str, subject: _Subject) -> Rule | None:
        matching = [rule for rule in self.rules if _matches(rule, name, subject)]
        self._matched.update(matching)
        self._obeyed.update(matching[:1])
        return matching[0] if matching else None


def _subjects(entry: Entry) -> list[_Subject]:
    group = EXPERTS if Trait.EXPERT in entry.traits else OTHER
    small = Trait.FLOAT32 in entry.traits
    if not entry.keys:
        return [_Subject(None, layer_in_name(entry.name), group, small)]
    return [
        _Subject(role if part == WEIGHT else None, layer, group, small)
        for role, layer, part in dict.fromkeys((k.role, k.layer, k.part) for k in entry.keys)
    ]


def _matches(rule: Rule, name: str, subject: _Subject) -> bool:
    codec, layer = rule.choice.codec, subject.layer
    if subject.small and (not (rule.roles or rule.names) or (codec and codec.quantized)):
        return False
    return (
        (not rule.roles or subject.role in rule.roles)
        and (not rule.groups or subject.group in rule.groups)
        and (not rule.layers or (layer is not None and any(layer in r for r in rule.layers)))
        and (not rule.names or any(glob.match(name) for glob in rule.names))
    )


def load_precision(location: Location) -> PrecisionMap:
    source = locate(location)
    document, file = read_yaml(source.named_file("--precision")), source.name
    require_version(document, VERSION, file, "a precision map")
    rules = document.get("rules")
    if not isinstance(rules, list) or not 0 < len(rules) <= _MOST_RULES:
        raise RefoldError(f"{file}: needs `rules`, a list of 1 to {_MOST_RULES:,} rules.")
    if unknown := [key for key in document if key not in ("version", "rules")]:
        raise RefoldError(f"{file}: has {listed(unknown)}. A map has only `version` and `rules`.")
    parsed = [parse_rule(number, rule, file) for number, rule in enumerate(rules, 1)]
    return PrecisionMap(file, parsed, document)
