"""BERT: learned positions and token types, a LayerNorm after each sum, and biases everywhere."""

from refold.families.common import encoders
from refold.families.common.heads import SEQUENCE
from refold.families.common.hf import Head, InHf
from refold.model.family import Family
from refold.model.mapping.table import Table, under
from refold.model.parts.decoder import POSITIONS
from refold.model.parts.encoder import TOKEN_TYPES
from refold.model.parts.heads import POOLER, SEQUENCE_SCORES

BASE_ROWS: Table = {
    "embeddings.word_embeddings": "embed",
    "embeddings.position_embeddings": "positions",
    "embeddings.token_type_embeddings": "token_types",
    "embeddings.LayerNorm": "embed_norm",
    "encoder.layer.{layer}.attention.self.query": "q",
    "encoder.layer.{layer}.attention.self.key": "k",
    "encoder.layer.{layer}.attention.self.value": "v",
    "encoder.layer.{layer}.attention.output.dense": "o",
    "encoder.layer.{layer}.attention.output.LayerNorm": "attn_sum_norm",
    "encoder.layer.{layer}.intermediate.dense": "up",
    "encoder.layer.{layer}.output.dense": "down",
    "encoder.layer.{layer}.output.LayerNorm": "mlp_sum_norm",
    "pooler.dense": "pooler",
}
_ROWS = under("bert.", BASE_ROWS) | {"cls.seq_relationship": "next_sentence"}
_ROWS |= encoders.masked_lm_rows("cls.predictions", "transform.dense", "transform.LayerNorm")
CLASSIFIER = Head(
    SEQUENCE, (POOLER, SEQUENCE_SCORES), {"classifier": "score"}, {"pooler score": True}
)
_HF = InHf(
    _ROWS,
    older=(encoders.gamma_and_beta(_ROWS),),
    heads=(*encoders.usual_heads(pooler=True), CLASSIFIER),
    classes=("BertForPreTraining",),
)

BERT = Family(
    "bert",
    "BertForMaskedLM",
    encoders.post_norm_encoder(POSITIONS, TOKEN_TYPES),
    encoders.BERT_DEFAULTS
    | {"type_vocab_size": 2, "is_decoder": False, "add_cross_attention": False}
    | {"position_embedding_type": "absolute"},
    (_HF, encoders.GGUF_BERT),
    biases={f"q k v o up down {encoders.NORM_BIASES} {encoders.MASKED_LM_BIASES}": True},
)

FAMILIES = [BERT]
