"""GPT-OSS: attention sinks, a bias on every projection, and experts released in MXFP4."""

from refold.spellings import (
    Family,
    Spelling,
    gguf,
    harmless,
    hf,
    int_key,
    join,
    megatron,
    mlx,
    parts,
    stack,
    transposed,
    wrong_if,
)

_HF_ROWS = hf.DECODER | {
    "model.layers.{layer}.self_attn.sinks{|}": "sinks",
    "model.layers.{layer}.mlp.router": "router",
}

GPT_OSS = Family(
    name="gpt_oss",
    architecture="GptOssForCausalLM",
    releases=("GPT-OSS",),
    tower=parts.decoder(
        parts.ATTN_NORM,
        parts.attention(sinks=True),
        parts.MLP_NORM,
        parts.experts(norm_topk_prob=True),
    ),
    defaults={
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "hidden_act": "silu",
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-05,
        "rope_theta": 150000.0,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 32.0,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
        "tie_word_embeddings": False,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "sliding_window": 128,
        "layer_types": None,
        "attention_bias": True,
        "swiglu_limit": 7.0,
        "swiglu_alpha": 1.702,
    },
    biases={"q k v o": "attention_bias", "router expert_gate expert_up expert_down": True},
    derive=lambda facts: {"layer_types": parts.full_every(2, facts)},
    hf=Spelling(
        engine="models/gpt_oss",
        rows=_HF_ROWS,
        forms={
            "fused": {
                "model.layers.{layer}.mlp.experts.gate_up_proj{|_bias}": stack(
                    transposed(join("expert_gate expert_up", per="expert_ff"))
                ),
                "model.layers.{layer}.mlp.experts.down_proj{|_bias}": stack(
                    transposed("expert_down")
                ),
            },
            "mxfp4": {
                "model.layers.{layer}.mlp.experts.gate_up_proj_{blocks|bias}": stack(
                    join("expert_gate expert_up", per="expert_ff")
                ),
                "model.layers.{layer}.mlp.experts.down_proj_{blocks|bias}": stack("expert_down"),
            },
            "split": hf.SPLIT_EXPERTS,
        },
        # Unsloth trains each expert as two linear modules, with gate and up still interleaved.
        older=(
            {
                "model.layers.{layer}.mlp.experts.gate_up_projs.{expert}": join(
                    "expert_gate expert_up", per="expert_ff"
                ),
                "model.layers.{layer}.mlp.experts.down_projs.{expert}": "expert_down",
            },
            {
                "model.layers.{layer}.mlp.experts.gate_up_projs.{expert}": join(
                    "expert_gate expert_up", per="expert_ff"
                ),
                "model.layers.{layer}.mlp.experts.down_projs.{expert}": "expert_down",
                "model.layers.{layer}.mlp.router.linear": "router",
            },
        ),
        assumes={
            "experts": wrong_if(
                lambda facts: facts[hf.EXPERT_FORM] == "split",
                "gives split experts random weights without failing, and vLLM cannot run them",
            )
        },
    ),
    gguf=Spelling(
        name="gpt-oss",
        engine="src/models/openai-moe.cpp",
        rows=gguf.DECODER | gguf.EXPERTS | gguf.MLP_NORM_AFTER_ATTENTION,
        keys={
            **gguf.windows(2, 128),
            **gguf.EXPERT_SIZES,
            "expert_feed_forward_length": int_key("intermediate_size", required=True),
        },
        assumes={
            "rope_scaling.truncate": harmless(True),
            "attention_bias": gguf.needs_biases("attention_bias"),
        },
        head="stored",
        biases="q k v o",
    ),
    mlx=Spelling(
        engine="models/gpt_oss.py",
        rows=_HF_ROWS
        | {
            "model.layers.{layer}.mlp.experts.gate_proj": stack("expert_gate"),
            "model.layers.{layer}.mlp.experts.up_proj": stack("expert_up"),
            "model.layers.{layer}.mlp.experts.down_proj": stack("expert_down"),
        },
        types={"router": mlx.EIGHT_BITS},
        assumes={
            "attention_bias": True,
            "swiglu_limit": 7.0,
            "swiglu_alpha": 1.702,
            **mlx.BOTH_KINDS_OF_LAYER,
            "rope_scaling.truncate": harmless(True),
        },
        head="stored",
        rope_scalings=("linear", "llama3", "yarn", "longrope"),
    ),
    megatron=Spelling(
        engine="core/models/gpt/gpt_model.py",
        rows=megatron.DECODER | megatron.EXPERTS,
    ),
    dialects=("gpt-oss",),
)

FAMILIES = [GPT_OSS]
