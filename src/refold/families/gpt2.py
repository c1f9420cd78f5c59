"""GPT-2: learned positions, LayerNorm, biases everywhere, and matrices stored [inputs, outputs]."""

from refold.spellings import (
    Family,
    Spelling,
    gguf,
    hf,
    join,
    layer_keys,
    parts,
    transposed,
    written,
)

GPT2 = Family(
    name="gpt2",
    architecture="GPT2LMHeadModel",
    releases=("GPT-2",),
    tower=parts.decoder(
        (
            parts.ATTN_NORM,
            parts.attention(positions=()),
            parts.EVEN_HEADS,
            parts.MLP_NORM,
            parts.mlp(gated=False),
        ),
        norms=parts.LAYER_NORMS,
        embedding=(parts.EMBEDDING, parts.POSITIONS),
    ),
    defaults={
        "vocab_size": 50257,
        "hidden_size": 768,
        "intermediate_size": None,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "max_position_embeddings": 1024,
        "tie_word_embeddings": True,
        "hidden_act": "gelu_new",
        "layer_norm_eps": 1e-05,
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    },
    biases={"attn_norm q k v o mlp_norm up down final_norm": True},
    renamed={
        "n_embd": "hidden_size",
        "n_inner": "intermediate_size",
        "n_layer": "num_hidden_layers",
        "n_head": "num_attention_heads",
        "layer_norm_epsilon": "layer_norm_eps",
        "n_positions": "max_position_embeddings",
        "activation_function": "hidden_act",
    },
    derive=lambda f: {"intermediate_size": f["intermediate_size"] or 4 * f["hidden_size"]},
    layer_keys={"scale_attn_by_inverse_layer_idx": layer_keys.entangling},
    hf=Spelling(
        engine="models/gpt2",
        rows=hf.DECODER
        | {
            "transformer.wte": "embed",
            "transformer.wpe": "positions",
            "transformer.h.{layer}.ln_1": "attn_norm",
            "transformer.h.{layer}.attn.c_attn": transposed(join("q k v")),
            "transformer.h.{layer}.attn.c_proj": transposed("o"),
            "transformer.h.{layer}.ln_2": "mlp_norm",
            "transformer.h.{layer}.mlp.c_fc": transposed("up"),
            "transformer.h.{layer}.mlp.c_proj": transposed("down"),
            "transformer.ln_f": "final_norm",
        },
    ),
    gguf=Spelling(
        engine="src/models/gpt2.cpp",
        rows=gguf.DECODER | gguf.FUSED_QKV,
        keys={"tokenizer.ggml.pre": gguf.pre_tokenizer("gpt-2")},
    ),
    mlx=Spelling(
        engine="models/gpt2.py",
        rows=hf.DECODER
        | {
            "model.wte": "embed",
            "model.wpe": "positions",
            "model.h.{layer}.ln_1": "attn_norm",
            "model.h.{layer}.attn.c_attn": join("q k v"),
            "model.h.{layer}.attn.c_proj": "o",
            "model.h.{layer}.ln_2": "mlp_norm",
            "model.h.{layer}.mlp.c_fc": "up",
            "model.h.{layer}.mlp.c_proj": "down",
            "model.ln_f": "final_norm",
        },
        keys={"n_ctx": written(lambda facts: facts["max_position_embeddings"])},
        assumes={
            "scale_attn_weights": True,
            "scale_attn_by_inverse_layer_idx": False,
            "add_cross_attention": False,
            "intermediate_size": lambda facts: 4 * facts["hidden_size"],
        },
        head="tied",
    ),
)

FAMILIES = [GPT2]
