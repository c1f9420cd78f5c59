"""Tensors of an `hf` checkpoint that no row describes: chunks of a table, and lists of numbers."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from refold.basics.errors import RefoldError, listed
from refold.model.family import Family
from refold.model.mapping.assembly import Entry
from refold.model.model import Model
from refold.model.part import LAYER, count
from refold.model.rows import as_row
from refold.spellings.hf import in_hf, left_off
from refold.tensors import ops
from refold.tensors.leaves import InMemory
from refold.tensors.tensor import Tensor, Tensors

_CHUNK = re.compile(r"(.*\.(\w+))\.shard_(\d{1,6})\.weight")


def _chunked_modules(family: Family) -> dict[str, str]:
    """Return the last part of the name of each table that is saved in chunks, with their count."""
    rows = ((name, as_row(row)) for name, row in in_hf(family).rows.items())
    return {name.rpartition(".")[2]: row.chunks for name, row in rows if row.chunks}


def with_chunks_joined(model: Model, stored: Mapping[str, Tensor]) -> Tensors:
    """Return the tensors with each table that was saved in chunks as one."""
    chunked, whole = _chunked_modules(model.known_family), dict(stored)
    tables: dict[tuple[str, str], dict[int, Tensor]] = {}
    for name in stored if chunked else ():
        if (match := _CHUNK.fullmatch(name)) and match[2] in chunked:
            tables.setdefault((match[1], chunked[match[2]]), {})[int(match[3])] = whole.pop(name)
    for (module, fact), chunks in tables.items():
        if lost := [f"shard_{n}" for n in range(max(chunks)) if n not in chunks]:
            raise RefoldError(f"The checkpoint lacks {listed(lost)} of {module} (see {fact}).")
        if len({(t.shape[1:], t.codec) for t in chunks.values()}) > 1:
            raise RefoldError(f"The shards of {module} differ in their type or their width.")
        whole[f"{module}.weight"] = ops.concat([chunks[n] for n in sorted(chunks)], 0)
    return whole


def as_stored(model: Model, entries: Sequence[Entry], copying: bool) -> list[Entry]:
    """Return a table's entries in chunks, and the lists of numbers that the model lacks."""
    return [*_in_chunks(model, entries), *list_numbers(model, copying)]


def list_numbers(model: Model, copying: bool) -> list[Entry]:
    """Return the lists of numbers that the config implies, and that the model lacks."""
    return [
        Entry(name, tensor)
        for name, tensor in _stated_numbers(model).items()
        if not (copying and (name in model.buffers or model.stored_name(name) in model.extras))
    ]


def _in_chunks(model: Model, entries: Sequence[Entry]) -> Iterator[Entry]:
    """Yield the entries, with each such table cut as `torch.chunk` cuts it."""
    chunked = _chunked_modules(model.known_family)
    for entry in entries:
        module = entry.name.removesuffix(".weight")
        if (fact := chunked.get(module.rpartition(".")[2])) is None:
            yield entry
            continue
        rows = range(entry.tensor.rows)
        step = math.ceil(len(rows) / count(model.facts, fact))
        for number, start in enumerate(rows[::step]):
            chunk = ops.take(entry.tensor, 0, rows[start : start + step])
            yield replace(entry, name=f"{module}.shard_{number}.weight", tensor=chunk)


def _stated_numbers(model: Model) -> Tensors:
    """Return the lists of whole numbers that the config determines and a checkpoint stores."""
    family, found = model.known_family, {}
    for name, constant in in_hf(family).constants.items():
        for layer in range(model.layers):
            if constant.where(facts := model.facts | {LAYER: layer}) and callable(constant.value):
                numbers = np.array(constant.value(facts), np.int64)
                found[name.format(layer=layer).removeprefix(left_off(family))] = InMemory(numbers)
    return dict(found)


def stored_numbers(model: Model, stored: Mapping[str, Tensor], reads_values: bool) -> Tensors:
    """Return the stored lists that are what the config gives. Any other is not a mere buffer."""
    others = _other_numbers(model, stored) if reads_values else ()
    return {n: stored[n] for n in _stated_numbers(model) if n in stored and n not in others}


def _other_numbers(model: Model, stored: Mapping[str, Tensor]) -> list[str]:
    """Return the names of the stored lists that are not what the config gives."""
    return [
        name
        for name, stated in _stated_numbers(model).items()
        if name in stored and not np.array_equal(stored[name].array(), stated.array())
    ]


def require_stated_numbers(model: Model, layout: str) -> None:
    """Another layout works these lists out from the config, so that must give the stored ones."""
    if names := _other_numbers(model, model.buffers | model.extras):
        raise RefoldError(
            f"{listed(names, 2)} does not hold the numbers that the config gives, and the {layout} "
            "layout would take them from the config. Was the vocabulary resized, or the seed lost?"
        )
