"""The names of the embeddings that Gemma 3n and 4 have for each layer."""

from refold.mapping.table import Table

PER_LAYER_HF: Table = {
    "model.embed_tokens_per_layer": "layer_embed",
    "model.per_layer_model_projection": "layer_embed_mix",
    "model.per_layer_projection_norm": "layer_embed_norm",
    "model.layers.{layer}.per_layer_input_gate": "layer_input_gate",
    "model.layers.{layer}.per_layer_projection": "layer_input_up",
    "model.layers.{layer}.post_per_layer_input_norm": "layer_input_norm",
}
PER_LAYER_GGUF: Table = {
    "per_layer_token_embd": "layer_embed",
    "per_layer_model_proj": "layer_embed_mix",
    "per_layer_proj_norm": "layer_embed_norm",
    "blk.{layer}.inp_gate": "layer_input_gate",
    "blk.{layer}.proj": "layer_input_up",
    "blk.{layer}.post_norm": "layer_input_norm",
}
