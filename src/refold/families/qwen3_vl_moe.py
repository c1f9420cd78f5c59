"""Qwen3-VL's language model with experts, which are released as [inputs, outputs]."""

from refold.families.qwen3_moe import QWEN3_MOE
from refold.spellings import (
    Alone,
    Config,
    Family,
    Spelling,
    gguf,
    hf,
    int_key,
    join,
    layer_keys,
    megatron,
    parts,
    stack,
    transposed,
    unused,
    with_sections,
    written,
    wrong_if,
)


def _has_square_experts(facts: Config) -> bool:
    """Return whether transformers 5, which tells the two forms by their shapes, would misread."""
    square = facts["hidden_size"] / facts["moe_intermediate_size"] in (1, 2)
    saved_by_4 = str(facts.get("transformers_version")).startswith("4.")
    return square and facts[hf.EXPERT_FORM] == "fused" and not saved_by_4


QWEN3_VL_MOE = Family(
    name="qwen3_vl_moe_text",
    architecture="Qwen3VLMoeTextModel",
    releases=("Qwen3-VL MoE",),
    tower=parts.decoder(
        parts.ATTN_NORM,
        parts.attention(qk_norm="shared"),
        parts.MLP_NORM,
        parts.dense_between(parts.experts(norm_topk_prob=True)),
    ),
    defaults={
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "hidden_act": "silu",
        "max_position_embeddings": 128000,
        "rms_norm_eps": 1e-06,
        "rope_theta": 500000.0,
        "rope_scaling": None,
        "tie_word_embeddings": True,
        "num_deepstack_layers": 0,
        "num_key_value_heads": 16,
        "moe_intermediate_size": 1408,
        "num_local_experts": 60,
        "num_experts_per_tok": 4,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    },
    biases={"q k v o": "attention_bias"},
    renamed={"num_local_experts": "num_local_experts", "num_experts": "num_local_experts"},
    derive=lambda facts: with_sections(facts, 24, 20, 20),
    layer_keys={
        "mlp_only_layers": layer_keys.numbers,
        "decoder_sparse_step": layer_keys.period,
    },
    alone=Alone(
        QWEN3_MOE,
        {
            "use_sliding_window": False,
            "sliding_window": None,
            "norm_topk_prob": True,
        },
    ),
    hf=Spelling(
        engine="models/qwen3_vl_moe",
        rows=hf.DECODER | hf.ROUTER,
        forms={
            "fused": {
                "model.layers.{layer}.mlp.experts.gate_up_proj{|}": stack(
                    transposed(join("expert_gate expert_up"))
                ),
                "model.layers.{layer}.mlp.experts.down_proj{|}": stack(transposed("expert_down")),
            },
            "untransposed": hf.FUSED_EXPERTS,
        },
        keys={"norm_topk_prob": written(True)},
        assumes={
            "experts": wrong_if(
                _has_square_experts,
                "takes square experts to be [outputs, inputs], so it would load these wrongly",
            ),
        },
    ),
    gguf=Spelling(
        name="qwen3vlmoe",
        engine="src/models/qwen3vlmoe.cpp",
        rows=gguf.DECODER | gguf.EXPERTS,
        keys={
            **gguf.EXPERT_SIZES,
            "rope.dimension_sections": gguf.rope_sections(interleaved=True),
            "n_deepstack_layers": int_key("num_deepstack_layers", 0),
        },
        assumes={
            "num_deepstack_layers": wrong_if(
                lambda facts: facts["num_deepstack_layers"] >= facts["num_hidden_layers"],
                "fails where the last layer takes features of the vision tower, as it does here",
            ),
        },
    ),
    megatron=Spelling(
        engine="core/models/gpt/gpt_model.py",
        rows=megatron.DECODER | megatron.EXPERTS,
        assumes={"num_deepstack_layers": unused()},  # it follows from the tower
    ),
)

FAMILIES = [QWEN3_VL_MOE]
