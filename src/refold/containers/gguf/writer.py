"""Writing GGUF. Every offset is known from the header, so tensors are filled in any order."""

import struct
from dataclasses import replace

from refold.basics.errors import RefoldError
from refold.containers.gguf.file import (
    ALIGNMENT,
    MAGIC,
    PART_COUNT,
    PART_NUMBER,
    SUFFIX,
    TENSOR_COUNT,
    Gguf,
    aligned,
    alignment_of,
    part_name,
)
from refold.containers.gguf.values import Kind, Value, encode_string
from refold.containers.output import OutputFile, Segment, raw
from refold.containers.shards import split_into_shards
from refold.tensors.codec import Scalar
from refold.tensors.codecs import ggml
from refold.tensors.tensor import Tensor

_MOST_PARTS = 2**16 - 1


def write_gguf(name: str, gguf: Gguf, max_size: int | None = None) -> list[OutputFile]:
    """One file, or numbered parts of at most `max_size` bytes of tensors each."""
    if max_size is None:
        return [write_file(name, gguf)]
    shards = split_into_shards({key: _bytes_of(t) for key, t in gguf.tensors.items()}, max_size)
    if len(shards) == 1:
        return [write_file(name, gguf)]
    if len(shards) > _MOST_PARTS:
        raise RefoldError(f"A GGUF has at most {_MOST_PARTS:,} parts. Raise --max-shard-size.")
    stem = name[: -len(SUFFIX)] if name.lower().endswith(SUFFIX) else name
    shared = {key: value for key, value in gguf.metadata.items() if key == ALIGNMENT}
    files = []
    for number, shard in enumerate(shards):
        metadata = (shared if number else gguf.metadata) | {
            PART_NUMBER: Value.of(Kind.U16, number),
            PART_COUNT: Value.of(Kind.U16, len(shards)),
            TENSOR_COUNT: Value.of(Kind.I32, len(gguf.tensors)),
        }
        part = replace(gguf, metadata=metadata, tensors={key: gguf.tensors[key] for key in shard})
        files.append(write_file(part_name(stem, number, len(shards)), part))
    return files


def write_file(name: str, gguf: Gguf) -> OutputFile:
    alignment = alignment_of(gguf.metadata, name)
    pieces = [MAGIC, struct.pack("<IQQ", gguf.version, len(gguf.tensors), len(gguf.metadata))]
    for key, value in gguf.metadata.items():
        pieces += [encode_string(key), struct.pack("<I", value.kind), value.encoded]
    placed, end = [], 0
    for key, tensor in gguf.tensors.items():
        type_id, axes = ggml.type_id(tensor.codec), len(tensor.shape)
        if type_id is None:
            raise RefoldError(f"{key}: a GGUF cannot store {tensor.codec.name}.")
        segment = Segment(aligned(end, alignment), _bytes_of(tensor))
        numbers = (axes, *tensor.shape[::-1], type_id, segment.offset)
        pieces += [encode_string(key), struct.pack(f"<I{axes}QIQ", *numbers)]
        placed.append(segment)
        end = segment.offset + segment.size
    header = b"".join(pieces)
    start = aligned(len(header), alignment)
    size = start + end if placed else len(header)
    segments = [raw(0, header), *(Segment(start + s.offset, s.tensor) for s in placed)]
    return OutputFile(name, aligned(size, alignment) if gguf.padded else size, segments)


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor if isinstance(tensor.codec, Scalar) else ggml.to_blocks(tensor)
