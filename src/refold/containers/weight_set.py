"""The weights of one model, whichever files they came from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from refold.containers.documents import Document
from refold.containers.selection import Selection, entry_names
from refold.containers.state_dict import is_training_state
from refold.containers.wrapper_names import plain_names, rename_state
from refold.storage.folder import Source
from refold.tensors.tensor import Tensor


@dataclass
class WeightSet:
    tensors: dict[str, Tensor] = field(default_factory=dict)
    # The rest serves reports and `inspect --check`.
    training_state: set[str] = field(default_factory=set)  # names, in `tensors` or unread
    shards: dict[str, dict[str, Tensor]] = field(default_factory=dict)  # all that each file holds
    index: Document | None = None
    unlisted: list[str] = field(default_factory=list)  # in a shard, and not in the index
    twice: dict[str, Tensor] = field(default_factory=dict)  # copies that the index passes over
    unsaved: list[str] = field(default_factory=list)  # named by a trainer, without their values
    may_lack_rows: str | None = None  # why, if the files do not show that every rank is there
    warnings: list[str] = field(default_factory=list)
    key: str = ""  # of the state dict that was taken from among a trainer's other state
    selection: Selection | None = None  # once it has been applied
    other_entries: list[str] = field(default_factory=list)  # the names that `--entry` left out
    dropped: dict[str, Tensor] = field(default_factory=dict)

    def unwrapped(self, origin: str) -> WeightSet:
        """Return the set without the names that wrappers such as DDP added."""
        names = plain_names(self._weight_names())
        return self._keep_only(names | {name: name for name in self.training_state}, origin)

    def entry(self, name: str, origin: str) -> WeightSet:
        """Return the one state dict, among several, that lies under this key."""
        names = entry_names(self.tensors, name, origin)
        others = [name for name in self.tensors if name not in names]
        chosen = replace(self._keep_only(names, origin), training_state=set(), other_entries=others)
        return chosen.unwrapped(origin)

    def edited(self, selection: Selection, origin: str) -> WeightSet:
        """Return the set after `--drop` and `--rename`."""
        weights = self._weight_names()
        names = selection.edited_names(weights, origin)
        kept = self._keep_only(names | {name: name for name in self.training_state}, origin)
        dropped = {name: self.tensors[name] for name in weights if name not in names}
        return replace(kept, selection=selection, dropped=dropped)

    def other_models(self) -> list[str]:
        """Return the keys under which the state beside the weights has most of their names."""
        weights = self._weight_names() if self.training_state else []
        beside = {
            name
            for name in plain_names(self.training_state).values()
            if not any(map(is_training_state, name.split(".")))
        }
        probe = f".{max(weights, key=len, default='')}"
        keys = sorted(name.removesuffix(probe) for name in beside if name.endswith(probe))
        return [k for k in keys if 2 * sum(f"{k}.{n}" in beside for n in weights) > len(weights)]

    def _weight_names(self) -> list[str]:
        return [name for name in self.tensors if name not in self.training_state]

    def _keep_only(self, names: Mapping[str, str], origin: str) -> WeightSet:
        """Return the set with only the tensors in `names`, under their new names."""
        if all(names.get(name) == name for name in self.tensors):
            return self

        def kept(held: Mapping[str, Tensor]) -> dict[str, Tensor]:
            stay = {n: t for n, t in held.items() if n in names or n not in self.tensors}
            return rename_state(stay, names, origin)

        shards = {file: kept(held) for file, held in self.shards.items()}
        return replace(self, tensors=kept(self.tensors), shards=shards, twice=kept(self.twice))


@dataclass
class WeightSource(Source):
    """A source with what is known about its weights before a layout is chosen."""

    selection: Selection = field(default_factory=Selection)
    gathered: WeightSet | None = None  # from a trainer's ranks, in place of the folder's own
