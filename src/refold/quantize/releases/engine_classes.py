"""The model classes whose quantized weights an engine loads in a way of their own."""

from collections.abc import Collection

from refold.model.config import Config
from refold.model.model import Model
from refold.quantize.releases.quant_names import FP8, FP8_CHANNEL, METHOD
from refold.spellings.hf import in_hf
from refold.tensors.notes import Notes

# vLLM renames `weight_scale_inv` to the name that a scale for the whole matrix has (mistral3.py).
_RENAME_BLOCK_SCALES = ("Mistral3ForConditionalGeneration", "LightOnOCRForConditionalGeneration")
# vLLM takes their experts to be FP4 unless the config says otherwise (deepseek_v4/quant_config.py).
_ASSUME_FP4_EXPERTS = ("DeepseekV4ForCausalLM",)
# transformers gives each expert a module for compressed-tensors (quantizers/base.py).
_SPLIT_COMPRESSED_EXPERTS = ("Llama4ForCausalLM", "Llama4ForConditionalGeneration")


def renames_block_scales(model: Model) -> bool:
    return _is_among(model, _RENAME_BLOCK_SCALES)


def splits_compressed_experts(model: Model) -> bool:
    return _is_among(model, _SPLIT_COMPRESSED_EXPERTS)


def state_expert_type(model: Model, scheme: Config) -> Config:
    """Return the keys that tell vLLM the type of the experts, where it would assume another."""
    is_fp8 = scheme.get("quant_method") == "fp8"
    return {"expert_dtype": "fp8"} if is_fp8 and _is_among(model, _ASSUME_FP4_EXPERTS) else {}


def check_engines(model: Model, quant: str, notes: Notes) -> None:
    """Refuse a type that an engine misreads or that none loads, and name an engine that fails."""
    if model.family is None:
        return
    spelling = in_hf(model.family)
    instead = FP8 if FP8_CHANNEL in " ".join(spelling.stops_at.values()) else FP8_CHANNEL
    remedy = f"--quant {instead} suits both engines."
    stopped = [engine for engine, types in spelling.stops_at.items() if quant in types.split()]
    text = f"{' and '.join(stopped)} cannot load this model in {quant}. {remedy}"
    if quant in spelling.loses_scales.split():
        text = f"transformers loses this model's scales in {quant}, and runs another model."
        notes.refuse("scales", f"{text} vLLM reads them. {remedy}")
    elif stopped[1:]:
        notes.refuse(METHOD, text)
    elif stopped:
        notes.caveat(METHOD, text)


def _is_among(model: Model, classes: Collection[str]) -> bool:
    if model.family and not model.wrapper:
        return model.family.architecture in classes
    stated = (model.wrapper.config if model.wrapper else model.config).get("architectures")
    return isinstance(stated, list) and any(name in classes for name in stated)
