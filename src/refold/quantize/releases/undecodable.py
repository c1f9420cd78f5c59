"""A release that refold cannot decode. Its bytes can be moved, and nothing can read its values."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

from refold.basics.errors import RefoldError
from refold.tensors.codec import BlockCodec, DType, Plane, Scalar
from refold.tensors.index import Array
from refold.tensors.packed import Packed
from refold.tensors.tensor import Tensors


@dataclass(frozen=True, eq=False)
class _Undecodable(BlockCodec):
    refusal: str

    def decode(self, planes: Mapping[str, Array], shape: tuple[int, int], dtype: DType) -> Array:
        raise RefoldError(self.refusal)


def undecodable(stored: Tensors, refusal: str) -> Tensors:
    """Floats too, since an unknown scheme may have scaled or rotated them."""

    @cache
    def codec(plain: Scalar) -> _Undecodable:
        return _Undecodable(
            f"undecoded {plain.name}", 0.0, {"stored": Plane(plain, (1, 1))}, refusal
        )

    return {
        name: Packed(tensor.shape, codec(tensor.codec), {"stored": tensor})
        for name, tensor in stored.items()
    }
