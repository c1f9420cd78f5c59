"""BLOOM: ALiBi, a norm on the embedding, and q, k and v fused head by head."""

from refold.spellings import Family, Spelling, computed, gguf, hf, join, parts, written

BLOOM = Family(
    name="bloom",
    architecture="BloomForCausalLM",
    releases=("BLOOM", "BLOOMZ"),
    tower=parts.decoder(
        (
            parts.ATTN_NORM,
            parts.attention(positions=parts.ALIBI),
            parts.EVEN_HEADS,
            parts.MLP_NORM,
            parts.mlp(gated=False),
        ),
        norms=parts.LAYER_NORMS,
        embedding=(parts.EMBEDDING, parts.norm("embed_norm")),
    ),
    defaults={
        "vocab_size": 250880,
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 8,
        "tie_word_embeddings": True,
        "layer_norm_eps": 1e-05,
        "apply_residual_connection_post_layernorm": False,
    },
    biases={"embed_norm attn_norm q k v o mlp_norm up down final_norm": True},
    renamed={
        "n_layer": "num_hidden_layers",
        "n_head": "num_attention_heads",
        "layer_norm_epsilon": "layer_norm_eps",
    },
    aliases={"n_embed": "hidden_size"},
    derive=lambda f: {"intermediate_size": 4 * f["hidden_size"], "hidden_act": "gelu_pytorch_tanh"},
    hf=Spelling(
        engine="models/bloom",
        stops_at={"vLLM": f"fp8 {hf.PACKED}"},
        rows=hf.DECODER
        | {
            "transformer.word_embeddings": "embed",
            "transformer.h.{layer}.input_layernorm": "attn_norm",
            "transformer.h.{layer}.self_attention.query_key_value": join("q k v", per="group"),
            "transformer.h.{layer}.self_attention.dense": "o",
            "transformer.h.{layer}.post_attention_layernorm": "mlp_norm",
            "transformer.h.{layer}.mlp.dense_h_to_4h": "up",
            "transformer.h.{layer}.mlp.dense_4h_to_h": "down",
            "transformer.ln_f": "final_norm",
            "transformer.word_embeddings_layernorm": "embed_norm",
        },
    ),
    gguf=Spelling(
        engine="src/models/bloom.cpp",
        rows=gguf.DECODER | gguf.FUSED_QKV | {"token_embd_norm": "embed_norm"},
        keys={
            "context_length": written(lambda facts: facts.get("seq_length") or 2048),
            "feed_forward_length": computed(lambda facts: facts["intermediate_size"]),
        },
    ),
)

FAMILIES = [BLOOM]
