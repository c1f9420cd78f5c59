"""Qwen3 with experts."""

from refold.spellings import (
    Family,
    Spelling,
    gguf,
    hf,
    join,
    layer_keys,
    megatron,
    mlc,
    mlx,
    parts,
    torchtitan,
    written,
)

QWEN3_MOE = Family(
    name="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    releases=("Qwen3 MoE", "Qwen3-Coder"),
    tower=parts.decoder(
        parts.ATTN_NORM,
        parts.attention(qk_norm="shared"),
        parts.MLP_NORM,
        parts.dense_between(parts.experts()),
    ),
    defaults={
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-06,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "num_key_value_heads": 4,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "moe_intermediate_size": 768,
        "num_local_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    },
    biases={"q k v o": "attention_bias"},
    renamed={"num_local_experts": "num_local_experts", "num_experts": "num_local_experts"},
    derive=lambda facts: parts.windows_from(facts, first=0),
    layer_keys={
        "mlp_only_layers": layer_keys.numbers,
        "decoder_sparse_step": layer_keys.period,
    },
    hf=Spelling(
        engine="models/qwen3_moe",
        rows=hf.DECODER | hf.ROUTER,
        forms=hf.EXPERT_FORMS,
    ),
    gguf=Spelling(
        name="qwen3moe",
        engine="src/models/qwen3moe.cpp",
        rows=gguf.DECODER | gguf.EXPERTS,
        keys=gguf.EXPERT_SIZES,
        assumes={"norm_topk_prob": True},
    ),
    mlx=Spelling(
        engine="models/qwen3_moe.py",
        rows=hf.DECODER | mlx.EXPERTS | hf.ROUTER,
        types={"router": mlx.EIGHT_BITS},
        assumes={"attention_bias": False, **mlx.NO_WINDOW},
    ),
    megatron=Spelling(
        engine="core/models/gpt/gpt_model.py",
        rows=megatron.DECODER | megatron.EXPERTS,
    ),
    torchtitan=Spelling(
        engine="models/qwen3",
        rows=torchtitan.DECODER | torchtitan.EXPERTS,
        older=(*torchtitan.OLDER_ATTENTION, *torchtitan.OLDER_OTHERS),
    ),
    mlc=Spelling(
        name="qwen3_moe",
        engine="model/qwen3_moe/qwen3_moe_model.py",
        rows=mlc.DECODER | mlc.EXPERTS | {"model.layers.{layer}.self_attn.c_attn": join("q k v")},
        keys={
            **mlc.fields("head_dim num_key_value_heads rms_norm_eps rope_theta hidden_act"),
            **mlc.QWEN_EXPERTS,
            "attention_bias": mlc.ATTENTION_BIAS,
            mlc.PREFILL_CHUNK: written(2048),
        },
        head="stored",
    ),
)

FAMILIES = [QWEN3_MOE]
