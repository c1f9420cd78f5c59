"""Experts with a linear module for each projection, as llm-compressor saves those of any family."""

import re
from collections.abc import Collection, Iterable, Sequence

from refold.model.mapping.assembly import Entry
from refold.model.model import Model
from refold.model.rows import Table, as_row

_MODULES = {"expert_gate": "gate_proj", "expert_up": "up_proj", "expert_down": "down_proj"}
_SPLIT = re.compile(r"(.*\.experts)\.\d+\.\w+\.weight")
_FIRST = re.compile(r"((?:.{1,99}\.)?layers\.)\d+(\.(?:.{1,99}\.)?experts\.)0\.up_proj\.weight")


def experts_module(name: str) -> str | None:
    """Return the module that holds a layer's experts, given the weight of one of them."""
    match = _SPLIT.fullmatch(name)
    return match[1] if match else None


def module_in_engines(entry: Entry) -> str:
    """Return the module in which transformers and vLLM hold these experts, split or stacked."""
    head, found, _ = entry.name.partition(".experts.")
    owner = head if found else entry.name.removesuffix(".weight").rpartition(".")[0]
    return f"{owner}.experts"


def holds_experts(entry: Entry) -> bool:
    return bool(entry.keys) and all(key.role in _MODULES for key in entry.keys)


def split_experts(entry: Entry, model: Model) -> list[Entry]:
    """Return an entry for each projection of each expert that this entry holds."""
    module = module_in_engines(entry)
    return [
        Entry(
            f"{module}.{key.expert}.{_MODULES[key.role]}.{key.part}",
            model.tensors[key],
            (key,),
            entry.role_traits,
        )
        for key in entry.keys
    ]


def split_like(names: Collection[str], entries: Iterable[Entry], model: Model) -> list[Entry]:
    """Return the entries, with those experts split that a release of these names has split."""
    found = []
    for entry in entries:
        split = (
            split_experts(entry, model) if entry.name not in names and holds_experts(entry) else []
        )
        found += split if split and split[0].name in names else [entry]
    return found


def tables_for(names: Iterable[str], tables: Sequence[Table]) -> list[Table]:
    """Return the tables with rows for such experts, if `names` has some that no table knows."""
    first = next(filter(None, map(_FIRST.fullmatch, names)), None)
    place = first and f"{first[1]}{{layer}}{first[2]}{{expert}}."
    if not place or any(f"{place}up_proj" in table for table in tables):
        return []
    rows = {place + module: role for role, module in _MODULES.items()}
    return [
        {name: row for name, row in table.items() if as_row(row).roles[0] not in _MODULES} | rows
        for table in tables
    ]
