"""Writing GGUF. Every offset is known from the header, so tensors are filled in any order."""

import struct

from refold.basics.errors import RefoldError
from refold.containers.gguf.file import (
    MAGIC,
    Gguf,
    align_offset,
    alignment_of,
)
from refold.containers.gguf.values import encode_string
from refold.containers.output import OutputFile, Segment, raw
from refold.tensors.codec import Scalar
from refold.tensors.codecs import ggml
from refold.tensors.tensor import Tensor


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
        segment = Segment(align_offset(end, alignment), _bytes_of(tensor))
        numbers = (axes, *tensor.shape[::-1], type_id, segment.offset)
        pieces += [encode_string(key), struct.pack(f"<I{axes}QIQ", *numbers)]
        placed.append(segment)
        end = segment.offset + segment.size
    header = b"".join(pieces)
    start = align_offset(len(header), alignment)
    size = start + end if placed else len(header)
    segments = [raw(0, header), *(Segment(start + s.offset, s.tensor) for s in placed)]
    return OutputFile(name, align_offset(size, alignment) if gguf.padded else size, segments)


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor if isinstance(tensor.codec, Scalar) else ggml.to_blocks(tensor)
