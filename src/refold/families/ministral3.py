"""Ministral 3: a Mistral with YaRN, whose queries grow with their position."""

from dataclasses import replace

from refold.spellings import (
    ABSENT,
    Assumption,
    Config,
    ConfigKey,
    Family,
    Spelling,
    float_key,
    gguf,
    hf,
    int_key,
    lookup,
    mlc,
    mlx,
    parts,
    written,
    wrong_if,
)

_YARN = (
    {"rope_type": "yarn", "type": "yarn", "factor": 16.0, "beta_fast": 32.0, "beta_slow": 1.0}
    | {"original_max_position_embeddings": 16384, "max_position_embeddings": 262144}
    | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
)
_UNSCALED = {
    "rope_type": "default",
    "llama_4_scaling_beta": 0.0,
    "original_max_position_embeddings": 16384,
}


def _spell_query_scaling(facts: Config) -> Config:
    scaling, original = facts["rope_scaling"], "original_max_position_embeddings"
    beta = scaling.get("llama_4_scaling_beta")
    return {original: scaling.get(original), "beta": beta} if beta else ABSENT


def _count_unscaled_queries(facts: Config) -> int:
    return int(facts["rope_scaling"]["original_max_position_embeddings"])


MINISTRAL3 = Family(
    name="ministral3",
    architecture="Ministral3ForCausalLM",
    releases=("Ministral 3", "Devstral 2"),
    tower=parts.decoder(
        parts.ATTN_NORM, parts.attention(), parts.MLP_NORM, parts.mlp(), parts.QUERY_TEMPERATURE
    ),
    defaults={
        "vocab_size": 131072,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 34,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-05,
        "rope_theta": 1000000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "sliding_window": None,
    },
    derive=lambda facts: {"rope_scaling": facts["rope_scaling"] or _YARN},
    hf=Spelling(
        engine="models/ministral3",
        rows=hf.DECODER,
        # vLLM, models/mistral.py, reads these.
        keys={
            "llama_4_scaling": written(_spell_query_scaling),
        },
    ),
    gguf=Spelling(
        name="mistral3",
        engine="src/models/mistral3.cpp",
        claims=lambda keys: "attention.temperature_scale" in keys,
        rows=gguf.DECODER | gguf.INTERLEAVED_QK,
        keys={
            "attention.temperature_scale": replace(
                float_key("rope_scaling.llama_4_scaling_beta"),
                encode=lambda f: lookup(f, "rope_scaling.llama_4_scaling_beta") or 0,
            ),
            "rope.scaling.original_context_length": int_key(
                "rope_scaling.original_max_position_embeddings"
            ),
            "rope.scaling.yarn_log_multiplier": ConfigKey(  # transformers obeys the two only together
                "rope_scaling.mscale_all_dim",
                float,
                encode=lambda f: (
                    (lookup(f, "rope_scaling.mscale") and lookup(f, "rope_scaling.mscale_all_dim"))
                    or ABSENT
                ),
                decode=lambda value, _: {
                    "rope_scaling.mscale_all_dim": value,
                    "rope_scaling.mscale": 1.0,
                },
            ),
            **gguf.YARN_BETAS,
        },
        assumes={
            "attention_factor": wrong_if(
                lambda f: (
                    f["rope_scaling"].get("attention_factor") and f["rope_scaling"].get("mscale")
                ),
                "cannot take YaRN's attention_factor together with mscale",
            ),
        },
        rope_scalings=("llama3", "longrope"),
    ),
    mlx=Spelling(
        engine="models/ministral3.py",
        rows=hf.DECODER,
        keys={"rope_parameters": written(mlx.rope_parameters)},
        assumes=mlx.NO_WINDOW,
        rope_scalings=mlx.ANY_SCALING,
    ),
    mlc=Spelling(
        name="ministral3",
        engine="model/ministral3/ministral3_model.py",
        rows=mlc.DECODER,
        keys={
            **mlc.fields(
                "head_dim num_key_value_heads rms_norm_eps hidden_act tie_word_embeddings"
            ),
            **mlc.BASE,
            # TVM's YaRN turns the two halves of a head by different angles, so none is asked for.
            "rope_parameters": ConfigKey(
                "rope_scaling",
                default=None,
                encode=lambda _: None,
                decode=lambda scaling, _: {"rope_scaling": scaling or _UNSCALED},
            ),
            "sliding_window_size": written(-1),
            "attention_sink_size": written(0),
            "dtype": written("float32"),
        },
        assumes={
            **mlc.HEADS_DIVIDE_HIDDEN,
            "llama_4_scaling_beta": Assumption(reach=_count_unscaled_queries),
            "temperature_period": Assumption(harmless=True),  # it differs only where that does
        },
    ),
)

FAMILIES = [MINISTRAL3]
