"""A distributed checkpoint as one process would save it, with a file for each tensor."""

from collections.abc import Mapping
from typing import Any

from refold.containers.distcp import DATA_SUFFIX, METADATA
from refold.containers.output import OutputFile, plain_file
from refold.containers.torch_writer import pickled, write_torch
from refold.containers.unpickler import Instance, Symbol
from refold.lazy.tensor import Shape, Tensor

_PACKAGE = "torch.distributed.checkpoint"
# Its layout, requires_grad, memory format and pin_memory.
_PLAIN_TENSOR = (
    Instance("torch.serialization._get_layout", ("torch.strided",)),
    False,
    Instance(f"{_PACKAGE}.metadata._MEM_FORMAT_ENCODING", (0,)),
    False,
)


def write_distributed(folder: str, values: Mapping[str, Any]) -> list[OutputFile]:
    """A value is a tensor, which becomes a single chunk, or anything else that torch can save."""
    files: dict[int, OutputFile] = {}  # a value that has many names is written once
    entries, places = {}, {}
    for name, value in values.items():
        if id(value) not in files:
            files[id(value)] = write_torch(f"{folder}/__0_{len(files)}{DATA_SUFFIX}", value)
        file = files[id(value)]
        start = None
        if isinstance(value, Tensor):
            start, size = _size((0,) * len(value.shape)), _size(value.shape)
            dtype = Symbol(f"torch.{value.codec.value_type.name}")
            properties = _restored("metadata.TensorProperties", (dtype, *_PLAIN_TENSOR))
            chunk = _restored("metadata.ChunkStorageMetadata", {"offsets": start, "sizes": size})
            entry = {"properties": properties, "size": size, "chunks": [chunk]}
            entries[name] = _restored("metadata.TensorStorageMetadata", entry)
        else:
            entries[name] = _restored("metadata.BytesStorageMetadata", {})
        index = _restored("metadata.MetadataIndex", {"fqn": name, "offset": start, "index": None})
        place = {"relative_path": file.name.rpartition("/")[2], "offset": 0, "length": file.size}
        places[index] = _restored("filesystem._StorageInfo", place)
    metadata = {"state_dict_metadata": entries, "planner_data": None, "storage_data": places}
    listing = pickled(_restored("metadata.Metadata", metadata))
    return [*files.values(), plain_file(f"{folder}/{METADATA}", listing)]


def _size(shape: Shape) -> Instance:
    return Instance("torch.Size", (shape,))


def _restored(name: str, state: Any) -> Instance:
    return Instance(f"{_PACKAGE}.{name}", (), state)
