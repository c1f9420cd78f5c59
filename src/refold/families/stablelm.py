"""StableLM: LayerNorm and partial rotary. The largest has a parallel block and a norm per head."""

from collections.abc import Collection

from refold.spellings import Facts, Family, Spelling, gguf, hf, parts, stack

_HEAD_NORMS = tuple(
    parts.Part(
        parts.roles(parts.Trait.NORM | parts.Trait.NUMBERED, **{role: "dim"}),
        {"dim": "head_dim", "expert": n},
    )
    for role, n in (("q_head_norm", "num_attention_heads"), ("k_head_norm", "num_key_value_heads"))
)


def _facts_in_tensors(names: Collection[str]) -> Facts:
    return {"use_parallel_residual": "blk.0.ffn_norm.weight" not in names}


_HF_ROWS = hf.DECODER | {
    "model.layers.{layer}.self_attn.q_layernorm.norms.{expert}": "q_head_norm",
    "model.layers.{layer}.self_attn.k_layernorm.norms.{expert}": "k_head_norm",
}

STABLELM = Family(
    name="stablelm",
    architecture="StableLmForCausalLM",
    releases=("StableLM",),
    tower=parts.decoder(
        (
            parts.ALWAYS_CAUSAL,
            parts.ATTN_NORM,
            parts.attention(),
            parts.EVEN_HEADS,
            _HEAD_NORMS,
            parts.When("use_parallel_residual", parts.PARALLEL, parts.MLP_NORM),
            parts.mlp(),
        ),
        norms=parts.LAYER_NORMS,
    ),
    defaults={
        "vocab_size": 50304,
        "hidden_size": 2560,
        "intermediate_size": 6912,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 4096,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "num_key_value_heads": 32,
        "layer_norm_eps": 1e-05,
        "partial_rotary_factor": 0.25,
        "use_parallel_residual": False,
    },
    biases={"attn_norm mlp_norm final_norm": True, "q k v": "use_qkv_bias"},
    optional={"q_head_norm k_head_norm": "qk_layernorm"},
    hf=Spelling(engine="models/stablelm", rows=_HF_ROWS),
    gguf=Spelling(
        engine="src/models/stablelm.cpp",
        rows=gguf.DECODER
        | {
            "blk.{layer}.attn_q_norm": stack("q_head_norm"),
            "blk.{layer}.attn_k_norm": stack("k_head_norm"),
        },
        keys={"tensors": gguf.shown_by_tensors(_facts_in_tensors)},
        assumes=gguf.EVEN_HEADS,
        head="stored",
    ),
    mlx=Spelling(
        engine="models/stablelm.py",
        rows=_HF_ROWS,
        head="stored",
    ),
)

FAMILIES = [STABLELM]
