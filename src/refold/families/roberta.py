"""RoBERTa, XLM-R and CamemBERT: BERT, with positions that start after the padding token's id."""

from dataclasses import replace

from refold.families.bert import BASE_ROWS, BERT
from refold.families.common import encoders
from refold.families.common.defaults import defaults
from refold.families.common.heads import SEQUENCE
from refold.families.common.hf import Head, InHf
from refold.mapping.config_map import ConfigKey
from refold.mapping.table import join, under
from refold.model.parts.encoder import POSITIONS_AFTER_PADDING, TOKEN_TYPES, usable_positions
from refold.model.parts.heads import POOLER, SEQUENCE_SCORES, square

_CONTEXT = "max_position_embeddings"
HEAD_ROWS = encoders.masked_lm_rows("lm_head", "dense", "layer_norm")
_BASE_ROWS = {**BASE_ROWS, "embeddings.position_embeddings": join("skipped_positions positions")}
# It has a pooler of its own. Older checkpoints hold that of the base model too.
_CLASSIFIER = Head(
    SEQUENCE,
    (square("base_pooler", used=False), POOLER, SEQUENCE_SCORES),
    {"roberta.pooler.dense": "base_pooler", "classifier.dense": "pooler"}
    | {"classifier.out_proj": "score"},
    {"base_pooler pooler score": True},
)
HEADS = (*encoders.usual_heads(pooler=True), _CLASSIFIER)
_USABLE = ConfigKey(_CONTEXT, int, encode=lambda facts: usable_positions(dict(facts)))
_GGUF = replace(
    encoders.GGUF_BERT.for_kin(),
    keys={**encoders.GGUF_BERT.keys, "context_length": _USABLE},
    kept=("hidden_act", "pad_token_id", _CONTEXT),
)

ROBERTA = replace(
    BERT,
    name="roberta",
    architecture="RobertaForMaskedLM",
    tower=encoders.post_norm_encoder(POSITIONS_AFTER_PADDING, TOKEN_TYPES),
    defaults=defaults(BERT.defaults, vocab=50265, pad_token_id=1),
    spellings=(InHf(under("roberta.", _BASE_ROWS) | HEAD_ROWS, heads=HEADS), _GGUF),
)
_KIN = replace(ROBERTA, defaults=defaults(ROBERTA.defaults, vocab=30522))
XLM_ROBERTA = replace(_KIN, name="xlm-roberta", architecture="XLMRobertaForMaskedLM")
CAMEMBERT = replace(_KIN, name="camembert", architecture="CamembertForMaskedLM")

FAMILIES = [ROBERTA, XLM_ROBERTA, CAMEMBERT]
