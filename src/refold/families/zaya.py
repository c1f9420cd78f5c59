"""Zyphra's ZAYA1: convolved queries and keys, an MLP for a router, and scaled residuals.

Half of the values are those of the token before. The router may also choose no expert.
"""

from dataclasses import replace

import numpy as np

from refold.spellings import (
    Array,
    Config,
    Family,
    Recoding,
    Spelling,
    computed,
    gguf,
    hf,
    int_key,
    join,
    parts,
    shaped,
    transposed,
    with_rope_by_layer_type,
    with_version_4_keys,
    wrong_if,
)

_F32, _ROUTING = parts.Trait.FLOAT32, parts.Trait.ROUTER | parts.Trait.FLOAT32
_HIDDEN = {"hidden": "hidden_size"}

_ATTENTION = (
    parts.attention(),
    parts.Part(  # its `v` takes the place of the usual one
        parts.roles(v="half_values | hidden", v_before="half_values | hidden")
        | parts.roles(_F32, conv="qk_head dim | kernel", mixing="mixing_kernel | qk_head out dim")
        | parts.roles(mixing_offset="qk_head dim", k_temperature="group"),
        {
            **_HIDDEN,
            "half_values": lambda facts: facts["num_key_value_heads"] * facts["head_dim"] // 2,
            "qk_head": lambda facts: facts["num_attention_heads"] + facts["num_key_value_heads"],
            "group": "num_key_value_heads",
            "dim": "head_dim",
            "out": "head_dim",
            "kernel": "cca_time0",
            "mixing_kernel": "cca_time1",
        },
    ),
    parts.LOCAL_ROTARY,
)
_ROUTER_AXES: dict[str, parts.Size] = {
    **_HIDDEN,
    "state": "router_hidden_size",
    "channel": "router_hidden_size",
    "choice": lambda facts: facts["num_local_experts"] + 1,
}
_ROUTER = (
    parts.Part(
        parts.roles(_ROUTING, router_down="state | hidden", router_first="state | channel")
        | parts.roles(_ROUTING, router_second="state | channel", router_out="choice | channel")
        | parts.roles(parts.Trait.NORM, router_norm="state")
        | parts.roles(_ROUTING, selection_bias="choice"),
        _ROUTER_AXES,
    ),
    # It adds the state of the router before it.
    parts.When(parts.LAYER, parts.Part(parts.roles(router_carry="state"), _ROUTER_AXES)),
)
_EXPERTS = replace(
    parts.experts(), roles={n: p for n, p in parts.experts().roles.items() if n != "router"}
)


def _residual_roles(name: str) -> tuple[str, ...]:
    """Return the roles of `(branch + offset) * scale + (stream + offset) * scale`."""
    kinds = ("scale", "offset")
    return tuple(f"{name}_{term}_{kind}" for term in ("branch", "stream") for kind in kinds)


def _scaled_residual(name: str) -> parts.Part:
    return parts.Part(parts.roles(**dict.fromkeys(_residual_roles(name), "hidden")), _HIDDEN)


def _sum_offsets(_: Config, *roles: Array) -> tuple[Array, ...]:
    branch, branch_offset, stream, stream_offset = roles
    return branch, stream, branch_offset * branch + stream_offset * stream


def _share_offset(_: Config, branch: Array, stream: Array, offset: Array) -> tuple[Array, ...]:
    """Give each channel's offset to the term that has the larger scale."""
    in_branch = np.abs(branch) > np.abs(stream)
    share = np.where(offset, offset / np.where(in_branch, branch, stream), 0)
    return branch, share * in_branch, stream, share * ~in_branch


def _with_one_offset(name: str, *stored: str) -> Recoding:
    loss = "Added up the two offsets of each residual, since llama.cpp has one."
    return Recoding(_residual_roles(name), stored, _sum_offsets, _share_offset, loss)


def _derive_facts(facts: Config) -> Config:
    sets = facts.get("rope_parameters") or {}
    stated = {kind: sets[own] for kind, own in parts.HYBRID_KINDS.items() if own in sets}
    whole = {"partial_rotary_factor": 1.0, "rope_local_rotary_factor": None} if stated else {}
    rope = whole | with_version_4_keys({"rope_parameters": stated})
    kinds = facts["layer_types"] or [parts.FULL] * facts["num_hidden_layers"]
    return rope | parts.local_rope(facts | rope) | {"layer_types": parts.from_hybrid_kinds(kinds)}


def _respell(config: Config, facts: Config) -> Config:
    config = with_rope_by_layer_type(config, facts)
    sets = {parts.HYBRID_KINDS[kind]: rope for kind, rope in config["rope_parameters"].items()}
    return parts.with_hybrid_kinds(config | {"rope_parameters": sets}, facts)


ZAYA = Family(
    name="zaya",
    architecture="ZayaForCausalLM",
    own_cache=True,
    releases=("ZAYA1",),
    tower=parts.decoder(
        (parts.ATTN_NORM, _ATTENTION, _scaled_residual("attn")),
        (parts.MLP_NORM, _ROUTER, _EXPERTS, _scaled_residual("mlp")),
        embedding=(
            parts.EMBEDDING,
            parts.Part(parts.roles(embed_scale="hidden", embed_offset="hidden"), _HIDDEN),
        ),
    ),
    defaults={
        "vocab_size": 262272,
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "hidden_act": "silu",
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-05,
        "rope_theta": 5000000.0,
        "rope_scaling": None,
        "partial_rotary_factor": 0.5,
        "rope_local_base_freq": 10000.0,
        "rope_local_scaling": None,
        "rope_local_rotary_factor": 0.5,
        "tie_word_embeddings": True,
        "sliding_window": None,
        "layer_types": None,
        "cca_time0": 2,
        "cca_time1": 2,
        "moe_intermediate_size": 2048,
        "num_local_experts": 16,
        "num_experts_per_tok": 1,
        "router_hidden_size": 256,
    },
    biases={
        "q k v v_before o": "attention_bias",
        "head": "lm_head_bias",
        "conv router_down router_first router_second": True,
    },
    renamed={"num_experts": "num_local_experts"},
    derive=_derive_facts,
    hf=Spelling(
        engine="models/zaya",
        rows=hf.DECODER
        | {
            "model.input_hidden_states_scale{|}": "embed_scale",
            "model.input_hidden_states_bias{|}": "embed_offset",
            "model.layers.{layer}.self_attn.qkv_proj.q_proj": "q",
            "model.layers.{layer}.self_attn.qkv_proj.k_proj": "k",
            "model.layers.{layer}.self_attn.qkv_proj.v_proj_current": "v",
            "model.layers.{layer}.self_attn.qkv_proj.v_proj_delayed": "v_before",
            "model.layers.{layer}.self_attn.qkv_proj.conv_qk_depthwise": shaped(
                "conv", "... | 1 | kernel"
            ),
            "model.layers.{layer}.self_attn.qkv_proj.conv_qk_grouped": shaped(
                transposed("mixing"), "qk_head out | dim | mixing_kernel"
            ),
            "model.layers.{layer}.self_attn.qkv_proj.conv_qk_grouped.bias{|}": "mixing_offset",
            "model.layers.{layer}.self_attn.qk_norm.temp{|}": "k_temperature",
            "model.layers.{layer}.mlp.gate.down_proj": "router_down",
            "model.layers.{layer}.mlp.gate.router_states_scale{|}": "router_carry",
            "model.layers.{layer}.mlp.gate.router_mlp.norm": "router_norm",
            "model.layers.{layer}.mlp.gate.router_mlp.fc1": "router_first",
            "model.layers.{layer}.mlp.gate.router_mlp.fc2": "router_second",
            "model.layers.{layer}.mlp.gate.router_mlp.out_proj": "router_out",
            "model.layers.{layer}.mlp.gate.balancing_biases{|}": "selection_bias",
        }
        | {
            f"model.layers.{{layer}}.{module}.{parameter}{{|}}": role
            for module, name in (
                ("post_attention_residual_scale", "attn"),
                ("post_mlp_residual_scale", "mlp"),
            )
            for parameter, role in zip(
                ("hidden_states_scale", "hidden_states_bias", "residual_scale", "residual_bias"),
                _residual_roles(name),
                strict=True,
            )
        },
        forms={"fused": hf.FUSED_EXPERTS},
        respell=_respell,
    ),
    gguf=Spelling(
        name="zaya1",
        engine="src/models/zaya1.cpp",
        rows=gguf.DECODER
        | gguf.EXPERTS
        | gguf.FUSED_EXPERTS
        | {
            "res_scale_in": "embed_scale",
            "res_scale_in.bias{|}": "embed_offset",
            "blk.{layer}.attn_v": join("v v_before"),
            "blk.{layer}.ssm_conv1d": "conv",
            "blk.{layer}.cca_conv_grp": shaped("mixing", "mixing_kernel | qk_head | out | dim"),
            "blk.{layer}.cca_conv_grp.bias{|}": "mixing_offset",
            "blk.{layer}.cca_temp": "k_temperature",
            "blk.{layer}.ffn_gate_inp": "router_down",
            "blk.{layer}.ffn_router_eda": "router_carry",
            "blk.{layer}.ffn_router_norm": "router_norm",
            "blk.{layer}.ffn_router_fc1": "router_first",
            "blk.{layer}.ffn_router_fc2": "router_second",
            "blk.{layer}.ffn_router_out": "router_out",
        },
        recodings=(
            _with_one_offset(
                "attn",
                "blk.{layer}.attn_res_scale_hs.weight",
                "blk.{layer}.attn_resid_scale.weight",
                "blk.{layer}.attn_resid_scale.bias",
            ),
            _with_one_offset(
                "mlp",
                "blk.{layer}.ffn_res_scale_hs.weight",
                "blk.{layer}.ffn_resid_scale.weight",
                "blk.{layer}.ffn_resid_scale.bias",
            ),
        ),
        keys={
            **gguf.EXPERT_SIZES,
            "feed_forward_length": None,
            "ssm.conv_kernel": computed(2),
            "router_hidden_size": int_key("router_hidden_size", required=True),
        },
        assumes={
            "num_key_value_heads": wrong_if(
                lambda facts: facts["num_key_value_heads"] != 2, "needs two key/value heads"
            )
        },
        biases="",
    ),
)

FAMILIES = [ZAYA]
