"""Precision maps: ordered rules that choose a type for each tensor."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from refold.basics.errors import RefoldError, listed
from refold.containers.documents import Document, read_whole, read_yaml
from refold.containers.gguf.file import MAGIC, SUFFIX
from refold.containers.gguf.reader import open_gguf
from refold.containers.versions import require_version
from refold.model.mapping.assembly import Entry
from refold.model.roles import WEIGHT
from refold.model.traits import Trait, layer_in_name
from refold.quantize.precision_rules import (
    EXPERTS,
    MOST_RULES,
    OTHER,
    VERSION,
    Choice,
    Rule,
    parse_rule,
)
from refold.quantize.recipes import CopiedTypes, Recipe, TypePatterns, pattern_words
from refold.storage.blob import Blob
from refold.storage.locate import Location, locate
from refold.tensors.codec import FLOATS, Codec
from refold.tensors.notes import Notes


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
        self._overruled: dict[Rule, str] = {}  # with a tensor that keeps another type

    def choose(self, entry: Entry) -> Codec | None:
        """Return the type of the first rule that matches, which for `keep` is the tensor's own."""
        choice = self._choice(entry)
        return choice.codec_for(entry.tensor) if choice else None

    def choose_fixed(self, entry: Entry, usual: Codec) -> Codec:
        """Return `usual`. A rule that names the tensor with that type counts as used."""
        for subject in _subjects(entry):
            naming = (rule for rule in self.rules if rule.roles or rule.names)
            for rule in (rule for rule in naming if _passes_tests(rule, entry.name, subject)):
                if rule.choice.codec in (None, usual):
                    self._matched.add(rule)
                    self._obeyed.add(rule)
                else:
                    self._overruled[rule] = f"{entry.name}, which llama.cpp needs in {usual.name}"
        return usual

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
        idle = [rule for rule in self.rules if rule not in self._matched]
        if rule := next((rule for rule in idle if rule in self._overruled), None):
            raise RefoldError(
                f"{self.file}: {rule.label} matches no tensor but such as {self._overruled[rule]}. "
                "To copy a GGUF's types whatever they are, give that file to --precision."
            )
        if idle:
            labels = listed(rule.label for rule in idle)
            raise RefoldError(
                f"{self.file}: {labels} matches no tensor. Names are the target's, which "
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
    codec = rule.choice.codec
    if subject.small and (not (rule.roles or rule.names) or (codec and codec.quantized)):
        return False
    return _passes_tests(rule, name, subject)


def _passes_tests(rule: Rule, name: str, subject: _Subject) -> bool:
    layer = subject.layer
    return (
        (not rule.roles or subject.role in rule.roles)
        and (not rule.groups or subject.group in rule.groups)
        and (not rule.layers or (layer is not None and any(layer in r for r in rule.layers)))
        and (not rule.names or any(glob.match(name) for glob in rule.names))
    )


def load_precision(location: Location) -> PrecisionMap | Recipe:
    """Return the rules of a YAML map, of a GGUF or of `pattern=type` lines."""
    source = locate(location, headers_only=True)
    blob = source.named_file("--precision")
    if blob.head(len(MAGIC)) == MAGIC or blob.name.lower().endswith(SUFFIX):
        return CopiedTypes(source.name, open_gguf(source))
    data = read_whole(blob)
    if words := pattern_words(data.decode(json.detect_encoding(data), "replace")):
        return TypePatterns(source.name, words)
    return _read_map(blob, source.name)


def _read_map(blob: Blob, file: str) -> PrecisionMap:
    document = read_yaml(blob)
    require_version(document, VERSION, file, "a precision map")
    rules = document.get("rules")
    if not isinstance(rules, list) or not 0 < len(rules) <= MOST_RULES:
        raise RefoldError(f"{file}: needs `rules`, a list of 1 to {MOST_RULES:,} rules.")
    if unknown := [key for key in document if key not in ("version", "rules")]:
        raise RefoldError(f"{file}: has {listed(unknown)}. A map has only `version` and `rules`.")
    parsed = [parse_rule(number, rule, file) for number, rule in enumerate(rules, 1)]
    return PrecisionMap(file, parsed, document)
