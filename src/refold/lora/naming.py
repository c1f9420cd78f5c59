"""Between updates that are addressed by a tensor's name and those addressed by role."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from refold.basics.errors import RefoldError, listed
from refold.catalog.wrappers import language_config
from refold.lora import fusing
from refold.lora.vocabulary import implied_size
from refold.model.adapter import Adapter, Target, Update
from refold.model.job import Job
from refold.model.mapping.slots import Slot, slots
from refold.model.model import Model, add_prefix
from refold.model.multimodal import INSIDE, INSIDE_AS_TEXT, OUTSIDE
from refold.model.roles import EMBED, HEAD, Key
from refold.model.rows import Table
from refold.model.spelling import Prefixes
from refold.model.traits import Trait
from refold.spellings.dialects import DIALECTS
from refold.spellings.hf import hf_table, hf_tables, left_off, root_of
from refold.tensors.tensor import Shape, Tensor

# Where a decoder may lie in the model that an adapter was trained on.
_PLACES: tuple[Prefixes, ...] = ((), INSIDE, OUTSIDE, INSIDE_AS_TEXT)


@dataclass(frozen=True)
class Naming:
    """The names of a model's tensors."""

    table: Table
    prefixes: Prefixes = ()

    def name(self, slot: Slot) -> str:
        return add_prefix(slot.name, self.prefixes)


def is_multimodal(base: Model) -> bool:
    config = base.origin.config or {}
    return bool(base.towers) or language_config(config) is not config


def hf_spelling(base: Model, form: str | None = None) -> Naming:
    table = hf_table(base.known_family, form)
    if base.wrapper and base.wrapper.prefixes == INSIDE_AS_TEXT:
        return Naming(table, INSIDE_AS_TEXT)
    return Naming(table, INSIDE if is_multimodal(base) else ())


def stored_names(base: Model, spelling: Naming) -> Iterator[str]:
    """Yield the name of every tensor that an adapter of this model could change."""
    yield from map(spelling.name, fusing.model_slots(spelling.table, base))


def hf_names(model: Model) -> Iterable[str]:
    """Return the names that transformers has for a model's roles."""
    return stored_names(model, hf_spelling(model)) if model.family else ()


def dialects(base: Model) -> dict[str, Table]:
    """Return the tables that can hold this model, by layout."""
    return {name: d.table for name, d in DIALECTS.items() if d.name in base.known_family.dialects}


def _tables(base: Model) -> Iterator[Table]:
    family = base.known_family
    if own := DIALECTS.get(base.origin.layout):
        yield own.table
    yield from (table for _, table in hf_tables(family))
    yield from dialects(base).values()


def _places(base: Model) -> tuple[Prefixes, ...]:
    """Return the prefixes under which an adapter may name the base's modules.

    An adapter may have been trained with a head that the model lacks, or without its own.
    """
    root = root_of(base.known_family)
    if left_off(base.known_family):
        return (*_PLACES, (("", root),))
    return (*_PLACES, ((root, ""), ("model.", ""), ("transformer.", "")))


def spelling_of(adapter: Adapter, base: Model) -> Naming:
    """Return the first spelling that has all the adapter's names, or else that with the most."""
    names = {*adapter.updates, *adapter.tokens}
    best, most = hf_spelling(base), 0
    for table in _tables(base):
        found = fusing.model_slots(table, base)
        for spelling in (Naming(table, prefixes) for prefixes in _places(base)):
            count = sum(spelling.name(slot) in names for slot in found)
            if count == len(names):
                return spelling
            if count > most:
                best, most = spelling, count
    return best


def with_roles(adapter: Adapter, base: Model, spelling: Naming) -> Adapter:
    """Return the adapter addressed by role. What the spelling does not name keeps its name."""
    for slot in slots(spelling.table, (EMBED, HEAD), base.geometry, base.layers):
        if whole := adapter.saved.get(spelling.name(slot)):
            base = base.with_facts(vocab_size=whole.rows)
    base = base.with_facts(vocab_size=size) if (size := _grown_vocabulary(adapter, base)) else base
    found = {spelling.name(slot): slot for slot in fusing.model_slots(spelling.table, base)}
    # PEFT has changed its mind about which axis of fused experts is the input.
    experts: dict[Target, Update] = {
        n: u for n, u in adapter.updates.items() if n in found and len(u.shape) == 3
    }
    turned = are_transposed(experts, {n: fusing.weight_shape(found[str(n)]) for n in experts})
    updates: dict[Target, Update] = {}
    for target, update in adapter.updates.items():
        if target not in found:
            updates[target] = update
            continue
        if turned and target in experts:
            update = replace(update.transposed(), by_columns=False)
        slot = found[str(target)]
        if update.by_columns != (Trait.LOOKUP in slot.traits):
            raise RefoldError(
                f"{target}: the adapter and the model differ on what an embedding is."
            )
        updates.update(fusing.unfuse(slot, update).items())
    saved: dict[Target, Tensor] = {}
    for target, tensor in adapter.saved.items():
        parts = found[str(target)].read(tensor).items() if target in found else [(target, tensor)]
        saved.update(parts)
    ends = {name: slot.keys[0] for name, slot in found.items() if slot.row.plain}
    tokens = {ends.get(str(target), target): trained for target, trained in adapter.tokens.items()}
    return replace(adapter, base=base, updates=updates, saved=saved, tokens=tokens)


def _grown_vocabulary(adapter: Adapter, base: Model) -> int | None:
    """Return the size of the vocabulary, if only trained tokens show that it grew."""
    size = implied_size(adapter, base.facts["vocab_size"])
    return size if size != base.facts["vocab_size"] else None


def are_transposed(updates: Mapping[Target, Update], shapes: Mapping[Target, Shape]) -> bool | None:
    """Return whether all updates that are not square fit only transposed; None if unclear."""
    oblong = (target for target, u in updates.items() if u.shape[-1] != u.shape[-2])
    votes = {updates[target].shape != shapes[target] for target in oblong}
    return votes.pop() if len(votes) == 1 else None


def with_names(adapter: Adapter, spelling: Naming, job: Job) -> Adapter:
    """Return the adapter under stored names, fused as they are: the inverse of `with_roles`."""
    targets = (*adapter.updates, *adapter.saved, *adapter.tokens)
    roles = {target for target in targets if isinstance(target, Key)}
    names: dict[Target, Target] = {}
    updates: dict[Target, Update] = {}
    saved: dict[Target, Tensor] = {}
    for slot in fusing.touched_slots(spelling.table, adapter.base, roles, "peft"):
        names[slot.keys[0]] = spelling.name(slot)
        if any(key in adapter.updates for key in slot.keys):
            updates[spelling.name(slot)] = fusing.fuse(slot, adapter.updates, job)
        whole = {key: adapter.saved[key] for key in slot.keys if key in adapter.saved}
        if len(whole) == len(slot.keys):
            saved[spelling.name(slot)] = slot.write(whole)
        elif whole:
            raise RefoldError(
                f"{slot.name}: the adapter replaces only a part of it ({listed(whole, 2)}). "
                "Merge the adapter with --lora instead."
            )
    updates |= {name: update for name, update in adapter.updates.items() if name not in roles}
    saved |= {name: tensor for name, tensor in adapter.saved.items() if name not in roles}
    tokens = {names.get(target, target): trained for target, trained in adapter.tokens.items()}
    return replace(adapter, updates=updates, saved=saved, tokens=tokens)


def comparable(a: Adapter, b: Adapter) -> tuple[Adapter, Adapter]:
    """Return both adapters addressed in one way, when only one of them may know its model."""
    base = a.base if a.base.family else b.base
    for adapter in (a, b):
        if not adapter.hf_names and (a.hf_names or b.hf_names):
            fusing.require_base(adapter, "a comparison with another layout")
    if base.family is None:
        return a, b
    a, b = (x if x.base.family else with_roles(x, base, spelling_of(x, base)) for x in (a, b))
    return a, b
