"""Nemotron-H: each layer is one mixer, be it Mamba2, attention, an MLP or experts."""

from dataclasses import replace

from refold.families.common import mamba
from refold.families.common.defaults import defaults
from refold.families.common.gguf import MLP_NORM_AFTER_ATTENTION, PAIRS, InGguf, Limit
from refold.families.common.gguf_keys import EXPERTS, ROUTING, Keys
from refold.families.common.gguf_layers import KV_HEADS, by_layer, has_one_size
from refold.families.common.hf import InHf
from refold.model.config import Config
from refold.model.family import Family
from refold.model.mapping.config_map import Facts, whole, written, zero_is
from refold.model.mapping.table import Rows, Table, stack, under
from refold.model.part import When, of_kind
from refold.model.parts import mamba as parts
from refold.model.parts.attention import attention
from refold.model.parts.decoder import decoder
from refold.model.parts.feed_forward import experts, mlp, shared_expert
from refold.model.parts.latent_experts import in_latent_space
from refold.model.parts.norms import ATTN_NORM, MLP_NORM
from refold.model.parts.positions import FULL
from refold.model.parts.recurrent import LINEAR, recurs

_PATTERN, _SHARED = "hybrid_override_pattern", "moe_shared_expert_intermediate_size"
_LATENT, _KV = "moe_latent_size", "num_key_value_heads"
_KINDS = {"M": LINEAR, "*": FULL, "-": "mlp", "E": "moe"}
_ROUTING = {"routed_scaling_factor": 1.0, "n_group": 1, "topk_group": 1, "norm_topk_prob": True}
_attends = of_kind((FULL, "attention"))

_ATTENTION = attention(positions=())
_EXPERTS = experts(gated=False, selection_bias=True, scoring_func="sigmoid")
_EXPERTS = replace(_EXPERTS, facts=(*_EXPERTS.facts, *_ROUTING))
_MIXTURE = (
    When(_LATENT, in_latent_space(_EXPERTS, _LATENT), _EXPERTS),
    shared_expert(_SHARED, gated=False),
)
_FEED_FORWARD = When(of_kind("moe"), _MIXTURE, mlp(gated=False))

_ATTENTION_ROWS = {f"{role}_proj": role for role in "qkvo"}
_MIXTURE_ROWS = {
    "gate": "router",
    "gate.e_score_correction_bias{|}": "selection_bias",
    "fc1_latent_proj": "latent_down",
    "fc2_latent_proj": "latent_up",
    "shared_experts.up_proj": "shared_up",
    "shared_experts.down_proj": "shared_down",
}
_MIXER = {**mamba.MIXER_2, **_ATTENTION_ROWS, "up_proj": "up", "down_proj": "down", **_MIXTURE_ROWS}
_FORMS: dict[str, Table] = {
    "split": {f"experts.{{expert}}.{side}_proj": f"expert_{side}" for side in ("up", "down")},
    "fused": {f"experts.{side}_proj{{|}}": stack(f"expert_{side}") for side in ("up", "down")},
}
# The one prediction layer is stored as two: attention, and then experts.
_FIRST, _SECOND = "mtp.layers.{prediction}.", "mtp.layers.{prediction+1}."
_PREDICTION = {
    **under(_FIRST, {"enorm": "next_embed_norm", "hnorm": "next_hidden_norm"}),
    **under(_FIRST, {"eh_proj": "next_join", "norm": "attn_norm"}),
    **under(f"{_FIRST}mixer.", _ATTENTION_ROWS),
    **under(_SECOND, {"norm": "mlp_norm", "final_layernorm": "next_final_norm"}),
    **under(f"{_SECOND}mixer.", _MIXTURE_ROWS),
}


def _expert_rows(form: str, root: str = "backbone") -> Rows:
    rows = _FORMS[form]
    return under(f"{root}.layers.{{layer}}.mixer.", rows) | under(f"{_SECOND}mixer.", rows)


_IN_MEMORY = {**mamba.backbone(_MIXER, "model"), **_PREDICTION}
_HF = InHf(
    {**mamba.backbone(_MIXER), **_PREDICTION},
    {form: _expert_rows(form) for form in _FORMS},
    older=tuple(_IN_MEMORY | _expert_rows(form, "model") for form in _FORMS),
)


def _gguf(name: str, letter: str, width: str, keys: Keys) -> InGguf:
    """llama.cpp tells a layer's kind by which of two sizes is 0."""

    def widths(sizes: list[int], _: Facts) -> Config:
        return {"_widths": sizes} | ({width: max(sizes)} if any(sizes) else {})

    def kinds(heads: list[int], facts: Facts) -> Config:
        layers = zip(facts["_widths"], heads, strict=True)
        pattern = "".join(letter if wide else "*" if kv else "M" for wide, kv in layers)
        return {_PATTERN: pattern, _KV: max(heads) or facts["num_attention_heads"]}

    feeds = of_kind(_KINDS[letter])
    sizes = {
        "feed_forward_length": by_layer(lambda f: f[width] if feeds(f) else 0, widths),
        KV_HEADS: by_layer(lambda f: f[_KV] if _attends(f) else 0, kinds),
        "rope.scaling.finetuned": written(False),
    }
    latent = {f"blk.{{layer}}.ffn_{role}": role for role in ("latent_down", "latent_up")}
    mixed = Limit(
        lambda facts: {"moe", "mlp"} <= set(facts["layer_types"]),
        "has MLPs or experts, and this model has both",
    )
    return replace(
        mamba.GGUF_2,
        name=name,
        rows={**mamba.GGUF_2.rows, **PAIRS, **MLP_NORM_AFTER_ATTENTION, **latent},
        keys={**mamba.GGUF_2.keys, **sizes, **keys},
        biases=f"{mamba.GGUF_2.biases} up down",
        limits=(*mamba.GGUF_2.limits, mixed),
        claims=has_one_size,
        when=lambda facts: ("moe" in facts["layer_types"]) == (letter == "E"),
    )


_MOE_KEYS = {**EXPERTS, **ROUTING, "expert_shared_count": written(1)}
_MOE_KEYS |= {"expert_shared_feed_forward_length": whole(_SHARED, required=True)}
_MOE_KEYS |= {_LATENT: zero_is(None, whole(_LATENT))}


def _derived(facts: Config) -> Config:
    kinds = facts["layer_types"] or [_KINDS[letter] for letter in facts[_PATTERN] or "ME*-"]
    return {"layer_types": kinds, "num_hidden_layers": len(kinds), _PATTERN: None}


NEMOTRON_H = Family(
    "nemotron_h",
    "NemotronHForCausalLM",
    decoder(
        (ATTN_NORM, When(recurs, parts.MAMBA2, When(_attends, _ATTENTION, _FEED_FORWARD))),
        prediction=("num_nextn_predict_layers", (ATTN_NORM, _ATTENTION, MLP_NORM, _MIXTURE)),
    ),
    defaults(without="rope_theta rope_scaling", vocab=131072, ff=21504, layers=4, context=4096)
    | defaults(mamba.DEFAULTS_2, kv_heads=8, head_dim=128, rms_norm_eps=1e-5, hidden_act="relu2")
    | defaults(_ROUTING, experts=8, top_k=2, expert_ff=7688, num_nextn_predict_layers=0)
    | {parts.STATE: 128, parts.HEAD_SIZE: 64, parts.GROUPS: 8, "mamba_hidden_act": "silu"}
    | {"layer_types": None, _PATTERN: None, _SHARED: 7688, _LATENT: None},
    (
        _HF,
        _gguf("nemotron_h", "-", "intermediate_size", {}),
        _gguf("nemotron_h_moe", "E", "moe_intermediate_size", _MOE_KEYS),
    ),
    biases={"up down shared_up shared_down latent_down latent_up": "mlp_bias"}
    | {**mamba.biases_2("use_bias")},
    renamed={**mamba.RENAMED, "layers_block_type": "layer_types", "mlp_hidden_act": "hidden_act"}
    | {"mamba_num_heads": parts.HEADS, "mamba_head_dim": parts.HEAD_SIZE, "n_groups": parts.GROUPS}
    | {"ssm_state_size": parts.STATE, "n_routed_experts": "num_local_experts"},
    aliases={"attention_head_dim": "head_dim"},
    derive=_derived,
)

FAMILIES = [NEMOTRON_H]
