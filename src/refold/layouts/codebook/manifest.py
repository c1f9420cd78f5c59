"""`codebook.json`: the folder's version, and each tensor's type, shape and file."""

from collections.abc import Sequence
from dataclasses import dataclass

from refold.basics.errors import RefoldError
from refold.containers.documents import Document, read_json
from refold.containers.shapes import checked_shape
from refold.containers.versions import require_version
from refold.storage.blob import Blob
from refold.tensors.codec import Codec
from refold.tensors.codecs.ggml.types import BY_NAME, block_size
from refold.tensors.codecs.ternary import TQ_TYPES, Ternary, ternary
from refold.tensors.tensor import Shape

FORMAT = "refold-codebook"
VERSION = 1


@dataclass(frozen=True)
class Record:
    name: str
    codec: Codec
    shape: Shape
    file: str  # which holds all of its arrays


@dataclass(frozen=True)
class Manifest:
    records: Sequence[Record]  # in the order of the GGUF
    gguf_version: int
    gguf_padded: bool

    def document(self) -> Document:
        return {
            "format": FORMAT,
            "version": VERSION,
            "gguf": {"version": self.gguf_version, "padded": self.gguf_padded},
            "tensors": {record.name: _entry(record) for record in self.records},
        }


def read_manifest(blob: Blob) -> Manifest:
    """Keys that it does not know are ignored: whatever changes a meaning raises the version."""
    document = read_json(blob)
    if document.get("format") != FORMAT:
        raise RefoldError(f"{blob.name}: not a codebook manifest. Its `format` should be {FORMAT}.")
    require_version(document, VERSION, blob.name, "a codebook manifest")
    match document:
        case {"gguf": {"version": int(2 | 3 as version), "padded": bool(padded)}} if isinstance(
            tensors := document.get("tensors"), dict
        ):
            records = [_record(name, entry, blob.name) for name, entry in tensors.items()]
            return Manifest(records, version, padded)
    raise RefoldError(f"{blob.name}: damaged. It needs `gguf` and `tensors`, as they were written.")


def _entry(record: Record) -> Document:
    codec, place = record.codec, {"shape": record.shape, "file": record.file}
    if isinstance(codec, Ternary):
        return {"type": codec.container.name, "group_size": codec.group_size, **place}
    return {"type": codec.name, **place}


def _record(name: str, entry: object, manifest: str) -> Record:
    where = f"{manifest}: {name:.200}"
    match entry:
        case {"type": str(type_name), "shape": sizes, "file": str(file), **rest}:
            shape = checked_shape(sizes, where)
            codec = _codec(type_name, rest.get("group_size"), where)
            block = codec.group_size if isinstance(codec, Ternary) else block_size(codec)[0]
            if codec.quantized and (not shape or shape[-1] % block):
                raise RefoldError(f"{where}: its rows are not whole blocks of {codec.name}.")
            return Record(name, codec, shape, file)
    raise RefoldError(f"{where} is damaged. Its entry lacks a type, a shape or a file.")


def _codec(name: str, group_size: object, where: str) -> Codec:
    if name not in BY_NAME:
        raise RefoldError(
            f"{where} has the type {name:.40}, which this refold does not know. "
            "A newer one may have written it."
        )
    if group_size is None:
        return BY_NAME[name]
    if BY_NAME[name] not in TQ_TYPES or type(group_size) is not int or group_size < 1:
        raise RefoldError(f"{where}: a group_size is a count of values, for TQ1_0 or TQ2_0 only.")
    return ternary(BY_NAME[name], group_size)
