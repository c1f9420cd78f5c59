"""Ling and Ring. Both generations have the `model_type` bailing_moe, and only the class differs."""

from dataclasses import replace

from refold.spellings import (
    Config,
    Facts,
    Family,
    OwnCode,
    Spelling,
    computed,
    gguf,
    hf,
    int_key,
    join,
    layer_keys,
    mlx,
    parts,
    written,
    wrong_if,
)

_ROWS = (
    hf.DECODER
    | hf.SHARED_EXPERTS
    | hf.ROUTER
    | {
        "model.word_embeddings": "embed",
        "model.layers.{layer}.attention.query_key_value": join("q k v"),
        "model.layers.{layer}.attention.dense": "o",
    }
)
_MLX_ROWS = mlx.EXPERTS | {"model.layers.{layer}.mlp.gate.gate_proj": "router"}
_RENAMED = {"num_experts": "num_local_experts", "num_shared_experts": "n_shared_experts"}
_V2 = "BailingMoeV2ForCausalLM"
_SHARED_SIZE = "moe_shared_expert_intermediate_size"


def _as_granite(facts: Config) -> Config:
    """Return what Granite states and this code fixes, so that the two can be compared."""
    return {
        "shared_intermediate_size": facts["moe_intermediate_size"]
        * (facts["n_shared_experts"] or 0),
        "attention_multiplier": facts["head_dim"] ** -0.5,
        **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling"), 1.0),
    }


LING = Family(
    name="bailing_moe",
    architecture="BailingMoeForCausalLM",
    releases=("Ling-lite", "Ling-plus", "Ring-lite"),
    own_code=OwnCode(
        kin="granitemoeshared",
        facts=lambda f: _as_granite(f) | {"intermediate_size": f["moe_intermediate_size"]},
    ),
    tower=parts.decoder(
        parts.ATTN_NORM,
        parts.attention(),
        parts.MLP_NORM,
        parts.dense_first((parts.experts(), parts.shared_experts())),
        parts.Part(restate=_as_granite),
        parts.usually(use_bias=False, norm_softmax=False, **{parts.NORMALIZED_COLUMNS: False}),
    ),
    defaults={
        "vocab_size": 30592,
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "hidden_act": "silu",
        "max_position_embeddings": 16384,
        "rms_norm_eps": 1e-05,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "num_local_experts": 16,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 1408,
        "n_shared_experts": 0,
        "norm_topk_prob": True,
        "first_k_dense_replace": 0,
    },
    biases={"q k v": "use_qkv_bias"},
    renamed=_RENAMED,
    layer_keys={"first_k_dense_replace": layer_keys.leading},
    hf=Spelling(engine="modeling_bailing_moe.py", rows=_ROWS, forms={"split": hf.SPLIT_EXPERTS}),
    gguf=Spelling(
        name="bailingmoe",
        engine="src/models/bailingmoe.cpp",
        rows=gguf.DECODER | gguf.EXPERTS | gguf.INTERLEAVED_QK,
        keys={
            **gguf.EXPERT_SIZES,
            "leading_dense_block_count": written(0),
            "expert_shared_count": gguf.ROUTING["expert_shared_count"],
            "expert_weights_norm": gguf.ROUTING["expert_weights_norm"],
            "expert_weights_scale": computed(1.0, float),
        },
        assumes={
            **gguf.A_SHARED_EXPERT,
            "first_k_dense_replace": wrong_if(
                lambda facts: facts["first_k_dense_replace"], "needs experts in every layer"
            ),
        },
        head="stored",
    ),
    mlx=Spelling(
        engine="models/bailing_moe.py",
        rows=_ROWS | _MLX_ROWS,
        types={"router": mlx.EIGHT_BITS},
        assumes=mlx.EVEN_HEADS,
        rope_scalings=mlx.ANY_SCALING,
    ),
)


def _shared_size(facts: Facts) -> int:
    """Return the size of one shared expert."""
    return int(facts[_SHARED_SIZE] or facts["moe_intermediate_size"])


_ATTENTION = (parts.ATTN_NORM, parts.attention(qk_norm="shared"), parts.MLP_NORM)
_MIXTURE = (
    parts.SIGMOID_EXPERTS,
    parts.When(
        "n_shared_experts", parts.shared_expert(lambda f: _shared_size(f) * f["n_shared_experts"])
    ),
)
# Its own code does these whatever the config says. vLLM and mlx-lm go by the keys.
_V2_USUAL = {
    "score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "use_rmsnorm": True,
}
_V2_ROWS = _ROWS | {
    "model.layers.{layer}.attention.query_layernorm": "q_norm",
    "model.layers.{layer}.attention.key_layernorm": "k_norm",
    "model.layers.{layer}.mlp.gate.expert_bias{|}": "selection_bias",
}

LING_2 = Family(
    name="bailing_moe_v2",
    architecture=_V2,
    releases=("Ling 2.0", "Ring 2.0"),
    own_code=OwnCode(
        kin="glm4_moe", facts=lambda f: {"attention_bias": bool(f.get("use_qkv_bias"))}
    ),
    other_names=("bailing_moe",),
    tower=parts.decoder(
        _ATTENTION,
        parts.dense_first(_MIXTURE),
        parts.usually(use_bias=False, **_V2_USUAL),
        parts.Part(restated=(_SHARED_SIZE,)),
        mtp=("num_nextn_predict_layers", (_ATTENTION, _MIXTURE)),
    ),
    defaults={
        "vocab_size": 157184,
        "hidden_size": 2048,
        "intermediate_size": 5120,
        "num_hidden_layers": 20,
        "num_attention_heads": 16,
        "hidden_act": "silu",
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-06,
        "rope_theta": 600000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "partial_rotary_factor": 0.5,
        "use_qk_norm": True,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "n_shared_experts": 1,
        _SHARED_SIZE: None,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 1.0,
        "norm_topk_prob": True,
        "first_k_dense_replace": 1,
        "num_nextn_predict_layers": 0,
        **_V2_USUAL,
    },
    biases={"q k v": "use_qkv_bias"},
    optional={"q_norm k_norm": "use_qk_norm"},
    renamed=_RENAMED,
    layer_keys={"first_k_dense_replace": layer_keys.leading},
    hf=Spelling(
        engine="modeling_bailing_moe_v2.py",
        rows=_V2_ROWS | hf.MTP | {"model.layers.{layer}.final_layernorm": "next_final_norm"},
        forms={"split": hf.SPLIT_EXPERTS},
    ),
    gguf=Spelling(
        name="bailingmoe2",
        engine="src/models/bailingmoe2.cpp",
        rows=gguf.DECODER
        | gguf.FUSED_QKV
        | gguf.EXPERTS
        | gguf.MTP
        | {"blk.{layer}.layer_output_norm": "next_final_norm"},
        keys={
            **gguf.SIGMOID_ROUTING,
            "expert_shared_feed_forward_length": replace(
                int_key(_SHARED_SIZE), encode=_shared_size
            ),
        },
        assumes={
            **gguf.EVEN_HEADS,
            **gguf.SOME_GROUPS,
            **gguf.A_SHARED_EXPERT,
            "use_qk_norm": wrong_if(lambda f: not f["use_qk_norm"], "needs norms on q and k"),
        },
        head="stored",
        biases="",
    ),
    mlx=Spelling(
        name="bailing_moe",
        engine="models/bailing_moe.py",
        claims=lambda config: config.get("architectures") == [_V2],
        rows=_V2_ROWS | _MLX_ROWS,
        types={"router": mlx.EIGHT_BITS},
        assumes=mlx.EVEN_HEADS,
        rope_scalings=mlx.ANY_SCALING,
    ),
)

FAMILIES = [LING, LING_2]
