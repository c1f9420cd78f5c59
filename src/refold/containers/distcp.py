"""A folder of `torch.distributed.checkpoint`: `.metadata` says where each chunk lies."""

from contextlib import AbstractContextManager
from typing import Any

from refold.basics.errors import RefoldError
from refold.containers.chunked import Chunk, Chunked
from refold.containers.documents import read_whole, refuse_impostor
from refold.containers.shapes import checked_shape, trusting
from refold.containers.torch_reader import read_torch
from refold.containers.torch_types import DTYPES
from refold.containers.unpickler import Instance, unpickle
from refold.storage.blob import Blob
from refold.storage.folder import Folder, Source
from refold.tensors.leaves import Zeros, stored_bytes
from refold.tensors.tensor import Shape, Tensor

METADATA = ".metadata"
DATA_SUFFIX = ".distcp"


def is_distributed(folder: Folder) -> bool:
    """Chunk files count even without `.metadata`, so that its absence can be reported."""
    return any(name.endswith(DATA_SUFFIX) for name in folder.names()) or (
        folder.has(METADATA) and folder.open(METADATA).head(1) == b"\x80"
    )


class DistributedCheckpoint:
    """Only the tensors that are asked for are checked, so the others' files need not exist."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        if not folder.has(METADATA):
            raise RefoldError(
                f"{folder.name}: {METADATA} is missing. It is a hidden file, which `cp *` leaves "
                "behind, and it is written last, so an interrupted save has none."
            )
        blob = folder.open(METADATA)
        refuse_impostor(blob)
        whole = Blob.holding(read_whole(blob), blob.name)
        metadata, _ = unpickle(whole, builders={"torch.Size": tuple}, inert=None)
        with self._trusting():
            entries = metadata.state["state_dict_metadata"]
            self._tensors = {
                _text(name): entry.state
                for name, entry in entries.items()
                if entry.name.endswith("TensorStorageMetadata")
            }
            self._places = {
                (_text(index.state["fqn"]), self._shape(index.state.get("offset") or ())): place
                for index, place in metadata.state["storage_data"].items()
            }
            self._paths = metadata.state.get("planner_data")

    @property
    def names(self) -> list[str]:
        """Of the tensors."""
        return list(self._tensors)

    def path(self, name: str) -> tuple[str, ...]:
        """Return the keys of the nested dicts that held a tensor."""
        path = self._paths.get(name) if isinstance(self._paths, dict) else None
        plain = isinstance(path, tuple) and all(isinstance(key, str) for key in path)
        return path if plain and path else (name,)

    def tensor(self, name: str) -> Tensor:
        with self._trusting():
            entry = self._tensors[name]
            shape, properties = self._shape(entry["size"]), entry["properties"].state
            dtype = (properties["dtype"] if isinstance(properties, dict) else properties[0]).name
            if dtype not in DTYPES:
                raise RefoldError(f"{name}: refold does not read the type {dtype:.60}.")
            if 0 in shape:
                return Zeros(shape, DTYPES[dtype])
            chunks = []
            for listed in entry["chunks"]:
                start, size = (self._shape(listed.state[key]) for key in ("offsets", "sizes"))
                if not len(start) == len(size) == len(shape):
                    raise ValueError("a chunk has other axes than its tensor")
                if 0 not in size:  # a rank's share of a short axis may be empty
                    blob = self._blob(name, start, f"the chunk of {name} at {list(start)}")
                    if blob.size < stored_bytes(size, DTYPES[dtype]):
                        raise ValueError("a chunk is larger than its place")
                    chunks.append(Chunk(start, size, blob))
        if not chunks:
            raise RefoldError(f"{self.folder.name}: every chunk of {name} is missing.")
        return Chunked(shape, DTYPES[dtype], chunks, f"{self.folder.name}: {name}")

    def item(self, name: str) -> Any:
        """Return a saved value that is not a tensor, with its objects inert, or None."""
        if (name, ()) not in self._places:
            return None
        with self._trusting():
            blob = self._blob(name, (), name)
        return read_torch(blob, any_class=True)

    def _blob(self, name: str, start: Shape, what: str) -> Blob:
        entry: Instance | None = self._places.get((name, start))
        if entry is None:
            raise RefoldError(f"{self.folder.name}: {what} is missing from {METADATA}.")
        file = _text(entry.state["relative_path"])
        if entry.state.get("transform_descriptors"):
            raise RefoldError(
                f"{self.folder.name}: {what} is compressed or encrypted by an extension of the "
                "saver. Save the checkpoint without one."
            )
        if not self.folder.has(self.folder.confined(file)):
            raise RefoldError(
                f"{self.folder.name}: {file:.200} is missing. It holds {what}. "
                "Each node may have saved to its own disk: gather all the files in one folder."
            )
        [offset], [length] = (self._shape([entry.state[key]]) for key in ("offset", "length"))
        whole = self.folder.open(file)
        return whole.part(offset, length, f"{whole.name} ({what})")

    def _shape(self, sizes: object) -> Shape:
        return checked_shape(sizes, f"{self.folder.name}/{METADATA}")

    def _trusting(self) -> AbstractContextManager[None]:
        return trusting(
            f"{self.folder.name}/{METADATA}", "the metadata of a distributed checkpoint"
        )


def open_distributed(source: Source) -> DistributedCheckpoint:
    """Read a checkpoint's metadata. Call it through `source.once`, so that layouts share it."""
    return DistributedCheckpoint(source.folder)


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError("not a name")
    return value
