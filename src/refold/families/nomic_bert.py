"""Nomic BERT: rotary positions, a gated MLP, and no biases but those of its norms and heads."""

from refold.families.bert import CLASSIFIER
from refold.families.common import encoders
from refold.families.common.defaults import GPT2_KEYS, defaults
from refold.families.common.gguf import FUSED_QKV, HEADS_FILL_HIDDEN, InGguf
from refold.families.common.hf import InHf
from refold.model.config import Config
from refold.model.family import Family
from refold.model.mapping.table import under
from refold.model.parts.attention import attention
from refold.model.parts.encoder import ATTN_SUM_NORM, MLP_SUM_NORM, TOKEN_TYPES
from refold.model.parts.feed_forward import mlp

_RELEASED = encoders.flash_rows("attn", {"fc11": "up", "fc12": "gate"})
_IN_MEMORY = {f"layers.{{layer}}.mlp.{role}_proj": role for role in ("gate", "up", "down")}
_HF = InHf(
    under("nomic_bert.", _RELEASED)
    | encoders.masked_lm_rows("cls.predictions", "transform.dense", "transform.layer_norm"),
    older=(under("nomic_bert.", {**encoders.ROTARY_MODULES, **_IN_MEMORY}),),
    heads=(*encoders.usual_heads(pooler=True, answers=False), CLASSIFIER),
)
_GGUF = InGguf(
    "nomic-bert",
    {**encoders.ENCODER_ROWS, **FUSED_QKV},
    encoders.GGUF_BERT.keys,
    older=encoders.ONE_ROW,
    lacks="pooler",
    head="none",
    limits=(HEADS_FILL_HIDDEN,),
)
# Only the release's own code reads these.
_REMOTE: Config = {"prenorm": False, "causal": False, "activation_function": "swiglu"}
_REMOTE |= {"rotary_emb_fraction": 1.0, "rotary_emb_interleaved": False}
_LAYER = (attention(), encoders.OWN_KEYS, ATTN_SUM_NORM, mlp(), MLP_SUM_NORM)

NOMIC_BERT = Family(
    "nomic_bert",
    "NomicBertForMaskedLM",
    encoders.post_norm_encoder(TOKEN_TYPES, sublayers=_LAYER),
    defaults(encoders.BERT_DEFAULTS, vocab=30528, context=2048, hidden_act="silu", **_REMOTE)
    | {"type_vocab_size": 2, "rope_theta": 1000.0, "rope_scaling": None},
    (_HF, _GGUF),
    biases={f"{encoders.NORM_BIASES} {encoders.MASKED_LM_BIASES}": True},
    aliases={**GPT2_KEYS, "rotary_emb_base": "rope_theta"},
    foreign=("moe_every_n_layers",),
)

FAMILIES = [NOMIC_BERT]
