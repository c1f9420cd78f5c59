"""The embedding and the head of a model whose adapter added tokens, or trained only a few."""

from collections.abc import Mapping

import numpy as np

from refold.lora.stored_names import guessed_traits
from refold.model.adapter import Adapter, Target, TrainedTokens
from refold.model.model import Model
from refold.model.roles import EMBED, HEAD, Key
from refold.model.traits import Trait
from refold.tensors import ops
from refold.tensors.arrays import cast
from refold.tensors.codec import F64
from refold.tensors.computed import CHUNK
from refold.tensors.leaves import InMemory
from refold.tensors.tensor import Tensor, tiles


def vocabulary_tensors(model: Model, tensors: Mapping[Target, Tensor], size: int) -> list[Target]:
    """Return those of a model's `tensors` that have a row for each of `size` tokens."""

    def is_an_end(target: Target) -> bool:
        if isinstance(target, Key):
            return "vocab" in dict(model.geometry[target].axes.outputs)
        return _is_an_end_by_name(target)

    return [t for t, tensor in tensors.items() if tensor.shape[:1] == (size,) and is_an_end(t)]


def _is_an_end_by_name(target: Target) -> bool:
    traits = guessed_traits(target)
    return bool(traits & (Trait.LOOKUP | Trait.HEAD)) and Trait.OTHER_TOWER not in traits


def implied_size(adapter: Adapter, size: int) -> int:
    """Return the size of the vocabulary, grown if tokens were trained beyond its end."""
    needed = max((max(tokens.ids) + 1 for tokens in adapter.tokens.values()), default=0)
    if needed <= size:
        return size
    ends = (u for t, u in adapter.updates.items() if t in (EMBED, HEAD) or _is_an_end_by_name(t))
    return max([needed, *(update.shape[0] for update in ends)])


def resize_rows(tensor: Tensor, size: int, reads_values: bool) -> Tensor:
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
