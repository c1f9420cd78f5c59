"""How vLLM 0.32 judges each family on a CPU. The support table's column comes from these lists."""

from dataclasses import replace

from tests.families import heads, own_code, tiny, wrapped
from tests.support import models
from tests.support.models import torch
from tests.vllm_judge.engine import TOKENS, centred

_UNKNOWN = (
    *("beam", "distilbert", "flint", "inkling2_loop_text", "inkling2_text", "jina_embeddings_v3"),
    *("kolibri1", "lfm3", "mistral_large4_text", "muse_spark_text", "zaya"),
)
NOT_RUN = {
    **dict.fromkeys(
        own_code.RELEASES, "not run, since most need the config class of their release"
    ),
    **dict.fromkeys(("baichuan-alibi", "bamba", "chameleon", "mpt"), "vLLM no longer has it"),
    **dict.fromkeys(_UNKNOWN, "vLLM has no code for its class"),
    **dict.fromkeys(("embedding_gemma2_text", "minimax_m1", "mllama_text_model"), "not run"),
    "hunyuan_vl_text": "vLLM wants a whole processor, which the tiny model lacks",
    "kimi_k3_text": "not run, since transformers has no class to compare it with",
    "hy_v4": "vLLM does not build it without a GPU's sparse attention",
    "dots3_note_text": "vLLM knows only the `model_type` of its multimodal model",
    "dbrx": "vLLM's loader does not find the experts of any checkpoint of it",
    **dict.fromkeys(
        ("glm5_next_text", "muse_glimmer_text", "phimoe", "step3p5"),
        "no GGUF of it comes back to `hf`, so there is no config of refold's to judge",
    ),
    "camembert": "vLLM numbers its positions from 0, and so runs another model than transformers",
    "minimax_m3_vl_text": "vLLM knows only its release's class, which refold does not write",
    "qwen4_exp_text": "vLLM keeps its n-gram table in a GPU's pinned memory",
}
_NO_SCAN = "the CPU build has no kernel for Mamba's scan"
_NO_SPARSE = "the CPU build has no sparse attention"
_NO_LATENT = "vLLM runs it through transformers' code, for which the CPU has no latent attention"
ONLY_LOADS = {
    **dict.fromkeys(("mamba", "falcon_mamba", "jamba"), _NO_SCAN),
    **dict.fromkeys(("deepseek_v32", "glm_moe_dsa", "deepseek_v4"), _NO_SPARSE),
    **dict.fromkeys(("mistral4", "youtu"), _NO_LATENT),
    "kimi_linear": "the CPU build has no kernel for its linear attention",
}
# vLLM's results for these are compared with its own for the source, and not with transformers'.
_ONLY_BF16 = "the CPU build runs its linear attention only in BF16"
AS_THE_SOURCE = {
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), _ONLY_BF16),
    **dict.fromkeys(("gemma3n_text", "hrm_text"), "vLLM and transformers differ on the source"),
    "laguna": "vLLM does not load the bias by which its router chooses experts",
}
# Keys that vLLM reads with a wrong default, where running the tiny model would not show it.
UNSEEN_KEYS = {"glm_moe_dsa": {"indexer_rope_interleave": True}}

_LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_DELTA_NET = {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "linear_conv_kernel_dim": 4}
_LONG = tiny.listed("CONFIGS")["minicpm3"]["rope_parameters"]
_LONG = _LONG | {f"{key}_factor": [1.0 + i / 3 for i in range(32)] for key in ("short", "long")}
# What vLLM needs of the conformance test's model: its kernels' sizes, and its releases' choices.
CHANGES = {
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), _DELTA_NET),
    "cohere2": {"sliding_window": 64},  # vLLM's window is one token longer
    "cohere2_moe": {"sliding_window": 64},
    "deepseek_v4": {"head_dim": 512},
    "falcon": {"ffn_hidden_size": 1024},
    "gemma3n_text": {"head_dim": 32},
    "gemma4_text": {"head_dim": 32, "global_head_dim": 64},
    "gemma4_unified_text": {"head_dim": 32, "global_head_dim": 64},
    "glm4_moe": {"head_dim": 32},
    "llama4_text": {"num_experts_per_tok": 1},
    "mimo_v2_flash": {"v_head_dim": 48, "sliding_window": 64},  # vLLM's window is one shorter
    "minicpm3": {"rope_parameters": _LONG},
    "mistral4": {"kv_lora_rank": 256, "qk_nope_head_dim": 64},
    "nemotron_h": {"hybrid_override_pattern": "M-*-"},  # its experts have no kernel
    "stablelm": {"qk_layernorm": False, "use_parallel_residual": False},
    **tiny.listed("VLLM"),
}
_WRAPPERS = {setup.text: setup for setup in reversed(tiny.listed("WRAPPED").values())}


def save(name, folder, **more):
    """Save the family's tiny model, in its wrapper if it has no head alone."""
    latent = _LATENT if "kv_lora_rank" in vars(tiny.config_of(name)) else {}
    changes = latent | CHANGES.get(name, {}) | more
    if name in tiny.ENCODERS:
        return heads.save(name, "Model", folder, **changes)
    if name in tiny.FAMILIES:
        return tiny.save(name, folder, **changes)
    setup = _WRAPPERS[name]
    return replace(setup, text_changes=setup.text_changes | changes).save(folder)


def options_for(name):
    """The keywords of `Vllm.run`."""
    if name in tiny.ENCODERS:
        return {"runner": "pooling", "skip_tokenizer_init": False}
    if name not in tiny.FAMILIES:
        return {"language_model_only": True, "skip_tokenizer_init": False}
    dtype = {"dtype": "bfloat16"} if AS_THE_SOURCE.get(name) == _ONLY_BF16 else {}
    return {"only_loads": name in ONLY_LOADS} | dtype


def in_transformers(name, folder):
    """What `Vllm.run` should give."""
    if name in tiny.ENCODERS:
        return torch.nn.functional.normalize(heads.output(heads.load(folder), TOKENS))
    return centred(models.logits(wrapped.load(folder))[0, :-1])
