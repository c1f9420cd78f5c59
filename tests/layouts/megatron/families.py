"""The families that the megatron layout holds, by what judges each, and a tiny model of any."""

import copy
from dataclasses import replace

from tests.families import mtp, tiny
from tests.support import models
from tests.support.models import torch

# The language models that exist only inside a multimodal one are in neither list below.
HELD = [name for name, family in tiny.FAMILIES.items() if family.spellings("megatron")]
# Megatron-Bridge builds these of modules of its own. They are loaded there, and not run.
BRIDGE_ONLY = ["gemma3_text", "gemma4_text", "mimo_v2_flash"]
# megatron-core loads these strictly, and gives the logits of transformers. It builds MiniMax-M2
# with Megatron-Bridge's norms, and GLM-4 with two more norms, under the names that slime has.
MEGATRON_CORE = [name for name in HELD if name not in BRIDGE_ONLY]
# The multimodal models that Megatron-Bridge builds, by their names among the settings.
MULTIMODAL = [
    *("gemma3", "gemma4", "gemma4-audio", "qwen2_5_vl"),
    *("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
]
ONLY_MAPPED = ["kimi_k25"]  # its tower is the release's own code
GEMMA4_MIXTURE = {
    "enable_moe_block": True,
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False,
}

# Megatron always normalises sigmoid scores, and ranks a group alike only if it gives two experts.
_SIGMOID = {"num_experts_per_tok": 4, "topk_group": 2, "norm_topk_prob": True}
_KINDS = ["linear_attention"] * 3 + ["full_attention"]
_DELTA_NET = {"num_hidden_layers": 4, "layer_types": _KINDS, "linear_value_head_dim": 24}
CONFIGS = {
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"), _DELTA_NET),
    "gemma3_text": {"num_hidden_layers": 8, "query_pre_attn_scalar": 40},
    "gpt_oss": {"intermediate_size": 256},  # square
    "deepseek_v32": {"index_topk": 5},
    "deepseek_v4": {"hc_eps": 1e-6, "num_nextn_predict_layers": 0},
    "gemma4_text": {"enable_moe_block": False},
    "glm_moe_dsa": {"num_hidden_layers": 3, "index_topk": 5}
    | {"indexer_types": ["full", "shared", "full"], "indexer_rope_interleave": True},
    "nemotron_h": {"layer_norm_epsilon": 1e-5, "conv_kernel": 4, "n_groups": 2},
    "mistral": {"sliding_window": 5},
    **tiny.listed("MEGATRON"),
}
_MTP = {"mimo_v2_flash": mtp.of_mimo, "nemotron_h": mtp.of_nemotron}


def save(name, folder, dtype=torch.float32, with_mtp=True, **changes):
    """With an MTP layer as releases have it, if the family can. transformers builds none."""
    family = tiny.FAMILIES[name]
    config = tiny.config_of(name, **_changes_for(name) | changes)
    torch.manual_seed(0)
    tiny.randomized(tiny.class_of(name)(config)).to(dtype).save_pretrained(folder)
    if as_released := _AS_RELEASED.get(name):
        models.save(folder, *as_released(models.tensors(folder), models.config_of(folder)))
    if (depth := family.tower.mtp_depth) and with_mtp:
        stored = models.tensors(folder)
        add = _MTP.get(name, mtp.of_qwen if depth.startswith("mtp") else mtp.further_layer)
        added = {key: tensor.to(dtype).clone() for key, tensor in add(stored).items()}
        count = sum(key.endswith(("eh_proj.weight", "mtp.fc.weight")) for key in added)
        models.save(folder, stored | added, models.config_of(folder) | {depth: count})
    return folder


def save_multimodal(name, folder, **changes):
    """In float32, with a language model that Megatron holds."""
    setup = tiny.listed("WRAPPED")[name]
    text = _changes_for(setup.text) | setup.text_changes | changes
    folder.parent.mkdir(exist_ok=True)
    config = copy.deepcopy(setup.config)
    if "num_heads" in (config.get("vision_config") or {}):
        config["vision_config"]["num_heads"] = 2  # for two ranks
    prepare = lambda model: setup.prepare(model).float()  # noqa: E731
    replace(setup, config=config, text_changes=text, prepare=prepare).save(folder)
    if name == "qwen3_vl_moe":  # the release has its experts as [inputs, outputs]
        stored = models.tensors(folder)
        stored |= {key: t.mT.contiguous() for key, t in stored.items() if ".experts." in key}
        models.save(folder, stored, models.config_of(folder))
    return folder


def _changes_for(name):
    family = tiny.LOADABLE[name]
    usual = _SIGMOID if "selection_bias" in family.roles and "n_group" in family.defaults else {}
    return usual | CONFIGS.get(name, {})


def logits(name, folder):
    """By transformers, which must miss no tensor, and leave only MTP layers unused."""
    model, info = tiny.class_of(name).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    mtp_prefixes = (f"model.layers.{model.config.num_hidden_layers}.", "mtp.", "model.mtp.")
    assert all(key.startswith(mtp_prefixes) for key in info.pop("unexpected_keys"))
    assert not any(info.values()), info
    return models.logits(model.eval())


def form_of_experts(folder):
    names = " ".join(models.tensors(folder))
    return "split" if ".experts.0." in names else "fused" if ".experts." in names else None


def _deepseek_v4(stored, config):
    """transformers saves the names of the release only in part."""
    renames = {"embed_tokens": "embed", "hc_head.hc": "hc_head", "attn.norm": "attn.kv_norm"}
    for old, new in renames.items():
        stored = {name.removeprefix("model.").replace(old, new): t for name, t in stored.items()}
    return stored, config


def _gemma4(stored, config):
    """The releases store keys and values even for the layers that reuse others'."""
    for layer in range(4 - config["num_kv_shared_layers"], 4):
        for module in ("k_proj", "v_proj", "k_norm"):
            own, earlier = (
                f"model.layers.{n}.self_attn.{module}.weight" for n in (layer, layer - 2)
            )
            stored |= {own: -stored[earlier]} if earlier in stored else {}
    return stored, config


def _mimo_v2(stored, config):
    """Megatron-Bridge reads the keys of the release's own config class."""
    rope = config["rope_parameters"]
    return stored, config | {
        "rope_theta": rope["full_attention"]["rope_theta"],
        "swa_rope_theta": rope["sliding_attention"]["rope_theta"],
        "partial_rotary_factor": rope["full_attention"]["partial_rotary_factor"],
        "hybrid_layer_pattern": [int("sliding" in kind) for kind in config["layer_types"]],
        "moe_layer_freq": [int(kind == "sparse") for kind in config["mlp_layer_types"]],
        "sliding_window_size": config["sliding_window"] - 1,
        "layernorm_epsilon": config["rms_norm_eps"],
        "swa_num_key_value_heads": 2 * config["num_key_value_heads"],
        "scoring_func": "sigmoid",
    }


_AS_RELEASED = {"deepseek_v4": _deepseek_v4, "gemma4_text": _gemma4, "mimo_v2_flash": _mimo_v2}
