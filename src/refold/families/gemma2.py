"""Gemma 2: Gemma with four norms, sliding windows and capped logits."""

import math

from refold.families.gemma import BOTH_WAYS, gemma_decoder
from refold.spellings import (
    Assumption,
    Config,
    Family,
    Spelling,
    float_key,
    folded,
    gguf,
    hf,
    layer_keys,
    mlc,
    mlx,
    parts,
    written,
    wrong_if,
    zero_is,
)


def derive_facts(facts: Config) -> Config:
    kinds = parts.full_every(facts.get("sliding_window_pattern") or 2, facts)
    return {"hidden_act": facts["hidden_activation"], "layer_types": kinds}


def query_scalar(role: str, *, even_at: int | None = None) -> Assumption:
    """State that an engine scales queries by the head size, and mend that in this role's weights.

    In a model of `even_at` layers, it takes the hidden size over the heads instead.
    """

    def assume(facts: Config) -> int:
        share = facts["hidden_size"] // facts["num_attention_heads"]
        return int(share if facts["num_hidden_layers"] == even_at else facts["head_dim"])

    return folded(assume, lambda f: {role: math.sqrt(assume(f) / f["query_pre_attn_scalar"])})


GEMMA2 = Family(
    name="gemma2",
    architecture="Gemma2ForCausalLM",
    releases=("Gemma 2",),
    tower=gemma_decoder(
        parts.ATTN_NORM,
        parts.attention(),
        BOTH_WAYS,
        parts.ATTN_OUT_NORM,
        parts.MLP_NORM,
        parts.mlp(),
        parts.MLP_OUT_NORM,
    ),
    defaults={
        "vocab_size": 256000,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "hidden_act": "gelu_pytorch_tanh",
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-06,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": True,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "layer_types": None,
        "final_logit_softcapping": 30.0,
        "attn_logit_softcapping": 50.0,
    },
    biases={"q k v o": "attention_bias"},
    derive=derive_facts,
    layer_keys={"sliding_window_pattern": layer_keys.period_unless("layer_types")},
    hf=Spelling(
        engine="models/gemma2",
        rows=hf.DECODER | hf.OUTPUT_NORMS,
    ),
    gguf=Spelling(
        engine="src/models/gemma2.cpp",
        rows=gguf.DECODER,
        keys={
            **gguf.windows(2, 4096),
            "attn_logit_softcapping": zero_is(50.0, float_key("attn_logit_softcapping")),
            "final_logit_softcapping": zero_is(30.0, float_key("final_logit_softcapping")),
        },
        assumes={"query_pre_attn_scalar": query_scalar("q", even_at=46)},
        head="tied",
    ),
    mlx=Spelling(
        engine="models/gemma2.py",
        rows=hf.DECODER | hf.OUTPUT_NORMS,
        assumes={
            "attention_bias": False,
            **mlx.NO_WINDOW,
            "logit_softcapping": wrong_if(
                lambda facts: (
                    not (facts["attn_logit_softcapping"] and facts["final_logit_softcapping"])
                ),
                "always caps the logits",
            ),
        },
        head="tied",
    ),
    mlc=Spelling(
        name="gemma2",
        engine="model/gemma2/gemma2_model.py",
        rows=mlc.DECODER
        | {
            "model.layers.{layer}.post_attention_layernorm": "attn_out_norm",
            "model.layers.{layer}.pre_feedforward_layernorm": "mlp_norm",
        },
        keys={
            **mlc.fields(
                "head_dim num_key_value_heads rms_norm_eps attn_logit_softcapping "
                "final_logit_softcapping query_pre_attn_scalar sliding_window"
            ),
            **mlc.BASE,
            "attention_bias": written(False),
            "hidden_activation": written("gelu_pytorch_tanh"),
        },
        assumes={
            "query_pre_attn_scalar": query_scalar("q"),
            "attn_logit_softcapping": None,
        },
        head="tied",
    ),
)

FAMILIES = [GEMMA2]
