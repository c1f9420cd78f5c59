"""From a run's arguments and the names of its tensors to the facts of an HF config."""

from collections.abc import Collection
from typing import Any

from refold import limits
from refold.errors import RefoldError
from refold.families import all_families, family_named
from refold.layouts.megatron.arguments import Arguments
from refold.model.config import Config
from refold.model.facts import SPECIAL_TOKENS
from refold.model.family import Family
from refold.model.parts.positions import FULL, SLIDING

HELD = ("llama", "mistral", "qwen2", "qwen3", "phi3", "mixtral", "qwen3_moe", "gpt_oss")

# Megatron's key: transformers'.
SIZES = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "ffn_hidden_size": "intermediate_size",
    "num_attention_heads": "num_attention_heads",
    "num_query_groups": "num_key_value_heads",
    "kv_channels": "head_dim",
    "max_position_embeddings": "max_position_embeddings",
}
NUMBERS = {"layernorm_epsilon": "rms_norm_eps", "rotary_base": "rope_theta"}
# Megatron's key: (transformers', Megatron's default).
YARN = {
    "yarn_rotary_scaling_factor": ("factor", 1.0),
    "yarn_original_max_position_embeddings": ("original_max_position_embeddings", 4096),
    "yarn_beta_fast": ("beta_fast", 32.0),
    "yarn_beta_slow": ("beta_slow", 1.0),
    "yarn_correction_range_round_to_int": ("truncate", True),
}
_LLAMA_3 = {
    "rope_scaling_factor": ("factor", 8.0),
    "low_freq_factor": ("low_freq_factor", 1.0),
    "high_freq_factor": ("high_freq_factor", 4.0),
    "old_context_len": ("original_max_position_embeddings", 8192),
}
# What refold adds to the arguments that it writes, since Megatron has no place for it.
HF_CONFIG, HF_KEYS = "hf_config", ("model_type", "attention_bias", "mlp_bias", *SPECIAL_TOKENS)

# Arguments that change the maths, with the values that the HF families share. None always passes.
_SHARED: dict[str, tuple[Any, ...]] = {
    "mcore_gpt": (True,),
    "use_legacy_models": (False,),
    "megatron_legacy": (False,),
    "normalization": ("rmsnorm",),
    "gated_linear_unit": (True,),
    "position_embedding_type": ("rope", "yarn"),
    "rotary_percent": (1,),
    "no_rope_freq": (),
    "apply_residual_connection_post_layernorm": (False,),
    "multi_latent_attention": (False,),
    "attention_output_gate": (False,),
    "qk_l2_norm": (False,),
    "softmax_scale": (),
    "use_mup": (False,),
    "mtp_num_layers": (0,),
}
_SHARED_BY_EXPERTS: dict[str, tuple[Any, ...]] = {
    "moe_router_score_function": ("softmax",),
    "moe_router_topk_scaling_factor": (1,),
    "moe_router_group_topk": (),
    "moe_router_enable_expert_bias": (False,),
    "moe_shared_expert_intermediate_size": (0,),
    "moe_apply_probs_on_input": (False,),
    "moe_mlp_glu_interleave_size": (),
}
_SWIGLU: dict[str, tuple[Any, ...]] = {
    "activation_func": ("silu",),
    "activation_func_clamp_value": (),
    "glu_linear_offset": (0,),
    "softmax_type": ("vanilla",),
}
_GPT_OSS: dict[str, tuple[Any, ...]] = {
    "activation_func": ("quick_gelu",),
    "glu_linear_offset": (1,),
    "softmax_type": ("learnable",),
}


class Unsupported(RefoldError):
    """A sound checkpoint of an architecture that is none of the families."""


def read_config(
    args: Arguments, stored: Collection[str], base: Family | None
) -> tuple[Config, dict[str, Any]]:
    """The facts that are stated, and guesses at others. The vocabulary is left to the caller."""
    own = args.section(HF_CONFIG)
    stated = {key: own.get(key) for key in HF_KEYS if key in own}
    named = base or family_named(stated.get("model_type"))
    biases = _biases(args, stored, base is not None) | stated
    family = _family(args, stored, named, biases)
    _require_shared_maths(args, stored, family)
    stated |= {k: v for k, v in biases.items() if k in family.biases.values()}
    stated["model_type"] = family.name
    stated |= {fact: size for key, fact in SIZES.items() if (size := args.count(key))}
    stated |= {fact: value for key, fact in NUMBERS.items() if (value := args.number(key))}
    guesses = {"rms_norm_eps": 1e-5, "rope_theta": family.defaults["rope_theta"]}
    if (tied := args.get("share_embeddings_and_output_weights")) is not None:
        stated["tie_word_embeddings"] = bool(tied)
    guesses["tie_word_embeddings"] = False
    if length := args.count("seq_length"):
        guesses["max_position_embeddings"] = length
    if heads := stated.get("num_attention_heads"):
        derived = {"num_query_groups": heads, "kv_channels": stated.get("hidden_size", 0) // heads}
        for key, size in derived.items():
            if size and not args.get(key) and (key in args or not base):
                stated[SIZES[key]] = size
    layers = min(stated.get("num_hidden_layers", 0), limits.LAYERS)
    stated |= _rope_scaling(args) | _windows(args, family, layers)
    if family.sparse:
        stated |= _experts(args, family, layers)
        guesses["num_experts_per_tok"] = family.defaults["num_experts_per_tok"]
    if "norm_topk_prob" in family.defaults:
        guesses["norm_topk_prob"] = True
    if family.name == "gpt_oss" and "activation_func_clamp_value" in args:
        stated["swiglu_limit"] = args.number("activation_func_clamp_value")
    return stated, guesses


def _holds(stored: Collection[str], *endings: str) -> bool:
    return any(name.endswith(endings) for name in stored)


def _biases(args: Arguments, stored: Collection[str], has_base: bool) -> Config:
    """A bias that the arguments promise and the files lack was frozen, if the base has it."""
    everywhere, biases = args.get("add_bias_linear"), {}
    for key, ending in (("attention_bias", "linear_proj.bias"), ("mlp_bias", "linear_fc2.bias")):
        if _holds(stored, ending):
            biases[key] = True
        elif everywhere is not None and not (everywhere and has_base):
            biases[key] = bool(everywhere)
    return biases


def _family(
    args: Arguments, stored: Collection[str], named: Family | None, biases: Config
) -> Family:
    """The one with these roles. Where several have them, the one that was named."""
    sparse = args.get("num_moe_experts") or _holds(stored, ".router.weight")
    normed = args.get("qk_layernorm") or _holds(stored, ".q_layernorm.weight")
    qkv_bias = args.get("add_qkv_bias") or _holds(stored, ".linear_qkv.bias")
    traits = {
        "sinks": args.get("softmax_type") == "learnable" or _holds(stored, ".softmax_offset"),
        "router": sparse,
        "q_norm": normed,
    }
    if named and all(role in named.roles for role, present in traits.items() if present):
        if named.name not in HELD:
            raise Unsupported(f"The megatron layout does not cover the {named.name} family.")
        return named
    if traits["sinks"]:
        name = "gpt_oss"
    elif sparse:
        name = "qwen3_moe" if normed else "mixtral"
    elif normed:
        name = "qwen3"
    elif qkv_bias and not biases.get("attention_bias"):
        name = "qwen2"
    else:
        name = "mistral" if args.get("window_size") else "llama"
    return all_families()[name]


def _require_shared_maths(args: Arguments, stored: Collection[str], family: Family) -> None:
    shared = _SHARED | (_GPT_OSS if family.name == "gpt_oss" else _SWIGLU)
    if family.sparse:
        shared |= _SHARED_BY_EXPERTS
        if "norm_topk_prob" not in family.defaults:
            shared["moe_router_pre_softmax"] = (False,)
        if args.get("moe_router_load_balancing_type") == "sinkhorn":
            shared["moe_router_load_balancing_type"] = ()
    if args.get("position_embedding_type") == "yarn":
        shared |= {"yarn_mscale": (1,), "yarn_mscale_all_dim": (0,)}
    if args.get("rope_scaling") or args.get("position_embedding_type") == "yarn":
        shared["seq_len_interpolation_factor"] = (1,)
    if args.get("window_size") and "sliding_window" not in family.defaults:
        shared["window_size"] = ()
    # What the run did without must not pass for frozen, and come back from the base.
    if "q_norm" in family.roles and not _holds(stored, ".q_layernorm.weight"):
        shared["qk_layernorm"] = (True,)
    qkv_bias = args.get("add_bias_linear") or _holds(stored, ".linear_qkv.bias")
    if "q" in family.required_biases and not qkv_bias:
        shared["add_qkv_bias"] = (True,)
    for key, allowed in shared.items():
        if (value := args.get(key)) is not None and value not in allowed:
            raise _unsupported(args, key, family)


def _unsupported(args: Arguments, key: str, family: Family) -> Unsupported:
    return Unsupported(
        f"{args.where}: the run had {key}={args.get(key)!r:.60}, which a {family.name} model "
        "cannot have. refold reads megatron-core's Llama, Mistral, Qwen2, Qwen3, Mixtral, "
        "Qwen3-MoE and GPT-OSS."
    )


def _rope_scaling(args: Arguments) -> Config:
    if args.get("position_embedding_type") == "yarn":
        if args.get("yarn_rotary_scaling_factor") is None:  # the training script held the values
            return {}
        kind, keys = "yarn", YARN
    elif args.get("rope_scaling"):
        kind, keys = "llama3", _LLAMA_3
    elif (factor := args.number("seq_len_interpolation_factor")) not in (None, 1):
        return {"rope_scaling": {"rope_type": "linear", "factor": factor}}
    else:
        return {"rope_scaling": None} if "rope_scaling" in args else {}
    scaling: Config = {"rope_type": kind}
    for key, (fact, default) in keys.items():
        value = args.number(key)
        scaling[fact] = default if value is None else type(default)(value)
    return {"rope_scaling": scaling}


def _windows(args: Arguments, family: Family, layers: int) -> Config:
    """Megatron counts the tokens to the left, and transformers counts the present one too."""
    if "window_size" not in args or "sliding_window" not in family.defaults:
        return {}
    size = args.get("window_size")
    if size and not (isinstance(size, list) and len(size) == 2 and type(size[0]) is int):
        raise args.wrong("window_size", "a pair of whole numbers")
    window = size[0] + 1 if size and size[0] >= 0 else None
    sliding = args.pattern("window_attn_skip_freq", layers) or [True] * layers
    if isinstance(sliding, int):
        sliding = [bool((layer + 1) % sliding) for layer in range(layers)]
    facts: Config = {"sliding_window": window}
    if "use_sliding_window" in family.defaults:
        facts["use_sliding_window"] = window is not None
    if "layer_types" in family.defaults and layers:
        facts["layer_types"] = [SLIDING if window and on else FULL for on in sliding]
    elif window and not all(sliding):
        raise _unsupported(args, "window_attn_skip_freq", family)
    return facts


def _experts(args: Arguments, family: Family, layers: int) -> Config:
    own_size = "moe_intermediate_size" in family.defaults
    inner = args.count("moe_ffn_hidden_size") or args.count("ffn_hidden_size")
    facts: Config = {
        "num_local_experts": args.count("num_moe_experts"),
        "num_experts_per_tok": args.count("moe_router_topk"),
        "moe_intermediate_size" if own_size else "intermediate_size": inner,
    }
    if "num_experts" in family.synonyms:
        facts["num_experts"] = facts["num_local_experts"]
    # A softmax over all experts, taken before the choice, is not normalised again.
    if "norm_topk_prob" in family.defaults and "moe_router_pre_softmax" in args:
        facts["norm_topk_prob"] = not args.get("moe_router_pre_softmax")
    sparse = args.pattern("moe_layer_freq", layers)
    if sparse and "mlp_only_layers" in family.defaults:
        if isinstance(sparse, int):
            sparse = [layer % sparse == 0 for layer in range(layers)]
        dense = [layer for layer, on in enumerate(sparse) if not on]
        facts |= {"decoder_sparse_step": 1, "mlp_only_layers": dense}
    return {key: value for key, value in facts.items() if value is not None}
