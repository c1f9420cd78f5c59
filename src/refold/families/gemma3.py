"""Gemma 3 and EmbeddingGemma: Gemma 2 with norms on q and k, and a base for the sliding layers."""

import math
from typing import Any

from refold.families.gemma import gemma_decoder
from refold.families.gemma2 import derive_facts, query_scalar
from refold.spellings import (
    Config,
    ConfigKey,
    Facts,
    Family,
    Spelling,
    computed,
    float_key,
    gguf,
    hf,
    join,
    layer_keys,
    megatron,
    mlc,
    mlx,
    parts,
    with_local_scaling,
    within,
    written,
    wrong_if,
    zero_is,
)

_TVM_WINDOW = 1024  # whatever the config says, and only among cached tokens: paged_kv_cache.cc


def _decode_query_scalar(scale: Any, _: Facts) -> Config:
    scalar = scale**-2
    return {
        "query_pre_attn_scalar": round(scalar) if math.isclose(scalar, round(scalar)) else scalar
    }


def _in_mlc(name: str) -> Spelling:
    """Return MLC's spelling, under one of its two names."""
    fields = {
        **mlc.fields("head_dim num_key_value_heads rms_norm_eps query_pre_attn_scalar"),
        **mlc.BASE,
        "rope_scaling": zero_is(None, ConfigKey("rope_scaling")),
        "sliding_window_size": "sliding_window",
        "attention_bias": written(False),
        "hidden_activation": written("gelu_pytorch_tanh"),
    }
    return Spelling(
        name=name,
        engine="model/gemma3/gemma3_model.py",
        rows={
            "language_model.model.embed_tokens": "embed",
            "language_model.model.layers.{layer}.input_layernorm": "attn_norm",
            "language_model.model.layers.{layer}.self_attn.q_proj": "q",
            "language_model.model.layers.{layer}.self_attn.k_proj": "k",
            "language_model.model.layers.{layer}.self_attn.v_proj": "v",
            "language_model.model.layers.{layer}.self_attn.q_norm": "q_norm",
            "language_model.model.layers.{layer}.self_attn.k_norm": "k_norm",
            "language_model.model.layers.{layer}.self_attn.o_proj": "o",
            "language_model.model.layers.{layer}.post_attention_layernorm": "attn_out_norm",
            "language_model.model.layers.{layer}.pre_feedforward_layernorm": "mlp_norm",
            "language_model.model.layers.{layer}.mlp.gate_up_proj": join("gate up"),
            "language_model.model.layers.{layer}.mlp.down_proj": "down",
            "language_model.model.layers.{layer}.post_feedforward_layernorm": "mlp_out_norm",
            "language_model.model.norm": "final_norm",
        },
        keys={
            **mlc.in_text_config(fields),
            "sliding_window_size": written(lambda facts: facts["sliding_window"]),
        },
        assumes={
            **mlc.HEADS_DIVIDE_HIDDEN,
            "rope_scaling": None,
            "sliding_window": within(
                lambda f: (
                    None
                    if f["sliding_window"] < f.get("max_position_embeddings", math.inf)
                    else _TVM_WINDOW
                ),
                lambda f: min(f["sliding_window"], _TVM_WINDOW),
            ),
            "rope_local_base_freq": wrong_if(
                lambda f: f["rope_theta"] != 10000,
                "reads a prompt with rope_theta in the sliding layers too, and goes on with 10,000",
            ),
        },
        head="tied",
    )


GEMMA3 = Family(
    name="gemma3_text",
    architecture="Gemma3ForCausalLM",
    releases=("Gemma 3", "EmbeddingGemma"),
    tower=gemma_decoder(
        parts.ATTN_NORM,
        parts.attention(qk_norm="shared"),
        parts.ATTN_OUT_NORM,
        parts.MLP_NORM,
        parts.mlp(),
        parts.MLP_OUT_NORM,
    ),
    defaults={
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "hidden_act": "gelu_pytorch_tanh",
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-06,
        "rope_theta": 1000000.0,
        "rope_scaling": None,
        "tie_word_embeddings": True,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "layer_types": None,
        "final_logit_softcapping": None,
        "attn_logit_softcapping": None,
        "rope_local_base_freq": 10000.0,
        "sliding_window_pattern": 6,
        "use_bidirectional_attention": False,
        "rope_local_scaling": None,
    },
    biases={"q k v o": "attention_bias"},
    derive=derive_facts,
    layer_keys={"sliding_window_pattern": layer_keys.period_unless("layer_types")},
    hf=Spelling(
        engine="models/gemma3",
        rows=hf.DECODER | hf.OUTPUT_NORMS,
        respell=with_local_scaling,
    ),
    gguf=(
        Spelling(
            name="gemma3",
            engine="src/models/gemma3.cpp",
            when=lambda f: not f["use_bidirectional_attention"],
            rows=gguf.DECODER,
            keys={
                # The older names are Ollama's.
                "rope.freq_base": float_key(
                    "rope_theta", 10000.0, older=("rope.global.freq_base",)
                ),
                **gguf.windows(6),
                "rope.freq_base_swa": float_key(
                    "rope_local_base_freq", 10000.0, older=("rope.local.freq_base",)
                ),
                "final_logit_softcapping": zero_is(None, float_key("final_logit_softcapping")),
            },
            assumes={
                "query_pre_attn_scalar": query_scalar("q_norm", even_at=62),
                **gguf.ONE_ROPE_GAIN,
            },
        ),
        Spelling(
            name="gemma-embedding",
            engine="src/models/gemma-embedding.cpp",
            rows=gguf.DECODER,
            keys={
                "rope.freq_base": float_key(
                    "rope_theta", 10000.0, older=("rope.global.freq_base",)
                ),
                **gguf.windows(6),
                "rope.freq_base_swa": float_key(
                    "rope_local_base_freq", 10000.0, older=("rope.local.freq_base",)
                ),
                "final_logit_softcapping": zero_is(None, float_key("final_logit_softcapping")),
                "attention.causal": computed(False, bool),
                **gguf.DENSE_MODULES,
            },
            assumes={
                "use_bidirectional_attention": True,
                **gguf.A_SLIDING_LAYER,
                "query_pre_attn_scalar": query_scalar("q_norm"),
            },
            head="none",
        ),
    ),
    mlx=Spelling(
        engine="models/gemma3_text.py",
        rows=hf.DECODER | hf.OUTPUT_NORMS,
        keys={"sliding_window_pattern": written(mlx.count_period)},
        assumes={
            "attention_bias": False,
            "attn_logit_softcapping": None,
            "final_logit_softcapping": None,
            "rope_local_scaling": None,
            "use_bidirectional_attention": False,
            **mlx.periodic_layers(),
            **mlx.BOTH_KINDS_OF_LAYER,
        },
        rope_scalings=mlx.ANY_SCALING,
    ),
    megatron=Spelling(
        engine="Megatron-Bridge, models/gemma/gemma3_provider.py",
        rows=megatron.DECODER
        | {
            "decoder.layers.{layer}.self_attention.linear_proj.post_layernorm": "attn_out_norm",
            "decoder.layers.{layer}.mlp.linear_fc2.post_layernorm": "mlp_out_norm",
        },
        keys={
            **megatron.TWO_BASES,
            **megatron.LAYER_CYCLE,
            **megatron.activation("fast_gelu", "gelu_pytorch_tanh"),
            "rope_scaling_factor": ConfigKey(
                "rope_scaling",
                encode=lambda facts: (facts["rope_scaling"] or {}).get("factor", 1.0),
                decode=lambda x, _: megatron.scaled("linear", factor=x) if x != 1 else {},
            ),
            "softmax_scale": ConfigKey(
                "query_pre_attn_scalar",
                encode=lambda facts: 1 / math.sqrt(facts["query_pre_attn_scalar"]),
                decode=_decode_query_scalar,
            ),
        },
        assumes={
            "embedding_scale": "sqrt(hidden_size)",
            "use_bidirectional_attention": False,
            "hidden_activation": "gelu_pytorch_tanh",
        },
    ),
    mlc=(_in_mlc("gemma3_text"), _in_mlc("gemma3")),
)

FAMILIES = [GEMMA3]
