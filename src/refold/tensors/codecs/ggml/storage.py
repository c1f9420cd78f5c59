"""From the bytes that ggml stores to a tensor, and back. Nothing is decoded."""

from functools import partial

from refold.tensors import ops
from refold.tensors.codec import U8, BlockCodec, Codec, Scalar
from refold.tensors.codecs.ggml.blockwise import blockwise, read_blocks
from refold.tensors.codecs.ggml.types import BLOCKS, block_size
from refold.tensors.codecs.mxfp4 import MXFP4
from refold.tensors.index import Array, Index
from refold.tensors.leaves import Stored
from refold.tensors.packed import Packed
from refold.tensors.tensor import Shape, Tensor

# ggml's MXFP4 block is the scale and then the codes, of which byte i holds values i and i + 16.
_MXFP4_BYTES = block_size(MXFP4)[1]
_CODE_BYTES = _MXFP4_BYTES - 1


class _Mxfp4(Packed):
    """It remembers ggml's blocks, so that writing them again is a copy."""

    __slots__ = ("stored",)

    def __init__(self, stored: Tensor, shape: Shape) -> None:
        rows, count = stored.rows, stored.cols // _MXFP4_BYTES
        codes, scales = partial(_mxfp4_codes, stored), partial(_mxfp4_scales, stored)
        planes = {
            "blocks": blockwise((rows, count * _CODE_BYTES), U8, _CODE_BYTES, codes),
            "scales": blockwise((rows, count), U8, 1, scales, cost=_MXFP4_BYTES),
        }
        super().__init__(shape, MXFP4, planes)
        self.stored = stored


def byte_shape(shape: Shape, codec: Codec) -> Shape:
    values, size = block_size(codec)
    return (*shape[:-1], shape[-1] // values * size)


def from_blocks(blocks: Tensor, shape: Shape, codec: Codec) -> Tensor:
    """Return the tensor that U8 `blocks` of any shape store. A scalar type needs them `Stored`."""
    if isinstance(codec, Scalar):
        assert isinstance(blocks, Stored)
        return Stored(blocks.blob, shape, codec)
    assert isinstance(codec, BlockCodec)
    blocks = ops.reshape(blocks, byte_shape(shape, codec))
    return _Mxfp4(blocks, shape) if codec == MXFP4 else Packed(shape, codec, {BLOCKS: blocks})


def to_blocks(tensor: Tensor) -> Tensor:
    """Return what to write: a scalar tensor as it is, and otherwise rows of blocks, as U8."""
    if not tensor.codec.quantized:
        return tensor
    if isinstance(tensor, _Mxfp4):
        return tensor.stored
    planes, shape = tensor.planes(), byte_shape(tensor.shape, tensor.codec)
    assert planes is not None, tensor
    if tensor.codec != MXFP4:
        return ops.reshape(planes[BLOCKS], shape)
    join = partial(_mxfp4_blocks, planes["blocks"], planes["scales"])
    return blockwise(shape, U8, _MXFP4_BYTES, join)


def _mxfp4_codes(stored: Tensor, rows: Index, blocks: range) -> Array:
    from refold.tensors.codecs.ggml.mxfp4_kernels import codes_of_blocks

    return codes_of_blocks(read_blocks(stored, _MXFP4_BYTES, rows, blocks))


def _mxfp4_scales(stored: Tensor, rows: Index, blocks: range) -> Array:
    return read_blocks(stored, _MXFP4_BYTES, rows, blocks)[:, 0]


def _mxfp4_blocks(codes: Tensor, scales: Tensor, rows: Index, blocks: range) -> Array:
    from refold.tensors.codecs.ggml.mxfp4_kernels import blocks_of_codes

    return blocks_of_codes(
        read_blocks(codes, _CODE_BYTES, rows, blocks), read_blocks(scales, 1, rows, blocks)
    )
