"""MiniMax-M3's language model: a mixture whose attention picks blocks of tokens by an indexer."""

from refold.families import minimax_vision
from refold.spellings import (
    OUTSIDE,
    Config,
    ConfigKey,
    Facts,
    Family,
    Multimodal,
    Spelling,
    gguf,
    hf,
    int_key,
    join,
    latent,
    lookup,
    mlx,
    parts,
    stack,
    written,
    wrong_if,
)

_INDEXER = parts.Part(
    parts.roles(
        parts.Trait.FLOAT32, index_q="index_head index_dim | hidden", index_k="index_dim | hidden"
    )
    | parts.roles(parts.Trait.NORM, index_q_norm="index_dim", index_k_norm="index_dim"),
    {"hidden": "hidden_size", "index_head": "index_n_heads", "index_dim": "index_head_dim"},
    ("index_block_size", "index_topk_blocks", "index_local_blocks"),
)


def _derive_facts(facts: Config) -> Config:
    """Read the release's flags for layers. The class has one activation, whatever is stated."""
    layers = facts["num_hidden_layers"]
    indexed = lookup(facts, "sparse_attention_config.sparse_attention_freq") or [0] * layers
    sparse = facts.get("moe_layer_freq") or [1] * layers
    return {
        "layer_types": facts["layer_types"]
        or ["indexed_attention" if flag else parts.FULL for flag in indexed],
        "mlp_layer_types": facts["mlp_layer_types"]
        or ["sparse" if flag else "dense" for flag in sparse],
        "hidden_act": "silu",
    }


def _decode_layer_types(flags: list[bool] | None, facts: Facts) -> Config:
    flags = flags or [kind == "sparse" for kind in facts["mlp_layer_types"]]
    return {"layer_types": ["indexed_attention" if flag else parts.FULL for flag in flags]}


MINIMAX_M3 = Family(
    name="minimax_m3_vl_text",
    architecture="MiniMaxM3VLForCausalLM",
    releases=("MiniMax-M3",),
    tower=parts.decoder(
        (
            parts.ATTN_NORM,
            parts.attention(qk_norm="shared"),
            parts.When(parts.of_kind("indexed_attention"), _INDEXER),
            parts.MLP_NORM,
        ),
        parts.When(
            parts.of_kind("sparse", "mlp_layer_types"),
            (parts.SIGMOID_EXPERTS, parts.shared_expert("shared_intermediate_size")),
            parts.mlp("dense_intermediate_size"),
        ),
        norms=parts.rms_norms(offset=1.0),
    ),
    defaults={
        "vocab_size": 200064,
        "hidden_size": 6144,
        "intermediate_size": 3072,
        "num_hidden_layers": 60,
        "num_attention_heads": 64,
        "hidden_act": "silu",
        "max_position_embeddings": 524288,
        "rms_norm_eps": 1e-06,
        "rope_theta": 5000000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "dense_intermediate_size": 12288,
        "shared_intermediate_size": 3072,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "routed_scaling_factor": 2.0,
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
        "index_n_heads": 4,
        "index_head_dim": 128,
        "index_block_size": 128,
        "index_topk_blocks": 16,
        "index_local_blocks": 1,
        "partial_rotary_factor": 1.0,
        "layer_types": None,
        "mlp_layer_types": None,
    },
    aliases={
        "sparse_attention_config.sparse_num_index_heads": "index_n_heads",
        "sparse_attention_config.sparse_index_dim": "index_head_dim",
        "sparse_attention_config.sparse_block_size": "index_block_size",
        "sparse_attention_config.sparse_topk_blocks": "index_topk_blocks",
        "sparse_attention_config.sparse_local_block": "index_local_blocks",
    },
    derive=_derive_facts,
    hf=Spelling(
        engine="models/minimax_m3_vl",
        rows=hf.DECODER,
        forms={
            "split": {
                "model.layers.{layer}.mlp.gate_proj": "gate",
                "model.layers.{layer}.mlp.up_proj": "up",
                "model.layers.{layer}.block_sparse_moe.experts.{expert}.w1": "expert_gate",
                "model.layers.{layer}.block_sparse_moe.experts.{expert}.w3": "expert_up",
                "model.layers.{layer}.block_sparse_moe.experts.{expert}.w2": "expert_down",
                "model.layers.{layer}.block_sparse_moe.gate": "router",
                "model.layers.{layer}.block_sparse_moe.e_score_correction_bias{|}": "selection_bias",
                "model.layers.{layer}.block_sparse_moe.shared_experts.gate_proj": "shared_gate",
                "model.layers.{layer}.block_sparse_moe.shared_experts.up_proj": "shared_up",
                "model.layers.{layer}.block_sparse_moe.shared_experts.down_proj": "shared_down",
                "model.layers.{layer}.self_attn.index_q_proj": "index_q",
                "model.layers.{layer}.self_attn.index_k_proj": "index_k",
                "model.layers.{layer}.self_attn.index_q_norm": "index_q_norm",
                "model.layers.{layer}.self_attn.index_k_norm": "index_k_norm",
            },
            "fused": hf.ROUTER
            | hf.FUSED_EXPERTS
            | hf.SHARED_EXPERTS
            | latent.HF_INDEXER
            | {
                "model.layers.{layer}.mlp.gate_up_proj": join("gate up"),
                "model.layers.{layer}.mlp.shared_experts.gate_up_proj": join(
                    "shared_gate shared_up"
                ),
                "model.layers.{layer}.self_attn.indexer.q_proj": "index_q",
                "model.layers.{layer}.self_attn.indexer.k_proj": "index_k",
                "model.layers.{layer}.self_attn.indexer.q_norm": "index_q_norm",
            },
        },
        assumes={
            "experts": wrong_if(
                lambda facts: facts[hf.EXPERT_FORM] == "split" and not facts[hf.WRAPPED],
                "renames split experts only inside the multimodal model, and would give these "
                "random weights without failing",
            ),
        },
    ),
    gguf=Spelling(
        name="minimax-m3",
        engine="src/models/minimax-m3.cpp",
        rows=gguf.DECODER
        | gguf.EXPERTS
        | latent.GGUF_INDEXER
        | {
            "blk.{layer}.indexer.q_proj": "index_q",
            "blk.{layer}.indexer.k_proj": "index_k",
            "blk.{layer}.indexer.q_norm": "index_q_norm",
        },
        keys={
            **gguf.PLAIN_SIGMOID_ROUTING,
            "expert_feed_forward_length": int_key("intermediate_size", required=True),
            **gguf.LISTED_DENSE,
            **latent.GGUF_INDEXER_KEYS,
            "attention.indexer.top_k": int_key("index_topk_blocks", required=True),
            "feed_forward_length": int_key("dense_intermediate_size", required=True),
            "expert_shared_count": ConfigKey(
                "shared_intermediate_size",
                int,
                required=True,
                encode=lambda f: f["shared_intermediate_size"] // f["intermediate_size"] or 1,
                decode=lambda count, f: {
                    "shared_intermediate_size": count * f["intermediate_size"]
                },
            ),
            "attention.indexer.block_size": int_key("index_block_size", required=True),
            "attention.indexer.local_blocks": int_key("index_local_blocks"),
            "attention.indexer.types": ConfigKey(
                "layer_types",
                list,
                None,
                encode=lambda facts: [kind == "indexed_attention" for kind in facts["layer_types"]],
                decode=_decode_layer_types,
            ),
        },
        assumes={
            **gguf.ONLY_CAUSAL,
            "index_head_dim": wrong_if(
                lambda f: f["head_dim"] * f["partial_rotary_factor"] >= f["index_head_dim"] + 1,
                "needs indexer heads as large as what rotates",
            ),
            "layer_types": wrong_if(
                lambda f: "indexed_attention" not in f["layer_types"],
                "needs a layer with an indexer",
            ),
        },
        head="stored",
    ),
    mlx=Spelling(
        name="minimax_m3_vl",
        engine="models/minimax_m3_vl.py",
        rows=hf.DECODER
        | {
            "model.layers.{layer}.block_sparse_moe.gate": "router",
            "model.layers.{layer}.block_sparse_moe.e_score_correction_bias{|}": "selection_bias",
            "model.layers.{layer}.block_sparse_moe.shared_experts.gate_proj": "shared_gate",
            "model.layers.{layer}.block_sparse_moe.shared_experts.up_proj": "shared_up",
            "model.layers.{layer}.block_sparse_moe.shared_experts.down_proj": "shared_down",
            "model.layers.{layer}.self_attn.index_q_proj": "index_q",
            "model.layers.{layer}.self_attn.index_k_proj": "index_k",
            "model.layers.{layer}.self_attn.index_q_norm": "index_q_norm",
            "model.layers.{layer}.self_attn.index_k_norm": "index_k_norm",
            "model.layers.{layer}.block_sparse_moe.switch_mlp.gate_proj": stack("expert_gate"),
            "model.layers.{layer}.block_sparse_moe.switch_mlp.up_proj": stack("expert_up"),
            "model.layers.{layer}.block_sparse_moe.switch_mlp.down_proj": stack("expert_down"),
        },
        prefixes=OUTSIDE,
        types={"router": mlx.EIGHT_BITS},
        keys={
            "rope_parameters": written(mlx.rope_parameters),
            "rotary_dim": written(
                lambda facts: int(facts["head_dim"] * facts["partial_rotary_factor"])
            ),
            "use_qk_norm": written(True),
            "use_gemma_norm": written(True),
        },
        rope_scalings=mlx.ANY_SCALING,
    ),
)

FAMILIES = [MINIMAX_M3]

WRAPPERS = [
    Multimodal(
        name="minimax_m3_vl",
        architecture="MiniMaxM3SparseForConditionalGeneration",
        releases=("MiniMax-M3",),
        text="minimax_m3_vl_text",
        prefixes=OUTSIDE,
        towers=(minimax_vision.TOWER,),
        loaded_as=(
            ("model.vision_tower.layers.", "vision_tower.vision_model.encoder.layers."),
            ("model.multi_modal_projector.merge_", "patch_merge_mlp."),
        ),
        tokens={"image_token_index": "]<]image[>[", "video_token_index": "]<]video[>["},
    ),
]
