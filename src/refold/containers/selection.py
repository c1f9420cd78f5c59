"""`--entry`, `--drop` and `--rename`: what a user says about stored names that no rule can know."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from refold.basics.errors import RefoldError, listed
from refold.containers.state_dict import is_training_state


@dataclass(frozen=True)
class Selection:
    entry: str | None = None
    drop: tuple[str, ...] = ()  # globs
    rename: tuple[tuple[str, str], ...] = ()  # an old prefix, and the new one

    def edited_names(self, names: Collection[str], origin: str) -> dict[str, str]:
        """Map the names that `drop` spares to what the first fitting `rename` makes of them."""
        kept = list(names)
        for glob in self.drop:
            if not any(_is_dropped(name, glob) for name in names):
                raise _no_match_error(f"--drop {glob}", names, origin)
            kept = [name for name in kept if not _is_dropped(name, glob)]
        if names and not kept:
            raise RefoldError(f"{origin}: --drop leaves no tensor.")
        edited: dict[str, str] = {}
        for old, new in self.rename:
            matched = [name for name in kept if name.startswith(old) and name not in edited]
            if not matched:
                raise _no_match_error(f"--rename {old}={new}", kept, origin)
            edited |= {name: new + name.removeprefix(old) for name in matched}
        return {name: edited.get(name, name) for name in kept}


def parse_renames(rules: Mapping[str, str] | Iterable[str]) -> tuple[tuple[str, str], ...]:
    if isinstance(rules, Mapping):
        return tuple(rules.items())
    parsed = []
    for rule in rules:
        old, equals, new = rule.partition("=")
        if not equals:
            raise RefoldError(f"--rename {rule}: write it as OLD=NEW. Either side may be empty.")
        parsed.append((old, new))
    return tuple(parsed)


def entry_names(names: Collection[str], entry: str, origin: str) -> dict[str, str]:
    """Map the full names of the tensors in one state dict to the names that they have inside it.

    The entry may lie under other keys, as `ema` does in `state_dict.ema`. The outermost is taken.
    """
    wanted = f".{entry.strip('.')}."
    places = {f".{name}"[: f".{name}".find(wanted)] for name in names if wanted in f".{name}"}
    places = {place for place in places if not any(map(is_training_state, place.split(".")))}
    if not places:
        tops = dict.fromkeys(name.partition(".")[0] for name in names if "." in name)
        raise RefoldError(f"{origin}: has no entry {entry}. Its keys are {listed(tops, 12)}.")
    depth = min(place.count(".") for place in places)
    prefixes = sorted((place + wanted)[1:] for place in places if place.count(".") == depth)
    if len(prefixes) > 1:
        choices = listed(prefix[:-1] for prefix in prefixes)
        raise RefoldError(f"{origin}: --entry {entry} could mean any of {choices}. Give one whole.")
    return {name: name.removeprefix(prefixes[0]) for name in names if name.startswith(prefixes[0])}


def _is_dropped(name: str, glob: str) -> bool:
    return name == glob or fnmatchcase(name, glob)


def _no_match_error(flag: str, names: Collection[str], origin: str) -> RefoldError:
    return RefoldError(
        f"{flag}: matches no stored name in {origin}, such as {listed(names, 2)}. "
        "`refold inspect --tensors` lists them."
    )
