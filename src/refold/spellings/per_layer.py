"""The per-layer embeddings of Gemma 3n and 4, and how llama.cpp shares their keys."""

from refold.model.assumptions import Assumptions, wrong_if
from refold.model.parts.per_layer import SHARED_LAYERS
from refold.model.parts.positions import FULL, SLIDING
from refold.model.rows import shared

HF_ROWS = shared(
    {
        "model.embed_tokens_per_layer": "layer_embed",
        "model.per_layer_model_projection": "layer_embed_mix",
        "model.per_layer_projection_norm": "layer_embed_norm",
        "model.layers.{layer}.per_layer_input_gate": "layer_input_gate",
        "model.layers.{layer}.per_layer_projection": "layer_input_up",
        "model.layers.{layer}.post_per_layer_input_norm": "layer_input_norm",
    }
)
GGUF_ROWS = shared(
    {
        "per_layer_token_embd": "layer_embed",
        "per_layer_model_proj": "layer_embed_mix",
        "per_layer_proj_norm": "layer_embed_norm",
        "blk.{layer}.inp_gate": "layer_input_gate",
        "blk.{layer}.proj": "layer_input_up",
        "blk.{layer}.post_norm": "layer_input_norm",
    }
)
GGUF_ASSUMES: Assumptions = {
    "shared_kv_layers": wrong_if(
        lambda f: (
            f[SHARED_LAYERS] and f["layer_types"][: -f[SHARED_LAYERS]][-2:] != [SLIDING, FULL]
        ),
        "needs the layers with keys of their own to end in a sliding one and a full one",
    )
}
