"""Apertus: norms on q and k, and an MLP with no gate whose activation, xIELU, is learned."""

from refold.spellings import Config, Family, Spelling, gguf, hf, mlx, parts, scalar, written

_XIELU = parts.Part(
    parts.roles(**{f"xielu_{name}": "one" for name in ("alpha_p", "alpha_n", "beta", "eps")}),
    {"one": 1},
)


def _respell_config(config: Config, facts: Config) -> Config:
    """Spell out the lack of a scaling, since transformers takes null for the release's."""
    return config | {"rope_scaling": facts["rope_scaling"] or {"rope_type": "default"}}


_HF_ROWS = hf.DECODER | {
    "model.layers.{layer}.attention_layernorm": "attn_norm",
    "model.layers.{layer}.feedforward_layernorm": "mlp_norm",
    "model.layers.{layer}.mlp.act_fn.alpha_p{|}": "xielu_alpha_p",
    "model.layers.{layer}.mlp.act_fn.alpha_n{|}": "xielu_alpha_n",
    "model.layers.{layer}.mlp.act_fn.beta{|}": scalar("xielu_beta"),
    "model.layers.{layer}.mlp.act_fn.eps{|}": scalar("xielu_eps"),
}

APERTUS = Family(
    name="apertus",
    architecture="ApertusForCausalLM",
    releases=("Apertus",),
    tower=parts.decoder(
        parts.ATTN_NORM,
        parts.attention(qk_norm="shared"),
        parts.MLP_NORM,
        (parts.mlp(gated=False), parts.When(lambda facts: facts["hidden_act"] == "xielu", _XIELU)),
    ),
    defaults={
        "vocab_size": 131072,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_act": "xielu",
        "max_position_embeddings": 65536,
        "rms_norm_eps": 1e-05,
        "rope_theta": 12000000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "original_max_position_embeddings": 8192,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
        },
        "tie_word_embeddings": False,
    },
    biases={"q k v o": "attention_bias"},
    hf=Spelling(
        engine="models/apertus",
        rows=_HF_ROWS,
        respell=_respell_config,
    ),
    gguf=Spelling(
        engine="src/models/apertus.cpp",
        rows=gguf.DECODER
        | {
            "xielu.alpha_p[{layer}]{|}": "xielu_alpha_p",
            "xielu.alpha_n[{layer}]{|}": "xielu_alpha_n",
            "xielu.beta[{layer}]{|}": "xielu_beta",
            "xielu.eps[{layer}]{|}": "xielu_eps",
        },
        head="stored",
        biases="q k v o",
        rope_scalings=("llama3",),
    ),
    mlx=Spelling(
        engine="models/apertus.py",
        rows=_HF_ROWS
        | {
            "model.layers.{layer}.mlp.act_fn.alpha_p{|}": scalar("xielu_alpha_p"),
            "model.layers.{layer}.mlp.act_fn.alpha_n{|}": scalar("xielu_alpha_n"),
        },
        keys={
            "mlp_bias": written(False),
            "post_norm": written(False),
            "qk_norm": written(True),
        },
        assumes={**mlx.EVEN_HEADS, "attention_bias": False},
        rope_scalings=mlx.ANY_SCALING,
    ),
)

FAMILIES = [APERTUS]
