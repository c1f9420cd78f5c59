"""Declaring an option once, as a field of a dataclass.

The flag, its help, the Python keyword and the manual's reference are all made from that field.
"""

import inspect
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import MISSING, dataclass, field, fields
from functools import wraps
from typing import Any, TypeVar

from refold.basics.errors import RefoldError

Texts = str | Iterable[str]
_Declared = TypeVar("_Declared")
_Function = TypeVar("_Function", bound=Callable[..., Any])
_MOST_RANKS = 4096


@dataclass(frozen=True)
class Option:
    name: str  # the Python keyword
    default: Any
    metavar: str  # empty for a switch; `a|b` lists the choices
    help: str
    section: str  # of `--help`
    parse: Callable[[Any], Any] | None

    @property
    def flag(self) -> str:
        return flag_of(self.name)

    @property
    def repeats(self) -> bool:
        return isinstance(self.default, tuple | Mapping)

    @property
    def counts(self) -> bool:
        return self.metavar == "N"

    def checked(self, value: Any) -> Any:
        """Return a user's value as the job takes it, or refuse it."""
        if self.repeats and isinstance(value, str | os.PathLike):
            value = [value]
        if isinstance(value, Iterable) and not isinstance(value, str | Mapping):
            value = tuple(value)
        given = value if isinstance(value, tuple) else (value,)
        if any(isinstance(each, str) and not each.strip() for each in given):
            raise RefoldError(f"{self.flag} has an empty value. Give one, or leave the flag out.")
        if self.parse:
            return self.parse(value)
        if self.counts and not (isinstance(value, int) and 0 < value <= _MOST_RANKS):
            raise RefoldError(f"{self.flag} {value}: give a whole number from 1 to {_MOST_RANKS}.")
        if "|" not in self.metavar:
            return value
        if str(value).lower() not in (choices := self.metavar.split("|")):
            raise RefoldError(f"{self.flag} {value}: choose {' or '.join(choices)}.")
        return value.lower()


def flag_of(keyword: str) -> str:
    return "--" + keyword.strip("_").replace("_", "-")


def option(
    section: str,
    metavar: str,
    text: str,
    default: Any = None,
    parse: Callable[[Any], Any] | None = None,
) -> Any:
    """Declare a field that users set. With a tuple or a dict as its default, the flag repeats.

    Without `parse`, an `N` must be a small positive number, and `a|b` one of those words.
    """
    declared = {Option: (metavar, text, section, parse)}
    if isinstance(default, dict):
        return field(default_factory=dict, metadata=declared)
    return field(default=default, metadata=declared)


def switch(section: str, text: str) -> Any:
    """Declare a field whose flag takes no value."""
    return option(section, "", text, False)


def options_of(declared: type[Any], only: Collection[str] = ()) -> list[Option]:
    """Return the options that a dataclass declares, or those with these keywords."""
    return [
        Option(each.name, {} if each.default is MISSING else each.default, *each.metadata[Option])
        for each in fields(declared)
        if Option in each.metadata and (not only or each.name in only)
    ]


def parse_options(declared: type[_Declared], keywords: Mapping[str, Any]) -> _Declared:
    """Return the dataclass with those of the keywords that it declares. None means the default."""
    given = (each for each in options_of(declared) if keywords.get(each.name) is not None)
    return declared(**{each.name: each.checked(keywords[each.name]) for each in given})


def with_keywords(*options: Option) -> Callable[[_Function], _Function]:
    """Give a function these keywords in place of its `**keywords`, and refuse any other."""

    def decorate(function: Any) -> Any:
        own = inspect.signature(function)
        keywords = (
            inspect.Parameter(
                each.name,
                inspect.Parameter.KEYWORD_ONLY,
                default=None if each.repeats else each.default,
            )
            for each in options
        )
        signature = own.replace(parameters=[*[*own.parameters.values()][:-1], *keywords])

        @wraps(function)
        def call(*arguments: Any, **given: Any) -> Any:
            signature.bind(*arguments, **given)
            return function(*arguments, **given)

        call.__signature__ = signature  # type: ignore[attr-defined]
        return call

    return decorate
