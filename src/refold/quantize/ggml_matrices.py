"""Which of a GGUF's tensors llama.cpp quantizes, and what stands in for a type that won't fit."""

from refold.model.mapping.assembly import Entry
from refold.model.traits import Trait
from refold.quantize.presets_table import FALLBACKS, NEVER_QUANTIZED
from refold.tensors.codec import F16, FLOATS, BlockCodec, Codec
from refold.tensors.codecs.ggml import codec_named
from refold.tensors.codecs.ggml.mxfp4 import GGML_MXFP4
from refold.tensors.notes import Notes


def is_weight_matrix(entry: Entry) -> bool:
    """Return whether llama.cpp may quantize it, as it may not a norm, a bias or a router."""
    name = entry.name
    if entry.tensor.rows < 2 or (entry.keys and Trait.FLOAT32 in entry.traits):
        return False
    return name.endswith("weight") and not any(part in name for part in NEVER_QUANTIZED)


def holds_weights(codec: Codec) -> bool:
    return codec.quantized or codec in FLOATS


def ggml_codec(name: str) -> Codec:
    """Return the type that llama-quantize makes under this name."""
    return GGML_MXFP4 if name.lower() == "mxfp4" else codec_named(name)


def fits(codec: Codec, cols: int) -> bool:
    return not isinstance(codec, BlockCodec) or codec.fits(cols)


def fall_back(entry: Entry, wanted: Codec, notes: Notes, instead: str | None = None) -> Codec:
    """Return the wanted type, or the one that stands in where rows do not divide into blocks."""
    cols, name = entry.tensor.cols, wanted.name.lower()
    if not isinstance(wanted, BlockCodec) or wanted.fits(cols):
        return wanted
    smaller = ggml_codec(instead or FALLBACKS.get(name, name))
    fallback = smaller if fits(smaller, cols) else F16
    notes.add(
        "warning",
        f"Fell back to larger types, since rows of {cols} values do not divide into blocks of "
        f"{wanted.block(1)}",
        f"{entry.name} ({fallback.name} for {wanted.name})",
    )
    return fallback
