"""NVIDIA ModelOpt's releases: FP8, MXFP8, NVFP4 and MXFP4, each weight under its usual name."""

from refold.quantize.releases import fp8
from refold.quantize.releases.scheme import Module, Reader, Scheme, UnknownSchemeError
from refold.tensors import ops
from refold.tensors.codec import F8_E4M3, FLOATS, U8
from refold.tensors.codecs import mxfp4, nvfp4
from refold.tensors.codecs.fp8 import BLOCK
from refold.tensors.codecs.scaled import grid
from refold.tensors.tensor import Tensor, Tensors

# Those that differ only in how they treat activations store their weights alike.
_ALGORITHMS = (
    *("fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "mxfp8", "mixed_precision", None),
    *("nvfp4", "w4a16_nvfp4", "w4a8_nvfp4_fp8", "mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_fp8"),
)
_WIDE_GROUP = 32  # of NVFP4 weights that meet FP8 activations


def reader(scheme: Scheme) -> Reader:
    scheme.choice("quant_algo", _ALGORITHMS)
    return _weights


def _weights(module: Module) -> Tensors:
    """Return a module's weights, in the type that its tensors show. A release may mix types."""
    if stacked := [leaf for leaf in module.parts if leaf.endswith("_weight_scale")]:
        raise UnknownSchemeError(f"modelopt with fused experts ({module.prefix}{stacked[0]})")
    codes, scales = module.parts.get("weight"), module.parts.get("weight_scale")
    if codes is None or codes.codec not in (U8, *fp8.FP8_TYPES):
        return {}
    exponents = scales is not None and scales.codec in fp8.EXPONENT_TYPES
    if codes.codec == U8 and exponents:
        return {"weight": fp8.mxfp4_weight(module, "weight", "weight_scale")}
    if codes.codec == U8:
        return {"weight": _nvfp4(module)}
    if scales is not None and len(scales.shape) == 4 and scales.shape[1::2] == (1, 1):
        module.parts["weight_scale"] = ops.reshape(scales, scales.shape[::2])
    return fp8.fp8_weights((1, mxfp4.BLOCK) if exponents else BLOCK, module, "_scale")


def _nvfp4(module: Module) -> Tensor:
    if (scales := module.parts.get("weight_scale")) and scales.codec in FLOATS:
        raise UnknownSchemeError(f"modelopt with packed integers ({module.prefix}weight)")
    packed = module.take_matrix("weight", (U8,))
    shape = (packed.rows, 2 * packed.cols)
    wide = scales is not None and scales.cols * _WIDE_GROUP == shape[1]
    group = _WIDE_GROUP if wide else nvfp4.GROUP
    local = module.take("weight_scale", (F8_E4M3,), grid(shape, (1, group)))
    overall, name = module.take_number("weight_scale_2"), f"{module.prefix}weight"
    return nvfp4.decode_weight(name, packed, local, overall, divides=False, group=group)
