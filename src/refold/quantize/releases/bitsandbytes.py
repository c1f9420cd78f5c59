"""bitsandbytes: int8 with a scale for each row, and NF4 or FP4 in blocks of the flat weight."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from refold.basics.errors import RefoldError
from refold.containers.documents import read_json
from refold.quantize.releases.scheme import Module, Reader, Scheme, UnknownSchemeError, is_size
from refold.storage.blob import Blob
from refold.tensors import ops
from refold.tensors.codec import F32, FLOATS, I8, U8, Codec, DType
from refold.tensors.codecs.bit_fields import BitFields
from refold.tensors.codecs.scaled import Scaled, Scaling, integer_codec
from refold.tensors.computed import Computed
from refold.tensors.index import Array, Index, positions
from refold.tensors.leaves import Stored, stored_bytes
from refold.tensors.tensor import Tensor, Tensors

_STATE = "weight.quant_state.bitsandbytes__"
_STATE_BYTES = 4096
_CODECS = {"nf4": Codec("NF4", 0.14), "fp4": Codec("BNB_FP4", 0.2)}
_ROW_MAJOR = 0


def reader(scheme: Scheme) -> Reader:
    return partial(_weights, scheme.reads_values)


def _weights(reads_values: bool, module: Module) -> Tensors:
    if state_leaf := next((leaf for leaf in module.parts if leaf.startswith(_STATE)), None):
        return {"weight": _four_bit(module, state_leaf)}
    weight = module.parts.get("weight")
    if weight is not None and weight.codec == U8:
        raise RefoldError(f"{module.prefix}weight has no quant_state. A shard may be missing.")
    return {"weight": _int8(module, reads_values)} if weight and weight.codec == I8 else {}


def _int8(module: Module, reads_values: bool) -> Tensor:
    codes = module.take_matrix("weight", (I8,))
    peaks = module.take("SCB", FLOATS, (codes.rows,))
    if "weight_format" in module.parts:
        form = module.take("weight_format", (U8,), ())
        if reads_values and form.array() != _ROW_MAJOR:
            raise UnknownSchemeError(
                f"bitsandbytes in a GPU's tiles ({module.prefix}weight_format)"
            )
    scaling = Scaling((1, codes.cols), ops.reshape(peaks, (codes.rows, 1)), factor=1 / 127)
    return Scaled(f"{module.prefix}weight", integer_codec("BNB_INT", 8), codes, scaling)


@dataclass(frozen=True, slots=True)
class _Nested:
    """Double quantization: the scales are themselves codes, in blocks, around an offset."""

    levels: Tensor
    scales: Tensor
    block: int
    offset: float


def _four_bit(module: Module, state_leaf: str) -> Tensor:
    name, kind = f"{module.prefix}weight", state_leaf.removeprefix(_STATE)
    if kind not in _CODECS:
        raise UnknownSchemeError(f"bitsandbytes with quant_type = {kind!r:.60}")
    # This JSON is the only place that has the shape, so it counts as a header.
    document = _bytes_of(module.take(state_leaf, (U8,)), name)
    state = read_json(document) if document.size <= _STATE_BYTES else {}
    match state:
        case {"shape": [rows, cols], "blocksize": block} if all(map(is_size, (rows, cols, block))):
            pass
        case {"shape": [_, _, _, *_]}:
            raise UnknownSchemeError(f"4-bit bitsandbytes with more than two axes ({name})")
        case _:
            raise _damage_error(name)
    if cols % 2:
        raise UnknownSchemeError(f"4-bit bitsandbytes with rows of an odd length ({name})")
    packed = _bytes_of(module.take("weight", (U8, I8, *FLOATS)), name)  # any type may hold them
    if packed.size != rows * cols // 2:
        raise _damage_error(name)
    blocks, nested = -(-rows * cols // block), None
    if "nested_offset" in state:
        outer, offset = state.get("nested_blocksize"), state["nested_offset"]
        if not is_size(outer) or not isinstance(offset, float):
            raise _damage_error(name)
        levels = module.take("weight.nested_quant_map", FLOATS, (256,))
        scales = module.take("weight.nested_absmax", FLOATS, (-(-blocks // outer),))
        nested = _Nested(levels, scales, outer, offset)
    peaks = module.take("weight.absmax", (U8,) if nested else FLOATS, (blocks,))
    # Blocks run on from one row into the next, but never end inside a step of this length.
    step = math.gcd(cols, block)
    compute = partial(_scales, peaks, nested, cols // step, block // step)
    levels = module.take("weight.quant_map", FLOATS, (16,))
    scaling = Scaling((1, step), Computed((rows, cols // step), F32, compute), levels=levels)
    codes = BitFields(Stored(packed, (rows, cols // 2), U8), 4, cols, "high")
    return Scaled(name, _CODECS[kind], codes, scaling)


def _scales(
    peaks: Tensor,
    nested: _Nested | None,
    row_steps: int,
    block_steps: int,
    rows: Index,
    cols: Index,
    dtype: DType,
) -> Array:
    blocks = (positions(rows)[:, None] * row_steps + positions(cols)) // block_steps
    if nested is None:
        return _at(peaks, blocks, F32.dtype)
    levels = nested.levels.array(F32.dtype)[_at(peaks, blocks, U8.dtype)]
    with np.errstate(all="ignore"):
        scaled = levels * _at(nested.scales, blocks // nested.block, F32.dtype)
        return np.asarray(scaled + np.float32(nested.offset))


def _at(vector: Tensor, places: Array, dtype: DType) -> Array:
    return vector.read(range(1), places.ravel(), dtype).reshape(places.shape)


def _bytes_of(tensor: Tensor, name: str) -> Blob:
    if not isinstance(tensor, Stored) or tensor.pitch != tensor.cols:
        raise _damage_error(name)
    return tensor.blob.part(0, stored_bytes(tensor.shape, tensor.codec))


def _damage_error(name: str) -> RefoldError:
    return RefoldError(f"{name}: damaged. Its quant_state does not describe the stored bytes.")
