"""GPTQ and AWQ: integers in 32-bit words, stored inputs by outputs, with zero points by group."""

from collections.abc import Collection, Mapping
from functools import partial

import numpy as np

from refold.quantize.releases.scheme import KEY, Module, Reader, Scheme, UnknownSchemeError, is_size
from refold.tensors import ops
from refold.tensors.codec import FLOATS, I32, I64, U8, DType
from refold.tensors.codecs.bit_fields import BitFields
from refold.tensors.codecs.scaled import Scaled, Scaling, integer_codec
from refold.tensors.computed import Computed
from refold.tensors.index import Array, Index
from refold.tensors.tensor import Tensor, Tensors

GPTQ = "GPTQ"
_WIDTHS = (2, 3, 4, 8)
_WORD = 32
_WHOLE_ROW = -1


def gptq_reader(scheme: Scheme) -> Reader:
    form = _format(scheme)
    scheme.choice("is_marlin_format", (False,), False)
    scheme.choice("pack_dtype", ("int32",), "int32")
    scheme.choice("rotation", (None,))
    schemes = _variants(scheme)
    widths = {variant.choice("bits", _WIDTHS) for variant in schemes}
    sizes = {_group_size(variant, "group_size", _WHOLE_ROW) for variant in schemes}
    return partial(_gptq, widths, sizes, form == "gptq", bool(scheme.settings.get("desc_act")))


def _variants(scheme: Scheme) -> list[Scheme]:
    """Return the settings, and those that `dynamic` gives some modules. Shapes show which apply."""
    dynamic = scheme.settings.get("dynamic")
    rules = dynamic.values() if isinstance(dynamic, dict) else ()
    variants = [scheme.settings, *(scheme.settings | r for r in rules if isinstance(r, dict))]
    return [Scheme(scheme.method, settings, scheme.reads_values) for settings in variants]


def _format(scheme: Scheme) -> str:
    key = "checkpoint_format" if scheme.settings.get("checkpoint_format") else "format"
    return str(scheme.choice(key, ("gptq", "gptq_v2"), "gptq"))


def wrong_format(scheme: Scheme, stored: Mapping[str, Tensor]) -> str | None:
    """Say so if the zero points of a symmetric release are those of the other format."""
    name = next((name for name in stored if name.endswith(".qzeros")), None)
    if name is None or not scheme.reads_values or scheme.settings.get("sym") is False:
        return None
    packed, outputs = stored[name], stored[name.removesuffix("qzeros") + "scales"].cols
    width, form = scheme.choice("bits", _WIDTHS), _format(scheme)
    if packed.cols != -(-outputs * width // _WORD):  # `dynamic` gave this module another width
        return None
    middle = 2 ** (width - 1)
    other, value = ("gptq_v2", middle) if form == "gptq" else ("gptq", middle - 1)
    if (BitFields(packed, width, outputs).read(range(1), range(outputs), U8.dtype) != value).any():
        return None
    return (
        f"The config names the format {form}, but {name} stores {value}, as a symmetric {other} "
        f"release does. Read as {form}, every weight is off by one step. To read it as {other}, "
        f"give --set {KEY}.checkpoint_format={other}."
    )


def awq_reader(scheme: Scheme) -> Reader:
    settings = scheme.settings
    scheme.choice("version" if settings.get("version") else "format", ("gemm",), "gemm")
    for variant in _variants(scheme):
        variant.choice("w_bit" if "w_bit" in settings else "bits", (4,), 4)
    scheme.choice("zero_point", (True,), True)
    if settings.get("backend") == "llm-awq":
        raise UnknownSchemeError("awq with backend = 'llm-awq'")
    key = "group_size" if "group_size" in settings else "q_group_size"
    return partial(_awq, {_group_size(variant, key, 128) for variant in _variants(scheme)})


def _group_size(scheme: Scheme, key: str, default: int) -> int:
    size = scheme.settings.get(key)
    return size if is_size(size) else int(scheme.choice(key, (_WHOLE_ROW, default), default))


def _gptq(
    widths: Collection[int], sizes: Collection[int], less_one: bool, reordered: bool, module: Module
) -> Tensors:
    if "qweight" not in module.parts:
        return {}
    words = module.take_matrix("qweight", (I32,))
    outputs, packed_zeros = words.cols, module.take_matrix("qzeros", (I32,))
    fitting = [width for width in widths if packed_zeros.cols == -(-outputs * width // _WORD)]
    if len(fitting) != 1:
        raise module.misfit("qzeros", packed_zeros, f"{outputs} values of {min(widths)} bits a row")
    [width] = fitting
    inputs, groups = words.rows * _WORD // width, None
    scales = module.take("scales", FLOATS, (packed_zeros.rows, outputs))
    if "g_idx" in module.parts or (reordered and scales.rows > 1):
        groups = module.take("g_idx", (I32, I64))
        if len(groups.shape) != 1 or -(-groups.size * width // _WORD) != words.rows:
            raise module.misfit("g_idx", groups, [inputs])
        inputs = groups.size
        if scales.rows > inputs:
            raise module.misfit("scales", scales, f"at most {inputs} rows")
    size = inputs if groups else _fitting_size(module, sizes, inputs, scales)
    zeros: Tensor = BitFields(packed_zeros, width, outputs)
    if less_one:
        zeros = Computed(zeros.shape, U8, partial(_plus_one, zeros, width))
    scaling = Scaling((1, size), ops.transpose(scales), ops.transpose(zeros), groups)
    codes = BitFields(ops.transpose(words), width, inputs)
    return {"weight": Scaled(f"{module.prefix}weight", integer_codec(GPTQ, width), codes, scaling)}


def _plus_one(zeros: Tensor, width: int, rows: Index, cols: Index, dtype: DType) -> Array:
    """Read zero points of the first format, which stores them less one, so that 0 wraps around."""
    return (zeros.read(rows, cols, U8.dtype) + np.uint8(1)) & np.uint8(2**width - 1)


def _awq(sizes: Collection[int], module: Module) -> Tensors:
    if "qweight" not in module.parts:
        if "scales" in module.parts:  # the activation is divided by them at run time
            raise UnknownSchemeError(f"awq with a scaled activation ({module.prefix}scales)")
        return {}
    words = module.take_matrix("qweight", (I32,))
    outputs, scales = words.cols * _WORD // 4, module.take_matrix("scales", FLOATS)
    if scales.cols != outputs:
        raise module.misfit("scales", scales, f"{outputs} columns")
    block = (1, _fitting_size(module, sizes, words.rows, scales))
    packed_zeros = module.take("qzeros", (I32,), (scales.rows, words.cols))
    codes, zeros = (
        ops.transpose(BitFields(packed, 4, outputs, "interleaved"))
        for packed in (words, packed_zeros)
    )
    scaling = Scaling(block, ops.transpose(scales), zeros)
    return {"weight": Scaled(f"{module.prefix}weight", integer_codec("AWQ", 4), codes, scaling)}


def _fitting_size(module: Module, sizes: Collection[int], inputs: int, scales: Tensor) -> int:
    lengths = {inputs if size == _WHOLE_ROW else min(size, inputs) for size in sizes}
    fitting = [length for length in lengths if -(-inputs // length) == scales.rows]
    if len(fitting) != 1:
        raise module.misfit("scales", scales, f"{-(-inputs // max(lengths))} rows")
    return fitting[0]
