"""DistilBERT: BERT without token types or a pooler, under other names."""

import math
from dataclasses import replace

from refold.containers.documents import Document
from refold.families.common import encoders
from refold.families.common.defaults import defaults
from refold.families.common.gguf_keys import TOKEN_TYPE_COUNT
from refold.families.common.heads import SEQUENCE
from refold.families.common.hf import Head, InHf
from refold.model.family import Family
from refold.model.mapping.table import Table
from refold.model.parts.decoder import HEAD, POSITIONS
from refold.model.parts.heads import HEAD_TRANSFORM, SEQUENCE_SCORES, square

_ROWS: Table = {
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
}
_CLASSIFIER = Head(  # with a ReLU, where llama.cpp has tanh
    SEQUENCE,
    (square("head_dense"), SEQUENCE_SCORES),
    {"pre_classifier": "head_dense", "classifier": "score"},
    {"head_dense score": True},
)
_EPSILON = 1e-12  # its code fixes this


def _claims(keys: Document) -> bool:
    stated = keys.get("attention.layer_norm_epsilon")
    fixed = isinstance(stated, float) and math.isclose(stated, _EPSILON, rel_tol=1e-6)
    return fixed and TOKEN_TYPE_COUNT not in keys


DISTILBERT = Family(
    "distilbert",
    "DistilBertForMaskedLM",
    encoders.post_norm_encoder(POSITIONS, head=(HEAD_TRANSFORM, HEAD)),
    defaults(encoders.BERT_DEFAULTS, layers=6),
    (
        InHf(_ROWS, heads=(*encoders.usual_heads(pooler=False), _CLASSIFIER)),
        replace(encoders.GGUF_BERT, name="bert", ranking=None, claims=_claims),
    ),
    biases={f"q k v o up down {encoders.NORM_BIASES} head_dense head_norm head": True},
    renamed={"dim": "hidden_size", "hidden_dim": "intermediate_size", "activation": "hidden_act"}
    | {"n_layers": "num_hidden_layers", "n_heads": "num_attention_heads"},
    derive=lambda _: {"layer_norm_eps": _EPSILON},
)

FAMILIES = [DISTILBERT]
