"""What vLLM needs of a quantized release, since it joins some projections into one matrix."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from refold.basics.errors import RefoldError, listed
from refold.tensors.notes import Notes
from refold.tensors.tensor import Tensor

# vLLM finds them by these names, and stacks their rows in this order.
_JOINED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
)
_EXPERT = re.compile(r"(.*\.experts)\.\d+\.\w+\.weight")


def joined_weights(names: Collection[str]) -> Iterator[list[str]]:
    """Yield each set of weights that vLLM makes one matrix of."""
    for module in dict.fromkeys(name.rsplit(".", 2)[0] for name in names):
        for parts in _JOINED:
            found = [name for part in parts if (name := f"{module}.{part}.weight") in names]
            if len(found) > 1:
                yield found


def require_fused_alike(
    names: Collection[str], quantized: Collection[str], flag: str, notes: Notes
) -> None:
    """Refuse to quantize only a part of a joined matrix, and warn of that among experts."""
    for parts in joined_weights(names):
        spared = [name for name in parts if name not in quantized]
        if 0 < len(spared) < len(parts):
            raise RefoldError(
                f"{flag}: {listed(spared)} would be left in floats, but not "
                f"{listed(name for name in parts if name in quantized)}. vLLM joins them into one "
                "matrix, and would not load that. Leave out all of them, or none."
            )
    kinds: dict[str, set[bool]] = defaultdict(set)
    for name in names:
        if expert := _EXPERT.fullmatch(name):
            kinds[expert[1]].add(name in quantized)
    for layer in (layer for layer, found in kinds.items() if len(found) > 1):
        text = "vLLM needs one type for all the experts of a layer, and these have two"
        notes.add("warning", text, layer)


def warn_of_split_blocks(quantized: Mapping[str, Tensor], side: int, notes: Notes) -> None:
    """Warn where a block of a joined matrix would hold rows of two weights."""
    for *leading, _ in joined_weights(quantized):
        for name in (name for name in leading if quantized[name].rows % side):
            text = (
                f"vLLM joins these to the next projection, and since {side} does not divide their "
                "rows it refuses the model or applies scales to the wrong rows"
            )
            notes.add("warning", text, name)
