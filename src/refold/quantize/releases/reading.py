"""From a release's stored tensors to one tensor for each weight."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from refold.basics.errors import RefoldError, listed
from refold.catalog.strangers import CONV1D_MODULES, has_conv1d
from refold.model.job import Job
from refold.model.mapping.slots import slots
from refold.model.model import Model
from refold.model.roles import BIAS
from refold.model.rows import Table
from refold.quantize.releases import auto_round, bitsandbytes, compressed, fp8, gptq, modelopt
from refold.quantize.releases.scheme import (
    KEY,
    Module,
    Reader,
    Scheme,
    UnknownSchemeError,
    stated_scheme,
)
from refold.storage.folder import Source
from refold.tensors import ops
from refold.tensors.codec import BOOL, F32, FLOATS, I64
from refold.tensors.tensor import Tensor, Tensors


@dataclass(frozen=True)
class _Method:
    reader: Callable[[Scheme], Reader]
    scales_activations: bool = False
    turns_conv1d: bool = False  # whether it stores a Conv1D's weight as a Linear's
    # Returns what in the stored tensors contradicts the settings.
    contradiction: Callable[[Scheme, Mapping[str, Tensor]], str | None] | None = None


_FP8 = _Method(fp8.reader, scales_activations=True)
_MODELOPT = _Method(modelopt.reader, scales_activations=True)
_METHODS = {
    **dict.fromkeys(("fp8", "mxfp8", "fbgemm_fp8"), _FP8),
    "compressed-tensors": _Method(compressed.reader, scales_activations=True),
    **dict.fromkeys(("modelopt", "modelopt_fp4", "modelopt_mixed"), _MODELOPT),
    "gptq": _Method(gptq.gptq_reader, turns_conv1d=True, contradiction=gptq.wrong_format),
    "awq": _Method(gptq.awq_reader, turns_conv1d=True),
    **dict.fromkeys(
        ("auto-round", "intel/auto-round"), _Method(auto_round.reader, turns_conv1d=True)
    ),
    "bitsandbytes": _Method(bitsandbytes.reader, turns_conv1d=True),
}
OF_ACTIVATIONS = re.compile(
    r"(input|output|q|k|v|kv|prob)_(global_)?(scale|zero_point)|(\w+_)?activation_scale|qscale_act"
)
_OF_WEIGHTS = re.compile(r"weight[._].*(scale|zero|absmax|quant)|.*_scale_inv$|qzeros$|SCB$")
_SCALE_LIKE = re.compile("scale|absmax|zero|SCB")
_ONLY_IN_COPIES = "go only into a copy of the release, since decoded weights have no use for them"


def unpack_release(stored: Mapping[str, Tensor], model: Model, source: Source, job: Job) -> Tensors:
    """Stored tensors, with each quantized weight and its scales as one tensor named `*.weight`."""
    plain = all(tensor.codec in FLOATS or tensor.codec.quantized for tensor in stored.values())
    scheme = stated_scheme(model.config, None if plain else source, job.reads_values)
    if scheme is None:
        if not plain:
            _refuse_unstated(_modules(stored))
        return dict(stored)
    if scheme.method not in _METHODS:
        named = f"the quantization {scheme.method!r:.60}"
        raise UnknownSchemeError(named if scheme.method else f"a {KEY} without a quant_method")
    method = _METHODS[scheme.method]
    read = method.reader(scheme)
    turned = CONV1D_MODULES if method.turns_conv1d and has_conv1d(model.config) else ()
    tensors: Tensors = {}
    for module in _modules(stored):
        weights = read(module)
        if module.prefix.endswith(turned):
            weights = {leaf: ops.transpose(weight) for leaf, weight in weights.items()}
        tensors |= {module.prefix + leaf: weight for leaf, weight in weights.items()}
        for leaf, tensor in module.parts.items():
            name = module.prefix + leaf
            if method.scales_activations and OF_ACTIVATIONS.fullmatch(leaf):
                job.notes.add("info", f"Activation scales {_ONLY_IN_COPIES}", name)
            elif _is_stray(leaf, tensor, bool(weights)):
                raise UnknownSchemeError(
                    f"{scheme.method} with the tensor {name}, which belongs to no weight it knows"
                )
            else:
                tensors[name] = tensor
    if not any(tensor.codec.quantized for tensor in tensors.values()):
        text = f"The {KEY} names {scheme.method}, but no weight is quantized."
        job.notes.add("warning", f"{text} To remove it, give --dtype.")
    elif method.contradiction and (found := method.contradiction(scheme, stored)):
        job.notes.refuse("checkpoint_format", found)
    return tensors


def _modules(stored: Mapping[str, Tensor]) -> list[Module]:
    modules: dict[str, Module] = {}
    for name, tensor in stored.items():
        # bitsandbytes names its tensors as if the weight were a module.
        cut = (name.rfind(".weight.") + 1) or (name.rfind(".") + 1)
        prefix = name[:cut]
        if prefix not in modules:
            modules[prefix] = Module(prefix, {})
        modules[prefix].parts[name[cut:]] = tensor
    return list(modules.values())


def _may_be_codes(leaf: str, tensor: Tensor) -> bool:
    """Position ids are I64, and old models keep their attention masks under the name `bias`."""
    if tensor.codec in FLOATS or tensor.codec.quantized or tensor.codec in (I64, BOOL):
        return False
    return tensor.codec in fp8.FP8_TYPES or (len(tensor.shape) > 1 and leaf != "bias")


def _is_stray(leaf: str, tensor: Tensor, beside_weight: bool) -> bool:
    """Return whether a tensor that no reader took may change what a weight means."""
    if beside_weight and not leaf.endswith("bias"):
        return True
    return _may_be_codes(leaf, tensor) or bool(_OF_WEIGHTS.match(leaf))


def _refuse_unstated(modules: list[Module]) -> None:
    for module in modules:
        codes = [leaf for leaf, tensor in module.parts.items() if _may_be_codes(leaf, tensor)]
        if codes and (scales := list(filter(_SCALE_LIKE.search, module.parts))):
            raise UnknownSchemeError(
                f"{module.prefix}{codes[0]}: it has scales ({listed(scales, 2)}), and no {KEY} "
                f"says how they apply. State the scheme, as with --set {KEY}.quant_method=fp8"
            )


def without_zero_biases(tensors: Tensors, model: Model, table: Table, job: Job) -> Tensors:
    """AutoGPTQ gave every projection a bias, filled with zeros where the model has none."""
    biases = [
        bias
        for name, tensor in tensors.items()
        if tensor.codec.name.startswith(gptq.GPTQ)
        and (bias := name.removesuffix("weight") + "bias") in tensors
    ]
    if not biases:
        return tensors
    keys = [key for key in model.implied_keys() if key.part == BIAS]
    wanted = {slot.name for slot in slots(table, keys, model.geometry, model.layers)}
    idle = dict.fromkeys(name for name in biases if name not in wanted)
    for name in idle:
        zeros = tensors[name]
        if len(zeros.shape) != 1 or (job.reads_values and zeros.array(F32.dtype).any()):
            raise RefoldError(
                f"{name} is not all zeros, but the config gives this projection no bias. "
                "Correct the config, or override it with --set."
            )
        job.notes.add("info", f"Biases of zeros {_ONLY_IN_COPIES}", name)
    return {name: tensor for name, tensor in tensors.items() if name not in idle}


def decode_release(
    stored: Mapping[str, Tensor], model: Model, table: Table, source: Source, job: Job
) -> Tensors:
    """Unpack a release's tensors and fit them to the table, for a layout that has only one."""
    return without_zero_biases(unpack_release(stored, model, source, job), model, table, job)
