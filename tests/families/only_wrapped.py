"""Tiny models whose language model transformers has only beside a tower."""

import copy
import json

from tests.families import tiny
from tests.layouts.gguf import home_made
from tests.support import models
from tests.support.models import transformers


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
    "step3p5": save_step3,
}
