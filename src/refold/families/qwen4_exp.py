"""Qwen4-Exp: Qwen3.5-MoE with hyper-connections in place of norms, an indexer, and n-grams."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from refold.families.qwen3_5 import derive_facts
from refold.spellings import (
    ABSENT,
    Config,
    ConfigKey,
    Constant,
    Facts,
    Family,
    Spelling,
    computed,
    delta_net,
    gguf,
    hf,
    in_chunks,
    int_key,
    join,
    latent,
    layer_keys,
    parts,
    shaped,
    unused,
    written,
    wrong_if,
)

_INDEXER = parts.Part(
    parts.roles(
        parts.Trait.SENSITIVE, index_q="index_head index_dim | hidden", index_k="index_dim | hidden"
    )
    | parts.roles(parts.Trait.NORM, index_q_norm="index_dim", index_k_norm="index_dim"),
    {"hidden": "hidden_size", "index_head": "indexer_n_heads", "index_dim": "indexer_head_dim"},
    ("indexer_kv_heads", "indexer_budget", "indexer_compress_ratio"),
)
_AROUND = (
    parts.gated_connection("hc_attn"),
    parts.gated_connection("hc_mlp"),
    (
        parts.experts(),
        (parts.shared_expert("shared_expert_intermediate_size"), parts.SHARED_WEIGHT),
    ),
)
# The MTP layer adds a projection of the next token's embedding to one of each stream.
_JOINING = parts.Part(
    parts.roles(parts.Trait.NORM, next_hidden_norm="stream hidden")
    | parts.roles(
        parts.Trait.SENSITIVE, next_of_embed="channel | hidden", next_of_hidden="channel | hidden"
    ),
    {"hidden": "hidden_size", "channel": "hidden_size", "stream": "hc_count"},
)


def _derive_facts(facts: Config) -> Config:
    derived = derive_facts(facts)
    kinds = [
        parts.LINEAR if kind == parts.LINEAR else parts.FULL for kind in derived["layer_types"]
    ]
    return derived | {
        "layer_types": kinds,
        "output_gate_type": facts["output_gate_type"] or facts["hidden_act"],
    }


def _list_ratios(facts: Facts) -> list[int]:
    kinds = [*facts["layer_types"], *[parts.FULL] * facts["mtp_num_hidden_layers"]]
    return [0 if kind == parts.LINEAR else facts["indexer_compress_ratio"] for kind in kinds]


def _in_ngram_layer(formula: Callable[[Config], Any]) -> Callable[[Facts], Any]:
    """Make a formula for the one layer that has n-grams. Without one, its key is left out."""
    return lambda f: (
        formula({**f, parts.LAYER: f[parts.ngrams.LAYERS][0] - 1})
        if f[parts.ngrams.LAYERS]
        else ABSENT
    )


def _ngram_key(fact: str) -> ConfigKey:
    return replace(int_key(fact), encode=_in_ngram_layer(lambda facts: facts[fact]))


QWEN4_EXP = Family(
    name="qwen4_exp_text",
    architecture="Qwen4ExpForCausalLM",
    releases=("Qwen4-Exp",),
    tower=parts.Tower(
        (parts.EMBEDDING, parts.rms_norms(offset=1.0), parts.DIRECTION),
        (
            parts.When(parts.ngrams.has_ngrams, parts.ngrams.NGRAMS),
            parts.When(
                parts.recurs,
                parts.GATED_DELTA_NET,
                (
                    parts.attention(qk_norm="shared", gate=True),
                    parts.When("indexer_n_heads", _INDEXER),
                ),
            ),
            _AROUND,
        ),
        (parts.gated_connection("hc_final", writes=False), parts.HEAD),
        mtp=(
            (
                parts.norm("next_embed_norm"),
                _JOINING,
                parts.gated_connection("next_hc", writes=False),
            ),
            (parts.attention(qk_norm="shared", gate=True), parts.When("indexer_n_heads", _INDEXER)),
            _AROUND,
        ),
        mtp_depth="mtp_num_hidden_layers",
    ),
    defaults={
        "vocab_size": 248320,
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_attention_heads": 16,
        "hidden_act": "silu",
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-06,
        "rope_theta": 10000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "partial_rotary_factor": 1.0,
        "layer_types": None,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_value_head_dim": 128,
        "linear_num_value_heads": 32,
        "mtp_num_hidden_layers": 1,
        "num_local_experts": 512,
        "num_experts_per_tok": 10,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "norm_topk_prob": True,
        "hc_count": 4,
        "hc_lowrank": 320,
        "output_gate_type": None,
        "indexer_n_heads": None,
        "indexer_head_dim": None,
        "indexer_kv_heads": None,
        "indexer_budget": None,
        "indexer_compress_ratio": None,
        "ple_embed_dim": None,
        "ple_layer_ids": [],
        "ple_conv_kernel_size": 4,
        "ngram_size": 3,
        "heads_per_ngram": 8,
        "seed": 1234,
        "ngram_vocab_size_base": 20000000,
        "make_ngram_vocab_size_divisible_by": 128,
        "split_ngram_parts": 512,
    },
    biases={"q q_gate k v o": "attention_bias"},
    renamed={"num_local_experts": "num_local_experts", "num_experts": "num_local_experts"},
    derive=_derive_facts,
    layer_keys={
        "ple_layer_ids": layer_keys.numbers_from_1,
        "full_attention_interval": layer_keys.period_unless("layer_types"),
    },
    hf=Spelling(
        engine="models/qwen4_exp",
        stops_at={"transformers": hf.PACKED},
        rows=hf.DECODER
        | delta_net.HF_ROWS
        | hf.ROUTER
        | {
            "model.layers.{layer}.mlp.shared_expert.gate_proj": "shared_gate",
            "model.layers.{layer}.mlp.shared_expert.up_proj": "shared_up",
            "model.layers.{layer}.mlp.shared_expert.down_proj": "shared_down",
            "model.layers.{layer}.mlp.shared_expert_gate": "shared_router",
            "model.layers.{layer}.attn_hyper_connection.hc_norm": "hc_attn_norm",
            "model.layers.{layer}.attn_hyper_connection.input_mix_weight_down": "hc_attn_down",
            "model.layers.{layer}.attn_hyper_connection.input_mix_weight_up": "hc_attn_up",
            "model.layers.{layer}.attn_hyper_connection.block_inject_weight": "hc_attn_inject",
            "model.layers.{layer}.mlp_hyper_connection.hc_norm": "hc_mlp_norm",
            "model.layers.{layer}.mlp_hyper_connection.input_mix_weight_down": "hc_mlp_down",
            "model.layers.{layer}.mlp_hyper_connection.input_mix_weight_up": "hc_mlp_up",
            "model.layers.{layer}.mlp_hyper_connection.block_inject_weight": "hc_mlp_inject",
            "model.hyper_connection_mixer.hc_norm": "hc_final_norm",
            "model.hyper_connection_mixer.input_mix_weight_down": "hc_final_down",
            "model.hyper_connection_mixer.input_mix_weight_up": "hc_final_up",
            "mtp.hyper_connection_mixer.hc_norm": "next_hc_norm",
            "mtp.hyper_connection_mixer.input_mix_weight_down": "next_hc_down",
            "mtp.hyper_connection_mixer.input_mix_weight_up": "next_hc_up",
            "model.layers.{layer}.self_attn.indexer.index_qk_proj": join("index_q index_k"),
            "model.layers.{layer}.self_attn.indexer.q_layernorm": "index_q_norm",
            "model.layers.{layer}.self_attn.indexer.k_layernorm": "index_k_norm",
            "model.layers.{layer}.ple.ple_embedding.ngram_embedding": in_chunks(
                "ngram_embed", counted_by="split_ngram_parts"
            ),
            "model.layers.{layer}.ple.key_proj": "ngram_key",
            "model.layers.{layer}.ple.value_proj": "ngram_value",
            "model.layers.{layer}.ple.norm_key": "ngram_key_norm",
            "model.layers.{layer}.ple.norm_query": "ngram_query_norm",
            "model.layers.{layer}.ple.norm_conv": "ngram_conv_norm",
            "model.layers.{layer}.ple.conv1d": shaped("ngram_conv", "... | 1 | kernel"),
            "mtp.fc_embedding": "next_of_embed",
            "mtp.fc_hidden": "next_of_hidden",
        },
        forms={"fused": hf.FUSED_EXPERTS, "split": hf.SPLIT_EXPERTS},
        older=(delta_net.HF_HALF_FUSED_EXPERTS,),
        mtp_prefix="mtp.layers.{mtp}.",
        constants={
            "model.layers.{layer}.ple.ple_embedding.layer_multipliers": Constant(
                parts.ngrams.multipliers, where=parts.ngrams.has_ngrams
            ),
            "model.layers.{layer}.ple.ple_embedding.ngram_heads_vocab_sizes": Constant(
                parts.ngrams.head_sizes, where=parts.ngrams.has_ngrams
            ),
            "model.layers.{layer}.ple.ple_embedding.ngram_heads_offsets": Constant(
                parts.ngrams.head_offsets, where=parts.ngrams.has_ngrams
            ),
        },
    ),
    gguf=Spelling(
        name="qwen4exp",
        engine="src/models/qwen4exp.cpp",
        rows=gguf.DECODER
        | gguf.EXPERTS
        | delta_net.GGUF_ROWS
        | gguf.MTP
        | delta_net.GGUF_JOINED
        | latent.GGUF_INDEXER
        | {
            "blk.{layer}.nextn.eh_proj": join("next_of_embed next_of_hidden", inputs=True),
            "blk.{layer}.hc_attn_norm": "hc_attn_norm",
            "blk.{layer}.hc_attn_up": "hc_attn_up",
            "blk.{layer}.hc_ffn_norm": "hc_mlp_norm",
            "blk.{layer}.hc_ffn_up": "hc_mlp_up",
            "blk.{layer}.hc_attn_down_inject": join("hc_attn_down hc_attn_inject"),
            "blk.{layer}.hc_ffn_down_inject": join("hc_mlp_down hc_mlp_inject"),
            "output_hc_norm": "hc_final_norm",
            "output_hc_down": "hc_final_down",
            "output_hc_up": "hc_final_up",
            "blk.{layer}.nextn.hc_head_norm": "next_hc_norm",
            "blk.{layer}.nextn.hc_head_down": "next_hc_down",
            "blk.{layer}.nextn.hc_head_up": "next_hc_up",
            "blk.{layer}.indexer.q_proj": "index_q",
            "blk.{layer}.indexer.q_norm": "index_q_norm",
            "blk.{layer}.indexer.k_proj": "index_k",
            "blk.{layer}.ple_key": "ngram_key",
            "blk.{layer}.ple_value": "ngram_value",
            "blk.{layer}.ple_norm_key": "ngram_key_norm",
            "blk.{layer}.ple_norm_query": "ngram_query_norm",
            "blk.{layer}.ple_norm_conv": "ngram_conv_norm",
            "blk.{layer}.ple_conv1d": "ngram_conv",
            "blk.{layer}.ffn_gate_inp_shexp": "shared_router",
            "per_layer_token_embd": "ngram_embed",
        },
        older=(
            {
                "blk.{layer}.hc_attn_down": "hc_attn_down",
                "blk.{layer}.hc_attn_inject": "hc_attn_inject",
                "blk.{layer}.hc_ffn_down": "hc_mlp_down",
                "blk.{layer}.hc_ffn_inject": "hc_mlp_inject",
            },
            delta_net.GGUF_ROWS,
            {"blk.{layer}.ffn_gate_inp_shexp": shaped("shared_router", "hidden")},
            gguf.FUSED_EXPERTS,
        ),
        keys={
            **delta_net.GGUF_KEYS,
            "rope.dimension_sections": gguf.rope_sections(interleaved=True),
            **gguf.EXPERT_SIZES,
            "expert_shared_feed_forward_length": int_key("shared_expert_intermediate_size"),
            "feed_forward_length": None,
            "hyper_connection.count": int_key("hc_count", required=True),
            "hyper_connection.low_rank": int_key("hc_lowrank", required=True),
            "attention.indexer.head_count": int_key("indexer_n_heads", required=True),
            "attention.indexer.key_length": int_key("indexer_head_dim", required=True),
            "attention.indexer.top_k": int_key("indexer_budget", required=True),
            "attention.compress_ratios": gguf.by_block(
                _list_ratios, lambda ratios, _: {"indexer_compress_ratio": max(ratios)}
            ),
            "ple.layers": ConfigKey(
                parts.ngrams.LAYERS,
                list,
                encode=_in_ngram_layer(lambda facts: [facts[parts.LAYER]]),
                decode=lambda layers, _: {parts.ngrams.LAYERS: [layer + 1 for layer in layers]},
            ),
            "ple.ngram_size": _ngram_key("ngram_size"),
            "ple.heads_per_ngram": _ngram_key("heads_per_ngram"),
            "ple.conv_kernel": _ngram_key("ple_conv_kernel_size"),
            "ple.eos_token_id": ConfigKey(
                kind=int,
                encode=_in_ngram_layer(parts.ngrams.boundary_token),
                decode=lambda token, _: {"eos_token_id": token},
            ),
            "ple.image_token_id": written(lambda _: ABSENT),
            "embedding_length_per_layer_input": computed(
                _in_ngram_layer(lambda facts: facts["hidden_size"] // parts.ngrams.heads(facts))
            ),
            "ple.head_vocab_sizes": ConfigKey(
                parts.ngrams.BASE,
                list,
                encode=_in_ngram_layer(parts.ngrams.head_sizes),
                decode=lambda sizes, _: {parts.ngrams.BASE: sizes[0]},
            ),
            "ple.head_offsets": computed(_in_ngram_layer(parts.ngrams.head_offsets), list),
            "ple.layer_multipliers": computed(_in_ngram_layer(parts.ngrams.multipliers), list),
        },
        assumes={
            "output_gate_type": "sigmoid",
            "indexer_kv_heads": 1,
            "seed": unused(),
            "make_ngram_vocab_size_divisible_by": unused(),
            "split_ngram_parts": unused(),
            **delta_net.GGUF_ASSUMES,
            "indexer_compress_ratio": wrong_if(
                lambda f: (f["indexer_compress_ratio"] or 0) < 2,
                "needs an indexer that pools several tokens",
            ),
            "TODO": wrong_if(
                lambda f: len(f[parts.ngrams.LAYERS] or ()) > 1, "has n-grams in one layer at most"
            ),
        },
    ),
)

FAMILIES = [QWEN4_EXP]
