"""The options of `diff`."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from refold.basics.errors import RefoldError
from refold.basics.options import Texts, option, options_of, switch
from refold.model.options import READING, Options
from refold.storage.locate import Location

_COMPARING, _ENGINES = "Comparing", "Real engines"


def _parse_groups(groups: Mapping[str, Texts] | Iterable[str]) -> tuple[tuple[str, str], ...]:
    if isinstance(groups, Mapping):
        listed = ((name, [g] if isinstance(g, str) else g) for name, g in groups.items())
        groups = [f"{name}={glob}" for name, globs in listed for glob in globs]
    parsed = []
    for text in groups:
        name, _, glob = text.partition("=")
        if not name or not glob:
            raise RefoldError(f"--group {text}: write it as NAME=GLOB.")
        parsed.append((name, glob))
    return tuple(parsed)


@dataclass(frozen=True)
class DiffOptions:
    exact: bool = switch(_COMPARING, "Fail unless every value is equal.")
    bytes: bool = switch(_COMPARING, "Stored names, types, shapes and bytes must be equal.")
    only: tuple[str, ...] = option(_COMPARING, "GLOB", "Only these tensors, or this group.", ())
    group: tuple[tuple[str, str], ...] = option(
        _COMPARING, "NAME=GLOB", "Count these tensors as a group.", (), _parse_groups
    )
    run: bool = switch(_ENGINES, "Also run each side in its own engine, on one text.")
    python: Location | None = option(_ENGINES, "PYTHON", "A Python with transformers or mlx-lm.")
    text: Location | None = option(_ENGINES, "FILE", "A text in place of the built-in one.")
    from_a: str | None = option(
        READING, "LAYOUT", "A's layout. Detected if absent.", parse=os.fspath
    )
    from_b: str | None = option(
        READING, "LAYOUT", "B's layout. Detected if absent.", parse=os.fspath
    )

    def __post_init__(self) -> None:
        if not self.run and (self.python or self.text):
            raise RefoldError(f"--{'python' if self.python else 'text'} applies only to --run.")
        if self.run and self.bytes:
            raise RefoldError("--bytes compares what is stored, and --run what it does. Give one.")


OF_BOTH_SIDES = ("base", "set", "layers")
DIFF_OPTIONS = [*options_of(DiffOptions), *options_of(Options, OF_BOTH_SIDES)]
