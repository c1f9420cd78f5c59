"""DeepSeek-V2: latent attention, and experts that are scored by a softmax."""

from refold.families.deepseek_v3 import find_gating
from refold.spellings import (
    Config,
    Family,
    Spelling,
    computed,
    gguf,
    hf,
    latent,
    layer_keys,
    megatron,
    mlc,
    mlx,
    parts,
    rope_type,
    written,
    wrong_if,
)


def _derive_groups(facts: Config) -> Config:
    grouped = facts["topk_method"] == "group_limited_greedy"
    return {key: (grouped and facts[key]) or 1 for key in ("n_group", "topk_group")}


DEEPSEEK_V2 = Family(
    name="deepseek_v2",
    architecture="DeepseekV2ForCausalLM",
    releases=("DeepSeek-V2", "DeepSeek-Coder-V2"),
    tower=parts.decoder(
        (parts.ATTN_NORM, parts.latent_attention(), parts.MLP_NORM),
        parts.dense_first((parts.experts(), parts.shared_experts())),
    ),
    defaults={
        "vocab_size": 102400,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-06,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "moe_intermediate_size": 1407,
        "num_local_experts": 64,
        "num_experts_per_tok": None,
        "n_shared_experts": 2,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "n_group": None,
        "topk_group": None,
        "topk_method": "greedy",
        "routed_scaling_factor": 1.0,
        "norm_topk_prob": False,
        "first_k_dense_replace": 0,
    },
    biases={
        "q_down kv_down k_rope o": "attention_bias",
        "gate up down shared_gate shared_up shared_down": "mlp_bias",
    },
    renamed={"n_routed_experts": "num_local_experts"},
    derive=_derive_groups,
    layer_keys={"first_k_dense_replace": layer_keys.leading},
    hf=Spelling(
        engine="models/deepseek_v2",
        rows=hf.DECODER | latent.HF_ROWS | hf.SHARED_EXPERTS | hf.ROUTER,
        forms=hf.EXPERT_FORMS,
    ),
    gguf=Spelling(
        name="deepseek2",
        engine="src/models/deepseek2.cpp",
        claims=lambda keys: find_gating(keys) == gguf.SOFTMAX,
        rows=gguf.DECODER | gguf.EXPERTS | latent.GGUF_ROWS,
        older=(latent.GGUF_JOINED_KV, gguf.FUSED_EXPERTS),
        keys={
            **latent.GGUF_KEYS,
            **gguf.SIGMOID_ROUTING,
            "expert_gating_func": computed(1),
        },
        assumes={
            **latent.ALL_HEADS,
            **latent.GGUF_WHOLE_QUERY_BY_DEPTH,
            **latent.GGUF_ASSUMES,
            **gguf.SOME_GROUPS,
            **gguf.A_SHARED_EXPERT,
            "topk_method": lambda f: "group_limited_greedy" if f["n_group"] > 1 else "greedy",
            "group_scores": wrong_if(
                lambda f: f["n_group"] > 1,
                "ranks a group of experts by its two best scores, and this model by its best",
            ),
            "norm_topk_prob": wrong_if(
                lambda f: f["norm_topk_prob"], "obeys norm_topk_prob, unlike transformers"
            ),
        },
    ),
    mlx=Spelling(
        engine="models/deepseek_v2.py",
        rows=hf.DECODER | latent.HF_ROWS | hf.SHARED_EXPERTS | mlx.EXPERTS | hf.ROUTER,
        types={"router": mlx.FLOAT},
        engine_keys={"moe_layer_freq": 1},
        assumes={
            "norm_topk_prob": False,
            "mlp_bias": False,
            "rope_type": wrong_if(
                lambda facts: rope_type(facts["rope_scaling"]) != "yarn", "needs YaRN"
            ),
        },
        head="stored",
        rope_scalings=("yarn",),
    ),
    megatron=Spelling(
        engine="core/models/gpt/gpt_model.py",
        rows=megatron.DECODER | latent.MEGATRON_ROWS | megatron.EXPERTS,
    ),
    mlc=Spelling(
        name="deepseek_v2",
        engine="model/deepseek_v2/deepseek_v2_model.py",
        rows=mlc.DECODER | mlc.EXPERTS | latent.MLC_ROWS,
        keys={**latent.MLC_KEYS, "scoring_func": written("softmax"), "topk_method": "topk_method"},
        assumes={
            **latent.MLC_ASSUMES,
            "norm_topk_prob": wrong_if(
                lambda f: f["norm_topk_prob"], "obeys norm_topk_prob, unlike transformers"
            ),
        },
        head="stored",
    ),
)

FAMILIES = [DEEPSEEK_V2]
