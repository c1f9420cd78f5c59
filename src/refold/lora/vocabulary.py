"""The embedding and the head of a model whose adapter added tokens, or trained only a few."""

import re
from collections.abc import Mapping

import numpy as np

from refold.lazy import ops
from refold.lazy.arrays import cast
from refold.lazy.codec import F64
from refold.lazy.computed import CHUNK
from refold.lazy.leaves import InMemory
from refold.lazy.tensor import Tensor, tiles
from refold.lora.merge_by_name import in_a_layer
from refold.model.adapter import Adapter, Target, TrainedTokens
from refold.model.roles import EMBED, HEAD, Key

_END = re.compile(r"embed|head|wte|output|decoder|predictions")


def vocabulary_tensors(tensors: Mapping[Target, Tensor], size: int) -> list[Target]:
    """Return the tensors that have a row for each of `size` tokens."""

    def is_an_end(target: Target) -> bool:
        if isinstance(target, Key):
            return target.role in (EMBED.role, HEAD.role)
        return bool(_END.search(target)) and "pos" not in target and not in_a_layer(target)

    return [t for t, tensor in tensors.items() if tensor.shape[:1] == (size,) and is_an_end(t)]


def implied_size(adapter: Adapter, size: int) -> int:
    """Return the size of the vocabulary, grown if tokens were trained beyond its end."""
    needed = max((max(tokens.ids) + 1 for tokens in adapter.tokens.values()), default=0)
    if needed <= size:
        return size
    ends = (u for target, u in adapter.updates.items() if not in_a_layer(target))
    return max([needed, *(update.shape[0] for update in ends)])


def resized(tensor: Tensor, size: int, reads_values: bool) -> Tensor:
    """Return a float tensor cut to `size` rows, or continued with the mean of its rows.

    That is where transformers starts new rows, to within a tiny noise.
    """
    rows = tensor.shape[0]
    if size <= rows:
        return ops.take(tensor, 0, range(size))
    table = ops.reshape(tensor, (rows, tensor.size // rows))
    total = np.zeros(table.cols)
    for band, span in tiles(rows, table.cols, CHUNK) if reads_values else ():
        total[span.start : span.stop] += table.read(band, span, F64.dtype).sum(axis=0)
    mean = InMemory(cast(total[None] / rows, tensor.codec.value_type))
    filling = ops.take(mean, 0, np.zeros(size - rows, np.int64))
    return ops.concat([tensor, ops.reshape(filling, (size - rows, *tensor.shape[1:]))], 0)


def with_tokens(table: Tensor, tokens: TrainedTokens) -> Tensor:
    """Return `table` with the rows of the trained tokens replaced."""
    order = np.arange(table.rows)
    order[list(tokens.ids)] = table.rows + np.arange(len(tokens.ids))
    return ops.take(ops.concat([table, tokens.rows], 0), 0, order)
