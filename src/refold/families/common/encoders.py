"""What BERT and the encoders that follow it share."""

from refold.families.common.defaults import defaults
from refold.families.common.gguf import HEADS_FILL_HIDDEN, InGguf, Limit, Ranking
from refold.families.common.gguf_keys import TOKEN_TYPE_COUNT, Keys
from refold.families.common.gguf_limits import ANY_GELU
from refold.families.common.heads import NONE, SEQUENCE, TOKEN
from refold.families.common.hf import Head
from refold.model.mapping.config_map import computed, only_read, whole
from refold.model.mapping.table import Rows, Table, join, shaped, under
from refold.model.part import Part, Parts, Tower
from refold.model.parts.attention import attention
from refold.model.parts.decoder import EMBEDDING, EVEN_HEADS, HEAD
from refold.model.parts.encoder import ATTN_SUM_NORM, BIDIRECTIONAL, EMBED_NORM, MLP_SUM_NORM
from refold.model.parts.feed_forward import mlp
from refold.model.parts.heads import (
    ANSWER_SCORES,
    HEAD_TRANSFORM,
    POOLER,
    PRETRAINING_LEFTOVERS,
    SEQUENCE_SCORES,
    SPARE_POOLER,
    TOKEN_SCORES,
    square,
)
from refold.model.parts.norms import LAYER_NORMS

ANSWER = "ForQuestionAnswering"
BERT_DEFAULTS = defaults({}, vocab=30522, hidden=768, ff=3072, layers=12, heads=12, context=512)
BERT_DEFAULTS |= defaults({}, hidden_act="gelu", layer_norm_eps=1e-12, tied=True)
NORM_BIASES = "embed_norm attn_sum_norm mlp_sum_norm"
_USUAL = (attention(positions=()), EVEN_HEADS, ATTN_SUM_NORM, mlp(gated=False), MLP_SUM_NORM)
OWN_KEYS = Part(neutral={"num_key_value_heads": None})  # no head shares its keys and values
MASKED_LM: Parts = (SPARE_POOLER, HEAD_TRANSFORM, HEAD, PRETRAINING_LEFTOVERS)
MASKED_LM_BIASES = "pooler head_dense head_norm head next_sentence"


def post_norm_encoder(*tables: Parts, sublayers: Parts = _USUAL, head: Parts = MASKED_LM) -> Tower:
    """An encoder with a LayerNorm after the sum of its embedding `tables`, and of each sublayer."""
    return Tower((BIDIRECTIONAL, LAYER_NORMS, EMBEDDING, tables, EMBED_NORM), sublayers, head)


def usual_heads(*, pooler: bool, answers: bool = True) -> tuple[Head, ...]:
    """No head, and those that score each token. Any of these may come with an unused `pooler`."""
    spare, biased = (SPARE_POOLER, "pooler") if pooler else ((), "")
    found = (
        Head(NONE, spare, biases={biased: True}),
        Head(TOKEN, (spare, TOKEN_SCORES), {"classifier": "score"}, {f"{biased} score": True}),
        Head(ANSWER, (spare, ANSWER_SCORES), {"qa_outputs": "score"}, {f"{biased} score": True}),
    )
    return found if answers else found[:-1]


def masked_lm_rows(module: str, transform: str, norm: str) -> Rows:
    """Return the rows of a language head whose bias lies beside its linear module too."""
    return {
        f"{module}.{transform}": "head_dense",
        f"{module}.{norm}": "head_norm",
        f"{module}.{{decoder.weight|bias}}": "head",
        f"{module}.decoder.bias{{|}}": "head_bias_copy",
    }


def gamma_and_beta(rows: Table) -> Rows:
    """Return the rows of LayerNorms, under the names that they had in TensorFlow."""
    return {f"{n}.{{gamma|beta}}": row for n, row in rows.items() if n.endswith("LayerNorm")}


def flash_rows(attention: str, inward: Table) -> Rows:
    """Return the rows of flash-attention's BERT, with these names for attention and MLP inputs."""
    return {
        "embeddings.word_embeddings": "embed",
        "embeddings.token_type_embeddings": "token_types",
        "emb_ln": "embed_norm",
        **under(f"encoder.layers.{{layer}}.{attention}.", {"Wqkv": join("q k v"), "out_proj": "o"}),
        "encoder.layers.{layer}.norm1": "attn_sum_norm",
        **under("encoder.layers.{layer}.mlp.", {**inward, "fc2": "down"}),
        "encoder.layers.{layer}.norm2": "mlp_sum_norm",
        "pooler.dense": "pooler",
    }


# transformers renames the modules of the encoders with rotary positions as it loads them.
ROTARY_MODULES: Table = {
    "embeddings.LayerNorm": "embed_norm",
    **{f"layers.{{layer}}.self_attn.{role}_proj": role for role in "qkvo"},
    "layers.{layer}.post_attention_layernorm": "attn_sum_norm",
    "layers.{layer}.post_mlp_layernorm": "mlp_sum_norm",
}
ENCODER_ROWS: Table = {
    "token_types": "token_types",
    "token_embd_norm": "embed_norm",
    "blk.{layer}.attn_output_norm": "attn_sum_norm",
    "blk.{layer}.layer_output_norm": "mlp_sum_norm",
    "cls": "pooler",
}
# llama-quantize writes a matrix of one row as a vector.
ONE_ROW: tuple[Table, ...] = (
    {"token_types": shaped("token_types", "token_type hidden")},
    {"cls.output": shaped("score", "label hidden")},
)
NOT_CAUSAL: Keys = {"attention.causal": computed(False, bool)}
_SECOND_TEXT = Limit(
    lambda facts: facts["type_vocab_size"] > 1,
    "gives every token the type 0, so the scores of a pair of texts will differ from transformers'",
    refuses=False,
)
GGUF_BERT = InGguf(
    "bert",
    ENCODER_ROWS,
    {**NOT_CAUSAL, TOKEN_TYPE_COUNT: only_read(whole("type_vocab_size"))},
    {"hidden_act": "gelu"},
    older=ONE_ROW,
    head="none",
    limits=(HEADS_FILL_HIDDEN, ANY_GELU),
    kept=("hidden_act",),
    ranking=Ranking(limits=(_SECOND_TEXT,)),
    claims=lambda keys: TOKEN_TYPE_COUNT in keys,
)


# It has a pooler of its own. Older checkpoints hold that of the base model too.
ROBERTA_CLASSIFIER = Head(
    SEQUENCE,
    (square("base_pooler", used=False), POOLER, SEQUENCE_SCORES),
    {"roberta.pooler.dense": "base_pooler", "classifier.dense": "pooler"}
    | {"classifier.out_proj": "score"},
    {"base_pooler pooler score": True},
)
