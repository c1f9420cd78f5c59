"""DistilBERT: BERT without token types or a pooler, under other names."""

import math

from refold.spellings import Document, Family, Head, Spelling, encoders, gguf, heads, parts

_EPSILON = 1e-12  # its code fixes this


def _is_distilbert(keys: Document) -> bool:
    stated = keys.get("attention.layer_norm_epsilon")
    fixed = isinstance(stated, float) and math.isclose(stated, _EPSILON, rel_tol=1e-6)
    return fixed and "tokenizer.ggml.token_type_count" not in keys


# It has a ReLU, where llama.cpp has tanh.
_CLASSIFIER = Head(
    heads.SEQUENCE,
    (parts.square("head_dense"), parts.SEQUENCE_SCORES),
    {"pre_classifier": "head_dense", "classifier": "score"},
    {"head_dense score": True},
)

DISTILBERT = Family(
    name="distilbert",
    architecture="DistilBertForMaskedLM",
    releases=("DistilBERT",),
    tower=encoders.post_norm_encoder(parts.POSITIONS, head=(parts.HEAD_TRANSFORM, parts.HEAD)),
    defaults={
        "vocab_size": 30522,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 6,
        "num_attention_heads": 12,
        "max_position_embeddings": 512,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-12,
        "tie_word_embeddings": True,
    },
    biases={
        "q k v o up down embed_norm attn_sum_norm mlp_sum_norm head_dense": True,
        "head_norm head": True,
    },
    renamed={
        "dim": "hidden_size",
        "hidden_dim": "intermediate_size",
        "activation": "hidden_act",
        "n_layers": "num_hidden_layers",
        "n_heads": "num_attention_heads",
    },
    derive=lambda _: {"layer_norm_eps": _EPSILON},
    heads=(*encoders.usual_heads(pooler=False), _CLASSIFIER),
    hf=Spelling(
        engine="models/distilbert",
        rows={
            "distilbert.embeddings.word_embeddings": "embed",
            "distilbert.embeddings.position_embeddings": "positions",
            "distilbert.embeddings.LayerNorm": "embed_norm",
            "distilbert.transformer.layer.{layer}.attention.q_lin": "q",
            "distilbert.transformer.layer.{layer}.attention.k_lin": "k",
            "distilbert.transformer.layer.{layer}.attention.v_lin": "v",
            "distilbert.transformer.layer.{layer}.attention.out_lin": "o",
            "distilbert.transformer.layer.{layer}.sa_layer_norm": "attn_sum_norm",
            "distilbert.transformer.layer.{layer}.ffn.lin1": "up",
            "distilbert.transformer.layer.{layer}.ffn.lin2": "down",
            "distilbert.transformer.layer.{layer}.output_layer_norm": "mlp_sum_norm",
            "vocab_transform": "head_dense",
            "vocab_layer_norm": "head_norm",
            "vocab_projector": "head",
        },
    ),
    gguf=Spelling(
        name="bert",
        engine="src/models/bert.cpp",
        claims=_is_distilbert,
        rows=gguf.DECODER | encoders.GGUF_ROWS,
        keys=encoders.GGUF_KEYS,
        assumes={**gguf.EVEN_HEADS, **encoders.GGUF_GELU},
        head="none",
    ),
)

FAMILIES = [DISTILBERT]
