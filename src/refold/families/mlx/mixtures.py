"""mlx-lm's mixtures of experts."""

from dataclasses import replace
from operator import itemgetter

from refold.families.common.hf import MLP
from refold.families.common.mixtures import projections
from refold.families.common.multimodal import OUTSIDE
from refold.families.mlx.dense import BOTH_KINDS, LLAMA, NO_BIAS, rope_parameters
from refold.families.mlx.spelling import ANY_SCALING, EVEN_HEADS, InMlx, usual
from refold.model.config import ABSENT, LOCAL_ROPE, Config
from refold.model.mapping.table import stack, under
from refold.model.part import Formula
from refold.model.parts.feed_forward import LEADING_DENSE, MLP_KINDS, mlp_kinds
from refold.model.parts.positions import FULL, SLIDING


def _leading_dense(facts: Config) -> int:
    return int([*facts[MLP_KINDS], "sparse"].index("sparse"))


def _sparse_layers(facts: Config) -> list[int]:
    return [int(kind == "sparse") for kind in facts[MLP_KINDS]]


def _of_the_last_layer(key: str) -> Formula:
    return lambda facts: facts["per_layer_config"][facts["num_hidden_layers"] - 1][key]


def _rope_of_each_layer(key: str) -> Formula:
    return lambda f: [f[LOCAL_ROPE[key] if kind == SLIDING else key] for kind in f["layer_types"]]


_FULL_LAYERS = {
    "global_head_dim": _of_the_last_layer("head_dim"),
    "num_global_key_value_heads": _of_the_last_layer("num_key_value_heads"),
}
DENSE_FIRST = {MLP_KINDS: lambda f: mlp_kinds(f | {MLP_KINDS: None}, _leading_dense(f))[MLP_KINDS]}
COUNTED_DENSE = {LEADING_DENSE: _leading_dense}
_SIGMOID = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_DEEPSEEK = InMlx(
    usual("rope_interleave"), _SIGMOID, scalings=ANY_SCALING, head="stored", floats="router"
)
_LISTED = replace(
    _DEEPSEEK,
    fixed=usual("rope_interleave mlp_bias") | DENSE_FIRST,
    keys=_SIGMOID | COUNTED_DENSE | {"moe_layer_freq": 1},
)
_GLM = InMlx(head="stored", floats="router")
_MIMO_KEYS = {
    **_SIGMOID,
    "hybrid_layer_pattern": lambda facts: [int(kind == SLIDING) for kind in facts["layer_types"]],
    "moe_layer_freq": _sparse_layers,
    "add_swa_attention_sink_bias": True,
    "add_full_attention_sink_bias": False,
    "n_shared_experts": None,
    "sliding_window_size": itemgetter("sliding_window"),
    "layernorm_epsilon": itemgetter("rms_norm_eps"),
    "swa_rope_theta": itemgetter("rope_local_base_freq"),
    "swa_num_attention_heads": itemgetter("num_attention_heads"),
    "swa_num_key_value_heads": lambda facts: 2 * facts["num_key_value_heads"],
    "swa_head_dim": itemgetter("head_dim"),
    "swa_v_head_dim": itemgetter("v_head_dim"),
}
_ROTARY_SIZE = {"rotary_dim": lambda facts: int(facts["head_dim"] * facts["partial_rotary_factor"])}
_STEP_KEYS = {  # those of the release
    "num_attention_groups": itemgetter("num_key_value_heads"),
    "attention_other_setting": lambda facts: {
        "num_attention_heads": facts["num_sliding_attention_heads"],
        "num_attention_groups": facts["num_key_value_heads"],
    },
    "rope_parameters": ABSENT,
    "rope_theta": _rope_of_each_layer("rope_theta"),
    "partial_rotary_factors": _rope_of_each_layer("partial_rotary_factor"),
    "rope_scaling": itemgetter("rope_scaling"),
    "yarn_only_types": [FULL],
    "moe_num_experts": itemgetter("num_local_experts"),
    "moe_top_k": itemgetter("num_experts_per_tok"),
    "moe_layers_enum": lambda f: ",".join(str(i) for i, on in enumerate(_sparse_layers(f)) if on),
    "norm_expert_weight": True,
    "use_head_wise_attn_gate": True,
}
_STEP_ROWS = {
    "gate.gate": "router",
    "gate.router_bias{|}": "selection_bias",
    **{name: stack(role) for name, role in projections("switch_mlp.", "expert_").items()},
    **projections("share_expert.", "shared_"),
}

SPELLINGS = {
    "mixtral": InMlx(EVEN_HEADS),
    "olmoe": replace(LLAMA, fixed=usual("clip_qkv")),
    "phimoe": InMlx(EVEN_HEADS | {"attention_bias": True, "lm_head_bias": True}, head="stored"),
    "qwen2_moe": InMlx(
        EVEN_HEADS | usual("qkv_bias norm_topk_prob decoder_sparse_step mlp_only_layers"),
        head="stored",
    ),
    "qwen3_moe": InMlx(NO_BIAS, eight_bits="router"),
    "granitemoe": replace(LLAMA, fixed=EVEN_HEADS, eight_bits="router o expert_down head"),
    "gpt_oss": InMlx(
        usual("attention_bias swiglu_limit swiglu_alpha"),
        scalings=ANY_SCALING,
        windows=True,
        head="stored",
        experts="experts",
        eight_bits="router",
        limits=BOTH_KINDS,
    ),
    "afmoe": InMlx(
        NO_BIAS, scalings=ANY_SCALING, windows=True, experts="experts", eight_bits="router"
    ),
    "dots1": replace(LLAMA, experts="experts", floats="router"),
    "exaone_moe": replace(
        LLAMA,
        keys={"is_moe_layer": lambda facts: list(map(bool, _sparse_layers(facts)))},
        windows=True,
        renamed={"mlp.e_score": "mlp.gate.e_score"},
        floats="router",
    ),
    "laguna": InMlx(
        NO_BIAS | usual("moe_apply_router_weight_on_input") | {"gating": True},
        scalings=ANY_SCALING,
        windows=True,
        renamed={"mlp.experts.e_score": "mlp.gate.e_score"},
        rows={"model.layers.{layer}.mlp.gate.proj": "router"},
        eight_bits="router",
        limits={"it needs a layer with full attention": lambda f: FULL not in f["layer_types"]},
    ),
    "glm4_moe": _GLM,
    "solar_open": replace(_GLM, keys={LEADING_DENSE: 0, "intermediate_size": 1}),
    "minimax_m2": InMlx(keys={"shared_intermediate_size": 0, **_ROTARY_SIZE}, eight_bits="router"),
    "minimax_m3_vl_text": InMlx(
        keys={"rope_parameters": rope_parameters, **_ROTARY_SIZE}
        | {"use_qk_norm": True, "use_gemma_norm": True},
        scalings=ANY_SCALING,
        eight_bits="router",
        model_type="minimax_m3_vl",
        wrapped=OUTSIDE,
    ),
    "step3p5": InMlx(
        usual("attention_bias mlp_bias rope_local_scaling")
        | {"query_pre_attn_scalar": itemgetter("head_dim")},
        _STEP_KEYS,
        scalings=ANY_SCALING,
        windows=True,
        head="stored",
        rows=under(MLP, _STEP_ROWS),
        shifts_norms=True,
        eight_bits="router",
        limits={"it needs a layer with experts": lambda facts: "sparse" not in facts[MLP_KINDS]},
    ),
    "deepseek_v2": InMlx(
        usual("norm_topk_prob mlp_bias"),
        scalings=("yarn",),
        head="stored",
        splits_latent=False,
        floats="router",
        limits={"it needs YaRN": lambda facts: not facts["rope_scaling"]},
    ),
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": _LISTED,
    "glm4_moe_lite": _LISTED,
    "glm_moe_dsa": replace(
        _LISTED,
        keys={**_LISTED.keys, "rope_parameters": rope_parameters},
        limits={
            "it needs an indexer in every layer": lambda facts: (
                "shared" in (facts["indexer_types"] or ())
            )
        },
    ),
    "mistral4": replace(LLAMA, keys={"rope_parameters": rope_parameters}, head="stored"),
    "mimo_v2_flash": InMlx(
        NO_BIAS | usual("rope_local_scaling rope_local_rotary_factor"),
        _MIMO_KEYS,
        {"sliding_window_size": "sliding_window"},  # transformers would add one to it
        windows=True,
        head="stored",
        floats="router",
        limits=BOTH_KINDS,
    ),
    "gemma4_text": InMlx(
        NO_BIAS | usual("use_bidirectional_attention per_layer_config") | _FULL_LAYERS,
        {"per_layer_config": ABSENT, **_FULL_LAYERS},
        scalings=(*ANY_SCALING, "proportional"),
        windows=True,
        experts="experts.switch_glu",
        eight_bits="router",
    ),
    "llama4_text": InMlx(
        usual("moe_layers no_rope_layers no_rope_layer_interval"),
        scalings=ANY_SCALING,
        head="stored",
        experts="experts",
        model_type="llama4",
        limits={"it gives a token only one expert": lambda f: f["num_experts_per_tok"] != 1},
        wrapped=OUTSIDE,
    ),
}
