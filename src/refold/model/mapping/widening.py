"""Tensors that a format holds in F32 only because its kernels demand it."""

from dataclasses import replace

from refold.model.model import Model
from refold.model.traits import Trait
from refold.tensors.codec import BF16, F16, F32, F64
from refold.tensors.computed import Cast, same_values
from refold.tensors.mapped import Mapped
from refold.tensors.notes import Notes
from refold.tensors.tensor import Tensor


def with_widened(model: Model) -> Model:
    """Mark every F32 tensor of the kinds that are never quantized as widened."""
    wide = (key for key, tensor in model.tensors.items() if tensor.codec == F32)
    return replace(model, widened=frozenset(k for k in wide if Trait.FLOAT32 in model.traits(k)))


def narrow_widened(model: Model, notes: Notes, *, reads_values: bool) -> Model:
    """Return widened tensors to the model's own type, where that is exact."""
    widened = [key for key in model.widened if model.tensors[key].codec == F32]
    if not widened or model.dtype in (F32, F64):
        return model
    if not reads_values:
        notes.add(
            "open", f"{len(widened)} F32 tensors go back to {model.dtype.name} where that is exact."
        )
        return model
    tensors = dict(model.tensors)
    for key in widened:
        # A quantized model does not say which 16-bit type it was made from.
        for codec in (model.dtype, *((BF16, F16) if model.main_codec.quantized else ())):
            narrow = Cast(tensors[key], codec, str(key))
            if _is_exact(narrow, tensors[key]):
                tensors[key] = narrow
                break
    return replace(model, tensors=tensors)


def as_wide_as_stored(model: Model) -> Model:
    """Undo `narrow_widened`, since a value map would not always give the same bytes again."""
    casts = ((key, model.tensors.get(key)) for key in model.widened)
    wide = {key: t.base for key, t in casts if isinstance(t, Cast) and t.base.codec == F32}
    return replace(model, tensors=model.tensors | wide)


def _is_exact(narrow: Tensor, wide: Tensor) -> bool:
    return wide.could_be(narrow) if isinstance(wide, Mapped) else same_values(wide, narrow)
