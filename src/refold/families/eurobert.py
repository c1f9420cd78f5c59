"""EuroBERT: Llama, with attention in both directions."""

from dataclasses import replace

from refold.families.common.defaults import defaults
from refold.families.common.encoders import NOT_CAUSAL, usual_heads
from refold.families.common.gguf import HEADS_FILL_HIDDEN, InGguf
from refold.families.common.heads import SEQUENCE
from refold.families.common.hf import ATTENTION_BIAS, Head, InHf
from refold.families.llama import TOWER
from refold.model.family import Family
from refold.model.parts.encoder import BIDIRECTIONAL
from refold.model.parts.heads import SEQUENCE_SCORES, square

_CLASSIFIER = Head(
    SEQUENCE,
    (square("head_dense"), SEQUENCE_SCORES),
    {"dense": "head_dense", "classifier": "score"},
    {"head_dense score": True},
    {"classifier_pooling": "late"},
)

EUROBERT = Family(
    "eurobert",
    "EuroBertForMaskedLM",
    replace(TOWER, first=(BIDIRECTIONAL, TOWER.first)),
    defaults(vocab=128256, hidden=768, ff=3072, layers=12, heads=12, context=8192)
    | {"rms_norm_eps": 1e-5},
    (
        InHf(heads=(*usual_heads(pooler=False, answers=False), _CLASSIFIER)),
        InGguf("eurobert", keys=NOT_CAUSAL, head="none", limits=(HEADS_FILL_HIDDEN,)),
    ),
    biases={**ATTENTION_BIAS, "gate up down head": "mlp_bias"},
)

FAMILIES = [EUROBERT]
