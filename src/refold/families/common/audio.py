"""The names and keys that audio towers share in an mmproj file."""

from refold.families.common import vision
from refold.families.common.multimodal import WIDTH
from refold.model.mapping.config_map import computed, whole, written
from refold.model.mapping.table import Table

MMPROJ_ROWS: Table = {f"a{name[1:]}": row for name, row in vision.MMPROJ_ROWS.items()}
MMPROJ_KEYS: vision.Keys = {
    "has_audio_encoder": computed(True, bool),
    "audio.projection_dim": written(lambda facts: facts[WIDTH]),
    "audio.embedding_length": whole("hidden_size", required=True),
    "audio.feed_forward_length": whole("intermediate_size", required=True),
    "audio.block_count": whole("num_hidden_layers", required=True),
    "audio.attention.head_count": whole("num_attention_heads", required=True),
    "audio.attention.layer_norm_epsilon": written(1e-5),
    "audio.num_mel_bins": whole("num_mel_bins", required=True),
}
