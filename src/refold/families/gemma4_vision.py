"""Gemma 4's vision tower: Gemma's own layers, over patches of an image of any shape."""

from dataclasses import replace

from refold.families import gemma4_audio
from refold.families.gemma4 import GEMMA4
from refold.spellings import (
    INSIDE,
    Config,
    ConfigKey,
    Facts,
    Family,
    Multimodal,
    Spelling,
    clamps,
    float_key,
    int_key,
    megatron,
    mlx,
    order,
    parts,
    qwen_vision,
    shaped,
    vision,
    written,
    wrong_if,
)

_POSITIONS = parts.Part(
    parts.roles(parts.Trait.LOOKUP | parts.Trait.FLOAT32, positions="direction position | hidden"),
    {"direction": 2, "position": "position_embedding_size", "hidden": "hidden_size"},
)
_STANDARDS = parts.Part(parts.roles(mean="hidden", scale="hidden"), {"hidden": "hidden_size"})


def _decode_heads(heads: int, facts: Facts) -> Config:
    counts = {"num_attention_heads": heads, "num_key_value_heads": heads}
    return counts | {"head_dim": facts["hidden_size"] // heads}


_HF_LINEARS = {
    "model.vision_tower.encoder.layers.{layer}.self_attn.q_proj": "q",
    "model.vision_tower.encoder.layers.{layer}.self_attn.k_proj": "k",
    "model.vision_tower.encoder.layers.{layer}.self_attn.v_proj": "v",
    "model.vision_tower.encoder.layers.{layer}.self_attn.o_proj": "o",
    "model.vision_tower.encoder.layers.{layer}.mlp.gate_proj": "gate",
    "model.vision_tower.encoder.layers.{layer}.mlp.up_proj": "up",
    "model.vision_tower.encoder.layers.{layer}.mlp.down_proj": "down",
}

_MMPROJ = Spelling(
    name="gemma4v",
    engine="tools/mtmd/models/gemma4v.cpp",
    rows=vision.MMPROJ_ROWS
    | clamps.with_bounds(
        {
            "v.blk.{layer}.attn_q": "q",
            "v.blk.{layer}.attn_k": "k",
            "v.blk.{layer}.attn_v": "v",
            "v.blk.{layer}.attn_out": "o",
            "v.blk.{layer}.ffn_gate": "gate",
            "v.blk.{layer}.ffn_up": "up",
            "v.blk.{layer}.ffn_down": "down",
        }
    )
    | {
        "v.position_embd": shaped("positions", "direction | position | hidden"),
        "mm.input_projection": "project",
        "v.std_bias{|}": "mean",
        "v.std_scale{|}": "scale",
    },
    keys={
        **qwen_vision.MMPROJ_KEYS,
        "vision.image_size": written(224),
        "vision.attention.head_count": ConfigKey(
            "num_attention_heads", int, required=True, decode=_decode_heads
        ),
        "vision.attention.layer_norm_epsilon": float_key("rms_norm_eps"),
        "use_gelu": written(True),  # llama.cpp's converter leaves it out, by mistake
        "vision.projector.scale_factor": int_key("pooling_kernel_size"),
        "v.position_embd.weight": vision.measured(
            "position_embedding_size", lambda shape, _: shape[1]
        ),
        "v.std_bias": vision.present("standardize"),
        "v.blk.0.attn_q.input_min": vision.present("use_clipped_linears"),
    },
)

TOWER = Family(
    name="gemma4_vision",
    architecture="Gemma4VisionModel",
    tower=parts.Tower(
        (parts.PATCHES, _POSITIONS, parts.RMS_NORMS),
        (
            (parts.ATTN_NORM, parts.attention(qk_norm="shared", positions=()), parts.ATTN_OUT_NORM),
            parts.MLP_NORM,
            parts.mlp(),
            parts.MLP_OUT_NORM,
            clamps.clamps(_HF_LINEARS),
        ),
        (
            parts.When("standardize", _STANDARDS),
            parts.linear("project", "hidden_size", "text_hidden_size"),
        ),
    ),
    defaults={
        "image_mean": [0.0, 0.0, 0.0],
        "image_std": [1.0, 1.0, 1.0],
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 16,
        "num_attention_heads": 12,
        "num_channels": 3,
        "patch_size": 16,
        "hidden_act": "gelu_pytorch_tanh",
        "num_key_value_heads": 12,
        "head_dim": 64,
        "rms_norm_eps": 1e-06,
        "rope_theta": 100.0,
        "position_embedding_size": 10240,
        "pooling_kernel_size": 3,
        "standardize": False,
        "use_clipped_linears": False,
    },
    renamed={"hidden_activation": "hidden_act"},
    section="vision_config",
    hf=Spelling(
        rows=clamps.inside_modules(_HF_LINEARS)
        | {
            "model.vision_tower.encoder.layers.{layer}.input_layernorm": "attn_norm",
            "model.vision_tower.encoder.layers.{layer}.self_attn.q_norm": "q_norm",
            "model.vision_tower.encoder.layers.{layer}.self_attn.k_norm": "k_norm",
            "model.vision_tower.encoder.layers.{layer}.post_attention_layernorm": "attn_out_norm",
            "model.vision_tower.encoder.layers.{layer}.pre_feedforward_layernorm": "mlp_norm",
            "model.vision_tower.encoder.layers.{layer}.post_feedforward_layernorm": "mlp_out_norm",
            "model.vision_tower.patch_embedder.input_proj": order("patch", "row col color"),
            "model.vision_tower.patch_embedder.position_embedding_table{|}": shaped(
                "positions", "direction | position | hidden"
            ),
            "model.vision_tower.std_bias{|}": "mean",
            "model.vision_tower.std_scale{|}": "scale",
            "model.embed_vision.embedding_projection": "project",
        },
        keys={
            **vision.PIXEL_KEYS,
            "preprocessor.patch_size": vision.repeated("patch_size"),
            "preprocessor.pooling_kernel_size": vision.repeated("pooling_kernel_size"),
            "preprocessor.image_processor_type": written("Gemma4ImageProcessor"),
        },
    ),
    gguf=_MMPROJ,
    ollama=replace(_MMPROJ, name="", engine="convert/convert_gemma4.go"),
    mlx=Spelling(
        engine="mlx_vlm/models/gemma4/vision.py",
        rows=clamps.inside_modules(
            {
                "vision_tower.encoder.layers.{layer}.self_attn.q_proj": "q",
                "vision_tower.encoder.layers.{layer}.self_attn.k_proj": "k",
                "vision_tower.encoder.layers.{layer}.self_attn.v_proj": "v",
                "vision_tower.encoder.layers.{layer}.self_attn.o_proj": "o",
                "vision_tower.encoder.layers.{layer}.mlp.gate_proj": "gate",
                "vision_tower.encoder.layers.{layer}.mlp.up_proj": "up",
                "vision_tower.encoder.layers.{layer}.mlp.down_proj": "down",
            }
        )
        | {
            "vision_tower.encoder.layers.{layer}.input_layernorm": "attn_norm",
            "vision_tower.encoder.layers.{layer}.self_attn.q_norm": "q_norm",
            "vision_tower.encoder.layers.{layer}.self_attn.k_norm": "k_norm",
            "vision_tower.encoder.layers.{layer}.post_attention_layernorm": "attn_out_norm",
            "vision_tower.encoder.layers.{layer}.pre_feedforward_layernorm": "mlp_norm",
            "vision_tower.encoder.layers.{layer}.post_feedforward_layernorm": "mlp_out_norm",
            "vision_tower.patch_embedder.input_proj": order("patch", "row col color"),
            "vision_tower.patch_embedder.position_embedding_table{|}": shaped(
                "positions", "direction | position | hidden"
            ),
            "vision_tower.std_bias{|}": "mean",
            "vision_tower.std_scale{|}": "scale",
            "embed_vision.embedding_projection": "project",
        },
        keys={"vision_config.rope_parameters.rope_theta": "rope_theta"},
        assumes={"hidden_act": vision.TANH_GELU},
    ),
    megatron=megatron.own_module("gemma_vl/modeling_gemma4_vl.py"),
)

WRAPPERS = [
    Multimodal(
        name="gemma4",
        architecture="Gemma4ForConditionalGeneration",
        releases=("Gemma 4",),
        text="gemma4_text",
        prefixes=INSIDE,
        released_widths=(768, 1152),
        towers=(
            TOWER,
            gemma4_audio.TOWER,
        ),
        tokens={
            "boi_token_id": "<|image>",
            "eoi_token_id": "<image|>",
            "image_token_id": "<|image|>",
            "boa_token_id": "<|audio>",
            "eoa_token_index": "<audio|>",
            "audio_token_id": "<|audio|>",
        },
        mlx={
            GEMMA4.name: mlx.in_vlm(
                GEMMA4,
                "mlx_vlm/models/gemma4/language.py",
                assumes={
                    "image_attention": wrong_if(
                        lambda facts: facts["use_bidirectional_attention"] == "vision",
                        "lets an image's tokens see each other in every layer, and this model only in those "
                        "with a sliding window. "
                        "Text is not affected, so --text-only is right",
                    )
                },
            )
        },
    ),
]
