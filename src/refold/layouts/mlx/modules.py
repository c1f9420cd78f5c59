"""A quantized module as MLX stores it: `weight` in 32-bit words, `scales`, and perhaps `biases`."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from refold.basics.errors import RefoldError
from refold.containers.documents import Document
from refold.layouts.mlx.names import GROUP_SIZE
from refold.storage.blob import Blob
from refold.tensors import ops
from refold.tensors.arrays import cast
from refold.tensors.codec import BF16, U8, U32, DType, Scalar
from refold.tensors.codecs.mlx import types
from refold.tensors.codecs.mlx.types import AFFINE, CODES, FLOAT_FORMS, OFFSETS, SCALES, Form
from refold.tensors.codecs.mxfp4 import MXFP4
from refold.tensors.index import Array, Index, cover, is_run, pick
from refold.tensors.packed import Packed
from refold.tensors.sharing import Sharer
from refold.tensors.tensor import Tensor, Tensors

_WEIGHT = ".weight"


class _Viewed(Tensor):
    """The bytes of a matrix as 32-bit words, or its words as bytes."""

    __slots__ = ("base",)
    codec: Scalar

    def __init__(self, base: Tensor, codec: Scalar) -> None:
        width = base.cols * base.codec.value_bits // codec.value_bits
        super().__init__((base.rows, width), codec)
        self.base = base

    def _span(self, cols: Index) -> range:
        span, ours, theirs = cover(cols), self.cols, self.base.cols
        return range(span.start * theirs // ours, -(-span.stop * theirs // ours))

    def read(self, rows: Index, cols: Index, dtype: DType) -> Array:
        span = self._span(cols)
        stored = np.ascontiguousarray(self.base.read(rows, span, self.base.codec.value_type))
        start = span.start * self.cols // self.base.cols
        return cast(pick(stored.view(self.codec.dtype), 1, cols, start), dtype)

    def stored_run(self, rows: Index, cols: Index) -> Blob | None:
        whole = is_run(cols) and len(cols) == self.cols
        return self.base.stored_run(rows, range(self.base.cols)) if whole else None


def join_modules(
    stored: Mapping[str, Tensor], settings: Document, widths: Mapping[str, int]
) -> Tensors:
    """Return the tensors with each quantized module's as one, under the name of its weight.

    Where the settings do not name a module, its shapes and its `widths` give its type.
    """
    tensors = dict(stored)
    for name, words in stored.items():
        module = name.removesuffix(_WEIGHT)
        if words.codec != U32 or module == name:
            continue
        scales, offsets = (tensors.pop(f"{module}.{plane}", None) for plane in (SCALES, OFFSETS))
        if scales is None:
            raise RefoldError(f"{name} has no {module}.{SCALES}. A shard may be missing.")
        if f"{module}.global_scale" in stored:
            raise RefoldError(f"{module}: refold does not read MLX's NVFP4 with a global scale.")
        form = _form(module, settings, widths.get(name), words, scales)
        tensors[name] = _pack_module(module, form, words, scales, offsets)
    return tensors


def _form(
    module: str, settings: Document, width: int | None, words: Tensor, scales: Tensor
) -> Form:
    own = settings.get(module)
    stated = own if isinstance(own, dict) else settings
    bits, size, mode = stated.get("bits"), stated.get(GROUP_SIZE), stated.get("mode")
    if stated is settings and width and scales.cols:
        bits, size, mode = words.cols * 32 / width, width / scales.cols, None
    affine = (Form(bits, size) for bits in types.WIDTHS for size in types.GROUP_SIZES)
    for form in FLOAT_FORMS.values() if scales.codec == U8 else affine:
        if (form.bits, form.group_size) == (bits, size) and mode in (None, form.mode):
            return form
    raise RefoldError(
        f"{module}: {bits!r:.20} bits in groups of {size!r:.20}, with {scales.codec.name} scales, "
        f"is not an MLX type{f' of the mode {mode!r:.20}' if mode else ''}. That follows from the "
        f"config and the shapes {list(words.shape)} and {list(scales.shape)}."
    )


def _pack_module(
    module: str, form: Form, words: Tensor, scales: Tensor, offsets: Tensor | None
) -> Tensor:
    precision = types.precision_of(scales.codec) or BF16
    codec = MXFP4 if form.mode == "mxfp4" else types.stored_type(form, precision)
    shape = (*scales.shape[:-1], scales.cols * codec.block(1))
    numbers = {SCALES: scales} | ({} if offsets is None else {OFFSETS: offsets})
    if (offsets is not None) != (form.mode == AFFINE):
        raise RefoldError(f"{module}: only MLX's affine types have `biases`, and they all do.")
    if (
        len(shape) < 2
        or not words.size
        or words.shape != (*shape[:-1], shape[-1] * form.bits // 32)
        or {(t.shape, t.codec) for t in numbers.values()}
        != {(scales.shape, codec.planes[SCALES].codec)}
    ):
        raise RefoldError(
            f"{module}: the weight {words} and the scales {scales} are not {form.bits} bits in "
            f"groups of {form.group_size}, as the config says."
        )
    return Packed(shape, codec, {CODES: _Viewed(words, U8), **numbers})


def split_modules(tensors: Mapping[str, Tensor]) -> Tensors:
    """Return each quantized tensor as MLX's arrays: the inverse of `join_modules`."""
    stored: Tensors = {}
    for name, tensor in tensors.items():
        if not tensor.codec.quantized:
            stored[name] = tensor
            continue
        for key, plane in types.stored_planes(tensor).items():
            flat = _Viewed(plane, U32) if key == CODES else plane
            shaped = ops.reshape(flat, (*tensor.shape[:-1], flat.cols))
            own = name if key == CODES else f"{name.removesuffix(_WEIGHT)}.{key}"
            stored[own] = Sharer(shaped, plane.source) if isinstance(plane, Sharer) else shaped
    return stored


def settings_of(tensors: Mapping[str, Tensor]) -> Document | None:
    """Return a config's `quantization`: the commonest type, and each module that has another."""
    forms = {name: form for name, t in tensors.items() if (form := types.form_of(t.codec))}
    sizes: Counter[Form] = Counter()
    for name, form in forms.items():
        sizes[form] += tensors[name].size
    if not sizes:
        return None
    usual = max(sizes, key=sizes.__getitem__)
    others = {n.removesuffix(_WEIGHT): f.settings() for n, f in forms.items() if f != usual}
    return {**usual.settings(), **others}
