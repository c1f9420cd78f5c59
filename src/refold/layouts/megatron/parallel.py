"""How tensor-parallel ranks share a stored tensor.

Megatron cuts tensors after fusing them, and with more ranks than key/value heads the cut runs
through a head. So the rules here go by stored names, and not by the axes of roles.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from refold.errors import RefoldError
from refold.lazy import ops
from refold.lazy.tensor import Tensor


@dataclass(frozen=True)
class Cut:
    """Each rank holds an equal slice along `axis` of each of the tensor's `parts`, in turn."""

    axis: int
    parts: int = 1

    def share(self, whole: Tensor, rank: int, ranks: int) -> Tensor:
        return ops.concat(self._slices(whole, self.parts * ranks)[rank::ranks], self.axis)

    def join(self, shares: Sequence[Tensor], name: str) -> Tensor:
        shape = shares[0].shape
        if not self.axis < len(shape) <= 2 or shape[self.axis] % self.parts or 0 in shape:
            raise RefoldError(f"{name}: {list(shape)} cannot be the shape of a rank's share.")
        by_part = zip(*(self._slices(share, self.parts) for share in shares), strict=True)
        return ops.concat([piece for pieces in by_part for piece in pieces], self.axis)

    def _slices(self, tensor: Tensor, count: int) -> list[Tensor]:
        size = tensor.shape[self.axis] // count
        return [ops.take(tensor, self.axis, range(i * size, (i + 1) * size)) for i in range(count)]


ROWS, COLUMNS, GATE_AND_UP = Cut(0), Cut(1), Cut(0, parts=2)

# By the end of a name, less the number of a grouped expert. Every other tensor is replicated.
_CUTS = {
    "word_embeddings.weight": ROWS,
    "output_layer.weight": ROWS,
    "linear_qkv.weight": ROWS,
    "linear_qkv.bias": ROWS,
    "core_attention.softmax_offset": ROWS,
    "linear_proj.weight": COLUMNS,
    "linear_fc1.weight": GATE_AND_UP,
    "linear_fc1.bias": GATE_AND_UP,
    "linear_fc2.weight": COLUMNS,
}
EXPERT = re.compile(r"(?<=\.local_experts\.)\d{1,6}(?=\.)|(?:(?<=\.weight)|(?<=\.bias))\d{1,6}$")


def cut_of(name: str, *, gated: bool = True) -> Cut | None:
    cut = _CUTS.get(".".join(name.rstrip("0123456789").split(".")[-2:]))
    return ROWS if cut == GATE_AND_UP and not gated else cut
