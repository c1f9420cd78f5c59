"""SmoothQuant's int8: a scale for each output, and for some matrices a smoother for each input."""

from collections.abc import Mapping

from refold.tensors.codec import F32, I8, WHOLE, BlockCodec, DType, Plane
from refold.tensors.index import Array


class _SmoothQuant(BlockCodec):
    def decode(self, planes: Mapping[str, Array], shape: tuple[int, int], dtype: DType) -> Array:
        values: Array = planes["codes"] * planes["scale"]
        if "smoother" in planes:
            values /= planes["smoother"]
        return values


_ERROR = 0.05
_PLANES = {"codes": Plane(I8, (1, 1)), "scale": Plane(F32, (1, WHOLE))}

SMOOTHQUANT_INT8 = _SmoothQuant(
    "SMOOTHQUANT_INT8", _ERROR, {**_PLANES, "smoother": Plane(F32, (WHOLE, 1))}
)
# The smoother of these was divided out of the norm before them.
SMOOTHQUANT_INT8_FOLDED = _SmoothQuant("SMOOTHQUANT_INT8_FOLDED", _ERROR, _PLANES)
