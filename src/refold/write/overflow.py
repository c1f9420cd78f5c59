"""A finite value never becomes infinite, unless the user accepts that."""

from collections.abc import Collection

from refold.model.options import Options
from refold.tensors.cast_losses import OVERFLOW
from refold.tensors.codec import F16, Codec
from refold.tensors.notes import Notes
from refold.tensors.tally import Tally


def refuse_overflows(tally: Tally, codec: Codec, remedy: str, notes: Notes) -> None:
    """Refuse the overflows of a tile of this type at once, and not after hours of work."""
    cause = f"Values are too large for {codec.name}, and become infinite."
    text = f"{cause} {remedy if codec == F16 else 'Check the source, or choose a wider type.'} In"
    for what, tensor in tally:
        if what == OVERFLOW:
            notes.refuse("overflow", text, tensor)
            notes.require_accepted()


def bf16_remedy(options: Options, quants: Collection[str]) -> str:
    """Return how this job would store BF16 in place of F16. `quants` are those of its layout."""
    twin = (options.quant or "").replace("f16", "bf16")
    if options.quant is None and options.fit is None and options.precision is None:
        return "BF16 holds them: give --dtype bf16."
    if twin != options.quant and twin in quants:
        return f"BF16 holds them: give --quant {twin}."
    return "BF16 and F32 hold them: choose one of those with --precision, or another --quant."
