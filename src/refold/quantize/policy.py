"""Which type each output tensor gets, and what that loses."""

from collections.abc import Callable
from functools import cached_property

from refold.basics.errors import RefoldError, listed
from refold.model.job import Job
from refold.model.mapping.assembly import Entry
from refold.model.model import Model
from refold.model.traits import Trait, layer_in_name
from refold.quantize.importance import Importance, estimated_importance, mtp_layers
from refold.tensors.codec import BF16, F32, F64, FLOATS, BlockCodec, Codec, Scalar
from refold.tensors.codecs.ggml.encoders import ENCODABLE
from refold.tensors.codecs.ggml.types import GgmlCodec
from refold.tensors.codecs.ternary import TQ_BLOCK, TQ_TYPES, Ternary
from refold.tensors.computed import Cast, Shifted
from refold.tensors.packed import encode
from refold.tensors.tensor import Tensor
from refold.tensors.views import Concat, Reshaped, Take

Holds = Callable[[Codec], bool]


def scalars_only(codec: Codec) -> bool:
    return not codec.quantized


class TypePolicy:
    """`holds` says which types the target can store."""

    def __init__(self, model: Model, job: Job, layout: str, holds: Holds = scalars_only) -> None:
        self.job, self.layout, self.holds, self.widened = job, layout, holds, model.widened
        self.f32_is_deliberate = model.main_codec not in (F32, F64)
        self._model = model
        self._importance = Importance(job.imatrix, model) if job.imatrix else None

    def importance(self, entry: Entry) -> Tensor | None:
        """Returns the weight of each column, in one row or in one for each expert.

        It is that of `--imatrix`, or else an estimate if a rule asks for one.
        """
        collected = self._importance.of(entry) if self._importance else None
        rules = self.job.precision
        if collected is not None or not (rules and rules.estimates_importance(entry)):
            return collected
        estimate = estimated_importance(self._model, entry.tensor.cols)
        if estimate is None or not entry.traits & (Trait.HEAD | Trait.LOOKUP):
            raise RefoldError(
                f"{entry.name}: `importance: estimated` is only for the head, or a tied "
                "embedding, of a model with a last norm."
            )
        return estimate

    def apply(self, entry: Entry, preset: Codec | None = None) -> Tensor:
        """Give a tensor the type of the map's rule, `preset` or `--dtype`, or keep its own."""
        ruled = self.job.precision.choose(entry) if self.job.precision else None
        if ruled is not None and not self._takes(ruled):
            raise RefoldError(
                f"{entry.name}: the {self.layout} layout cannot store this tensor as "
                f"{ruled.name}. Change the precision map, or add the --quant that allows it."
            )
        return self.store(entry, ruled or preset or self.default(entry))

    def default(self, entry: Entry) -> Codec:
        codec, dtype = entry.tensor.codec, self.job.options.dtype
        if not codec.quantized and codec not in FLOATS:
            return codec
        kept = self._model.kept_in_f32
        if kept is None:
            keeper, deliberate = "source", self.f32_is_deliberate
            deliberate = deliberate and self.widened.isdisjoint(entry.keys)
        else:
            keeper, deliberate = "base", not kept.isdisjoint((entry.name, *entry.keys))
        if dtype and deliberate and codec == F32 != dtype:
            self.job.notes.add("info", f"Kept in F32, as the {keeper} keeps them", entry.name)
        elif dtype:
            return dtype
        return codec if self._takes(codec) and _as_stored(entry.tensor) else BF16

    def store(self, entry: Entry, codec: Codec) -> Tensor:
        """Return the tensor in exactly this type.

        A ternary student goes into TQ blocks where it must.
        """
        if isinstance(codec, Ternary) and (codec.group_size == TQ_BLOCK or not self.holds(codec)):
            return self._export_student(entry.name, self._convert(entry, codec), codec.container)
        if isinstance(entry.tensor.codec, Ternary) and codec in TQ_TYPES:
            return self._export_student(entry.name, self._convert(entry, entry.tensor.codec), codec)
        return self._convert(entry, codec)

    def _takes(self, codec: Codec) -> bool:
        return self.holds(codec) or (isinstance(codec, Ternary) and self.holds(codec.container))

    def _export_student(self, name: str, student: Tensor, container: Codec) -> Tensor:
        from refold.tensors.codecs.ternary_arrays import export

        step = f"{student.codec.name} as {container.name}"
        self.job.notes.add("info", f"Packed {step}, which is exact", name)
        return export(name, student, container)

    def _convert(self, entry: Entry, codec: Codec) -> Tensor:
        name, tensor, note = entry.name, entry.tensor, self.job.notes.add
        if codec != F32 and (offset := _offset(tensor)):
            note("lossy", f"Added {offset:g} to norms and rounded to {codec.name}", name)
        if codec == tensor.codec and _as_stored(tensor):
            return tensor
        step = f"{tensor.codec.name} to {codec.name}"
        if isinstance(codec, GgmlCodec) and not codec.encodable:
            raise RefoldError(
                f"{name}: refold can keep {codec.name} blocks but cannot make them. Choose "
                f"from {listed(ENCODABLE, 30)}, or start from a file made by llama-quantize."
            )
        if isinstance(codec, BlockCodec):
            note(
                "lossy", f"{'Requantized' if tensor.codec.quantized else 'Quantized'} {step}", name
            )
            if rounding := self.job.rounding:
                collected = self._importance.of(entry) if self._importance else None
                if claimed := rounding.claim(entry, codec, collected):
                    return claimed
            return encode(tensor, codec, name, self._importance_for(entry, codec))
        if not isinstance(codec, Scalar):
            raise RefoldError(f"{name}: refold reads {codec.name} but cannot write it.")
        verb = "Decoded" if tensor.codec.quantized else "Cast"
        if tensor.codec.exact_in(codec):
            note("info", f"{verb} {step}, which is exact", name)
        else:
            note("lossy", f"{verb} {step}, which rounds", name)
        return Cast(tensor, codec, name)

    def _importance_for(self, entry: Entry, codec: Codec) -> Tensor | None:
        if not codec.uses_importance:
            return None
        importance = self.importance(entry)
        if importance is None and self.job.imatrix and not codec.needs_importance:
            # llama-imatrix leaves out the embedding and MTP layers, and by default the head.
            in_layer = entry.name.startswith("blk.") or any(k.layer is not None for k in entry.keys)
            text = "Not in --imatrix, and so quantized without it"
            is_odd = in_layer and not self._is_in_mtp_layer(entry)
            self.job.notes.add("warning" if is_odd else "info", text, entry.name)
        return importance

    def _is_in_mtp_layer(self, entry: Entry) -> bool:
        return Trait.MTP in entry.traits or layer_in_name(entry.name) in self._mtp_layers

    @cached_property
    def _mtp_layers(self) -> set[int]:
        return mtp_layers(self._model.extras)


def _as_stored(tensor: Tensor) -> bool:
    """Return whether the tensor can be written in its own type without encoding anything."""
    return not tensor.codec.quantized or tensor.planes() is not None


def _offset(tensor: Tensor) -> float:
    """Return the positive constant that was added to a norm on its way here."""
    while len(tensor.shape) <= 1 and isinstance(tensor, Take | Reshaped | Concat):
        tensor = tensor.parts[0] if isinstance(tensor, Concat) else tensor.base
    return max(tensor.amount, 0.0) if isinstance(tensor, Shifted) else 0.0
