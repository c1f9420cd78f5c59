"""RoBERTa: BERT, with positions that start after the padding token's id."""

from dataclasses import replace

from refold.families.bert import BASE_ROWS, BERT
from refold.families.common import encoders
from refold.families.common.defaults import defaults
from refold.families.common.hf import InHf
from refold.model.mapping.config_map import ConfigKey
from refold.model.mapping.table import join, under
from refold.model.parts.encoder import POSITIONS_AFTER_PADDING, TOKEN_TYPES, usable_positions

_CONTEXT = "max_position_embeddings"
HEAD_ROWS = encoders.masked_lm_rows("lm_head", "dense", "layer_norm")
_BASE_ROWS = {**BASE_ROWS, "embeddings.position_embeddings": join("skipped_positions positions")}
HEADS = (*encoders.usual_heads(pooler=True), encoders.ROBERTA_CLASSIFIER)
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

FAMILIES = [ROBERTA]
