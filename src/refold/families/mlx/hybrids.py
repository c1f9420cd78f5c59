"""mlx-lm's families with recurrent layers."""

import math
from dataclasses import replace
from operator import itemgetter

from refold.families.common.multimodal import OUTSIDE
from refold.families.mlx.dense import period, periodic, rope_parameters
from refold.families.mlx.mixtures import COUNTED_DENSE, DENSE_FIRST
from refold.families.mlx.spelling import ANY_SCALING, EVEN_HEADS, InMlx
from refold.model.config import ABSENT, Config
from refold.model.mapping.table import Table
from refold.model.parts.positions import FULL

_LINEAR = "linear_attention"
_NO_LIMIT = {"time_step_limit": lambda facts: facts.get("time_step_limit") or [0.0, 1e30]}
_DENSE_GRANITE: Table = {
    f"model.layers.{{layer}}.mlp.{role}_proj": role for role in ("gate", "up", "down")
}


def _layers_of(facts: Config, kind: str) -> list[int]:
    """Return the numbers of these layers, counting from one."""
    return [number for number, own in enumerate(facts["layer_types"], 1) if own == kind]


def _kda(facts: Config) -> Config:
    return {
        "kda_layers": _layers_of(facts, _LINEAR),
        "full_attn_layers": _layers_of(facts, FULL),
        "num_heads": facts["linear_num_heads"],
        "head_dim": facts["linear_head_dim"],
        "short_conv_kernel_size": facts["linear_conv_kernel_dim"],
    }


_ONE_GROUP = {
    "it normalises all groups of a Mamba layer together": lambda facts: facts["mamba_n_groups"] > 1
}
_MAMBA = InMlx({"rms_norm_eps": 1e-5})
_DELTA_NET = InMlx(
    periodic(_LINEAR),
    {"full_attention_interval": period},
    scalings=ANY_SCALING,
    shifts_norms=True,
    eight_bits="router shared_router",
)
_QWEN_3_5 = replace(
    _DELTA_NET,
    keys={**_DELTA_NET.keys, "rope_parameters": rope_parameters},
    model_type="qwen3_5",
    wrapped=OUTSIDE,
)

SPELLINGS = {
    "mamba": _MAMBA,
    "falcon_mamba": _MAMBA,
    "mamba2": replace(
        _MAMBA,
        keys={
            **_NO_LIMIT,
            "intermediate_size": lambda facts: facts["mamba_n_heads"] * facts["mamba_d_head"],
            "time_step_rank": lambda facts: math.ceil(facts["hidden_size"] / 16),
        },
        limits=_ONE_GROUP,
    ),
    "jamba": InMlx(
        {
            **EVEN_HEADS,
            "expert_layer_offset": lambda f: -f["expert_layer_offset"] % f["expert_layer_period"],
        },
        {"layer_types": ABSENT},
        eight_bits="router",
        warnings={
            "mlx-lm scales the weights of the chosen experts to a sum of one, and transformers "
            "does not, so the logits differ.": lambda facts: (
                facts["num_experts_per_tok"] < facts["num_local_experts"]
            )
        },
    ),
    "granitemoehybrid": InMlx(
        EVEN_HEADS,
        {
            **_NO_LIMIT,
            "layer_types": lambda facts: [
                "attention" if kind in (FULL, "attention") else "mamba"
                for kind in facts["layer_types"]
            ],
            "position_embedding_type": lambda facts: facts["position_embedding_type"] or "nope",
        },
        rows=_DENSE_GRANITE,
        limits=_ONE_GROUP,
        eight_bits="router",
    ),
    "nemotron_h": InMlx(
        keys={"attention_bias": False, "mamba_proj_bias": lambda f: bool(f.get("use_bias"))},
        head="stored",
        renamed={"switch_mlp.up_proj": "switch_mlp.fc1", "switch_mlp.down_proj": "switch_mlp.fc2"},
        floats="router",
    ),
    "lfm2": InMlx(EVEN_HEADS, {"block_dim": itemgetter("hidden_size")}, head="tied"),
    "lfm2_moe": InMlx(
        EVEN_HEADS,
        head="tied",
        renamed={".w1": ".gate_proj", ".w3": ".up_proj", ".w2": ".down_proj"},
        eight_bits="router",
    ),
    "kimi_linear": InMlx(
        DENSE_FIRST,
        {**COUNTED_DENSE, "linear_attn_config": _kda, "rope_theta": 10000.0, "mla_use_nope": True},
        renamed={
            "block_sparse_moe.gate.e_score": "mlp.e_score",
            "block_sparse_moe": "mlp",
            "_conv1d": "_conv.conv",
        },
        eight_bits="router",
    ),
    "qwen3_next": replace(
        _DELTA_NET,
        keys={**_DELTA_NET.keys, "intermediate_size": lambda f: f.get("intermediate_size", 1)},
    ),
    "qwen3_5_text": _QWEN_3_5,
    "qwen3_5_moe_text": replace(_QWEN_3_5, model_type="qwen3_5_moe"),
}
