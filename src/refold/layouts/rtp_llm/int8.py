"""SmoothQuant's int8 kernels, with their scales and smoothers.

A kernel has the shape [inputs, outputs] of a float one, but the bytes of [outputs, inputs].
"""

from collections.abc import Sequence

from refold.basics.errors import RefoldError
from refold.model.model import Model
from refold.tensors import ops
from refold.tensors.codec import F32, FLOATS, I8
from refold.tensors.codecs.smoothquant import SMOOTHQUANT_INT8, SMOOTHQUANT_INT8_FOLDED
from refold.tensors.computed import Cast, join_replicas
from refold.tensors.packed import Packed
from refold.tensors.tensor import Tensor, Tensors

MARKER_FILE = "smoothquant.ini"  # its presence selects the engine's int8 kernels
KERNEL = ".kernel"
_SUFFIXES = {"codes": KERNEL, "scale": ".weight_only_quant_scale", "smoother": ".smoother"}
_SMOOTHED = (".attention_output_weight", ".intermediate_weight2")


def is_smoothquant(model: Model) -> bool:
    """Return whether every kernel is int8. The engine takes all or none, so a merge means none."""
    return all(
        tensor.codec in (SMOOTHQUANT_INT8, SMOOTHQUANT_INT8_FOLDED) and tensor.planes() is not None
        for key, tensor in model.tensors.items()
        if key.layer is not None and len(tensor.shape) == 2
    )


def pack_kernel(name: str, kernel: Tensor) -> Tensors:
    planes = ops.transpose(kernel).planes()
    assert planes is not None, name
    stored = {}
    for plane, part in planes.items():
        shape = kernel.shape if plane == "codes" else (part.size,)
        typed = part if part.codec in (I8, F32) else Cast(part, F32, name)
        stored[name.removesuffix(KERNEL) + _SUFFIXES[plane]] = ops.reshape(typed, shape)
    return stored


def unpack_kernels(ranks: Sequence[Tensors]) -> list[Tensors]:
    """Return each int8 kernel as one tensor with its scale and smoother."""
    ranks = [dict(stored) for stored in ranks]
    kernels = [n for n, t in ranks[0].items() if n.endswith(KERNEL) and t.codec not in FLOATS]
    if kernels and not any(name.endswith(_SUFFIXES["smoother"]) for name in ranks[0]):
        raise RefoldError(
            f"{kernels[0]} is {ranks[0][kernels[0]].codec.name}, packed for one kind of device. "
            "Of RTP-LLM's quantized checkpoints, refold reads only SmoothQuant's."
        )
    for name in kernels:
        _unpack(name.removesuffix(KERNEL), ranks)
    return ranks


def _unpack(base: str, ranks: Sequence[Tensors]) -> None:
    name, first = base + KERNEL, ranks[0][base + KERNEL]
    inputs, outputs = first.rows, first.cols
    codec = SMOOTHQUANT_INT8 if base.endswith(_SMOOTHED) else SMOOTHQUANT_INT8_FOLDED
    parts: dict[str, list[Tensor]] = {}
    for plane_name, plane in codec.planes.items():
        part_name, shape = base + _SUFFIXES[plane_name], plane.shape(outputs, inputs)
        parts[plane_name] = []
        for rank, stored in enumerate(ranks):
            part = stored.pop(part_name, None)
            if not part or (part.codec, part.size) != (plane.codec, shape[0] * shape[1]):
                raise RefoldError(
                    f"{part_name} of rank {rank} is missing, or is not the "
                    f"{shape[0] * shape[1]:,} {plane.codec.name} values of a SmoothQuant kernel."
                )
            parts[plane_name].append(ops.reshape(part, shape))
    if codec is SMOOTHQUANT_INT8:  # its inputs are split, so every rank has the whole scale
        parts["scale"] = [join_replicas(parts["scale"], base + _SUFFIXES["scale"])] * len(ranks)
    for rank, stored in enumerate(ranks):
        planes = {plane_name: each[rank] for plane_name, each in parts.items()}
        stored[name] = ops.transpose(Packed((outputs, inputs), codec, planes))
