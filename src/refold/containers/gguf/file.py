"""What a GGUF holds, apart from where it lies."""

import re
from dataclasses import dataclass

from refold.basics.errors import RefoldError
from refold.containers.gguf.values import Kind, Metadata
from refold.tensors.tensor import Tensor

MAGIC = b"GGUF"
SUFFIX = ".gguf"
MMPROJ = "mmproj-"  # before the name of a model's file, that of its other towers
ALIGNMENT = "general.alignment"
PART_NUMBER, PART_COUNT, TENSOR_COUNT = "split.no", "split.count", "split.tensors.count"
PART_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")


@dataclass(frozen=True)
class Gguf:
    """Keys and tensors are in the file's order. Shapes are row-major: the file's, reversed."""

    metadata: Metadata
    tensors: dict[str, Tensor]
    version: int = 3
    padded: bool = True  # whether the file ends on a multiple of the alignment; writers differ
    parts: tuple[tuple[str, ...], ...] = ()  # the names of the tensors in each, if it was split


def part_name(stem: str, number: int, count: int) -> str:
    """Return the name of a part of a split set. `number` counts from zero."""
    return f"{stem}-{number + 1:05d}-of-{count:05d}{SUFFIX}"


def alignment_of(metadata: Metadata, where: str) -> int:
    value = metadata.get(ALIGNMENT)
    if value is None:
        return 32
    if value.kind != Kind.U32 or value.plain.bit_count() != 1 or value.plain > 2**24:
        raise RefoldError(f"{where}: {ALIGNMENT} should be a power of two, up to {2**24:,}.")
    return int(value.plain)


def align_offset(offset: int, alignment: int) -> int:
    return offset + -offset % alignment
