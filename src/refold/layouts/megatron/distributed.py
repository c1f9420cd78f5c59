"""The `torch_dist` format, in which tensors are whole, and layers and experts are often stacked."""

import re
from collections.abc import Iterator

from refold.basics import limits
from refold.basics.errors import RefoldError
from refold.containers.distcp import DistributedCheckpoint
from refold.containers.state_dict import is_training_state
from refold.spellings.megatron import names
from refold.tensors import ops
from refold.tensors.tensor import Tensor, Tensors

# Where a number would stand in a name, if the first axis did not stand for it; and its limit.
_STACKED = (
    (re.compile(r"^decoder\.layers\.(?!\d)"), limits.LAYERS),
    (re.compile(r"\.experts\.experts\.(?!\d)"), limits.EXPERTS),
)


def weight_names(saved: DistributedCheckpoint) -> list[str]:
    return [n for n in saved.names if not (is_training_state(n) or names.is_bookkeeping(n))]


def numbered(stored: Tensors) -> Tensors:
    """Each layer's and each expert's tensors under names of their own."""

    def every_tensor() -> Iterator[tuple[str, Tensor]]:
        each = (one for name, t in stored.items() for one in _unstacked(names.unprefixed(name), t))
        for count, one in enumerate(each):
            if count > limits.TENSORS:
                raise RefoldError(
                    f"The checkpoint is over the limit of {limits.TENSORS:,} tensors."
                )
            yield one

    return names.unique(every_tensor())


def _unstacked(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    for place, most in _STACKED:
        if match := place.search(name):
            if len(tensor.shape) < 2 or not tensor.size or tensor.shape[0] > most:
                raise RefoldError(f"{name:.200}: {list(tensor.shape)} cannot be a stack's shape.")
            for number, part in enumerate(ops.unstack(tensor)):
                yield from _unstacked(f"{name[: match.end()]}{number}.{name[match.end() :]}", part)
            return
    yield name, tensor
