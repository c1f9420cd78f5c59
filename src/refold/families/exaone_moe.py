"""K-EXAONE: DeepSeek-V3's mixture, and rotary positions only in the sliding layers."""

from refold.families.exaone4 import POSITIONS, list_layer_types
from refold.spellings import Family, Spelling, computed, gguf, hf, layer_keys, mlx, parts, written

EXAONE_MOE = Family(
    name="exaone_moe",
    architecture="ExaoneMoeForCausalLM",
    releases=("K-EXAONE",),
    tower=parts.decoder(
        (parts.ATTN_NORM, parts.attention(qk_norm="shared", positions=POSITIONS), parts.MLP_NORM),
        parts.dense_where_listed(parts.SIGMOID_MIXTURE),
        mtp=(
            "num_nextn_predict_layers",
            (parts.ATTN_NORM, parts.attention(qk_norm="shared"), parts.MLP_NORM, parts.mlp()),
        ),
    ),
    defaults={
        "vocab_size": 102400,
        "hidden_size": 4096,
        "intermediate_size": 16384,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-05,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "num_key_value_heads": 32,
        "moe_intermediate_size": 1024,
        "num_local_experts": 64,
        "num_nextn_predict_layers": 1,
        "num_experts_per_tok": 8,
        "n_shared_experts": 1,
        "first_k_dense_replace": 1,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 2.5,
        "norm_topk_prob": True,
        "sliding_window": 4096,
        "layer_types": None,
        "mlp_layer_types": None,
    },
    renamed={"num_experts": "num_local_experts", "num_shared_experts": "n_shared_experts"},
    derive=lambda f: list_layer_types(f) | parts.mlp_kinds(f, f["first_k_dense_replace"]),
    layer_keys={
        "first_k_dense_replace": layer_keys.leading,
        "sliding_window_pattern": layer_keys.period_unless("layer_types"),
    },
    hf=Spelling(
        engine="models/exaone_moe",
        rows=hf.DECODER
        | hf.SHARED_EXPERTS
        | hf.MTP
        | hf.ROUTER
        | {
            "model.layers.{layer}.mlp.e_score_correction_bias{|}": "selection_bias",
            "mtp.pre_fc_norm_embedding": "next_embed_norm",
            "mtp.pre_fc_norm_hidden": "next_hidden_norm",
            "mtp.fc": "next_join",
            "mtp.norm": "next_final_norm",
        },
        forms=hf.EXPERT_FORMS,
        older=({"model.layers.{layer}.mlp.gate.e_score_correction_bias{|}": "selection_bias"},),
        state_dict="older",
        mtp_prefix="mtp.layers.{mtp}.",
    ),
    gguf=Spelling(
        name="exaone-moe",
        engine="src/models/exaone-moe.cpp",
        rows=gguf.DECODER | gguf.EXPERTS | gguf.MTP,
        keys={
            **gguf.SIGMOID_ROUTING,
            **gguf.LISTED_DENSE,
            **gguf.windows(4, 128),
            "expert_shared_feed_forward_length": computed(
                lambda facts: facts["moe_intermediate_size"] * facts["n_shared_experts"]
            ),
        },
        assumes={**gguf.SOME_GROUPS, **gguf.A_SHARED_EXPERT, **gguf.A_SLIDING_LAYER},
        head="stored",
        rope_scalings=("llama3",),
    ),
    mlx=Spelling(
        engine="models/exaone_moe.py",
        rows=hf.DECODER | hf.SHARED_EXPERTS | mlx.EXPERTS | hf.ROUTER,
        types={"router": mlx.FLOAT},
        keys={
            "is_moe_layer": written(lambda facts: list(map(bool, parts.flag_sparse_layers(facts)))),
        },
        rope_scalings=mlx.ANY_SCALING,
    ),
)

FAMILIES = [EXAONE_MOE]
