"""What slime's layer specs store otherwise than a table says."""

from refold.model.config import Facts
from refold.tensors import ops
from refold.tensors.tensor import Tensors

# Its indexer rotates the end of a head, and transformers' the start. slime_plugins/models/glm5.
_ROTATED = tuple(
    f".self_attention.{name}"
    for name in ("wq_b.weight", "wk.weight", "k_norm.weight", "k_norm.bias")
)


def has_its_names(stored: Tensors) -> bool:
    marks = (".linear_attn.", ".self_attention.q_norm.", ".self_attention.wq_b.")
    return any(mark in name for name in stored for mark in marks)


def move_rotated_rows(tensors: Tensors, facts: Facts, *, to_the_end: bool) -> Tensors:
    """Return the tensors, with the rotated rows of each of an indexer's heads at the other end."""
    if "index_head_dim" not in facts:
        return tensors
    size, rotated = facts["index_head_dim"], facts["qk_rope_head_dim"]
    first, moved = rotated if to_the_end else size - rotated, dict(tensors)
    for name, tensor in tensors.items():
        if name.endswith(_ROTATED) and tensor.shape and not tensor.shape[0] % size:
            heads = range(0, tensor.shape[0], size)
            spans = (range(at + a, at + b) for at in heads for a, b in ((first, size), (0, first)))
            moved[name] = ops.concat([ops.take(tensor, 0, span) for span in spans], 0)
    return moved
