"""Tencent's Hy4: GLM-5's sparse latent attention with a gate and sinks, in several streams."""

from refold.families.glm_moe_dsa import KINDS_KEY
from refold.spellings import (
    Config,
    Family,
    Spelling,
    float_key,
    gguf,
    hf,
    latent,
    parts,
    sinkhorn,
    written,
    wrong_if,
)

_ATTENTION = (
    parts.latent_attention(),
    parts.LATENT_GATE,
    parts.LATENT_SINKS,
    parts.When(parts.of_kind("full", "indexer_types"), parts.indexer(interleaved=True)),
)


def _derive_facts(facts: Config) -> Config:
    layers = range(facts["num_hidden_layers"])
    kinds = ["full" if layer == 0 or layer % 4 == 1 else "shared" for layer in layers]
    return {"indexer_types": facts["indexer_types"] or kinds, **parts.mlp_kinds(facts, 1)}


_HF_ROWS = (
    hf.DECODER
    | hf.ROUTER
    | hf.SHARED_EXPERTS
    | latent.HF_ROWS
    | latent.HF_INDEXER
    | {
        "model.layers.{layer}.self_attn.linear_gate": "q_gate",
        "model.layers.{layer}.self_attn.learnable_sink_param{|}": "sinks",
        "model.layers.{layer}.hc_attn_layer.hc_pre.hc_fn{|}": "hc_attn_mix",
        "model.layers.{layer}.hc_attn_layer.hc_pre.hc_base{|}": "hc_attn_base",
        "model.layers.{layer}.hc_attn_layer.hc_pre.hc_scale{|}": "hc_attn_scale",
        "model.layers.{layer}.hc_mlp_layer.hc_pre.hc_fn{|}": "hc_mlp_mix",
        "model.layers.{layer}.hc_mlp_layer.hc_pre.hc_base{|}": "hc_mlp_base",
        "model.layers.{layer}.hc_mlp_layer.hc_pre.hc_scale{|}": "hc_mlp_scale",
        "model.hc_head.hc_head_fn{|}": "hc_last_mix",
        "model.hc_head.hc_head_base{|}": "hc_last_base",
        "model.hc_head.hc_head_scale{|}": "hc_last_scale",
    }
)

HY_V4 = Family(
    name="hy_v4",
    architecture="HYV4ForCausalLM",
    releases=("Hy4",),
    tower=parts.decoder(
        (parts.independent_connection("hc_attn"), parts.ATTN_NORM, _ATTENTION),
        (parts.independent_connection("hc_mlp"), parts.MLP_NORM),
        parts.dense_where_listed(parts.SIGMOID_MIXTURE),
        head=(parts.LAST_CONNECTION, parts.FINAL_NORM, parts.HEAD),
    ),
    defaults={
        "vocab_size": 120832,
        "hidden_size": 2816,
        "intermediate_size": 6912,
        "num_hidden_layers": 34,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-05,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 192,
        "qk_rope_head_dim": 64,
        "v_head_dim": 256,
        "index_topk": 2048,
        "index_head_dim": 128,
        "index_n_heads": 16,
        "indexer_types": None,
        "mlp_layer_types": None,
        "moe_intermediate_size": 768,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
        "n_shared_experts": 1,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 2.827,
        "norm_topk_prob": True,
        "swiglu_limit": 10.0,
        "hc_mult": 4,
        "hc_magnitude": 2.0,
        "hc_eps": 1e-06,
    },
    biases={"q_down kv_down k_rope o": "attention_bias", "index_k_norm": True},
    renamed={"n_routed_experts": "num_local_experts"},
    derive=_derive_facts,
    hf=Spelling(
        engine="models/hy_v4",
        rows=_HF_ROWS,
        forms={"fused": hf.FUSED_EXPERTS},
        older=(
            {  # transformers saves these, as it undoes its own renaming in the wrong places
                "model.layers.{layer}.mlp.linear_gate": "gate",
                "model.layers.{layer}.mlp.shared_experts.linear_gate": "shared_gate",
                "model.layers.{layer}.hc_pre.hc_attn_layer.hc_fn{|}": "hc_attn_mix",
                "model.layers.{layer}.hc_pre.hc_attn_layer.hc_base{|}": "hc_attn_base",
                "model.layers.{layer}.hc_pre.hc_attn_layer.hc_scale{|}": "hc_attn_scale",
                "model.layers.{layer}.hc_pre.hc_mlp_layer.hc_fn{|}": "hc_mlp_mix",
                "model.layers.{layer}.hc_pre.hc_mlp_layer.hc_base{|}": "hc_mlp_base",
                "model.layers.{layer}.hc_pre.hc_mlp_layer.hc_scale{|}": "hc_mlp_scale",
                "model.hc_pre.hc_head.hc_head_fn{|}": "hc_last_mix",
                "model.hc_pre.hc_head.hc_head_base{|}": "hc_last_base",
                "model.hc_pre.hc_head.hc_head_scale{|}": "hc_last_scale",
            },
            {
                "model.layers.{layer}.self_attn.gate_proj": "q_gate",
                "model.layers.{layer}.self_attn.sinks{|}": "sinks",
                **sinkhorn.HF_IN_MEMORY,
                "model.hc_head.hc_fn{|}": "hc_last_mix",
                "model.hc_head.hc_base{|}": "hc_last_base",
                "model.hc_head.hc_scale{|}": "hc_last_scale",
            },
        ),
        keys={"layer_types": written(lambda f: ["indexed_attention"] * f["num_hidden_layers"])},
        state_dict="older",
    ),
    gguf=Spelling(
        engine="src/models/hy-v4.cpp",
        claims=lambda keys: bool(keys.get("attention.indexer.top_k")),
        rows=gguf.DECODER
        | gguf.EXPERTS
        | latent.GGUF_ROWS
        | latent.GGUF_INDEXER
        | {
            "blk.{layer}.attn_gate": "q_gate",
            **sinkhorn.GGUF_ROWS,
            "output_hc_fn": "hc_last_mix",
            "output_hc_base": "hc_last_base",
            "output_hc_scale": "hc_last_scale",
        },
        keys={
            **latent.GGUF_KEYS,
            **latent.GGUF_INDEXER_KEYS,
            **gguf.SIGMOID_ROUTING,
            **gguf.LISTED_DENSE,
            **sinkhorn.CONNECTION_KEYS,
            **sinkhorn.clamp_keys(lambda facts: facts["num_hidden_layers"]),
            "attention.indexer.types": KINDS_KEY,
            "hyper_connection.magnitude": float_key("hc_magnitude"),
            "swiglu_clamp_shexp": None,
            "tokenizer.ggml.pre": gguf.pre_tokenizer("hy_v4"),
        },
        assumes={
            **gguf.SOME_GROUPS,
            **gguf.A_SHARED_EXPERT,
            "rope_scaling": None,
            "index_head_dim": wrong_if(
                lambda facts: facts["index_head_dim"] <= facts["qk_rope_head_dim"],
                "needs indexer heads of which only a part rotates",
            ),
            **gguf.SMALL_EPS,
        },
        head="stored",
    ),
)

FAMILIES = [HY_V4]
