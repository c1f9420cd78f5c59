"""RoBERTa: BERT, with positions that start after the padding token's id."""

from refold.spellings import ConfigKey, Family, Spelling, encoders, gguf, join, parts, unused

ROBERTA = Family(
    name="roberta",
    architecture="RobertaForMaskedLM",
    releases=("RoBERTa",),
    tower=encoders.post_norm_encoder(parts.POSITIONS_AFTER_PADDING, parts.TOKEN_TYPES),
    defaults={
        "vocab_size": 50265,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "max_position_embeddings": 512,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-12,
        "tie_word_embeddings": True,
        "type_vocab_size": 2,
        "is_decoder": False,
        "add_cross_attention": False,
        "position_embedding_type": "absolute",
        "pad_token_id": 1,
    },
    biases={
        "q k v o up down embed_norm attn_sum_norm mlp_sum_norm pooler": True,
        "head_dense head_norm head next_sentence": True,
    },
    heads=(*encoders.usual_heads(pooler=True), encoders.ROBERTA_CLASSIFIER),
    hf=Spelling(
        engine="models/roberta",
        rows={
            "roberta.embeddings.word_embeddings": "embed",
            "roberta.embeddings.position_embeddings": join("skipped_positions positions"),
            "roberta.embeddings.token_type_embeddings": "token_types",
            "roberta.embeddings.LayerNorm": "embed_norm",
            "roberta.encoder.layer.{layer}.attention.self.query": "q",
            "roberta.encoder.layer.{layer}.attention.self.key": "k",
            "roberta.encoder.layer.{layer}.attention.self.value": "v",
            "roberta.encoder.layer.{layer}.attention.output.dense": "o",
            "roberta.encoder.layer.{layer}.attention.output.LayerNorm": "attn_sum_norm",
            "roberta.encoder.layer.{layer}.intermediate.dense": "up",
            "roberta.encoder.layer.{layer}.output.dense": "down",
            "roberta.encoder.layer.{layer}.output.LayerNorm": "mlp_sum_norm",
            "roberta.pooler.dense": "pooler",
            "lm_head.dense": "head_dense",
            "lm_head.layer_norm": "head_norm",
            "lm_head.{decoder.weight|bias}": "head",
            "lm_head.decoder.bias{|}": "head_bias_copy",
        },
    ),
    gguf=Spelling(
        name="bert",
        engine="src/models/bert.cpp",
        borrowed=True,
        rows=gguf.DECODER | encoders.GGUF_ROWS,
        older=(encoders.GGUF_ONE_ROW[0], encoders.GGUF_ONE_ROW[1]),
        keys={
            **encoders.GGUF_KEYS,
            "context_length": ConfigKey(
                "max_position_embeddings",
                int,
                encode=lambda facts: parts.usable_positions(dict(facts)),
            ),
        },
        assumes={
            "pad_token_id": unused(),
            "max_position_embeddings": unused(),
            **gguf.EVEN_HEADS,
            **encoders.GGUF_GELU,
        },
        head="none",
        classifier=encoders.GGUF_CLASSIFIER,
    ),
)

FAMILIES = [ROBERTA]
