"""TVM's tensor cache: shards of bare tensor bytes, and a JSON index with their checksums."""

import hashlib
import json
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

from refold.basics.errors import RefoldError
from refold.basics.threads import default_threads, ordered_map
from refold.containers.documents import Document, read_json, refuse_impostor
from refold.containers.output import OutputFile, Segment, raw
from refold.containers.shapes import checked_shape
from refold.storage.blob import Blob
from refold.storage.folder import Folder
from refold.tensors.codec import BF16, F32, SCALARS
from refold.tensors.leaves import Stored, stored_bytes
from refold.tensors.tensor import Tensor

INDEXES = ("tensor-cache.json", "ndarray-cache.json")  # runtimes before late 2025 open the second
SHARD = "params_shard_{}.bin"

_SHARD_SIZE = 32 * 2**20
_TYPES = {codec.dtype.name: codec for codec in SCALARS.values()}
_RAW, _HALVED = "raw", "f32-to-bf16"  # the second means something only for float32
_BLANK_SUM = "0" * 32
_HASHED_AT_ONCE = 2**20


def read_cache(folder: Folder, index_name: str) -> dict[str, Tensor]:
    where = f"{folder.name}/{index_name}"
    shards = read_json(folder.open(index_name)).get("records")
    if not isinstance(shards, list):
        raise RefoldError(f"{where}: damaged. It has no list of shards.")
    tensors: dict[str, Stored] = {}
    for shard in shards:
        match shard:
            case {"dataPath": str(path), "nbytes": int(size), "records": list(records)}:
                blob = folder.open(path)
            case _:
                raise RefoldError(f"{where}: damaged. A shard lacks its path, size or records.")
        if blob.size != size:
            refuse_impostor(blob)
            raise RefoldError(
                f"{blob.name}: truncated or damaged. It has {blob.size:,} bytes, and {index_name} "
                f"says {size:,}. Download or copy it again."
            )
        for name, tensor in (_record(blob, record, where) for record in records):
            if tensors.setdefault(name, tensor) is not tensor:
                raise RefoldError(f"{where}: damaged. It lists {name:.200} twice.")
    placed = sorted((t.blob.name, t.blob.start, t.blob.size, n) for n, t in tensors.items())
    for (file, start, size, name), (next_file, next_start, _, other) in pairwise(placed):
        if file == next_file and start + size > next_start:
            raise RefoldError(f"{where}: damaged. The bytes of {name} and {other} overlap.")
    return dict(tensors)


def _record(shard: Blob, record: object, index: str) -> tuple[str, Stored]:
    match record:
        case {
            "name": str(name),
            "shape": sizes,
            "dtype": str(dtype),
            "format": str(encoding),
            "nbytes": int(size),
            "byteOffset": int(offset),
        }:
            where = f"{index}: {name:.200}"
            if dtype not in _TYPES or encoding not in (_RAW, _HALVED):
                raise RefoldError(
                    f"{where} is {dtype:.40} in the format {encoding:.40}, "
                    "which refold cannot read."
                )
            codec = BF16 if (_TYPES[dtype], encoding) == (F32, _HALVED) else _TYPES[dtype]
            shape = checked_shape(sizes, where)
            if size != stored_bytes(shape, codec):
                raise RefoldError(f"{where} is damaged. {size} bytes do not fit {dtype} {sizes}.")
            return name, Stored(shard.part(offset, size), shape, codec)
    raise RefoldError(f"{index}: damaged. A record lacks its name, type, shape or place.")


def altered_shards(folder: Folder, index_name: str, threads: int) -> list[str]:
    """Return the shards that differ from their checksum, in an index that `read_cache` took."""
    shards = [s for s in read_json(folder.open(index_name))["records"] if s.get("md5sum")]
    sums = ordered_map(_md5, [folder.open(shard["dataPath"]) for shard in shards], threads)
    return [s["dataPath"] for s, found in zip(shards, sums, strict=True) if found != s["md5sum"]]


def write_cache(
    tensors: Mapping[str, Tensor], metadata: Document, limit: int | None
) -> list[OutputFile]:
    """Return the shards, and the index under both of its names."""
    shards, listing = [], []
    for number, names in enumerate(_shards(tensors, limit or _SHARD_SIZE)):
        segments, records, end = [], [], 0
        for name in names:
            segment = Segment(end, tensors[name])
            segments.append(segment)
            records.append(
                {
                    "name": name,
                    "shape": segment.tensor.shape,
                    "dtype": segment.tensor.codec.value_type.name,
                    "format": _RAW,
                    "nbytes": segment.size,
                    "byteOffset": end,
                }
            )
            end += segment.size
        shards.append(OutputFile(SHARD.format(number), end, segments))
        listing.append(
            {
                "dataPath": SHARD.format(number),
                "format": "raw-shard",
                "nbytes": end,
                "records": records,
                "md5sum": _BLANK_SUM,
            }
        )
    text = json.dumps({"metadata": metadata, "records": listing}, indent=4).encode()
    places = [found.start(1) for found in re.finditer(rb'"md5sum": "(0+)"', text)]
    patch = _Checksums(places)
    return shards + [OutputFile(name, len(text), [raw(0, text)], patch) for name in INDEXES]


def _shards(tensors: Mapping[str, Tensor], limit: int) -> Iterator[list[str]]:
    """Yield the names in each shard.

    As in TVM, a large tensor that does not fit goes ahead alone.
    """
    pending: list[str] = []
    filled = 0
    for name, tensor in tensors.items():
        size = stored_bytes(tensor.shape, tensor.codec)
        if filled + size < limit:
            pending.append(name)
            filled += size
        elif 2 * size >= limit:
            yield [name]
        else:
            yield pending
            pending, filled = [name], size
    if pending:
        yield pending


class _Checksums:
    """The patch of both indexes. MD5 cannot be joined from tiles, so it reads the shards again."""

    def __init__(self, places: Sequence[int]) -> None:
        self._places, self._lock = places, threading.Lock()
        self._sums: list[bytes] = []

    def __call__(self, folder: Folder, _: Sequence[int]) -> list[tuple[int, bytes]]:
        with self._lock:  # the two indexes may be patched at the same time
            if not self._sums:
                shards = (folder.open(SHARD.format(number)) for number in range(len(self._places)))
                self._sums = [
                    text.encode() for text in ordered_map(_md5, shards, default_threads())
                ]
        return list(zip(self._places, self._sums, strict=True))

    def __reduce__(self) -> tuple[type, tuple[Sequence[int]]]:
        return type(self), (self._places,)  # a plan travels to Ray's workers, and a lock cannot


def _md5(shard: Blob) -> str:
    digest, buffer = hashlib.md5(usedforsecurity=False), memoryview(bytearray(_HASHED_AT_ONCE))
    for start in range(0, shard.size, len(buffer)):
        piece = buffer[: shard.size - start]
        shard.read_into(start, piece)
        digest.update(piece)
    return digest.hexdigest()
