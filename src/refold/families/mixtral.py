"""Mixtral: Mistral with experts in place of the MLP."""

from refold.spellings import Family, Spelling, gguf, hf, join, megatron, mlc, mlx, parts, stack

MIXTRAL = Family(
    name="mixtral",
    architecture="MixtralForCausalLM",
    releases=("Mixtral",),
    tower=parts.decoder(
        parts.ATTN_NORM, parts.attention(), parts.MLP_NORM, parts.experts(norm_topk_prob=True)
    ),
    defaults={
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-05,
        "rope_theta": 1000000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "num_key_value_heads": 8,
        "sliding_window": None,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    renamed={
        "max_position_embeddings": "max_position_embeddings",
        "max_sequence_length": "max_position_embeddings",
    },
    hf=Spelling(
        engine="models/mixtral",
        rows=hf.DECODER,
        forms={
            "split": {
                "model.layers.{layer}.block_sparse_moe.gate": "router",
                "model.layers.{layer}.block_sparse_moe.experts.{expert}.w1": "expert_gate",
                "model.layers.{layer}.block_sparse_moe.experts.{expert}.w3": "expert_up",
                "model.layers.{layer}.block_sparse_moe.experts.{expert}.w2": "expert_down",
            },
            "fused": hf.FUSED_EXPERTS | hf.ROUTER,
        },
    ),
    gguf=Spelling(
        name="llama",
        engine="src/models/llama.cpp",
        rows=gguf.DECODER | gguf.EXPERTS | gguf.INTERLEAVED_QK,
        older=(
            {
                "blk.{layer}.ffn_gate.{expert}": "expert_gate",
                "blk.{layer}.ffn_up.{expert}": "expert_up",
                "blk.{layer}.ffn_down.{expert}": "expert_down",
            },
        ),
        keys=gguf.EXPERT_COUNTS,
        rope_scalings=("llama3", "longrope"),
    ),
    mlx=Spelling(
        engine="models/mixtral.py",
        rows=hf.DECODER
        | {
            "model.layers.{layer}.block_sparse_moe.gate": "router",
            "model.layers.{layer}.block_sparse_moe.switch_mlp.gate_proj": stack("expert_gate"),
            "model.layers.{layer}.block_sparse_moe.switch_mlp.up_proj": stack("expert_up"),
            "model.layers.{layer}.block_sparse_moe.switch_mlp.down_proj": stack("expert_down"),
        },
        assumes={**mlx.EVEN_HEADS, **mlx.NO_WINDOW},
    ),
    megatron=Spelling(
        engine="core/models/gpt/gpt_model.py",
        rows=megatron.DECODER | megatron.EXPERTS,
    ),
    mlc=Spelling(
        name="mixtral",
        engine="model/mixtral/mixtral_model.py",
        rows=mlc.DECODER
        | {
            "model.layers.{layer}.moe.gate": "router",
            "model.layers.{layer}.moe.e1_e3": stack(join("expert_gate expert_up")),
            "model.layers.{layer}.moe.e2": stack("expert_down"),
        },
        keys={
            **mlc.fields(
                "head_dim num_key_value_heads rms_norm_eps tie_word_embeddings "
                "num_local_experts num_experts_per_tok"
            ),
            **mlc.BASE,
            **mlc.one_scaling("llama3", "rope_type"),
        },
        assumes=mlc.HEADS_DIVIDE_HIDDEN,
    ),
)

FAMILIES = [MIXTRAL]
