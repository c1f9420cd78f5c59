"""The names and keys that audio towers share in an mmproj file."""

from refold.model.keys import Keys, computed, int_key, written
from refold.model.multimodal import WIDTH
from refold.model.rows import shaped, shared

MMPROJ_ROWS = shared(
    {
        "a.class_embd{|}": "class_token",
        "a.patch_embd": shaped("patch", "hidden | color | row | col"),
        "a.position_embd": "positions",
        "a.pre_ln": "first_norm",
        "a.blk.{layer}.ln1": "attn_norm",
        "a.blk.{layer}.attn_q": "q",
        "a.blk.{layer}.attn_k": "k",
        "a.blk.{layer}.attn_v": "v",
        "a.blk.{layer}.attn_q_norm": "q_norm",
        "a.blk.{layer}.attn_k_norm": "k_norm",
        "a.blk.{layer}.attn_out": "o",
        "a.blk.{layer}.attn_post_norm": "attn_out_norm",
        "a.blk.{layer}.ln2": "mlp_norm",
        "a.blk.{layer}.ffn_gate": "gate",
        "a.blk.{layer}.ffn_up": "up",
        "a.blk.{layer}.ffn_down": "down",
        "a.blk.{layer}.ffn_post_norm": "mlp_out_norm",
        "a.post_ln": "final_norm",
    }
)
MMPROJ_KEYS: Keys = {
    "has_audio_encoder": computed(True, bool),
    "audio.projection_dim": written(lambda facts: facts[WIDTH]),
    "audio.embedding_length": int_key("hidden_size", required=True),
    "audio.feed_forward_length": int_key("intermediate_size", required=True),
    "audio.block_count": int_key("num_hidden_layers", required=True),
    "audio.attention.head_count": int_key("num_attention_heads", required=True),
    "audio.attention.layer_norm_epsilon": written(1e-5),
    "audio.num_mel_bins": int_key("num_mel_bins", required=True),
}


WHISPER_RENAMED = {
    "activation_function": "hidden_act",
    "d_model": "hidden_size",
    "encoder_layers": "num_hidden_layers",
    "encoder_attention_heads": "num_attention_heads",
    "encoder_ffn_dim": "intermediate_size",
}
