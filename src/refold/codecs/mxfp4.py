"""MXFP4: 32 E2M1 codes, two to a byte with the first in the low nibble, and one E8M0 scale."""

from collections.abc import Mapping
from functools import cache

import numpy as np

from refold.lazy.arrays import bits
from refold.lazy.codec import BF16, F16, F32, U8, BlockCodec, Codec, DType, Plane
from refold.lazy.index import Array

BLOCK = 32
_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@cache
def _pair_table(dtype: DType) -> Array:
    """The two values of each (scale, byte), as one word.

    Scale 255 means 2**128 here, as it does in transformers and ggml; the specification says NaN.
    """
    values = np.concatenate([_MAGNITUDES, -_MAGNITUDES]) * 2.0 ** (np.arange(256)[:, None] - 127)
    byte = np.arange(256)
    with np.errstate(over="ignore"):
        pairs = np.stack([values[:, byte & 15], values[:, byte >> 4]], axis=-1).astype(dtype)
    return np.ascontiguousarray(pairs).view(f"u{2 * dtype.itemsize}").reshape(256, 256)


class _Mxfp4(BlockCodec):
    def exact_in(self, other: Codec) -> bool:
        return other == BF16 or super().exact_in(other)

    def decode(self, planes: Mapping[str, Array], shape: tuple[int, int], dtype: DType) -> Array:
        from refold.codecs.mxfp4_kernels import look_up

        out = np.empty(shape, dtype if dtype in (BF16.dtype, F16.dtype) else F32.dtype)
        table = _pair_table(out.dtype)
        codes = planes["blocks"].reshape(-1, BLOCK // 2)
        look_up(codes, planes["scales"].ravel(), table, out.view(table.dtype).reshape(codes.shape))
        return out

    def encode(self, values: Array, plane: str) -> Array:
        from refold.codecs.mxfp4_kernels import choose_codes, choose_scales

        blocks = values.reshape(-1, BLOCK)
        scales = choose_scales(bits(blocks))
        encoded = scales if plane == "scales" else choose_codes(blocks, scales)
        return encoded.reshape(len(values), -1)


MXFP4 = _Mxfp4(
    "MXFP4",
    error=0.2,
    planes={"blocks": Plane(U8, (1, BLOCK), BLOCK // 2), "scales": Plane(U8, (1, BLOCK))},
)
