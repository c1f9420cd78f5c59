"""The names of an in-house model's tensors that have no role."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache

from refold.model.rows import FIELD

_FIELDS = {"layer", "expert"}


@dataclass(frozen=True)
class ExtraNames:
    """Whole names, which may hold `{layer}` and `{expert}`."""

    carried_as: Mapping[str, str]  # each stored name, with the name that it has in transformers

    def carried(self, stored: str) -> str | None:
        """Return transformers' name of a stored tensor, or None if it is not one of these."""
        found = (_translate(stored, *pair) for pair in self.carried_as.items())
        return next(filter(None, found), None)

    def stored(self, carried: str) -> str | None:
        """Return the stored name of a tensor that has this name in transformers, or None."""
        found = (_translate(carried, theirs, ours) for ours, theirs in self.carried_as.items())
        return next(filter(None, found), None)

    def lacking(self, carried: Mapping[str, object]) -> list[str]:
        """Return the names for which none of these tensors stands."""
        wanted = self.carried_as.values()
        return [name for name in wanted if not any(map(_pattern(name).fullmatch, carried))]

    def mistakes(self) -> Iterator[str]:
        for pair in self.carried_as.items():
            fields = [sorted(field for field, _ in FIELD.findall(name)) for name in pair]
            braces = any(set("{}") & set(FIELD.sub("", name)) for name in pair)
            if braces or not _FIELDS.issuperset(fields[0]) or len({*fields[0]}) < len(fields[0]):
                yield f"{pair[0]}: only {{layer}} and {{expert}} may stand in braces, once each"
            elif fields[0] != fields[1]:
                yield f"{pair[0]}: its two names must have the same fields"
        if len({*self.carried_as.values()}) < len(self.carried_as):
            yield "two tensors have one name in transformers"


def _translate(name: str, template: str, other: str) -> str | None:
    """Return a name that fits one template as the other spells it."""
    match = _pattern(template).fullmatch(name)
    if match is None:
        return None
    numbers = {field: int(match[field]) - int(step or 0) for field, step in FIELD.findall(template)}
    return FIELD.sub(lambda field: str(numbers[field[1]] + int(field[2] or 0)), other)


@cache
def _pattern(template: str) -> re.Pattern[str]:
    pieces = FIELD.split(template)  # text, field, offset, text...
    numbered = (
        rf"(?P<{field}>0|[1-9]\d{{0,8}}){re.escape(text)}"
        for field, text in zip(pieces[1::3], pieces[3::3], strict=True)
    )
    return re.compile(re.escape(pieces[0]) + "".join(numbered))
