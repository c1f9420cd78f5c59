"""Files of `torch.save`, zip or legacy, as plain Python values with lazy tensors in them."""

import struct
import zipfile
import zlib
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

from refold.basics import limits
from refold.basics.errors import RefoldError
from refold.containers.documents import refuse_impostor
from refold.containers.shapes import checked_shape
from refold.containers.torch_types import DTYPES, STORAGES, UNTYPED_STORAGE
from refold.containers.unpickler import Symbol, unpickle
from refold.storage.blob import Blob
from refold.tensors.codec import U8, Scalar
from refold.tensors.ops import strided
from refold.tensors.tensor import Shape, Tensor

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_MOST_EXPANSION = 10  # of a compressed pickle, against the size of the whole file
_ZIP_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, struct.error, NotImplementedError, RuntimeError),
    *(OSError, ValueError, EOFError, OverflowError),
)
# What trainers commonly save beside the weights. These stay inert, like every other global.
_HARMLESS = {
    *STORAGES,
    *DTYPES,
    *(UNTYPED_STORAGE, "torch.Tensor", "torch.nn.parameter.Parameter", "torch.device"),
    *("argparse.Namespace", "types.SimpleNamespace", "pathlib.PosixPath", "pathlib.WindowsPath"),
    *("numpy.dtype", "numpy.ndarray", "builtins.bytearray", "builtins.bytes", "builtins.complex"),
    *("builtins.dict", "builtins.list", "builtins.int", "collections.Counter", "_io.BytesIO"),
    *(
        f"numpy.{core}.multiarray.{function}"
        for core in ("core", "_core")
        for function in ("scalar", "_reconstruct")
    ),
}


@dataclass(frozen=True)
class _Storage:
    blob: Blob
    codec: Scalar


@dataclass(frozen=True, eq=False, slots=True)
class Wrapper:
    """A tensor of a class with no storage of its own. Its values lie somewhere in `state`."""

    kind: str
    shape: Shape
    codec: Scalar
    state: Any

    @property
    def is_distributed(self) -> bool:
        return self.kind in ("DTensor", "ShardedTensor")


def looks_like_torch(blob: Blob) -> bool:
    start = blob.head(40)
    return start.startswith(b"PK\x03\x04") or any(
        spelling in start
        for spelling in (_LEGACY_MAGIC.to_bytes(10, "little"), str(_LEGACY_MAGIC).encode())
    )


def read_torch(blob: Blob, *, any_class: bool = False) -> Any:
    """Return the saved value.

    With `any_class`, objects of unlisted classes are kept as inert records.
    """
    inert = None if any_class else _HARMLESS
    if blob.head(2) == b"PK":
        return _read_zip(blob, inert)
    if looks_like_torch(blob):
        return _read_legacy(blob, inert)
    refuse_impostor(blob)
    raise RefoldError(f"{blob.name}: not a file of torch.save, or a damaged one.")


def _read_zip(blob: Blob, inert: Container[str] | None) -> Any:
    try:
        with zipfile.ZipFile(blob.stream()) as archive:
            members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
            if "data.pkl" not in members:
                raise RefoldError(f"{blob.name}: a zip archive, but not one of torch.save.")
            pickled = _small_member(archive, members["data.pkl"], blob)
            if "byteorder" in members and _small_member(archive, members["byteorder"], blob) != (
                b"little"
            ):
                raise RefoldError(f"{blob.name}: saved big-endian, which refold does not read.")
    except _ZIP_DAMAGE as error:
        raise RefoldError(
            f"{blob.name}: truncated or damaged, its zip directory cannot be read. "
            "Download or copy it again."
        ) from error

    def storage(key: str, size: int) -> Blob:
        if f"data/{key}" not in members:
            raise RefoldError(f"{blob.name}: damaged. The storage {key} is missing.")
        return _stored_member(blob, members[f"data/{key}"]).part(0, size)

    return _load(Blob.holding(pickled, blob.name), storage, inert)[0]


def _small_member(archive: zipfile.ZipFile, info: zipfile.ZipInfo, blob: Blob) -> bytes:
    plain = info.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
    most = min(limits.HEADER_BYTES, max(2**20, _MOST_EXPANSION * blob.size))
    if info.file_size > most or not plain:
        raise RefoldError(
            f"{blob.name}: {info.filename} would unpack to {info.file_size:,} bytes, over the "
            f"limit of {most:,}, or is compressed in a way that torch does not use."
        )
    with archive.open(info) as member:
        return member.read(info.file_size)


def _stored_member(blob: Blob, info: zipfile.ZipInfo) -> Blob:
    if info.compress_type != zipfile.ZIP_STORED:
        raise RefoldError(
            f"{blob.name}: its tensors are compressed, so they cannot be read in place. "
            "Unzip it and zip it again with `zip -0`."
        )
    signature, name_length, extra_length = struct.unpack(
        "<4s22xHH", blob.read(info.header_offset, 30)
    )
    if signature != b"PK\x03\x04":
        raise RefoldError(f"{blob.name}: damaged. {info.filename} is not where it is listed.")
    return blob.part(info.header_offset + 30 + name_length + extra_length, info.file_size)


def _read_legacy(blob: Blob, inert: Container[str] | None) -> Any:
    """Three header pickles, the value, a list of storage keys, then each storage after its size."""

    def rest(position: int) -> Blob:
        return blob.part(position, blob.size - position)

    start = 0
    for _ in range(3):
        header, length = unpickle(rest(start))
        start += length
    if not isinstance(header, dict) or not header.get("little_endian"):
        raise RefoldError(f"{blob.name}: damaged, or saved big-endian.")

    # Storages come after the value that uses them, so a first pass only learns their sizes.
    sizes: dict[str, int] = {}

    def measure(key: str, size: int) -> Blob:
        sizes[key] = size
        return blob.part(0, size)

    position = start + _load(rest(start), measure, inert)[1]
    keys, length = unpickle(rest(position))
    if not isinstance(keys, list) or not all(type(key) is str and key in sizes for key in keys):
        raise RefoldError(f"{blob.name}: its list of storages is damaged.")
    position += length
    storages = {}
    for key in keys:
        storages[key] = blob.part(position + 8, sizes[key])
        position += 8 + sizes[key]
    return _load(rest(start), lambda key, size: storages[key], inert)[0]


def _load(
    pickled: Blob, find: Callable[[str, int], Blob], inert: Container[str] | None
) -> tuple[Any, int]:
    def persistent(identity: tuple[Any, ...]) -> _Storage:
        kind, key, _, count, *view = identity[1:]
        codec = U8 if kind.name == UNTYPED_STORAGE else STORAGES[kind.name]
        if type(count) is not int or type(key) is not str:
            raise TypeError("not a storage")
        blob = find(key, count * codec.dtype.itemsize)
        if view and view[0] is not None:
            offset, count = checked_shape(view[0][1:], pickled.name)
            blob = blob.part(offset * codec.dtype.itemsize, count * codec.dtype.itemsize)
        return _Storage(blob, codec)

    return unpickle(pickled, builders=_BUILDERS, inert=inert, persistent=persistent)


def _view(storage: _Storage, offset: int, sizes: object, steps: Any, flags: Any = None) -> Tensor:
    blob, itemsize = storage.blob, storage.codec.dtype.itemsize
    shape = checked_shape(sizes, blob.name)
    strides = tuple(checked_shape([step], blob.name)[0] for step in steps)
    if type(offset) is not int:
        raise TypeError("not an offset")
    if flags and any(flags.values()):
        raise RefoldError(f"{blob.name}: holds a negated or conjugated view. Save a clone of it.")
    reach = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) + 1
    part = blob.part(0, 0) if 0 in shape else blob.part(offset * itemsize, reach * itemsize)
    return strided(part, shape, storage.codec, strides)


def _view_v2(*arguments: Any) -> Tensor:
    storage, offset, sizes, steps, _, _, *flags = arguments
    return _view(storage, offset, sizes, steps, *flags)


def _view_v3(*arguments: Any) -> Tensor:
    storage, offset, sizes, steps, _, _, dtype, *flags = arguments
    return _view(_Storage(storage.blob, DTYPES[dtype.name]), offset, sizes, steps, *flags)


def _subclass(builder: Symbol, kind: Symbol, arguments: tuple[Any, ...], state: object) -> Any:
    if builder.name == "torch._utils._rebuild_wrapper_subclass":
        _, dtype, sizes, *_ = arguments
        name = kind.name.rpartition(".")[2]
        return Wrapper(name, checked_shape(sizes, name), DTYPES[dtype.name], state)
    return _BUILDERS[builder.name](*arguments)


_BUILDERS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor": _view,
    "torch._utils._rebuild_tensor_v2": _view_v2,
    "torch._utils._rebuild_tensor_v3": _view_v3,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._tensor._rebuild_from_type_v2": _subclass,
    "torch.Size": tuple,
}
