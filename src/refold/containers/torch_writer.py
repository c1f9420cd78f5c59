"""Files that `torch.load` reads: a pickle that describes the value, and one zip member a tensor."""

import pickle
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from refold.basics.errors import RefoldError
from refold.containers.output import OutputFile
from refold.containers.torch_types import STORAGES, UNTYPED_STORAGE
from refold.containers.unpickler import Instance, Symbol
from refold.containers.zip_writer import write_zip
from refold.tensors.leaves import stored_bytes
from refold.tensors.tensor import Tensor

_STORAGE_NAMES = {codec.name: name for name, codec in STORAGES.items()}


@dataclass(frozen=True)
class Items:
    """A dict that is too large to hold, for `pickle_in_pieces`."""

    pairs: Iterable[tuple[Any, Any]]


def write_torch(name: str, value: Any) -> OutputFile:
    """Return a torch file of nested dicts, lists, tuples, scalars, tensors and inert records."""
    pickler = _Pickler()
    members: dict[str, bytes | Tensor] = {"data.pkl": pickler.whole(value), "byteorder": b"little"}
    members |= {f"data/{key}": tensor for key, tensor in enumerate(pickler.tensors)}
    members["version"] = b"3\n"
    return write_zip(name, {f"archive/{path}": data for path, data in members.items()})


def pickle_in_pieces(value: Any) -> Iterator[bytes]:
    """Yield a bare pickle, of a value that holds no tensors."""
    yield pickle.PROTO + b"\x02"
    yield from _Pickler().stream(value)
    yield pickle.STOP


class _Pickler:
    """Protocol 2, with only the opcodes that `weights_only=True` accepts."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []

    def whole(self, value: Any) -> bytes:
        return pickle.PROTO + b"\x02" + self.dump(value) + pickle.STOP

    def stream(self, value: Any) -> Iterator[bytes]:
        if isinstance(value, Items):
            yield pickle.EMPTY_DICT + pickle.MARK
            for key, item in value.pairs:
                yield self.dump(key)
                yield from self.stream(item)
            yield pickle.SETITEMS
        elif isinstance(value, Instance) and isinstance(value.state, Items):
            yield self.dump(Symbol(value.name)) + self.dump(value.arguments) + pickle.NEWOBJ
            yield from self.stream(value.state)
            yield pickle.BUILD
        else:
            yield self.dump(value)

    def dump(self, value: Any) -> bytes:
        match value:
            case None:
                return pickle.NONE
            case bool():
                return pickle.NEWTRUE if value else pickle.NEWFALSE
            case int():
                data = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
                return pickle.LONG1 + bytes([len(data)]) + data
            case float():
                return pickle.BINFLOAT + struct.pack(">d", value)
            case str():
                data = value.encode(errors="surrogatepass")
                return pickle.BINUNICODE + struct.pack("<I", len(data)) + data
            case tuple():
                return self._dump_marked(value) + pickle.TUPLE
            case list():
                return pickle.EMPTY_LIST + self._dump_marked(value) + pickle.APPENDS
            case dict():
                flat = [item for pair in value.items() for item in pair]
                return pickle.EMPTY_DICT + self._dump_marked(flat) + pickle.SETITEMS
            case Symbol():
                module, _, attribute = value.name.rpartition(".")
                return pickle.GLOBAL + f"{module}\n{attribute}\n".encode()
            case Instance():
                call = self.dump(Symbol(value.name)) + self.dump(value.arguments)
                if value.state is None:
                    return call + pickle.REDUCE
                return call + pickle.NEWOBJ + self.dump(value.state) + pickle.BUILD
            case Tensor():
                return self._tensor(value)
        raise TypeError(f"cannot pickle {type(value).__name__}")

    def _dump_marked(self, items: Any) -> bytes:
        return pickle.MARK + b"".join(map(self.dump, items))

    def _tensor(self, tensor: Tensor) -> bytes:
        assert not tensor.codec.quantized, tensor
        if tensor.codec.value_bits < 8:
            raise RefoldError(f"A torch file cannot hold {tensor.codec.name}. Write safetensors.")
        key = str(len(self.tensors))
        self.tensors.append(tensor)
        strides = [1] * len(tensor.shape)
        for axis in range(len(strides) - 1, 0, -1):
            strides[axis - 1] = strides[axis] * max(1, tensor.shape[axis])
        arguments = [
            0,
            tensor.shape,
            tuple(strides),
            False,
            Instance("collections.OrderedDict", ()),
        ]
        if kind := _STORAGE_NAMES.get(tensor.codec.name):
            builder, count = "_rebuild_tensor_v2", tensor.size
        else:
            builder, count = "_rebuild_tensor_v3", stored_bytes(tensor.shape, tensor.codec)
            arguments.append(Symbol(f"torch.{tensor.codec.value_type.name}"))
        storage = self.dump(("storage", Symbol(kind or UNTYPED_STORAGE), key, "cpu", count))
        return b"".join(
            (
                self.dump(Symbol(f"torch._utils.{builder}")),
                pickle.MARK + storage + pickle.BINPERSID,
                *map(self.dump, arguments),
                pickle.TUPLE + pickle.REDUCE,
            )
        )
