"""Applying a spelling's recodings. Until then, a table holds their roles under working names."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from refold.basics.errors import RefoldError
from refold.model.config import Config
from refold.model.mapping.assembly import Entry
from refold.model.model import Model
from refold.model.part import LAYER
from refold.model.recoding import Recoding
from refold.model.roles import Key
from refold.model.rows import Rows
from refold.model.spelling import Spelling
from refold.model.traits import Trait
from refold.tensors.codec import F32
from refold.tensors.index import Array
from refold.tensors.leaves import InMemory
from refold.tensors.notes import Notes
from refold.tensors.tensor import Tensor, Tensors

_LAST_BITS = 2.0**-20  # by which two libraries may differ in float32


def with_working_rows(spelling: Spelling) -> Rows:
    """Return a spelling's rows, and one for each role that it recodes."""
    roles = (role for recoding in spelling.recodings for role in recoding.roles)
    return Rows(spelling.rows) | {f"recoded.{{layer}}.{role}{{|}}": role for role in roles}


@dataclass(frozen=True)
class _Use:
    """A recoding in one layer."""

    recoding: Recoding
    facts: Config
    keys: tuple[Key, ...]

    @property
    def names(self) -> list[str]:
        return self.recoding.stored_names(self.facts)

    @property
    def working_names(self) -> list[str]:
        return [f"recoded.{key.layer or 0}.{key.role}" for key in self.keys]

    def encode(self, roles: Sequence[Array]) -> list[Array]:
        with np.errstate(all="ignore"):
            return _as_float32(self.recoding.encode(self.facts, *roles))

    def decode(self, stored: Sequence[Array]) -> list[Array]:
        with np.errstate(all="ignore"):
            return _as_float32(self.recoding.decode(self.facts, *stored))


def _uses(spelling: Spelling, model: Model) -> Iterator[_Use]:
    for recoding in spelling.recodings:
        for layer, held in model.geometry.by_layer.items():
            if held.keys() >= {*recoding.roles}:
                keys = tuple(Key(role, layer) for role in recoding.roles)
                yield _Use(recoding, model.facts | {LAYER: layer}, keys)


def _as_float32(arrays: Sequence[Array]) -> list[Array]:
    return [np.ascontiguousarray(array, np.float32) for array in arrays]


def _values(tensors: Sequence[Tensor], reads: bool = True) -> list[Array]:
    return [
        t.array(F32.dtype).reshape(t.shape) if reads else np.ones(t.shape, np.float32)
        for t in tensors
    ]


def note_losses(spelling: Spelling, notes: Notes) -> None:
    for text in dict.fromkeys(each.loss for each in spelling.recodings if each.loss):
        notes.mended("recoded", text)


def encode_entries(
    spelling: Spelling, model: Model, entries: Sequence[Entry], source: Tensors, reads: bool
) -> list[Entry]:
    """Return the entries as they are stored. A copy of `source` keeps its bytes."""
    left = {entry.name: entry for entry in entries}
    for use in _uses(spelling, model):
        roles = _values([left.pop(name).tensor for name in use.working_names], reads)
        tensors: list[Tensor] = [InMemory(array) for array in use.encode(roles)]
        if reads and [source[n].shape for n in use.names if n in source] == [
            tensor.shape for tensor in tensors
        ]:
            stored = [source[name] for name in use.names]
            if all(map(np.array_equal, use.decode(_values(stored)), roles)):
                tensors = stored
        traits = model.traits(use.keys[0]) | Trait.FLOAT32
        left |= {n: Entry(n, t, use.keys, traits) for n, t in zip(use.names, tensors, strict=True)}
    return list(left.values())


def decode_stored(spelling: Spelling, model: Model, stored: Tensors, reads: bool) -> Tensors:
    """Return the roles' tensors from their recoded ones. Refuse values that no roles give."""
    left = dict(stored)
    for use in _uses(spelling, model):
        blank = use.encode([np.ones(model.geometry.shape(key), np.float32) for key in use.keys])
        for name, array in zip(use.names, blank, strict=True):
            if name not in left or left[name].shape != array.shape:
                raise RefoldError(
                    f"The checkpoint should have a {name} of the shape {list(array.shape)}, as its "
                    "config implies, and has not."
                )
        values = _values([left.pop(name) for name in use.names], reads)
        roles = use.decode(values)
        if reads and not _are_close(use.encode(roles), values):
            raise RefoldError(
                f"{' and '.join(use.names)}: no {model.known_family.name} model has these values."
            )
        left |= {name: InMemory(a) for name, a in zip(use.working_names, roles, strict=True)}
    return left


def find_alike(
    spelling: Spelling, model: Model, a: Mapping[Key, Tensor], b: Mapping[Key, Tensor]
) -> list[Key]:
    """Return the recoded roles of two models that would be stored as the same values."""
    alike: list[Key] = []
    for use in _uses(spelling, model):
        shapes = [model.geometry.shape(key) for key in use.keys]
        sides = [[side[key] for key in use.keys if key in side] for side in (a, b)]
        if all([tensor.shape for tensor in side] == shapes for side in sides):
            ours, theirs = (_values(side) for side in sides)
            same = all(map(np.array_equal, ours, theirs))  # then they can be compared as they are
            alike += use.keys * (not same and _are_close(use.encode(ours), use.encode(theirs)))
    return alike


def _are_close(a: Sequence[Array], b: Sequence[Array]) -> bool:
    return all(
        np.allclose(x, y, rtol=0, atol=_LAST_BITS * np.abs(y).max())
        for x, y in zip(a, b, strict=True)
    )
