"""The vision tower of Muse Glimmer: attention in windows, and an MLP of three layers on squares."""

import math
import operator

from refold.spellings import (
    ABSENT,
    Config,
    ConfigKey,
    Facts,
    Family,
    Fold,
    Spelling,
    interleaved,
    join,
    parts,
    shaped,
    vision,
    written,
    wrong_if,
)


def _layer_kinds(facts: Config) -> Config:
    """Return the stated kinds, or else full attention in each fourth layer and in the last."""
    layers = range(1, facts["num_hidden_layers"] + 1)
    usual = [parts.FULL if n % 4 == 0 or n == len(layers) else "window_attention" for n in layers]
    return {"kinds": facts["kinds"] or usual}


def _grid(shape: list[int], _: Facts) -> Config:
    return dict.fromkeys(("pos_emb_height", "pos_emb_width"), math.isqrt(shape[0]))


_INNER = "projector_hidden_size"

TOWER = Family(
    name="muse_glimmer_vision",
    architecture="MuseGlimmerVisionModel",
    tower=parts.Tower(
        (
            (parts.FRAME_PATCHES, parts.norm("first_norm"), parts.LAYER_NORMS),
            parts.patch_positions(lambda facts: facts["pos_emb_height"] * facts["pos_emb_width"]),
        ),
        vision.PLAIN_LAYER,
        (
            (parts.FINAL_NORM, parts.linear("project_up", parts.merged("merge_size"), _INNER)),
            (
                parts.linear("mix", _INNER, _INNER),
                parts.linear("project", _INNER, "text_hidden_size"),
            ),
        ),
    ),
    defaults={
        "image_mean": [0.5, 0.5, 0.5],
        "image_std": [0.5, 0.5, 0.5],
        "hidden_size": 1536,
        "intermediate_size": 8960,
        "num_hidden_layers": 50,
        "num_attention_heads": 16,
        "num_channels": 3,
        "patch_size": 14,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-05,
        "rope_theta": 10000.0,
        "pos_emb_height": 32,
        "pos_emb_width": 32,
        "patch_temporal": 2,
        "merge_size": 2,
        "kinds": None,
        _INNER: 4096,
        "projector_hidden_act": "gelu",
    },
    biases={"first_norm attn_norm q k v o mlp_norm up down final_norm": True},
    renamed={"layer_types": "kinds"},
    derive=_layer_kinds,
    section="vision_config",
    hf=Spelling(
        rows={
            "model.vision_tower.patch_embedder.patch_embedding": join(
                "patch next_patch", inputs=True
            ),
            "model.vision_tower.patch_embedder.position_embedding_table": "positions",
            "model.vision_tower.ln_pre": "first_norm",
            "model.vision_tower.layers.{layer}.norm1": "attn_norm",
            "model.vision_tower.layers.{layer}.attn.q_proj": "q",
            "model.vision_tower.layers.{layer}.attn.k_proj": "k",
            "model.vision_tower.layers.{layer}.attn.v_proj": "v",
            "model.vision_tower.layers.{layer}.attn.proj": "o",
            "model.vision_tower.layers.{layer}.norm2": "mlp_norm",
            "model.vision_tower.layers.{layer}.mlp.fc1": "up",
            "model.vision_tower.layers.{layer}.mlp.fc2": "down",
            "model.vision_tower.ln_post": "final_norm",
            "model.vision_adapter.fc1": "project_up",
            "model.vision_adapter.fc2": "mix",
            "model.vision_projection": "project",
        },
        keys={
            **vision.PIXEL_KEYS,
            _INNER: _INNER,
            "projector_hidden_act": "projector_hidden_act",
            "out_hidden_size": written(lambda f: f["hidden_size"] * f["merge_size"] ** 2),
            "preprocessor.patch_size": vision.repeated("patch_size"),
            "preprocessor.image_processor_type": written("MuseGlimmerImageProcessor"),
        },
    ),
    gguf=Spelling(
        name="muse-glimmer",
        engine="tools/mtmd/models/muse-glimmer.cpp",
        rows=vision.MMPROJ_ROWS
        | {
            # llama.cpp takes the sum of the two frames' kernels. These are for the way back.
            "v.unused_patch_embd.0": shaped("patch", "hidden | color | row | col"),
            "v.unused_patch_embd.1": shaped("next_patch", "hidden | color | row | col"),
            "v.blk.{layer}.attn_q": interleaved("q"),
            "v.blk.{layer}.attn_k": interleaved("k"),
            "mm.0": "project_up",
            "mm.1": "mix",
            "mm.2": "project",
        },
        folds={
            "v.patch_embd.weight": Fold(
                operator.add,
                "patch next_patch",
                lambda f: (f["hidden_size"], 3, f["patch_size"], f["patch_size"]),
            )
        },
        keys={
            **vision.MMPROJ_KEYS,
            "use_gelu": None,  # it always has the exact one
            "use_silu": None,
            "vision.image_size": written(
                lambda f: f["pos_emb_height"] * f["patch_size"] * f["merge_size"]
            ),
            "vision.spatial_merge_size": written(2),
            "v.position_embd.weight": ConfigKey(encode=lambda _: ABSENT, decode=_grid),
            "mm.0.weight": vision.dimensions(_INNER),
        },
        assumes={
            "vision_tower": wrong_if(
                lambda _: True,
                "repeats the edge of the table of positions where transformers pads it with zeros, "
                "so its embeddings differ for an image with more patches than that table",
            )
        },
    ),
)
