"""Tiny models whose language model transformers has only beside a tower."""

import copy
import json

from tests.families import tiny
from tests.layouts.gguf import home_made
from tests.support import models
from tests.support.models import torch, transformers


def _saved(folder, model):
    tiny.randomized(model).save_pretrained(folder)
    home_made.save_bpe(folder)
    return folder


def save_chameleon(folder, **changes):
    """llama.cpp masks the logits of the tokens from 4 to 8195, which are images."""
    coder = {"base_channels": 32, "channel_multiplier": [1], "num_res_blocks": 1}
    coder |= {"latent_channels": 8, "embed_dim": 8, "num_embeddings": 16}
    sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 8400}
    config = tiny.config_of(
        "chameleon", vq_config=coder, vocabulary_map={"<image>": 8399}, **sizes, **changes
    )
    return _saved(folder, transformers.ChameleonForConditionalGeneration(config))


def save_muse_glimmer(folder):
    facts = {"qk_scale_factor": 1.7, "output_multiplier": 0.6, "final_logit_softcapping": 4.0}
    rope = {"rope_type": "default", "rope_theta": 300.0}
    text = tiny.config_of("muse_glimmer_text", num_hidden_layers=5, rope_parameters=rope, **facts)
    vision = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1, "patch_size": 2}
    config = transformers.MuseGlimmerConfig(
        text_config=text.to_dict(),
        vision_config=vision | {"num_attention_heads": 2},
        out_hidden_size=128,
        projector_hidden_size=24,
    )
    return _saved(folder, transformers.MuseGlimmerForConditionalGeneration(config))


def save_muse_spark(folder):
    facts = {"qk_scale_factor": 1.7, "output_multiplier": 0.6, "final_logit_softcapping": 4.0}
    facts |= {"moe_hidden_size": 128, "routed_scaling_factor": 1.3, "post_norm_eps": 1e-3}
    rope = {"rope_type": "default", "rope_theta": 300.0}
    text = tiny.config_of("muse_spark_text", num_hidden_layers=4, rope_parameters=rope, **facts)
    vision = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1, "patch_size": 2}
    config = transformers.MuseSparkConfig(
        text_config=text.to_dict(),
        vision_config=vision | {"num_attention_heads": 2},
        audio_config={"hidden_sizes": [8] * 4, "depths": [1] * 4, "out_hidden_size": 256},
        out_hidden_size=128,
        projector_hidden_size=24,
    )
    model = transformers.MuseSparkForConditionalGeneration(config)
    for name, gate in model.named_parameters():
        if name.endswith("residual_gate.gate"):  # as far as where the sigmoid is 0 or 1
            gate.data = torch.linspace(-2, 2, len(gate)) ** 3
    return _saved(folder, model)


_YARN = {"factor": 4.0, "original_max_position_embeddings": 96}
MISTRAL_LARGE4 = {
    "num_hidden_layers": 4,
    "num_key_value_heads": 8,
    "rope_parameters": _YARN | {"rope_type": "yarn", "rope_theta": 300.0, "attention_factor": 1.0},
    "no_rope_layers": [1, 0, 1, 0],
    "kv_source_layers": [0, 1, 0, 1],
    "indexer_types": ["full", "full", "full", "shared"],
    "index_n_heads": 20,
    "index_topk": 9,
    "routed_scaling_factor": 1.7,
    "final_logit_softcapping": 4.0,
}


def with_even_growth(model):
    for name, growth in model.named_parameters():
        if "softmax_scaling" in name:
            growth.data.fill_(0.4)
    return model


def save_mistral_large4(folder):
    """With the release's params.json too, which is all that llama.cpp's converter reads."""
    text = tiny.config_of("mistral_large4_text", **MISTRAL_LARGE4).to_dict()
    vision = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1, "head_dim": 16}
    vision |= {"model_type": "pixtral", "num_attention_heads": 2, "patch_size": 2, "image_size": 8}
    config = transformers.MistralLarge4Config(text_config=text, vision_config=vision)
    _saved(folder, with_even_growth(transformers.MistralLarge4ForConditionalGeneration(config)))
    (folder.with_name("params.json")).write_text(json.dumps(_as_mistral_params(text)))
    return folder


def _as_mistral_params(text):
    same = ("vocab_size", "max_position_embeddings", "kv_lora_rank", "v_head_dim")
    params = {key: text[key] for key in (*same, "qk_nope_head_dim", "qk_rope_head_dim")}
    params |= {"dim": 256, "hidden_dim": 512, "n_layers": 4, "n_heads": 8, "n_kv_heads": 8}
    params |= {"norm_eps": 1e-5, "rope_theta": 300.0, "softmax_tanh_gating": 4.0}
    params |= {"nope": "rope,nope", "kv_sharing": {"source_layers_str": "0,1,0,1"}}
    moe = {"num_experts": 12, "num_experts_per_tok": 3, "expert_hidden_dim": 96}
    moe |= {"routed_scale": 1.7, "num_shared_experts": 1, "first_k_dense_replace": 1}
    moe |= {"num_expert_groups": 4, "num_expert_groups_per_tok": 2}
    dsa = {"n_heads": 20, "head_dim": 128, "topk": 9, "sharing": "full,full,full,shared"}
    dsa |= {"match_nope": True, "ssmax_scaling": True}
    yarn = _YARN | {"apply_scale": False, "alpha": 1, "beta": 32}
    return params | {"moe": moe, "dsa": dsa, "yarn": yarn}


def save_step3(folder, **changes):
    """With the keys of the release, which llama.cpp's converter needs too."""
    text = {key: tiny.SIZES[key] for key in ("hidden_size", "intermediate_size", "vocab_size")}
    text |= {"num_hidden_layers": 3, "num_attention_heads": 8, "num_attention_groups": 2}
    text |= {"head_dim": 48, "moe_num_experts": 12, "moe_top_k": 3, "moe_intermediate_size": 96}
    text |= {"share_expert_dim": 160, "moe_layers_enum": "1,2", "moe_router_scaling_factor": 1.7}
    text |= {"layer_types": ["full_attention", "sliding_attention", "full_attention"]}
    text |= {"rope_theta": [300.0, 40.0, 300.0], "partial_rotary_factors": [0.5, 1.0, 0.5]}
    text |= {"attention_other_setting": {"num_attention_heads": 10, "num_attention_groups": 2}}
    text |= {"swiglu_limits": [0, 0.7, 0], "swiglu_limits_shared": [0, 0, 0.9], **tiny.TOKENS}
    text |= {"norm_expert_weight": True, "pad_token_id": 1, "sliding_window": 5, **changes}
    vision = {"width": 32, "layers": 1, "heads": 2, "image_size": 56, "mlp_ratio": 1.5}
    config = transformers.Step3p7Config(text_config=copy.deepcopy(text), vision_config=vision)
    _saved(folder, transformers.Step3p7ForConditionalGeneration(config))
    released = models.config_of(folder) | {"text_config": text | {"model_type": "step3p5"}}
    (folder / "config.json").write_text(json.dumps(released))
    return folder


PINNED = {"chameleon": save_chameleon}
NEWER = {
    "muse_glimmer_text": save_muse_glimmer,
    "muse_spark_text": save_muse_spark,
    "mistral_large4_text": save_mistral_large4,
    "step3p5": save_step3,
}
