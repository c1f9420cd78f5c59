"""MLC's quantization names, and how each stores a matrix as words and scales."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

from refold.basics.errors import RefoldError
from refold.model.mapping.assembly import Entry
from refold.model.mapping.slots import Slot
from refold.model.roles import EMBED, Key
from refold.quantize.policy import TypePolicy
from refold.tensors import ops
from refold.tensors.codec import BF16, F16, F32, Scalar
from refold.tensors.codecs.mlc_groups import Q3F16, Q4BF16, Q4F16, Q4F32, SCALES, GroupCodec
from refold.tensors.computed import Cast
from refold.tensors.packed import Packed
from refold.tensors.tensor import Planes, Shape, Tensors

# MLC knows a head by its name, so it quantizes one that is called `output` as any other matrix.
_HEAD_NAMES = ("lm_head.weight", "lm_head.linear.weight")
_TABLES = (EMBED.role, "positions", "token_types")
_WIDEST_ROUTER = 256  # MLC knows a router by a name that ends in `gate`, and so few outputs


@dataclass(frozen=True)
class Scheme:
    name: str
    dtype: Scalar  # of everything that is not quantized
    codec: GroupCodec | None = None
    transposed: bool = False  # words and scales are [inputs, outputs], except an embedding's
    spares_ends: bool = False  # the embedding and the head stay floats

    def pack(self, entries: Sequence[Entry], policy: TypePolicy, in_f32: Container[str]) -> Tensors:
        """Return the stored tensors. The roles `in_f32` have that type under every scheme."""
        stored: Tensors = {}
        for entry in entries:
            codec = self._codec_of(entry.name, entry.keys[0], entry.tensor.shape)
            if codec and self.transposed and len(entry.tensor.shape) > 2:
                raise RefoldError(
                    f"MLC cannot hold experts as {self.name}. Give --quant {self.name[:-1]}1."
                )
            tensor = policy.store(
                entry, F32 if entry.keys[0].role in in_f32 else codec or self.dtype
            )
            if codec is None:
                stored[entry.name] = tensor
                continue
            for plane, part in (tensor.planes() or {}).items():
                part = ops.reshape(part, (*tensor.shape[:-1], part.cols))
                turned = ops.transpose(part) if self._transposes(entry.keys[0]) else part
                stored[_plane_name(entry.name, plane)] = turned
        return stored

    def unpack(self, stored: Tensors, found: Sequence[Slot]) -> Tensors:
        """Padding hides the length of a row, so each matrix takes its shape from its slot."""
        tensors = dict(stored)
        for slot in found:
            codec = self._codec_of(slot.name, slot.keys[0], slot.shape)
            if codec and all(_plane_name(slot.name, plane) in stored for plane in codec.planes):
                if slot.name in stored:
                    raise RefoldError(f"{slot.name} is stored both quantized and not.")
                tensors[slot.name] = Packed(slot.shape, codec, self._planes(slot, codec, tensors))
        return tensors

    def _planes(self, slot: Slot, codec: GroupCodec, tensors: Tensors) -> Planes:
        """Takes them out of `tensors`."""
        planes, turned = {}, self._transposes(slot.keys[0])
        for plane_name, plane in codec.planes.items():
            name = _plane_name(slot.name, plane_name)
            shape = (*slot.shape[:-2], *plane.shape(*slot.shape[-2:]))[:: -1 if turned else 1]
            part = tensors.pop(name)
            if plane_name == SCALES and (part.codec, plane.codec) == (BF16, F32):
                part = Cast(part, F32, name)  # MLC's writer halves every float32
            if (part.shape, part.codec) != (shape, plane.codec):
                raise RefoldError(
                    f"{name} is {part.codec.name} {list(part.shape)}, but {self.name} and the "
                    f"config imply {plane.codec.name} {list(shape)}. Correct mlc-chat-config.json."
                )
            planes[plane_name] = (
                ops.transpose(part) if turned else ops.reshape(part, (part.rows, part.cols))
            )
        return planes

    def _codec_of(self, name: str, key: Key, shape: Shape) -> GroupCodec | None:
        """Return the codec of a linear layer, an embedding or a stack of experts, or else None."""
        is_matrix = len(shape) > 1 and name.endswith(".weight")
        is_router = name.endswith("gate.weight") and shape[0] <= _WIDEST_ROUTER
        spared = self.spares_ends and (key.role in _TABLES or name in _HEAD_NAMES)
        return self.codec if is_matrix and not (is_router or spared) else None

    def _transposes(self, key: Key) -> bool:
        return self.transposed and key.role not in _TABLES


def _plane_name(weight: str, plane: str) -> str:
    return weight.removesuffix("weight") + plane


SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("q0f16", F16),
        Scheme("q0bf16", BF16),
        Scheme("q0f32", F32),
        Scheme("q4f16_0", F16, Q4F16, transposed=True),
        Scheme("q4f16_1", F16, Q4F16),
        Scheme("q4f16_2", F16, Q4F16, spares_ends=True),
        Scheme("q4bf16_0", BF16, Q4BF16, transposed=True),
        Scheme("q4bf16_1", BF16, Q4BF16),
        Scheme("q4f32_1", F32, Q4F32),
        Scheme("q3f16_0", F16, Q3F16, transposed=True),
        Scheme("q3f16_1", F16, Q3F16),
    )
}
