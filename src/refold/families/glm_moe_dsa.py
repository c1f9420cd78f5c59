"""GLM-5: DeepSeek-V3.2, in which a layer may reuse the choice of an earlier layer's indexer."""

from refold.families.deepseek_v32 import indexed_decoder
from refold.spellings import (
    Config,
    ConfigKey,
    Family,
    Spelling,
    gguf,
    hf,
    latent,
    layer_keys,
    megatron,
    mlx,
    parts,
    written,
    wrong_if,
    wrong_in_older_builds,
)


def derive_facts(facts: Config) -> Config:
    period, start = max(facts.get("index_topk_freq", 1), 1), facts.get("index_skip_topk_offset", 2)
    usual = [
        "S" if max(i - start + 1, 0) % period else "F" for i in range(facts["num_hidden_layers"])
    ]
    kinds = facts["indexer_types"] or facts.get("index_topk_pattern") or usual
    named = [{"F": "full", "S": "shared"}.get(kind, kind) for kind in kinds]
    return {"indexer_types": named, **parts.mlp_kinds(facts, facts["first_k_dense_replace"])}


KINDS_KEY = ConfigKey(
    "indexer_types",
    list,
    encode=lambda facts: [kind == "full" for kind in facts["indexer_types"]],
    decode=lambda flags, _: {"indexer_types": ["full" if flag else "shared" for flag in flags]},
)

GLM_MOE_DSA = Family(
    name="glm_moe_dsa",
    architecture="GlmMoeDsaForCausalLM",
    releases=("GLM-5",),
    tower=indexed_decoder(
        parts.When(parts.of_kind("full", "indexer_types"), parts.indexer(interleaved=True)),
        parts.indexer(interleaved=True),
    ),
    defaults={
        "vocab_size": 154880,
        "hidden_size": 6144,
        "intermediate_size": 12288,
        "num_hidden_layers": 78,
        "num_attention_heads": 64,
        "hidden_act": "silu",
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-05,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "num_key_value_heads": 64,
        "q_lora_rank": 2048,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 192,
        "qk_rope_head_dim": 64,
        "v_head_dim": 256,
        "moe_intermediate_size": 2048,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
        "n_shared_experts": 1,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 2.5,
        "norm_topk_prob": True,
        "first_k_dense_replace": 3,
        "num_nextn_predict_layers": 1,
        "mlp_layer_types": None,
        "index_topk": 2048,
        "index_head_dim": 128,
        "index_n_heads": 32,
        "indexer_types": None,
    },
    biases={
        "q_down kv_down k_rope o": "attention_bias",
        "index_k_norm": True,
        "gate up down shared_gate shared_up shared_down": "mlp_bias",
    },
    renamed={"n_routed_experts": "num_local_experts"},
    aliases={"num_experts": "num_local_experts"},
    derive=derive_facts,
    layer_keys={"first_k_dense_replace": layer_keys.leading},
    hf=Spelling(
        engine="models/glm_moe_dsa",
        rows=hf.DECODER
        | hf.MTP
        | latent.HF_ROWS
        | latent.HF_INDEXER
        | hf.SHARED_EXPERTS
        | hf.ROUTER,
        forms=hf.EXPERT_FORMS,
        # vLLM, models/deepseek_v2.py, reads these.
        keys={
            **latent.SIGMOID_ROUTER_KEYS,
            "indexer_rope_interleave": written(True),
            "index_topk_pattern": written(
                lambda f: "".join(kind[0].upper() for kind in f["indexer_types"])
            ),
        },
    ),
    gguf=Spelling(
        name="glm-dsa",
        engine="src/models/glm-dsa.cpp",
        rows=gguf.DECODER | gguf.EXPERTS | latent.GGUF_ROWS | gguf.MTP | latent.GGUF_INDEXER,
        older=(latent.GGUF_JOINED_KV, gguf.FUSED_EXPERTS),
        keys={
            **latent.GGUF_KEYS,
            **gguf.SIGMOID_ROUTING,
            **gguf.LISTED_DENSE,
            **latent.GGUF_INDEXER_KEYS,
            "attention.indexer.types": KINDS_KEY,
        },
        assumes={
            **latent.ALL_HEADS,
            "rope_interleave": True,
            **latent.GGUF_ASSUMES,
            **gguf.SOME_GROUPS,
            **gguf.A_SHARED_EXPERT,
            **latent.GGUF_UNIT_MSCALE,
            "index_topk": wrong_in_older_builds(
                lambda facts: facts["max_position_embeddings"] > facts["index_topk"],
                "ignores the indexer in build 9222, so beyond index_topk tokens it needs a newer one",
            ),
            "indexer_types": wrong_in_older_builds(
                lambda facts: "shared" in facts["indexer_types"],
                "needs an indexer in every layer in build 9222, so only a newer one loads this file",
            ),
        },
    ),
    mlx=Spelling(
        engine="models/glm_moe_dsa.py",
        rows=hf.DECODER
        | latent.HF_ROWS
        | latent.HF_INDEXER
        | hf.SHARED_EXPERTS
        | mlx.EXPERTS
        | hf.ROUTER
        | latent.MLX_SPLIT_KV,
        types={"router": mlx.FLOAT},
        keys={
            **latent.SIGMOID_ROUTER_KEYS,
            "first_k_dense_replace": written(parts.count_leading_dense),
            "moe_layer_freq": written(1),
            "rope_parameters": written(mlx.rope_parameters),
        },
        engine_keys={"indexer_rope_interleave": True},
        assumes={
            "rope_interleave": None,
            "mlp_bias": False,
            **mlx.DENSE_LAYERS_FIRST,
            "indexer_types": wrong_if(
                lambda facts: "shared" in facts["indexer_types"], "needs an indexer in every layer"
            ),
        },
        head="stored",
        rope_scalings=mlx.ANY_SCALING,
    ),
    megatron=Spelling(
        engine="core/transformer/experimental_attention_variant/dsa.py",
        rows=megatron.DECODER
        | latent.MEGATRON_ROWS
        | megatron.INDEXER
        | megatron.EXPERTS
        | megatron.MTP,
        forms={"slime": megatron.SLIME_INDEXER},
    ),
)

FAMILIES = [GLM_MOE_DSA]
