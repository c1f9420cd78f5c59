"""The values of ggml blocks, by the formula in `formats`."""

from collections.abc import Mapping

import numpy as np

from refold.tensors.codec import BF16, F32, DType
from refold.tensors.codecs.ggml.field_kernels import look_up_entries, scale_levels
from refold.tensors.codecs.ggml.formats import Codebook, Format, format_of
from refold.tensors.index import Array


def decode_blocks(name: str, blocks: Array, dtype: DType) -> Array:
    """Return a row of values for each block, in bf16 if that is `dtype`, and otherwise in f32."""
    form = format_of(name)
    out = np.empty((len(blocks), form.values), dtype if dtype == BF16.dtype else F32.dtype)
    for batch in form.batches(len(blocks)):
        _decode(form, blocks[batch], out[batch].ravel())
    return out


def _decode(form: Format, blocks: Array, out: Array) -> None:
    with np.errstate(invalid="ignore"):  # a scale may be infinite, and a sub-scale 0
        fields = {key: field.read(blocks) for key, field in form.fields.items()}
        scales = _product(fields, "scales")
        offsets = _product(fields, "offsets") if "offsets" in fields else None
    levels = fields["codes"].ravel()
    if form.codebook:
        levels = _levels(levels, fields, form.codebook)
        scales *= np.float32(form.codebook.unit)
    scale_levels(levels, scales, offsets, out, size=len(levels) // len(scales))


def _product(fields: Mapping[str, Array], key: str) -> Array:
    if f"sub{key}" not in fields:
        return fields[key].ravel()
    product = fields[f"sub{key}"].astype(np.float32)
    product *= fields[key]
    return product.ravel()


def _levels(codes: Array, fields: Mapping[str, Array], codebook: Codebook) -> Array:
    """Return each value's multiple of the codebook's unit, which is also the size of a delta."""
    words = codebook.levels.view(f"u{codebook.levels.shape[1]}").ravel()
    entries = np.empty(len(codes), words.dtype)
    look_up_entries(words, codes, entries)
    levels = entries.view(np.int8)
    if "signs" in fields:
        levels *= fields["signs"].ravel()
    if "deltas" in fields:
        levels += np.repeat(fields["deltas"].ravel(), len(levels) // fields["deltas"].size)
    return levels
