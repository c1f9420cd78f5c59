"""The families that the megatron layout holds, by what judges each, and a tiny model of any."""

import json
import re

from tests.families import tiny
from tests.support import models
from tests.support.models import torch

# The language models that exist only inside a multimodal one are in neither list below.
HELD = [name for name, family in tiny.FAMILIES.items() if family.spellings("megatron")]
# Megatron-Bridge builds this layer spec of modules that need a GPU, so only its mappings judge it.
BRIDGE_NAMES_ONLY = ["gemma3_text"]
# megatron-core loads these strictly, and gives the logits of transformers. It builds MiniMax-M2
# with Megatron-Bridge's norms, and GLM-4 with two more norms, under the names that slime has.
MEGATRON_CORE = [name for name in HELD if name not in BRIDGE_NAMES_ONLY]
# Those whose tensors are compared with Megatron-Bridge's mappings: its file, its class, its model.
BRIDGE = {
    "deepseek_v3": ("deepseek/deepseek_v3_bridge.py", "DeepSeekV3Bridge", "gpt"),
    "gemma3_text": ("gemma/gemma3_bridge.py", "Gemma3ModelBridge", "gpt"),
    "glm4_moe": ("glm/glm45_bridge.py", "GLM45Bridge", "gpt"),
    "minimax_m2": ("minimax_m2/minimax_m2_bridge.py", "MiniMaxM2Bridge", "gpt"),
    "qwen3_5_moe_text": ("qwen/qwen35_bridge.py", "Qwen35MoEBridge", "hybrid"),
    "qwen3_5_text": ("qwen/qwen35_bridge.py", "Qwen35Bridge", "hybrid"),
    "qwen3_moe": ("qwen/qwen3_moe_bridge.py", "Qwen3MoEBridge", "gpt"),
    "qwen3_next": ("qwen/qwen3_next_bridge.py", "Qwen3NextBridge", "gpt"),
}
OTHER_SPECS = [
    ("gemma3_text", "gpt"),
    ("qwen3_5_moe_text", "hybrid"),
    ("qwen3_next", "slime"),
    ("minimax_m2", "slime"),
]

# Megatron always normalises sigmoid scores, and ranks a group alike only if it gives two experts.
_SIGMOID = {"num_experts_per_tok": 4, "topk_group": 2, "norm_topk_prob": True}
_KINDS = ["linear_attention"] * 3 + ["full_attention"]
_DELTA_NET = {"num_hidden_layers": 4, "layer_types": _KINDS, "linear_value_head_dim": 24}
CONFIGS = {
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"), _DELTA_NET),
    "gemma3_text": {"num_hidden_layers": 8, "query_pre_attn_scalar": 40},
    "gpt_oss": {"intermediate_size": 256},  # square
    "mistral": {"sliding_window": 5},
    **tiny.listed("MEGATRON"),
}


def save(name, folder, dtype=torch.float32, **changes):
    """With an MTP layer as releases have it, if the family can. transformers builds none."""
    family = tiny.FAMILIES[name]
    usual = _SIGMOID if "selection_bias" in family.roles and "n_group" in family.defaults else {}
    config = tiny.config_of(name, **usual | CONFIGS.get(name, {}) | changes)
    torch.manual_seed(0)
    tiny.randomized(tiny.class_of(name)(config)).to(dtype).save_pretrained(folder)
    if depth := family.tower.mtp_depth:
        stored, last = models.tensors(folder), config.num_hidden_layers - 1
        add = _mtp_module if depth.startswith("mtp") else _further_layer
        models.save(folder, stored | add(stored, last, config.hidden_size))
        (folder / "config.json").write_text(json.dumps(models.config_of(folder) | {depth: 1}))
    return folder


def logits(name, folder):
    """By transformers, which must miss no tensor, and leave only MTP layers unused."""
    model, info = tiny.class_of(name).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    mtp_prefixes = (f"model.layers.{model.config.num_hidden_layers}.", "mtp.")
    assert all(key.startswith(mtp_prefixes) for key in info.pop("unexpected_keys"))
    assert not any(info.values()), info
    return models.logits(model.eval())


def form_of_experts(folder):
    names = " ".join(models.tensors(folder))
    return "split" if ".experts.0." in names else "fused" if ".experts." in names else None


def _like_layer(stored, number, prefix, own):
    """Random tensors in the shapes of one layer's, and of `own`."""
    pattern = re.compile(rf"model\.layers\.{number}\.(.*)")
    like = {prefix + m[1]: stored[m[0]] for m in map(pattern.fullmatch, stored) if m}
    dtype = stored["model.norm.weight"].dtype
    like |= {f"{name}.weight": torch.empty(shape, dtype=dtype) for name, shape in own.items()}
    return {name: torch.randn(t.shape).bfloat16().to(t.dtype) for name, t in like.items()}


def _further_layer(stored, last, hidden):
    at = f"model.layers.{last + 1}."
    own = {f"{at}{norm}": (hidden,) for norm in ("enorm", "hnorm", "shared_head.norm")}
    return _like_layer(stored, last, at, own | {f"{at}eh_proj": (hidden, 2 * hidden)}) | {
        f"{at}embed_tokens.weight": stored["model.embed_tokens.weight"],
        f"{at}shared_head.head.weight": stored["lm_head.weight"],
    }


def _mtp_module(stored, last, hidden):
    own = {f"mtp.{n}": (hidden,) for n in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    return _like_layer(stored, last, "mtp.layers.0.", own | {"mtp.fc": (hidden, 2 * hidden)})
