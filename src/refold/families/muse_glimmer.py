"""Muse Glimmer's language model: gated attention, norms without weights, and four with."""

from refold.families import muse_vision
from refold.spellings import (
    INSIDE,
    Alone,
    Assumptions,
    Config,
    Constant,
    Facts,
    Family,
    Keys,
    Multimodal,
    Spelling,
    float_key,
    gguf,
    hf,
    int_key,
    parts,
    wrong_if,
)

ATTENTION = (
    parts.attention(
        gate=True,
        positions=parts.rotary_where(
            lambda facts: facts["layer_rope_theta"][facts[parts.LAYER]], "layer_rope_theta"
        ),
    ),
    parts.Part(code={"qk_norm": "without weights", "embedding_norm": "without weights"}),
)
HEAD = (parts.norm("final_norm", parts.Trait.UNSHIFTED), parts.HEAD)


def _list_rope_bases(facts: Facts, kinds: list[str]) -> list[float]:
    """Return a base for each layer. transformers reads them as flags: 0 is no positions."""
    return [facts["rope_theta"] if kind == parts.SLIDING else 0 for kind in kinds]


def derive_layer_facts(facts: Config) -> Config:
    usual = [
        parts.SLIDING if i % 4 else parts.FULL for i in reversed(range(facts["num_hidden_layers"]))
    ]
    return {
        "layer_types": facts["layer_types"] or usual,
        "layer_rope_theta": facts["layer_rope_theta"] or _list_rope_bases(facts, usual),
    }


GGUF_QK_NORMS = {
    "blk.{layer}.attn_q_norm.weight": Constant("qk_scale_factor", lambda f: (f["head_dim"],)),
    "blk.{layer}.attn_k_norm.weight": Constant(1.0, lambda f: (f["head_dim"],)),
}
GGUF_KEYS: Keys = {
    "attention.sliding_window": int_key("sliding_window", required=True),
    "attention.sliding_window_pattern": gguf.SLIDING_LAYERS,
    "logit_scale": float_key("output_multiplier"),
    "final_logit_softcapping": float_key("final_logit_softcapping", 30.0),
}
GGUF_ASSUMES: Assumptions = {
    "layer_rope_theta": lambda facts: _list_rope_bases(facts, facts["layer_types"]),
}

MUSE_GLIMMER = Family(
    name="muse_glimmer_text",
    architecture="MuseGlimmerForConditionalGeneration",
    releases=("Muse Glimmer",),
    tower=parts.decoder(
        (parts.ATTN_NORM, ATTENTION, parts.ATTN_OUT_NORM),
        (parts.MLP_NORM, parts.mlp(), parts.MLP_OUT_NORM),
        norms=parts.rms_norms(offset=1.0),
        head=HEAD,
    ),
    defaults={
        "vocab_size": 202048,
        "hidden_size": 6656,
        "intermediate_size": 19968,
        "num_hidden_layers": 52,
        "num_attention_heads": 32,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-05,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "hidden_activation": "silu",
        "sliding_window": 2048,
        "layer_types": None,
        "layer_rope_theta": None,
        "post_norm_eps": 1e-08,
        "final_logit_softcapping": 20.0,
        "qk_scale_factor": 3.87,
        "output_multiplier": 0.19611613513818404,
    },
    biases={"q k v o": "attention_bias"},
    derive=lambda facts: derive_layer_facts(facts) | {"hidden_act": facts["hidden_activation"]},
    alone=Alone(None),
    hf=Spelling(
        engine="models/muse_glimmer",
        rows=hf.DECODER | hf.OUTPUT_NORMS | {"model.layers.{layer}.self_attn.gate_proj": "q_gate"},
    ),
    gguf=Spelling(
        name="muse-glimmer",
        engine="src/models/muse-glimmer.cpp",
        rows=gguf.DECODER | gguf.INTERLEAVED_QK | {"blk.{layer}.attn_gate": "q_gate"},
        constants=GGUF_QK_NORMS,
        keys=GGUF_KEYS,
        assumes=GGUF_ASSUMES,
        head="stored",
    ),
    mlx=Spelling(
        name="muse_glimmer",
        engine="models/muse_glimmer.py",
        rows=hf.DECODER | hf.OUTPUT_NORMS | {"model.layers.{layer}.self_attn.gate_proj": "q_gate"},
        assumes={
            "attention_bias": False,
            "final_logit_softcapping": wrong_if(
                lambda facts: not facts["final_logit_softcapping"], "always caps the logits"
            ),
        },
    ),
)

FAMILIES = [MUSE_GLIMMER]

WRAPPERS = [
    Multimodal(
        name="muse_glimmer",
        architecture="MuseGlimmerForConditionalGeneration",
        releases=("Muse Glimmer",),
        text="muse_glimmer_text",
        prefixes=INSIDE,
        towers=(muse_vision.TOWER,),
        tokens={"image_token_id": "<|patch|>", "video_token_id": "<|video|>"},
    ),
]
