"""Jina Embeddings 3: XLM-R with rotary positions."""

from refold.spellings import Family, Spelling, encoders, gguf, join, parts, without

JINA_V3 = Family(
    name="jina_embeddings_v3",
    architecture="JinaEmbeddingsV3ForMaskedLM",
    releases=("Jina Embeddings 3",),
    tower=encoders.post_norm_encoder(
        parts.TOKEN_TYPES,
        sublayers=(
            parts.attention(),
            encoders.OWN_KEYS,
            parts.ATTN_SUM_NORM,
            parts.mlp(gated=False),
            parts.MLP_SUM_NORM,
        ),
    ),
    defaults={
        "vocab_size": 250002,
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "max_position_embeddings": 8194,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-05,
        "tie_word_embeddings": True,
        "type_vocab_size": 1,
        "rope_theta": 20000.0,
        "rope_scaling": None,
    },
    biases={
        "q k v o up down embed_norm attn_sum_norm mlp_sum_norm pooler": True,
        "head_dense head_norm head next_sentence": True,
    },
    heads=(*encoders.usual_heads(pooler=True), encoders.ROBERTA_CLASSIFIER),
    hf=Spelling(
        engine="models/jina_embeddings_v3",
        rows={
            "roberta.embeddings.word_embeddings": "embed",
            "roberta.embeddings.token_type_embeddings": "token_types",
            "roberta.emb_ln": "embed_norm",
            "roberta.encoder.layers.{layer}.mixer.Wqkv": join("q k v"),
            "roberta.encoder.layers.{layer}.mixer.out_proj": "o",
            "roberta.encoder.layers.{layer}.norm1": "attn_sum_norm",
            "roberta.encoder.layers.{layer}.mlp.fc1": "up",
            "roberta.encoder.layers.{layer}.mlp.fc2": "down",
            "roberta.encoder.layers.{layer}.norm2": "mlp_sum_norm",
            "roberta.pooler.dense": "pooler",
            "lm_head.dense": "head_dense",
            "lm_head.layer_norm": "head_norm",
            "lm_head.{decoder.weight|bias}": "head",
            "lm_head.decoder.bias{|}": "head_bias_copy",
        },
        older=(
            {
                "roberta.embeddings.LayerNorm": "embed_norm",
                "roberta.layers.{layer}.self_attn.q_proj": "q",
                "roberta.layers.{layer}.self_attn.k_proj": "k",
                "roberta.layers.{layer}.self_attn.v_proj": "v",
                "roberta.layers.{layer}.self_attn.o_proj": "o",
                "roberta.layers.{layer}.post_attention_layernorm": "attn_sum_norm",
                "roberta.layers.{layer}.post_mlp_layernorm": "mlp_sum_norm",
                "roberta.layers.{layer}.mlp.fc1": "up",
                "roberta.layers.{layer}.mlp.fc2": "down",
            },
        ),
        state_dict="older",
    ),
    gguf=Spelling(
        name="jina-bert-v3",
        engine="src/models/jina-bert-v3.cpp",
        claims=lambda keys: "tokenizer.ggml.token_type_count" in keys,
        rows=without(gguf.DECODER | encoders.GGUF_ROWS, "pooler"),
        older=(encoders.GGUF_ONE_ROW[0],),
        keys=encoders.GGUF_KEYS,
        assumes={**gguf.EVEN_HEADS, **encoders.GGUF_GELU},
        head="none",
    ),
)

FAMILIES = [JINA_V3]
