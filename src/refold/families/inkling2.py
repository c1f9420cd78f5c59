"""Thinking Machines' Inkling 2, and its twin that runs the middle layers several times.

Positions are a learned bias on attention. Keys, values and both outputs of a layer pass a short
convolution, and each sublayer reads a mix of the earlier blocks of layers.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from refold.spellings import (
    Array,
    Config,
    ConfigKey,
    Facts,
    Family,
    Formula,
    Keys,
    Recoding,
    Rows,
    Spelling,
    computed,
    float_key,
    gguf,
    hf,
    int_key,
    join,
    layer_keys,
    parts,
    shaped,
    stack,
    transposed,
    written,
    wrong_if,
)

_F32 = parts.Trait.FLOAT32
_SLIDES = parts.of_kind(parts.SLIDING)
_HEAD_SIZES = ("num_attention_heads", "num_key_value_heads", "head_dim")
_START, _END = "loop_layer_index_start", "loop_layer_index_end"


def _size_in_layer(key: str) -> Formula:
    return lambda facts: facts[f"swa_{key}" if _SLIDES(facts) else key]


_AXES: dict[str, parts.Size] = {
    "hidden": "hidden_size",
    "head": "num_attention_heads",
    "group": "num_key_value_heads",
    "dim": "head_dim",
    "kernel": "conv_kernel_size",
    "rel": "d_rel",
    "distance": lambda facts: facts["sliding_window" if _SLIDES(facts) else "rel_extent"],
    "qkv": 3,
}
_EACH_LAYER = parts.Part(
    parts.roles(rel_q="head rel | hidden", sink_logits="head | hidden")
    | parts.roles(_F32, q_scale="head | dim", rel_scale="head | rel", rel_table="distance | rel")
    | parts.roles(_F32, attn_out_conv="hidden | kernel", mlp_out_conv="hidden | kernel")
    | parts.roles(mlp_mix_query="hidden"),
    _AXES,
    ("rel_extent",),
)
_SLIDING_LAYER = (
    parts.ATTN_NORM,
    parts.Part(parts.roles(_F32, conv_k="group dim | kernel", conv_v="group dim | kernel"), _AXES),
    parts.When(parts.LAYER, parts.Part(parts.roles(attn_mix_query="hidden"), _AXES)),
)
# Here q, k and v each have an input of their own, and the input adds to the convolutions' taps.
_FULL_LAYER: parts.Parts = (
    *(parts.norm(f"{role}_input_norm") for role in "qkv"),
    parts.Part(
        parts.roles(_F32, k_taps="kernel | group dim", v_taps="kernel | group dim")
        | parts.roles(k_added_taps="group kernel | hidden", v_added_taps="group kernel | hidden"),
        _AXES,
    ),
    parts.When(parts.LAYER, parts.Part(parts.roles(_F32, attn_mix_query="qkv | hidden"), _AXES)),
)
_LAYER = (
    parts.Varying(
        (
            parts.When(_SLIDES, _SLIDING_LAYER, _FULL_LAYER),
            parts.attention(gate=True, positions=()),
            _EACH_LAYER,
        ),
        {key: _size_in_layer(key) for key in _HEAD_SIZES},
    ),
    parts.Part(restated=tuple(f"swa_{key}" for key in _HEAD_SIZES)),
    parts.MLP_NORM,
    parts.experts(selection_bias=True, norm_topk_prob=True),
)
_EMBEDDING = (parts.EMBEDDING, parts.EMBED_NORM)
_HEAD = (
    parts.Part(parts.roles(final_mix_query="hidden"), {"hidden": "hidden_size"}),
    parts.FINAL_NORM,
    parts.HEAD,
)

# In a looped layer, a gate of low rank joins each of four inputs to a message from the last pass.
_MESSAGES = ("q", "k", "v", "mlp")
_LOOP_AXES: dict[str, parts.Size] = {
    "hidden": "hidden_size",
    "rank": "loop_gate_rank",
    "looped": lambda facts: facts[_END] - facts[_START],
    "pair": 2,
}
_MESSAGE_GATES = tuple(
    parts.Part(
        parts.roles(_F32, **{f"{name}_message_down": "rank | pair hidden"})
        | parts.roles(_F32, **{f"{name}_message_gain": "hidden | rank"})
        | parts.roles(_F32, **{f"{name}_message_forget": "hidden | rank"}),
        _LOOP_AXES,
    )
    for name in _MESSAGES
)
_MESSAGE_QUERIES = parts.Part(
    parts.roles(_F32, q_mlp_messages="looped pair | hidden", k_v_messages="looped pair | hidden"),
    _LOOP_AXES,
    (_START, _END, "loop_num_passes"),
)


def _is_looped(facts: Config) -> bool:
    return bool(facts[_START] <= facts[parts.LAYER] < facts[_END])


def _derive_facts(facts: Config) -> Config:
    layers, listed = range(facts["num_hidden_layers"]), facts.get("local_layer_ids")
    sliding = [layer for layer in layers if (layer + 1) % 6] if listed is None else listed
    usual = [parts.SLIDING if layer in sliding else parts.FULL for layer in layers]
    return {"layer_types": parts.from_hybrid_kinds(facts["layer_types"] or usual)}


def _as_convolution(role: str, name: str) -> Recoding:
    """Return the recoding of taps that begin with the newest token, as a kernel ends."""
    return Recoding(
        (role,), (name,), lambda _, taps: (taps[::-1].T,), lambda _, kernel: (kernel.T[::-1],)
    )


def _name_message_queries(facts: Config) -> list[str]:
    return [f"blk.{layer}.loop_msg_query.weight" for layer in range(facts[_START], facts[_END])]


def _queries_by_layer(_: Config, q_mlp: Array, k_v: Array) -> Sequence[Array]:
    return list(np.stack([q_mlp[0::2], k_v[0::2], k_v[1::2], q_mlp[1::2]], axis=1))


def _queries_by_kind(facts: Config, *layers: Array) -> Sequence[Array]:
    return [
        np.stack(layers)[:, pair].reshape(-1, facts["hidden_size"]) for pair in ([0, 3], [1, 2])
    ]


def _heads_key(key: str) -> ConfigKey:
    """Return the key for a count of heads in each layer, which `_decode_kinds` tells apart."""
    return gguf.by_layer(_size_in_layer(key), lambda counts, _: {f"_{key}": counts})


def _decode_kinds(flags: list[bool], facts: Facts) -> Config:
    found: Config = {"layer_types": [parts.SLIDING if flag else parts.FULL for flag in flags]}
    for key in ("num_attention_heads", "num_key_value_heads"):
        counts = facts[f"_{key}"]
        by_flag = dict(zip(flags, counts, strict=True))
        found |= {key: by_flag.get(False, counts[0]), f"swa_{key}": by_flag.get(True, counts[0])}
    return found


_DEFAULTS = {
    "vocab_size": 201024,
    "unpadded_vocab_size": 200058,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "swa_num_key_value_heads": 8,
    "swa_head_dim": 128,
    "sliding_window": 1024,
    "layer_types": None,
    "hidden_act": "silu",
    "max_position_embeddings": 1048576,
    "rms_norm_eps": 1e-06,
    "d_rel": 16,
    "rel_extent": 1024,
    "log_scaling_alpha": 0.1,
    "conv_kernel_size": 4,
    "qk_l2_clip_threshold": 22.627416997969522,
    "rel_l2_clip_threshold": 8.0,
    "n_layers_per_attn_res_block": 6,
    "num_experts_per_tok": 8,
    "routed_scaling_factor": 8.0,
    "scoring_func": "sigmoid",
    "mlp_gate_softcap": 4.0,
    "mlp_up_softcap": 25.0,
    "final_logit_softcapping": 30.0,
}
_RENAMED = {
    "sliding_window_size": "sliding_window",
    "n_routed_experts": "num_local_experts",
    "route_scale": "routed_scaling_factor",
}
_ALIASES = {
    "sconv_kernel_size": "conv_kernel_size",
    "model_max_length": "max_position_embeddings",
    "intermediate_size": "moe_intermediate_size",
}

_HF_ROWS = Rows(
    {
        "model.llm.embed": "embed",
        "model.llm.embed_norm": "embed_norm",
        "model.llm.attn_res.attn_queries.{layer-1}{|}": "attn_mix_query",
        "model.llm.attn_res.mlp_queries.{layer}{|}": "mlp_mix_query",
        "model.llm.attn_res.output_query{|}": "final_mix_query",
        "model.llm.layers.{layer}.attn_norm": "attn_norm",
        "model.llm.layers.{layer}.q_input_norm": "q_input_norm",
        "model.llm.layers.{layer}.k_input_norm": "k_input_norm",
        "model.llm.layers.{layer}.v_input_norm": "v_input_norm",
        "model.llm.layers.{layer}.attn.wq_du": "q",
        "model.llm.layers.{layer}.attn.wk_dv": "k",
        "model.llm.layers.{layer}.attn.wv_dv": "v",
        "model.llm.layers.{layer}.attn.gate_attn": "q_gate",
        "model.llm.layers.{layer}.attn.wo_ud": "o",
        "model.llm.layers.{layer}.attn.attn_sink_proj": "sink_logits",
        "model.llm.layers.{layer}.attn.q_l2_clip.scale{|}": "q_scale",
        "model.llm.layers.{layer}.attn.wr_du": "rel_q",
        "model.llm.layers.{layer}.attn.rel_l2_clip.scale{|}": "rel_scale",
        "model.llm.layers.{layer}.attn.rel_logits_proj.proj{|}": transposed("rel_table"),
        "model.llm.layers.{layer}.attn.k_sconv": shaped("conv_k", "... | 1 | kernel"),
        "model.llm.layers.{layer}.attn.v_sconv": shaped("conv_v", "... | 1 | kernel"),
        "model.llm.layers.{layer}.attn.k_sconv.static_w{|}": "k_taps",
        "model.llm.layers.{layer}.attn.v_sconv.static_w{|}": "v_taps",
        "model.llm.layers.{layer}.attn.k_sconv.weight_proj{|}": "k_added_taps",
        "model.llm.layers.{layer}.attn.v_sconv.weight_proj{|}": "v_added_taps",
        "model.llm.layers.{layer}.attn_sconv": shaped("attn_out_conv", "... | 1 | kernel"),
        "model.llm.layers.{layer}.mlp_norm": "mlp_norm",
        "model.llm.layers.{layer}.mlp.gate": "router",
        "model.llm.layers.{layer}.mlp.gate.bias{|}": "selection_bias",
        "model.llm.layers.{layer}.mlp_sconv": shaped("mlp_out_conv", "... | 1 | kernel"),
        "model.llm.norm": "final_norm",
        "model.llm.unembed": "head",
    }
)
_HF_EXPERTS = {
    "fused": {
        "model.llm.layers.{layer}.mlp.experts.w13_weight{|}": stack(
            join("expert_gate expert_up", per="expert_ff")
        ),
        "model.llm.layers.{layer}.mlp.experts.w2_weight{|}": stack("expert_down"),
    }
}
# The modules that an adapter changes, as transformers calls them once they are loaded.
_AS_LOADED = {
    "model.embed_tokens": "embed",
    "model.layers.{layer}.self_attn.q_proj.linear": "q",
    "model.layers.{layer}.self_attn.k_proj.linear": "k",
    "model.layers.{layer}.self_attn.v_proj.linear": "v",
    "model.layers.{layer}.self_attn.o_proj.gate_proj": "q_gate",
    "model.layers.{layer}.self_attn.o_proj.linear": "o",
    "model.layers.{layer}.self_attn.sink_proj": "sink_logits",
    "model.layers.{layer}.self_attn.relative_position_bias.linear": "rel_q",
    "model.layers.{layer}.self_attn.k_proj.sconv.weight_proj": "k_added_taps",
    "model.layers.{layer}.self_attn.v_proj.sconv.weight_proj": "v_added_taps",
    **hf.FUSED_EXPERTS,
}
_LOADED_GATE = {"down": "down_proj", "gain": "message_gate_proj", "forget": "forget_gate_proj"}
_GGUF_ROWS = (
    gguf.DECODER
    | gguf.EXPERTS
    | gguf.FUSED_EXPERTS
    | {
        "token_embd_norm": "embed_norm",
        "blk.{layer}.attn_res_query": "attn_mix_query",
        "blk.{layer}.ffn_res_query": "mlp_mix_query",
        "output_res_query": "final_mix_query",
        "blk.{layer}.attn_q_inp_norm": "q_input_norm",
        "blk.{layer}.attn_k_inp_norm": "k_input_norm",
        "blk.{layer}.attn_v_inp_norm": "v_input_norm",
        "blk.{layer}.attn_gate": "q_gate",
        "blk.{layer}.attn_sink_proj": "sink_logits",
        "blk.{layer}.attn_q_clip": "q_scale",
        "blk.{layer}.attn_rel": "rel_q",
        "blk.{layer}.attn_rel_clip": "rel_scale",
        "blk.{layer}.attn_rel_bias": "rel_table",
        "blk.{layer}.attn_k_conv": "conv_k",
        "blk.{layer}.attn_v_conv": "conv_v",
        "blk.{layer}.attn_k_conv_proj": "k_added_taps",
        "blk.{layer}.attn_v_conv_proj": "v_added_taps",
        "blk.{layer}.attn_post_conv": "attn_out_conv",
        "blk.{layer}.ffn_post_conv": "mlp_out_conv",
    }
)
_GGUF_TAPS = (
    _as_convolution("k_taps", "blk.{layer}.attn_k_conv.weight"),
    _as_convolution("v_taps", "blk.{layer}.attn_v_conv.weight"),
)
_GGUF_KEYS: Keys = {
    **gguf.EXPERT_SIZES,
    "feed_forward_length": None,
    "vocab_size_unpadded": int_key("unpadded_vocab_size", required=True),
    "attention.sliding_window": int_key("sliding_window", required=True),
    "attention.sliding_window_pattern": replace(gguf.SLIDING_LAYERS, decode=_decode_kinds),
    "attention.head_count": _heads_key("num_attention_heads"),
    "attention.head_count_kv": _heads_key("num_key_value_heads"),
    "attention.key_length": int_key("head_dim", required=True),
    "attention.key_length_swa": int_key("swa_head_dim", required=True),
    "attention.value_length_swa": computed(lambda facts: facts["swa_head_dim"]),
    "rope.dimension_count": computed(0),
    "attention.relative_length": int_key("d_rel", required=True),
    "attention.relative_extent": int_key("rel_extent", required=True),
    "attention.relative_clip": float_key("rel_l2_clip_threshold"),
    "attention.qk_clip": float_key("qk_l2_clip_threshold"),
    "attention.log_scale_floor": int_key("log_scaling_n_floor", required=True),
    "attention.log_scale_alpha": float_key("log_scaling_alpha"),
    "shortconv.l_cache": int_key("conv_kernel_size", required=True),
    "attn_res.block_size": int_key("n_layers_per_attn_res_block", required=True),
    "activation.situ_beta": float_key("mlp_gate_softcap"),
    "activation.situ_linear_beta": float_key("mlp_up_softcap"),
    "expert_weights_scale": gguf.ROUTING["expert_weights_scale"],
    "expert_gating_func": computed(gguf.SIGMOID),
    "final_logit_softcapping": float_key("final_logit_softcapping", 0.0),
    "tokenizer.ggml.pre": gguf.pre_tokenizer("inkling2"),
}
_ENOUGH_ROWS = {
    "unpadded_vocab_size": wrong_if(
        lambda facts: facts["unpadded_vocab_size"] > facts["vocab_size"],
        "needs a row for each of unpadded_vocab_size tokens. Give that to --set too",
    )
}

INKLING2 = Family(
    name="inkling2_text",
    architecture="Inkling2ForCausalLM",
    releases=("Inkling 2",),
    tower=parts.decoder(_LAYER, embedding=_EMBEDDING, head=_HEAD),
    defaults={
        **_DEFAULTS,
        "hidden_size": 4608,
        "num_hidden_layers": 48,
        "num_attention_heads": 48,
        "swa_num_attention_heads": 48,
        "log_scaling_n_floor": 128000,
        "moe_intermediate_size": 2304,
        "num_local_experts": 384,
    },
    renamed=_RENAMED,
    aliases=_ALIASES,
    derive=_derive_facts,
    layer_keys={"n_layers_per_attn_res_block": layer_keys.entangling},
    hf=Spelling(
        engine="models/inkling2",
        rows=_HF_ROWS,
        forms=_HF_EXPERTS,
        older=(_AS_LOADED,),
        state_dict="other",
        assumes=_ENOUGH_ROWS,
        respell=parts.with_hybrid_kinds,
    ),
    gguf=Spelling(
        name="inkling2",
        engine="src/models/inkling2.cpp",
        rows=_GGUF_ROWS,
        recodings=_GGUF_TAPS,
        keys=_GGUF_KEYS,
        assumes={**gguf.A_FULL_LAYER, **_ENOUGH_ROWS},
        head="stored",
    ),
)

INKLING2_LOOP = Family(
    name="inkling2_loop_text",
    architecture="Inkling2LoopForCausalLM",
    own_cache=True,
    releases=("Inkling 2 Loop",),
    tower=parts.decoder(
        _LAYER,
        parts.When(_is_looped, _MESSAGE_GATES),
        embedding=(_EMBEDDING, _MESSAGE_QUERIES),
        head=_HEAD,
    ),
    defaults={
        **_DEFAULTS,
        "hidden_size": 2304,
        "num_hidden_layers": 24,
        "num_attention_heads": 24,
        "swa_num_attention_heads": 24,
        "log_scaling_n_floor": 8192,
        "moe_intermediate_size": 1152,
        "num_local_experts": 128,
        "loop_layer_index_start": 6,
        "loop_layer_index_end": 18,
        "loop_num_passes": 3,
        "loop_gate_rank": 64,
    },
    renamed=_RENAMED,
    aliases={
        **_ALIASES,
        "loop_config.core_start": _START,
        "loop_config.core_end": _END,
        "loop_config.num_passes": "loop_num_passes",
        "loop_config.gate_rank": "loop_gate_rank",
    },
    derive=_derive_facts,
    layer_keys={"n_layers_per_attn_res_block": layer_keys.entangling},
    hf=Spelling(
        engine="models/inkling2_loop",
        rows=_HF_ROWS
        | {
            "model.llm.middle_cycle_cross_pass_queries{|}": "q_mlp_messages",
            "model.llm.middle_cycle_cross_pass_kv_queries{|}": "k_v_messages",
        }
        | {
            f"model.llm.layers.{{layer}}.controllers.{stored}.{step}_weight{{|}}": (
                f"{name}_message_{step}"
            )
            for name, stored in zip(_MESSAGES, ("attn", "k", "v", "mlp"), strict=True)
            for step in ("down", "gain", "forget")
        },
        forms=_HF_EXPERTS,
        older=(
            _AS_LOADED
            | {
                f"model.layers.{{layer}}.{name}_message_gate.{module}": f"{name}_message_{step}"
                for name in _MESSAGES
                for step, module in _LOADED_GATE.items()
            },
        ),
        state_dict="other",
        assumes=_ENOUGH_ROWS,
        respell=parts.with_hybrid_kinds,
    ),
    gguf=Spelling(
        name="inkling2_loop",
        engine="src/models/inkling2-loop.cpp",
        rows=_GGUF_ROWS
        | {
            f"blk.{{layer}}.loop_{stored}_ctrl_{step}": f"{name}_message_{step}"
            for name, stored in zip(_MESSAGES, ("q", "k", "v", "ffn"), strict=True)
            for step in ("down", "gain", "forget")
        },
        recodings=(
            *_GGUF_TAPS,
            Recoding(
                ("q_mlp_messages", "k_v_messages"),
                _name_message_queries,
                _queries_by_layer,
                _queries_by_kind,
            ),
        ),
        keys={
            **_GGUF_KEYS,
            "loop.start": int_key(_START, required=True),
            "loop.end": int_key(_END, required=True),
            "loop.count": int_key("loop_num_passes", required=True),
            "loop.gate_rank": int_key("loop_gate_rank", required=True),
            # It changes nothing, but that a single pass loads only with it.
            "loop.varying": written(lambda facts: facts["loop_num_passes"] == 1),
        },
        assumes={**gguf.SMALL_EPS, **gguf.A_FULL_LAYER, **_ENOUGH_ROWS},
        head="stored",
    ),
)

FAMILIES = [INKLING2, INKLING2_LOOP]
