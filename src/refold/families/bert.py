"""BERT: learned positions and token types, a LayerNorm after each sum, and biases everywhere."""

from refold.spellings import Family, Spelling, encoders, gguf, parts

BERT = Family(
    name="bert",
    architecture="BertForMaskedLM",
    releases=("BERT", "MiniLM", "BGE", "E5", "GTE"),
    tower=encoders.post_norm_encoder(parts.POSITIONS, parts.TOKEN_TYPES),
    defaults={
        "vocab_size": 30522,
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
    },
    biases={
        "q k v o up down embed_norm attn_sum_norm mlp_sum_norm pooler": True,
        "head_dense head_norm head next_sentence": True,
    },
    other_classes=("BertForPreTraining",),
    heads=(*encoders.usual_heads(pooler=True), encoders.BERT_CLASSIFIER),
    hf=Spelling(
        engine="models/bert",
        rows={
            "bert.embeddings.word_embeddings": "embed",
            "bert.embeddings.position_embeddings": "positions",
            "bert.embeddings.token_type_embeddings": "token_types",
            "bert.embeddings.LayerNorm": "embed_norm",
            "bert.encoder.layer.{layer}.attention.self.query": "q",
            "bert.encoder.layer.{layer}.attention.self.key": "k",
            "bert.encoder.layer.{layer}.attention.self.value": "v",
            "bert.encoder.layer.{layer}.attention.output.dense": "o",
            "bert.encoder.layer.{layer}.attention.output.LayerNorm": "attn_sum_norm",
            "bert.encoder.layer.{layer}.intermediate.dense": "up",
            "bert.encoder.layer.{layer}.output.dense": "down",
            "bert.encoder.layer.{layer}.output.LayerNorm": "mlp_sum_norm",
            "bert.pooler.dense": "pooler",
            "cls.seq_relationship": "next_sentence",
            "cls.predictions.transform.dense": "head_dense",
            "cls.predictions.transform.LayerNorm": "head_norm",
            "cls.predictions.{decoder.weight|bias}": "head",
            "cls.predictions.decoder.bias{|}": "head_bias_copy",
        },
        older=(
            {
                "bert.embeddings.LayerNorm.{gamma|beta}": "embed_norm",
                "bert.encoder.layer.{layer}.attention.output.LayerNorm.{gamma|beta}": "attn_sum_norm",
                "bert.encoder.layer.{layer}.output.LayerNorm.{gamma|beta}": "mlp_sum_norm",
                "cls.predictions.transform.LayerNorm.{gamma|beta}": "head_norm",
            },
        ),
    ),
    gguf=Spelling(
        engine="src/models/bert.cpp",
        claims=lambda keys: "tokenizer.ggml.token_type_count" in keys,
        rows=gguf.DECODER | encoders.GGUF_ROWS,
        older=(encoders.GGUF_ONE_ROW[0], encoders.GGUF_ONE_ROW[1]),
        keys=encoders.GGUF_KEYS,
        assumes={**gguf.EVEN_HEADS, **encoders.GGUF_GELU},
        head="none",
        classifier=encoders.GGUF_CLASSIFIER,
    ),
)

FAMILIES = [BERT]
