"""A caller's arrays as lazy tensors. Each is asked for when it is needed, and dropped once read."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from refold.api import dlpack
from refold.api.weights import LazyTensor
from refold.basics.errors import RefoldError
from refold.tensors.codec import SCALARS, DType, Scalar
from refold.tensors.index import Array, Index
from refold.tensors.leaves import InMemory
from refold.tensors.tensor import Shape, Tensor

_BY_NAME = {codec.dtype.name: codec for codec in SCALARS.values()}
# A value that was read in part is dropped once others of this many times its size have been asked
# for. So asking for it again costs little beside them.
_PATIENCE = 8


@dataclass
class _Held:
    tensor: Tensor
    unread: int
    last_used: int  # how many elements had been asked for by then


class Lender:
    """Asks a mapping for one value at a time, whatever the threads."""

    def __init__(self, mapping: Mapping[str, Any]) -> None:
        self._mapping, self._lock = mapping, threading.Lock()
        self._held: dict[str, _Held] = {}
        self._asked = 0

    def describe(self, name: str) -> tuple[Shape, Scalar]:
        """Return a value's shape and type, without its data if it states them."""
        with self._lock:
            value = self._mapping[name]
            _require_whole_array(name, value)
            codec = _BY_NAME.get(str(getattr(value, "dtype", "")).rpartition(".")[2])
            if codec and hasattr(value, "shape"):
                return tuple(map(int, value.shape)), codec
            tensor = InMemory(_to_numpy(name, value))
            return tensor.shape, _BY_NAME[tensor.matrix.dtype.name]

    def lend(self, name: str, count: int) -> Tensor:
        """Return a value, of which the caller will read `count` elements."""
        with self._lock:
            held = self._held.get(name) or self._ask(name)
            held.unread, held.last_used = held.unread - count, self._asked
            if held.unread <= 0:
                del self._held[name]
            return held.tensor

    def _ask(self, name: str) -> _Held:
        self._held = {
            other: held
            for other, held in self._held.items()
            if self._asked - held.last_used <= _PATIENCE * held.tensor.size
        }
        value = self._mapping[name]
        is_own = isinstance(value, LazyTensor)  # which can be read in parts
        tensor = value._tensor if is_own else InMemory(_to_numpy(name, value))
        self._asked += tensor.size
        self._held[name] = _Held(tensor, tensor.size, self._asked)
        return self._held[name]


class Borrowed(Tensor):
    """One value of a mapping. Even its shape is found out only when something asks for it."""

    __slots__ = ("lender", "name")

    def __init__(self, lender: Lender, name: str) -> None:
        self.lender, self.name = lender, name

    def __getattr__(self, attribute: str) -> Any:
        if attribute not in Tensor.__slots__:
            raise AttributeError(attribute)
        super().__init__(*self.lender.describe(self.name))
        return getattr(self, attribute)

    def read(self, rows: Index, cols: Index, dtype: DType) -> Array:
        value = self.lender.lend(self.name, len(rows) * len(cols))
        if (value.shape, value.codec.value_type) != (self.shape, self.codec.value_type):
            raise RefoldError(f"{self.name}: its shape or type changed while it was being read.")
        return value.read(rows, cols, dtype)


def _require_whole_array(name: str, value: Any) -> None:
    if hasattr(value, "full_tensor"):
        raise RefoldError(
            f"{name}: is a DTensor, of which this process may hold only a share. Gather the state "
            "dict first, with get_model_state_dict and full_state_dict=True."
        )
    if not any(hasattr(value, way) for way in ("__dlpack__", "__array__", "__array_interface__")):
        raise RefoldError(
            f"{name}: is a {type(value).__name__}, and not an array. A source maps stored names to "
            "arrays that offer DLPack or NumPy's interface."
        )


def _to_numpy(name: str, value: Any) -> Array:
    """Return an array in this process's memory. One that lies there already is not copied."""
    try:
        values = _export(value.detach().cpu() if hasattr(value, "detach") else value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise RefoldError(f"{name}: its values cannot be read ({error!s:.200}).") from error
    if values.dtype.name not in _BY_NAME:
        raise RefoldError(f"{name}: has the type {values.dtype}, which no checkpoint stores.")
    return values.astype(_BY_NAME[values.dtype.name].dtype, copy=False)


def _export(value: Any) -> Array:
    if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        try:
            return dlpack.array_of(value)
        except BufferError:  # as for an array that lies on several devices
            if not hasattr(value, "__array__"):
                raise
    return np.asarray(value)
