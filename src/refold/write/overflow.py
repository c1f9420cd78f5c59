"""A finite value never becomes infinite, unless the user accepts that."""

from collections.abc import Collection

from refold.model.options import Options
from refold.tensors.cast_losses import OVERFLOW
from refold.tensors.codec import BF16, F32
from refold.tensors.notes import Notes
from refold.tensors.tally import Tally


def refuse_overflows(tally: Tally, remedy: str, notes: Notes) -> None:
    """Refuse the overflows that a tile shows at once, and not after hours of work."""
    for what, tensor in tally:
        if what == OVERFLOW:
            text = f"Values are too large for their new type, and become infinite. {remedy} In"
            notes.refuse("overflow", text, tensor)
            notes.require_accepted()


def overflow_remedy(options: Options, quants: Collection[str]) -> str:
    """Return how this job would store BF16 in place of F16. `quants` are those of its layout."""
    twin, wider = (options.quant or "").replace("f16", "bf16"), "BF16 has a wider range than F16"
    if options.dtype in (BF16, F32) or options.quant in ("bf16", "f32"):
        return "No trained weight is that large, so check the source."
    if options.quant is None and not options.fit and options.precision is None:
        return f"{wider}: give --dtype bf16."
    if twin != options.quant and twin in quants:
        return f"{wider}: give --quant {twin}."
    return f"{wider}: choose it or F32 with --precision, or give another --quant."
