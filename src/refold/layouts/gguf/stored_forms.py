"""Roles that a GGUF does not hold as plain tensors: recoded, padded, or among its keys."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from refold.basics.errors import RefoldError
from refold.containers.gguf.file import Gguf
from refold.containers.gguf.keys import all_typed
from refold.containers.gguf.values import Metadata
from refold.layouts.common.constants import holds_only
from refold.model.mapping.assembly import Entry
from refold.model.mapping.recoded import decode_stored, encode_entries
from refold.model.model import Model
from refold.model.roles import Key
from refold.model.rows import Row, as_row, fill
from refold.spellings.gguf.architectures import Architecture
from refold.spellings.gguf.rows import IN_KEY
from refold.tensors import ops
from refold.tensors.codec import F32
from refold.tensors.leaves import InMemory
from refold.tensors.tensor import Tensor, Tensors


def as_stored(
    architecture: Architecture, model: Model, gguf: Gguf, entries: Sequence[Entry], reads: bool
) -> tuple[Gguf, list[Entry]]:
    """Return the file's keys and entries, given those of its table. A copy has `gguf.tensors`."""
    entries = encode_entries(architecture.spelling, model, entries, gguf.tensors, reads)
    left = {entry.name: entry for entry in entries}
    for name, row in _padded_rows(architecture).items():
        padded = _pad(left[name].tensor, model.facts[str(row.padded_to)], gguf.tensors.get(name))
        left[name] = replace(left[name], tensor=padded)
    numbers = {}
    for key, names in _keys(architecture, model).items():
        tensors = [left.pop(name).tensor for name in names]
        numbers[key] = [tensor.array(F32.dtype).item() if reads else 0.0 for tensor in tensors]
    return replace(gguf, metadata=gguf.metadata | all_typed(numbers)), list(left.values())


def as_in_table(architecture: Architecture, model: Model, gguf: Gguf, reads: bool) -> Tensors:
    """Return a file's tensors in the forms that the table names: the inverse of `as_stored`."""
    tensors = decode_stored(architecture.spelling, model, gguf.tensors, reads)
    for name, row in _padded_rows(architecture).items():
        pattern, parts = architecture.family.roles[row.roles[0]], architecture.family.parts
        fact = next(str(p.axes[pattern.outputs[0]]) for p in parts if row.roles[0] in p.roles)
        if name in tensors and tensors[name].rows > (rows := model.facts[fact]):
            padding = ops.take(tensors[name], 0, range(rows, tensors[name].rows))
            if reads and not holds_only(padding, 0):
                raise RefoldError(
                    f"{name} has {tensors[name].rows} rows, and those after the first {rows} are "
                    f"not padding. Give --set {fact}={tensors[name].rows}."
                )
            tensors[name] = ops.take(tensors[name], 0, range(rows))
    for key, names in _keys(architecture, model).items():
        for name, number in zip(names, _numbers(gguf.metadata, key, len(names)), strict=True):
            tensors[name] = InMemory(np.array([number], np.float32))
    return tensors


def _keys(architecture: Architecture, model: Model) -> dict[str, list[str]]:
    """Return each key that holds a role, with the names that the table gives its numbers."""
    layers = range(model.layers)
    return {
        name.removesuffix(IN_KEY): [fill(name, Key("", layer), len(layers)) for layer in layers]
        for name in architecture.table
        if name.endswith(IN_KEY)
    }


def _padded_rows(architecture: Architecture) -> dict[str, Row]:
    rows = ((name, as_row(row)) for name, row in architecture.table.items())
    return {f"{name}.weight": row for name, row in rows if row.padded_to}


def _pad(table: Tensor, rows: int, source: Tensor | None) -> Tensor:
    """Add rows of zeros. A copy keeps its own, so that quantized rows need not be decoded."""
    if source and source.shape == (rows, table.cols) and table.rows < rows:
        return ops.concat([table, ops.take(source, 0, range(table.rows, rows))], 0)
    return ops.pad(table, 0, max(rows, table.rows))


def _numbers(metadata: Metadata, key: str, count: int) -> list[float]:
    stored = metadata[key].plain if key in metadata else None
    numbers = stored if isinstance(stored, list) else [stored] * count
    if len(numbers) != count or not all(isinstance(number, float) for number in numbers):
        raise RefoldError(f"The GGUF's {key} should hold a number for each of {count} layers.")
    return [float(str(number)) for number in numbers]
