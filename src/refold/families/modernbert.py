"""ModernBERT: rotary positions, a gated MLP, and a window to both sides in most layers."""

from dataclasses import replace

from refold.spellings import (
    Classifier,
    Config,
    ConfigKey,
    Facts,
    Family,
    Head,
    Spelling,
    Switches,
    encoders,
    float_key,
    gguf,
    heads,
    hf,
    int_key,
    join,
    layer_keys,
    parts,
    with_local_scaling,
    wrong_if,
)


def _head(ending: str, scores: parts.Part, **own: str) -> Head:
    biases: Switches = {
        "head_dense": "classifier_bias",
        "head_norm": "norm_bias",
        "score": True,
    }
    return Head(
        ending,
        (
            (
                replace(parts.square("head_dense"), facts=("classifier_activation",)),
                parts.HEAD_NORM,
            ),
            scores,
        ),
        {"classifier": "score"},
        biases,
        own,
    )


_HEADS = (
    Head(heads.NONE),
    _head(heads.SEQUENCE, parts.SEQUENCE_SCORES, classifier_pooling="cls"),
    _head(heads.TOKEN, parts.TOKEN_SCORES),
    _head(encoders.ANSWER, parts.ANSWER_SCORES),
)


def _derive_facts(facts: Config) -> Config:
    period, layers = facts["global_attn_every_n_layers"], range(facts["num_hidden_layers"])
    kinds = facts["layer_types"] or [parts.SLIDING if i % period else parts.FULL for i in layers]
    # transformers 4 took a null for the base of the other layers.
    same = facts.get("local_rope_theta", 1) is None
    local = {"rope_local_base_freq": facts["rope_theta"]} if same else {}
    return {"sliding_window": facts["local_attention"], "layer_types": kinds, **local}


def _period(facts: Facts) -> int:
    return int([*facts["layer_types"][1:], parts.FULL].index(parts.FULL) + 1)


MODERNBERT = Family(
    name="modernbert",
    architecture="ModernBertForMaskedLM",
    releases=("ModernBERT",),
    tower=parts.Tower(
        (parts.BIDIRECTIONAL, parts.LAYER_NORMS, parts.EMBEDDING, parts.EMBED_NORM),
        (
            parts.When(parts.LAYER, parts.ATTN_NORM),
            parts.attention(),
            parts.EVEN_HEADS,
            parts.MLP_NORM,
            parts.mlp(),
        ),  # all but the first
        (
            parts.FINAL_NORM,
            (
                replace(parts.square("head_dense"), facts=("classifier_activation",)),
                parts.HEAD_NORM,
            ),
            parts.HEAD,
        ),
    ),
    defaults={
        "vocab_size": 50368,
        "hidden_size": 768,
        "intermediate_size": 1152,
        "num_hidden_layers": 22,
        "num_attention_heads": 12,
        "hidden_act": "gelu",
        "max_position_embeddings": 8192,
        "rope_theta": 160000.0,
        "rope_scaling": None,
        "tie_word_embeddings": True,
        "layer_norm_eps": 1e-05,
        "rope_local_base_freq": 10000.0,
        "rope_local_scaling": None,
        "local_attention": 128,
        "global_attn_every_n_layers": 3,
        "layer_types": None,
        "classifier_activation": "gelu",
        "decoder_bias": True,
    },
    biases={
        "q k v o": "attention_bias",
        "head_dense": "classifier_bias",
        "head_norm": "norm_bias",
        "gate up down": "mlp_bias",
        "embed_norm attn_norm mlp_norm final_norm": "norm_bias",
        "head": "decoder_bias",
    },
    renamed={
        "norm_eps": "layer_norm_eps",
        "hidden_activation": "hidden_act",
        "global_rope_theta": "rope_theta",
        "local_rope_theta": "rope_local_base_freq",
    },
    derive=_derive_facts,
    layer_keys={
        "global_attn_every_n_layers": layer_keys.period_unless("layer_types"),
    },
    heads=_HEADS,
    hf=Spelling(
        engine="models/modernbert",
        stops_at={"transformers": hf.PACKED},
        rows={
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
        },
        respell=with_local_scaling,
    ),
    gguf=Spelling(
        name="modern-bert",
        engine="src/models/modern-bert.cpp",
        rows=gguf.DECODER
        | gguf.FUSED_QKV
        | gguf.FUSED_GATE_UP
        | encoders.GGUF_ROWS
        | {
            "cls": "head_dense",
            "cls.norm": "head_norm",
        },
        older=(encoders.GGUF_ONE_ROW[1],),
        keys={
            **encoders.NOT_CAUSAL,
            "attention.sliding_window": int_key("local_attention", required=True),
            "attention.sliding_window_pattern": ConfigKey(
                "global_attn_every_n_layers", int, 3, encode=_period
            ),
            "rope.freq_base_swa": float_key("rope_local_base_freq", 10000.0),
        },
        assumes={
            **encoders.GGUF_GELU,
            "rope_type": wrong_if(
                lambda facts: facts["rope_scaling"], "scales only some layers' rope"
            ),
            **gguf.A_SLIDING_LAYER,
        },
        head="none",
        classifier=Classifier({"classifier_pooling": "mean"}),
        biases="",
    ),
)

FAMILIES = [MODERNBERT]
