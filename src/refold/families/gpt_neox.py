"""GPT-NeoX and Pythia: q, k and v fused head by head, partial rotary, often a parallel block."""

from refold.spellings import Config, Family, Spelling, bool_key, gguf, join, parts, wrong_if

_ROTARY_HEAD = "rotary_head_dim"


def _split_head_size(facts: Config) -> Config:
    """Return the size of a head, and any other `head_dim`, which sizes only what rotates."""
    size, stated = facts["hidden_size"] // facts["num_attention_heads"], facts.get("head_dim")
    return {"head_dim": size, _ROTARY_HEAD: None if stated == size else stated}


GPT_NEOX = Family(
    name="gpt_neox",
    architecture="GPTNeoXForCausalLM",
    releases=("GPT-NeoX", "Pythia"),
    tower=parts.decoder(
        parts.ATTN_NORM,
        parts.attention(),
        parts.Part(neutral={"num_key_value_heads": None}),
        parts.usually(**{_ROTARY_HEAD: None}),
        parts.MLP_NORM,
        parts.mlp(gated=False),
        norms=parts.LAYER_NORMS,
    ),
    defaults={
        "vocab_size": 50432,
        "hidden_size": 6144,
        "intermediate_size": 24576,
        "num_hidden_layers": 44,
        "num_attention_heads": 64,
        "hidden_act": "gelu",
        "max_position_embeddings": 2048,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "layer_norm_eps": 1e-05,
        "partial_rotary_factor": 0.25,
        "use_parallel_residual": True,
        "attention_bias": True,
    },
    biases={"attn_norm mlp_norm up down final_norm": True, "q k v o": "attention_bias"},
    derive=_split_head_size,
    renamed={"rotary_pct": "partial_rotary_factor", "rotary_emb_base": "rope_theta"},
    hf=Spelling(
        engine="models/gpt_neox",
        rows={
            "gpt_neox.embed_in": "embed",
            "gpt_neox.layers.{layer}.input_layernorm": "attn_norm",
            "gpt_neox.layers.{layer}.attention.query_key_value": join("q k v", per="group"),
            "gpt_neox.layers.{layer}.attention.dense": "o",
            "gpt_neox.layers.{layer}.post_attention_layernorm": "mlp_norm",
            "gpt_neox.layers.{layer}.mlp.dense_h_to_4h": "up",
            "gpt_neox.layers.{layer}.mlp.dense_4h_to_h": "down",
            "gpt_neox.final_layer_norm": "final_norm",
            "embed_out": "head",
        },
        older=({"lm_head": "head"},),
        state_dict="older",
    ),
    gguf=Spelling(
        name="gptneox",
        engine="src/models/gptneox.cpp",
        rows=gguf.DECODER | gguf.FUSED_QKV,
        keys={"use_parallel_residual": bool_key("use_parallel_residual")},
        assumes={
            **gguf.ANY_GELU,
            "attention_bias": gguf.needs_biases("attention_bias"),
        },
        head="stored",
        biases="q k v o",
    ),
    mlx=Spelling(
        engine="models/gpt_neox.py",
        rows={
            "model.embed_in": "embed",
            "model.h.{layer}.input_layernorm": "attn_norm",
            "model.h.{layer}.attention.query_key_value": join("q k v", per="group"),
            "model.h.{layer}.attention.dense": "o",
            "model.h.{layer}.post_attention_layernorm": "mlp_norm",
            "model.h.{layer}.mlp.dense_h_to_4h": "up",
            "model.h.{layer}.mlp.dense_4h_to_h": "down",
            "model.final_layer_norm": "final_norm",
            "model.embed_out": "head",
        },
        assumes={
            "attention_bias": True,
            "intermediate_size": lambda facts: 4 * facts["hidden_size"],
            _ROTARY_HEAD: wrong_if(
                lambda f: f[_ROTARY_HEAD], "ignores a head_dim that changes what rotates"
            ),
        },
        head="stored",
    ),
)

FAMILIES = [GPT_NEOX]
