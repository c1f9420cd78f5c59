"""Falcon-H1: Mamba2 and attention side by side in every layer, and many multipliers."""

from refold.spellings import (
    Config,
    Facts,
    Family,
    Spelling,
    Unsupported,
    gguf,
    hf,
    in_weights,
    mamba,
    parts,
    unused,
    written,
)

_MIXERS = (
    parts.MAMBA2,
    parts.When("mamba_rms_norm", parts.Part(facts=("mamba_norm_before_gate",))),
    parts.attention(),
)
_LISTS = {"mlp_multipliers": 2, "ssm_multipliers": 5}


def _derive_facts(facts: Config) -> Config:
    return {name: facts[name] or [1.0] * length for name, length in _LISTS.items()}


_SINGLE = ("embedding", "lm_head", "key", "attention_in", "attention_out", "ssm_in", "ssm_out")
_MULTIPLIERS = {f"{name}_multiplier": 1.0 for name in _SINGLE}


def _multipliers_by_role(facts: Facts) -> dict[str, float]:
    embed, head, key, attention_in, o, ssm_in, ssm_o = (facts[name] for name in _MULTIPLIERS)
    (gate, down), sections = (facts[name] for name in _LISTS)
    inward = zip(("ssm_gate", "ssm_x", "ssm_b", "ssm_c", "ssm_dt"), sections, strict=True)
    return (
        {"embed": embed, "head": head, "gate": gate, "down": down, "o": o, "ssm_o": ssm_o}
        | {"q": attention_in, "k": attention_in * key, "v": attention_in}
        | {role: ssm_in * factor for role, factor in inward}
    )


FALCON_H1 = Family(
    name="falcon_h1",
    architecture="FalconH1ForCausalLM",
    releases=("Falcon-H1",),
    tower=parts.decoder(parts.ATTN_NORM, _MIXERS, parts.MLP_NORM, parts.mlp()),
    defaults={
        "vocab_size": 128000,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-05,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "num_key_value_heads": 8,
        "mamba_d_state": 256,
        "mamba_d_conv": 4,
        "mamba_expand": 2,
        "mamba_conv_bias": True,
        "mamba_n_heads": 128,
        "mamba_d_head": None,
        "mamba_n_groups": 1,
        "mamba_d_ssm": 1024,
        "mamba_rms_norm": False,
        "mamba_norm_before_gate": True,
        "embedding_multiplier": 1.0,
        "lm_head_multiplier": 1.0,
        "key_multiplier": 1.0,
        "attention_in_multiplier": 1.0,
        "attention_out_multiplier": 1.0,
        "ssm_in_multiplier": 1.0,
        "ssm_out_multiplier": 1.0,
        "mlp_multipliers": None,
        "ssm_multipliers": None,
    },
    biases={
        "q k v o": "attention_bias",
        "gate up down": "mlp_bias",
        "conv_x conv_b conv_c": "mamba_conv_bias",
        "ssm_gate ssm_x ssm_b ssm_c ssm_dt": "mamba_proj_bias",
        "ssm_o": "projectors_bias",
    },
    optional={"ssm_norm": "mamba_rms_norm"},
    derive=_derive_facts,
    hf=Spelling(
        engine="models/falcon_h1",
        rows=hf.DECODER | mamba.HF_HYBRID_2 | mamba.HF_JAMBA,
        # vLLM, models/falcon_h1.py, reads these.
        keys={
            "head_dim": written(lambda facts: facts["head_dim"]),
        },
    ),
    gguf=Spelling(
        name="falcon-h1",
        engine="src/models/falcon-h1.cpp",
        rows=gguf.DECODER | mamba.GGUF_ROWS_2 | {"blk.{layer}.ffn_norm{|}": "mlp_norm"},
        older=(mamba.GGUF_ONE_GROUP,),
        keys=mamba.GGUF_KEYS_2,
        assumes={
            "mamba_norm_before_gate": False,
            "mamba_d_ssm": lambda f: f["mamba_n_heads"] * f["mamba_d_head"],
            "embedding_multiplier": unused(),
            "lm_head_multiplier": unused(),
            "key_multiplier": unused(),
            "attention_in_multiplier": unused(),
            "attention_out_multiplier": unused(),
            "ssm_in_multiplier": unused(),
            "ssm_out_multiplier": unused(),
            "mlp_multipliers": unused(),
            "ssm_multipliers": unused(),
            **mamba.GGUF_ASSUMES_2,
            "multipliers": in_weights(_multipliers_by_role),
        },
        biases="conv_x conv_b conv_c",
    ),
    mlx=Unsupported(
        "mlx-lm folds its multipliers into the weights, and leaves out that of the keys"
    ),
)

FAMILIES = [FALCON_H1]
