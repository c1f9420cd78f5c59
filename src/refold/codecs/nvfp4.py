"""NVFP4: E2M1 codes, an E4M3 scale for each group of them, and one float for the whole matrix."""

import numpy as np

from refold.codecs.bit_fields import BitFields
from refold.codecs.scaled import Scaled, Scaling
from refold.lazy.codec import F32, Codec, DType
from refold.lazy.computed import Computed
from refold.lazy.index import Array, Index
from refold.lazy.leaves import InMemory
from refold.lazy.tensor import Tensor

GROUP = 16
NVFP4 = Codec("NVFP4", 0.15)
_E2M1 = InMemory(np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6.0]).astype(np.float32).ravel())


def decoded(
    name: str, packed: Tensor, local: Tensor, overall: Tensor, *, divides: bool, group: int = GROUP
) -> Tensor:
    """Return the weight. Formats differ on whether `overall` divides the scales or multiplies."""

    def scales(rows: Index, cols: Index, dtype: DType) -> Array:
        combine = np.divide if divides else np.multiply
        with np.errstate(all="ignore"):
            values = combine(local.read(rows, cols, F32.dtype), overall.array(F32.dtype).ravel())
        return np.asarray(values)

    scaling = Scaling((1, group), Computed(local.shape, F32, scales), levels=_E2M1)
    return Scaled(name, NVFP4, BitFields(packed, 4, 2 * packed.cols), scaling)
