"""Kimi K3's language model: Kimi Linear with gates of full rank and experts in a latent space.

Each sublayer reads a mix of the earlier blocks of layers. transformers has no class for it.
"""

from dataclasses import replace

import numpy as np

from refold.families.kimi_linear import KIMI_LINEAR, linear_attn_config
from refold.spellings import (
    OUTSIDE,
    Alone,
    Array,
    Config,
    ConfigKey,
    Family,
    Multimodal,
    OwnCode,
    Recoding,
    Spelling,
    float_key,
    gguf,
    hf,
    int_key,
    join,
    kda,
    latent,
    layer_keys,
    mlx,
    parts,
    shaped,
    written,
)

_LOW_RANK_GATE = ("lin_gate_down", "lin_gate_up")
_DELTA = replace(
    parts.KIMI_DELTA,
    roles={
        name: role for name, role in parts.KIMI_DELTA.roles.items() if name not in _LOW_RANK_GATE
    }
    | parts.roles(lin_gate="lin_head* lin_dim | hidden", a_log="padded_head"),
    # The release has a decay for each value of a head, and only the first ones, one a head, count.
    axes={**parts.KIMI_DELTA.axes, "padded_head": lambda f: max(f[kda.HEADS], f[kda.SIZE])},
)
_MIXTURE = (
    parts.in_latent_space(parts.SIGMOID_EXPERTS, "routed_expert_hidden_size"),
    parts.Part(
        parts.roles(parts.Trait.NORM, latent_norm="latent"), {"latent": "routed_expert_hidden_size"}
    ),
    parts.shared_experts(),
)


def _depth_mix(name: str) -> parts.Part:
    """Return the norm and the one row by which a sublayer scores the earlier blocks."""
    return parts.Part(
        parts.roles(parts.Trait.NORM, **{f"{name}_mix_norm": "hidden"})
        | parts.roles(parts.Trait.FLOAT32, **{f"{name}_mix_query": "one | hidden"}),
        {"hidden": "hidden_size", "one": 1},
        ("attn_res_block_size",),
    )


def _as_product(name: str, stored: str) -> Recoding:
    return Recoding(
        (f"{name}_mix_norm", f"{name}_mix_query"),
        (stored,),
        lambda _, norm, query: (norm * query[0],),
        lambda _, product: (np.ones_like(product), product[None]),
        "Multiplied each norm over the earlier blocks into its query, as llama.cpp needs.",
    )


def _to_decay(facts: Config, a_log: Array) -> tuple[Array]:
    return (-np.exp(a_log[: facts[kda.HEADS]].astype(np.float64)),)


def _to_a_log(facts: Config, decay: Array) -> tuple[Array]:
    return (np.pad(np.log(-decay.astype(np.float64)), (0, max(facts[kda.SIZE] - len(decay), 0))),)


def _linear_attn_config(facts: Config) -> Config:
    own = {"gate_lower_bound": facts["gate_lower_bound"], "use_full_rank_gate": True}
    return linear_attn_config(facts) | own


_ALL_BUT_EXPERTS = (
    hf.DECODER
    | kda.HF_ROWS
    | latent.HF_ROWS
    | {
        "model.layers.{layer}.self_attn.A_log{|}": "a_log",
        # One name serves both kinds of layers, and a table needs a key for each role.
        "model.layers.{layer}.self_attn.g_proj": "q_gate",
        "model.layers.{layer+0}.self_attn.g_proj": "lin_gate",
        "model.layers.{layer}.self_attention_res_norm": "attn_mix_norm",
        "model.layers.{layer}.self_attention_res_proj": "attn_mix_query",
        "model.layers.{layer}.mlp_res_norm": "mlp_mix_norm",
        "model.layers.{layer}.mlp_res_proj": "mlp_mix_query",
        "model.output_attn_res_norm": "final_mix_norm",
        "model.output_attn_res_proj": "final_mix_query",
    }
)

KIMI_K3 = Family(
    name="kimi_k3_text",
    architecture="KimiK3ForConditionalGeneration",
    releases=("Kimi K3",),
    own_code=OwnCode(),
    tower=parts.decoder(
        (_depth_mix("attn"), parts.ATTN_NORM),
        parts.When(parts.recurs, _DELTA, (parts.latent_attention(positions=()), parts.LATENT_GATE)),
        (_depth_mix("mlp"), parts.MLP_NORM, parts.dense_where_listed(_MIXTURE)),
        head=(_depth_mix("final"), parts.FINAL_NORM, parts.HEAD),
    ),
    defaults={
        **KIMI_LINEAR.defaults,
        "hidden_act": "situ",
        "activation_situ_beta": 4.0,
        "activation_situ_linear_beta": 25.0,
        "attn_res_block_size": 12,
        "routed_expert_hidden_size": 3584,
        "gate_lower_bound": None,
        "mla_use_output_gate": True,
        "latent_moe_use_norm": True,
    },
    optional={"q_gate": "mla_use_output_gate", "latent_norm": "latent_moe_use_norm"},
    renamed={
        "max_position_embeddings": "max_position_embeddings",
        **KIMI_LINEAR.renamed,
        "linear_attn_config.gate_lower_bound": "gate_lower_bound",
    },
    derive=KIMI_LINEAR.derive,
    layer_keys={**KIMI_LINEAR.layer_keys, "attn_res_block_size": layer_keys.entangling},
    alone=Alone(None),
    hf=Spelling(
        engine="its own code, modeling_kimi_linear.py",
        rows=_ALL_BUT_EXPERTS
        | {
            "model.layers.{layer}.block_sparse_moe.gate": "router",
            "model.layers.{layer}.block_sparse_moe.gate.e_score_correction_bias{|}": "selection_bias",
            "model.layers.{layer}.block_sparse_moe.routed_expert_down_proj": "latent_down",
            "model.layers.{layer}.block_sparse_moe.routed_expert_norm": "latent_norm",
            "model.layers.{layer}.block_sparse_moe.routed_expert_up_proj": "latent_up",
            "model.layers.{layer}.block_sparse_moe.shared_experts.gate_proj": "shared_gate",
            "model.layers.{layer}.block_sparse_moe.shared_experts.up_proj": "shared_up",
            "model.layers.{layer}.block_sparse_moe.shared_experts.down_proj": "shared_down",
        },
        forms={"split": KIMI_LINEAR.spelling("hf").forms["split"]},
        respell=lambda config, facts: config | {kda.SECTION: _linear_attn_config(facts)},
    ),
    gguf=Spelling(
        name="kimi-k3",
        engine="src/models/kimi-k3.cpp",
        rows=gguf.DECODER
        | gguf.EXPERTS
        | kda.GGUF_ROWS
        | latent.GGUF_ROWS
        | {
            "blk.{layer}.attn_gate": "q_gate",
            "blk.{layer}.ssm_g": "lin_gate",
            "blk.{layer}.ffn_routed_down": "latent_down",
            "blk.{layer}.ffn_routed_norm": "latent_norm",
            "blk.{layer}.ffn_routed_up": "latent_up",
        },
        older=(kda.GGUF_LEADING_AXIS,),
        recodings=(
            Recoding(("a_log",), ("blk.{layer}.ssm_a",), _to_decay, _to_a_log),
            _as_product("attn", "blk.{layer}.attn_res_score.weight"),
            _as_product("mlp", "blk.{layer}.ffn_res_score.weight"),
            _as_product("final", "output_res_score.weight"),
        ),
        keys={
            **kda.GGUF_KEYS,
            **gguf.SIGMOID_ROUTING,
            **gguf.LISTED_DENSE,
            "kda.gate_lower_bound": ConfigKey("gate_lower_bound"),  # untyped, since it is negative
            "expert_latent_length": int_key("routed_expert_hidden_size", required=True),
            "attn_res.block_size": int_key("attn_res_block_size", required=True),
            "activation.situ_beta": float_key("activation_situ_beta"),
            "activation.situ_linear_beta": float_key("activation_situ_linear_beta"),
        },
        assumes={**kda.GGUF_ASSUMES, **gguf.SOME_GROUPS},
        head="stored",
    ),
    mlx=Spelling(
        name="kimi_k3",
        engine="models/kimi_k3.py",
        rows=_ALL_BUT_EXPERTS
        | hf.ROUTER
        | hf.SHARED_EXPERTS
        | mlx.EXPERTS
        | latent.MLX_SPLIT_KV
        | {
            "model.layers.{layer}.self_attn.qkv_proj": join("q k v"),
            "model.layers.{layer}.self_attn.qkv_conv.conv": shaped(
                join("conv_q conv_k conv_v"), "... | kernel | 1"
            ),
            "model.layers.{layer}.mlp.e_score_correction_bias{|}": "selection_bias",
            "model.layers.{layer}.mlp.routed_expert_down_proj": "latent_down",
            "model.layers.{layer}.mlp.routed_expert_norm": "latent_norm",
            "model.layers.{layer}.mlp.routed_expert_up_proj": "latent_up",
        },
        prefixes=OUTSIDE,
        types={
            "router": mlx.EIGHT_BITS,
            **dict.fromkeys(("attn_mix_query", "mlp_mix_query", "final_mix_query"), mlx.FLOAT),
        },
        keys={
            "first_k_dense_replace": written(parts.count_leading_dense),
            "linear_attn_config": written(_linear_attn_config),
        },
        assumes=mlx.DENSE_LAYERS_FIRST,
    ),
)

FAMILIES = [KIMI_K3]

WRAPPERS = [
    Multimodal(
        name="kimi_k3",
        architecture="KimiK3ForConditionalGeneration",
        releases=("Kimi K3",),
        text="kimi_k3_text",
        prefixes=OUTSIDE,
    ),
]
