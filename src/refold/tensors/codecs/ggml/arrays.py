"""A tensor of ggml blocks as one plain array for each field, and back, both lazily."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from refold.basics.errors import RefoldError
from refold.tensors import tally
from refold.tensors.codec import BF16, F32, U8, Codec
from refold.tensors.codecs.ggml.blockwise import blockwise, read_blocks
from refold.tensors.codecs.ggml.formats import Field, format_of
from refold.tensors.codecs.ggml.meanings import Meaning
from refold.tensors.codecs.ggml.storage import byte_shape, from_blocks, to_blocks
from refold.tensors.index import Array, Index
from refold.tensors.leaves import InMemory
from refold.tensors.sharing import Shared, Sharer
from refold.tensors.tensor import Shape, Tensor

CODEBOOK = "codebook"
# What is tallied: scales that packing rounds, and bytes that packing would spell another way.
ROUNDED, RESPELLED = "rounded", "respelled"


@dataclass(frozen=True)
class Column:
    """One field of one tensor, with what an error has to say about it."""

    tensor: str
    key: str
    shape: Shape  # of the array
    width: int  # elements of the array in one block
    meaning: Meaning
    type_name: str

    def raw(self, values: Array, rows: Index, blocks: range) -> Array:
        """Return the bits that store these values, those of `blocks` in each of `rows`."""
        with np.errstate(all="ignore"):
            raw = self.meaning.raw(values)
            wrong = self.meaning.unstorable(values, raw)
        if not wrong.any():
            return raw
        first = int(wrong.argmax())
        row, col = divmod(first, len(blocks) * self.width)
        flat = int(rows[row]) * self.shape[-1] + blocks.start * self.width + col
        position = [int(i) for i in np.unravel_index(flat, self.shape)]
        raise RefoldError(
            f"{self.tensor}.{self.key}{position} is {values.flat[first]:g}, which "
            f"{self.type_name} cannot store. Its {self.key} are {self.meaning.allowed}."
        )

    def read_raw(self, array: Tensor, rows: Index, blocks: range) -> Array:
        dtype = F32.dtype if array.codec == BF16 else None
        values = read_blocks(array, self.width, rows, blocks, dtype)
        raw = self.raw(values, rows, blocks)
        if self.meaning.codec == F32:
            tally.count(ROUNDED, self.tensor, int((self.meaning.values(raw) != values).sum()))
        return raw


def array_shapes(shape: Shape, codec: Codec) -> dict[str, Shape]:
    form = format_of(codec.name)
    blocks = shape[-1] // form.values
    shapes = {key: (*shape[:-1], blocks * field.count) for key, field in form.fields.items()}
    return shapes | ({CODEBOOK: form.codebook.entries.shape} if form.codebook else {})


def unpack(name: str, tensor: Tensor) -> dict[str, Tensor]:
    """Return an array for each field. Reading one fails at a value that cannot be packed again."""
    form, stored = format_of(tensor.codec.name), Shared(to_blocks(tensor))
    arrays: dict[str, Tensor] = {}
    for key, column in _columns(name, tensor.shape, tensor.codec).items():
        field = form.fields[key]
        fetch = partial(_fetch, stored, form.size, field, column)
        cost = form.values // field.count
        array = blockwise(column.shape, field.meaning.codec, field.count, fetch, cost=cost)
        arrays[key] = Sharer(array, stored)  # so that blocks are encoded once for all fields
    return arrays | ({CODEBOOK: InMemory(form.codebook.entries)} if form.codebook else {})


def pack(name: str, arrays: Mapping[str, Tensor], shape: Shape, codec: Codec) -> Tensor:
    """Return the tensor of these fields, of any types. Reading fails at what cannot be stored."""
    form = format_of(codec.name)
    put = partial(_put, name, codec.name, arrays, _columns(name, shape, codec))
    cost = -(-form.values // form.size)
    blocks = blockwise(byte_shape(shape, codec), U8, form.size, put, cost=cost)
    return from_blocks(blocks, shape, codec)


def _columns(name: str, shape: Shape, codec: Codec) -> dict[str, Column]:
    shapes = array_shapes(shape, codec)
    return {
        key: Column(name, key, shapes[key], field.count, field.meaning, codec.name)
        for key, field in format_of(codec.name).fields.items()
    }


def _fetch(
    stored: Tensor, size: int, field: Field, column: Column, rows: Index, blocks: range
) -> Array:
    raw = field.mover.fetch(read_blocks(stored, size, rows, blocks))
    with np.errstate(invalid="ignore"):
        values = field.meaning.values(raw)
    if not field.meaning.one_to_one:
        again = column.raw(values, rows, blocks)
        tally.count(RESPELLED, column.tensor, int(np.count_nonzero(again != raw)))
    return values


def _put(
    name: str,
    type_name: str,
    arrays: Mapping[str, Tensor],
    columns: Mapping[str, Column],
    rows: Index,
    blocks: range,
) -> Array:
    form = format_of(type_name)
    if form.codebook:
        changed = np.argwhere(arrays[CODEBOOK].array(F32.dtype) != form.codebook.entries)
        if len(changed):
            raise RefoldError(
                f"{name}.{CODEBOOK}{changed[0].tolist()} was changed. A GGUF cannot store that, "
                f"because the codebook of {type_name} is built into ggml."
            )
    packed = np.zeros((len(rows) * len(blocks), form.size), np.uint8)
    for key, field in form.fields.items():
        field.mover.put(columns[key].read_raw(arrays[key], rows, blocks), packed)
    return packed
