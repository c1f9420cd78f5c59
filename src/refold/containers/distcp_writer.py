"""A distributed checkpoint as one process would save it: chunks, end to end in a few files."""

import posixpath
import zlib
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import accumulate, islice
from typing import Any, NamedTuple, overload

from refold.containers.distcp import DATA_SUFFIX, METADATA
from refold.containers.output import OutputFile, Segment, raw
from refold.containers.torch_writer import Items, pickle_in_pieces, write_torch
from refold.containers.unpickler import Instance, Symbol
from refold.storage.blob import Blob, File
from refold.storage.folder import Folder
from refold.tensors import ops
from refold.tensors.codec import Scalar, common_codec
from refold.tensors.computed import Cast
from refold.tensors.leaves import Zeros
from refold.tensors.tensor import Shape, Tensor

_RECORDS_AT_ONCE = 2000  # of the metadata, in one compressed block
_PACKAGE = "torch.distributed.checkpoint"
# Its layout, requires_grad, memory format and pin_memory.
_PLAIN_TENSOR = (
    Instance("torch.serialization._get_layout", ("torch.strided",)),
    False,
    Instance(f"{_PACKAGE}.metadata._MEM_FORMAT_ENCODING", (0,)),
    False,
)


class Stack(NamedTuple):
    """Equal tensors along leading axes. Each is a chunk, since a loader reads chunks whole."""

    counts: Shape
    parts: Mapping[Shape, Tensor]  # by index

    def whole(self, index: Shape = ()) -> Tensor:
        if len(index) == len(self.counts):
            return self.parts[index]
        return ops.stack([self.whole((*index, n)) for n in range(self.counts[len(index)])])


class _DataFile(Sequence[Segment]):
    """The segments of archives that lie end to end.

    A large mixture has 50,000 chunks of a few shapes. So chunks of one shape share an archive,
    in which zeros stand for the values, and a segment is made only when it is asked for.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.archives: list[OutputFile] = []
        self.values: list[Tensor | None] = []
        self.starts, self.firsts = array("q", [0]), array("q", [0])  # in bytes, and in segments

    @property
    def size(self) -> int:
        return self.starts[-1]

    def append(self, archive: OutputFile, values: Tensor | None) -> None:
        self.archives.append(archive)
        self.values.append(values)
        self.starts.append(self.size + archive.size)
        self.firsts.append(len(self) + len(archive.segments))

    def __len__(self) -> int:
        return self.firsts[-1]

    @overload
    def __getitem__(self, index: int) -> Segment: ...
    @overload
    def __getitem__(self, index: slice) -> list[Segment]: ...
    def __getitem__(self, index: int | slice) -> Segment | list[Segment]:
        number = range(len(self))[index]
        if isinstance(number, range):
            return [self[each] for each in number]
        nth = bisect_right(self.firsts, number) - 1
        segment = self.archives[nth].segments[number - self.firsts[nth]]
        values = self.values[nth] if isinstance(segment.tensor, Zeros) else None
        return Segment(self.starts[nth] + segment.offset, values or segment.tensor, segment.crc)

    def patch(self, folder: Folder, crcs: Sequence[int]) -> Iterator[tuple[int, bytes]]:
        for nth, archive in enumerate(self.archives):
            own = crcs[self.firsts[nth] : self.firsts[nth + 1]]
            for offset, data in archive.patch(folder, own) if archive.patch else ():
                yield self.starts[nth] + offset, data


class _Compressed(File):
    """Bytes that are held compressed, as the metadata of those chunks is 50 MB of repetition."""

    def __init__(self, data: bytes) -> None:
        self.name, self.size, self.data = METADATA, len(data), zlib.compress(data, 1)

    def read_into(self, offset: int, out: memoryview) -> None:
        out[:] = zlib.decompress(self.data)[offset : offset + len(out)]


def write_distributed(folder: str, values: Mapping[str, Any], file_size: int) -> list[OutputFile]:
    """Return the files that hold these tensors, stacks and other values that torch can save.

    A file takes chunks up to `file_size`, and at least one.
    """
    data: list[_DataFile] = []
    metadata = {
        "state_dict_metadata": Items((name, _describe(value)) for name, value in values.items()),
        "planner_data": None,
        "storage_data": Items(_place_chunks(values, data, file_size)),
    }
    pieces = pickle_in_pieces(_make_instance("metadata.Metadata", Items(metadata.items())))
    listing = _compress(posixpath.join(folder, METADATA), pieces)  # which fills `data`
    files = (OutputFile(posixpath.join(folder, one.name), one.size, one, one.patch) for one in data)
    return [*files, listing]


def _compress(name: str, pieces: Iterator[bytes]) -> OutputFile:
    blocks = iter(lambda: b"".join(islice(pieces, _RECORDS_AT_ONCE)), b"")
    blobs = [Blob.of(_Compressed(block)) for block in blocks]
    *starts, size = accumulate((blob.size for blob in blobs), initial=0)
    return OutputFile(name, size, list(map(raw, starts, blobs)))


def _place_chunks(
    values: Mapping[str, Any], files: list[_DataFile], file_size: int
) -> Iterator[tuple[Instance, Instance]]:
    """Add each value's chunks to `files`, and yield the index of each and where it lies."""

    def place(archive: OutputFile, values: Tensor | None = None) -> Instance:
        if not files or files[-1].size + archive.size > file_size:
            files.append(_DataFile(_file_name(len(files))))
        start = files[-1].size
        files[-1].append(archive, values)
        record = {"relative_path": files[-1].name, "offset": start, "length": archive.size}
        return _make_instance("filesystem._StorageInfo", record)

    archive_of = cache(lambda shape, codec: write_torch("", Zeros(shape, codec)))
    placed: dict[int, Instance] = {}  # a plain value that has many names is written once
    for name, value in values.items():
        if stack := _as_stack(value):
            shape, codec = _form_of_chunks(stack)
            for start, part in zip(_starts(stack), stack.parts.values(), strict=True):
                typed = part if part.codec == codec else Cast(part, codec, name)
                yield _index(name, _size(start)), place(archive_of(shape, codec), typed)
        else:
            if id(value) not in placed:
                placed[id(value)] = place(write_torch("", value))
            yield _index(name, None), placed[id(value)]


def _describe(value: Any) -> Instance:
    """Return a value's entry in the metadata."""
    stack = _as_stack(value)
    if stack is None:
        return _make_instance("metadata.BytesStorageMetadata", {})
    shape, codec = _form_of_chunks(stack)
    dtype = Symbol(f"torch.{codec.value_type.name}")
    entry = {
        "properties": _make_instance("metadata.TensorProperties", (dtype, *_PLAIN_TENSOR)),
        "size": _size(stack.counts + shape[len(stack.counts) :]),
        "chunks": [
            _make_instance(
                "metadata.ChunkStorageMetadata", {"offsets": _size(at), "sizes": _size(shape)}
            )
            for at in _starts(stack)
        ],
    }
    return _make_instance("metadata.TensorStorageMetadata", entry)


def _as_stack(value: Any) -> Stack | None:
    if isinstance(value, Tensor):
        return Stack((), {(): value})
    return value if isinstance(value, Stack) else None


def _form_of_chunks(stack: Stack) -> tuple[Shape, Scalar]:
    codec = common_codec(part.codec for part in stack.parts.values())  # a tensor has one type
    assert isinstance(codec, Scalar)
    return (1,) * len(stack.counts) + next(iter(stack.parts.values())).shape, codec


def _starts(stack: Stack) -> Iterable[Shape]:
    return (index + (0,) * len(part.shape) for index, part in stack.parts.items())


def _file_name(number: int) -> str:
    return f"__0_{number}{DATA_SUFFIX}"


def _index(name: str, start: Instance | None) -> Instance:
    return _make_instance("metadata.MetadataIndex", {"fqn": name, "offset": start, "index": None})


def _size(shape: Shape) -> Instance:
    return Instance("torch.Size", (shape,))


def _make_instance(name: str, state: Any) -> Instance:
    return Instance(f"{_PACKAGE}.{name}", (), state)
