"""DeepSeek-V4: compressed attention, hyper-connections, and first layers that route by token."""

from refold.spellings import (
    INT32,
    Config,
    ConfigKey,
    Facts,
    Family,
    Spelling,
    coded,
    computed,
    float_key,
    gguf,
    hf,
    int_key,
    join,
    latent,
    mapped,
    megatron,
    parts,
    rope_type,
    sinkhorn,
    stack,
    written,
    wrong_if,
)

_BY_TOKEN = parts.Part(
    parts.roles(parts.Trait.INDICES, token_experts="vocab | choice"),
    {"vocab": "vocab_size", "choice": "num_experts_per_tok"},
)
_KINDS = {0: parts.SLIDING, 4: parts.SPARSE, 128: parts.HEAVY}


def _list_hash_layers(count: int, facts: Facts) -> Config:
    return {
        "mlp_layer_types": [
            "hash_moe" if i < count else "moe" for i in range(facts["num_hidden_layers"])
        ]
    }


def _count_hash_layers(facts: Facts) -> int:
    return [*facts["mlp_layer_types"], "moe"].index("moe")


_RATES = {parts.SPARSE: 4, parts.HEAVY: 128}


def _encode_ratios(facts: Facts) -> list[int]:
    return [_RATES.get(kind, 0) for kind in facts["layer_types"]]


def _derive_rope(facts: Config) -> Config:
    """Return the rotary facts. The scaling is that of the compressed layers.

    In a release, YaRN scales no attention.
    """
    rotated = facts.get("qk_rope_head_dim")
    flat = {
        "partial_rotary_factor": facts["partial_rotary_factor"]
        or (rotated / facts["head_dim"] if rotated else 0.125)
    }
    scaling = {"attention_factor": 1.0, **(facts["rope_scaling"] or {})}
    flat |= {key: facts[key] for key in ("rope_theta", "compress_rope_theta")}
    if sets := facts["rope_parameters"]:
        scaling = {"attention_factor": None, **sets["compress"]}
        flat |= {
            "rope_theta": sets["main"]["rope_theta"],
            "compress_rope_theta": scaling.pop("rope_theta"),
        }
        flat["partial_rotary_factor"] = scaling.pop(
            "partial_rotary_factor", flat["partial_rotary_factor"]
        )
    own = {k: v for k, v in scaling.items() if (k, v) != ("attention_factor", 1)}
    return flat | {"rope_scaling": None if rope_type(own) == "default" else own}


def _keep_unusual_rope(sets: Config | None) -> Config | None:
    """Return the two sets of rotary parameters, unless the flat facts say all that they do."""
    if not sets:
        return None
    fractions = {sets[name].get("partial_rotary_factor") for name in ("main", "compress")}
    return None if len(fractions) == 1 and rope_type(sets["main"]) == "default" else sets


def _derive_facts(facts: Config) -> Config:
    layers, ratios = facts["num_hidden_layers"], facts.get("compress_ratios") or ()
    usual = [parts.SPARSE if layer > 2 and layer % 2 else parts.HEAVY for layer in range(layers)]
    kinds = facts["layer_types"] or [_KINDS[ratio] for ratio in ratios] or usual
    mixtures = (
        facts["mlp_layer_types"]
        or _list_hash_layers(facts.get("num_hash_layers", 3), facts)["mlp_layer_types"]
    )
    older = {
        parts.SPARSE: facts.get("compress_rate_csa"),
        parts.HEAVY: facts.get("compress_rate_hca"),
    }
    rates = (facts["compress_rates"] or _RATES) | {
        kind: rate for kind, rate in older.items() if rate
    }
    lists = {"layer_types": kinds[:layers], "mlp_layer_types": mixtures[:layers]}
    rope = _derive_rope(facts) | {"rope_parameters": _keep_unusual_rope(facts["rope_parameters"])}
    return {**rope, **lists, "compress_rates": rates}


def _respell_config(config: Config, facts: Config) -> Config:
    """State the kinds of layers as the release does, since vLLM rejects transformers' lists."""
    hashed = _count_hash_layers(facts)
    if "hash_moe" in facts["mlp_layer_types"][hashed:]:
        return config
    others = {k: v for k, v in config.items() if k not in ("layer_types", "mlp_layer_types")}
    return others | {"compress_ratios": _encode_ratios(facts), "num_hash_layers": hashed}


def _decode_rotated(size: int, facts: Facts) -> Config:
    return {"partial_rotary_factor": size / facts["head_dim"], "qk_rope_head_dim": size}


def _decode_ratios(ratios: list[int], facts: Facts) -> Config:
    kinds = zip(ratios, megatron.layers(facts), strict=False)  # MTP layers come last
    return {"layer_types": [_KINDS[ratio] for ratio, _ in kinds]}


_PARTLY_RENAMED = {
    "model.embed_tokens": "embed",
    "model.norm": "final_norm",
    "model.hc_head.hc_fn{|}": "hc_last_mix",
    "model.hc_head.hc_base{|}": "hc_last_base",
    "model.hc_head.hc_scale{|}": "hc_last_scale",
    **sinkhorn.HF_ROWS,
    "model.layers.{layer}.attn_norm": "attn_norm",
    "model.layers.{layer}.ffn_norm": "mlp_norm",
    "model.layers.{layer}.attn.attn_sink{|}": "sinks",
    "model.layers.{layer}.attn.wq_a": "q_down",
    "model.layers.{layer}.attn.q_norm": "q_down_norm",
    "model.layers.{layer}.attn.wq_b": "q_up",
    "model.layers.{layer}.attn.wkv": "kv",
    "model.layers.{layer}.attn.wo_a": "o_down",
    "model.layers.{layer}.attn.wo_b": "o_up",
    "model.layers.{layer}.attn.indexer.wq_b": "index_q",
    "model.layers.{layer}.attn.indexer.weights_proj": "index_weights",
    "model.layers.{layer}.attn.compressor.wkv": "summary_kv",
    "model.layers.{layer}.attn.compressor.wgate": "summary_gate",
    "model.layers.{layer}.attn.compressor.ape{|}": "summary_positions",
    "model.layers.{layer}.attn.compressor.norm": "summary_norm",
    "model.layers.{layer}.attn.indexer.compressor.wkv": "index_summary_kv",
    "model.layers.{layer}.attn.indexer.compressor.wgate": "index_summary_gate",
    "model.layers.{layer}.attn.indexer.compressor.ape{|}": "index_summary_positions",
    "model.layers.{layer}.attn.indexer.compressor.norm": "index_summary_norm",
    "model.layers.{layer}.ffn.gate": "router",
    "model.layers.{layer}.ffn.gate.bias{|}": "selection_bias",
    "model.layers.{layer}.ffn.gate.tid2eid{|}": "token_experts",
    "model.layers.{layer}.ffn.shared_experts.w1": "shared_gate",
    "model.layers.{layer}.ffn.shared_experts.w3": "shared_up",
    "model.layers.{layer}.ffn.shared_experts.w2": "shared_down",
    "model.layers.{layer}.ffn.experts.{expert}.w1": "expert_gate",
    "model.layers.{layer}.ffn.experts.{expert}.w3": "expert_up",
    "model.layers.{layer}.ffn.experts.{expert}.w2": "expert_down",
}

DEEPSEEK_V4 = Family(
    name="deepseek_v4",
    architecture="DeepseekV4ForCausalLM",
    releases=("DeepSeek-V4",),
    tower=parts.decoder(
        tuple(
            parts.sinkhorn_connection(name, parts.Trait.SENSITIVE) for name in ("hc_attn", "hc_mlp")
        ),
        (parts.ATTN_NORM, parts.SHARED_KEY_ATTENTION, parts.ROTARY),
        parts.When(
            parts.of_kind(parts.SPARSE),
            (parts.compressor("summary", parts.SPARSE, "head_dim"), parts.SUMMARY_INDEXER),
        ),
        parts.When(
            parts.of_kind(parts.HEAVY), parts.compressor("summary", parts.HEAVY, "head_dim")
        ),
        parts.MLP_NORM,
        parts.When(
            parts.of_kind("hash_moe", "mlp_layer_types"),
            (parts.experts(), _BY_TOKEN),
            parts.experts(selection_bias=True),
        ),
        parts.shared_expert("moe_intermediate_size"),
        head=(parts.LAST_CONNECTION, parts.FINAL_NORM, parts.HEAD),
    ),
    defaults={
        "vocab_size": 129280,
        "hidden_size": 4096,
        "num_hidden_layers": 43,
        "num_attention_heads": 64,
        "hidden_act": "silu",
        "max_position_embeddings": 1048576,
        "rms_norm_eps": 1e-06,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "num_key_value_heads": 1,
        "head_dim": 512,
        "moe_intermediate_size": 2048,
        "num_local_experts": 256,
        "num_experts_per_tok": 6,
        "q_lora_rank": 1024,
        "o_groups": 8,
        "o_lora_rank": 1024,
        "sliding_window": 128,
        "index_n_heads": 64,
        "index_head_dim": 128,
        "index_topk": 512,
        "compress_rope_theta": 160000.0,
        "hc_mult": 4,
        "hc_sinkhorn_iters": 20,
        "hc_eps": 1e-06,
        "swiglu_limit": 10.0,
        "n_shared_experts": 1,
        "scoring_func": "sqrtsoftplus",
        "routed_scaling_factor": 1.5,
        "norm_topk_prob": True,
        "layer_types": None,
        "mlp_layer_types": None,
        "compress_rates": None,
        "partial_rotary_factor": None,
        "rope_parameters": None,
    },
    biases={"shared_gate shared_up shared_down": "mlp_bias"},
    renamed={"n_routed_experts": "num_local_experts"},
    derive=_derive_facts,
    hf=Spelling(
        engine="models/deepseek_v4",
        stops_at={"vLLM": f"fp8-channel {hf.PACKED}"},
        rows={
            "embed": "embed",
            "norm": "final_norm",
            "head": "head",
            "hc_head_fn{|}": "hc_last_mix",
            "hc_head_base{|}": "hc_last_base",
            "hc_head_scale{|}": "hc_last_scale",
            "layers.{layer}.hc_attn_fn{|}": "hc_attn_mix",
            "layers.{layer}.hc_attn_base{|}": "hc_attn_base",
            "layers.{layer}.hc_attn_scale{|}": "hc_attn_scale",
            "layers.{layer}.hc_ffn_fn{|}": "hc_mlp_mix",
            "layers.{layer}.hc_ffn_base{|}": "hc_mlp_base",
            "layers.{layer}.hc_ffn_scale{|}": "hc_mlp_scale",
            "layers.{layer}.attn_norm": "attn_norm",
            "layers.{layer}.ffn_norm": "mlp_norm",
            "layers.{layer}.attn.attn_sink{|}": "sinks",
            "layers.{layer}.attn.wq_a": "q_down",
            "layers.{layer}.attn.q_norm": "q_down_norm",
            "layers.{layer}.attn.wq_b": "q_up",
            "layers.{layer}.attn.wkv": "kv",
            "layers.{layer}.attn.kv_norm": "kv_norm",
            "layers.{layer}.attn.wo_a": "o_down",
            "layers.{layer}.attn.wo_b": "o_up",
            "layers.{layer}.attn.indexer.wq_b": "index_q",
            "layers.{layer}.attn.indexer.weights_proj": "index_weights",
            "layers.{layer}.attn.compressor.wkv": "summary_kv",
            "layers.{layer}.attn.compressor.wgate": "summary_gate",
            "layers.{layer}.attn.compressor.ape{|}": "summary_positions",
            "layers.{layer}.attn.compressor.norm": "summary_norm",
            "layers.{layer}.attn.indexer.compressor.wkv": "index_summary_kv",
            "layers.{layer}.attn.indexer.compressor.wgate": "index_summary_gate",
            "layers.{layer}.attn.indexer.compressor.ape{|}": "index_summary_positions",
            "layers.{layer}.attn.indexer.compressor.norm": "index_summary_norm",
            "layers.{layer}.ffn.gate": "router",
            "layers.{layer}.ffn.gate.bias{|}": "selection_bias",
            "layers.{layer}.ffn.gate.tid2eid{|}": "token_experts",
            "layers.{layer}.ffn.shared_experts.w1": "shared_gate",
            "layers.{layer}.ffn.shared_experts.w3": "shared_up",
            "layers.{layer}.ffn.shared_experts.w2": "shared_down",
        },
        forms={
            "split": {
                "layers.{layer}.ffn.experts.{expert}.w1": "expert_gate",
                "layers.{layer}.ffn.experts.{expert}.w3": "expert_up",
                "layers.{layer}.ffn.experts.{expert}.w2": "expert_down",
            },
            "fused": {
                "layers.{layer}.ffn.experts.gate_up_proj{|}": stack(join("expert_gate expert_up")),
                "layers.{layer}.ffn.experts.down_proj{|}": stack("expert_down"),
            },
        },
        # transformers saves the release's names only in part, and renames them as it loads them.
        older=(
            _PARTLY_RENAMED | {"model.layers.{layer}.attn.norm": "kv_norm"},
            _PARTLY_RENAMED | {"model.layers.{layer}.attn.kv_norm": "kv_norm"},
            hf.DECODER
            | hf.SHARED_EXPERTS
            | hf.ROUTER
            | hf.FUSED_EXPERTS
            | latent.HF_ROWS
            | {
                "model.hc_head.hc_fn{|}": "hc_last_mix",
                "model.hc_head.hc_base{|}": "hc_last_base",
                "model.hc_head.hc_scale{|}": "hc_last_scale",
                **sinkhorn.HF_IN_MEMORY,
                "model.layers.{layer}.self_attn.q_a_norm": "q_down_norm",
                "model.layers.{layer}.self_attn.kv_proj": "kv",
                "model.layers.{layer}.self_attn.kv_norm": "kv_norm",
                "model.layers.{layer}.self_attn.o_a_proj": "o_down",
                "model.layers.{layer}.self_attn.o_b_proj": "o_up",
                "model.layers.{layer}.self_attn.sinks{|}": "sinks",
                "model.layers.{layer}.self_attn.compressor.kv_proj": "summary_kv",
                "model.layers.{layer}.self_attn.compressor.gate_proj": "summary_gate",
                "model.layers.{layer}.self_attn.compressor.position_bias{|}": "summary_positions",
                "model.layers.{layer}.self_attn.compressor.kv_norm": "summary_norm",
                "model.layers.{layer}.self_attn.compressor.indexer.kv_proj": "index_summary_kv",
                "model.layers.{layer}.self_attn.compressor.indexer.gate_proj": "index_summary_gate",
                "model.layers.{layer}.self_attn.compressor.indexer.position_bias{|}": "index_summary_positions",
                "model.layers.{layer}.self_attn.compressor.indexer.kv_norm": "index_summary_norm",
                "model.layers.{layer}.self_attn.compressor.indexer.q_b_proj": "index_q",
                "model.layers.{layer}.self_attn.compressor.indexer.scorer.weights_proj": "index_weights",
                "model.layers.{layer}.mlp.gate.tid2eid{|}": "token_experts",
            },
        ),
        state_dict="older",
        respell=_respell_config,
        # vLLM, models/deepseek_v4/model.py, reads these.
        keys={
            "n_shared_experts": written(1),
            "norm_topk_prob": written(True),
            "topk_method": written("noaux_tc"),
            "hidden_act": written("silu"),
            "qk_rope_head_dim": written(lambda f: int(f["head_dim"] * f["partial_rotary_factor"])),
        },
    ),
    gguf=Spelling(
        name="deepseek4",
        engine="src/models/deepseek4.cpp",
        rows=gguf.DECODER
        | gguf.EXPERTS
        | latent.GGUF_ROWS
        | latent.GGUF_INDEXER
        | {
            "blk.{layer}.attn_kv_a_norm": "kv_norm",
            "output_hc_fn": "hc_last_mix",
            "output_hc_base": "hc_last_base",
            "output_hc_scale": "hc_last_scale",
            **sinkhorn.GGUF_ROWS,
            "blk.{layer}.attn_kv": "kv",
            "blk.{layer}.attn_output_a": "o_down",
            "blk.{layer}.attn_output_b": "o_up",
            "blk.{layer}.attn_compressor_kv": "summary_kv",
            "blk.{layer}.attn_compressor_gate": "summary_gate",
            "blk.{layer}.attn_compressor_ape": "summary_positions",
            "blk.{layer}.attn_compressor_norm": "summary_norm",
            "blk.{layer}.indexer_compressor_kv": "index_summary_kv",
            "blk.{layer}.indexer_compressor_gate": "index_summary_gate",
            "blk.{layer}.indexer_compressor_ape": "index_summary_positions",
            "blk.{layer}.indexer_compressor_norm": "index_summary_norm",
            "blk.{layer}.ffn_gate_tid2eid": mapped("token_experts", INT32),
        },
        keys={
            **gguf.PLAIN_SIGMOID_ROUTING,
            "expert_gating_func": coded("scoring_func", {4: "sqrtsoftplus"}),
            **gguf.NO_MLP,
            **latent.GGUF_INDEXER_KEYS,
            "embedding_length_out": computed(lambda facts: facts["hidden_size"] * facts["hc_mult"]),
            "expert_shared_count": computed(1),
            "hash_layer_count": ConfigKey(
                "mlp_layer_types",
                int,
                0,
                encode=_count_hash_layers,
                decode=_list_hash_layers,
            ),
            "attention.q_lora_rank": int_key("q_lora_rank", required=True),
            "attention.output_group_count": int_key("o_groups", required=True),
            "attention.output_lora_rank": int_key("o_lora_rank", required=True),
            "attention.sliding_window": int_key("sliding_window", required=True),
            "attention.compress_rope_freq_base": float_key("compress_rope_theta"),
            "attention.compress_ratios": gguf.by_layer(
                lambda f: _RATES.get(f["layer_types"][f[parts.LAYER]], 0),
                lambda ratios, _: {"layer_types": [_KINDS[ratio] for ratio in ratios]},
            ),
            **sinkhorn.CONNECTION_KEYS,
            **sinkhorn.clamp_keys(lambda facts: facts["num_hidden_layers"]),
        },
        assumes={
            "num_nextn_predict_layers": 0,
            "hc_mult": wrong_if(
                lambda f: f["hc_mult"] != 4, "needs four residual streams, and these are not"
            ),
            "attention_factor": wrong_if(
                lambda f: "attention_factor" in (f["rope_scaling"] or {}),
                "needs a rope scaling whose attention_factor is 1",
            ),
            "num_key_value_heads": 1,
            "layer_types": wrong_if(
                lambda f: set(f["layer_types"]) == {parts.SLIDING}, "needs a compressed layer"
            ),
        },
        head="stored",
    ),
    megatron=Spelling(
        engine=megatron.HYBRID_MODEL,
        rows=megatron.DECODER
        | latent.MEGATRON_ROWS
        | megatron.INDEXER
        | megatron.EXPERTS
        | {
            "decoder.hc_head_fn{|}": "hc_last_mix",
            "decoder.hc_head_base{|}": "hc_last_base",
            "decoder.hc_head_scale{|}": "hc_last_scale",
            "decoder.layers.{layer}.self_attention_hyper_connection.mapping_proj": "hc_attn_mix",
            "decoder.layers.{layer}.self_attention_hyper_connection.bias{|}": "hc_attn_base",
            "decoder.layers.{layer}.self_attention_hyper_connection.alpha{|}": "hc_attn_scale",
            "decoder.layers.{layer}.mlp_hyper_connection.mapping_proj": "hc_mlp_mix",
            "decoder.layers.{layer}.mlp_hyper_connection.bias{|}": "hc_mlp_base",
            "decoder.layers.{layer}.mlp_hyper_connection.alpha{|}": "hc_mlp_scale",
            "decoder.layers.{layer}.self_attention.linear_kv_proj": "kv",
            "decoder.layers.{layer}.self_attention.kv_layernorm": "kv_norm",
            "decoder.layers.{layer}.self_attention.linear_o_group_proj{|}": "o_down",
            "decoder.layers.{layer}.self_attention.linear_proj": "o_up",
            "decoder.layers.{layer}.self_attention.core_attention.attn_sink{|}": "sinks",
            "decoder.layers.{layer}.self_attention.core_attention.compressor.linear_wkv": "summary_kv",
            "decoder.layers.{layer}.self_attention.core_attention.compressor.linear_wgate": "summary_gate",
            "decoder.layers.{layer}.self_attention.core_attention.compressor.ape{|}": "summary_positions",
            "decoder.layers.{layer}.self_attention.core_attention.compressor.norm": "summary_norm",
            "decoder.layers.{layer}.self_attention.core_attention.indexer.compressor.linear_wkv": "index_summary_kv",
            "decoder.layers.{layer}.self_attention.core_attention.indexer.compressor.linear_wgate": "index_summary_gate",
            "decoder.layers.{layer}.self_attention.core_attention.indexer.compressor.ape{|}": "index_summary_positions",
            "decoder.layers.{layer}.self_attention.core_attention.indexer.compressor.norm": "index_summary_norm",
            "decoder.layers.{layer}.mlp.router.tid2eid{|}": mapped("token_experts", INT32),
        },
        keys={
            **megatron.LATENT_ROTARY,
            **megatron.INDEXER_SIZES,
            **megatron.usual(csa_dense_mode=False, mhc_learned_output_contract=True),
            **megatron.switch("multi_latent_attention", lambda _: True),
            **megatron.switch("enable_mhc_connections", lambda _: True),
            **megatron.switch("mhc_norm_eps_inside_sqrt", lambda _: True),
            "softmax_type": None,
            "window_size": None,
            "window_attn_skip_freq": None,
            "rotary_percent": None,
            "rotary_interleaved": megatron.unheld("rotary_interleaved")["rotary_interleaved"],
            "num_query_groups": written(lambda facts: facts["num_attention_heads"]),
            "kv_channels": written(lambda facts: facts["head_dim"]),
            "v_head_dim": int_key("head_dim"),
            "qk_pos_emb_head_dim": ConfigKey(
                "qk_rope_head_dim",
                int,
                encode=lambda facts: int(facts["head_dim"] * facts["partial_rotary_factor"]),
                decode=_decode_rotated,
            ),
            "q_lora_rank": int_key("q_lora_rank"),
            "output_projection_groups": int_key("o_groups"),
            "output_projection_lora_rank": int_key("o_lora_rank"),
            "mscale": written(1.0),
            "mscale_all_dim": written(1.0),
            "csa_window_size": int_key("sliding_window"),
            "csa_compress_rotary_base": megatron.number("compress_rope_theta"),
            "csa_compress_ratios": ConfigKey(
                "layer_types",
                encode=_encode_ratios,
                decode=_decode_ratios,
            ),
            "mhc_num_residual_streams": int_key("hc_mult"),
            "mhc_sinkhorn_iterations": int_key("hc_sinkhorn_iters"),
            "activation_func_clamp_value": megatron.number("swiglu_limit"),
            "moe_num_hash_layers": ConfigKey(
                "mlp_layer_types",
                int,
                encode=_count_hash_layers,
                decode=_list_hash_layers,
            ),
            "hash_moe_vocab_size": written(lambda facts: facts["vocab_size"]),
            "moe_layer_freq": written(1),
            "mtp_num_layers": None,
        },
        assumes={
            "tp": wrong_if(lambda f: f.get("tp", 1) > 1, "cannot cut this model's attention"),
        },
    ),
)

FAMILIES = [DEEPSEEK_V4]
