"""MXFP4 as llama-quantize rounds it: ties go toward zero, and no code is -0."""

from collections.abc import Mapping

from refold.tensors.codec import BlockCodec, Codec, DType
from refold.tensors.codecs.ggml.encoders import encode_blocks
from refold.tensors.codecs.ggml.types import block_size
from refold.tensors.codecs.mxfp4 import MXFP4
from refold.tensors.index import Array


class _GgmlRounding(BlockCodec):
    """The same type as `MXFP4`, and equal to it. Only the choice of codes differs."""

    def exact_in(self, other: Codec) -> bool:
        return MXFP4.exact_in(other)

    def decode(self, planes: Mapping[str, Array], shape: tuple[int, int], dtype: DType) -> Array:
        return MXFP4.decode(planes, shape, dtype)

    def encode(self, values: Array, plane: str) -> Array:
        from refold.tensors.codecs.ggml.mxfp4_kernels import codes_of_blocks

        blocks = encode_blocks(self.name, values).reshape(-1, block_size(self)[1])
        encoded = blocks[:, 0] if plane == "scales" else codes_of_blocks(blocks)
        return encoded.reshape(len(values), -1)


GGML_MXFP4 = _GgmlRounding(MXFP4.name, MXFP4.error, MXFP4.planes)
