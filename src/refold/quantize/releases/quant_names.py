"""The names that `--quant` and `--set` have for a quantized release."""

FP8, FP8_CHANNEL, NVFP4, LIKE_BASE = "fp8", "fp8-channel", "nvfp4", "base"
GROUP_SIZE, ACTIVATIONS = "group_size", "activation_scheme"
# Each type, with the `--set` keys that belong to it.
QUANTS: dict[str, tuple[str, ...]] = {
    FP8: (),
    FP8_CHANNEL: (ACTIVATIONS,),
    "int4": (GROUP_SIZE,),
    "int8": (GROUP_SIZE,),
    NVFP4: (),
    LIKE_BASE: (),
}
