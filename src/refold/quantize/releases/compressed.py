"""compressed-tensors: packed integers, int8, FP8, MXFP8, NVFP4 and MXFP4.

The config assigns settings to modules by class and by regular expression. A file shows no classes,
and its expressions are not to be trusted, so each weight takes the settings that its shapes fit.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from refold.basics.errors import RefoldError
from refold.model.config import Config, lookup
from refold.quantize.releases.fp8 import (
    EXPONENT_TYPES,
    FP8_TYPES,
    block_of,
    multipliers,
    mxfp4_weight,
)
from refold.quantize.releases.scheme import Module, Reader, Scheme, UnknownSchemeError, is_size
from refold.tensors import ops
from refold.tensors.codec import F8_E4M3, F32, FLOATS, I8, I32, I64, U8
from refold.tensors.codecs import nvfp4
from refold.tensors.codecs.bit_fields import BitFields
from refold.tensors.codecs.fp8 import fp8_codec
from refold.tensors.codecs.scaled import Block, Scaled, Scaling, grid, integer_codec
from refold.tensors.computed import shift
from refold.tensors.leaves import Zeros
from refold.tensors.tensor import Shape, Tensor, Tensors

_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision"),
    *("dense", None),
)
_FUSED_TRANSFORMS = ("weight_input", "weight_output")  # the others act at run time
_WORD = 32
_ALL = 2**62  # a block that spans its axis
_MOST_KINDS = 64


@dataclass(frozen=True, slots=True)
class _Kind:
    """The `weights` of one config group."""

    integer: bool
    width: int
    block: Block
    symmetric: bool


def reader(scheme: Scheme) -> Reader:
    scheme.choice("format", _FORMATS)
    if (sparse := lookup(scheme.settings, "sparsity_config.format")) not in (None, "dense"):
        raise UnknownSchemeError(f"{scheme.method} with the sparsity format {sparse!r:.60}")
    for transform in _groups(scheme.settings.get("transform_config") or {}, scheme):
        places = transform.get("apply")
        if not isinstance(places, list) or any(
            lookup(place, "location") not in _FUSED_TRANSFORMS for place in places
        ):
            raise UnknownSchemeError(f"{scheme.method} with a transform_config that runs online")
    kinds = set()
    for group in _groups(scheme.settings, scheme):
        Scheme(scheme.method, group, scheme.reads_values).choice("format", _FORMATS)
        if isinstance(weights := group.get("weights"), dict):
            kinds.add(_kind(Scheme(scheme.method, weights, scheme.reads_values)))
    if len(kinds) > _MOST_KINDS:
        raise UnknownSchemeError(f"{scheme.method} with more than {_MOST_KINDS} kinds of weights")
    return partial(_weights, kinds, scheme.reads_values)


def _groups(holder: Any, scheme: Scheme) -> Iterator[Config]:
    groups = lookup(holder, "config_groups") or {}
    for name, group in groups.items() if isinstance(groups, dict) else [("", groups)]:
        if not isinstance(group, dict):
            raise UnknownSchemeError(f"{scheme.method} with the config group {name!r:.60}")
        yield group


def _kind(weights: Scheme) -> _Kind:
    integer = weights.choice("type", ("int", "float"), "int") == "int"
    width = weights.choice("num_bits", range(1, 9) if integer else (4, 8), 8)
    size = weights.settings.get("group_size")
    implied = "group" if is_size(size) else "channel" if size == -1 else "tensor"
    strategies = ("tensor", "channel", "group", "tensor_group", "block")
    strategy = weights.choice("strategy", strategies, implied)
    stated = weights.settings.get("block_structure") if strategy == "block" else [1, size]
    block = {"tensor": (_ALL, _ALL), "channel": (1, _ALL)}.get(strategy) or block_of(stated)
    symmetric = weights.choice("symmetric", (True, False) if integer else (True,), True)
    return _Kind(integer, width, block, symmetric)


def _weights(kinds: Collection[_Kind], reads_values: bool, module: Module) -> Tensors:
    packed, plain = module.parts.get("weight_packed"), module.parts.get("weight")
    if packed is not None and packed.codec == U8:
        if not any(kind.width == 4 and not kind.integer for kind in kinds):
            raise _no_group_error(module)
        if "weight_global_scale" in module.parts:
            return {"weight": _nvfp4(module)}
        return {"weight": mxfp4_weight(module, "weight_packed", "weight_scale")}
    if packed is not None:
        return {"weight": _packed_integers(module, [k for k in kinds if k.integer], reads_values)}
    if plain is None or plain.codec in FLOATS:
        if "weight_scale" in module.parts and plain is not None:
            raise UnknownSchemeError(
                f"compressed-tensors in the format 'dense', whose weights are only rounded at run "
                f"time ({module.prefix}weight)"
            )
        return {}
    codes = module.take_matrix("weight", (I8, *FP8_TYPES), stacked=True)
    integer = codes.codec == I8
    possible = [kind for kind in kinds if kind.integer == integer and (integer or kind.width == 8)]
    kind, scaling = _scaling(module, possible, codes.shape, 0)
    codec = integer_codec("INT", kind.width) if integer else fp8_codec(codes.codec, kind.block)
    return {"weight": Scaled(f"{module.prefix}weight", codec, codes, scaling)}


def _packed_integers(module: Module, kinds: list[_Kind], reads_values: bool) -> Tensor:
    words = module.take_matrix("weight_packed", (I32,))
    stated = module.take("weight_shape", (I32, I64), (2,))
    if not kinds:
        raise _no_group_error(module)
    cols = words.cols * _WORD // kinds[0].width
    if reads_values or len({kind.width for kind in kinds}) > 1:  # a row may end inside a word
        cols = int(stated.array()[1])
    fitting = [kind for kind in kinds if -(-cols * kind.width // _WORD) == words.cols]
    if len({kind.width for kind in fitting}) != 1:
        raise module.misfit("weight_packed", words, f"{cols} values a row, as weight_shape says")
    width = fitting[0].width
    _, scaling = _scaling(module, fitting, (words.rows, cols), 2 ** (width - 1))
    codes = BitFields(words, width, cols)
    return Scaled(f"{module.prefix}weight", integer_codec("INT", width), codes, scaling)


def _scaling(
    module: Module, kinds: list[_Kind], shape: Shape, offset: int
) -> tuple[_Kind, Scaling]:
    """Return a module's kind and scaling. `offset` was added to every code to make it unsigned."""
    scales = module.take("weight_scale", (*FLOATS, *EXPONENT_TYPES))
    if not kinds:
        raise _no_group_error(module)
    stored = scales.shape if scales.size > 1 else grid(shape, (_ALL, _ALL))
    fitting = [kind for kind in kinds if grid(shape, kind.block) == stored]
    if not fitting:
        raise module.misfit("weight_scale", scales, list(grid(shape, kinds[0].block)))
    if len({(min(k.block[0], shape[-2]), min(k.block[1], shape[-1])) for k in fitting}) > 1:
        raise UnknownSchemeError(f"{module.prefix}weight, which fits several config groups")
    kind = min(fitting, key=lambda kind: (kind.width, kind.block))
    zeros = shift(Zeros(stored, F32), offset) if offset else None
    if "weight_zero_point" in module.parts or not any(kind.symmetric for kind in fitting):
        zeros = _zero_points(module, stored, kind.width, offset)
    groups = None
    if "weight_g_idx" in module.parts:
        groups = module.take("weight_g_idx", (I32, I64), shape[-1:])
    return kind, Scaling(kind.block, ops.reshape(multipliers(scales), stored), zeros, groups)


def _zero_points(module: Module, shape: Shape, width: int, offset: int) -> Tensor:
    zeros = module.take("weight_zero_point", (I8, I32, *FP8_TYPES))
    if offset and zeros.codec == I32:  # packed down the columns, with the offset in them
        if zeros.shape != (wanted := (-(-shape[0] * width // _WORD), shape[1])):
            raise module.misfit("weight_zero_point", zeros, list(wanted))
        return ops.transpose(BitFields(ops.transpose(zeros), width, shape[0]))
    if zeros.shape != shape and (zeros.size, max(shape)) != (1, 1):
        raise module.misfit("weight_zero_point", zeros, list(shape))
    return shift(ops.reshape(zeros, shape), offset)


def _nvfp4(module: Module) -> Tensor:
    packed = module.take_matrix("weight_packed", (U8,))
    shape = grid((packed.rows, 2 * packed.cols), (1, nvfp4.GROUP))
    local = module.take("weight_scale", (F8_E4M3, *FLOATS), shape)
    overall = module.take_number("weight_global_scale")
    return nvfp4.decode_weight(f"{module.prefix}weight", packed, local, overall, divides=True)


def _no_group_error(module: Module) -> RefoldError:
    return UnknownSchemeError(f"{module.prefix}weight, which no config group describes")
