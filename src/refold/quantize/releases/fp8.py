"""`fp8`, `mxfp8` and `fbgemm_fp8`: FP8 codes with a scale for each tensor, row or block."""

import math
from functools import partial

from refold.quantize.releases.scheme import Module, Reader, Scheme, UnknownSchemeError, is_size
from refold.tensors import ops
from refold.tensors.arrays import bits
from refold.tensors.codec import F8_E8M0, FLOATS, I8, SCALARS, U8, DType, Scalar
from refold.tensors.codecs import mxfp4
from refold.tensors.codecs.fp8 import BLOCK, fp8_codec
from refold.tensors.codecs.scaled import Block, Scaled, Scaling, grid
from refold.tensors.computed import Computed
from refold.tensors.index import Array, Index
from refold.tensors.packed import Packed
from refold.tensors.tensor import Shape, Tensor, Tensors

FP8_TYPES = frozenset(c for name, c in SCALARS.items() if name.startswith(("F8_E4M3", "F8_E5M2")))
EXPONENT_TYPES = (F8_E8M0, U8)
SCALE_SUFFIX = "_scale_inv"  # in spite of its name, it multiplies


def reader(scheme: Scheme) -> Reader:
    scheme.choice("scale_fmt", ("float", "ue8m0"), "float")
    default = (1, mxfp4.BLOCK) if scheme.method == "mxfp8" else BLOCK
    return partial(fp8_weights, block_of(scheme.settings.get("weight_block_size") or default))


def block_of(stated: object) -> Block:
    match stated:
        case [down, across] if is_size(down) and is_size(across):
            return down, across
    raise UnknownSchemeError(f"blocks of the size {stated!r:.60}")


def fp8_weights(block: Block, module: Module, suffix: str = SCALE_SUFFIX) -> Tensors:
    """Take a module's FP8 weights. `suffix` ends the name that their scales usually have."""
    weights: Tensors = {}
    for leaf, tensor in list(module.parts.items()):
        if tensor.codec not in FP8_TYPES and tensor.codec != I8:
            continue
        names = [leaf + suffix, f"{leaf}_scale"]
        names += ["scale", "qscale_weight"] if leaf == "weight" else []
        scale_leaf = next((name for name in names if name in module.parts), names[0])
        if tensor.codec == I8:
            weights[leaf] = mxfp4_weight(module, leaf, scale_leaf)
            continue
        codes = module.take_matrix(leaf, FP8_TYPES, stacked=True)
        scales = module.take(scale_leaf, (*FLOATS, *EXPONENT_TYPES))
        found = block if scales.shape == grid(codes.shape, block) else _coarse(codes.shape, scales)
        if found is None:
            raise module.misfit(scale_leaf, scales, list(grid(codes.shape, block)))
        scaling = Scaling(found, ops.reshape(multipliers(scales), grid(codes.shape, found)))
        weights[leaf] = Scaled(module.prefix + leaf, fp8_codec(codes.codec, found), codes, scaling)
    return weights


def _coarse(shape: Shape, scales: Tensor) -> Block | None:
    """Return the block of one scale for each matrix, or for each row."""
    if scales.size == math.prod(shape[:-2]):
        return shape[-2], shape[-1]
    return (1, shape[-1]) if scales.shape in (shape[:-1], (*shape[:-1], 1)) else None


def multipliers(scales: Tensor) -> Tensor:
    """Scales stored as bytes are E8M0 exponents."""
    return retype(scales, F8_E8M0) if scales.codec == U8 else scales


def mxfp4_weight(module: Module, leaf: str, scale_leaf: str) -> Tensor:
    codes = module.take_matrix(leaf, (U8, I8), stacked=True)
    shape = (*codes.shape[:-1], 2 * codes.cols)
    if shape[-1] % mxfp4.BLOCK:
        raise module.misfit(leaf, codes, f"rows of whole {mxfp4.MXFP4.name} blocks")
    scales = module.take(scale_leaf, EXPONENT_TYPES, grid(shape, (1, mxfp4.BLOCK)))
    planes = {"blocks": retype(codes, U8), "scales": retype(scales, U8)}
    return Packed(shape, mxfp4.MXFP4, planes)


def retype(tensor: Tensor, codec: Scalar) -> Tensor:
    """Return the same bytes as another type of one byte."""

    def compute(rows: Index, cols: Index, dtype: DType) -> Array:
        return bits(tensor.read(rows, cols, tensor.codec.value_type)).view(codec.dtype)

    return tensor if tensor.codec == codec else Computed(tensor.shape, codec, compute)
