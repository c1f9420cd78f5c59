"""A distributed checkpoint as one process would save it: chunks, end to end in a few files."""

import posixpath
from collections.abc import Mapping
from typing import Any, NamedTuple

from refold.containers.distcp import DATA_SUFFIX, METADATA
from refold.containers.output import OutputFile, nested, plain_file
from refold.containers.torch_writer import pickled, write_torch
from refold.containers.unpickler import Instance, Symbol
from refold.tensors import ops
from refold.tensors.codec import Scalar, common_codec
from refold.tensors.computed import Cast
from refold.tensors.tensor import Shape, Tensor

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


class _DataFiles:
    def __init__(self, file_size: int) -> None:
        self.file_size = file_size
        self.files: list[list[tuple[int, OutputFile]]] = []
        self.ends: list[int] = []

    def add(self, value: Any) -> Instance:
        """Save a chunk, and return the record of where it lies."""
        saved = write_torch("", value)
        if not self.files or self.ends[-1] + saved.size > self.file_size:
            self.files.append([])
            self.ends.append(0)
        start = self.ends[-1]
        self.files[-1].append((start, saved))
        self.ends[-1] += saved.size
        file = _file_name(len(self.files) - 1)
        place = {"relative_path": file, "offset": start, "length": saved.size}
        return _restored("filesystem._StorageInfo", place)


def write_distributed(folder: str, values: Mapping[str, Any], file_size: int) -> list[OutputFile]:
    """Return the files that hold these tensors, stacks and other values that torch can save.

    A file takes chunks up to `file_size`, and at least one.
    """
    data, entries = _DataFiles(file_size), {}
    places: dict[Instance, Instance] = {}
    written: dict[int, Instance] = {}  # a plain value that has many names is written once
    for name, value in values.items():
        if isinstance(value, Tensor | Stack):
            stack = Stack((), {(): value}) if isinstance(value, Tensor) else value
            entries[name], chunks = _cut_into_chunks(name, stack)
            places |= {_index(name, _size(start)): data.add(t) for start, t in chunks.items()}
        else:
            if id(value) not in written:
                written[id(value)] = data.add(value)
            entries[name] = _restored("metadata.BytesStorageMetadata", {})
            places[_index(name, None)] = written[id(value)]
    metadata = {"state_dict_metadata": entries, "planner_data": None, "storage_data": places}
    files = (
        nested(posixpath.join(folder, _file_name(number)), data.ends[number], held)
        for number, held in enumerate(data.files)
    )
    listing = pickled(_restored("metadata.Metadata", metadata))
    return [*files, plain_file(posixpath.join(folder, METADATA), listing)]


def _cut_into_chunks(name: str, stack: Stack) -> tuple[Instance, dict[Shape, Tensor]]:
    """Return a tensor's entry in the metadata, and its chunks by where they start."""
    first = next(iter(stack.parts.values()))
    shape = (1,) * len(stack.counts) + first.shape
    codec = common_codec(part.codec for part in stack.parts.values())  # a tensor has one type
    assert isinstance(codec, Scalar)
    chunks = {
        index + (0,) * len(first.shape): ops.reshape(
            part if part.codec == codec else Cast(part, codec, name), shape
        )
        for index, part in stack.parts.items()
    }
    dtype = Symbol(f"torch.{codec.value_type.name}")
    entry = {
        "properties": _restored("metadata.TensorProperties", (dtype, *_PLAIN_TENSOR)),
        "size": _size(stack.counts + first.shape),
        "chunks": [
            _restored(
                "metadata.ChunkStorageMetadata", {"offsets": _size(at), "sizes": _size(shape)}
            )
            for at in chunks
        ],
    }
    return _restored("metadata.TensorStorageMetadata", entry), chunks


def _file_name(number: int) -> str:
    return f"__0_{number}{DATA_SUFFIX}"


def _index(name: str, start: Instance | None) -> Instance:
    return _restored("metadata.MetadataIndex", {"fqn": name, "offset": start, "index": None})


def _size(shape: Shape) -> Instance:
    return Instance("torch.Size", (shape,))


def _restored(name: str, state: Any) -> Instance:
    return Instance(f"{_PACKAGE}.{name}", (), state)
