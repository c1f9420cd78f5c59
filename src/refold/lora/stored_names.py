"""Finding the tensors that an adapter names among those that a checkpoint stores."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import TypeVar

from refold.basics.errors import RefoldError, listed
from refold.model.adapter import Target
from refold.model.spelling import Prefixes
from refold.model.traits import Trait, is_numbered, traits_by_name

_Item = TypeVar("_Item")
_MOST_ROOTS = 64
# transformers has moved, added and removed these levels between releases: the first two anywhere,
# and the others inside a tower.
_LEVELS = re.compile(r"(?<![^.])(?:model|language_model)\.")
_TOWER_LEVELS = re.compile(r"(?<=\.)(?:vision|audio|text)_model\.")
_NUMBER = re.compile(r"\d+")


def in_a_layer(target: Target) -> bool:
    """Return whether a tensor that has no role lies in a layer."""
    return isinstance(target, str) and is_numbered(target)


def guessed_traits(target: Target) -> Trait:
    """Return the traits that the name of a matrix shows, and none for a role."""
    return traits_by_name(target, (1, 1)) if isinstance(target, str) else Trait.NONE


def _in_a_tower(name: str) -> bool:
    return Trait.OTHER_TOWER in guessed_traits(name)


def _essential(name: str) -> str:
    return _TOWER_LEVELS.sub("", _LEVELS.sub("", name))


class StoredNames:
    """A checkpoint and the model that was trained on it may differ in the start of every name."""

    def __init__(self, tensors: Collection[Target], renamed: Prefixes = ()) -> None:
        self.tensors, self.renamed = tensors, renamed
        self.by_essential: dict[str, list[str]] = defaultdict(list)
        for name in (name for name in tensors if isinstance(name, str)):
            self.by_essential[_essential(name)].append(name)
        roots = {name.partition(".")[0] for name in tensors if isinstance(name, str)}
        self.roots = roots if len(roots) <= _MOST_ROOTS else set()

    def find(self, target: Target) -> Target:
        """Return the one stored name that differs only in such levels, or in its first parts."""
        if target in self.tensors or not isinstance(target, str):
            return target
        found = self.by_essential.get(_essential(target))
        found = found or self.by_essential.get(_essential(self._as_stored(target)))
        if not found:
            root, _, rest = target.partition(".")
            tower, _, inner = rest.partition(".")
            others = {rest, f"{tower}.{root}.{inner}", *(f"{own}.{target}" for own in self.roots)}
            found = [name for name in others if name in self.tensors and "." in name]
        return found[0] if len(found) == 1 else target

    def _as_stored(self, name: str) -> str:
        for loaded, stored in self.renamed:
            name = name.replace(loaded, stored)
        return name

    def resolved(self, items: Mapping[Target, _Item], where: str) -> dict[Target, _Item]:
        """Return `items` under the stored names."""
        result: dict[Target, _Item] = {}
        for target, item in items.items():
            if result.setdefault(stored := self.find(target), item) is not item:
                raise RefoldError(f"{where}: has two names for {stored}, one of them {target}.")
        return result


def require_found(strangers: Collection[Target], names: Iterable[Target], where: str) -> None:
    """Refuse targets that are not among a model's `names`, with the cause if it shows."""
    if not strangers:
        return
    known = {_NUMBER.sub("", _essential(str(name))) for name in names}
    unlike = [str(t) for t in strangers if _NUMBER.sub("", _essential(str(t))) not in known]
    if not unlike:
        cause = "It was trained on another model, with more layers or experts."
    elif all(map(_in_a_tower, unlike)) and not any(map(_in_a_tower, known)):
        cause = "The source lacks that tower. Merge into the whole multimodal model."
    else:
        cause = "No layer has a module of that name. `refold inspect --tensors` lists the names."
    shown = listed(unlike or strangers, 3)
    raise RefoldError(f"{where}: changes {shown}, which this model does not have. {cause}")
