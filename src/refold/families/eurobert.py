"""EuroBERT: Llama, with attention in both directions."""

from refold.spellings import Family, Head, Spelling, encoders, gguf, heads, hf, parts

_CLASSIFIER = Head(
    heads.SEQUENCE,
    (parts.square("head_dense"), parts.SEQUENCE_SCORES),
    {"dense": "head_dense", "classifier": "score"},
    {"head_dense score": True},
    {"classifier_pooling": "late"},
)

EUROBERT = Family(
    name="eurobert",
    architecture="EuroBertForMaskedLM",
    releases=("EuroBERT",),
    tower=parts.decoder(
        parts.ATTN_NORM,
        parts.attention(),
        parts.MLP_NORM,
        parts.mlp(),
        embedding=(parts.BIDIRECTIONAL, parts.EMBEDDING),
    ),
    defaults={
        "vocab_size": 128256,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "hidden_act": "silu",
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-05,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
    },
    biases={"q k v o": "attention_bias", "gate up down head": "mlp_bias"},
    heads=(*encoders.usual_heads(pooler=False, answers=False), _CLASSIFIER),
    hf=Spelling(engine="models/eurobert", rows=hf.DECODER),
    gguf=Spelling(
        engine="src/models/eurobert.cpp",
        rows=gguf.DECODER,
        keys=encoders.NOT_CAUSAL,
        assumes=gguf.EVEN_HEADS,
        head="none",
    ),
)

FAMILIES = [EUROBERT]
