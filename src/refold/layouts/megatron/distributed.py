"""The `torch_dist` format, in which tensors are whole, and layers and experts are often stacked."""

import re
from collections.abc import Iterator, Sequence

from refold.basics import limits
from refold.basics.errors import RefoldError
from refold.containers.distcp import DistributedCheckpoint
from refold.containers.state_dict import is_training_state
from refold.model.parts.positions import FULL, SLIDING
from refold.spellings.megatron import names
from refold.tensors import ops
from refold.tensors.tensor import Tensor, Tensors

# Where a number would stand in a name, if the first axis did not stand for it; and its limit.
_STACKED = (
    (re.compile(r"decoder\.(?:\w*layers|deepstack_merger_list)\.(?!\d)"), limits.LAYERS),
    (re.compile(r"\.experts\.experts\.(?!\d)"), limits.EXPERTS),
)
# Where attention has other shapes in sliding layers, each kind has a stack and a name of its own.
_OF_A_KIND = re.compile(r"^decoder\.layers\.(\d+\.)?self_attention_(sliding|global)\.")
_AMONG_ITS_KIND = re.compile(r"^decoder\.(sliding|global)_layers\.(\d+)\.")


def weight_names(saved: DistributedCheckpoint) -> list[str]:
    return [n for n in saved.names if not (is_training_state(n) or names.is_bookkeeping(n))]


def unstack(stored: Tensors) -> Tensors:
    """Return each layer's and each expert's tensors under names of their own.

    Layers that are stacked by kind are numbered among their kind, until `number_by_layer`.
    """

    def plain(name: str) -> str:
        return _OF_A_KIND.sub(_name_stack, names.strip_prefixes(name))

    def every_tensor() -> Iterator[tuple[str, Tensor]]:
        each = (one for name, tensor in stored.items() for one in _unstack(plain(name), tensor))
        for count, one in enumerate(each):
            if count > limits.TENSORS:
                raise RefoldError(
                    f"The checkpoint is over the limit of {limits.TENSORS:,} tensors."
                )
            yield one

    return names.unique(every_tensor())


def _name_stack(match: re.Match[str]) -> str:
    stack = f"layers.{match[1]}" if match[1] else f"{match[2]}_layers."
    return f"decoder.{stack}self_attention."


def number_by_layer(stored: Tensors, kinds: Sequence[str]) -> Tensors:
    """Return the tensors under the numbers of their layers, given the kind of each layer."""
    peers = {kind: [n for n, own in enumerate(kinds) if own == kind] for kind in (SLIDING, FULL)}

    def number(match: re.Match[str]) -> str:
        layers, nth = peers[SLIDING if match[1] == "sliding" else FULL], int(match[2])
        return f"decoder.layers.{layers[nth]}." if nth < len(layers) else match[0]

    return names.unique((_AMONG_ITS_KIND.sub(number, name), t) for name, t in stored.items())


def _unstack(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    for place, most in _STACKED:
        # A factor of an adapter that all experts share may have no axis for them.
        is_shared = most == limits.EXPERTS and ".adapter.linear_" in name and len(tensor.shape) == 2
        if (match := place.search(name)) and not is_shared:
            if len(tensor.shape) < 2 or not tensor.size or tensor.shape[0] > most:
                raise RefoldError(f"{name:.200}: {list(tensor.shape)} cannot be a stack's shape.")
            for number, part in enumerate(ops.unstack(tensor)):
                yield from _unstack(f"{name[: match.end()]}{number}.{name[match.end() :]}", part)
            return
    yield name, tensor
