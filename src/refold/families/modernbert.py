"""ModernBERT: rotary positions, a gated MLP, and a window to both sides in most layers."""

from dataclasses import replace

from refold.families.common.defaults import defaults
from refold.families.common.encoders import ANSWER, ENCODER_ROWS, NOT_CAUSAL, ONE_ROW
from refold.families.common.gguf import FUSED_GATE_UP, FUSED_QKV, InGguf, Limit, Ranking
from refold.families.common.gguf_limits import ANY_GELU
from refold.families.common.heads import NONE, SEQUENCE, TOKEN
from refold.families.common.hf import ATTENTION_BIAS, Head, InHf
from refold.model.config import Config, with_local_scaling
from refold.model.family import Family, Switches
from refold.model.mapping.config_map import ConfigKey, Facts, real, whole
from refold.model.mapping.table import Table, join
from refold.model.part import LAYER, Part, Tower, When
from refold.model.parts import heads
from refold.model.parts.attention import attention
from refold.model.parts.decoder import EMBEDDING, EVEN_HEADS, HEAD
from refold.model.parts.encoder import BIDIRECTIONAL, EMBED_NORM
from refold.model.parts.feed_forward import mlp
from refold.model.parts.norms import ATTN_NORM, FINAL_NORM, LAYER_NORMS, MLP_NORM
from refold.model.parts.positions import FULL, SLIDING

_PERIOD, _POOLING = "global_attn_every_n_layers", "classifier_pooling"
_ROWS: Table = {
    "model.embeddings.tok_embeddings": "embed",
    "model.embeddings.norm": "embed_norm",
    "model.layers.{layer}.attn_norm": "attn_norm",
    "model.layers.{layer}.attn.Wqkv": join("q k v"),
    "model.layers.{layer}.attn.Wo": "o",
    "model.layers.{layer}.mlp_norm": "mlp_norm",
    "model.layers.{layer}.mlp.Wi": join("gate up"),
    "model.layers.{layer}.mlp.Wo": "down",
    "model.final_norm": "final_norm",
    "head.dense": "head_dense",
    "head.norm": "head_norm",
    "decoder": "head",
}
_TRANSFORM = (
    replace(heads.square("head_dense"), facts=("classifier_activation",)),
    heads.HEAD_NORM,
)
_TRANSFORM_BIASES = {"head_dense": "classifier_bias", "head_norm": "norm_bias"}


def _head(ending: str, scores: Part, **own: str) -> Head:
    biases: Switches = {**_TRANSFORM_BIASES, "score": True}
    return Head(ending, (_TRANSFORM, scores), {"classifier": "score"}, biases, own)


def _derived(facts: Config) -> Config:
    period, layers = facts[_PERIOD], range(facts["num_hidden_layers"])
    kinds = facts["layer_types"] or [SLIDING if i % period else FULL for i in layers]
    # transformers 4 took a null for the base of the other layers.
    same = facts.get("local_rope_theta", 1) is None
    local = {"rope_local_base_freq": facts["rope_theta"]} if same else {}
    return {"sliding_window": facts["local_attention"], "layer_types": kinds, **local}


def _period(facts: Facts) -> int:
    return int([*facts["layer_types"][1:], FULL].index(FULL) + 1)


_GGUF = InGguf(
    "modern-bert",
    {**ENCODER_ROWS, **FUSED_QKV, **FUSED_GATE_UP, "cls": "head_dense", "cls.norm": "head_norm"},
    {
        **NOT_CAUSAL,
        "attention.sliding_window": whole("local_attention", required=True),
        "attention.sliding_window_pattern": ConfigKey(_PERIOD, int, 3, encode=_period),
        "rope.freq_base_swa": real("rope_local_base_freq", 10000.0),
    },
    {"hidden_act": "gelu"},
    older=ONE_ROW,
    biases="",
    head="none",
    limits=(ANY_GELU, Limit(lambda facts: facts["rope_scaling"], "scales only some layers' rope")),
    kept=("hidden_act",),
    ranking=Ranking({_POOLING: "mean"}),
)
_HEADS = (
    Head(NONE),
    _head(SEQUENCE, heads.SEQUENCE_SCORES, classifier_pooling="cls"),
    _head(TOKEN, heads.TOKEN_SCORES),
    _head(ANSWER, heads.ANSWER_SCORES),
)

MODERNBERT = Family(
    "modernbert",
    "ModernBertForMaskedLM",
    Tower(
        (BIDIRECTIONAL, LAYER_NORMS, EMBEDDING, EMBED_NORM),
        (When(LAYER, ATTN_NORM), attention(), EVEN_HEADS, MLP_NORM, mlp()),  # all but the first
        (FINAL_NORM, _TRANSFORM, HEAD),
    ),
    defaults(without="rms_norm_eps", vocab=50368, hidden=768, ff=1152, layers=22, heads=12)
    | defaults({}, context=8192, tied=True, hidden_act="gelu", layer_norm_eps=1e-5)
    | {"rope_theta": 160000.0, "rope_local_base_freq": 10000.0, "rope_local_scaling": None}
    | {"local_attention": 128, _PERIOD: 3, "layer_types": None}
    | {"classifier_activation": "gelu", "decoder_bias": True},
    (InHf(_ROWS, heads=_HEADS, saved=with_local_scaling), _GGUF),
    biases={**ATTENTION_BIAS, **_TRANSFORM_BIASES, "gate up down": "mlp_bias"}
    | {"embed_norm attn_norm mlp_norm final_norm": "norm_bias", "head": "decoder_bias"},
    renamed={"norm_eps": "layer_norm_eps", "hidden_activation": "hidden_act"}
    | {"global_rope_theta": "rope_theta", "local_rope_theta": "rope_local_base_freq"},
    derive=_derived,
)

FAMILIES = [MODERNBERT]
