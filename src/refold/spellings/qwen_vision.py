"""What the vision towers of Qwen-VL and its descendants share: pairs of frames, and a merger."""

from refold.model.keys import Keys, written
from refold.model.multimodal import WIDTH
from refold.model.parts.vision import merged, projector
from refold.model.rows import Table, join, shaped, stored
from refold.spellings import vision

MERGED = merged("spatial_merge_size")
MERGER = projector(MERGED, MERGED, WIDTH)
TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
HF_KEYS: Keys = {
    **vision.PIXEL_KEYS,
    "preprocessor.patch_size": vision.repeated("patch_size"),
    "preprocessor.size": vision.pixel_limits(8, 4096),
}
MMPROJ_KEYS: Keys = {**vision.MMPROJ_KEYS, "vision.attention.layer_norm_epsilon": written(1e-6)}
MLX_PATCHES = stored(join("patch next_patch", inputs=True), "hidden | ... | row | col | color")


# The patches and the attention. Towers differ in their MLP and their merger.
HF_ROWS: Table = {
    "model.visual.patch_embed.proj": shaped(
        join("patch next_patch", per="color", inputs=True),
        "hidden | color | ... | row | col",
    ),
    "model.visual.blocks.{layer}.norm1": "attn_norm",
    "model.visual.blocks.{layer}.attn.qkv": join("q k v"),
    "model.visual.blocks.{layer}.attn.proj": "o",
    "model.visual.blocks.{layer}.norm2": "mlp_norm",
}
MLX_ROWS: Table = {
    "vision_tower.patch_embed.proj": MLX_PATCHES,
    "vision_tower.blocks.{layer}.norm1": "attn_norm",
    "vision_tower.blocks.{layer}.attn.qkv": join("q k v"),
    "vision_tower.blocks.{layer}.attn.proj": "o",
    "vision_tower.blocks.{layer}.norm2": "mlp_norm",
}
