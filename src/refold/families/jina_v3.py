"""Jina Embeddings 3: XLM-R with rotary positions."""

from dataclasses import replace

from refold.families.bert import BERT
from refold.families.common import encoders
from refold.families.common.defaults import defaults
from refold.families.common.hf import InHf
from refold.families.roberta import HEAD_ROWS, HEADS
from refold.model.family import Family
from refold.model.mapping.table import under
from refold.model.parts.attention import attention
from refold.model.parts.encoder import ATTN_SUM_NORM, MLP_SUM_NORM, TOKEN_TYPES
from refold.model.parts.feed_forward import mlp

_RELEASED = encoders.flash_rows("mixer", {"fc1": "up"})
_IN_MEMORY = {"layers.{layer}.mlp.fc1": "up", "layers.{layer}.mlp.fc2": "down"}
_OLDER = under("roberta.", {**encoders.ROTARY_MODULES, **_IN_MEMORY})
_LAYER = (attention(), encoders.OWN_KEYS, ATTN_SUM_NORM, mlp(gated=False), MLP_SUM_NORM)

JINA_V3 = Family(
    "jina_embeddings_v3",
    "JinaEmbeddingsV3ForMaskedLM",
    encoders.post_norm_encoder(TOKEN_TYPES, sublayers=_LAYER),
    defaults(encoders.BERT_DEFAULTS, vocab=250002, hidden=1024, ff=4096, layers=24, heads=16)
    | defaults({}, context=8194, layer_norm_eps=1e-5, type_vocab_size=1)
    | {"rope_theta": 20000.0, "rope_scaling": None},
    (
        InHf(under("roberta.", _RELEASED) | HEAD_ROWS, older=(_OLDER,), heads=HEADS),
        replace(encoders.GGUF_BERT, name="jina-bert-v3", lacks="pooler", ranking=None),
    ),
    biases=BERT.biases,
)

FAMILIES = [JINA_V3]
