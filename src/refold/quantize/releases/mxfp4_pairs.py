"""MXFP4 as GPT-OSS stores it: a tensor ending in `blocks`, and its twin ending in `scales`."""

from collections.abc import Mapping, Sequence

from refold.basics.errors import RefoldError
from refold.model.job import Job
from refold.model.mapping.assembly import Entry
from refold.model.model import Model
from refold.model.traits import Trait
from refold.quantize.policy import TypePolicy
from refold.tensors import ops
from refold.tensors.codec import U8
from refold.tensors.codecs.mxfp4 import BLOCK, MXFP4
from refold.tensors.packed import Packed
from refold.tensors.tensor import Tensor


def _scales_name(blocks_name: str) -> str:
    return blocks_name.removesuffix("blocks") + "scales"


def join_pairs(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return each pair as one packed tensor, under the name of its blocks."""
    tensors = dict(stored)
    for name, blocks in stored.items():
        if not name.endswith(("_blocks", ".blocks")):
            continue
        scales = tensors.pop(_scales_name(name), None)
        if scales is None:
            raise RefoldError(f"{name} has no {_scales_name(name)}. A shard may be missing.")
        fit = scales.shape and blocks.shape == (*scales.shape, BLOCK // 2)
        if not fit or {blocks.codec, scales.codec} != {U8}:
            raise RefoldError(f"{name} is not MXFP4: {blocks} does not go with scales {scales}.")
        rows = ops.reshape(blocks, (scales.rows, scales.cols * BLOCK // 2))
        shape = (*scales.shape[:-1], scales.cols * BLOCK)
        tensors[name] = Packed(shape, MXFP4, {"blocks": rows, "scales": scales})
    return tensors


def split_pairs(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    stored = {}
    for name, tensor in tensors.items():
        planes = tensor.planes() if tensor.codec == MXFP4 else None
        if planes is None:
            stored[name] = tensor
            continue
        shape = (*tensor.shape[:-1], tensor.cols // BLOCK)
        stored[name] = ops.reshape(planes["blocks"], (*shape, BLOCK // 2))
        stored[_scales_name(name)] = ops.reshape(planes["scales"], shape)
    return stored


def _is_expert_weight(traits: Trait) -> bool:
    return Trait.EXPERT in traits and Trait.BIAS not in traits


def with_mxfp4_experts(
    entries: Sequence[Entry], model: Model, job: Job, layout: str
) -> dict[str, Tensor]:
    """Experts in MXFP4, and the rest in plain types."""
    plain = TypePolicy(model, job, layout)
    packed = TypePolicy(model, job, layout, lambda codec: codec == MXFP4)
    return {
        entry.name: packed.apply(entry, MXFP4)
        if _is_expert_weight(entry.traits)
        else plain.apply(entry)
        for entry in entries
    }


def experts_are_mxfp4(model: Model) -> bool:
    codecs = {t.codec for key, t in model.tensors.items() if _is_expert_weight(model.traits(key))}
    return codecs == {MXFP4}
