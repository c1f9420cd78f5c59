"""The names that `--quant` and `--set` have for a quantized release."""

FP8, FP8_CHANNEL, MXFP8, NVFP4, LIKE_BASE = "fp8", "fp8-channel", "mxfp8", "nvfp4", "base"
GROUP_SIZE, ACTIVATIONS = "group_size", "activation_scheme"
METHOD, SCALE_FORMAT = "quant_method", "scale_fmt"
COMPRESSED_TENSORS, POWERS_OF_TWO = "compressed-tensors", "ue8m0"
# Each type, with the `--set` keys that belong to it.
QUANTS: dict[str, tuple[str, ...]] = {
    FP8: (METHOD, SCALE_FORMAT),
    FP8_CHANNEL: (ACTIVATIONS,),
    MXFP8: (METHOD,),
    "int4": (GROUP_SIZE,),
    "int8": (GROUP_SIZE,),
    NVFP4: (),
    LIKE_BASE: (),
}
