"""MiniCPM 1, 2 and 4: a Llama with three multipliers, which Granite states more directly."""

from collections.abc import Sequence

from refold.spellings import (
    Config,
    ConfigKey,
    Facts,
    Family,
    OwnCode,
    Spelling,
    float_key,
    gguf,
    hf,
    mlx,
    parts,
)

_HIDDEN, _LAYERS = "hidden_size", "num_hidden_layers"


def _multipliers(facts: Facts) -> Config:
    """Return them under Granite's keys."""
    return {
        "embedding_multiplier": float(facts["scale_emb"]),
        "residual_multiplier": facts["scale_depth"] / facts[_LAYERS] ** 0.5,
        "attention_multiplier": facts["head_dim"] ** -0.5,
        "logits_scaling": facts[_HIDDEN] / facts["dim_model_base"],
    }


def _cut_depth(key: str, config: Config, kept: Sequence[int]) -> float:
    """Return the value with which fewer layers keep their multiplier."""
    return float(config[key] * (len(kept) / config[_LAYERS]) ** 0.5)


def _shortest(value: float) -> float:
    """Return a value without the digits that come of its trip through F32."""
    return short if abs((short := round(value, 3)) - value) < 1e-7 * value else value


MINICPM = Family(
    name="minicpm",
    architecture="MiniCPMForCausalLM",
    releases=("MiniCPM", "MiniCPM4"),
    own_code=OwnCode(kin="granite", facts=_multipliers),
    foreign=("num_experts", "mixer_types", "kv_lora_rank"),  # MiniCPM-MoE, -SALA and MiniCPM3
    tower=parts.decoder(
        parts.ATTN_NORM,
        parts.attention(),
        parts.MLP_NORM,
        parts.mlp(),
        parts.Part(restate=_multipliers, restated=("scale_emb", "scale_depth", "dim_model_base")),
        parts.usually(sparse_config=None),
    ),
    defaults={
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-06,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": True,
        "scale_emb": 1.0,
        "scale_depth": 1.0,
        "dim_model_base": 1.0,
    },
    biases={"q k v o": "attention_bias"},
    layer_keys={"scale_depth": _cut_depth},
    hf=Spelling(engine="modeling_minicpm.py", rows=hf.DECODER),
    gguf=Spelling(
        engine="src/models/minicpm.cpp",
        rows=gguf.DECODER | gguf.INTERLEAVED_QK,
        # The first files lack these. A 0 stands for what llama.cpp then works out.
        keys={
            "embedding_scale": float_key("scale_emb", 12.0),
            "residual_scale": ConfigKey(
                "scale_depth",
                float,
                0.0,
                encode=lambda facts: _multipliers(facts)["residual_multiplier"],
                decode=lambda x, f: {"scale_depth": _shortest(x * f[_LAYERS] ** 0.5) or 1.4},
            ),
            "logit_scale": ConfigKey(
                "dim_model_base",
                float,
                0.0,
                encode=lambda facts: _multipliers(facts)["logits_scaling"],
                decode=lambda x, f: {
                    "dim_model_base": _shortest(f[_HIDDEN] / (x or 256 / f[_HIDDEN]))
                },
            ),
        },
        biases="q k v o",
        rope_scalings=("llama3", "longrope"),
    ),
    mlx=Spelling(
        engine="models/minicpm.py",
        rows=hf.DECODER,
        assumes={**mlx.EVEN_HEADS, "attention_bias": False},
        head="stored",  # it does not scale the logits of a tied head
        rope_scalings=mlx.ANY_SCALING,
    ),
)

FAMILIES = [MINICPM]
