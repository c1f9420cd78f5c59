"""The safetensors format: a length, a JSON header, then the tensors back to back."""

import json
import math
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from refold.basics import limits
from refold.basics.errors import RefoldError
from refold.containers.documents import Document, parse_json, refuse_impostor
from refold.containers.output import OutputFile, Segment, raw
from refold.containers.shapes import checked_shape
from refold.containers.sub_byte import SUB_BYTE, BitPacked, SubByte
from refold.storage.blob import Blob
from refold.tensors.codec import SCALARS
from refold.tensors.leaves import Stored, stored_bytes
from refold.tensors.tensor import Tensor

_TYPES = SCALARS | SUB_BYTE
_METADATA = "__metadata__"


def looks_like_safetensors(blob: Blob) -> bool:
    return blob.head(9)[8:] == b"{"


def safetensors_metadata(blob: Blob) -> Any:
    return _header(blob)[0].get(_METADATA)


def _header(blob: Blob) -> tuple[Document, int]:
    """Return the header, and where the data starts."""
    length = int.from_bytes(blob.head(8), "little")
    if not 0 < length <= limits.HEADER_BYTES:
        refuse_impostor(blob)
        raise RefoldError(
            f"{blob.name}: not a safetensors file, or a damaged one. It claims a header of "
            f"{length:,} bytes, and the limit is {limits.HEADER_BYTES:,}."
        )
    return parse_json(blob.read(8, length), blob), 8 + length


def read_safetensors(blob: Blob) -> dict[str, Tensor]:
    header, data_start = _header(blob)
    header.pop(_METADATA, None)
    tensors = {name: _tensor(blob, data_start, name, entry) for name, entry in header.items()}
    placed = sorted((t.blob.start, t.blob.size, name) for name, t in tensors.items() if t.size)
    for (start, size, name), (following, _, other) in pairwise(placed):
        if start + size > following:
            raise RefoldError(f"{blob.name}: damaged. The bytes of {name} and {other} overlap.")
    return dict(tensors)


def unused_bytes(blob: Blob) -> int:
    """Return how many bytes belong to no tensor. The safetensors library allows none."""
    used = sum(
        stored_bytes(tensor.shape, tensor.codec) for tensor in read_safetensors(blob).values()
    )
    return blob.size - _header(blob)[1] - used


def _as_bytes(name: str, tensor: Tensor) -> Tensor:
    if isinstance(tensor, BitPacked):
        return raw(0, tensor.blob).tensor
    if isinstance(tensor.codec, SubByte):
        raise RefoldError(
            f"{name}: refold copies {tensor.codec.name} whole, and cannot rearrange it."
        )
    return tensor


def _tensor(blob: Blob, data_start: int, name: str, entry: object) -> Stored | BitPacked:
    where = f"{blob.name}: {name}"
    # A mapping pattern is slower, and a mixture has 100,000 entries.
    fields = entry if isinstance(entry, dict) else {}
    match fields.get("dtype"), fields.get("shape"), fields.get("data_offsets"):
        case dtype, sizes, [start, stop] if (
            type(dtype) is str and type(start) is type(stop) is int and sizes is not None
        ):
            if dtype not in _TYPES:
                raise RefoldError(f"{where} has the type {dtype[:40]}, which refold cannot read.")
            shape, codec = checked_shape(sizes, where), _TYPES[dtype]
            if start < 0 or 8 * (stop - start) != math.prod(shape) * codec.value_bits:
                raise RefoldError(
                    f"{where} is damaged. Offsets {start} to {stop} do not fit {dtype} {sizes}."
                )
            data = blob.part(data_start + start, stop - start)
            if isinstance(codec, SubByte):
                return BitPacked(data, shape, codec)
            return Stored(data, shape, codec)
    raise RefoldError(f"{where} is damaged. Its entry lacks a type, a shape or offsets.")


def write_safetensors(
    name: str, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None
) -> OutputFile:
    if _METADATA in tensors:
        raise RefoldError(f"safetensors cannot hold a tensor named {_METADATA}.")
    header: dict[str, object] = {_METADATA: dict(metadata)} if metadata else {}
    placed, end = [], 0
    # Widest types first, so that every tensor is aligned although the format allows no gaps.
    for key, tensor in sorted(tensors.items(), key=lambda item: -item[1].codec.value_type.itemsize):
        assert not tensor.codec.quantized, key
        placed.append((end, _as_bytes(key, tensor)))
        offsets = [end, end := end + stored_bytes(tensor.shape, tensor.codec)]
        header[key] = {"dtype": tensor.codec.name, "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    start = 8 + len(text)
    segments = [raw(0, len(text).to_bytes(8, "little") + text)]
    segments += [Segment(start + offset, tensor) for offset, tensor in placed]
    return OutputFile(name, start + end, segments)
