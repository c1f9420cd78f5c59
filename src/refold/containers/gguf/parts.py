"""Dividing a GGUF's tensors among the numbered parts of a split set."""

from collections.abc import Sequence

from refold.basics.errors import RefoldError
from refold.containers.gguf.file import (
    ALIGNMENT,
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
from refold.containers.gguf.values import Kind, Metadata, Value
from refold.containers.gguf.writer import write_file
from refold.containers.output import OutputFile

_MOST_PARTS = 2**16 - 1


def write_gguf(name: str, gguf: Gguf, max_size: int | None = None) -> list[OutputFile]:
    """Return one file, or numbered parts of at most `max_size` bytes, headers included.

    A name that is a part's keeps the parts of a split source.
    """
    named = PART_NAME.fullmatch(name)
    parts = [list(gguf.tensors)]
    if max_size is not None:
        parts = _divide_by_size(name, gguf, max_size)
    elif named and gguf.parts:
        parts = _divide_as_source(gguf)
    if named and int(named[3]) != len(parts):
        raise RefoldError(
            f"{name}: is named as one of {int(named[3])} parts, and the result has {len(parts)}. "
            f"Give DST as {named[1]}{SUFFIX}, and refold numbers any parts."
        )
    if len(parts) == 1:
        return [write_file(name, gguf)]
    if len(parts) > _MOST_PARTS:
        raise RefoldError(f"A GGUF has at most {_MOST_PARTS:,} parts. Raise --max-shard-size.")
    stem = named[1] if named else name[: -len(SUFFIX)] if name.lower().endswith(SUFFIX) else name
    return [
        write_file(part_name(stem, number, len(parts)), _take_part(gguf, keys, number, len(parts)))
        for number, keys in enumerate(parts)
    ]


def _take_part(gguf: Gguf, keys: Sequence[str], number: int, count: int) -> Gguf:
    shared: Metadata = {key: value for key, value in gguf.metadata.items() if key == ALIGNMENT}
    metadata = (shared if number else gguf.metadata) | {
        PART_NUMBER: Value.of(Kind.U16, number),
        PART_COUNT: Value.of(Kind.U16, count),
        TENSOR_COUNT: Value.of(Kind.I32, len(gguf.tensors)),
    }
    return Gguf(metadata, {key: gguf.tensors[key] for key in keys}, gguf.version, gguf.padded)


def _divide_by_size(name: str, gguf: Gguf, limit: int) -> list[list[str]]:
    """Fill the parts in order. A tensor that exceeds the limit gets a part of its own."""
    whole = write_file(name, gguf)
    if whole.size <= limit:
        return [list(gguf.tensors)]
    alignment = alignment_of(gguf.metadata, name)
    first, later = (write_file(name, _take_part(gguf, (), n, 2)).segments[0].size for n in (0, 1))
    parts: list[list[str]] = [[]]
    header, data = first, 0
    for (key, tensor), segment in zip(gguf.tensors.items(), whole.segments[1:], strict=True):
        entry = 24 + len(key.encode(errors="surrogateescape")) + 8 * len(tensor.shape)
        size = align_offset(segment.size, alignment)
        if align_offset(header + entry, alignment) + data + size > limit:
            parts.append([])  # the first may hold the keys alone, as llama-gguf-split allows
            header, data = later, 0
        parts[-1].append(key)
        header, data = header + entry, data + size
    return parts


def _divide_as_source(gguf: Gguf) -> list[list[str]]:
    """Keep each tensor in its part. A new one follows the tensor before it."""
    numbers = {key: number for number, keys in enumerate(gguf.parts) for key in keys}
    parts: list[list[str]] = [[] for _ in gguf.parts]
    number = 0
    for key in gguf.tensors:
        parts[number := numbers.get(key, number)].append(key)
    return parts
