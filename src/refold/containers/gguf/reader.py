"""Reading GGUF versions 2 and 3."""

import math
from dataclasses import replace
from itertools import pairwise

from refold.basics import limits
from refold.basics.errors import RefoldError, listed
from refold.containers.documents import refuse_impostor
from refold.containers.gguf.file import (
    MAGIC,
    MMPROJ,
    PART_COUNT,
    PART_NAME,
    PART_NUMBER,
    SUFFIX,
    TENSOR_COUNT,
    Gguf,
    align_offset,
    alignment_of,
    part_name,
)
from refold.containers.gguf.keys import TYPE
from refold.containers.gguf.values import Cursor, Metadata, scalar
from refold.containers.shapes import checked_shape
from refold.containers.shards import WEIGHT_SUFFIXES
from refold.storage.blob import Blob
from refold.storage.folder import Folder, Source
from refold.tensors.codec import U8, Scalar
from refold.tensors.codecs import ggml
from refold.tensors.leaves import Stored
from refold.tensors.tensor import Shape, Tensor

_MOST_KEYS = 2**16


def find_gguf(source: Source) -> list[str]:
    """Return the file that the user named, if it is a GGUF, or one file of each set in a folder."""
    if source.file:
        named = source.file.lower().endswith(SUFFIX)
        return [source.file] if named or source.folder.open(source.file).head(4) == MAGIC else []
    names = (n for n in source.folder.names() if n.lower().endswith(SUFFIX) and n[0] != ".")
    sets = list({PART_NAME.sub(r"\1-of-\3", name): name for name in names}.values())
    return [name for name in sets if not name.startswith(MMPROJ)] or sets


def find_several_ggufs(source: Source) -> dict[str, Source]:
    """Return each model of a folder that holds several GGUFs and no other weights, by its name."""
    if source.file or any(name.endswith(WEIGHT_SUFFIXES) for name in source.folder.names()):
        return {}
    names = sorted(PART_NAME.sub(rf"\1-00001-of-\3{SUFFIX}", name) for name in find_gguf(source))
    if not names[1:]:
        return {}
    models = {name: Source(source.folder, name) for name in names}
    return {name: each for name, each in models.items() if _holds_model(each)}


def _holds_model(source: Source) -> bool:
    """Return False for a matrix or an adapter beside the models. A damaged file is a model."""
    try:
        return scalar(open_gguf(source).metadata, TYPE) not in ("imatrix", "adapter")
    except RefoldError:
        return True


def open_gguf(source: Source) -> Gguf:
    """Return the one GGUF of a source. Use it through `source.once`."""
    names = find_gguf(source) or ([source.file] if source.file else [])
    if len(names) != 1:
        held = f"several GGUFs ({listed(names)}). Name the one to read" if names else "no GGUF"
        raise RefoldError(f"{source.name}: holds {held}.")
    return read_set(source.folder, names[0])


def read_set(folder: Folder, name: str) -> Gguf:
    """Read a file, or the split set that it is any part of, as if that were one file."""
    named = read_file(folder.open(name))
    count = scalar(named.metadata, PART_COUNT)
    if type(count) is not int or count < 2:
        return named
    match = PART_NAME.fullmatch(name)
    if not match or int(match[3]) != count:
        raise RefoldError(
            f"{folder.name}/{name}: is one of {count} parts, and the others are found by name. "
            f"Give them back their names, such as {part_name('model', 0, count)}."
        )
    tensors: dict[str, Tensor] = {}
    first, parts = named, []
    for number in range(count):
        file = part_name(match[1], number, count)
        part = named if file == name else read_file(folder.open(file))
        if [scalar(part.metadata, key) for key in (PART_NUMBER, PART_COUNT)] != [number, count]:
            raise RefoldError(f"{folder.name}/{file}: is not part {number + 1} of {count}.")
        if twice := tensors.keys() & part.tensors:
            raise RefoldError(f"{folder.name}: {listed(sorted(twice))} is stored twice.")
        tensors |= part.tensors
        parts.append(tuple(part.tensors))
        first = first if number else part
    if (stated := scalar(first.metadata, TENSOR_COUNT, len(tensors))) != len(tensors):
        raise RefoldError(
            f"{folder.name}/{name}: its parts hold {len(tensors)} tensors and should hold "
            f"{stated!s:.20}. They may come from different models."
        )
    own = (PART_NUMBER, PART_COUNT, TENSOR_COUNT)
    metadata = {key: value for key, value in first.metadata.items() if key not in own}
    return replace(
        first, metadata=metadata, tensors=tensors, padded=part.padded, parts=tuple(parts)
    )


def read_file(blob: Blob) -> Gguf:
    cursor = Cursor(blob)
    version = _version(cursor)
    tensor_count, key_count = cursor.unpack("<QQ")
    if tensor_count > limits.TENSORS or key_count > _MOST_KEYS:
        raise cursor.damaged(f"it claims {tensor_count:,} tensors and {key_count:,} keys")
    metadata: Metadata = {}
    for _ in range(key_count):
        if (key := cursor.name()) in metadata:
            raise cursor.damaged(f"it has the key {key:.200} twice")
        metadata[key] = cursor.value()
    entries = {}
    for _ in range(tensor_count):
        if (name := cursor.name()) in entries:
            raise cursor.damaged(f"it has the tensor {name:.200} twice")
        entries[name] = _entry(cursor, name)
    alignment = alignment_of(metadata, blob.name)
    start = align_offset(cursor.position, alignment)
    tensors, places = {}, []
    for name, (shape, type_id, offset) in entries.items():
        tensors[name], size = _tensor(blob, name, shape, type_id, start + offset)
        places += [(offset, size, name)] if size else []
    for (offset, size, name), (following, _, other) in pairwise(sorted(places)):
        if offset + size > following:
            raise cursor.damaged(f"the bytes of {name:.200} and {other:.200} overlap")
    return Gguf(metadata, tensors, version, blob.size % alignment == 0)


def _version(cursor: Cursor) -> int:
    blob = cursor.blob
    if blob.head(4) != MAGIC:
        refuse_impostor(blob)
        raise RefoldError(f"{blob.name}: not a GGUF file, or a damaged one.")
    version: int = cursor.unpack("<4xI")[0]
    if version in (2 << 24, 3 << 24):
        raise RefoldError(
            f"{blob.name}: a big-endian GGUF. Make it little-endian with gguf-convert-endian."
        )
    if version not in (2, 3):
        raise RefoldError(f"{blob.name}: GGUF version {version}. refold reads versions 2 and 3.")
    return version


def _entry(cursor: Cursor, name: str) -> tuple[Shape, int, int]:
    """Return a tensor's shape, type and offset."""
    (axes,) = cursor.unpack("<I")
    if axes > limits.DIMENSIONS:
        raise cursor.damaged(f"{name:.200} claims {axes:,} axes")
    *sizes, type_id, offset = cursor.unpack(f"<{axes}QIQ")
    return checked_shape(sizes[::-1], f"{cursor.blob.name}: {name:.200}"), type_id, offset


def _tensor(blob: Blob, name: str, shape: Shape, type_id: int, offset: int) -> tuple[Tensor, int]:
    """Return the tensor, and its size in bytes."""
    where = f"{blob.name}: {name:.200}"
    try:
        codec = ggml.codec_of(type_id)
    except RefoldError as error:
        raise RefoldError(f"{where}: {error}") from error
    values, width = ggml.block_size(codec)
    blocks, rest = divmod(shape[-1] if shape else 1, values)
    if rest or not (shape or isinstance(codec, Scalar)):  # a block may be one value
        raise RefoldError(f"{where} is damaged. Its rows are not whole {codec.name} blocks.")
    stored = (math.prod(shape[:-1]), blocks * width)
    data = blob.part(offset, math.prod(stored))
    if isinstance(codec, Scalar):
        return Stored(data, shape, codec), data.size
    return ggml.from_blocks(Stored(data, stored, U8), shape, codec), data.size
