"""`--quant fp8`: the projections in block FP8, as DeepSeek and Qwen release them."""

import re
from collections.abc import Sequence
from dataclasses import replace

from refold.codecs.fp8 import BLOCK, BLOCK_FP8, SIDE
from refold.codecs.scaled import grid
from refold.errors import RefoldError
from refold.job import Job
from refold.lazy import ops
from refold.lazy.codec import FLOATS, Codec
from refold.lazy.tensor import Tensors
from refold.mapping.assembly import Entry
from refold.model.config import Config
from refold.model.model import Model
from refold.quantize.policy import TypePolicy
from refold.schemes import vllm
from refold.schemes.fp8 import SCALE_SUFFIX
from refold.schemes.reading import CONV1D_TYPES

# The last part of a module's name. These lists serve unknown architectures too, so they go by name.
_PROJECTIONS = re.compile(
    r"\w*proj\w*|w[123qkvo]\w*|W_pack|Wqkv|fc\w*|c_attn|c_fc|dense\w*|query_key_value"
)
_SENSITIVE = re.compile(r"eh_proj|weights_proj|in_proj_(a|b|ba)|dt_proj|x_proj")
_IN_A_LAYER = re.compile(r"\.\d+\.")
_OTHER_PARTS = re.compile(r"vision|visual|audio|projector|embed|router|head\b")
_HEAD = "lm_head"


def to_fp8(entries: Sequence[Entry], model: Model, job: Job) -> tuple[Tensors, Config]:
    """The stored tensors, and their `quantization_config`."""
    if model.config.get("model_type") in CONV1D_TYPES:
        raise RefoldError(
            "--quant fp8: transformers has no FP8 form of this model's Conv1D layers."
        )
    plain = TypePolicy(model, job, "hf")
    packed = TypePolicy(model, job, "hf", _holds)
    stored: Tensors = {}
    left_out = {_HEAD: None}  # a tied head is a module without a tensor
    quantized = False
    for entry in entries:
        if _is_projection(entry, model):
            tensors = _stored(entry, packed, job)
        else:
            tensors = {entry.name: plain.apply(entry)}
        if clashes := tensors.keys() & stored.keys():
            raise RefoldError(
                f"--quant fp8: the source holds {min(clashes)} already, beside a weight that is "
                "not FP8. Remove the tensor first."
            )
        stored |= tensors
        quantized |= len(tensors) > 1
        if len(tensors) == 1 and len(entry.tensor.shape) > 1:
            left_out[entry.name.rpartition(".")[0] or entry.name] = None
    if not quantized:
        raise RefoldError("--quant fp8: no tensor has the name and shape of a layer's projection.")
    fp8 = {name.removesuffix(SCALE_SUFFIX) for name in stored if name.endswith(SCALE_SUFFIX)}
    vllm.require_fused_alike(stored, fp8, "--quant fp8", job.notes)
    vllm.warn_of_split_blocks(stored, fp8, SIDE, job.notes)
    return stored, {
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "modules_to_not_convert": _without_parents(list(left_out), stored),
        "quant_method": "fp8",
        "weight_block_size": list(BLOCK),
    }


def _holds(codec: Codec) -> bool:
    return codec in (BLOCK_FP8, *FLOATS)


def _is_projection(entry: Entry, model: Model) -> bool:
    name, tensor = entry.name.removesuffix(".weight"), entry.tensor
    stacked = len(tensor.shape) == 3 and name == entry.name and ".experts." in name
    if not tensor.size or not (stacked or (len(tensor.shape) == 2 and name != entry.name)):
        return False
    if not (tensor.codec.quantized or tensor.codec in FLOATS) or (model.wrapper and not entry.keys):
        return False
    last = name.rpartition(".")[2]
    return bool(
        _PROJECTIONS.fullmatch(last)
        and _IN_A_LAYER.search(name)
        and not (_SENSITIVE.fullmatch(last) or _OTHER_PARTS.search(name))
    )


def _stored(entry: Entry, policy: TypePolicy, job: Job) -> Tensors:
    """The codes and the scales, unless the precision map asks for floats."""
    name, shape = entry.name, entry.tensor.shape
    # Blocks start afresh in each matrix of a stack.
    apart = len(shape) == 3 and shape[1] % SIDE
    matrices = ops.unstack(entry.tensor) if apart else [entry.tensor]
    typed = [policy.apply(replace(entry, tensor=matrix), BLOCK_FP8) for matrix in matrices]
    planes = [found for tensor in typed if (found := tensor.planes())]
    if not planes:
        return {name: ops.reshape(ops.stack(typed), shape)}
    if any(size > SIDE and size % SIDE for size in shape[-2:]):
        text = (
            "These have short blocks at an edge, and transformers' decoder for the CPU takes all "
            "blocks to be of one size, so it fails or misreads them"
        )
        job.notes.add("warning", text, name)
    if len(shape) == 3:
        text = "These are fused experts, whose scales transformers' decoder for the CPU ignores"
        job.notes.add("warning", text, name)
    codes, scales = (ops.stack([each[plane] for each in planes]) for plane in ("codes", "scales"))
    return {
        name: ops.reshape(codes, shape),
        name + SCALE_SUFFIX: ops.reshape(scales, grid(shape, BLOCK)),
    }


def _without_parents(modules: list[str], stored: Tensors) -> list[str]:
    """Naming a module leaves out all that it holds, so one with FP8 inside must not be named."""
    parents = {
        name[: dot.start()]
        for name in stored
        if name.endswith(SCALE_SUFFIX)
        for dot in re.finditer(r"\.", name)
    }
    return [module for module in modules if module not in parents]
