"""Merging into tensors that have no role: finding them, and telling which way round they are."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import TypeVar

from refold.errors import RefoldError, listed
from refold.job import Job
from refold.lazy.codec import FLOATS
from refold.lazy.tensor import Shape, Tensor
from refold.lora.naming import are_transposed
from refold.model.adapter import FAN_IN_FAN_OUT, Adapter, Target, Update

_Item = TypeVar("_Item")
_MOST_ROOTS = 64
# transformers has moved, added and removed these levels between releases: the first two anywhere,
# and the others inside a tower.
_LEVELS = re.compile(r"(?<![^.])(?:model|language_model)\.")
_TOWER_LEVELS = re.compile(r"(?<=\.)(?:vision|audio|text)_model\.")
_NUMBER = re.compile(r"\d+")
_TOWER = re.compile(r"vision|visual|audio|projector|connector")


def in_a_layer(target: Target) -> bool:
    return isinstance(target, str) and re.search(r"(^|\.)\d+\.", target) is not None


def _essential(name: str) -> str:
    return _TOWER_LEVELS.sub("", _LEVELS.sub("", name))


class StoredNames:
    """A checkpoint and the model that was trained on it may differ in the start of every name."""

    def __init__(self, tensors: Mapping[Target, Tensor]) -> None:
        self.tensors = tensors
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
        if not found:
            root, _, rest = target.partition(".")
            tower, _, inner = rest.partition(".")
            others = {rest, f"{tower}.{root}.{inner}", *(f"{own}.{target}" for own in self.roots)}
            found = [name for name in others if name in self.tensors and "." in name]
        return found[0] if len(found) == 1 else target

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
    elif all(map(_TOWER.search, unlike)) and not any(map(_TOWER.search, known)):
        cause = "The source lacks that tower. Merge into the whole multimodal model."
    else:
        cause = "No layer has a module of that name. `refold inspect --tensors` lists the names."
    shown = listed(unlike or strangers, 3)
    raise RefoldError(f"{where}: changes {shown}, which this model does not have. {cause}")


def misfit(name: object, shape: Shape, own: Shape, is_an_end: bool) -> str:
    """Return the error for an update of this `shape`, whose tensor has its `own`."""
    text = f"The adapter changes {name} as {list(shape)}, but in this model it is {list(own)}."
    if is_an_end and shape[1:] == own[1:]:
        return (
            f"{text} It was trained with a vocabulary of {shape[0]:,} tokens, and holds no "
            "embedding for them. Give the resized model, or save with save_embedding_layers=True."
        )
    return f"{text} It was trained on another model."


def oriented(
    updates: Mapping[Target, Update],
    tensors: Mapping[Target, Tensor],
    adapter: Adapter,
    where: str,
    job: Job,
) -> dict[Target, Update]:
    """Each update in the shape of its tensor, which may be stored [inputs, outputs].

    PEFT looks at the class of each layer and corrects `fan_in_fan_out`, so its config can be wrong.
    A square matrix therefore follows the oblong ones in the layers, if they agree.
    """
    shapes = {target: tensors[target].shape for target in updates}
    by_name = {t: u for t, u in updates.items() if isinstance(t, str) and not u.by_columns}
    stated = bool((adapter.origin.config or {}).get(FAN_IN_FAN_OUT))
    squares_turn = {}
    for axes, default in ((2, stated), (3, None)):
        alike = (t for t, u in by_name.items() if in_a_layer(t) and len(u.shape) == axes)
        seen = are_transposed({target: updates[target] for target in alike}, shapes)
        squares_turn[axes] = job.setting(FAN_IN_FAN_OUT, default if seen is None else seen)
    result = {}
    for target, update in updates.items():
        turn = update.shape != shapes[target]
        if target in by_name and update.shape[-1] == update.shape[-2]:
            turn = squares_turn[len(update.shape)]
            if turn is None:
                raise RefoldError(
                    f"{target}: is square, so its shape does not show which axis is the input. "
                    f"Give --set {FAN_IN_FAN_OUT}=true if it is [experts, inputs, outputs], "
                    "or else =false."
                )
            if not in_a_layer(target) and any(map(in_a_layer, updates)):
                turn = False  # a head is an ordinary linear layer, whatever the layers use
        result[target] = update.transposed() if target in by_name and turn else update
        codec = tensors[target].codec
        if not (codec.quantized or codec in FLOATS):
            raise RefoldError(f"{where}: changes {target}, which holds {codec.name}, not floats.")
        if result[target].shape != shapes[target]:
            is_an_end = isinstance(target, str) and not in_a_layer(target) and "head" in target
            text = misfit(target, update.shape, shapes[target], is_an_end or update.by_columns)
            raise RefoldError(f"{where}: {text}")
    return result
