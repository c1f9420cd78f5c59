"""Phi-3.5-MoE: Mixtral with LayerNorms and the SparseMixer router. llama.cpp has neither."""

from refold.spellings import (
    ABSENT,
    Config,
    Family,
    Spelling,
    hf,
    mlx,
    parts,
    stack,
    written,
    wrong_if,
)

_NORMS = parts.Part(facts=("rms_norm_eps",), code=parts.LAYER_NORMS.code)


def _find_original_context(facts: Config) -> object:
    return (facts["rope_scaling"] or {}).get("original_max_position_embeddings", ABSENT)


PHIMOE = Family(
    name="phimoe",
    architecture="PhimoeForCausalLM",
    releases=("Phi-3.5-MoE",),
    tower=parts.decoder(
        parts.ATTN_NORM,
        parts.attention(),
        parts.MLP_NORM,
        parts.experts(scoring_func="sparsemixer"),
        norms=_NORMS,
    ),
    defaults={
        "vocab_size": 32064,
        "hidden_size": 4096,
        "intermediate_size": 6400,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-05,
        "rope_theta": 1000000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "num_key_value_heads": 8,
        "sliding_window": None,
        "num_local_experts": 16,
        "num_experts_per_tok": 2,
        "router_jitter_noise": 0.01,
    },
    biases={
        "q k v o": "attention_bias",
        "attn_norm mlp_norm final_norm": True,
        "head": "lm_head_bias",
    },
    hf=Spelling(
        engine="models/phimoe",
        in_memory={"block_sparse_moe.gate": "mlp.router"},
        rows=hf.DECODER,
        forms={
            "split": {
                "model.layers.{layer}.block_sparse_moe.gate": "router",
                "model.layers.{layer}.block_sparse_moe.experts.{expert}.w1": "expert_gate",
                "model.layers.{layer}.block_sparse_moe.experts.{expert}.w3": "expert_up",
                "model.layers.{layer}.block_sparse_moe.experts.{expert}.w2": "expert_down",
            },
            "fused": hf.FUSED_EXPERTS | {"model.layers.{layer}.mlp.router": "router"},
        },
    ),
    mlx=Spelling(
        engine="models/phimoe.py",
        rows=hf.DECODER
        | {
            "model.layers.{layer}.block_sparse_moe.gate": "router",
            "model.layers.{layer}.block_sparse_moe.switch_mlp.gate_proj": stack("expert_gate"),
            "model.layers.{layer}.block_sparse_moe.switch_mlp.up_proj": stack("expert_up"),
            "model.layers.{layer}.block_sparse_moe.switch_mlp.down_proj": stack("expert_down"),
        },
        keys={"original_max_position_embeddings": written(_find_original_context)},
        assumes={
            **mlx.EVEN_HEADS,
            "attention_bias": True,
            "lm_head_bias": True,
            **mlx.NO_WINDOW,
            "num_experts_per_tok": wrong_if(
                lambda f: f["num_experts_per_tok"] != 2,
                "obeys num_experts_per_tok, and this family always takes two",
            ),
        },
        head="stored",
        rope_scalings=("longrope",),
    ),
)

FAMILIES = [PHIMOE]
