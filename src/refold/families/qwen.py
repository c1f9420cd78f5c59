"""The first Qwen: a Qwen2 under GPT-2's names, whose config states twice its MLP's size."""

from refold.spellings import (
    ABSENT,
    Config,
    Family,
    OwnCode,
    Spelling,
    Table,
    gguf,
    join,
    mlx,
    parts,
    within,
)

# After `seq_length` tokens, the one raises the rotary base and the other enlarges the queries.
_STRETCHES = {"use_dynamic_ntk": False, "use_logn_attn": False}
_USUAL = {"no_bias": True, "scale_attn_weights": True}
_ROWS: Table = {
    "transformer.wte": "embed",
    "transformer.h.{layer}.ln_1": "attn_norm",
    "transformer.h.{layer}.attn.c_attn": join("q k v"),
    "transformer.h.{layer}.attn.c_proj": "o",
    "transformer.h.{layer}.ln_2": "mlp_norm",
    "transformer.h.{layer}.mlp.w2": "gate",
    "transformer.h.{layer}.mlp.w1": "up",
    "transformer.h.{layer}.mlp.c_proj": "down",
    "transformer.ln_f": "final_norm",
    "lm_head": "head",
}


def _mlp_size(facts: Config) -> int:
    return int(facts["intermediate_size"] // 2)


def _count_unstretched(facts: Config) -> int:
    return int(facts["seq_length"])


_NO_STRETCHING = {
    **{key: within(off, _count_unstretched) for key, off in _STRETCHES.items()},
    "seq_length": within(ABSENT, _count_unstretched),
}

QWEN = Family(
    name="qwen",
    architecture="QWenLMHeadModel",
    releases=("The first Qwen",),
    own_code=OwnCode(kin="qwen2", facts=lambda facts: {"intermediate_size": _mlp_size(facts)}),
    foreign=("visual", "audio", "n_embd"),  # Qwen-VL, Qwen-Audio, and a config of GPT-2's keys
    tower=parts.decoder(
        (parts.ATTN_NORM, parts.attention(), parts.MLP_NORM),
        parts.Varying(parts.mlp(), {"intermediate_size": _mlp_size}),
        parts.usually(**_USUAL, **_STRETCHES),
        parts.When(lambda f: any(map(f.get, _STRETCHES)), parts.Part(facts=("seq_length",))),
        parts.Part(neutral={"num_key_value_heads": None, "hidden_act": "silu"}),
    ),
    defaults={
        "vocab_size": 151936,
        "hidden_size": 4096,
        "intermediate_size": 22016,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-06,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "head_dim": 128,
        "partial_rotary_factor": 1.0,
        "seq_length": 8192,
        "use_dynamic_ntk": True,
        "use_logn_attn": True,
        **_USUAL,
    },
    biases={"q k v": True},
    renamed={
        "layer_norm_epsilon": "rms_norm_eps",
        "rotary_emb_base": "rope_theta",
        "kv_channels": "head_dim",
        "rotary_pct": "partial_rotary_factor",
    },
    hf=Spelling(engine="modeling_qwen.py", rows=_ROWS),
    gguf=Spelling(
        engine="src/models/qwen.cpp",
        rows=gguf.DECODER | gguf.FUSED_QKV,
        assumes={**gguf.EVEN_HEADS, **_NO_STRETCHING},
        head="stored",
    ),
    mlx=Spelling(
        engine="models/qwen.py",
        rows=_ROWS,
        assumes={
            **mlx.EVEN_HEADS,
            **_NO_STRETCHING,
            "rope_theta": 10000.0,
            "partial_rotary_factor": 1.0,
            "scale_attn_weights": True,
        },
        head="stored",
    ),
)

FAMILIES = [QWEN]
