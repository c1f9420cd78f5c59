"""mlx-lm's families without experts or recurrent layers."""

from dataclasses import replace
from operator import itemgetter

from refold.families.common.hf import MLP
from refold.families.common.multimodal import INSIDE
from refold.families.mlx.spelling import ANY_SCALING, EVEN_HEADS, InMlx, usual
from refold.model.config import Config, rope_type
from refold.model.mapping.table import scalar
from refold.model.parts.positions import FULL, SLIDING, full_every


def rope_parameters(facts: Config) -> Config:
    """Return the rotary facts as transformers 5 spells them."""
    scaling, fraction = facts["rope_scaling"] or {}, facts["partial_rotary_factor"]
    stated = {"rope_type": rope_type(scaling), "rope_theta": facts["rope_theta"]}
    return scaling | stated | ({} if fraction == 1 else {"partial_rotary_factor": fraction})


def period(facts: Config) -> int:
    """Return how many layers there are up to the first with full attention."""
    return [*facts["layer_types"], FULL].index(FULL) + 1


def periodic(others: str = SLIDING) -> Config:
    return {"layer_types": lambda f: full_every(period(f), f | {"layer_types": None}, others)}


def _local_or_global(facts: Config) -> str | None:
    kinds = "".join("L" if kind == SLIDING else "G" for kind in facts["layer_types"])
    return kinds if facts["sliding_window"] else None


LLAMA = InMlx(scalings=ANY_SCALING)
NO_BIAS = usual("attention_bias")
BOTH_KINDS = {
    "it needs a layer with a sliding window and one without": lambda facts: (
        not {SLIDING, FULL} <= set(facts["layer_types"])
    )
}
_PERIODIC = {"sliding_window_pattern": period}
_GEMMA_3 = usual("attn_logit_softcapping final_logit_softcapping rope_local_scaling")
_ONE_WAY = usual("use_bidirectional_attention")
_GPT = usual("scale_attn_weights scale_attn_by_inverse_layer_idx add_cross_attention")
_OTHER_GELU = "mlx-lm computes this model's GELU by another formula, which moves logits slightly."
_ALWAYS = {_OTHER_GELU: lambda _: True}

SPELLINGS = {
    "llama": LLAMA,
    "mistral": LLAMA,
    "smollm3": LLAMA,
    "seed_oss": LLAMA,
    "olmo2": LLAMA,
    "qwen2": replace(LLAMA, fixed=EVEN_HEADS),
    "qwen3": replace(LLAMA, fixed=NO_BIAS),
    "granite": replace(LLAMA, fixed=EVEN_HEADS, eight_bits="o down head"),
    "ministral3": replace(LLAMA, keys={"rope_parameters": rope_parameters}, windows=True),
    "olmo3": replace(
        LLAMA,
        fixed={"rope_local_base_freq": itemgetter("rope_theta"), "rope_local_scaling": None},
        windows=True,
        limits=BOTH_KINDS,
    ),
    "apertus": replace(
        LLAMA,
        fixed=EVEN_HEADS | NO_BIAS,
        keys={"mlp_bias": False, "post_norm": False, "qk_norm": True},
        rows={
            MLP + "act_fn.alpha_p{|}": scalar("xielu_alpha_p"),
            MLP + "act_fn.alpha_n{|}": scalar("xielu_alpha_n"),
        },
    ),
    "exaone4": replace(LLAMA, keys={"sliding_window_pattern": _local_or_global}, windows=True),
    "ernie4_5": InMlx(),
    "hunyuan_v1_dense": InMlx(
        scalings=("dynamic",),
        limits={
            "it takes dynamic rope scaling only with an alpha": lambda facts: (
                facts["rope_scaling"] and "alpha" not in facts["rope_scaling"]
            )
        },
    ),
    "cohere": InMlx(EVEN_HEADS, head="tied"),
    "cohere2": InMlx(periodic(), _PERIODIC, windows=True, head="tied", limits=BOTH_KINDS),
    "gemma": InMlx(NO_BIAS, head="tied", warnings=_ALWAYS),
    "gemma2": InMlx(
        NO_BIAS,
        head="tied",
        limits={
            "it always caps the logits": lambda facts: (
                not (facts["attn_logit_softcapping"] and facts["final_logit_softcapping"])
            )
        },
    ),
    "gemma3_text": InMlx(
        NO_BIAS | _GEMMA_3 | _ONE_WAY | periodic(),
        _PERIODIC,
        scalings=ANY_SCALING,
        windows=True,
        limits=BOTH_KINDS,
    ),
    "gemma3n_text": InMlx(
        NO_BIAS | usual("rope_scaling rope_local_scaling"),
        windows=True,
        head="tied",
        model_type="gemma3n",
        wrapped=INSIDE,
        needs_unused=True,
        limits=BOTH_KINDS,
    ),
    "glm": InMlx({"partial_rotary_factor": 1.0}),
    "glm4": InMlx(head="stored"),
    "gpt2": InMlx(
        _GPT | {"intermediate_size": lambda facts: 4 * facts["hidden_size"]},
        {"n_ctx": itemgetter("max_position_embeddings")},
        head="tied",
        renamed={"transformer.": "model."},
    ),
    "gpt_bigcode": InMlx(_GPT | {"multi_query": True}, warnings=_ALWAYS),
    "gpt_neox": InMlx(
        NO_BIAS | {"intermediate_size": lambda facts: 4 * facts["hidden_size"]},
        head="stored",
        renamed={
            "gpt_neox.layers.": "model.h.",
            "gpt_neox.": "model.",
            "embed_out": "model.embed_out",
        },
        warnings=_ALWAYS,
    ),
    "minicpm3": InMlx(
        {"v_head_dim": EVEN_HEADS["head_dim"]},
        scalings=("longrope",),
        splits_latent=False,
        limits={"it needs LongRoPE": lambda facts: not facts["rope_scaling"]},
    ),
    "muse_glimmer_text": InMlx(
        NO_BIAS,
        windows=True,
        model_type="muse_glimmer",
        limits={"it always caps the logits": lambda facts: not facts["final_logit_softcapping"]},
    ),
    "nemotron": InMlx(scalings=("linear",)),
    "phi": InMlx(EVEN_HEADS | usual("qk_layernorm"), head="stored"),
    "phi3": InMlx(EVEN_HEADS, scalings=("linear", "longrope")),
    "stablelm": InMlx(head="stored"),
    "starcoder2": InMlx(EVEN_HEADS | usual("use_bias"), warnings=_ALWAYS),
    "youtu": replace(
        LLAMA,
        keys={"rope_traditional": itemgetter("rope_interleave")},
        splits_latent=False,
        model_type="youtu_llm",
    ),
}
