"""ERNIE 4.5 with experts: a softmax with a selection bias, and interleaved rotary pairs."""

from refold.spellings import (
    Config,
    ConfigKey,
    Family,
    Spelling,
    Unsupported,
    computed,
    gguf,
    hf,
    int_key,
    layer_keys,
    parts,
    shaped,
    written,
)


def _has_experts(facts: Config) -> bool:
    layer, start, end, step = (
        facts[key]
        for key in (
            parts.LAYER,
            "moe_layer_start_index",
            "moe_layer_end_index",
            "moe_layer_interval",
        )
    )
    return bool(start <= layer <= end and (layer + 1) % step == 0)


_MIXTURE = (
    parts.experts(selection_bias=True, norm_topk_prob=True),
    parts.shared_experts("moe_num_shared_experts"),
)

ERNIE4_5_MOE = Family(
    name="ernie4_5_moe",
    architecture="Ernie4_5_MoeForCausalLM",
    releases=("ERNIE 4.5",),
    tower=parts.decoder(
        parts.ATTN_NORM,
        parts.attention(),
        parts.MLP_NORM,
        parts.When(_has_experts, _MIXTURE, parts.mlp()),
    ),
    defaults={
        "vocab_size": 103424,
        "hidden_size": 2560,
        "intermediate_size": 12288,
        "num_hidden_layers": 28,
        "num_attention_heads": 20,
        "hidden_act": "silu",
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-05,
        "rope_theta": 500000.0,
        "rope_scaling": None,
        "tie_word_embeddings": True,
        "num_key_value_heads": 4,
        "num_local_experts": 64,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1536,
        "moe_num_shared_experts": 2,
        "moe_layer_start_index": 1,
        "moe_layer_end_index": -1,
        "moe_layer_interval": 1,
    },
    biases={"q k v o gate up down shared_gate shared_up shared_down": "use_bias"},
    renamed={"moe_num_experts": "num_local_experts", "moe_k": "num_experts_per_tok"},
    derive=lambda facts: (
        {"moe_layer_end_index": facts["num_hidden_layers"] - 1}
        if facts["moe_layer_end_index"] == -1
        else {}
    ),
    layer_keys={"moe_layer_start_index": layer_keys.leading},
    hf=Spelling(
        engine="models/ernie4_5_moe",
        rows=hf.DECODER
        | hf.SHARED_EXPERTS
        | hf.INTERLEAVED_QK
        | hf.ROUTER
        | {
            "model.layers.{layer}.mlp.moe_statics.e_score_correction_bias{|}": shaped(
                "selection_bias", "1 | expert"
            )
        },
        forms=hf.EXPERT_FORMS,
        older=(
            {
                "model.layers.{layer}.mlp.gate.moe_statics.e_score_correction_bias{|}": shaped(
                    "selection_bias", "1 | expert"
                )
            },
        ),
        state_dict="older",
    ),
    gguf=Spelling(
        name="ernie4_5-moe",
        engine="src/models/ernie4-5-moe.cpp",
        rows=gguf.DECODER | gguf.EXPERTS | gguf.INTERLEAVED_QK,
        older=({"blk.{layer}.exp_probs_b.bias{|}": shaped("selection_bias", "1 | expert")},),
        keys={
            **gguf.EXPERT_SIZES,
            "leading_dense_block_count": int_key("moe_layer_start_index", 0),
            "interleave_moe_layer_step": computed(
                1
            ),  # llama.cpp loads no dense layer among the others
            "expert_shared_count": written(lambda facts: facts["moe_num_shared_experts"]),
            "expert_shared_feed_forward_length": ConfigKey(
                "moe_num_shared_experts",
                int,
                0,
                encode=lambda facts: (
                    facts["moe_num_shared_experts"] * facts["moe_intermediate_size"]
                ),
                decode=lambda size, facts: {
                    "moe_num_shared_experts": size // facts["moe_intermediate_size"]
                },
            ),
        },
    ),
    mlx=Unsupported("mlx-lm leaves out the bias by which its router chooses experts"),
)

FAMILIES = [ERNIE4_5_MOE]
