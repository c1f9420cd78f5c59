"""What BERT and the encoders that follow it share."""

from refold.model.assumptions import Assumption, Assumptions, wrong_if
from refold.model.family import Head
from refold.model.keys import Keys, computed, int_key, only_read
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
from refold.model.rows import shaped, shared
from refold.model.spelling import Classifier
from refold.spellings.gguf.keys import TOKEN_TYPE_COUNT
from refold.spellings.heads import NONE, SEQUENCE, TOKEN

ANSWER = "ForQuestionAnswering"
_USUAL = (attention(positions=()), EVEN_HEADS, ATTN_SUM_NORM, mlp(gated=False), MLP_SUM_NORM)
OWN_KEYS = Part(neutral={"num_key_value_heads": None})  # no head shares its keys and values
MASKED_LM: Parts = (SPARE_POOLER, HEAD_TRANSFORM, HEAD, PRETRAINING_LEFTOVERS)


def post_norm_encoder(*tables: Parts, sublayers: Parts = _USUAL, head: Parts = MASKED_LM) -> Tower:
    """Return an encoder with a LayerNorm after the sum of its `tables`, and of each sublayer."""
    return Tower((BIDIRECTIONAL, LAYER_NORMS, EMBEDDING, tables, EMBED_NORM), sublayers, head)


def usual_heads(*, pooler: bool, answers: bool = True) -> tuple[Head, ...]:
    """Return no head, and those that score each token. Each may come with an unused `pooler`."""
    spare, biased = (SPARE_POOLER, "pooler") if pooler else ((), "")
    found = (
        Head(NONE, spare, biases={biased: True}),
        Head(TOKEN, (spare, TOKEN_SCORES), {"classifier": "score"}, {f"{biased} score": True}),
        Head(ANSWER, (spare, ANSWER_SCORES), {"qa_outputs": "score"}, {f"{biased} score": True}),
    )
    return found if answers else found[:-1]


GGUF_ROWS = shared(
    {
        "token_types": "token_types",
        "token_embd_norm": "embed_norm",
        "blk.{layer}.attn_output_norm": "attn_sum_norm",
        "blk.{layer}.layer_output_norm": "mlp_sum_norm",
        "cls": "pooler",
    }
)
# llama-quantize writes a matrix of one row as a vector.
GGUF_ONE_ROW = (
    shared({"token_types": shaped("token_types", "token_type hidden")}),
    shared({"cls.output": shaped("score", "label hidden")}),
)
NOT_CAUSAL: Keys = {"attention.causal": computed(False, bool)}
GGUF_KEYS: Keys = {**NOT_CAUSAL, TOKEN_TYPE_COUNT: only_read(int_key("type_vocab_size"))}
GGUF_GELU: Assumptions = {"hidden_act": Assumption("gelu", kept=True)}
# llama.cpp, src/models/bert.cpp.
GGUF_CLASSIFIER = Classifier(
    {
        "type_vocab_size": wrong_if(
            lambda facts: facts["type_vocab_size"] > 1,
            "gives every token the type 0, and this classifier marks the second of a pair of "
            "texts with another, so a reranker's scores would be wrong. If it takes only single "
            "texts, give --set type_vocab_size=1",
        )
    }
)
BERT_CLASSIFIER = Head(
    SEQUENCE, (POOLER, SEQUENCE_SCORES), {"classifier": "score"}, {"pooler score": True}
)


# It has a pooler of its own. Older checkpoints hold that of the base model too.
ROBERTA_CLASSIFIER = Head(
    SEQUENCE,
    (square("base_pooler", used=False), POOLER, SEQUENCE_SCORES),
    {"roberta.pooler.dense": "base_pooler", "classifier.dense": "pooler"}
    | {"classifier.out_proj": "score"},
    {"base_pooler pooler score": True},
)
