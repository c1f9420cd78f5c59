"""Muse Spark's language model: Glimmer's attention, experts in a latent space, gated residuals."""

import numpy as np

from refold.families.muse_glimmer import (
    ATTENTION,
    GGUF_ASSUMES,
    GGUF_KEYS,
    GGUF_QK_NORMS,
    HEAD,
    derive_layer_facts,
)
from refold.spellings import (
    INSIDE,
    Alone,
    Array,
    Config,
    Family,
    Multimodal,
    Recoding,
    Spelling,
    computed,
    float_key,
    gguf,
    hf,
    in_weights,
    int_key,
    parts,
    unused,
    with_rope_parameters,
)

_TEMPERATURE = "residual_gate_temperature"
_LEAST_SQUARE = 1e-3  # of the stream's coefficient
_SATURATED = 17.0  # from here on, a sigmoid is 1 in float32


def _residual_gate(role: str) -> parts.Part:
    return parts.Part(parts.roles(**{role: "hidden"}), {"hidden": "hidden_size"}, (_TEMPERATURE,))


_MIXTURE = (
    parts.in_latent_space(parts.SIGMOID_EXPERTS, "moe_hidden_size"),
    parts.Part(
        parts.roles(parts.Trait.NORM, latent_norm="latent", expert_out_norm="latent"),
        {"latent": "moe_hidden_size"},
    ),
)


def _to_coefficients(facts: Config, gate: Array) -> tuple[Array, Array]:
    """Return what a gate multiplies the stream and the branch by. Their squares add up to 1."""
    logit = gate / np.float32(facts[_TEMPERATURE])
    branch, rest = 1 / (1 + np.exp(-logit)), 1 / (1 + np.exp(logit))
    return np.sqrt(np.maximum(rest * (1 + branch), _LEAST_SQUARE)), branch


def _to_gate(facts: Config, stream: Array, branch: Array) -> tuple[Array]:
    """Return the gate. Where the branch's coefficient is near 1, the stream's shows it better."""
    unclamped = stream**2 > 1.001 * _LEAST_SQUARE
    rest = np.where(unclamped, stream.astype(np.float64) ** 2 / (1 + branch), 1 - branch)
    logit = np.log(np.maximum(branch, np.finfo(np.float32).tiny) / rest)
    return (np.minimum(logit, _SATURATED) * facts[_TEMPERATURE],)


def _as_coefficients(role: str, stream: str, branch: str) -> Recoding:
    loss = "Stored each residual gate as the two coefficients that it gives, in F32."
    return Recoding((role,), (stream, branch), _to_coefficients, _to_gate, loss)


_HF_ROWS = (
    hf.DECODER
    | hf.ROUTER
    | {
        "model.layers.{layer}.self_attn.gate_proj": "q_gate",
        "model.layers.{layer}.post_attention_residual_gate.gate{|}": "attn_residual_gate",
        "model.layers.{layer}.pre_feedforward_layernorm": "mlp_norm",
        "model.layers.{layer}.mlp.pre_expert_proj": "latent_down",
        "model.layers.{layer}.mlp.pre_expert_norm": "latent_norm",
        "model.layers.{layer}.mlp.experts.post_expert_norm": "expert_out_norm",
        "model.layers.{layer}.mlp.post_expert_proj": "latent_up",
        "model.layers.{layer}.post_feedforward_residual_gate.gate{|}": "mlp_residual_gate",
    }
)

MUSE_SPARK = Family(
    name="muse_spark_text",
    architecture="MuseSparkForConditionalGeneration",
    releases=("Muse Spark",),
    tower=parts.decoder(
        (parts.ATTN_NORM, ATTENTION, _residual_gate("attn_residual_gate")),
        (parts.MLP_NORM, parts.dense_where_listed(_MIXTURE), parts.MLP_OUT_NORM),
        _residual_gate("mlp_residual_gate"),
        norms=parts.rms_norms(offset=1.0),
        head=HEAD,
    ),
    defaults={
        "vocab_size": 202048,
        "hidden_size": 8192,
        "intermediate_size": 16384,
        "num_hidden_layers": 62,
        "num_attention_heads": 128,
        "num_key_value_heads": 16,
        "head_dim": 64,
        "hidden_act": "silu",
        "max_position_embeddings": 1048576,
        "rms_norm_eps": 1e-05,
        "post_norm_eps": 1e-08,
        "rope_theta": 500000.0,
        "rope_scaling": None,
        "layer_rope_theta": None,
        "tie_word_embeddings": False,
        "sliding_window": 2048,
        "layer_types": None,
        "mlp_layer_types": None,
        "moe_intermediate_size": 4096,
        "moe_hidden_size": 4096,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
        "routed_scaling_factor": 1.0,
        "residual_gate_temperature": 0.3,
        "final_logit_softcapping": 20.0,
        "qk_scale_factor": 5.4730064863875,
        "output_multiplier": 0.1767766952966369,
    },
    biases={"q k v o": "attention_bias"},
    derive=lambda facts: derive_layer_facts(facts) | parts.mlp_kinds(facts, 0),
    alone=Alone(None),
    hf=Spelling(
        engine="models/muse_spark",
        rows=_HF_ROWS,
        forms={"fused": hf.FUSED_EXPERTS},
        respell=with_rope_parameters,
    ),
    gguf=Spelling(
        name="muse-spark",
        engine="src/models/muse-spark.cpp",
        rows=gguf.DECODER
        | gguf.INTERLEAVED_QK
        | gguf.EXPERTS
        | {
            "blk.{layer}.attn_gate": "q_gate",
            "blk.{layer}.ffn_latent_down": "latent_down",
            "blk.{layer}.ffn_pre_exp_norm": "latent_norm",
            "blk.{layer}.ffn_post_exp_norm": "expert_out_norm",
            "blk.{layer}.ffn_latent_up": "latent_up",
        },
        recodings=(
            _as_coefficients(
                "attn_residual_gate",
                "blk.{layer}.attn_resid_alpha.weight",
                "blk.{layer}.attn_resid_beta.weight",
            ),
            _as_coefficients(
                "mlp_residual_gate",
                "blk.{layer}.ffn_resid_alpha.weight",
                "blk.{layer}.ffn_resid_beta.weight",
            ),
        ),
        constants=GGUF_QK_NORMS,
        keys={
            **GGUF_KEYS,
            **gguf.PLAIN_SIGMOID_ROUTING,
            "moe_latent_size": int_key("moe_hidden_size", required=True),
            "post_norm_epsilon": float_key("post_norm_eps"),
            "rope.freq_base_swa": computed(lambda facts: facts["rope_theta"], float),
        },
        assumes={
            **GGUF_ASSUMES,
            **gguf.ALL_SPARSE,
            "router": in_weights(lambda facts: {"router": facts["output_multiplier"]}),
            _TEMPERATURE: unused(),
        },
        head="stored",
    ),
)

FAMILIES = [MUSE_SPARK]

WRAPPERS = [
    Multimodal(
        name="muse_spark",
        architecture="MuseSparkForConditionalGeneration",
        releases=("Muse Spark",),
        text="muse_spark_text",
        prefixes=INSIDE,
    ),
]
