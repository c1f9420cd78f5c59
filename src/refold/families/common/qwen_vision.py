"""What the vision towers of Qwen-VL and its descendants share: pairs of frames, and a merger."""

from refold.families.common import vision
from refold.families.common.multimodal import PROCESSOR, WIDTH
from refold.model.mapping.config_map import written
from refold.model.mapping.table import Table, join, shaped
from refold.model.parts.vision import merged, projector

MERGED = merged("spatial_merge_size")
MERGER = projector(MERGED, MERGED, WIDTH)
RENAMED = {"depth": "num_hidden_layers", "num_heads": "num_attention_heads"}
RENAMED |= {"in_channels": "num_channels"}
DEFAULTS = {"num_attention_heads": 16, "num_channels": 3, "patch_size": 14, "rope_theta": 1e4}
DEFAULTS |= {"spatial_merge_size": 2, "temporal_patch_size": 2}
TOKENS = {"image_token_id": "<|image_pad|>", "video_token_id": "<|video_pad|>"}
TOKENS |= {"vision_start_token_id": "<|vision_start|>", "vision_end_token_id": "<|vision_end|>"}

_FRAMES = join("patch next_patch", per="color", inputs=True)
ROWS: Table = {
    "patch_embed.proj": shaped(_FRAMES, "hidden | color | ... | row | col"),
    "blocks.{layer}.norm1": "attn_norm",
    "blocks.{layer}.attn.qkv": join("q k v"),
    "blocks.{layer}.attn.proj": "o",
    "blocks.{layer}.norm2": "mlp_norm",
}
GATED_MLP: Table = {f"blocks.{{layer}}.mlp.{role}_proj": role for role in ("gate", "up", "down")}
OUT_WIDTH = {"vision_config.out_hidden_size": written(lambda facts: facts[WIDTH])}
KEYS = {**vision.PIXEL_KEYS, f"{PROCESSOR}.patch_size": vision.repeated("patch_size")}
KEYS |= {f"{PROCESSOR}.size": vision.pixel_limits(8, 4096)}
CONSTANTS = {f"{PROCESSOR}.image_processor_type": "Qwen2VLImageProcessor"}

MMPROJ_ROWS: Table = {
    **vision.MMPROJ_ROWS,
    **vision.MLP_PROJECTOR,
    "v.patch_embd.weight.1{|}": shaped("next_patch", "hidden | color | row | col"),
}
FUSED_QKV: Table = {"v.blk.{layer}.attn_qkv": join("q k v")}
MMPROJ_KEYS = {**vision.MMPROJ_KEYS, "vision.attention.layer_norm_epsilon": written(1e-6)}
