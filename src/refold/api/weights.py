"""What `refold.open` returns: a mapping of lazy tensors."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from refold.api import dlpack
from refold.basics.errors import RefoldError
from refold.containers.documents import Document, with_special_floats
from refold.model.options import Options
from refold.storage.folder import Source
from refold.storage.locate import Location
from refold.tensors import ops
from refold.tensors.codec import DType
from refold.tensors.codecs import ggml
from refold.tensors.index import Array, simplify_index
from refold.tensors.tensor import Shape, Tensor
from refold.tensors.views import Take

Resolved = tuple[Location | Source, Options]


class LazyTensor:
    """Reads nothing until it is indexed or given to `numpy.asarray`, then only what is asked."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    @property
    def shape(self) -> Shape:
        return self._tensor.shape

    @property
    def dtype(self) -> DType:
        """The type of the values, which is float32 for a type that NumPy lacks."""
        return self._tensor.codec.value_type

    @property
    def packed(self) -> Array:
        """The stored bytes, with the last axis in bytes."""
        tensor = self._tensor
        if tensor.codec.quantized and (ggml.type_id(tensor.codec) is None or not tensor.planes()):
            raise RefoldError(f"This {tensor.codec.name} tensor is not one run of bytes.")
        data = ops.matrix(ggml.to_blocks(tensor))
        rows = data.array().view(np.uint8)
        return rows.reshape(*tensor.shape[:-1], rows.shape[1])

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a scalar tensor")
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        values = self._tensor.array()
        return values if dtype is None else values.astype(dtype, copy=False)

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        """Read the tensor for `torch.from_dlpack` and its like, which then own the values."""
        return dlpack.capsule_of(self._tensor.array(), **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CPU

    def __getitem__(self, index: Any) -> Any:
        items = index if isinstance(index, tuple) else (index,)
        if not self.shape or not self._tensor.size or not all(map(_is_basic, items)):
            if len(items) == 1 and len(self.shape) > 1 and np.ndim(index) == 1:
                return self._select([np.arange(len(self))[index], *map(np.arange, self.shape[1:])])
            return np.asarray(self)[index]
        if len(items) > len(self.shape):
            raise IndexError(f"too many indices for a tensor of shape {self.shape}")
        items += (slice(None),) * (len(self.shape) - len(items))
        chosen = [np.arange(size)[item] for size, item in zip(self.shape, items, strict=True)]
        return self._select(chosen)[()]

    def _select(self, chosen: list[Array]) -> Array:
        shape = tuple(len(axis) for axis in chosen if axis.ndim)
        *leading, last = map(np.atleast_1d, chosen)
        if 0 in shape:
            return np.empty(shape, self.dtype)
        rows = np.ravel_multi_index(np.ix_(*leading), self.shape[:-1]) if leading else np.zeros(1)
        band = Take(self._tensor, 0, simplify_index(rows.ravel().astype(np.int64)))
        return Take(band, 1, simplify_index(last)).array().reshape(shape)

    def __repr__(self) -> str:
        return f"<LazyTensor {self._tensor.codec.name} {list(self.shape)}>"


def _is_basic(item: object) -> bool:
    return isinstance(item, slice | int | np.integer) and not isinstance(item, bool)


class Weights(Mapping[str, LazyTensor]):
    """A read-only mapping of stored names to lazy tensors."""

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        config: Callable[[], Document],
        resolve: Callable[[Options], Resolved],
    ) -> None:
        """`resolve` returns what to read, and how, where these weights are a job's source."""
        self._tensors, self._config, self._resolve = tensors, config, resolve

    @cached_property
    def config(self) -> dict[str, Any]:
        """The model's config in transformers' keys, or the adapter's in PEFT's. It may be empty."""
        return dict(with_special_floats(self._config()))

    def __getitem__(self, name: str) -> LazyTensor:
        return LazyTensor(self._tensors[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        return f"<Weights: {len(self)} tensors>"
