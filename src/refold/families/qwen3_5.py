"""Qwen3.5: gated delta nets, whose value heads llama.cpp holds in another order."""

from refold.spellings import (
    OUTSIDE,
    Assumption,
    Config,
    Family,
    Spelling,
    delta_net,
    gguf,
    hf,
    join,
    layer_keys,
    megatron,
    mlc,
    mlx,
    parts,
    shaped,
    with_sections,
    without,
    written,
)


def derive_facts(facts: Config) -> Config:
    return delta_net.list_layer_types(facts) | with_sections(facts, 11, 11, 10)


def _in_mlc(name: str) -> Spelling:
    """Return MLC's spelling, under one of its two names."""
    return Spelling(
        name=name,
        engine="model/qwen35/qwen35_model.py",
        rows=mlc.DECODER
        | without(delta_net.HF_ROWS, "next_embed_norm next_hidden_norm next_join next_final_norm")
        | {
            "model.layers.{layer}.self_attn.c_attn": join("q q_gate", per="head", then="k v"),
            "model.layers.{layer}.linear_attn.conv1d_weight{|}": shaped(
                join("conv_q conv_k conv_v"), "... | 1 | kernel"
            ),
        },
        types={"a_log": mlc.FLOAT32, "dt_bias": mlc.FLOAT32},
        keys={
            **mlc.fields(
                "head_dim num_key_value_heads rms_norm_eps rope_theta partial_rotary_factor "
                "tie_word_embeddings linear_key_head_dim linear_value_head_dim "
                "linear_num_key_heads linear_num_value_heads linear_conv_kernel_dim"
            ),
            "full_attention_interval": delta_net.GGUF_KEYS["full_attention_interval"],
            "attention_bias": mlc.ATTENTION_BIAS,
            "hidden_act": written("silu"),
            "dtype": written("float32"),
            mlc.PREFILL_CHUNK: written(2048),
        },
        assumes={"mtp_num_hidden_layers": 0, "mrope_section": Assumption(harmless=True)},
    )


QWEN3_5 = Family(
    name="qwen3_5_text",
    architecture="Qwen3_5ForCausalLM",
    releases=("Qwen3.5", "Qwen3.6"),
    tower=delta_net.tower(parts.mlp()),
    defaults={
        "vocab_size": 248320,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "hidden_act": "silu",
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-06,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "layer_types": None,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_value_head_dim": 128,
        "linear_num_value_heads": 32,
        "mtp_num_hidden_layers": 1,
    },
    biases={"q q_gate k v o": "attention_bias"},
    derive=derive_facts,
    layer_keys={"full_attention_interval": layer_keys.period_unless("layer_types")},
    hf=Spelling(
        engine="models/qwen3_5",
        rows=hf.DECODER
        | delta_net.HF_ROWS
        | {
            "model.layers.{layer}.embed_tokens": "next_embed",
            "model.layers.{layer}.shared_head.head": "next_head",
        },
        mtp_prefix="mtp.layers.{mtp}.",
    ),
    gguf=Spelling(
        name="qwen35",
        engine="src/models/qwen35.cpp",
        rows=gguf.DECODER | delta_net.GGUF_ROWS | gguf.MTP,
        older=(delta_net.GGUF_JOINED,),
        mtp_stops="Ollama 0.24",
        keys={
            **delta_net.GGUF_KEYS,
            "rope.dimension_sections": gguf.rope_sections(interleaved=True),
        },
        assumes=delta_net.GGUF_ASSUMES,
    ),
    mlx=Spelling(
        name="qwen3_5",
        engine="models/qwen3_5.py",
        rows=hf.DECODER | delta_net.HF_ROWS | mlx.SHIFTED_NORMS | delta_net.MLX_ROWS,
        prefixes=OUTSIDE,
        keys={
            "full_attention_interval": written(mlx.count_period),
            "rope_parameters": written(mlx.rope_parameters),
        },
        assumes=mlx.periodic_layers(parts.LINEAR),
        rope_scalings=mlx.ANY_SCALING,
    ),
    megatron=Spelling(
        engine="core/models/gpt/gpt_model.py",
        rows=megatron.DECODER | delta_net.MEGATRON_ROWS | megatron.MTP,
        forms={
            "slime": {
                "decoder.layers.{layer}.self_attention.linear_attn.in_proj_qkv": join(
                    "lin_q lin_k lin_v"
                ),
                "decoder.layers.{layer}.self_attention.linear_attn.in_proj_z": "lin_gate",
                "decoder.layers.{layer}.self_attention.linear_attn.in_proj_b": "lin_beta",
                "decoder.layers.{layer}.self_attention.linear_attn.in_proj_a": "lin_alpha",
                "decoder.layers.{layer}.self_attention.linear_attn.conv1d": shaped(
                    join("conv_q conv_k conv_v"), "... | 1 | kernel"
                ),
                "decoder.layers.{layer}.self_attention.linear_attn.dt_bias{|}": "dt_bias",
                "decoder.layers.{layer}.self_attention.linear_attn.A_log{|}": "a_log",
                "decoder.layers.{layer}.self_attention.linear_attn.norm": "lin_norm",
                "decoder.layers.{layer}.self_attention.linear_attn.out_proj": "lin_o",
            }
        },
    ),
    mlc=(_in_mlc("qwen3_5_text"), _in_mlc("qwen3_5")),
)

FAMILIES = [QWEN3_5]
