"""Cohere's mixtures: Command A's parallel block, with either kind of norm."""

from refold.spellings import (
    ABSENT,
    Config,
    ConfigKey,
    Document,
    Family,
    Spelling,
    coded,
    float_key,
    gguf,
    hf,
    int_key,
    layer_keys,
    parts,
    rope_type,
    written,
    zero_is,
)


def _is_dense(facts: Config) -> bool:
    return bool(facts["mlp_layer_types"][facts[parts.LAYER]] == "dense")


def _rotates(facts: Config) -> bool:
    sliding = facts["layer_types"][facts[parts.LAYER]] == parts.SLIDING
    return sliding or (_is_dense(facts) and facts["prefix_dense_sliding_window_pattern"] == 1)


_MIXTURE = (
    parts.experts(),
    parts.shared_experts(),
    parts.When("n_shared_experts", parts.Part(facts=("shared_expert_combination_strategy",))),
)


def _derive_facts(facts: Config) -> Config:
    """Return the kinds of layers and the routing. The dense layers have a period of their own."""
    dense = facts.get("first_k_dense_replace") or 0
    runs = (
        ("prefix_dense_sliding_window_pattern", dense),
        ("sliding_window_pattern", facts["num_hidden_layers"] - dense),
    )
    usual = [
        kind for key, n in runs for kind in parts.full_every(facts[key], {"num_hidden_layers": n})
    ]
    return {
        **parts.mlp_kinds(facts, dense),
        "layer_types": facts["layer_types"] or usual,
        "norm_topk_prob": facts["norm_topk_prob"] or facts["expert_selection_fn"] == "softmax",
        "expert_selection_fn": facts["expert_selection_fn"],
        "prefix_dense_intermediate_size": facts["prefix_dense_intermediate_size"]
        or facts["intermediate_size"],
    }


def _normalizes_a_softmax(keys: Document) -> bool:
    return keys.get("expert_gating_func") != gguf.SOFTMAX or bool(keys.get("expert_weights_norm"))


COHERE2_MOE = Family(
    name="cohere2_moe",
    architecture="Cohere2MoeForCausalLM",
    releases=("Cohere's mixtures",),
    tower=parts.decoder(
        (parts.ATTN_NORM, parts.attention(positions=parts.rotary_where(_rotates))),
        (
            parts.When(_is_dense, parts.mlp("prefix_dense_intermediate_size"), _MIXTURE),
            parts.PARALLEL,
        ),
        norms=parts.When("rms_norm_eps", parts.RMS_NORMS, parts.LAYER_NORMS),
        mtp=(
            "num_nextn_predict_layers",
            (parts.ATTN_NORM, parts.attention(), _MIXTURE, parts.PARALLEL),
        ),
    ),
    defaults={
        "vocab_size": 256000,
        "hidden_size": 8192,
        "intermediate_size": 22528,
        "num_hidden_layers": 40,
        "num_attention_heads": 64,
        "hidden_act": "silu",
        "max_position_embeddings": 8192,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": True,
        "layer_norm_eps": 1e-05,
        "logit_scale": 0.0625,
        "head_dim": 128,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "sliding_window": 4096,
        "rms_norm_eps": None,
        "layer_types": None,
        "mlp_layer_types": None,
        "prefix_dense_intermediate_size": None,
        "sliding_window_pattern": 4,
        "prefix_dense_sliding_window_pattern": 1,
        "n_shared_experts": 0,
        "shared_expert_combination_strategy": "average",
        "expert_selection_fn": "softmax",
        "norm_topk_prob": True,
        "num_nextn_predict_layers": 0,
    },
    biases={"q k v o": "attention_bias"},
    renamed={"num_experts": "num_local_experts", "num_shared_experts": "n_shared_experts"},
    derive=_derive_facts,
    layer_keys={
        "first_k_dense_replace": layer_keys.leading,
        "sliding_window_pattern": layer_keys.period_unless("layer_types"),
    },
    hf=Spelling(
        engine="models/cohere2_moe",
        rows=hf.DECODER | hf.SHARED_EXPERTS | hf.INTERLEAVED_QK | hf.ROUTER | hf.MTP,
        forms=hf.EXPERT_FORMS,
    ),
    gguf=Spelling(
        name="cohere2moe",
        engine="src/models/cohere2moe.cpp",
        claims=_normalizes_a_softmax,
        rows=gguf.DECODER | gguf.EXPERTS | gguf.INTERLEAVED_QK | gguf.MTP,
        older=(gguf.FUSED_EXPERTS,),
        keys={
            "context_length": ConfigKey(  # the real one stands under another key
                "max_position_embeddings",
                int,
                encode=lambda f: f.get("model_max_length") or f["max_position_embeddings"] or 2048,
            ),
            "logit_scale": zero_is(1.0, float_key("logit_scale")),
            "rope.scaling.type": written(
                lambda facts: "none" if rope_type(facts["rope_scaling"]) == "default" else ABSENT
            ),
            **gguf.EXPERT_SIZES,
            **gguf.LISTED_DENSE,
            "expert_shared_count": gguf.SIGMOID_ROUTING["expert_shared_count"],
            "expert_weights_norm": gguf.SIGMOID_ROUTING["expert_weights_norm"],
            "feed_forward_length": int_key("prefix_dense_intermediate_size", required=True),
            "expert_feed_forward_length": int_key("intermediate_size", required=True),
            "expert_gating_func": coded(
                "expert_selection_fn",
                {gguf.SOFTMAX: "softmax", gguf.SIGMOID: "sigmoid"},
                gguf.SIGMOID,
            ),
            "attention.sliding_window": int_key("sliding_window", required=True),
            "attention.sliding_window_pattern": gguf.SLIDING_AFTER_FULL,
        },
        assumes=gguf.A_SLIDING_LAYER,
    ),
)

FAMILIES = [COHERE2_MOE]
